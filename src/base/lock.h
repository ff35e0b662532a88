/* A mutex that is a few instructions while nobody else wants it, where the C library's takes sixty.
 * Zeros are an open one. */
#ifndef CONVOY_BASE_LOCK_H
#define CONVOY_BASE_LOCK_H

#include "base/macros.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { LOCK_OPEN, LOCK_HELD, LOCK_SLEPT_ON };

struct lock {
    _Atomic uint32_t state;
    _Atomic int wanted; /* by this many threads that wait for it */
};

void lock_await(struct lock *lock);
void lock_wake(struct lock *lock);

static inline void lock_take(struct lock *lock)
{
    uint32_t open = LOCK_OPEN;
    if (unlikely(!atomic_compare_exchange_strong(&lock->state, &open, LOCK_HELD)))
        lock_await(lock);
}

/* An atomic exchange would wait until the holder's last frame has reached the cache, and so double
 * the time of a small send. Without one, a thread that goes to sleep just then is missed, so none
 * sleeps for long. The next holder may free the lock at once: waking reads nothing of it. */
static inline void lock_release(struct lock *lock)
{
    bool is_slept_on = atomic_load_explicit(&lock->state, memory_order_relaxed) == LOCK_SLEPT_ON;
    atomic_store_explicit(&lock->state, LOCK_OPEN, memory_order_release);
    if (unlikely(is_slept_on))
        lock_wake(lock);
}

static inline bool lock_is_wanted(const struct lock *lock)
{
    return atomic_load_explicit(&lock->wanted, memory_order_relaxed) > 0;
}

#endif
