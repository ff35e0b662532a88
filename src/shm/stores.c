/* Chooses how to write payloads into a shared ring. */
#include "shm/stores.h"

#include "base/clock.h"
#include "base/macros.h"
#include "reduce/reduce.h"

#include <stdatomic.h>
#include <string.h>

#define SAMPLE (2 * KIB)

/* The way through memory costs a shorter payload more in delay than it gains in rate. */
#define STREAM_MIN (16 * KIB)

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

static bool begins_lap(const struct stores *stores, const void *to)
{
    return (uintptr_t)to <= stores->last;
}

void stores_copy(struct stores *stores, void *to, const void *from, size_t size)
{
    if (!stores) {
        memcpy(to, from, size);
        return;
    }
    size_t done = 0;
    if (size >= STREAM_MIN) {
        if (begins_lap(stores, to)) {
            take_sample(stores, to, from);
            done = 2 * SAMPLE;
        }
        stores->last = (uintptr_t)to;
    }
    reduce_copy((char *)to + done, (const char *)from + done, size - done,
                size >= STREAM_MIN && stores_stream(stores));
}

/* Scattered elements cannot be streamed, so they are packed in the cache first. */
__attribute__((noinline)) static void pack_and_copy(struct stores *stores,
                                                    const struct layout *layout, size_t offset,
                                                    size_t size, char *to)
{
    _Alignas(CACHE_LINE) char packed[STREAM_MIN];
    for (size_t done = 0, part; done < size; done += part) {
        part = MIN(size - done, sizeof packed);
        layout_read(layout, offset + done, part, packed);
        stores_copy(stores, to + done, packed, part);
    }
}

void stores_read(struct stores *stores, const struct layout *layout, size_t offset, size_t size,
                 void *to)
{
    if (!stores || size < STREAM_MIN) {
        layout_read(layout, offset, size, to);
    } else if (layout->contiguous) {
        stores_copy(stores, to, layout->data + offset, size);
    } else if (stores_stream(stores) || begins_lap(stores, to)) {
        pack_and_copy(stores, layout, offset, size, to);
    } else {
        stores->last = (uintptr_t)to;
        layout_read(layout, offset, size, to);
    }
}
