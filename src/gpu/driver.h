/* What the library needs of a GPU. cuda_glue/ implements it, as a module loaded on first use. */
#ifndef CONVOY_GPU_DRIVER_H
#define CONVOY_GPU_DRIVER_H

#include "reduce/reduce.h"
#include "tensor/layout.h"

#define DRIVER_MODULE "libconvoy-cuda.so.0"
#define DRIVER_SYMBOL "convoy_cuda_driver"

/* The library's own streams on each GPU. They never wait for an application's stream, so work on
 * them always ends. There are two so that both directions of the bus can be busy. */
enum lane { LANE_OUT, LANE_IN, LANES };

struct context; /* a hold on one GPU, with its lanes and kernels */

/* Those that return an int return 0 or an error for `describe`. None waits for the GPU unless it
 * says so, and none changes the thread's current context. */
struct driver {
    const char *version; /* of the library that it was built with */
    const char *(*describe)(int error, bool *out_of_memory);

    int (*open)(int ordinal, struct context **context);
    void (*close)(struct context *context);

    /* Leaves *ordinal alone for a default stream, which every GPU has. */
    int (*stream_ordinal)(void *stream, int *ordinal);
    void *(*lane_stream)(struct context *context, enum lane lane);

    /* Pinned memory serves all GPUs. `release` may wait. */
    int (*allocate)(struct context *context, size_t size, void **memory);
    void (*release)(struct context *context, void *memory);

    /* Creates the event if *event is NULL. */
    int (*record)(struct context *context, void *stream, void **event);
    int (*query)(struct context *context, void *event, bool *done);
    int (*follow)(struct context *context, enum lane lane, void *event);
    void (*destroy_event)(struct context *context, void *event);
    void (*drain)(struct context *context, enum lane lane); /* waits */

    /* As layout_read and layout_write, with `packed` in memory that the GPU reaches. */
    int (*copy)(struct context *context, enum lane lane, const struct layout *layout, size_t offset,
                size_t size, void *packed, enum layout_access access);
    int (*reduce)(struct context *context, enum lane lane, const struct reduction *reduction);
};

#endif
