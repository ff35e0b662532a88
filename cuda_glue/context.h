/* What the module's files share. */
#ifndef CONVOY_CUDA_CONTEXT_H
#define CONVOY_CUDA_CONTEXT_H

#include "gpu/driver.h"
#include "tensor/dtype.h"

#include <cuda.h>

struct context {
    CUdevice device;
    CUcontext primary;
    CUmodule module;
    CUfunction copy_strided, reduce[DTYPE_LIMIT];
    CUstream lanes[LANES];
};

/* While any thread captures a graph, the driver takes many calls of other threads for mistakes, and
 * spoils the capture. That is unless they declare, as here, that theirs have nothing to do with it.
 */
static inline CUresult enter(CUcontext context, CUstreamCaptureMode *mode)
{
    CUresult result = cuCtxPushCurrent(context);
    *mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (!result)
        cuThreadExchangeStreamCaptureMode(mode);
    return result;
}

static inline int leave_with(int result, CUstreamCaptureMode *mode)
{
    CUcontext popped;
    cuThreadExchangeStreamCaptureMode(mode);
    cuCtxPopCurrent(&popped);
    return result;
}

/* Evaluates `call` with `cuda_context` current, and puts the thread back as it was. */
#define WITHIN(cuda_context, call)                                               \
    __extension__({                                                              \
        CUstreamCaptureMode mode;                                                \
        CUresult entered = enter(cuda_context, &mode);                           \
        entered == CUDA_SUCCESS ? leave_with((int)(call), &mode) : (int)entered; \
    })

static inline const char *name_error(int error)
{
    const char *name;
    return cuGetErrorName((CUresult)error, &name) == CUDA_SUCCESS ? name : "an unknown CUDA error";
}

extern const struct nccl nccl_methods;

#endif
