/* How long the progress thread naps while a steady stream crosses a slow network.
 *
 * Woken by every packet, it would take more of the application's core than the transfer does. So
 * it sleeps for as long as the last PACE_BYTES took. That is less than any sender has in flight, so
 * on a network that the naps hold back, they shrink until they stop. */
#ifndef CONVOY_MEMBER_PACE_H
#define CONVOY_MEMBER_PACE_H

#include "base/clock.h"
#include "base/macros.h"

#define PACE_BYTES (256 * KIB) /* in both directions together */
#define PACE_MIN_NAP (200 * MICROSECOND)
#define PACE_MAX_NAP MILLISECOND
#define PACE_PATIENCE (8 * MILLISECOND) /* anything slower is no stream */

/* Zeros are a fresh one. */
struct pace {
    int64_t since, nap;
    uint64_t bytes; /* then */
};

/* `bytes` have moved in all. Returns 0 for no nap. */
static inline int64_t pace_nap(struct pace *pace, uint64_t bytes, int64_t now)
{
    int64_t elapsed = now - pace->since;
    if (elapsed > PACE_PATIENCE || bytes < pace->bytes) {
        *pace = (struct pace){.since = now, .bytes = bytes};
    } else if (bytes - pace->bytes >= PACE_BYTES) {
        int64_t nap = elapsed * (int64_t)PACE_BYTES / (int64_t)(bytes - pace->bytes);
        *pace = (struct pace){now, nap < PACE_MIN_NAP ? 0 : MIN(nap, PACE_MAX_NAP), bytes};
    }
    return pace->nap;
}

#endif
