/* What one operation queues on GPUs, the memory that it holds for that, and how it learns that the
 * work has been done.
 *
 * Nothing here waits. The first error is kept, and turns later work into nothing, so a caller
 * checks once. */
#ifndef CONVOY_GPU_WORK_H
#define CONVOY_GPU_WORK_H

#include "gpu/window.h"

/* A point in a stream. */
struct mark {
    struct mark *next;
    int gpu;
    bool is_own; /* the stream is a lane */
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

    int gpu;        /* of some tensor; 0 if all are merely pinned */
    bool is_on_one; /* all tensors are on that */
    struct list blocks;
    uint64_t slots;      /* of that GPU's window */
    struct writer views; /* struct view * */
};

/* Memory on the way: a pinned block, or slots of the window. Zeros are none. */
struct room {
    char *memory;
    size_t size;
    struct block *block;
    uint64_t slots;
};

static inline bool work_failed(const struct work *work)
{
    return work->fault.status != CONVOY_OK;
}

static inline struct window *work_window(const struct work *work)
{
    return work->devices->gpus[work->gpu].window;
}

/* ---- Memory ---- */

/* None on failure. */
struct room work_pin(struct work *work, size_t size);

/* Up to `size` bytes, as many as are free in a row. None is no failure. */
struct room work_take_slots(struct work *work, size_t size, convoy_id reader);

/* Once its own work is through with it. Revokes its tickets. */
void work_free(struct work *work, struct room *room);

/* As view_open, and held from now on. */
struct view *work_view(struct work *work, const struct window_key *key);

/* Gives back all that it holds. */
void work_release(struct work *work);

/* ---- Work ---- */

/* As layout_read and layout_write. A tensor on the host is copied at once. */
void work_copy(struct work *work, const struct layout *layout, size_t offset, size_t size,
               void *packed, enum layout_access access);

/* Between memory that the GPU reaches. */
void work_move(struct work *work, void *to, const void *from, size_t size, bool both_pinned);

void work_reduce(struct work *work, const struct reduction *reduction);

/* Makes later work on `gpu` come after that so far on `other`. */
void work_follow(struct work *work, int gpu, int other);

/* Adds all work since the last fence to `fence`. */
void work_fence(struct work *work, struct fence *fence);

/* Adds what an application has queued on `stream`, and returns that stream's GPU. A default stream
 * is that of `gpu`, or, for memory that all GPUs share, of the thread's current one. */
int work_fence_stream(struct work *work, struct fence *fence, int gpu, bool is_shared,
                      void *stream);

bool work_passed(struct work *work, struct fence *fence);

/* Stops caring for a fence. */
void work_forget(struct work *work, struct fence *fence);

/* Empties `from` into `to`. */
void fence_merge(struct fence *to, struct fence *from);

#endif
