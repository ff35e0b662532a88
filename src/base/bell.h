/* An event count to sleep on. It may lie in shared memory, so that peers can ring it.
 *
 * A sleeper arms the bell, looks for work once more, and then waits. Ringing a bell that nobody has
 * armed costs one load. The ringer issues no fence, which would slow every send; so a ring that
 * races with the arming can be missed, and the first wait after arming must be short. */
#ifndef CONVOY_BASE_BELL_H
#define CONVOY_BASE_BELL_H

#include "base/macros.h"

#include <stdatomic.h>
#include <stdint.h>

struct bell {
    _Atomic uint32_t word; /* odd while armed */
};

void bell_wake(struct bell *bell);

/* Signal-safe. */
static inline void bell_ring(struct bell *bell)
{
    if (unlikely(atomic_load_explicit(&bell->word, memory_order_relaxed) & 1))
        bell_wake(bell);
}

/* A ring that is never missed. */
static inline void bell_ring_surely(struct bell *bell)
{
    if (atomic_fetch_add(&bell->word, 0) & 1)
        bell_wake(bell);
}

static inline uint32_t bell_arm(struct bell *bell)
{
    return atomic_fetch_or(&bell->word, 1) | 1;
}

/* Returns once the bell has rung since `ticket` was drawn, after `timeout`, or spuriously. */
void bell_wait(struct bell *bell, uint32_t ticket, int64_t timeout);

#endif
