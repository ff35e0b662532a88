/* One turn of a member: events, collectives, arriving frames, and frames to send. */
#include "member/groups.h"
#include "member/request.h"

/* A collective frame stays at its link's head for this many polls, in the hope of being used in
 * place. The wait is short when something else may be behind it. */
enum { PARK_POLLS_SHARED = 16, PARK_POLLS_ALONE = 4096 };

enum { FRAMES_PER_POLL = 32 };

/* Gives a frame to its layer. False if it makes no sense there. */
static bool take_frame(struct peer *peer, const struct frame *frame, const void *payload)
{
    if (frame->kind == FRAME_COLLECTIVE)
        return exchange_stash(peer, frame, payload);
    if (unlikely(frame->kind == FRAME_GRANT))
        return exchange_take_grant(peer, frame);
    if (unlikely(link_owns_frame(frame)))
        return link_take_frame(&peer->link, frame, payload);
    convoy_message *kept;
    bool makes_sense = mailbox_take_frame(&peer->mailbox, frame, payload, &kept);
    if (kept)
        absent_judge_message(peer->member, kept);
    requests_take_events(peer->member);
    return makes_sense;
}

static bool stays_parked(struct peer *peer)
{
    const convoy_member *member = peer->member;
    bool alone = member->requests.running <= 1 && !list_empty(&member->groups.busy) &&
                 !messages_expect_goodbye(&member->messages);
    return mailbox_park(&peer->mailbox) < (alone ? PARK_POLLS_ALONE : PARK_POLLS_SHARED);
}

static void refuse_link(struct peer *peer)
{
    if (peer->member->alarm.starved)
        link_end(&peer->link); /* the fault is not the peer's, and this member is about to go */
    else
        link_break(&peer->link, "it sent a frame that makes no sense");
}

/* Returns whether it did. */
static bool break_if_flooded(struct peer *peer)
{
    bool is_flooded = mailbox_is_flooded(&peer->mailbox, peer->member->requests.running);
    if (unlikely(is_flooded))
        link_break(&peer->link, "it keeps asking, but reads no answer");
    return is_flooded;
}

static bool poll_link(struct peer *peer, bool thorough)
{
    convoy_member *member = peer->member;
    struct link *link = &peer->link;
    size_t running = member->requests.running;
    struct frame frame;
    const void *payload;
    int frames = 0;
    while (frames < FRAMES_PER_POLL && (payload = link_peek(link, &frame))) {
        if (unlikely(member->groups.take_turns) && frame.kind == FRAME_COLLECTIVE)
            groups_favour(member, frame.space);
        if (frame.kind == FRAME_COLLECTIVE && !thorough && stays_parked(peer))
            return frames > 0;
        if (frame.kind == FRAME_DATA && !mailbox_has_room(&peer->mailbox))
            return frames > 0;
        if (unlikely(!take_frame(peer, &frame, payload))) {
            refuse_link(peer);
            return true;
        }
        link_consume(link, frame.length);
        mailbox_unpark(&peer->mailbox);
        frames++;
        /* Somebody may be waiting for the request that ended, and may post the next receive. */
        if ((member->requests.running < running && !thorough) || break_if_flooded(peer))
            return true;
    }
    if (likely(!link_error(link)) || frames > 0)
        return frames > 0;
    link_break(link, link_error(link));
    return true;
}

/* Uses frames while they are still in the network's buffer, as far as that needs no waiting. */
static void read_in_passing(struct link *link)
{
    struct peer *peer = peer_of_link(link);
    struct frame frame;
    for (bool moved = true; moved && link_is_open(link) && link_peek(link, &frame);) {
        size_t running = peer->member->requests.running;
        moved = frame.kind == FRAME_COLLECTIVE ? groups_poll(peer->member, false)
                                               : poll_link(peer, false);
        moved &= peer->member->requests.running >= running;
    }
}

static bool poll_gpus(convoy_member *member)
{
    bool moved = gpus_poll(&member->gpus);
    requests_take_gpu_events(member);
    requests_take_events(member);
    return moved;
}

void member_drain(convoy_member *member, struct peer *peer)
{
    /* Bounded, because a peer that is declared lost may well go on sending. */
    for (int turn = 0; turn < 256 && link_is_open(&peer->link); turn++) {
        bool moved = links_progress(&member->links, NULL);
        if (!mailbox_has_room(&peer->mailbox)) {
            gpus_drain(&member->gpus);
            moved |= poll_gpus(member);
        }
        if (!poll_link(peer, true) && !moved)
            break;
    }
    mailbox_settle(&peer->mailbox);
    requests_take_events(member);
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
    list_each (convoy_group, group, &member->groups.all, node)
        group_quit(&group->core, &fault);
    list_each (struct peer, peer, &member->peers.all, node) {
        peer->fault = fault;
        peer_fail(peer);
    }
    messages_abandon(&member->messages, &member->peers.self->fault);
    roles_tend(member, clock_now());
    requests_take_events(member);
}

void member_take_events(convoy_member *member)
{
    struct list events;
    list_init(&events);
    member->alarm.raised = false;
    peer_take_link_changes(member);
    member->alarm.starved |= !control_take_events(member->control, &events);
    list_each_safe (struct control_event, event, &events, node)
        peer_take_event(member, event);
    if (member->peers.locals_changed)
        locals_review(member);
    if (member->observer)
        member->observer->review(member->observer);
    if (member->alarm.starved && !member->abandoned) /* which is for a poll to do */
        member->alarm.raised = true;
}

static void heed_alarm(convoy_member *member)
{
    member_take_events(member);
    if (member->alarm.starved && !member->abandoned)
        abandon_job(member);
}

bool member_poll(convoy_member *member, bool thorough)
{
    struct links *links = &member->links;
    bool moved = atomic_load_explicit(&member->alarm.raised, memory_order_relaxed);
    member->waiting.dwellings = 0;
    if (unlikely(moved))
        heed_alarm(member);
    moved |= links_progress(links, read_in_passing);
    if (unlikely(gpus_are_busy(&member->gpus)))
        moved |= poll_gpus(member);
    moved |= groups_poll(member, thorough);
    each_open_link (link, links)
        moved |= poll_link(peer_of_link(link), thorough);
    each_backlogged_link (link, links) {
        moved |= mailbox_flush(&peer_of_link(link)->mailbox);
        requests_take_events(member);
    }
    if (unlikely(links_advance(links))) {
        peer_take_link_changes(member);
        moved = true;
    }
    links_flush(links);
    if (unlikely(moved && member->waiting.sleepers > 0))
        bell_ring(member->waiting.bell);
    return moved;
}

static bool is_live(struct gpus *gpus, convoy_id id)
{
    const struct peer *peer = table_get(&container_of(gpus, convoy_member, gpus)->peers.by_id, id);
    return peer && peer->fault.status == CONVOY_OK;
}

void member_tend(convoy_member *member, int64_t now)
{
    size_t running = member->requests.running;
    bool had_busy_group = !list_empty(&member->groups.busy);
    each_open_link (link, &member->links) {
        struct peer *peer = peer_of_link(link);
        if (break_if_flooded(peer))
            continue;
        /* Gossip would not tell of a partition between just these two. */
        if (mailbox_is_awaited(&peer->mailbox))
            control_watch(member->control, peer->id);
    }
    links_tend(&member->links);
    peer_take_link_changes(member);
    messages_tend(&member->messages, now);
    gpus_tend(&member->gpus, is_live, now);
    keeper_tend(&member->keeper, now);
    groups_tend(member, now);
    requests_take_events(member);
    roles_tend(member, now);
    notices_retry(member);
    activity_tend(&member->activity, now);
    if (member->observer)
        member->observer->review(member->observer);
    reclaim_groups(member);
    reclaim_peers(member);
    links_flush(&member->links);
    if (member->requests.running != running || had_busy_group)
        bell_ring(member->waiting.bell);
}
