/* Gives a group's executor a channel to each rank, and decides which collective frames to keep. */
#include "member/groups.h"

#include "shm/stores.h"

#include <stdlib.h>

/* From one peer, for groups and rounds that this member has not come to. */
enum { MAX_EARLY_CHANNELS = 256 };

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
        alarm_starve(&group->member->alarm);
        return NULL;
    }
    group->channel_count = group->core.exchange.size;
    link_need(&peer->link);
    struct channel *channel = channel_get(&peer->mailbox, group->collective_space);
    if (channel)
        channel_deepen(channel, group->depth);
    return group->channels[rank] = channel;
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
    if (unlikely(!channel))
        return NULL;
    /* A rank that only sent may have left with its part done. The empty frame that it is owed then
     * goes nowhere, so that what it sent can still be received. */
    if (unlikely(!link_is_open(channel->link)))
        return length == 0 && peer_of_link(channel->link)->standing == STANDING_LEFT ? channel
                                                                                     : NULL;
    return channel_reserve(channel, length);
}

static void fill(struct exchange *exchange, int rank, void *room, const void *bytes, size_t length)
{
    stores_copy(link_stores(group_of(exchange)->channels[rank]->link), room, bytes, length);
}

static void commit(struct exchange *exchange, int rank, struct frame *frame)
{
    channel_commit(group_of(exchange)->channels[rank], frame);
}

static const void *peek(struct exchange *exchange, int rank, struct frame *frame)
{
    struct channel *channel = channel_to(exchange, rank);
    return likely(channel) ? channel_peek(channel, frame, &exchange->has_borrowed) : NULL;
}

static void consume(struct exchange *exchange, int rank, size_t length)
{
    channel_consume(group_of(exchange)->channels[rank], length);
}

const struct exchange_methods exchange_methods = {reserve, fill, commit, peek, consume};

static bool can_lend(struct exchange *exchange, int rank, const void *bytes, size_t length)
{
    struct channel *channel = channel_to(exchange, rank);
    return channel && channel_can_lend(channel, bytes, length);
}

static void lend(struct exchange *exchange, int rank, struct frame *frame, struct loan loan)
{
    convoy_group *group = group_of(exchange);
    channel_lend(group->channels[rank], frame, loan);
    group->first_borrower = MIN(group->first_borrower, rank);
}

static bool escort(struct exchange *exchange, int rank, size_t length)
{
    convoy_group *group = group_of(exchange);
    struct channel *channel = group->channels[rank];
    if (!link_escort(channel->link, length, &channel->lender))
        return false;
    group->first_borrower = MIN(group->first_borrower, rank);
    return true;
}

static bool confirm(struct exchange *exchange, int rank)
{
    return channel_confirm(group_of(exchange)->channels[rank]);
}

/* Each is asked, since a link may need asking twice. */
static int find_borrower(struct exchange *exchange)
{
    convoy_group *group = group_of(exchange);
    int first = group->channel_count;
    for (int rank = group->channel_count - 1; rank >= group->first_borrower; rank--)
        if (group->channels[rank] && !channel_has_all_back(group->channels[rank]))
            first = rank;
    group->first_borrower = first;
    return first < group->channel_count ? first : -1;
}

static void revoke_loans(struct exchange *exchange)
{
    convoy_group *group = group_of(exchange);
    for (; group->first_borrower < group->channel_count; group->first_borrower++)
        if (group->channels[group->first_borrower])
            channel_revoke(group->channels[group->first_borrower]);
}

static uint64_t name_landing(struct exchange *exchange, uint64_t fingerprint)
{
    return hash_mix(fingerprint, group_of(exchange)->collective_space) | 1;
}

static void expect(struct exchange *exchange, uint64_t key, const struct region *region)
{
    links_expect(&group_of(exchange)->member->links, key, region);
}

static bool withdraw(struct exchange *exchange, uint64_t key)
{
    return links_withdraw(&group_of(exchange)->member->links, key);
}

static const char *find_reading_port(struct exchange *exchange, int rank)
{
    const struct channel *channel = channel_to(exchange, rank);
    return channel ? link_reading_port(channel->link) : NULL;
}

/* By the links, since a commit ends the channels. */
static int find_depth(struct exchange *exchange)
{
    convoy_group *group = group_of(exchange);
    int depth = 0;
    each_open_link (link, &group->member->links)
        if (link_depth(link) > depth && group_rank_of(&group->core, peer_of_link(link)->id) >= 0)
            depth = link_depth(link);
    return depth;
}

static void deepen(struct exchange *exchange, int depth)
{
    convoy_group *group = group_of(exchange);
    group->depth = depth;
    for (int rank = 0; depth > 0 && rank < group->channel_count; rank++)
        if (group->channels[rank])
            channel_deepen(group->channels[rank], depth);
}

static bool is_lost(struct exchange *exchange, int rank)
{
    return group_of(exchange)->core.seats[rank].dead_end;
}

const struct exchange_lending exchange_lending = {
    can_lend,     lend,         escort, confirm,  find_borrower,
    revoke_loans, name_landing, expect, withdraw, find_reading_port,
    find_depth,   deepen,       is_lost};

static bool is_early(const convoy_member *member, uint64_t space)
{
    const convoy_group *group = table_get(&member->groups.by_id, space >> GROUP_ROUND_BITS);
    return !group || (space != group->collective_space &&
                      space != space_of(group->core.id, group->core.round + 1));
}

static bool may_stash(struct peer *peer, uint64_t space)
{
    if (channel_find(&peer->mailbox, space) || !is_early(peer->member, space))
        return true;
    if (peer->member->groups.sweep_is_due)
        exchange_sweep(peer->member);
    size_t early = 0;
    each_channel (channel, &peer->mailbox)
        early += is_early(peer->member, channel->space);
    return early < MAX_EARLY_CHANNELS;
}

bool exchange_stash(struct peer *peer, const struct frame *frame, const void *payload)
{
    if (groups_round_is_past(peer->member, frame->space, frame->variant == COLLECTIVE_CREATE))
        return true;
    struct channel *channel =
        may_stash(peer, frame->space) ? channel_get(&peer->mailbox, frame->space) : NULL;
    return channel && channel_stash(channel, frame, payload);
}

/* It may come before this member has a use for the channel. */
bool exchange_take_grant(struct peer *peer, const struct frame *frame)
{
    if (groups_round_is_past(peer->member, frame->space, false))
        return true;
    if (!may_stash(peer, frame->space) || !channel_get(&peer->mailbox, frame->space))
        return false;
    channel_take_window(&peer->mailbox, frame);
    return true;
}

/* Frames may have been kept on other channels too. Looking for those now would take time for every
 * group, so that waits for a tick. */
void exchange_detach(convoy_group *group)
{
    for (int rank = 0; rank < group->channel_count; rank++)
        if (group->channels[rank])
            channel_free(group->channels[rank]);
    free(group->channels);
    group->channels = NULL;
    group->channel_count = 0;
    group->member->groups.sweep_is_due = true;
}

void exchange_sweep(convoy_member *member)
{
    member->groups.sweep_is_due = false;
    list_each (struct peer, peer, &member->peers.all, node)
        each_channel (channel, &peer->mailbox)
            if (groups_round_is_past(member, channel->space, channel->variant == COLLECTIVE_CREATE))
                channel_free(channel);
}
