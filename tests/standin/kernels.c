/* Runs kernels from the source that nvcc compiles, one thread after the other. */
#include "standin.h"

#include <string.h>

struct CUfunc_st {
    const char *name;
    void (*run)(const void *arguments, uint64_t thread, uint64_t threads);
    size_t arguments_size;
    CUfunction next;
};

struct launch {
    CUfunction kernel;
    int device;
    uint64_t threads;
    uint64_t arguments[64];
};

static CUfunction kernels;
static int running_device, launches_to_hook;
static void (*_Atomic interruption)(void);

void standin_interrupt_kernel(int after_launches, void (*hook)(void))
{
    launches_to_hook = after_launches;
    interruption = hook;
}

static void *reach(const void *address, size_t size)
{
    if ((uintptr_t)address % size)
        violation("a kernel touches %zu bytes at %p, which is misaligned", size, address);
    return standin_reach(address, size, running_device, true);
}

#define REGISTER_KERNEL(name, type)                                                  \
    __attribute__((constructor)) static void register_##name(void)                   \
    {                                                                                \
        _Static_assert(sizeof(type) <= sizeof((struct launch){0}.arguments), #name); \
        static struct CUfunc_st kernel = {#name, name, sizeof(type), NULL};          \
        kernel.next = kernels;                                                       \
        kernels = &kernel;                                                           \
    }

#include "../../cuda_glue/kernels.h"
#include "../../examples/heat/kernels.h"

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    CALL(true);
    static const uint32_t fat_binary_magic = 0xba55ed50;
    int driver;
    cuDriverGetVersion(&driver);
    if (memcmp(image, &fat_binary_magic, sizeof fat_binary_magic) != 0 ||
        driver / 1000 < CUDA_VERSION / 1000)
        return CUDA_ERROR_INVALID_IMAGE;
    *module = (CUmodule)image;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod)
{
    CALL(true);
    return hmod ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* The kernel must also be in the image that a real driver would load. */
CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
    CALL(true);
    uint64_t image_size;
    memcpy(&image_size, (const char *)hmod + 8, sizeof image_size);
    *hfunc = kernels;
    while (*hfunc && strcmp((*hfunc)->name, name) != 0)
        *hfunc = (*hfunc)->next;
    return *hfunc && memmem(hmod, image_size, name, strlen(name) + 1) ? CUDA_SUCCESS
                                                                      : CUDA_ERROR_NOT_FOUND;
}

static bool run_launch(void *data)
{
    const struct launch *launch = data;
    running_device = launch->device;
    void (*hook)(void) = interruption;
    hook = hook && launches_to_hook-- == 0 ? hook : NULL;
    for (uint64_t thread = launch->threads; thread-- > 0;) {
        launch->kernel->run(launch->arguments, thread, launch->threads);
        if (hook && thread == launch->threads / 2)
            hook();
    }
    return true;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra)
{
    CALL(true);
    if (gridDimX == 0 || blockDimX == 0 || blockDimX > 1024)
        return CUDA_ERROR_INVALID_VALUE;
    if (gridDimY * gridDimZ * blockDimY * blockDimZ != 1 || sharedMemBytes || extra)
        violation("only launches in one dimension are modelled");
    struct launch launch = {f, current_context()->device, (uint64_t)gridDimX * blockDimX, {0}};
    memcpy(launch.arguments, kernelParams[0], f->arguments_size);
    return standin_queue(hStream, run_launch, &launch, sizeof launch);
}
