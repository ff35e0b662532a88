/* Chooses how to write large payloads into a shared ring. */
#include "engine/stores.h"

#include "base/clock.h"
#include "reduce/reduce.h"
#include "wire/link.h"

#include <string.h>

#define TIMED_MIN_BYTES (8 * KIB)

/* A cycle, in laps of the ring. The first brings the ring into the state that cached stores leave,
 * the next two are the trials, and the rest use the winner. */
enum { LAP_WARMING, LAP_CACHED, LAP_STREAMING, CYCLE_LAPS = 64 };

static size_t lap_of(const struct stores *stores)
{
    return stores->written / LINK_CAPACITY;
}

bool stores_is_trial(const struct stores *stores)
{
    return lap_of(stores) == LAP_CACHED || lap_of(stores) == LAP_STREAMING;
}

/* Streaming must win clearly, since it also makes the reader go to memory. */
bool stores_stream(const struct stores *stores)
{
    if (lap_of(stores) <= LAP_STREAMING)
        return lap_of(stores) == LAP_STREAMING;
    return 2 * stores->best[false] > 3 * stores->best[true];
}

void stores_record(struct stores *stores, size_t size, int64_t duration)
{
    if (stores_is_trial(stores)) {
        /* The fastest copy counts, because an interrupt only ever adds time. */
        int64_t *best = &stores->best[stores_stream(stores)];
        int64_t cost = duration * (int64_t)MIB / (int64_t)size;
        *best = *best ? MIN(*best, cost) : cost;
    }
    stores->written += size;
    if (lap_of(stores) == CYCLE_LAPS)
        *stores = (struct stores){0};
}

void stores_copy(struct stores *stores, void *to, const void *from, size_t size)
{
    if (size < TIMED_MIN_BYTES) {
        memcpy(to, from, size);
        return;
    }
    int64_t start = stores_is_trial(stores) ? clock_now() : 0;
    if (stores_stream(stores))
        reduce_copy_streaming(to, from, size);
    else
        memcpy(to, from, size);
    stores_record(stores, size, start ? clock_now() - start : 0);
}
