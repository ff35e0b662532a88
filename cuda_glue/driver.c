/* The CUDA module: gpu/driver.h over the driver API, in each GPU's primary context, which is the
 * one that the CUDA runtime uses. */
#include "arguments.h"
#include "base/macros.h"
#include "context.h"

#include <fcntl.h>
#include <stdlib.h>

enum { BLOCK_THREADS = 256, MAX_BLOCKS = 2048 };

/* kernels.h, compiled for each architecture. */
extern const unsigned char kernels_image[];

static const char *describe(int error, bool *out_of_memory)
{
    *out_of_memory = error == CUDA_ERROR_OUT_OF_MEMORY;
    return name_error(error);
}

static void find_releases(int *driver, int *compiler)
{
    *driver = *compiler = CUDA_VERSION;
    cuDriverGetVersion(driver);
}

static CUresult tear_down(struct context *context)
{
    for (int lane = 0; lane < LANES; lane++)
        if (context->lanes[lane])
            cuStreamDestroy(context->lanes[lane]);
    return context->module ? cuModuleUnload(context->module) : CUDA_SUCCESS;
}

static void close_context(struct context *context)
{
    WITHIN(context->primary, tear_down(context));
    cuDevicePrimaryCtxRelease(context->device);
    free(context);
}

/* Looks all kernels up now, since the driver may wait for the GPU when it loads one. */
static CUresult set_up(struct context *context)
{
#define KERNEL_NAME(dtype) [CONVOY_##dtype] = "reduce_" #dtype,
    static const char *const names[DTYPE_LIMIT] = {EACH_REDUCED_DTYPE(KERNEL_NAME)};
    int least, greatest = 0;
    CUresult result = cuModuleLoadData(&context->module, kernels_image);
    if (!result)
        result = cuModuleGetFunction(&context->copy_strided, context->module, "copy_strided");
    for (int dtype = 0; dtype < DTYPE_LIMIT && !result; dtype++)
        if (names[dtype])
            result = cuModuleGetFunction(&context->reduce[dtype], context->module, names[dtype]);
    /* Peers wait for these kernels, so they go before the application's. */
    if (!result)
        result = cuCtxGetStreamPriorityRange(&least, &greatest);
    for (int lane = 0; lane < LANES && !result; lane++)
        result =
            cuStreamCreateWithPriority(&context->lanes[lane], CU_STREAM_NON_BLOCKING, greatest);
    return result;
}

static int open_context(int ordinal, struct context **opened)
{
    struct context *context = calloc(1, sizeof *context);
    if (!context)
        return CUDA_ERROR_OUT_OF_MEMORY;
    int error = (int)cuDeviceGet(&context->device, ordinal);
    if (!error)
        error = (int)cuDevicePrimaryCtxRetain(&context->primary, context->device);
    if (error) {
        free(context);
        return error;
    }
    error = WITHIN(context->primary, set_up(context));
    if (error)
        close_context(context);
    else
        *opened = context;
    return error;
}

static int stream_ordinal(void *stream, bool follows_thread, int *ordinal)
{
    CUcontext owner = NULL;
    CUresult result = CUDA_SUCCESS;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD)
        result = cuStreamGetCtx(stream, &owner);
    else if (follows_thread)
        result = cuCtxGetCurrent(&owner);
    return result || !owner ? (int)result : WITHIN(owner, cuCtxGetDevice(ordinal));
}

static void *lane_stream(struct context *context, enum lane lane)
{
    return context->lanes[lane];
}

static int allocate(struct context *context, size_t size, void **memory)
{
    unsigned everywhere = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    return WITHIN(context->primary, cuMemHostAlloc(memory, size, everywhere));
}

static void release(struct context *context, void *memory)
{
    WITHIN(context->primary, cuMemFreeHost(memory));
}

/* Unlike a handle for IPC, such a descriptor keeps the memory when its maker is killed. */
static CUresult share_here(const struct context *context, size_t size, int *descriptor)
{
    int serves_cards = 0;
    cuDeviceGetAttribute(&serves_cards, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                         context->device);
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes =
                                          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, context->device},
                                      .allocFlags.gpuDirectRDMACapable = serves_cards != 0};
    CUmemGenericAllocationHandle handle;
    CUresult result = cuMemCreate(&handle, size, &properties, 0);
    if (result)
        return result;
    result = cuMemExportToShareableHandle(descriptor, handle, properties.requestedHandleTypes, 0);
    if (!result)
        fcntl(*descriptor, F_SETFD, FD_CLOEXEC);
    cuMemRelease(handle);
    return result;
}

static int share(struct context *context, size_t size, int *descriptor)
{
    return WITHIN(context->primary, share_here(context, size, descriptor));
}

/* Granting access is what fails between GPUs that cannot reach each other. */
static CUresult map_at(const struct context *context, CUmemGenericAllocationHandle handle,
                       size_t size, CUdeviceptr address)
{
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, context->device},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUresult result = cuMemMap(address, size, 0, handle, 0);
    if (!result && (result = cuMemSetAccess(address, size, &access, 1)))
        cuMemUnmap(address, size);
    return result;
}

static CUresult map_here(const struct context *context, int descriptor, size_t size, char **memory)
{
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address;
    /* NOLINTBEGIN(performance-no-int-to-ptr) */
    CUresult result = cuMemImportFromShareableHandle(&handle, (void *)(uintptr_t)descriptor,
                                                     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (result)
        return result;
    result = cuMemAddressReserve(&address, size, 0, 0, 0);
    if (!result && (result = map_at(context, handle, size, address)))
        cuMemAddressFree(address, size);
    if (!result)
        *memory = (char *)address;
    /* NOLINTEND(performance-no-int-to-ptr) */
    cuMemRelease(handle);
    return result;
}

static int map(struct context *context, int descriptor, size_t size, char **memory)
{
    return WITHIN(context->primary, map_here(context, descriptor, size, memory));
}

static void unmap(struct context *context, char *memory, size_t size)
{
    WITHIN(context->primary, cuMemUnmap((CUdeviceptr)memory, size));
    WITHIN(context->primary, cuMemAddressFree((CUdeviceptr)memory, size));
}

/* An event in a stream that is being captured into a graph could never be queried. */
static CUresult record_here(CUstream stream, CUevent *event)
{
    CUstreamCaptureStatus capture;
    CUresult result = cuStreamIsCapturing(stream, &capture);
    if (!result && capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (!result && !*event)
        result = cuEventCreate(event, CU_EVENT_DISABLE_TIMING);
    return result ? result : cuEventRecord(*event, stream);
}

static int record(struct context *context, void *stream, void **event)
{
    CUevent handle = *event;
    int error = WITHIN(context->primary, record_here(stream, &handle));
    *event = handle;
    return error;
}

static int query(struct context *context, void *event, bool *done)
{
    int error = WITHIN(context->primary, cuEventQuery(event));
    *done = !error;
    return error == CUDA_ERROR_NOT_READY ? 0 : error;
}

static int follow(struct context *context, enum lane lane, void *event)
{
    return WITHIN(context->primary, cuStreamWaitEvent(context->lanes[lane], event, 0));
}

static void destroy_event(struct context *context, void *event)
{
    WITHIN(context->primary, cuEventDestroy(event));
}

static int drain(struct context *context, enum lane lane)
{
    return WITHIN(context->primary, cuStreamSynchronize(context->lanes[lane]));
}

static int launch(struct context *context, enum lane lane, CUfunction kernel, size_t threads,
                  void *arguments)
{
    unsigned blocks = (unsigned)MIN(DIVIDE_UP(threads, BLOCK_THREADS), MAX_BLOCKS);
    return WITHIN(context->primary, cuLaunchKernel(kernel, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0,
                                                   context->lanes[lane], &arguments, NULL));
}

/* The unit is the widest that every address and length is a multiple of. */
static void plan_copy(struct strided_copy *plan, const struct layout *layout, size_t offset,
                      size_t size)
{
    int outer = layout->ndim;
    uint64_t run = dtype_size(layout->dtype);
    if (layout->strides[outer - 1] == (int64_t)run)
        run *= (uint64_t)layout->shape[--outer];
    uint64_t bits = 16 | run | offset | size | (uintptr_t)plan->tensor | (uintptr_t)plan->packed;
    for (int axis = 0; axis < outer; axis++)
        bits |= (uint64_t)layout->strides[axis];
    uint64_t unit = bits & -bits;
    plan->unit = (int)unit;
    plan->first = offset / unit;
    plan->count = size / unit;
    if (run > unit) {
        plan->shape[0] = run / unit;
        plan->strides[plan->ndim++] = plan->unit;
    }
    while (outer-- > 0) {
        plan->shape[plan->ndim] = (uint64_t)layout->shape[outer];
        plan->strides[plan->ndim++] = layout->strides[outer];
    }
}

static int copy(struct context *context, enum lane lane, const struct layout *layout, size_t offset,
                size_t size, void *packed, enum layout_access access)
{
    bool unpacks = access == LAYOUT_WRITE;
    if (layout->contiguous) {
        CUdeviceptr tensor = (CUdeviceptr)layout->data + offset, other = (CUdeviceptr)packed;
        return WITHIN(context->primary,
                      cuMemcpyAsync(unpacks ? tensor : other, unpacks ? other : tensor, size,
                                    context->lanes[lane]));
    }
    struct strided_copy plan = {.tensor = layout->data, .packed = packed, .unpacks = unpacks};
    plan_copy(&plan, layout, offset, size);
    return launch(context, lane, context->copy_strided, plan.count, &plan);
}

static int reduce(struct context *context, enum lane lane, const struct reduction *reduction)
{
    struct reduction parts = *reduction;
    convoy_dtype dtype = reduction->dtype;
    if (dtype == CONVOY_COMPLEX64 || dtype == CONVOY_COMPLEX128) {
        dtype = dtype == CONVOY_COMPLEX64 ? CONVOY_FLOAT32 : CONVOY_FLOAT64;
        parts.count *= 2;
    }
    return launch(context, lane, context->reduce[dtype],
                  DIVIDE_UP(parts.count * dtype_size(dtype), 16), &parts);
}

const struct driver convoy_cuda_driver = {
    .version = CONVOY_VERSION,
    .describe = describe,
    .find_releases = find_releases,
    .open = open_context,
    .close = close_context,
    .stream_ordinal = stream_ordinal,
    .lane_stream = lane_stream,
    .allocate = allocate,
    .release = release,
    .share = share,
    .map = map,
    .unmap = unmap,
    .record = record,
    .query = query,
    .follow = follow,
    .destroy_event = destroy_event,
    .drain = drain,
    .copy = copy,
    .reduce = reduce,
    .nccl = &nccl_methods,
};
