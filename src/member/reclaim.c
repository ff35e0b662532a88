/* Frees the records of freed groups and former members, once nothing refers to them.
 *
 * References are looked for here rather than counted, so that no operation pays for them. Only a
 * plan under way, or a call that waits without a request, takes a hold. A request that has ended
 * refers to nothing. */
#include "member/groups.h"
#include "member/request.h"

/* The latest to go keep their records, so that errors and observers can tell more about them. */
enum { FORMER_PEERS_KEPT = 64 };

void reclaim_groups(convoy_member *member)
{
    if (list_empty(&member->groups.freed))
        return;
    list_each (convoy_group, group, &member->groups.freed, node)
        group->in_use = group->holds > 0 || group == member->activity.last.group;
    list_each (convoy_request, request, &member->requests.all, node)
        if (!request->done && request->group)
            request->group->in_use = true;
    list_each_safe (convoy_group, group, &member->groups.freed, node)
        if (!group->in_use)
            groups_discard(group);
}

static bool is_needed_for_itself(const struct peer *peer)
{
    const convoy_member *member = peer->member;
    const struct operation *last = &member->activity.last;
    /* Its frames may be for a group that is about to come. */
    bool may_be_read =
        mailbox_has_channels(&peer->mailbox) &&
        (!list_empty(&member->groups.absent.expected) || member->groups.wish.group[0]);
    return peer->holds > 0 || mailbox_holds_messages(&peer->mailbox) || may_be_read ||
           peer == member->peers.last_gone ||
           (last->kind != REQUEST_COLLECTIVE && last->peer == peer);
}

static void mark_seated(const convoy_group *group)
{
    for (int rank = 0; rank < group->core.exchange.size && !groups_is_out(group); rank++) {
        struct peer *peer = table_get(&group->member->peers.by_id, group->core.seats[rank].id);
        if (peer)
            peer->in_use = true;
    }
}

void reclaim_peers(convoy_member *member)
{
    if (member->peers.former_count <= FORMER_PEERS_KEPT)
        return;
    list_each (struct peer, peer, &member->peers.former, former_node)
        peer->in_use = is_needed_for_itself(peer);
    list_each (convoy_request, request, &member->requests.all, node)
        if (!request->done && request->kind != REQUEST_COLLECTIVE &&
            request->errand.transfer.address.mailbox)
            peer_of(request->errand.transfer.address.mailbox)->in_use = true;
    list_each (convoy_group, group, &member->groups.all, node)
        mark_seated(group);

    size_t older = member->peers.former_count - FORMER_PEERS_KEPT;
    list_each_safe (struct peer, peer, &member->peers.former, former_node) {
        if (older-- == 0)
            break;
        if (peer->in_use)
            continue;
        if (member->peers.last_used == peer)
            member->peers.last_used = member->peers.self;
        receipts_close(&peer->mailbox);
        table_remove(&member->peers.by_id, peer->id);
        list_remove(&peer->former_node);
        member->peers.former_count--;
        peer_destroy(peer);
    }
}
