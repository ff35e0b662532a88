/* The GPU's side of an operation, its *staging*. Operations with no CUDA tensor have none.
 *
 * It first waits for the work that was queued on the tensors' streams. Bytes then move in pieces on
 * the library's own streams, through device windows or pinned memory. To a message it is the source
 * or the sink, and to a collective the executor.
 *
 * However an operation ends, it does so only once the GPU has done all that was queued for it. */
#ifndef CONVOY_GPU_STAGING_H
#define CONVOY_GPU_STAGING_H

#include "message/message.h"
#include "tensor/layout.h"

struct collective;
struct staging;

/* All of one member's. */
struct gpus {
    struct list busy;  /* stagings that wait for a GPU */
    struct list ended; /* the host has yet to hear of them */
    struct list spares;
    struct devices *devices; /* NULL until a tensor is in CUDA memory */
    const struct settings *settings;
    const convoy_id *self;
};

void gpus_init(struct gpus *gpus, const struct settings *settings, const convoy_id *self);

/* Call on each tick. */
void gpus_tend(struct gpus *gpus, bool (*is_live)(struct gpus *gpus, convoy_id id), int64_t now);

/* No more collectives will run in this space. */
void gpus_end_space(struct gpus *gpus, uint64_t space);

/* Waits for all that was queued on the library's own streams. */
void gpus_drain(struct gpus *gpus);

/* After all stagings are freed. */
void gpus_destroy(struct gpus *gpus);

static inline bool gpus_are_busy(const struct gpus *gpus)
{
    return !list_empty(&gpus->busy);
}

/* Advances the busy stagings, which may end transfers. Returns whether any moved. */
bool gpus_poll(struct gpus *gpus);

/* Whether a GPU has work whose end somebody waits for. It rings no bell. */
bool gpus_are_awaited(const struct gpus *gpus);

/* How GPU tensors travel from a peer, in words. `is_near` if its link crosses no network. */
void gpus_describe_way(const struct gpus *gpus, convoy_id peer, bool is_near, char *text,
                       size_t size);

struct staging_event {
    void *owner;
    /* The operation may end, with `fault`. Otherwise it goes on without its staging: all its
     * tensors were merely pinned, and their streams are through with them. */
    bool is_final;
    struct fault fault;
};

/* The queue of events. The host frees the owner's staging. False if there is none. */
bool gpus_next_event(struct gpus *gpus, struct staging_event *event);

/* Finds where a checked tensor lies, and notes its stream. Sets *to if that is NULL and one is
 * needed, also on failure. */
convoy_status staging_add(struct gpus *gpus, struct staging **to, void *owner, bool sends,
                          struct layout *layout, const convoy_tensor *tensor, const char *argument);

/* After the last tensor has been added, one of these. The first replaces the transfer's payload. */
void staging_serve_transfer(struct staging *staging, struct transfer *transfer,
                            const struct layout *tensors, size_t count);
void staging_serve_collective(struct staging *staging, struct collective *collective,
                              uint64_t space);

/* The operation is over but for the GPU. The first outcome stands; `fault` is NULL on success. */
void staging_finish(struct staging *staging, const struct fault *fault);
bool staging_is_finishing(const struct staging *staging);

void staging_free(struct staging *staging);

#endif
