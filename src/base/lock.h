/* A mutex that is two instructions while nobody else wants it, where the C library's takes sixty.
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

/* The next holder may free the lock at once: waking reads nothing of it. */
static inline void lock_release(struct lock *lock)
{
    if (unlikely(atomic_exchange(&lock->state, LOCK_OPEN) == LOCK_SLEPT_ON))
        lock_wake(lock);
}

static inline bool lock_is_wanted(const struct lock *lock)
{
    return atomic_load_explicit(&lock->wanted, memory_order_relaxed) > 0;
}

#endif
