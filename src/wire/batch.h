/* What crosses a network: batches of frames. src/link numbers, acknowledges and repeats them. */
#ifndef CONVOY_WIRE_BATCH_H
#define CONVOY_WIRE_BATCH_H

#include "wire/frame.h"

/* As reductions need their inputs. */
#define PAYLOAD_ALIGNMENT ((size_t)16)

/* A record is a frame's header and its payload, padded. */
#define RECORD_SIZE(length) (sizeof(struct frame) + ROUND_UP(length, PAYLOAD_ALIGNMENT))

/* Over TCP a system call for each frame costs a third of the bandwidth, while larger batches leave
 * the cache. */
#define BATCH_BODY_MAX (4 * RECORD_SIZE(FRAME_MAX))

enum batch_kind {
    BATCH_NEWS,    /* no more than the header's counts */
    BATCH_PROBE,   /* proves a new rail; its counts mean nothing */
    BATCH_PING,    /* asks for an answer; its body means nothing */
    BATCH_RECORDS, /* the body is a series of records */
    BATCH_RUN,     /* the body is the payloads of several frames, end to end */
    BATCH_KINDS
};

enum {
    BATCH_ASKS = 1,    /* for news at once, on this rail */
    BATCH_ANSWERS = 2, /* a batch that did */
    BATCH_LENDS = 4,   /* in place of its body come an address and the key to read it there */
};

#define BATCH_CLOCK_UNIT 64 /* nanoseconds */

struct batch_header {
    /* Of the link: this batch's number; that of the first that the sender lacks; and the cost of
     * those that it has consumed. */
    uint64_t number, received, freed;
    /* Of the rail, as costs that wrap: all sent before this batch; all that the sender has taken
     * in; and the last `taken` that it has heard, up to which its loans have stood. */
    uint32_t sent, taken, stood;
    uint32_t size;  /* of the body */
    uint32_t clock; /* of an answer: its sender's, when the batch that asked came in */
    uint16_t depth; /* the frames that its sender needs on their way, to fill the link */
    uint8_t kind, flags;
};

/* Says where a payload will end up: see links_expect. A key of 0 says nothing. */
struct place {
    uint64_t key, offset;
};

/* A run's frames all have this header, but the last may be shorter. */
struct run_header {
    struct batch_header batch;
    struct frame frame;
    struct place place;
};

#define BATCH_MAX (sizeof(struct run_header) + BATCH_BODY_MAX)

#endif
