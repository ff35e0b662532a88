/* GPU memory for tests, from whichever driver the loader finds. Any error aborts. */
#ifndef TESTS_GPU_H
#define TESTS_GPU_H

#include "../../cuda_glue/application.h"

#include <stdbool.h>

/* Pooled memory is stream-ordered. Expandable memory is as PyTorch's segments of that name: it lies
 * across mappings that were made by hand, and is never freed here. */
enum gpu_kind { GPU_PLAIN, GPU_POOLED, GPU_EXPANDABLE, GPU_MANAGED, GPU_PINNED };

struct gpu_memory {
    unsigned char *data;
    size_t size;
    enum gpu_kind kind;
    int device;
    void *stream;
};

extern struct cuda cuda;

void gpu_start(void);

#define CUDA_OK(call) gpu_check(call, #call)
void gpu_check(int error, const char *call);

/* Its stream is the device's default one, or else one that all such memory of the device shares. */
struct gpu_memory gpu_allocate(int device, enum gpu_kind kind, size_t size, bool default_stream);
void gpu_free(struct gpu_memory *memory);

/* Only queued on its stream; `bytes` is free at once. */
void gpu_upload(const struct gpu_memory *memory, const void *bytes);

/* Waits for its stream, and for no other. */
void gpu_download(const struct gpu_memory *memory, void *bytes);

#endif
