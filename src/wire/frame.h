/* What members say to each other: frames on their link, and messages on the control plane. */
#ifndef CONVOY_WIRE_FRAME_H
#define CONVOY_WIRE_FRAME_H

#include "base/macros.h"

#include <stdbool.h>
#include <stdint.h>

#define FRAME_MAX (64 * KIB) /* bytes of payload */

/* For a series of frames over a network. The kernel handles TCP in packets of a little under 64
 * KiB, or 61.2 with jumbo frames, and one that holds only the last few bytes costs as much as any.
 */
#define NETWORK_FRAME (61 * KIB)

/* What any link holds unread. On one host, schedules send up to four frames ahead. */
#define RAIL_CAPACITY (8 * FRAME_MAX)

/* The most frames that a collective keeps on their way over a link. */
enum { DEPTH_MAX = 256 };

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames and tensors travel unconverted");

enum frame_kind {
    /* Of src/link. */
    FRAME_PROBE = 1, /* proves a new rail */
    FRAME_PING,      /* asks for an answer with its `tag`; its payload means nothing */
    FRAME_PONG,
    FRAME_REGION, /* the key to the sender's region number `tag`, of `count` bytes */
    FRAME_MAPPED, /* that region can be lent from now on */
    FRAME_UNMAP,  /* it has been freed */

    /* Of src/message. */
    FRAME_COLLECTIVE, /* one step's data; the header is the operation's signature */
    FRAME_WINDOW,     /* `count` more bytes of FRAME_COLLECTIVE may be sent in `space` */
    FRAME_GRANT,      /* the same, but in addition to what the window had at first */
    FRAME_MESSAGE,    /* opens a message, and carries its first bytes */
    FRAME_MORE,       /* continues the last message opened */
    FRAME_PULL,       /* asks for the tensors of message number `count`; by ticket if `tag` is 1 */
    FRAME_DATA,       /* carries them */
    FRAME_DISCARD,    /* declines them; `tag` is the status with which their send ends */
    FRAME_ABORT,      /* withdraws message number `count` */
    FRAME_CREDIT,     /* `count` more bytes of messages may be sent; the rest is a receipt */
    FRAME_STALL,      /* the sender is out of credit (`count` is 1), or no longer (0) */
    FRAME_WANT,       /* tells a stalled sender of a receive for `space` and `tag` */
    FRAME_GOODBYE,    /* the last frame of a member that leaves, with a receipt */
    FRAME_KINDS
};

struct frame {
    uint8_t kind, variant, dtype, op;
    uint32_t length; /* of the payload */
    uint64_t space;  /* the group and its round or epoch; 0 between peers */
    uint64_t tag;
    uint64_t count;
};

/* The first byte of a control message, which says for whom it is. */
enum topic { TOPIC_LINK, TOPIC_GROUP, TOPIC_GOODBYE, TOPIC_FAREWELL, TOPIC_INVITATION, TOPICS };

#endif
