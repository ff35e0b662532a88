/* A rail carries frames between two members, in order, over one path and device.
 *
 * Its user works in the rail's own memory: it builds a payload in reserved room, and reads one
 * where it arrived. So a reduction can run from one peer's ring straight into another's. */
#ifndef CONVOY_WIRE_RAIL_H
#define CONVOY_WIRE_RAIL_H

#include "wire/codec.h"
#include "wire/frame.h"

struct rail;
struct stores;

struct rail_methods {
    /* Room for a payload, or NULL if the rail is full. Reserving commits to nothing. */
    void *(*reserve)(struct rail *rail, size_t length);
    /* Sends the last reservation, whose length is frame->length. */
    void (*commit)(struct rail *rail, const struct frame *frame);
    /* The oldest frame and its payload, or NULL. Its length is at most FRAME_MAX. */
    const void *(*peek)(struct rail *rail, struct frame *frame);
    /* Drops the frame that was peeked. */
    void (*consume)(struct rail *rail);
    /* Frees the rail. Frames still on their way may be lost. */
    void (*close)(struct rail *rail);
};

/* Memory from convoy_alloc. */
struct region {
    uint64_t id; /* never used again by its member */
    char *base;
    size_t size;
    struct writer key; /* by which a peer maps it; empty if it is private */
};

/* One operation's payloads that are out on loan over one rail. Its address names it. */
struct lender {
    uint64_t mark; /* the rail's; 0 if nothing is out */
};

/* The bulk operation: a payload in a region is lent instead of copied, and the receiver reads it
 * where it lies. Its owner leaves it unchanged until it has come back, or else revokes it. A
 * borrower cannot be stopped from reading, so it confirms afterwards that the loan still stood. */
struct bulk_methods {
    /* As a reservation and its commit. False if not even an empty one would succeed. */
    bool (*lend)(struct rail *rail, const struct frame *frame, const struct region *region,
                 const void *payload, struct lender *lender);
    /* Whether all that the lender has lent is back. */
    bool (*returned)(struct rail *rail, struct lender *lender);
    /* Closing the rail revokes too. */
    void (*revoke)(struct rail *rail, struct lender *lender);
    /* Whether all that has been read of the borrowed frame so far is what was lent. */
    bool (*stands)(struct rail *rail);
    /* Makes a region of the peer readable, until `unmap` or the rail's end. */
    bool (*map)(struct rail *rail, uint64_t id, size_t size, struct reader key);
    void (*unmap)(struct rail *rail, uint64_t id);
};

struct rail {
    const struct rail_methods *methods;
    const struct bulk_methods *bulk; /* NULL if it cannot lend */
    /* Sends the first of these bytes without copying them, as frames with this header but for the
     * length, and has done with them on returning. Returns how many, maybe 0. NULL if it cannot. */
    size_t (*send_run)(struct rail *rail, const struct frame *frame, const void *bytes,
                       size_t size);
    struct stores *stores; /* how to write to its room; NULL unless another process reads that */
    bool borrowed;         /* the frame last peeked needs confirming */
    size_t fragment;       /* the payload that best overlaps a sender's copy with a receiver's */
    const char *error;     /* set, to a string that is never freed, once the rail is broken */
};

#endif
