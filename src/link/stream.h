/* A stream makes one rail of frames out of the network rails of a link, however they come and go.
 *
 * Frames gather in numbered batches. The sender keeps each until the receiver has it, and sends it
 * again on another rail if need be. The receiver puts them in order, and drops what it has seen.
 *
 *   outflow.c   gathers batches and keeps them
 *   stripe.c    chooses a rail for each, and learns each rail's speed
 *   inflow.c    takes them in, and hands their frames on
 *   area.c      the memory in which their bytes lie
 *   stream.c    its life and its turn */
#ifndef CONVOY_LINK_STREAM_H
#define CONVOY_LINK_STREAM_H

#include "link/track.h"

/* A sender stops once the receiver holds this much that it has not consumed. */
#define HOLD_LIMIT (32 * MIB)

/* What a link may have unacknowledged. All that exceeds the least comes out of the budget. */
#define LEAST_WINDOW (2 * MIB)
#define WINDOW_BUDGET (256 * MIB)

/* On a single rail, a batch asks for an answer once this much has gone without. */
#define ASKING_COST (LEAST_WINDOW / 4)

/* From here on, a batch's time on the wire counts for more than its latency. */
#define LARGE_BATCH (32 * KIB)

/* What a batch costs beyond its body: about what is spent to keep it. */
#define BATCH_OVERHEAD ((size_t)256)

enum area_kind {
    AREA_BLOCK,   /* the library's own */
    AREA_LENT,    /* a tensor that is being sent */
    AREA_LANDING, /* one that is being received */
};

struct area {
    enum area_kind kind;
    char *base;
    size_t size;
    struct far_memory *far; /* as in struct region */
    struct list batches;    /* whose bytes lie here */
    struct list pins;
    struct list node;            /* among the spare blocks, or a stream's loans */
    size_t used;                 /* of a block; of a landing, whether any */
    bool is_held;                /* a block that a stream is filling */
    const struct lender *lender; /* of a loan */
};

struct batch {
    struct list node, area_node, track_node;
    struct stream *stream;
    struct area *area; /* NULL once a landing has been withdrawn from under it */
    char *bytes;
    size_t size;
    uint64_t number;
    bool is_run;
    bool asks;          /* one that has arrived did */
    struct frame frame; /* these two are a run's */
    struct place place;

    struct track *track; /* that has carried it out, or that is reading it in */
    uint32_t end;        /* in that track's count */
    bool may_be_read;    /* its sender waits for it, and so is there to confirm a read */
    bool is_on_loan;     /* and it has gone that way */
    struct read read;
};

struct outflow {
    struct list kept;      /* by number */
    struct batch *filling; /* the last of them, while frames can be added */
    struct batch *unsent;  /* none before it lacks a track */
    struct area *block;
    struct list loans;
    struct lender *escort;        /* of the frame that is reserved */
    uint64_t made, acknowledged;  /* numbers */
    uint64_t made_when_asked;     /* by a lender */
    uint64_t charged, they_freed; /* costs */
    size_t kept_cost, window, batch_limit;
};

struct inflow {
    struct list arrived; /* by number; those below `received` have no gap */
    struct area *block;
    uint64_t received, told_received;
    uint64_t charged, freed, told_freed; /* costs */
    /* The batch whose frames are being consumed: the first that has arrived, or one that is still
     * in its transport's buffer. */
    struct batch *head;
    size_t done, step; /* of its bytes; and those of the frame that was peeked */
};

struct stream {
    struct rail rail;
    struct link *link;
    struct list due_node;
    struct outflow out;
    struct inflow in;
    struct track *lead; /* for small batches; NULL if no track is in use */
    int width;          /* tracks in use */
    bool has_failed_track, has_idle_track;
    int quiet_ticks;
    uint64_t charged_at_tick;
    int64_t clock; /* as it was when the batches now leaving began to */
};

static inline struct stream *stream_of(struct rail *rail)
{
    return container_of(rail, struct stream, rail);
}

static inline size_t batch_cost(const struct batch *batch)
{
    return BATCH_OVERHEAD + batch->size;
}

/* For a track's counts, which wrap. */
static inline bool has_reached(uint32_t count, uint32_t goal)
{
    return (int32_t)(count - goal) >= 0;
}

/* ---- stream.c ---- */

/* Zeros, for bodies and payloads that mean nothing. Nobody writes here. */
extern char stream_filler[BATCH_BODY_MAX];

/* NULL if memory ran out. */
struct stream *stream_create(struct link *link);

/* Its tracks have no rail. */
void stream_destroy(struct stream *stream);

/* It will have a turn at the next flush. */
static inline void stream_wake(struct stream *stream)
{
    if (list_empty(&stream->due_node))
        list_append(&stream->link->links->due, &stream->due_node);
}

/* Sends all that it can. False if something must wait for room in a rail. */
bool stream_send(struct stream *stream);

void stream_tend(struct stream *stream);

/* ---- outflow.c ---- */

void *outflow_reserve(struct rail *rail, size_t length);
void outflow_commit(struct rail *rail, const struct frame *frame);
bool outflow_lend(struct rail *rail, const struct frame *frame, const struct loan *loan);
bool outflow_returned(struct rail *rail, struct lender *lender);
void outflow_revoke(struct rail *rail, struct lender *lender);

/* Moves a run's bytes from its tensor to a block. If that fails, the stream is broken. */
bool outflow_keep_copy(struct batch *run);

/* False if the counts make no sense. */
bool outflow_take_news(struct stream *stream, const struct batch_header *header);

/* Has all that went by this track sent again. */
void outflow_recall(struct stream *stream, const struct track *track);

/* Whether it waits to hear from the peer. */
bool outflow_is_waiting(const struct stream *stream);

/* ---- stripe.c ---- */

/* Call when a track has come up or gone down, and on each tick. */
void stripe_review(struct stream *stream);

/* Sends the batches that have no track yet. False if some must wait for room. */
bool stripe_send(struct stream *stream);

/* Moves batches from a track that lags to one that has nothing to do. */
void stripe_hedge(struct stream *stream);

/* These send a batch of that kind, and return false if there is no room. */
bool stripe_send_news(struct track *track);
bool stripe_send_ping(struct track *track, size_t size);

/* False if the counts make no sense. */
bool stripe_take_news(struct track *track, const struct batch_header *header);

void stripe_set_window(struct stream *stream, size_t window);

/* ---- inflow.c ---- */

const void *inflow_peek(struct rail *rail, struct frame *frame);
void inflow_consume(struct rail *rail);

/* Takes any batch but a probe. Returns what is wrong with it, or NULL. */
const char *inflow_arrive(struct track *track, const struct batch_header *header,
                          struct reader rest);

/* Has news sent on this track at the next flush, for a batch that asked. */
void inflow_answer(struct track *track);

/* What the track has taken in, up to the first read that has not ended. */
uint32_t inflow_count_taken(const struct track *track);

/* Drops what a track was reading when its rail closed. */
void inflow_forget(struct stream *stream, struct track *track);

/* ---- area.c ---- */

/* A batch with no bytes yet. NULL if memory ran out, which breaks the stream. */
struct batch *batch_create(struct stream *stream);
void batch_free(struct batch *batch);

/* Says where its bytes lie; `area` may be NULL. */
void batch_place(struct batch *batch, struct area *area, char *bytes);

/* Room at the end of *block, or of a new one that takes its place. NULL as above. */
char *block_find_room(struct stream *stream, struct area **block, size_t size);

/* Gives the batch such room for its `size`. */
bool block_house(struct area **block, struct batch *batch);

void block_release(struct links *links, struct area **block);

/* NULL if memory ran out. */
struct area *area_create(enum area_kind kind, const struct region *region);
void area_free(struct area *area);

struct pin {
    struct list area_node, transport_node;
    struct transport *transport;
    void *handle; /* NULL if the memory cannot be pinned */
    struct writer key;
};

/* NULL unless that transport's card can reach the area. */
const struct pin *area_pin(struct area *area, struct transport *transport);

void pins_undo(struct transport *transport);
void blocks_destroy(struct links *links);

#endif
