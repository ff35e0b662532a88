/* What the library needs of a GPU. cuda_glue/ implements it, as a module loaded on first use. */
#ifndef CONVOY_GPU_DRIVER_H
#define CONVOY_GPU_DRIVER_H

#include "coll/schedule.h"
#include "reduce/reduce.h"
#include "tensor/layout.h"

#define DRIVER_MODULE "libconvoy-cuda.so.0"
#define DRIVER_SYMBOL "convoy_cuda_driver"

/* The library's own streams on each GPU. They never wait for an application's stream, so work on
 * them always ends. There are two so that both directions of the bus can be busy. */
enum lane { LANE_OUT, LANE_IN, LANES };

struct context; /* a hold on one GPU, with its lanes and kernels */

/* A collective of contiguous tensors. Either list is NULL if this rank has no use for it. */
struct nccl_call {
    const struct task *task;
    convoy_op op;
    const struct layout *inputs, *outputs;
    size_t tensor_count;
};

enum { NCCL_ID_SIZE = 128 };

struct communicator; /* NCCL's, with a stream of its own, since its kernels wait for peers */

/* Those that return a text return NULL on success. */
struct nccl {
    const char *(*load)(int *version);
    bool (*can_run)(const struct nccl_call *call);
    const char *(*make_id)(void *id);

    /* The first two only begin, and `poll` tells of their end. NCCL's groups are per thread, so all
     * these need one that the application never runs on. A communicator that has been set must be
     * closed, also after a failure. */
    const char *(*open)(int ordinal, const void *id, int rank, int size,
                        struct communicator **communicator);
    const char *(*start)(struct communicator *communicator, const struct nccl_call *call);
    const char *(*poll)(struct communicator *communicator, bool *done);

    /* The first waits until no tensor is in use, or returns false if only closing can end that.
     * Closing follows it, and may wait for as long as a peer is frozen. */
    bool (*revoke)(struct communicator *communicator);
    void (*close)(struct communicator *communicator);
};

/* Those that return an int return 0 or an error for `describe`. None waits for the GPU unless it
 * says so, none changes the thread's current context, and none spoils a graph that is being
 * captured. */
struct driver {
    const char *version; /* of the library that it was built with */
    const char *(*describe)(int error, bool *out_of_memory);
    /* The CUDA that the driver is for, and that compiled the kernels: 12040 is 12.4. */
    void (*find_releases)(int *driver, int *compiler);

    int (*open)(int ordinal, struct context **context);
    void (*close)(struct context *context);

    /* Every GPU has a default stream. For that, this leaves *ordinal alone, unless it is to follow
     * the thread's current GPU and there is one. */
    int (*stream_ordinal)(void *stream, bool follows_thread, int *ordinal);
    void *(*lane_stream)(struct context *context, enum lane lane);

    /* Pinned memory serves all GPUs. `release` may wait. */
    int (*allocate)(struct context *context, size_t size, void **memory);
    void (*release)(struct context *context, void *memory);

    /* Memory on the GPU that other processes can map, by a descriptor. It lasts until all have
     * unmapped it or died. These may wait. */
    int (*share)(struct context *context, size_t size, int *descriptor);
    int (*map)(struct context *context, int descriptor, size_t size, char **memory);
    void (*unmap)(struct context *context, char *memory, size_t size);

    /* Creates the event if *event is NULL. */
    int (*record)(struct context *context, void *stream, void **event);
    int (*query)(struct context *context, void *event, bool *done);
    int (*follow)(struct context *context, enum lane lane, void *event);
    void (*destroy_event)(struct context *context, void *event);
    int (*drain)(struct context *context, enum lane lane); /* waits */

    /* As layout_read and layout_write, with `packed` in memory that the GPU reaches. */
    int (*copy)(struct context *context, enum lane lane, const struct layout *layout, size_t offset,
                size_t size, void *packed, enum layout_access access);
    int (*reduce)(struct context *context, enum lane lane, const struct reduction *reduction);

    const struct nccl *nccl;
};

#endif
