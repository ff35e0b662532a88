/* Bounds the leftovers: the unreceived messages of members that are gone.
 *
 * Credit bounds what one sender leaves here, but not how many come and go. Once the budget is
 * spent, a member that leaves waits for room. If the program makes none within `peer_timeout`, that
 * member's messages are discarded, and both ends are told. So are at once those of a member that
 * died, and of those that leave later while the program still receives nothing. */
#include "engine/receipts.h"

#include "engine/transfer.h"

#include <inttypes.h>

#define LEFTOVER_BUDGET (64 * MIB)

/* Its messages also keep its record alive. */
static size_t cost_of(const struct peer *peer)
{
    return peer->in.kept > 0 ? peer->in.kept + sizeof *peer : 0;
}

static bool make_room(struct peer *peer)
{
    struct leftovers *leftovers = &peer->member->leftovers;
    size_t total = leftovers->size - peer->in.leftover + cost_of(peer);
    if (total > LEFTOVER_BUDGET)
        return false;
    leftovers->size = total;
    peer->in.leftover = cost_of(peer);
    return true;
}

void leftovers_shrink(struct peer *peer)
{
    if (cost_of(peer) >= peer->in.leftover)
        return;
    make_room(peer);
    peer->member->leftovers.full_since = 0;
}

static void discard(struct peer *peer)
{
    size_t count = receive_drop_unreceived(peer);
    if (count == 0)
        return;
    peer->in.had_no_room = true;
    log_line(&peer->member->settings.log, LOG_WARNING,
             "discarded %zu unreceived message%s from member %" PRIu64 " (%s), because those of "
             "former members already take up %zu MiB; receive them sooner",
             count, count > 1 ? "s" : "", peer->id, peer->card.name, (size_t)LEFTOVER_BUDGET / MIB);
}

static void try_farewell(struct peer *peer, int64_t now)
{
    convoy_member *member = peer->member;
    struct leftovers *leftovers = &member->leftovers;
    if (!member->leaving && !make_room(peer)) {
        if (!leftovers->full_since)
            leftovers->full_since = now;
        if (now - MIN(leftovers->full_since, peer->in.goodbye_waits_since) <
            member->settings.peer_timeout)
            return;
        discard(peer);
    }
    peer->in.goodbye_waits_since = 0;
    receipts_send_farewell(peer);
}

void leftovers_take_goodbye(struct peer *peer)
{
    peer->in.goodbye_waits_since = clock_now();
    try_farewell(peer, peer->in.goodbye_waits_since);
}

void leftovers_tend(convoy_member *member, int64_t now)
{
    list_each (struct peer, peer, &member->linked, linked_node)
        if (peer->in.goodbye_waits_since)
            try_farewell(peer, now);
}

void leftovers_take(struct peer *peer)
{
    if (!make_room(peer))
        discard(peer);
}
