/* One turn of the engine: control events, collectives, arriving frames, and frames to send. */
#include "engine/groups.h"
#include "engine/observe.h"
#include "engine/receipts.h"
#include "engine/regions.h"
#include "engine/staging.h"
#include "engine/transfer.h"

/* A collective frame stays at its link's head for this many polls, in the hope of being used in
 * place. The wait is short when something else may be behind it. */
enum { PARK_POLLS_SHARED = 16, PARK_POLLS_ALONE = 4096 };

enum { FRAMES_PER_POLL = 32 };

static void take_goodbye(struct peer *peer, const struct frame *frame)
{
    peer->goodbye_heard = true;
    peer_expect_goodbye(peer, false);
    receipts_take_frame(peer, frame);
    leftovers_take_goodbye(peer);
}

static bool take_frame(struct peer *peer, const struct frame *frame, const void *payload)
{
    switch (frame->kind) {
    case FRAME_COLLECTIVE:
        return channel_stash(peer, frame, payload);
    case FRAME_WINDOW:
        channel_take_window(peer, frame);
        return true;
    case FRAME_PULL:
    case FRAME_DISCARD:
    case FRAME_CREDIT:
    case FRAME_WANT:
        send_take_frame(peer, frame);
        return true;
    case FRAME_PING:
        peer_note(peer, FRAME_PONG, 0, 0, 0);
        return true;
    case FRAME_PONG:
        peer->unanswered = 0;
        return true;
    case FRAME_GAUGE:
    case FRAME_ECHO:
        gauges_take_frame(peer, frame, payload);
        return true;
    case FRAME_REGION:
    case FRAME_MAPPED:
    case FRAME_UNMAP:
        return regions_take_frame(peer, frame, payload);
    case FRAME_GOODBYE:
        take_goodbye(peer, frame);
        return true;
    default:
        return receive_take_frame(peer, frame, payload);
    }
}

static bool stays_parked(struct peer *peer)
{
    const convoy_member *member = peer->member;
    bool alone =
        member->running <= 1 && !list_empty(&member->busy_groups) && member->goodbyes_expected == 0;
    return ++peer->parked < (alone ? PARK_POLLS_ALONE : PARK_POLLS_SHARED);
}

static void refuse_link(struct peer *peer)
{
    if (peer->member->out_of_memory)
        path_close(peer); /* the fault is not the peer's, and this member is about to drop out */
    else
        path_break(peer, "it sent a frame that makes no sense");
}

static bool poll_link(struct peer *peer, bool thorough)
{
    struct link *link = peer->link;
    size_t running = peer->member->running;
    struct frame frame;
    const void *payload;
    int frames = 0;
    while (frames < FRAMES_PER_POLL && (payload = link->methods->peek(link, &frame))) {
        if (unlikely(peer->member->groups_take_turns) && frame.kind == FRAME_COLLECTIVE)
            groups_favour(peer->member, frame.space);
        if (frame.kind == FRAME_COLLECTIVE && !thorough && stays_parked(peer))
            return frames > 0;
        if (frame.kind == FRAME_DATA && unlikely(peer->member->devices) && !receive_has_room(peer))
            return frames > 0;
        if (unlikely(!take_frame(peer, &frame, payload))) {
            refuse_link(peer);
            return true;
        }
        link->methods->consume(link);
        peer->parked = 0;
        peer->bytes_received += frame.length;
        frames++;
        /* Somebody may be waiting for the request that ended, and may post the next receive. */
        if (peer->member->running < running && !thorough)
            return true;
    }
    if (likely(!link->error) || frames > 0)
        return frames > 0;
    path_break(peer, link->error);
    return true;
}

static bool progress_networks(convoy_member *member)
{
    bool moved = false;
    list_each (struct transport, transport, &member->networks, node)
        moved |= transport->methods->progress(transport);
    return moved;
}

void member_drain(convoy_member *member, struct peer *peer)
{
    /* Bounded, because a peer that is declared lost may well go on sending. */
    for (int turn = 0; turn < 256 && peer->link; turn++) {
        bool moved = progress_networks(member);
        if (!receive_has_room(peer)) {
            devices_drain(member->devices);
            moved |= staging_poll(member);
        }
        if (!poll_link(peer, true) && !moved)
            break;
    }
    send_settle(peer);
    channel_settle(peer);
}

/* Going on with a gap in some protocol could hang others, or worse. An exit they can handle. */
static void abandon_job(convoy_member *member)
{
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_RESOURCE, member->card.id,
              "this member ran out of memory or file descriptors, and has dropped out of the job");
    log_line(&member->settings.log, LOG_ERROR, "%s", fault.text);
    member->abandoned = true;
    control_stop(member->control);
    list_each (convoy_group, group, &member->all_groups, node)
        group_quit(&group->core, &fault);
    list_each (struct peer, peer, &member->all_peers, node) {
        peer->fault = fault;
        peer_fail(peer);
    }
    match_fail(&member->posted, NULL, &fault);
}

bool member_poll(convoy_member *member, bool thorough)
{
    bool moved = false;
    if (unlikely(atomic_load_explicit(&member->events_wait, memory_order_relaxed))) {
        peer_take_events(member);
        if (member->out_of_memory && !member->abandoned)
            abandon_job(member);
        moved = true;
    }
    moved |= progress_networks(member);
    if (unlikely(!list_empty(&member->stagings)))
        moved |= staging_poll(member);
    moved |= groups_poll(member, thorough);
    list_each_safe (struct peer, peer, &member->linked, linked_node)
        moved |= poll_link(peer, thorough);
    list_each_safe (struct peer, peer, &member->flushing, flushing_node)
        moved |= send_flush(peer);
    if (unlikely(!list_empty(&member->gauges)))
        moved |= gauges_poll(member);
    if (unlikely(!list_empty(&member->negotiating))) {
        /* A failed attempt goes to the end of the list, so start again after any change. */
        list_each (struct peer, peer, &member->negotiating, negotiation.node) {
            if (path_poll(peer)) {
                moved = true;
                break;
            }
        }
    }
    member_flush(member);
    if (unlikely(moved && member->sleepers > 0))
        bell_ring(member->bell);
    return moved;
}

static bool is_awaited(const struct peer *peer)
{
    return !list_empty(&peer->flushing_node) || !queue_empty(&peer->out.held) ||
           !queue_empty(&peer->out.offered) || !queue_empty(&peer->in.posted) ||
           !list_empty(&peer->in.pulled) || peer->in.opening;
}

void member_tend(convoy_member *member, int64_t now)
{
    size_t running = member->running;
    bool had_busy_group = !list_empty(&member->busy_groups);
    list_each_safe (struct peer, peer, &member->negotiating, negotiation.node)
        path_tend(peer);
    list_each_safe (struct peer, peer, &member->linked, linked_node) {
        if (peer->notes_overflowed) {
            path_break(peer, "it keeps asking, but reads no answer");
            continue;
        }
        send_tend(peer);
        /* Gossip would not tell of a partition between just these two. */
        if (is_awaited(peer))
            control_watch(member->control, peer->id);
        if (is_awaited(peer) || had_busy_group)
            probe_open_link(peer);
    }
    route_tend(member);
    keeper_tend(&member->keeper, now);
    groups_tend(member, now);
    leftovers_tend(member, now);
    receipts_tend(member);
    activity_tend(&member->activity, now);
    gauges_tend(member, now);
    reclaim_groups(member);
    reclaim_peers(member);
    member_flush(member);
    if (member->running != running || had_busy_group)
        bell_ring(member->bell);
}
