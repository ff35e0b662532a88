/* A checked tensor, seen as the sequence of bytes that its elements form in row-major order. */
#ifndef CONVOY_TENSOR_LAYOUT_H
#define CONVOY_TENSOR_LAYOUT_H

#include <convoy.h>

/* Bounds the bytes in a tensor and those that it spans, so that sums of a few cannot overflow. */
#define LAYOUT_MAX_SIZE ((int64_t)(PTRDIFF_MAX / 4))

struct layout {
    char *data;
    int64_t count; /* elements */
    size_t size;   /* bytes in the sequence */
    convoy_dtype dtype;
    uint8_t gpu;     /* 1 + its ordinal once the engine has found `data` on one, and else 0 */
    bool contiguous; /* the sequence lies at `data` as it is; the fields below are then unset */
    int ndim;        /* after dropping dimensions of one and merging neighbours */
    int64_t shape[CONVOY_MAX_DIMS];
    int64_t strides[CONVOY_MAX_DIMS]; /* in bytes */
};

enum layout_access { LAYOUT_READ, LAYOUT_WRITE };

/* Checks `tensor`, which may be NULL. An error names it as `argument`. */
convoy_status layout_init(struct layout *layout, const convoy_tensor *tensor,
                          enum layout_access access, const char *argument);

/* Copy `size` bytes of the sequence from `offset` on. The range may begin or end inside an element,
 * and may be empty. */
void layout_read(const struct layout *layout, size_t offset, size_t size, void *to);
void layout_write(const struct layout *layout, size_t offset, size_t size, const void *from);

/* Whether both are the same bytes in the same order. Strided elements must also be of one size. */
bool layout_same(const struct layout *a, const struct layout *b);

/* Whether they share a byte. False is always right. So is true, except for strides that defeat a
 * bounded search; see overlap.c. */
bool layout_overlap(const struct layout *a, const struct layout *b);

/* For an error about two that do: "overlaps", or words that say that the search gave up. */
const char *layout_overlap_verb(const struct layout *a, const struct layout *b);

/* Looks among the layouts for two that overlap, of which one is at or after `first_written`. An
 * input may be the same as the output `first_written` places on. Stores their indices, the written
 * one first; both are `count` if there are none. False if memory ran out. */
bool layout_find_overlap(const struct layout *layouts, size_t count, size_t first_written,
                         size_t found[2]);

#endif
