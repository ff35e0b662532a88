/* These leave the thread without a current context, so that the library cannot lean on one. */
#include "gpu.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_DEVICES = 64 };

struct cuda cuda;

static void restore_context(void)
{
    CUDA_OK(cuda.CtxSetCurrent(NULL));
}

void gpu_start(void)
{
    const char *obstacle = cuda_load(&cuda);
    if (obstacle) {
        fprintf(stderr, "there is no GPU: %s\n", obstacle);
        abort();
    }
    restore_context();
}

void gpu_check(int error, const char *call)
{
    if (error) {
        fprintf(stderr, "%s: %s\n", call, cuda_error_name(&cuda, error));
        abort();
    }
}

static void *shared_stream(int device)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static void *streams[MOST_DEVICES];
    pthread_mutex_lock(&lock);
    if (!streams[device])
        CUDA_OK(cuda.StreamCreate(&streams[device], CUDA_NON_BLOCKING));
    pthread_mutex_unlock(&lock);
    return streams[device];
}

static void *allocate_expandable(int device, size_t size)
{
    /* The driver's CUmemAllocationProp and CUmemAccessDesc. */
    enum { PINNED = 1, ON_DEVICE = 1, READ_AND_WRITE = 3, GRANULE = 2 << 20 };
    const int properties[8] = {PINNED, 0, ON_DEVICE, device};
    const int access[] = {ON_DEVICE, device, READ_AND_WRITE};
    size_t half = (size / GRANULE + 1) * GRANULE;
    void *base, *handle;
    CUDA_OK(cuda.MemAddressReserve(&base, 2 * half, 0, NULL, 0));
    for (size_t i = 0; i < 2; i++) {
        CUDA_OK(cuda.MemCreate(&handle, half, properties, 0));
        CUDA_OK(cuda.MemMap((char *)base + i * half, half, 0, handle, 0));
        CUDA_OK(cuda.MemRelease(handle));
    }
    CUDA_OK(cuda.MemSetAccess(base, 2 * half, access, 1));
    return (char *)base + half - size / 1024 * 512;
}

struct gpu_memory gpu_allocate(int device, enum gpu_kind kind, size_t size, bool default_stream)
{
    CUDA_OK(cuda_use(&cuda, device));
    void *data, *stream = default_stream ? NULL : shared_stream(device);
    if (kind == GPU_PLAIN)
        CUDA_OK(cuda.MemAlloc(&data, size));
    else if (kind == GPU_POOLED)
        CUDA_OK(cuda.MemAllocAsync(&data, size, stream));
    else if (kind == GPU_EXPANDABLE)
        data = allocate_expandable(device, size);
    else if (kind == GPU_MANAGED)
        CUDA_OK(cuda.MemAllocManaged(&data, size, CUDA_ATTACH_GLOBAL));
    else
        CUDA_OK(cuda.MemHostAlloc(&data, size, CUDA_PORTABLE_MAPPED));
    restore_context();
    return (struct gpu_memory){data, size, kind, device, stream};
}

void gpu_free(struct gpu_memory *memory)
{
    CUDA_OK(cuda_use(&cuda, memory->device));
    CUDA_OK(cuda.StreamSynchronize(memory->stream));
    CUDA_OK(memory->kind == GPU_PINNED ? cuda.MemFreeHost(memory->data)
                                       : cuda.MemFree(memory->data));
    restore_context();
    memory->data = NULL;
}

static void copy(const struct gpu_memory *memory, void *to, const void *from, bool waits)
{
    CUDA_OK(cuda_use(&cuda, memory->device));
    CUDA_OK(cuda.MemcpyAsync(to, from, memory->size, memory->stream));
    if (waits)
        CUDA_OK(cuda.StreamSynchronize(memory->stream));
    restore_context();
}

void gpu_upload(const struct gpu_memory *memory, const void *bytes)
{
    copy(memory, memory->data, bytes, false);
}

void gpu_download(const struct gpu_memory *memory, void *bytes)
{
    copy(memory, bytes, memory->data, true);
}
