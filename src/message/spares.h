/* The buffers of the last few unexpected messages, kept until the next tick. The C library would
 * give them back to the kernel, and a rank that lags would then fault them in again in every step.
 */
#ifndef CONVOY_MESSAGE_SPARES_H
#define CONVOY_MESSAGE_SPARES_H

#include "base/macros.h"

#include <stdlib.h>

#define SPARE_MIN_BYTES (16 * KIB)

/* Zeros are none. */
struct spares {
    struct spare {
        char *buffer;
        size_t size;
    } all[8];
    size_t count;
};

/* As malloc. */
static inline char *spares_take(struct spares *spares, size_t size)
{
    for (size_t i = 0; i < spares->count; i++) {
        struct spare spare = spares->all[i];
        if (spare.size == size) {
            spares->all[i] = spares->all[--spares->count];
            return spare.buffer;
        }
    }
    return malloc(size);
}

/* As free. */
static inline void spares_give(struct spares *spares, char *buffer, size_t size)
{
    if (buffer && size >= SPARE_MIN_BYTES && spares->count < COUNT_OF(spares->all))
        spares->all[spares->count++] = (struct spare){buffer, size};
    else
        free(buffer);
}

static inline void spares_free(struct spares *spares)
{
    while (spares->count > 0)
        free(spares->all[--spares->count].buffer);
}

#endif
