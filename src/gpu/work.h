/* What one operation queues on GPUs, and how it learns that this has been done.
 *
 * Nothing here waits. The first error is kept, and turns later work into nothing, so a caller
 * checks once. */
#ifndef CONVOY_GPU_WORK_H
#define CONVOY_GPU_WORK_H

#include "gpu/devices.h"

/* A point in a stream. */
struct mark {
    struct mark *next;
    int gpu;
    void *stream, *event;
};

/* Points in several streams. Zeros are a fence that has been passed. */
struct fence {
    struct mark *marks;
};

struct work {
    struct devices *devices;
    enum lane lane;
    uint64_t unfenced; /* a bit for each GPU with work since the last fence */
    struct fault fault;
};

static inline bool work_failed(const struct work *work)
{
    return work->fault.status != CONVOY_OK;
}

/* As layout_read and layout_write. A tensor on the host is copied at once. */
void work_copy(struct work *work, const struct layout *layout, size_t offset, size_t size,
               void *packed, enum layout_access access);

void work_reduce(struct work *work, int gpu, const struct reduction *reduction);

/* Makes later work on `gpu` come after that so far on `other`. */
void work_follow(struct work *work, int gpu, int other);

/* Adds all work since the last fence to `fence`. */
void work_fence(struct work *work, struct fence *fence);

/* Adds what an application has queued on `stream`, for a tensor on `gpu`. */
void work_fence_stream(struct work *work, struct fence *fence, int gpu, void *stream);

bool work_passed(struct work *work, struct fence *fence);

/* Stops caring for a fence. */
void work_forget(struct work *work, struct fence *fence);

/* Empties `from` into `to`. */
void fence_merge(struct fence *to, struct fence *from);

#endif
