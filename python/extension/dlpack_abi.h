/* The part of DLPack 1.x's ABI that a consumer needs. Distributions ship 0.6 or no header at all,
 * and 0.6 has neither flags nor the table for exchange. */
#ifndef CONVOY_PYTHON_DLPACK_ABI_H
#define CONVOY_PYTHON_DLPACK_ABI_H
#define DLPACK_DLPACK_H_ /* tells convoy_dlpack.h that it has its types */

#include <stdint.h>

typedef enum { kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3, kDLCUDAManaged = 13 } DLDeviceType;

typedef struct {
    DLDeviceType device_type;
    int32_t device_id;
} DLDevice;

typedef struct {
    uint8_t code, bits;
    uint16_t lanes;
} DLDataType;

typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

enum { DLPACK_MAJOR = 1, DLPACK_READ_ONLY = 1, DLPACK_IS_COPY = 2 };

/* DLManagedTensorVersioned */
struct dlpack_export {
    uint32_t major, minor;
    void *context;
    void (*release)(struct dlpack_export *self);
    uint64_t flags;
    DLTensor tensor;
};

/* DLPackExchangeAPI. Its functions return 0, or leave a Python exception. */
struct dlpack_exchange {
    uint32_t major, minor;
    const struct dlpack_exchange *older;
    void (*allocate)(void);
    int (*export)(void *object, struct dlpack_export **exported);
    void (*import)(void), (*view)(void);
    int (*current_stream)(DLDeviceType type, int32_t device, void **stream);
};

#endif
