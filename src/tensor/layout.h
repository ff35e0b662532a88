/* A checked tensor, seen as the sequence of bytes that its elements form in row-major order. */
#ifndef CONVOY_TENSOR_LAYOUT_H
#define CONVOY_TENSOR_LAYOUT_H

#include "base/macros.h"
#include "tensor/dtype.h"

/* Bounds the bytes in a tensor and those that it spans, so that sums of a few cannot overflow. */
#define LAYOUT_MAX_SIZE ((int64_t)(PTRDIFF_MAX / 4))

struct layout {
    char *data;
    int64_t count; /* elements */
    size_t size;   /* bytes in the sequence */
    convoy_dtype dtype;
    uint8_t gpu;     /* 1 + its ordinal once src/gpu has found `data` on one, and else 0 */
    bool contiguous; /* the sequence lies at `data` as it is; the fields below are then unset */
    int ndim;        /* after dropping dimensions of one and merging neighbours */
    union {
        struct {
            int64_t shape[CONVOY_MAX_DIMS];
            int64_t strides[CONVOY_MAX_DIMS]; /* in bytes */
        };
        /* With no dimensions, the sequence is that of contiguous parts, end to end. Only a
         * collective's operand can be such a layout; no function of this folder takes one. */
        struct {
            const struct layout *parts;
            const int64_t *starts; /* of each part in the sequence, in elements */
            int part_count;
        };
    };
};

static inline bool layout_is_displaced(const struct layout *layout)
{
    return !layout->contiguous && layout->ndim == 0;
}

enum layout_access { LAYOUT_READ, LAYOUT_WRITE };

/* A call that takes `displacements` or `at_most` checks a copy without it. */
static inline bool has_no_extras(const convoy_tensor *tensor)
{
    return !((uintptr_t)tensor->displacements | tensor->at_most | tensor->reserved[0] |
             tensor->reserved[1]);
}

static inline void layout_init_contiguous(struct layout *layout, const convoy_tensor *tensor,
                                          int64_t count)
{
    size_t size = (size_t)count * dtype_size(tensor->dtype);
    layout->dtype = tensor->dtype;
    layout->data = tensor->data;
    layout->count = count;
    layout->size = size;
    layout->gpu = 0;
    layout->contiguous = true;
}

/* The common case, recognised without a loop. The bounds leave no room for overflow. */
ALWAYS_INLINE bool is_plain_vector(const convoy_tensor *tensor)
{
    return tensor && tensor->ndim == 1 && tensor->strides[0] == 1 &&
           tensor->dtype - 1U < DTYPE_LIMIT - 1 &&
           (uint64_t)tensor->shape[0] <= LAYOUT_MAX_SIZE / dtype_size(CONVOY_COMPLEX128) &&
           (intptr_t)tensor->data > 0 && (unsigned)tensor->memory <= CONVOY_MEMORY_CUDA &&
           has_no_extras(tensor);
}

convoy_status layout_init_any(struct layout *layout, const convoy_tensor *tensor,
                              enum layout_access access, const char *argument);

/* Checks `tensor`, which may be NULL. An error names it as `argument`. */
ALWAYS_INLINE convoy_status layout_init(struct layout *layout, const convoy_tensor *tensor,
                                        enum layout_access access, const char *argument)
{
    if (unlikely(!is_plain_vector(tensor)))
        return layout_init_any(layout, tensor, access, argument);
    layout_init_contiguous(layout, tensor, tensor->shape[0]);
    return CONVOY_OK;
}

/* Copy `size` bytes of the sequence from `offset` on. The range may begin or end inside an element,
 * and may be empty. */
void layout_read(const struct layout *layout, size_t offset, size_t size, void *to);
void layout_write(const struct layout *layout, size_t offset, size_t size, const void *from);

/* Whether both are the same bytes in the same order. Strided elements must also be of one size. */
bool layout_same(const struct layout *a, const struct layout *b);

/* Whether they share a byte. False is always right. So is true, except for strides that defeat a
 * bounded search; see overlap.c. */
bool layout_search_overlap(const struct layout *a, const struct layout *b);

static inline bool layout_overlap(const struct layout *a, const struct layout *b)
{
    uintptr_t distance = (uintptr_t)a->data - (uintptr_t)b->data;
    if (likely(a->contiguous && b->contiguous && distance >= b->size && -distance >= a->size))
        return false;
    return layout_search_overlap(a, b);
}

/* For an error about two that do: "overlaps", or words that say that the search gave up. */
const char *layout_overlap_verb(const struct layout *a, const struct layout *b);

/* Looks among the layouts for two that overlap, of which one is at or after `first_written`. An
 * input may be the same as the output `in_place` places on, unless that is 0. Stores their indices,
 * the written one first; both are `count` if there are none. False if memory ran out. */
bool layout_find_overlap(const struct layout *layouts, size_t count, size_t first_written,
                         size_t in_place, size_t found[2]);

#endif
