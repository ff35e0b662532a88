/* Runs a collective's steps when its tensors are on GPUs.
 *
 * The steps and frames are those of the host's executor, so ranks may mix the two and get the same
 * bits. But a step takes time here: its sources are taken in and its work is queued, and its result
 * leaves once the GPU is done. Several steps are under way at once, each in pinned cells. */
#ifndef CONVOY_GPU_OFFLOAD_H
#define CONVOY_GPU_OFFLOAD_H

#include "coll/collective.h"
#include "gpu/work.h"

enum { OFFLOAD_DEPTH = 16 };

struct offloaded_step {
    struct fence fence;
    unsigned cells;
    char *result;
    struct frame frame; /* that carries the result */
    int target_count, targets[STEP_MAX_PEERS];
    struct operand output; /* zeros, unless its slices on the host are still to get the result */
    size_t to;
};

struct offload {
    struct executor executor;
    struct work *work;
    int gpu;    /* of some tensor; it reduces, and orders the use of the buffers */
    bool ready; /* the application's streams have been waited for; its owner sets it */

    struct block *block;
    unsigned cells_taken, cells_freed, steps_begun, steps_ended;
    bool all_begun;
    struct offloaded_step steps[OFFLOAD_DEPTH];
};

/* For one that is zeroed. */
void offload_init(struct offload *offload, struct work *work, int gpu);

/* Moves what is still under way to `fence`, and hands over the block that it uses. */
struct block *offload_abandon(struct offload *offload, struct fence *fence);

#endif
