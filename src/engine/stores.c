/* Chooses how to write payloads into a shared ring. */
#include "engine/stores.h"

#include "base/clock.h"
#include "base/macros.h"
#include "reduce/reduce.h"

#include <stdatomic.h>
#include <string.h>

#define SAMPLE (2 * KIB)

/* One sample that an interrupt has spoilt changes nothing, and two that agree do. */
enum { MOST_VOTES = 2, LEAST_VOTES = -1 };

void stores_vote(struct stores *stores, int64_t cached, int64_t streaming)
{
    int votes = stores->votes + (cached > streaming ? 1 : -1);
    stores->votes = CLAMP(votes, LEAST_VOTES, MOST_VOTES);
}

static int64_t finish_stores(void)
{
    atomic_thread_fence(memory_order_seq_cst);
    return clock_now();
}

/* A lap's first bytes were written the same two ways in the last lap, so their lines are in the
 * state that each way leaves behind. The source is fetched first, so that only stores are timed. */
static void take_sample(struct stores *stores, char *to, const void *from)
{
    _Alignas(CACHE_LINE) char fetched[2 * SAMPLE];
    memcpy(fetched, from, sizeof fetched);
    int64_t start = finish_stores();
    reduce_copy(to, fetched, SAMPLE, false);
    int64_t middle = finish_stores();
    reduce_copy(to + SAMPLE, fetched + SAMPLE, SAMPLE, true);
    stores_vote(stores, middle - start, finish_stores() - middle);
}

void stores_copy(struct stores *stores, void *to, const void *from, size_t size)
{
    size_t done = 0;
    if (size >= 2 * SAMPLE) {
        if ((uintptr_t)to <= stores->last) {
            take_sample(stores, to, from);
            done = 2 * SAMPLE;
        }
        stores->last = (uintptr_t)to;
    }
    reduce_copy((char *)to + done, (const char *)from + done, size - done,
                size >= 2 * SAMPLE && stores_stream(stores));
}
