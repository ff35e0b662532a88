/* A member's control plane, reduced to what it guarantees a group: who is gone, and who wishes to
 * enter. Each member passes on news in the order it learnt it, so that word of an exit follows the
 * suspicions which the dead member held. The group's messages do overtake news. */
#include "sim.h"

#include <stdlib.h>

/* In a job this small, every member is in touch with every other. */
enum { FULL_MESH_MAX = 64 };

static const char *const standing_names[STANDING_COUNT] = {"live", "cut", "silent", "exited",
                                                           "left"};

static bool is_power_of_two(uint64_t value)
{
    return (value & (value - 1)) == 0;
}

static bool is_neighbour(const struct member *member, const struct member *other)
{
    uint64_t count = (uint64_t)world.count, ahead = (other->id + count - member->id) % count;
    return other != member && listens_to(member, other) &&
           (count <= FULL_MESH_MAX || is_power_of_two(ahead) || is_power_of_two(count - ahead));
}

static struct packet *news(enum packet_kind kind, struct member *subject, unsigned value)
{
    struct packet *packet = packet_make(kind, 0);
    packet->subject = subject;
    packet->value = value;
    return packet;
}

static void tell(struct member *member, struct member *to, enum packet_kind kind,
                 struct member *subject, unsigned value)
{
    network_send(member, to, LANE_GOSSIP, news(kind, subject, value));
}

static void gossip(struct member *member, enum packet_kind kind, struct member *subject,
                   unsigned value)
{
    each_member (other) {
        if (!is_neighbour(member, other))
            continue;
        faults_consider(member, MOMENT_GOSSIP);
        tell(member, other, kind, subject, value);
    }
}

/* The finding of the member that cut this one off came first, and gets a head start. */
static void publish_cut(void *subject)
{
    struct member *member = subject;
    if (is_frozen(member)) {
        world_schedule(member->frozen_until, publish_cut, member);
        return;
    }
    each_member (other) {
        if (member->views[other->id].standing != STANDING_CUT ||
            member->heard[other->id] > world.now)
            continue;
        member->heard[other->id] = INT64_MAX;
        gossip(member, PACKET_FINDING, other, STANDING_SILENT);
    }
}

bool control_adopt(struct member *member, struct member *subject, enum standing standing)
{
    enum standing old = member->views[subject->id].standing;
    bool upgrade = world.upgrades && standing == STANDING_EXITED && !standing_is_final(old);
    if (old != STANDING_LIVE && !upgrade)
        return false;
    trace(member, "holds m%" PRIu64 " %s", subject->id, standing_names[standing]);
    member->views[subject->id].standing = (uint8_t)standing;
    if (!standing_is_final(standing))
        subject->doubted = true;
    for (enum lane_kind lane = LANE_CONTROL; standing == STANDING_SILENT && lane < LANES; lane++)
        network_send(member, subject, lane, news(PACKET_FINDING, member, STANDING_CUT));
    if (standing != STANDING_CUT) {
        gossip(member, PACKET_FINDING, subject, standing);
        return true;
    }
    member->heard[subject->id] = world.now + PEER_TIMEOUT / 2;
    world_schedule(member->heard[subject->id], publish_cut, member);
    return true;
}

static void find(struct member *member, struct member *subject, enum standing standing)
{
    if (subject != member && control_adopt(member, subject, standing))
        host_note_peer(member, subject);
}

static void learn_wish(struct member *member, struct member *subject, unsigned wish)
{
    if (wish <= member->views[subject->id].wish)
        return;
    member->views[subject->id].wish = (uint8_t)wish;
    gossip(member, PACKET_WISH, subject, wish);
}

void control_wish(struct member *member, bool to_enter)
{
    unsigned wish = member->views[member->id].wish;
    if (wish % 2 != to_enter)
        learn_wish(member, member, wish + 1);
}

void control_receive(struct member *member, const struct packet *packet)
{
    if (packet->kind == PACKET_FINDING)
        find(member, packet->subject, (enum standing)packet->value);
    else if (packet->kind == PACKET_WISH)
        learn_wish(member, packet->subject, packet->value);
    else if (world.now - packet->sent < PEER_TIMEOUT)
        find(member, packet->from, STANDING_EXITED);
}

static void end_process(struct member *member)
{
    member->alive = false;
    member->departed = true;
}

void control_crash(struct member *member, bool closes_sockets)
{
    if (!member->alive)
        return;
    oracle_disturb(member);
    each_member (other) {
        if (other == member)
            continue;
        network_lose_tail(member, other);
        if (closes_sockets && is_neighbour(member, other))
            tell(member, other, PACKET_CLOSE, member, 0);
    }
    end_process(member);
}

static void leave_once_drained(struct member *member)
{
    each_member (other)
        if (is_neighbour(member, other) && !network_is_drained(member, other))
            return;
    trace(member, "says goodbye");
    gossip(member, PACKET_FINDING, member, STANDING_LEFT);
    end_process(member);
}

static void suspect(struct member *member, struct member *other)
{
    trace(member, "has not heard m%" PRIu64 " for too long", other->id);
    if (other->alive && !world.quorum) {
        trace(other, "is killed by the scheduler");
        control_crash(other, false);
    }
    if (other->alive)
        oracle_disturb(other);
    if (other->alive && !is_frozen(other))
        oracle_disturb(member); /* either end of a cut link may be named */
    find(member, other, STANDING_SILENT);
}

/* Heartbeats are not sent. A member is heard whenever one could have come through. */
static void listen_for(struct member *member, struct member *other)
{
    int64_t *heard = &member->heard[other->id];
    int64_t patience = PEER_TIMEOUT + (other->id < member->id ? PEER_TIMEOUT * 6 / 100 : 0);
    if (other->alive && !is_frozen(other) && listens_to(other, member) &&
        !network_is_held(other, member))
        *heard = world.now;
    else if (world.now - MAX(*heard, member->frozen_until) > patience)
        suspect(member, other);
}

static void nudge(struct member *member)
{
    group_nudge(&member->group);
    if (one_in(16))
        group_call_roll(&member->group, one_in(2));
}

static void beat(void *subject)
{
    struct member *member = subject;
    if (!member->alive)
        return;
    world_schedule(world.now + HEARTBEAT, beat, member);
    each_member (other)
        if (member->alive && !is_frozen(member) && is_neighbour(member, other))
            listen_for(member, other);
    if (is_frozen(member))
        return;
    if (member->stage == STAGE_LEAVING)
        leave_once_drained(member);
    else if (world.nudges && is_seated(member) && group_is_busy(&member->group) &&
             world.now - member->last_moved > HEARTBEAT)
        nudge(member);
}

/* A new connection begins with all that its other end knows. */
static void introduce(struct member *member, struct member *joiner)
{
    member->heard[joiner->id] = world.now;
    each_member (subject)
        if (member->views[subject->id].standing == STANDING_SILENT)
            tell(member, joiner, PACKET_FINDING, subject, STANDING_SILENT);
    each_member (subject) {
        const struct view *view = &member->views[subject->id];
        if (standing_is_final(view->standing))
            tell(member, joiner, PACKET_FINDING, subject, view->standing);
        if (view->wish > 0)
            tell(member, joiner, PACKET_WISH, subject, view->wish);
    }
}

void control_begin(struct member *member, const struct member *sponsor)
{
    member->views = allocate((size_t)world.capacity, sizeof *member->views);
    if (!world.heartbeats)
        return;
    member->heard = allocate((size_t)world.capacity, sizeof *member->heard);
    world_schedule(world.now + random_between(1, HEARTBEAT), beat, member);
    if (!sponsor)
        return;
    each_member (other) {
        member->heard[other->id] = world.now;
        if (other != member)
            introduce(other, member);
        if (sponsor->views[other->id].standing == STANDING_SILENT)
            control_adopt(member, other, STANDING_SILENT);
    }
}
