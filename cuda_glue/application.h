/* The CUDA driver for this project's programs: the benchmark, the examples and the tests. They load
 * it only when asked to use a GPU, so they build without a toolkit and start without a driver. */
#ifndef CONVOY_CUDA_APPLICATION_H
#define CONVOY_CUDA_APPLICATION_H

#include <dlfcn.h>
#include <stddef.h>

/* Name in cuda.h without "cu", suffix of its symbol, parameters. Handles and device pointers are
 * void *, and a result is 0 on success. */
/* clang-format off */
#define EACH_CUDA_FUNCTION(apply)                                                                 \
    apply(Init, "", (unsigned flags))                                                             \
    apply(GetErrorName, "", (int error, const char **name))                                       \
    apply(DeviceGetCount, "", (int *count))                                                       \
    apply(DevicePrimaryCtxRetain, "", (void **context, int device))                               \
    apply(DevicePrimaryCtxGetState, "", (int device, unsigned *flags, int *active))               \
    apply(CtxSetCurrent, "", (void *context))                                                     \
    apply(CtxGetCurrent, "", (void **context))                                                    \
    apply(MemAlloc, "_v2", (void **memory, size_t size))                                          \
    apply(MemAllocAsync, "", (void **memory, size_t size, void *stream))                          \
    apply(MemAllocManaged, "", (void **memory, size_t size, unsigned flags))                      \
    apply(MemHostAlloc, "", (void **memory, size_t size, unsigned flags))                         \
    apply(MemCreate, "", (void **handle, size_t size, const void *properties, size_t flags))      \
    apply(MemRelease, "", (void *handle))                                                         \
    apply(MemAddressReserve, "", (void **memory, size_t size, size_t alignment, void *hint,       \
          size_t flags))                                                                          \
    apply(MemMap, "", (void *memory, size_t size, size_t offset, void *handle, size_t flags))     \
    apply(MemSetAccess, "", (void *memory, size_t size, const void *access, size_t count))        \
    apply(MemFree, "_v2", (void *memory))                                                         \
    apply(MemFreeHost, "", (void *memory))                                                        \
    apply(MemcpyAsync, "", (void *to, const void *from, size_t size, void *stream))               \
    apply(StreamCreate, "", (void **stream, unsigned flags))                                      \
    apply(StreamSynchronize, "", (void *stream))                                                  \
    apply(StreamBeginCapture, "_v2", (void *stream, int mode))                                    \
    apply(StreamEndCapture, "", (void *stream, void **graph))                                     \
    apply(StreamWaitValue32, "_v2", (void *stream, void *word, unsigned least, unsigned flags))   \
    apply(ModuleLoadData, "", (void **module, const void *image))                                 \
    apply(ModuleGetFunction, "", (void **function, void *module, const char *name))               \
    apply(LaunchKernel, "", (void *function, unsigned blocks_x, unsigned blocks_y,                \
          unsigned blocks_z, unsigned threads_x, unsigned threads_y, unsigned threads_z,          \
          unsigned shared_bytes, void *stream, void **arguments, void **extra))
/* clang-format on */

enum { CUDA_NON_BLOCKING = 1, CUDA_ATTACH_GLOBAL = 1, CUDA_PORTABLE_MAPPED = 3 };

struct cuda {
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define DECLARE(name, suffix, parameters) int(*name) parameters;
    EACH_CUDA_FUNCTION(DECLARE)
#undef DECLARE
    int device_count;
};

static inline const char *cuda_error_name(const struct cuda *cuda, int error)
{
    const char *name;
    return cuda->GetErrorName(error, &name) == 0 ? name : "an unknown CUDA error";
}

/* Returns NULL, or else why there is no GPU. */
static inline const char *cuda_load(struct cuda *cuda)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver)
        return dlerror();
#define FIND(name, suffix, parameters) {(void **)&cuda->name, "cu" #name suffix},
    const struct {
        void **function;
        const char *symbol;
    } wanted[] = {EACH_CUDA_FUNCTION(FIND)};
#undef FIND
    for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++)
        if (!(*wanted[i].function = dlsym(driver, wanted[i].symbol)))
            return dlerror();
    int error = cuda->Init(0);
    if (!error)
        error = cuda->DeviceGetCount(&cuda->device_count);
    return error ? cuda_error_name(cuda, error) : NULL;
}

/* Makes a device's primary context the thread's current one. */
static inline int cuda_use(const struct cuda *cuda, int device)
{
    void *context;
    int error = cuda->DevicePrimaryCtxRetain(&context, device);
    return error ? error : cuda->CtxSetCurrent(context);
}

#endif
