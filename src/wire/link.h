/* A link carries frames between two members, in order, over one path.
 *
 * Its user works in the link's own memory: it builds a payload in reserved room, and reads one
 * where it arrived. So a reduction can run from one peer's ring straight into another's. */
#ifndef CONVOY_WIRE_LINK_H
#define CONVOY_WIRE_LINK_H

#include "base/macros.h"
#include "wire/region.h"

#include <stdbool.h>
#include <stdint.h>

#define FRAME_MAX (64 * KIB) /* bytes of payload */

/* What a link between two members holds unread. Schedules send up to four frames ahead. */
#define LINK_CAPACITY (8 * FRAME_MAX)

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames and tensors travel unconverted");

enum frame_kind {
    FRAME_PROBE = 1,  /* proves a new link */
    FRAME_COLLECTIVE, /* one step's data; the header is the operation's signature */
    FRAME_WINDOW,     /* `count` more bytes of FRAME_COLLECTIVE may be sent in `space` */
    FRAME_MESSAGE,    /* opens a message, and carries its first bytes */
    FRAME_MORE,       /* continues the last message opened */
    FRAME_PULL,       /* asks for the tensors of message number `count` */
    FRAME_DATA,       /* carries them */
    FRAME_DISCARD,    /* declines them; `tag` is the status with which their send ends */
    FRAME_ABORT,      /* withdraws message number `count` */
    FRAME_CREDIT,     /* `count` more bytes of messages may be sent; the rest is a receipt */
    FRAME_STALL,      /* the sender is out of credit (`count` is 1), or no longer (0) */
    FRAME_WANT,       /* tells a stalled sender of a receive for `space` and `tag` */
    FRAME_PING,       /* asks whether the link still works */
    FRAME_PONG,
    FRAME_GOODBYE, /* the last frame of a member that leaves, with a receipt */
    FRAME_GAUGE,   /* measures the link; its payload means nothing */
    FRAME_ECHO,    /* answers one, with its `tag` */
    FRAME_REGION,  /* the key to the sender's region number `tag`, of `count` bytes */
    FRAME_MAPPED,  /* that region can be lent from now on */
    FRAME_UNMAP,   /* it has been freed */
};

struct frame {
    uint8_t kind, variant, dtype, op;
    uint32_t length; /* of the payload */
    uint64_t space;  /* the group and its round or epoch; 0 between peers */
    uint64_t tag;
    uint64_t count;
};

struct link;

struct link_methods {
    /* Room for a payload, or NULL if the link is full. Reserving commits to nothing. */
    void *(*reserve)(struct link *link, size_t length);
    /* Sends the last reservation, whose length is frame->length. */
    void (*commit)(struct link *link, const struct frame *frame);
    /* The oldest frame and its payload, or NULL. Its length is at most FRAME_MAX. */
    const void *(*peek)(struct link *link, struct frame *frame);
    /* Drops the frame that was peeked. */
    void (*consume)(struct link *link);
    /* Frees the link. Frames still on their way may be lost. */
    void (*close)(struct link *link);
};

/* One operation's payloads that are out on loan over one link. Its address names it. */
struct lender {
    uint64_t mark; /* the link's; 0 if nothing is out */
};

/* A payload in a region can be lent instead of copied. Its owner leaves it unchanged until it has
 * come back, or else revokes it. A borrower cannot be stopped from reading, so it confirms
 * afterwards that the loan still stood. */
struct lending_methods {
    /* As a reservation and its commit. False if not even an empty one would succeed. */
    bool (*lend)(struct link *link, const struct frame *frame, const struct region *region,
                 const void *payload, struct lender *lender);
    /* Whether all that the lender has lent is back. */
    bool (*returned)(struct link *link, struct lender *lender);
    /* Closing the link revokes too. */
    void (*revoke)(struct link *link, struct lender *lender);
    /* Whether all that has been read of the borrowed frame so far is what was lent. */
    bool (*stands)(struct link *link);
    /* Makes a region of the peer readable, until `unmap` or the link's end. */
    bool (*map)(struct link *link, uint64_t id, size_t size, struct reader key);
    void (*unmap)(struct link *link, uint64_t id);
};

struct link {
    const struct link_methods *methods;
    const struct lending_methods *lending; /* NULL if it cannot lend */
    /* Sends the first of these bytes without copying them, as frames with this header but for the
     * length, and has done with them on returning. Returns how many, maybe 0. NULL if it cannot. */
    size_t (*send_run)(struct link *link, const struct frame *frame, const void *bytes,
                       size_t size);
    bool borrowed;     /* the frame last peeked needs confirming */
    size_t fragment;   /* the payload that best overlaps a sender's copy with a receiver's */
    const char *error; /* set, to a string that is never freed, once the link is broken */
};

/* Call after reading a peeked frame's payload, and before using what was read. */
static inline bool link_confirm(struct link *link)
{
    return likely(!link->borrowed) || link->lending->stands(link);
}

/* `link` may be NULL, for one that has closed. */
static inline bool link_returned(struct link *link, struct lender *lender)
{
    return lender->mark == 0 || (link && link->lending->returned(link, lender));
}

static inline void link_revoke(struct link *link, struct lender *lender)
{
    if (unlikely(lender->mark != 0) && link)
        link->lending->revoke(link, lender);
    lender->mark = 0;
}

#endif
