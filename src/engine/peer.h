/* What the engine keeps for each member that it has heard of, this one included. */
#ifndef CONVOY_ENGINE_PEER_H
#define CONVOY_ENGINE_PEER_H

#include "engine/member.h"
#include "engine/path.h"
#include "engine/stores.h"

/* What a frame costs in credit beyond its payload: about what its receiver spends to keep it. */
enum { FRAME_OVERHEAD = 256 };

enum { PARKED_TOO_LONG = 1 << 30 };

/* Counts of the messages from one member to another: see receipts.c. */
struct receipt {
    uint64_t arrived, discarded;
};

/* Messages to the peer: see send.c. Each list holds requests. */
struct outbound {
    struct queue held;       /* not yet opened; by space and tag */
    struct list wanted;      /* to be opened without credit */
    convoy_request *opening; /* its first frames are being written */
    struct queue offered;    /* wait to be pulled; by number */
    struct list pulled;      /* the first is being written */
    struct list lent;        /* written, but not yet all read from this member's memory */
    int64_t credit;
    size_t eager_limit;
    uint64_t opened, completed;
    bool stalled;
    struct queue wants; /* bare items: the receives that the peer has named during a stall */
    size_t want_count;
    bool wants_dropped, must_ask; /* there were too many; and a send has been held since */
    struct stores stores;
    struct receipt receipt, excused; /* the peer's latest, and what needs no report any more */
    bool found_no_room;              /* for what this member left behind */
};

/* Messages from the peer: see receive.c. */
struct inbound {
    struct queue posted;         /* requests */
    struct queue unexpected;     /* messages */
    struct list claimed, pulled; /* messages */
    convoy_message *opening;
    uint64_t opened;
    size_t grant, freed; /* the credit that the peer has in all, and what is owed back to it */
    size_t kept;         /* what its messages here cost */
    size_t leftover;     /* its share of the member's leftovers */
    struct receipt receipt, receipted; /* the present one, and the last that was sent */
    int64_t goodbye_waits_since;       /* 0 unless it lacks its answer */
    bool had_no_room;
    struct list stalled_node;
    uint64_t wants_open; /* sent, and not answered by a message */
    size_t wants_named;  /* when all posted receives last were */
    bool wants_owed;     /* they wait for the notes to drain */
};

struct peer {
    convoy_member *member;
    convoy_id id;
    struct link *link; /* NULL unless it is open */
    struct list node, linked_node, flushing_node;
    uint64_t bytes_sent, bytes_received; /* of payload */
    unsigned parked;     /* polls for which a collective frame has sat at the link's head */
    struct writer notes; /* struct frame: headers that wait for room in the link */
    bool notes_overflowed;
    struct outbound out;
    struct inbound in;
    struct list channels;
    struct table channels_by_space;
    struct list exposures; /* this member's regions that the peer was asked to map */

    enum path path;              /* in use, or being tried */
    struct transport *transport; /* NULL between attempts, and to itself */
    int64_t unanswered;          /* how long it has been awaited since its last FRAME_PONG */
    enum standing standing;
    uint64_t loss_order; /* how many were found gone before it */
    bool known;          /* its card has come */
    bool buried;         /* all that depended on it has failed */
    bool goodbye_expected, goodbye_heard, farewell_heard;
    bool in_use; /* see reclaim.c */
    unsigned holds;
    struct list former_node, wisher_node;
    struct wish wish;
    struct card card;
    struct negotiation negotiation;
    struct fault fault; /* set once it is gone or unreachable */
};

/* NULL unless the peer's link is a shared ring. */
static inline struct stores *stores_of(struct peer *peer)
{
    return peer->path == PATH_SHM ? &peer->out.stores : NULL;
}

/* ---- peer.c ---- */

/* NULL if the member has no record, and is not known to be gone. */
struct peer *peer_find(convoy_member *member, convoy_id id);

/* Creates a record if there is none. NULL if memory ran out. */
struct peer *peer_get(convoy_member *member, convoy_id id);

const char *peer_name(convoy_member *member, convoy_id id);

/* Takes what the control plane has found. */
void peer_take_events(convoy_member *member);

/* Records that the peer is gone. What depends on it fails when the control plane confirms. */
void peer_mark_gone(struct peer *peer, enum standing standing);

/* Fails all that depends on the peer with its fault. */
void peer_fail(struct peer *peer);

/* Sends a frame without payload, ahead of any message that is not yet opened. */
void peer_note(struct peer *peer, enum frame_kind kind, uint64_t space, uint64_t tag,
               uint64_t count);

void peer_note_frame(struct peer *peer, const struct frame *note);

/* Returns whether no note is left. */
bool peer_flush_notes(struct peer *peer);

void peer_destroy(struct peer *peer);

/* Keeps the member's count in step with the peer's flag. */
static inline void peer_expect_goodbye(struct peer *peer, bool expected)
{
    peer->member->goodbyes_expected -= peer->goodbye_expected;
    peer->goodbye_expected = expected;
    peer->member->goodbyes_expected += expected;
}

static inline void peer_want_flush(struct peer *peer)
{
    if (list_empty(&peer->flushing_node))
        list_append(&peer->member->flushing, &peer->flushing_node);
}

#endif
