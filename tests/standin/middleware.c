/* What the CUDA modules of UCX and Open MPI ask of a driver, beyond what Convoy does. With these
 * the real ones run on the stand-in, and copy its device memory as they would a GPU's. */
#include "standin.h"

#include <stdio.h>

CUresult cuGetErrorString(CUresult error, const char **pStr)
{
    return cuGetErrorName(error, pStr);
}

/* It has none of the optional features. */
CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev)
{
    *pi = attrib == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? 0xf0 + dev : 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev)
{
    snprintf(name, (size_t)len, "stand-in %d", dev);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice dev)
{
    (void)dev;
    *bytes = (size_t)16 << 30;
    return CUDA_SUCCESS;
}

#if CUDA_VERSION < 12000
CUresult cuCtxGetId(CUcontext ctx, unsigned long long *ctxId);
#endif
CUresult cuCtxGetId(CUcontext ctx, unsigned long long *ctxId)
{
    CUcontext context = ctx ? ctx : current_context();
    *ctxId = (uintptr_t)context;
    return context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return is_pageable((void *)ptr) ? CUDA_ERROR_INVALID_VALUE
                                    : cuPointerGetAttributes(1, &attribute, &data, ptr);
}

CUresult cuMemGetAddressRange(CUdeviceptr *pbase, size_t *psize, CUdeviceptr dptr)
{
    CUresult result = cuPointerGetAttribute(pbase, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, dptr);
    return result ? result : cuPointerGetAttribute(psize, CU_POINTER_ATTRIBUTE_RANGE_SIZE, dptr);
}

/* Functions that only give an answer, whatever their arguments. They are defined under other names,
 * since cuda.h declares some with parameters, and older versions of it lack others. */
#define ANSWER(symbol, result)                       \
    CUresult answer_##symbol(void) __asm__(#symbol); \
    CUresult answer_##symbol(void)                   \
    {                                                \
        return result;                               \
    }
#define ACCEPTED(symbol) ANSWER(symbol, CUDA_SUCCESS)
#define REFUSED(symbol) ANSWER(symbol, CUDA_ERROR_NOT_SUPPORTED)

ACCEPTED(cuMemHostRegister_v2)
ACCEPTED(cuMemHostUnregister)
ACCEPTED(cuPointerSetAttribute)

REFUSED(cuDeviceCanAccessPeer)
REFUSED(cuDeviceGetPCIBusId)
REFUSED(cuDeviceGetUuid_v2)
REFUSED(cuGetProcAddress_v2)
REFUSED(cuIpcCloseMemHandle)
REFUSED(cuIpcGetMemHandle)
REFUSED(cuIpcOpenMemHandle_v2)
REFUSED(cuMemGetAccess)
REFUSED(cuMemGetAllocationGranularity)
REFUSED(cuMemGetAllocationPropertiesFromHandle)
REFUSED(cuMemPoolDestroy)
REFUSED(cuMemPoolExportPointer)
REFUSED(cuMemPoolExportToShareableHandle)
REFUSED(cuMemPoolGetAccess)
REFUSED(cuMemPoolImportFromShareableHandle)
REFUSED(cuMemPoolImportPointer)
REFUSED(cuMemPoolSetAccess)
REFUSED(cuMemRangeGetAttribute)
REFUSED(cuMemRetainAllocationHandle)
REFUSED(cuMemcpyDtoDAsync_v2)
REFUSED(cuMemcpyHtoD_v2)
REFUSED(cuStreamAddCallback)

/* UCX's module is also linked to libnvidia-ml.so.1, which is a link to this library. It takes the
 * lack of that library's other functions for an answer. */
const char *nvmlErrorString(int error);
const char *nvmlErrorString(int error)
{
    (void)error;
    return "the stand-in has no NVML";
}
