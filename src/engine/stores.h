/* Chooses how to write large payloads into a shared ring: through the cache, or past it.
 *
 * Cached stores are twice as fast when the reader shares this core's last-level cache, and half as
 * fast when it does not, because each line must first be taken back from the reader. A virtual
 * machine hides which is the case, and may change it at any time. So the link times both. */
#ifndef CONVOY_ENGINE_STORES_H
#define CONVOY_ENGINE_STORES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Zeros are a fresh one. */
struct stores {
    size_t written;  /* in this cycle */
    int64_t best[2]; /* nanoseconds per MiB, cached and streaming; 0 until measured */
};

/* Whether the next copy is timed, and whether it goes past the cache. */
bool stores_is_trial(const struct stores *stores);
bool stores_stream(const struct stores *stores);

/* Accounts for a copy. `duration` matters only in a trial. */
void stores_record(struct stores *stores, size_t size, int64_t duration);

/* All of the above around a copy. */
void stores_copy(struct stores *stores, void *to, const void *from, size_t size);

#endif
