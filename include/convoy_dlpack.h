/* Converts between DLPack's tensors and Convoy's. Only descriptions are converted: no element is
 * copied, and ownership stays where it is.
 *
 * It needs DLPack 0.6 or later. Include your own copy of dlpack.h first, or have <dlpack/dlpack.h>
 * on the include path. The library itself is built without it. */
#ifndef CONVOY_DLPACK_H
#define CONVOY_DLPACK_H

#include <convoy.h>

#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

/* DLPack's name for `dtype`, with no bits if it has none. */
static inline DLDataType convoy_dtype_to_dlpack(convoy_dtype dtype)
{
    /* By convoy_dtype. These are numbers because older headers lack 6 (kDLBool), 10
     * (kDLFloat8_e4m3fn) and 12 (kDLFloat8_e5m2). */
    static const uint8_t codes[] = {0, 6, 0, 0, 0, 0, 1, 1, 1, 1, 10, 12, 2, 4, 2, 2, 5, 5};
    size_t size = convoy_dtype_size(dtype);
    DLDataType type = {0, 0, 1};
    if (size > 0 && (size_t)dtype < sizeof codes) {
        type.code = codes[dtype];
        type.bits = (uint8_t)(8 * size);
    }
    return type;
}

/* Describes the elements of `from`, on the default stream. CONVOY_ERR_UNSUPPORTED for a device
 * other than the host or CUDA, a dtype that Convoy lacks, or too many dimensions. */
static inline convoy_status convoy_from_dlpack(const DLTensor *from, convoy_tensor *tensor)
{
    if (!from || !tensor)
        return convoy_set_error(CONVOY_ERR_ARGUMENT, "argument `from` or `tensor` is NULL");
    if (from->ndim < 0 || (from->ndim > 0 && !from->shape))
        return convoy_set_error(CONVOY_ERR_ARGUMENT, "the DLPack tensor has no valid shape");
    if (from->ndim > CONVOY_MAX_DIMS)
        return convoy_set_error(CONVOY_ERR_UNSUPPORTED,
                                "the DLPack tensor has more than CONVOY_MAX_DIMS dimensions");

    DLDeviceType device = from->device.device_type;
    if (device != kDLCPU && device != kDLCUDA && device != kDLCUDAHost && device != kDLCUDAManaged)
        return convoy_set_error(CONVOY_ERR_UNSUPPORTED,
                                "the DLPack tensor is neither in host nor in CUDA memory");

    int dtype = CONVOY_COMPLEX128;
    for (; dtype >= CONVOY_BOOL; dtype--) {
        DLDataType type = convoy_dtype_to_dlpack((convoy_dtype)dtype);
        if (type.code == from->dtype.code && type.bits == from->dtype.bits)
            break;
    }
    if (dtype < CONVOY_BOOL || from->dtype.lanes != 1)
        return convoy_set_error(CONVOY_ERR_UNSUPPORTED,
                                "the DLPack tensor has a dtype that Convoy lacks");

    void *data = from->data ? (char *)from->data + from->byte_offset : NULL;
    *tensor = convoy_array(data, (convoy_dtype)dtype, from->ndim, from->shape);
    tensor->memory = device == kDLCPU ? CONVOY_MEMORY_HOST : CONVOY_MEMORY_CUDA;
    for (int i = 0; from->strides && i < from->ndim; i++)
        tensor->strides[i] = from->strides[i];
    return CONVOY_OK;
}

/* Describes the elements of `tensor`, which lie on `device`. The shape and strides of the result
 * point into `tensor`. */
static inline DLTensor convoy_to_dlpack(convoy_tensor *tensor, DLDevice device)
{
    DLTensor to = {
        tensor->data,    device, tensor->ndim, convoy_dtype_to_dlpack(tensor->dtype), tensor->shape,
        tensor->strides, 0};
    return to;
}

#endif
