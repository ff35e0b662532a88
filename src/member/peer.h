/* What a member keeps for each other that it has heard of, and for itself. */
#ifndef CONVOY_MEMBER_PEER_H
#define CONVOY_MEMBER_PEER_H

#include "member/member.h"

struct peer {
    convoy_member *member;
    convoy_id id;
    struct mailbox mailbox;
    struct link link;

    struct list node, former_node, wisher_node;
    enum standing standing;
    uint64_t loss_order; /* how many were found gone before it */
    bool known;          /* its card has come */
    bool buried;         /* all that depended on it has failed */
    bool in_use;         /* see reclaim.c */
    unsigned holds;
    int64_t waited; /* see delays.c */
    struct wish wish;
    struct card card;
    struct fault fault; /* set once it is gone or unreachable */
};

static inline struct peer *peer_of_link(const struct link *link)
{
    return container_of(link, struct peer, link);
}

/* NULL for none. */
static inline struct peer *peer_of(const struct mailbox *mailbox)
{
    return mailbox ? container_of(mailbox, struct peer, mailbox) : NULL;
}

/* NULL if the member has no record, and is not known to be gone. */
struct peer *peer_find(convoy_member *member, convoy_id id);

/* Creates a record if there is none. NULL if memory ran out. */
struct peer *peer_get(convoy_member *member, convoy_id id);

const char *peer_name(convoy_member *member, convoy_id id);

/* Takes over an event of the control plane. */
void peer_take_event(convoy_member *member, struct control_event *event);

/* Takes the links' events. */
void peer_take_link_changes(convoy_member *member);

/* Records that the peer is gone. What depends on it fails when the control plane confirms. */
void peer_mark_gone(struct peer *peer, enum standing standing);

/* Fails all that depends on the peer with its fault. */
void peer_fail(struct peer *peer);

/* A call has told the program that this member is lost to it, and with that what it was sent. */
void peer_excuse(convoy_member *member, convoy_id id);

/* Opens the link if need be, and waits for the outcome. */
convoy_status peer_await_link(struct peer *peer);

void peer_destroy(struct peer *peer);

#endif
