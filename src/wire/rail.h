/* A rail joins two members over one path and device, and keeps the order of what it carries.
 *
 * One that loses nothing carries frames. Its user works in the rail's own memory: it builds a
 * payload in reserved room, and reads one where it arrived. So a reduction can run from one peer's
 * ring straight into another's.
 *
 * One that crosses a network carries batches, and may fail. Of several such, src/link makes a rail
 * of the first kind. */
#ifndef CONVOY_WIRE_RAIL_H
#define CONVOY_WIRE_RAIL_H

#include "wire/batch.h"
#include "wire/codec.h"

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
    /* Frees the rail, of either kind, once no read of it can write any more. What is still on its
     * way may be lost. */
    void (*close)(struct rail *rail);
};

/* ---- The bulk operation ---- */

/* A GPU's memory, which a card can reach and the processor cannot. */
struct far_memory {
    bool (*fetch)(struct far_memory *memory, void *to, const void *from, size_t size); /* waits */
};

/* Memory that payloads are lent from: a block of convoy_alloc, or for a network any tensor. */
struct region {
    uint64_t id; /* never used again by its member */
    char *base;
    size_t size;
    struct writer key;      /* by which a peer maps it; empty if it is private */
    struct far_memory *far; /* or NULL */
};

/* One operation's payloads that are out on loan over one rail. Its address names it. */
struct lender {
    uint64_t mark; /* the rail's; 0 if nothing is out */
};

struct loan {
    const char *bytes;
    const struct region *region;
    struct lender *lender;
    struct place place;
};

/* A payload is lent instead of copied, and is read where it lies. Its owner leaves it unchanged
 * until it has come back, or else revokes it. A borrower cannot be stopped from reading, so it
 * confirms afterwards that the loan still stood. */
struct bulk_methods {
    /* As a reservation and its commit. False if not even an empty one would succeed. */
    bool (*lend)(struct rail *rail, const struct frame *frame, const struct loan *loan);
    /* Whether all that the lender has lent is back. */
    bool (*returned)(struct rail *rail, struct lender *lender);
    /* Closing the rail revokes too. */
    void (*revoke)(struct rail *rail, struct lender *lender);
    /* Whether all that has been read of the borrowed frame so far is what was lent. */
    bool (*stands)(struct rail *rail);
    /* Makes a region of the peer readable, until `unmap` or the rail's end. Both are NULL if the
     * rail can lend any memory. */
    bool (*map)(struct rail *rail, uint64_t id, size_t size, struct reader key);
    void (*unmap)(struct rail *rail, uint64_t id);
};

/* ---- Networks ---- */

/* A read of the peer's memory. */
struct read {
    void *to;
    void *pin; /* of the memory around `to`: see struct transport_methods */
    size_t size;
    bool is_far;    /* `to` is */
    bool has_ended; /* if in failure, the rail has an error */
};

struct network_methods {
    /* Sends one batch, and has done with both parts on returning. False if there is no room. */
    bool (*send)(struct rail *rail, const void *head, size_t head_size, const void *body,
                 size_t size);
    /* A count that grows while any bytes get through, in either direction. May be NULL. */
    uint64_t (*count_traffic)(struct rail *rail);
    /* Whether a rail that has carried its probes can read. These two may be NULL. */
    bool (*can_read)(struct rail *rail);
    void (*read)(struct rail *rail, struct read *read, uint64_t address, struct reader key);
};

/* Neither method sends on a rail or closes one. */
struct rail_user {
    /* Takes a batch, which is gone on return. */
    void (*arrive)(struct rail_user *user, const char *bytes, size_t size);
    /* The rail has an error, or a read has ended. */
    void (*notice)(struct rail_user *user);
};

struct rail {
    const struct rail_methods *methods;
    const struct bulk_methods *bulk;       /* NULL if it cannot lend */
    const struct network_methods *network; /* NULL if it carries frames */
    struct rail_user *user;                /* of a network's, from before it connects */
    struct stores *stores; /* how to write to its room; NULL unless another process reads that */
    bool borrowed;         /* the frame last peeked needs confirming */
    size_t fragment;       /* the payload that best overlaps a sender's copy with a receiver's */
    const char *error;     /* set, to a string that is never freed, once the rail is broken */
};

static inline void rail_fail(struct rail *rail, const char *error)
{
    if (rail->error)
        return;
    rail->error = error;
    if (rail->user)
        rail->user->notice(rail->user);
}

#endif
