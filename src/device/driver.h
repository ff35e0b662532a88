/* What the library needs of a GPU. cuda_glue/ implements it, as a module loaded on first use. */
#ifndef CONVOY_DEVICE_DRIVER_H
#define CONVOY_DEVICE_DRIVER_H

#include "reduce/reduce.h"
#include "tensor/layout.h"

#define DRIVER_MODULE "libconvoy-cuda.so.0"
#define DRIVER_SYMBOL "convoy_cuda_driver"

/* The library's own streams on each GPU. They never wait for an application's stream, so work on
 * them always ends. There are two so that both directions of the bus can be busy. */
enum lane { LANE_OUT, LANE_IN, LANES };

/* An allocation, as another process of this host can map it. */
struct allocation {
    uint64_t id; /* never reused within its process, unlike the address */
    uint64_t base, size;
    uint8_t handle[64];
};

struct context; /* a hold on one GPU, with its lanes and kernels */

/* Those that return an int return 0 or an error for `describe`. None waits for the GPU unless it
 * says so, and none changes the thread's current context. */
struct driver {
    const char *version; /* of the library that it was built with */
    const char *(*describe)(int error, bool *out_of_memory);

    int (*open)(int ordinal, struct context **context);
    void (*close)(struct context *context);

    /* These two do change it, for the sake of UCX and MPI. `leave` undoes a successful `enter`. */
    int (*enter)(struct context *context);
    void (*leave)(void);

    /* Leaves *ordinal alone for a default stream, which every GPU has. */
    int (*stream_ordinal)(void *stream, int *ordinal);
    void *(*lane_stream)(struct context *context, enum lane lane);

    /* Pinned memory serves all GPUs. `release` may wait. */
    int (*allocate)(struct context *context, bool pinned, size_t size, void **memory);
    void (*release)(struct context *context, bool pinned, void *memory);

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

    /* `identify` sets all but the handle, and is false for memory that cannot be exported. */
    bool (*identify)(const void *address, struct allocation *allocation);
    int (*export)(struct context *context, struct allocation *allocation);
    int (*map)(struct context *context, const struct allocation *allocation, void **memory);
    void (*unmap)(struct context *context, void *memory); /* may wait */
};

#endif
