/* A position in the bytes of some tensors, taken end to end. */
#ifndef CONVOY_TENSOR_CURSOR_H
#define CONVOY_TENSOR_CURSOR_H

#include "tensor/layout.h"

struct cursor {
    const struct layout *tensor;
    size_t offset;
};

/* Moves on to a tensor that has bytes left, of which there must be one. Returns how many of `size`
 * it has. */
static inline size_t cursor_settle(struct cursor *cursor, size_t size)
{
    while (cursor->offset == cursor->tensor->size)
        *cursor = (struct cursor){cursor->tensor + 1, 0};
    return MIN(size, cursor->tensor->size - cursor->offset);
}

/* Passes over up to `size` bytes within one tensor. They begin at *offset of cursor->tensor. */
static inline size_t cursor_step(struct cursor *cursor, size_t size, size_t *offset)
{
    size = cursor_settle(cursor, size);
    *offset = cursor->offset;
    cursor->offset += size;
    return size;
}

#endif
