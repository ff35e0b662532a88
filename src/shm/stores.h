/* Chooses how to write payloads into a shared ring: through the cache, or past it.
 *
 * Cached stores are twice as fast when the reader shares this core's last-level cache, and a third
 * as fast when it does not, because each line must first be taken back from the reader. A virtual
 * machine hides which is the case, and may change it at any time. So once in each lap of the ring,
 * the rail writes a small sample each way, and times both. */
#ifndef CONVOY_SHM_STORES_H
#define CONVOY_SHM_STORES_H

#include "tensor/layout.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Zeros are a fresh one. */
struct stores {
    uintptr_t last; /* where the last payload went */
    int votes;      /* for streaming, less those against */
};

/* Counts one lap's sample, by the times that it took each way. */
void stores_vote(struct stores *stores, int64_t cached, int64_t streaming);

static inline bool stores_stream(const struct stores *stores)
{
    return stores->votes > 0;
}

/* As memcpy and layout_read. `stores` is NULL unless `to` is in a ring. */
void stores_copy(struct stores *stores, void *to, const void *from, size_t size);
void stores_read(struct stores *stores, const struct layout *layout, size_t offset, size_t size,
                 void *to);

#endif
