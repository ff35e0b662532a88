/* Descriptors of contiguous memory. A bad argument is passed on for layout_init to refuse. */
#include <convoy.h>

convoy_tensor convoy_vector(void *data, convoy_dtype dtype, int64_t count)
{
    /* Callers describe tensors on their hot path. A compiler would clear this many bytes with a
     * string instruction, which is slow to start; a copy of unknown bytes takes vector moves. */
    static const convoy_tensor blank = {.ndim = 1, .strides = {1}};
    const convoy_tensor *volatile opaque = &blank;
    convoy_tensor tensor = *opaque;
    tensor.data = data;
    tensor.dtype = dtype;
    tensor.shape[0] = count;
    return tensor;
}

convoy_tensor convoy_array(void *data, convoy_dtype dtype, int ndim, const int64_t *shape)
{
    convoy_tensor tensor = {.data = data, .dtype = dtype, .ndim = ndim};
    if (ndim < 0 || ndim > CONVOY_MAX_DIMS)
        return tensor;
    uint64_t stride = 1; /* wraps only for a shape that is refused or has no elements */
    for (int i = ndim - 1; i >= 0; i--) {
        tensor.shape[i] = shape ? shape[i] : -1;
        tensor.strides[i] = (int64_t)stride;
        if (tensor.shape[i] > 1)
            stride *= (uint64_t)tensor.shape[i];
    }
    return tensor;
}

size_t convoy_tensor_size(const convoy_tensor *tensor)
{
    if (!tensor || tensor->ndim < 0 || tensor->ndim > CONVOY_MAX_DIMS)
        return 0;
    size_t size = convoy_dtype_size(tensor->dtype);
    for (int i = 0; i < tensor->ndim; i++) {
        if (tensor->shape[i] <= 0)
            return 0;
        if (__builtin_mul_overflow(size, tensor->shape[i], &size))
            size = SIZE_MAX;
    }
    return size;
}
