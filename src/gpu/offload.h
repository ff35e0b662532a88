/* Runs a collective's steps when its tensors are on GPUs.
 *
 * A step takes time here: its sources are taken in, its work is queued, and its result leaves once
 * the GPU is done. So many steps are under way at once, and each target is served on its own.
 *
 * If the vote finds all ranks on GPUs, steps are pieces, and those of one host pass them through
 * their windows. Otherwise steps and frames are those of the host's executor. The bits are the
 * same.
 *
 *   offload.c    takes sources in, and passes results on
 *   compute.c    queues a step's work
 *   remote.c     lets cards move pieces between hosts
 *   delegate.c   hands the whole collective to NCCL instead */
#ifndef CONVOY_GPU_OFFLOAD_H
#define CONVOY_GPU_OFFLOAD_H

#include "gpu/delegate.h"
#include "gpu/remote.h"

/* A step's source. */
struct origin {
    const char *bytes;
    struct room room;  /* if they had to be gathered */
    struct room slots; /* if a card has put them there; what it did not, passes through `room` */
    struct view *view; /* if they came by ticket */
    struct ticket ticket;
    int rank;
};

struct delivery {
    int rank;
    bool by_ticket, is_sent;
    struct way_out way;
    size_t sent;
};

struct offloaded_step {
    struct list node;
    struct fence fence;
    bool is_computed, is_lent;
    int source_count, target_count;
    struct origin origins[STEP_MAX_PEERS];
    struct delivery deliveries[STEP_MAX_PEERS];

    /* The result. */
    size_t size, fragment; /* in all, and in one frame */
    struct frame frame;
    struct room slots, pinned;
    struct ticket ticket;  /* zeros until it is issued */
    struct operand output; /* zeros, unless its slices on the host are still to get it */
    size_t to;
};

/* Another rank of this host. */
struct neighbour {
    struct view *view; /* of its window, if that is open */
    bool reads_mine;
};

struct offload {
    struct executor executor;
    struct work *work;
    bool ready; /* the application's streams have been waited for; its owner sets it */
    struct delegation delegation;
    struct remotes remotes;

    struct neighbour *neighbours; /* by place on the host; NULL without pieces */
    int greetings;                /* the moves of greeting them that have been made */

    struct list steps;       /* whose work is queued, oldest first */
    int step_count, backlog; /* those; and of them, the ones with targets */
    struct room buffers;     /* the schedule's two */

    /* The step that is being taken in. */
    struct offloaded_step *begun;
    int source;
    size_t received;

    bool moved;
    int awaited;
};

/* For one that is zeroed. */
void offload_init(struct offload *offload, struct work *work, uint64_t space);

/* Moves what is still under way to `fence`. Its memory stays with the work. */
void offload_abandon(struct offload *offload, struct fence *fence);

/* For the collective's present step, whose remote sources have come. Turns the deliveries to
 * pinned memory if the window is full. */
void compute_step(struct offload *offload, struct collective *collective, int ranks,
                  struct offloaded_step *queued);

#endif
