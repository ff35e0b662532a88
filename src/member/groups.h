/* Hosts src/group: gives each group links, control messages and a clock. */
#ifndef CONVOY_MEMBER_GROUPS_H
#define CONVOY_MEMBER_GROUPS_H

#include "group/group.h"
#include "member/peer.h"
#include "member/tally.h"
#include "message/channel.h"

#define WORLD_ID 1
#define WORLD_NAME "world"

#define WARN_AFTER (60 * SECOND) /* of waiting for a live member */

enum { PREPARED_CALLS = 4 };

/* A blocking collective that has succeeded, with its request kept for the next call that differs
 * only in where its tensors lie. See api/collective.h. */
struct prepared_call {
    uint64_t kind_and_op; /* 0 if there is none */
    int root;
    struct vector_shape {
        convoy_dtype dtype;
        int64_t count;
        size_t size;
    } in, out;
    uintptr_t distance; /* from `in` to `out`; or APART */
    convoy_request *request;
};

struct convoy_group {
    struct group core;
    convoy_member *member;
    struct channel **channels; /* by rank; each is found on first use */
    int channel_count;
    int depth;          /* of the latest large collective */
    int first_borrower; /* no lower rank has a loan of the present collective */
    uint64_t collective_space, message_space;
    struct list node, busy_node;
    unsigned holds; /* see reclaim.c */
    bool in_use;

    struct tally tally;

    bool moved; /* since the last tick */
    bool warned;
    int64_t stalled_since, next_nudge;
    int64_t roll_called; /* for the coming warning or timeout; 0 if it has not been */
    int64_t roll_heard;  /* when call number `roll_number` was noticed */
    uint64_t roll_number;

    struct prepared_call prepared[PREPARED_CALLS];
    unsigned prepared_count; /* so far */
};

/* A space keeps one group's traffic apart from another's, and from its own earlier traffic. */
static inline uint64_t space_of(uint64_t group_id, uint64_t round_or_epoch)
{
    return group_id << GROUP_ROUND_BITS | (round_or_epoch & ((1U << GROUP_ROUND_BITS) - 1));
}

static inline bool groups_is_out(const convoy_group *group)
{
    return group->core.exchange.rank < 0;
}

/* The group whose present messages have this space, or NULL. */
static inline convoy_group *groups_find_by_messages(const convoy_member *member, uint64_t space)
{
    convoy_group *group = table_get(&member->groups.by_id, space >> GROUP_ROUND_BITS);
    return group && group->message_space == space && !groups_is_out(group) ? group : NULL;
}

/* ---- groups.c ---- */

/* An id for a new group, the same on all its members, who pass the same seed. */
uint64_t groups_choose_id(const convoy_member *member, uint64_t seed);

/* Both return NULL if memory ran out. */
convoy_group *groups_welcomed(convoy_member *member, struct reader welcome);
convoy_group *groups_found(convoy_member *member, uint64_t id, const char *name,
                           const convoy_id *members, const uint64_t *hosts, int size);

/* Before the group is given up: tells of a refusal, and waits for the others to agree with its last
 * collective, if that succeeded without them. A mismatch is kept for convoy_leave to report. */
void groups_confirm(convoy_group *group, int64_t deadline);

/* Quits the group for this reason, and frees it, now or once nothing refers to it. */
void groups_release(convoy_group *group, const char *why);

/* Frees its record. */
void groups_discard(convoy_group *group);

/* Call after giving a group something to do, and polling it. */
static inline void groups_note_work(convoy_group *group)
{
    group->moved = true;
    if (group_is_busy(&group->core) && list_empty(&group->busy_node))
        list_append(&group->member->groups.busy, &group->busy_node);
}

static inline void groups_run(convoy_group *group)
{
    group_poll(&group->core);
    groups_note_work(group);
}

/* Unless it is thorough, it polls only a few, and the next call others. */
bool groups_poll(convoy_member *member, bool thorough);

/* A frame has come for this space, so its group goes first. */
void groups_favour(convoy_member *member, uint64_t space);

/* Takes over the event. */
void groups_receive(convoy_member *member, struct control_event *event);

void groups_note_peer(struct peer *peer);
void groups_destroy(convoy_member *member);

static inline struct reader groups_notice_of(const struct control_event *event)
{
    return reader_of(event->data + 1, event->size - 1);
}

/* ---- absent.c ---- */

/* Whether collectives in this space have no more use. The one that `creates` a group may come ahead
 * of the invitation. */
bool groups_round_is_past(const convoy_member *member, uint64_t space, bool creates);

/* Declines an unexpected message if its space has no more use. */
void absent_judge_message(const convoy_member *member, convoy_message *message);

/* Whether this member gave up its place in the space's group without retiring. */
bool groups_has_quit(const convoy_member *member, uint64_t space);

/* Takes over an event for a group that is not here, or that this member is out of. */
void absent_receive(convoy_member *member, uint64_t id, struct control_event *event);

/* Gives a new group the notices that came before it. */
void absent_note_arrival(convoy_group *group);

void absent_keep_relic(convoy_member *member, struct group_relic core);
const struct group_relic *absent_relic(const convoy_member *member, uint64_t id); /* or NULL */

/* Answers or drops what was kept for groups that now cannot come. */
void absent_review(convoy_member *member);

/* Lives in the call that is splitting off this group. */
struct expectation {
    struct list node;
    uint64_t id;
};

static inline void absent_expect(convoy_member *member, struct expectation *expectation)
{
    list_append(&member->groups.absent.expected, &expectation->node);
}

static inline void absent_stop_expecting(convoy_member *member, struct expectation *expectation)
{
    list_remove(&expectation->node);
    if (!table_get(&member->groups.by_id, expectation->id))
        absent_review(member);
}

void absent_destroy(convoy_member *member);

/* ---- invitations.c ---- */

/* Founds this member's side of a group of these members, which have been checked. */
convoy_status invitations_found(convoy_member *member, const char *name, const convoy_id *ids,
                                size_t count, convoy_group **group);

/* In its place, for a call that is refused. `name` is NULL if it is what was wrong. */
void invitations_refuse(convoy_member *member, const char *name, const convoy_id *ids, size_t count,
                        convoy_status status);

/* For a group that was founded, but whose members could not meet: its host tells them why. */
void invitations_withdraw(convoy_group *group, const struct fault *why);

void invitations_receive(struct peer *host, struct reader message);

/* Whether one that no call has taken yet is to this group. */
bool invitations_name(const convoy_member *member, uint64_t id);

void invitations_forget(struct peer *host);

/* ---- entering.c ---- */

/* Asks to enter, and waits. */
convoy_status groups_enter(convoy_member *member, const char *name, convoy_group **group);

/* `former` is what this member has of that group already, or NULL. */
void groups_take_welcome(convoy_member *member, const convoy_group *former,
                         const struct group_address *address, struct reader welcome);

/* ---- stalls.c ---- */

void groups_tend(convoy_member *member, int64_t now);

/* ---- exchange.c ---- */

extern const struct exchange_methods exchange_methods;
extern const struct exchange_lending exchange_lending;

/* Takes a collective frame out of the way of those behind it. False if memory ran out, or if
 * the peer had no right to send it. */
bool exchange_stash(struct peer *peer, const struct frame *frame, const void *payload);

/* Widens a channel's window. False as above. */
bool exchange_take_grant(struct peer *peer, const struct frame *frame);

/* For a group whose round has changed, or that this member is out of. */
void exchange_detach(convoy_group *group);

/* Frees the channels whose round is past. */
void exchange_sweep(convoy_member *member);

#endif
