/* The input or output of a schedule: one tensor, or several small ones taken end to end. */
#ifndef CONVOY_COLL_OPERAND_H
#define CONVOY_COLL_OPERAND_H

#include "base/macros.h"
#include "tensor/layout.h"

struct operand {
    const struct layout *tensors;
    char *data; /* NULL unless it is one contiguous tensor */
};

/* How many of these tensors, from the first on, travel as one. The answer depends on their dtypes
 * and counts alone, so it is the same on every rank. */
size_t operand_fuse(const struct layout *tensors, size_t count);

/* `tensors` may be NULL, for a side that no step uses. */
static inline struct operand operand_of(const struct layout *tensors, size_t count)
{
    return (struct operand){tensors,
                            tensors && count == 1 && tensors->contiguous ? tensors->data : NULL};
}

/* What one of the tensors has of a range of bytes. */
struct slice {
    const struct layout *tensor;
    size_t offset, size; /* within the tensor */
    size_t done, left;   /* of the range: before this slice, and from it on */
};

static inline struct slice slice_find(struct slice slice)
{
    for (; slice.left > 0 && slice.offset >= slice.tensor->size; slice.tensor++)
        slice.offset -= slice.tensor->size;
    slice.size = slice.left > 0 ? MIN(slice.left, slice.tensor->size - slice.offset) : 0;
    return slice;
}

/* A displaced tensor's slices are those of its parts. */
struct slice slice_find_in_parts(const struct layout *displaced, size_t from, size_t size);

static inline struct slice slice_first(const struct layout *tensors, size_t from, size_t size)
{
    return size > 0 && layout_is_displaced(tensors)
               ? slice_find_in_parts(tensors, from, size)
               : slice_find((struct slice){tensors, from, 0, 0, size});
}

static inline struct slice slice_next(struct slice slice)
{
    slice.offset += slice.size;
    slice.done += slice.size;
    slice.left -= slice.size;
    return slice_find(slice);
}

#define each_slice(name, operand, from, bytes)                                              \
    for (struct slice name = slice_first((operand)->tensors, from, bytes); (name).left > 0; \
         (name) = slice_next(name))

#endif
