/* What the engine keeps for each member that it has heard of, this one included. */
#ifndef CONVOY_ENGINE_PEER_H
#define CONVOY_ENGINE_PEER_H

#include "engine/member.h"

/* What a frame costs in credit beyond its payload: about what its receiver spends to keep it. */
enum { FRAME_OVERHEAD = 256 };

/* The search for a path: see path.c. */
struct negotiation {
    struct list node;
    struct link *link;
    bool wanted, connected, they_confirmed;
    bool ended; /* no link will open again */
    int probes_sent, probes_heard;
    int64_t deadline;
    char failures[ERROR_TEXT_SIZE / 2];
};

/* Messages to the peer: see send.c. Each list holds requests. */
struct outbound {
    struct list held;        /* not yet opened */
    struct list wanted;      /* to be opened without credit */
    convoy_request *opening; /* its first frames are being written */
    struct list offered;     /* wait to be pulled */
    struct list pulled;      /* the first is being written */
    int64_t credit;
    size_t eager_limit;
    uint64_t opened;
    bool stalled;
    struct writer wants;
};

/* Messages from the peer: see receive.c. */
struct inbound {
    struct list posted;                      /* requests */
    struct list unexpected, claimed, pulled; /* messages */
    convoy_message *opening;
    uint64_t opened;
    size_t grant, freed; /* the credit that the peer has in all, and what is owed back to it */
    struct list stalled_node;
};

struct peer {
    convoy_member *member;
    convoy_id id;
    struct link *link; /* NULL unless it is open */
    struct list linked_node, flushing_node;
    unsigned parked;     /* polls for which a collective frame has sat at the link's head */
    struct writer notes; /* struct frame: headers that wait for room in the link */
    struct outbound out;
    struct inbound in;
    struct list channels;

    enum path path; /* in use, or being tried */
    struct transport *transport;
    enum standing standing;
    bool known;  /* its card has come */
    bool buried; /* all that depended on it has failed */
    bool goodbye_expected, goodbye_heard, farewell_heard;
    struct list wisher_node;
    struct wish wish;
    struct card card;
    struct negotiation negotiation;
    struct fault fault; /* set once it is gone or unreachable */
};

/* ---- peer.c ---- */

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

/* Returns whether no note is left. */
bool peer_flush_notes(struct peer *peer);

void peer_destroy(struct peer *peer);

static inline void peer_want_flush(struct peer *peer)
{
    if (list_empty(&peer->flushing_node))
        list_append(&peer->member->flushing, &peer->flushing_node);
}

/* ---- path.c ---- */

/* Begins to look for a link, unless that has been done. */
void path_open(struct peer *peer);

void path_receive(struct peer *peer, struct reader message);
bool path_poll(struct peer *peer);
void path_tend(struct peer *peer, int64_t now);

/* Gives up an open link. If the peer turns out to live, it is unreachable for this reason. */
void path_break(struct peer *peer, const char *reason);

void path_close(struct peer *peer);

#endif
