/* The collective frames of one group between this member and one peer.
 *
 * The executor reads a frame where it lies, at the head of the link. One that has to wait there for
 * long is stashed, so that it holds up nothing behind it. A window bounds the stash. */
#include "engine/groups.h"

#include "engine/regions.h"

#include <stdlib.h>
#include <string.h>

/* Well above what any schedule sends to one rank before it needs that rank to have read. */
#define WINDOW (16 * FRAME_MAX)

/* From one peer, for groups and rounds that this member has not come to. */
enum { MAX_EARLY_CHANNELS = 256 };

struct channel {
    struct list node;
    struct peer *peer;
    uint64_t space;
    struct list stash;
    int64_t window;  /* bytes that may still be sent */
    size_t consumed; /* bytes not yet given back */
    size_t stashed;  /* bytes, as the window counts them */
    bool creates;    /* its frames are of the collective that creates a group */
    bool revoked;    /* one of its frames was, so the rest are of no use */

    int rank;
    const struct region *lendable; /* for the frame that is reserved */
    struct lender lender;
    struct list lender_node;
};

struct stashed {
    struct list node;
    struct frame frame;
    char payload[];
};

static struct channel *find_channel(const struct peer *peer, uint64_t space)
{
    return table_get(&peer->channels_by_space, space);
}

static struct channel *get_channel(struct peer *peer, uint64_t space)
{
    struct channel *channel = find_channel(peer, space);
    if (channel)
        return channel;
    channel = malloc(sizeof *channel);
    if (!channel || !table_put(&peer->channels_by_space, space, channel)) {
        free(channel);
        member_starve(peer->member);
        return NULL;
    }
    *channel = (struct channel){.peer = peer, .space = space, .window = WINDOW};
    list_init(&channel->stash);
    list_init(&channel->lender_node);
    list_append(&peer->channels, &channel->node);
    return channel;
}

static convoy_group *group_of(struct exchange *exchange)
{
    return container_of(exchange, convoy_group, core.exchange);
}

__attribute__((cold)) static struct channel *attach(convoy_group *group, int rank)
{
    struct peer *peer = peer_get(group->member, group->core.seats[rank].id);
    if (!group->channels)
        group->channels = calloc((size_t)group->core.exchange.size, sizeof(struct channel *));
    if (!peer || !group->channels) {
        member_starve(group->member);
        return NULL;
    }
    path_open(peer);
    struct channel *channel = group->channels[rank] = get_channel(peer, group->collective_space);
    if (channel)
        channel->rank = rank;
    return channel;
}

static struct channel *channel_to(struct exchange *exchange, int rank)
{
    convoy_group *group = group_of(exchange);
    return likely(group->channels && group->channels[rank]) ? group->channels[rank]
                                                            : attach(group, rank);
}

static void *reserve(struct exchange *exchange, int rank, size_t length)
{
    struct channel *channel = channel_to(exchange, rank);
    struct link *link = channel ? channel->peer->link : NULL;
    if (likely(link && channel->window > 0))
        return link->methods->reserve(link, length);
    /* The frame that opens the window may be behind one that no step is about to read. */
    if (link)
        channel->peer->parked = PARKED_TOO_LONG;
    /* A rank that only sent may have left with its part done. The empty frame that it is owed then
     * goes nowhere, so that what it sent can still be received. */
    bool is_dropped = channel && !link && length == 0 && channel->peer->standing == STANDING_LEFT;
    return is_dropped ? channel : NULL;
}

static void fill(struct exchange *exchange, int rank, void *room, const void *bytes, size_t length)
{
    struct stores *stores = stores_of(group_of(exchange)->channels[rank]->peer);
    if (stores)
        stores_copy(stores, room, bytes, length);
    else
        memcpy(room, bytes, length);
}

/* Charges a frame to the window, and returns it with its space. */
static struct frame address(struct channel *channel, const struct frame *frame)
{
    struct frame addressed = *frame;
    addressed.space = channel->space;
    channel->window -= FRAME_OVERHEAD + frame->length;
    channel->peer->bytes_sent += frame->length;
    return addressed;
}

static void commit(struct exchange *exchange, int rank, const struct frame *frame)
{
    struct channel *channel = group_of(exchange)->channels[rank];
    struct link *link = channel->peer->link;
    struct frame addressed = address(channel, frame);
    if (likely(link))
        link->methods->commit(link, &addressed);
}

static const void *peek(struct exchange *exchange, int rank, struct frame *frame)
{
    struct channel *channel = channel_to(exchange, rank);
    if (unlikely(!channel))
        return NULL;
    const struct stashed *stashed = list_first(&channel->stash, struct stashed, node);
    if (unlikely(stashed)) {
        *frame = stashed->frame;
        return stashed->payload;
    }
    struct link *link = channel->peer->link;
    const void *payload =
        likely(link && !channel->revoked) ? link->methods->peek(link, frame) : NULL;
    if (!payload || frame->kind != FRAME_COLLECTIVE || frame->space != channel->space)
        return NULL;
    exchange->has_borrowed |= link->borrowed;
    return payload;
}

static void consume(struct exchange *exchange, int rank, size_t length)
{
    struct channel *channel = group_of(exchange)->channels[rank];
    struct peer *peer = channel->peer;
    struct stashed *stashed = list_first(&channel->stash, struct stashed, node);
    if (unlikely(stashed)) {
        list_remove(&stashed->node);
        free(stashed);
        channel->stashed -= FRAME_OVERHEAD + length;
    } else {
        peer->link->methods->consume(peer->link);
        peer->parked = 0;
        peer->bytes_received += length;
    }
    channel->consumed += FRAME_OVERHEAD + length;
    if (unlikely(channel->consumed >= WINDOW / 4)) {
        peer_note(peer, FRAME_WINDOW, channel->space, 0, channel->consumed);
        channel->consumed = 0;
    }
}

const struct exchange_methods channel_methods = {reserve, fill, commit, peek, consume};

static bool can_lend(struct exchange *exchange, int rank, const void *bytes, size_t length)
{
    struct channel *channel = channel_to(exchange, rank);
    return channel && channel->peer->link &&
           (channel->lendable = regions_lendable(channel->peer, bytes, length));
}

static void lend(struct exchange *exchange, int rank, const struct frame *frame, const void *bytes)
{
    convoy_group *group = group_of(exchange);
    struct channel *channel = group->channels[rank];
    struct link *link = channel->peer->link;
    struct frame addressed = address(channel, frame);
    link->lending->lend(link, &addressed, channel->lendable, bytes, &channel->lender);
    if (list_empty(&channel->lender_node))
        list_append(&group->lenders, &channel->lender_node);
}

static bool confirm(struct exchange *exchange, int rank)
{
    struct channel *channel = group_of(exchange)->channels[rank];
    if (!list_empty(&channel->stash) || link_confirm(channel->peer->link))
        return true;
    channel->revoked = true;
    return false;
}

static int find_borrower(struct exchange *exchange)
{
    list_each_safe (struct channel, channel, &group_of(exchange)->lenders, lender_node) {
        if (!link_returned(channel->peer->link, &channel->lender))
            return channel->rank;
        list_remove(&channel->lender_node);
    }
    return -1;
}

static void revoke_loans(struct exchange *exchange)
{
    list_each_safe (struct channel, channel, &group_of(exchange)->lenders, lender_node) {
        link_revoke(channel->peer->link, &channel->lender);
        list_remove(&channel->lender_node);
    }
}

const struct exchange_lending channel_lending = {can_lend, lend, confirm, find_borrower,
                                                 revoke_loans};

void channel_settle(struct peer *peer)
{
    list_each (struct channel, channel, &peer->channels, node)
        link_returned(peer->link, &channel->lender);
}

static bool is_early(const convoy_member *member, uint64_t space)
{
    const convoy_group *group = table_get(&member->groups, space >> GROUP_ROUND_BITS);
    return !group || (space != group->collective_space &&
                      space != space_of(group->core.id, group->core.round + 1));
}

static bool may_stash(const struct peer *peer, uint64_t space)
{
    const struct channel *found = find_channel(peer, space);
    if (found)
        return found->stashed < WINDOW;
    if (!is_early(peer->member, space))
        return true;
    size_t early = 0;
    list_each (struct channel, channel, &peer->channels, node)
        early += is_early(peer->member, channel->space);
    return early < MAX_EARLY_CHANNELS;
}

bool channel_stash(struct peer *peer, const struct frame *frame, const void *payload)
{
    bool creates = frame->variant == COLLECTIVE_CREATE;
    if (groups_round_is_past(peer->member, frame->space, creates))
        return true;
    if (!may_stash(peer, frame->space))
        return false;
    struct channel *channel = get_channel(peer, frame->space);
    struct stashed *stashed = channel ? malloc(sizeof *stashed + frame->length) : NULL;
    if (!stashed) {
        member_starve(peer->member);
        return false;
    }
    stashed->frame = *frame;
    memcpy(stashed->payload, payload, frame->length);
    channel->revoked |= !link_confirm(peer->link);
    channel->creates |= creates;
    if (unlikely(channel->revoked)) {
        free(stashed);
        return true;
    }
    list_append(&channel->stash, &stashed->node);
    channel->stashed += FRAME_OVERHEAD + frame->length;
    return true;
}

void channel_take_window(struct peer *peer, const struct frame *frame)
{
    struct channel *channel = find_channel(peer, frame->space);
    if (channel)
        channel->window += (int64_t)MIN(frame->count, WINDOW);
}

void channel_sweep(struct peer *peer, bool all)
{
    list_each_safe (struct channel, channel, &peer->channels, node) {
        if (!all && !groups_round_is_past(peer->member, channel->space, channel->creates))
            continue;
        list_each_safe (struct stashed, stashed, &channel->stash, node)
            free(stashed);
        table_remove(&peer->channels_by_space, channel->space);
        list_remove(&channel->node);
        free(channel);
    }
    if (all)
        table_free(&peer->channels_by_space);
}
