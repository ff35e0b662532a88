/* Checks a tensor's descriptor and brings it into its simplest form. */
#include "tensor/layout.h"

#include "base/error.h"
#include "base/macros.h"
#include "tensor/dtype.h"
#include "tensor/overlap.h"

#include <inttypes.h>
#include <stdlib.h>

#define refuse(argument, format, ...) \
    fail(CONVOY_ERR_ARGUMENT, "argument `%s` " format, argument, __VA_ARGS__)

static convoy_status check_fields(const convoy_tensor *tensor, const char *argument)
{
    if (!dtype_size(tensor->dtype))
        return refuse(argument, "has dtype %d, which is no convoy_dtype", (int)tensor->dtype);
    if (tensor->ndim < 0 || tensor->ndim > CONVOY_MAX_DIMS)
        return refuse(argument, "has ndim %d, outside 0 to %d", tensor->ndim, CONVOY_MAX_DIMS);
    for (int i = 0; i < tensor->ndim; i++)
        if (tensor->shape[i] < 0)
            return refuse(argument, "has a negative shape[%d], %" PRId64, i, tensor->shape[i]);
    if (tensor->displacements)
        return refuse(argument, "has displacements, which %s", "only a tensor with parts takes");
    if (tensor->at_most)
        return refuse(argument, "has at_most set, which %s",
                      "only convoy_recv and convoy_group_recv take");
    if (!has_no_extras(tensor))
        return fail(CONVOY_ERR_ARGUMENT, "argument `%s` has reserved fields that are not zero",
                    argument);
    if ((unsigned)tensor->memory > CONVOY_MEMORY_CUDA)
        return refuse(argument, "has memory %d, which is no convoy_memory", (int)tensor->memory);
    return CONVOY_OK;
}

/* The number of elements, or -1 if they take more than LAYOUT_MAX_SIZE. */
static int64_t count_elements(const convoy_tensor *tensor)
{
    int64_t count = 1;
    bool overflow = false;
    for (int i = 0; i < tensor->ndim; i++) {
        if (tensor->shape[i] == 0)
            return 0;
        overflow |= __builtin_mul_overflow(count, tensor->shape[i], &count);
    }
    int64_t size = 0;
    overflow |= __builtin_mul_overflow(count, dtype_size(tensor->dtype), &size);
    return overflow || size > LAYOUT_MAX_SIZE ? -1 : count;
}

/* Whether every element has an address, and all lie within LAYOUT_MAX_SIZE of each other. */
static bool is_addressable(const convoy_tensor *tensor)
{
    int64_t element = (int64_t)dtype_size(tensor->dtype);
    int64_t below = 0, above = element;
    for (int i = 0; i < tensor->ndim; i++) {
        int64_t reach = 0;
        if (__builtin_mul_overflow(tensor->shape[i] - 1, tensor->strides[i], &reach) ||
            __builtin_mul_overflow(reach, element, &reach) || reach < -LAYOUT_MAX_SIZE ||
            reach > LAYOUT_MAX_SIZE)
            return false;
        *(reach < 0 ? &below : &above) += llabs(reach);
        if (below + above > LAYOUT_MAX_SIZE)
            return false;
    }
    uintptr_t address = (uintptr_t)tensor->data;
    return (uintptr_t)below < address && (uintptr_t)above <= UINTPTR_MAX - address;
}

/* Two descriptors of the same sequence of elements come out alike, which layout_same relies on. */
static void merge_dimensions(struct layout *layout, const convoy_tensor *tensor)
{
    int64_t element = (int64_t)dtype_size(tensor->dtype);
    int ndim = 0;
    for (int i = 0; i < tensor->ndim; i++) {
        int64_t length = tensor->shape[i];
        if (length == 1)
            continue;
        int64_t stride = tensor->strides[i] * element;
        if (ndim > 0 && layout->strides[ndim - 1] == stride * length)
            length *= layout->shape[--ndim];
        layout->shape[ndim] = length;
        layout->strides[ndim++] = stride;
    }
    layout->ndim = ndim;
    layout->contiguous = ndim == 0 || (ndim == 1 && layout->strides[0] == element);
}

convoy_status layout_init_any(struct layout *layout, const convoy_tensor *tensor,
                              enum layout_access access, const char *argument)
{
    if (!tensor)
        return fail_null(argument);
    convoy_status status = check_fields(tensor, argument);
    if (status != CONVOY_OK)
        return status;
    int64_t count = count_elements(tensor);
    if (count < 0)
        return refuse(argument, "has a shape of more than %" PRId64 " bytes", LAYOUT_MAX_SIZE);
    layout_init_contiguous(layout, tensor, count);
    if (count == 0)
        return CONVOY_OK;
    if (!tensor->data)
        return refuse(argument, "has NULL data for %" PRId64 " elements", count);
    if (!is_addressable(tensor))
        return refuse(argument,
                      "has a shape and strides that lead from %p out of the address space",
                      tensor->data);
    merge_dimensions(layout, tensor);
    enum overlap overlap = access == LAYOUT_WRITE ? layout_overlaps_itself(layout) : OVERLAP_NONE;
    if (overlap == OVERLAP_UNDECIDED)
        return fail(CONVOY_ERR_ARGUMENT,
                    "argument `%s` is written, but " OVERLAP_UNDECIDED_TEXT
                    " itself; pass a contiguous tensor",
                    argument);
    if (overlap == OVERLAP_FOUND)
        return fail(CONVOY_ERR_ARGUMENT,
                    "argument `%s` is written, but its strides make it overlap itself "
                    "(convoy_array gives those of contiguous memory)",
                    argument);
    return CONVOY_OK;
}

bool layout_same(const struct layout *a, const struct layout *b)
{
    if (a->size != b->size || a->size == 0)
        return a->size == b->size;
    if (a->data != b->data || a->contiguous != b->contiguous)
        return false;
    if (a->contiguous)
        return true;
    if (a->count != b->count || a->ndim != b->ndim)
        return false;
    for (int i = 0; i < a->ndim; i++)
        if (a->shape[i] != b->shape[i] || a->strides[i] != b->strides[i])
            return false;
    return true;
}
