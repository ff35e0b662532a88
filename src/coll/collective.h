/* The one executor: runs a collective's schedules, step by step, over any exchange of frames. */
#ifndef CONVOY_COLL_COLLECTIVE_H
#define CONVOY_COLL_COLLECTIVE_H

#include "base/list.h"
#include "coll/schedule.h"
#include "coll/signature.h"
#include "tensor/layout.h"

/* An output this large has left the cache before anyone reads it. Bypassing the cache then spares
 * reading each line that is about to be overwritten. */
#define STREAMING_MIN_BYTES (8 * MIB)

struct exchange;
struct offload;

/* As struct link_methods, but by rank, and for the collective frames of one group. */
struct exchange_methods {
    void *(*reserve)(struct exchange *exchange, int rank, size_t length);
    void (*commit)(struct exchange *exchange, int rank, const struct frame *frame);
    const void *(*peek)(struct exchange *exchange, int rank, struct frame *frame);
    void (*consume)(struct exchange *exchange, int rank, size_t length);
};

struct exchange {
    const struct exchange_methods *methods;
    int rank, size;
    char *workspace; /* allocated on first need; the exchange's owner frees it */
};

/* The tensors that a collective copies from one rank to others. */
struct spread {
    const struct layout *tensors;
    size_t count;
    const int *ranks;         /* that take part; NULL for all */
    int position, size, root; /* among those */
};

/* Every collective begins with an allreduce, if only an empty one. So it cannot succeed anywhere
 * until all ranks have shown the same signature. */
struct collective {
    struct frame signature;
    const struct layout *input, *output; /* of the allreduce; NULL if it is empty */
    struct spread spread;                /* follows it */
    struct offload *offload;             /* NULL if all tensors are on the host */

    /* The executor's. */
    size_t phase; /* 0 in the allreduce, then 1 + the tensor being spread */
    int64_t index;
    struct schedule schedule;
    struct step step;
    bool wrote;           /* some output has been overwritten */
    int awaited;          /* the rank that blocks it, or that disagrees */
    struct frame dissent; /* what that rank sent */

    /* The group's. */
    struct list node;
    uint64_t sequence;
};

enum collective_state {
    COLLECTIVE_BLOCKED, /* on `awaited`, with nothing done in this call */
    COLLECTIVE_MOVED,
    COLLECTIVE_DONE,
    COLLECTIVE_MISMATCHED,
    COLLECTIVE_NO_MEMORY,
    COLLECTIVE_DEVICE_FAILED, /* the offload has the fault */
};

void collective_start(struct collective *collective, const struct exchange *exchange);

/* Runs a bounded number of steps. */
enum collective_state collective_advance(struct collective *collective, struct exchange *exchange);

/* ---- Shared with offload.c ---- */

/* Finds the next step that is not idle. False if there is none. */
bool collective_next_step(struct collective *collective);

static inline int collective_rank_of(const struct collective *collective, int place)
{
    return collective->phase > 0 && collective->spread.ranks ? collective->spread.ranks[place]
                                                             : place;
}

static inline const struct layout *collective_output(const struct collective *collective)
{
    return collective->phase > 0 ? &collective->spread.tensors[collective->phase - 1]
                                 : collective->output;
}

/* Looks for the frame of `size` bytes that the step needs from another rank. */
static inline enum collective_state collective_peek(struct collective *collective,
                                                    struct exchange *exchange, int place,
                                                    size_t size, const void **payload)
{
    struct frame *frame = &collective->dissent;
    collective->awaited = collective_rank_of(collective, place);
    *payload = exchange->methods->peek(exchange, collective->awaited, frame);
    if (!*payload)
        return COLLECTIVE_BLOCKED;
    if (unlikely(!signature_equal(frame, &collective->signature) || frame->length != size))
        return COLLECTIVE_MISMATCHED;
    return COLLECTIVE_MOVED;
}

#endif
