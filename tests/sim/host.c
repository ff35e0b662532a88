/* A member, reduced to hosting one group: its port, the routing of its messages, and
 * polling. */
#include "sim.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

static struct member *member_of(struct group *group)
{
    return container_of(group, struct member, group);
}

static struct member *member_named(struct group *group, convoy_id id)
{
    require(id < (convoy_id)world.count, member_of(group),
            "the port's contract: there is no member %" PRIu64, id);
    return &world.members[id];
}

/* Small groups get hosts of several sizes, with ranks interleaved; large ones a host for each. */
static uint64_t host_of(convoy_id id)
{
    return world.founders > 64 || world.founders % 3 == 0
               ? id
               : hash_mix(id, 0) % (uint64_t)(world.founders / 3 + 1);
}

static struct notice notice_in(const struct packet *packet)
{
    struct notice notice;
    require(notice_parse(&notice, CONVOY_ANY_PEER, reader_of(packet->data, packet->size)), NULL,
            "the port's contract: a malformed message");
    return notice;
}

static void trace_message(const struct member *member, const char *verb, const struct member *other,
                          const struct notice *notice)
{
    trace(member, "  %s m%" PRIu64 ": %s (commit %" PRIu64 ", round %" PRIu64 ")", verb, other->id,
          moment_names[notice->type], notice->instance, notice->round);
}

static void port_send(struct group *group, convoy_id id, const struct writer *message)
{
    struct member *member = member_of(group), *to = member_named(group, id);
    require(to != member, member, "the port's contract: a message to itself");
    if (!listens_to(member, to))
        return;
    struct packet *packet = packet_make(LANE_MESSAGES, message->size);
    memcpy(packet->data, message->data, message->size);
    struct notice notice = notice_in(packet);
    faults_consider(member, (enum moment)notice.type);
    trace_message(member, "to", to, &notice);
    if (world.counts_costs) {
        network_send(member, to, packet);
        return;
    }
    plane_send(member, to, message);
    free(packet);
}

static enum standing port_standing(struct group *group, convoy_id id, const struct fault **fault)
{
    static struct fault found; /* the group copies it before it asks again */
    const struct view *view = &member_of(group)->views[id];
    *fault = view->standing != STANDING_LIVE || view->no_path ? &found : NULL;
    if (view->standing != STANDING_LIVE)
        fault_set(&found, CONVOY_ERR_PEER_LOST, id, "m%" PRIu64 " is gone", id);
    else if (view->no_path)
        fault_set(&found, CONVOY_ERR_UNREACHABLE, id, "no path reaches m%" PRIu64, id);
    return view->standing;
}

void host_mark_gone(struct member *member, struct member *peer, enum standing standing)
{
    static const char *const names[STANDING_COUNT] = {"live", "cut", "silent", "exited", "left"};
    if (!listens_to(member, peer) || !member->alive)
        return;
    trace(member, "holds m%" PRIu64 " %s", peer->id, names[standing]);
    member->views[peer->id].standing = (uint8_t)standing;
    oracle_check_finding(member, peer, standing);
    if (standing_is_in_doubt(standing) && peer->alive && !world.quorum) {
        trace(peer, "is killed by the scheduler");
        plane_crash(peer, false);
    }
}

static void port_condemn(struct group *group, convoy_id id, enum standing standing)
{
    struct member *member = member_of(group), *subject = member_named(group, id);
    require(subject != member, member, "the port's contract: it condemns itself");
    if (member->control)
        control_condemn(member->control, id, standing);
    host_mark_gone(member, subject, standing);
}

static void port_entrants(struct group *group, struct writer *entrants)
{
    const struct member *member = member_of(group);
    for (convoy_id id = 0; id < (convoy_id)world.count; id++) {
        const struct view *view = &member->views[id];
        if (view->wish % 2 == 0 || view->standing != STANDING_LIVE)
            continue;
        put_bytes(entrants, &(struct entrant){id, view->wish, host_of(id)}, sizeof(struct entrant));
        const struct member *entrant = &world.members[id];
        if (entrant->stage != STAGE_ENTERING && (entrant->departed || !is_seated(entrant)))
            oracle_disturb(entrant); /* its wish is stale */
    }
}

static void port_finished(struct group *group, struct collective *collective,
                          const struct fault *fault)
{
    if (member_of(group)->alive)
        trainer_finished(member_of(group), collective, fault);
}

/* Frames of older rounds are dropped as they are met. */
static void port_renewed(struct group *group)
{
    member_of(group)->departed |= group->has_quit;
    if (group->has_quit && group->fault.status == CONVOY_ERR_EXPELLED)
        oracle_disturb(member_of(group)); /* word of it may overtake that of its cause */
    host_wake(member_of(group));
}

static const char *port_name_of(struct group *group, convoy_id id)
{
    static char name[CONVOY_MAX_NAME];
    (void)group;
    text_format(name, sizeof name, "m%" PRIu64, id);
    return name;
}

static void prepare_group(struct member *member)
{
    static const struct group_port port = {.send = port_send,
                                           .standing = port_standing,
                                           .condemn = port_condemn,
                                           .entrants = port_entrants,
                                           .finished = port_finished,
                                           .renewed = port_renewed,
                                           .name_of = port_name_of};
    if (member->has_group)
        group_destroy(&member->group);
    member->has_group = true;
    memset(&member->group, 0, sizeof member->group);
    member->group.port = &port;
    member->group.exchange.methods = &network_exchange;
    member->group.self = member->id;
    member->group.quorum = world.quorum;
}

static void found_group(struct member *member)
{
    convoy_id *ids = allocate((size_t)world.founders, sizeof *ids);
    uint64_t *hosts = allocate((size_t)world.founders, sizeof *hosts);
    for (int rank = 0; rank < world.founders; rank++)
        hosts[rank] = host_of(ids[rank] = (convoy_id)rank);
    prepare_group(member);
    require(group_found(&member->group, 1, "world", ids, hosts, world.founders), member,
            "progress: it cannot found the group");
    free(ids);
    free(hosts);
}

static void nudge(void *subject)
{
    struct member *member = subject;
    if (!member->alive)
        return;
    world_schedule(world.now + HEARTBEAT, nudge, member);
    if (is_frozen(member) || !is_seated(member) || !group_is_busy(&member->group) ||
        world.now - member->last_moved <= HEARTBEAT)
        return;
    group_nudge(&member->group);
    if (one_in(16))
        group_call_roll(&member->group, one_in(2));
}

struct member *host_start(const struct member *sponsor)
{
    struct member *member = &world.members[world.count];
    member->id = (convoy_id)world.count++;
    member->alive = true;
    list_init(&member->kept);
    list_init(&member->events);
    if (sponsor)
        trace(member, "joins through m%" PRIu64, sponsor->id);
    member->views = allocate((size_t)world.capacity, sizeof *member->views);
    if (!world.counts_costs)
        plane_begin(member, sponsor);
    if (!world.counts_costs && world.weather != WEATHER_PLAIN)
        world_schedule(world.now + random_between(1, HEARTBEAT), nudge, member);
    if (!sponsor)
        found_group(member);
    trainer_begin(member, !sponsor);
    host_wake(member);
    return member;
}

void host_free(struct member *member)
{
    if (member->control)
        plane_free(member);
    if (member->has_group)
        group_destroy(&member->group);
    trainer_free(member);
    packets_free(&member->kept);
    free(member->views);
    list_each_safe (struct control_event, event, &member->events, node)
        free(event);
}

static void note_news(struct member *member)
{
    member->has_news = false;
    each_member (other)
        if (member->views[other->id].no_path)
            host_note_peer(member, other);
}

void host_run(struct member *member)
{
    if (member->has_news)
        note_news(member);
    /* Sometimes one at a time, so that anything can happen between two. */
    while (member->control && member->alive && !is_frozen(member) && plane_take_event(member)) {
        if (one_in(4)) {
            host_wake(member);
            break;
        }
    }
    while (is_seated(member) && !is_frozen(member) &&
           ((!list_empty(&member->group.queue) && group_poll(&member->group)) ||
            (member->alive && trainer_advance(member))))
        member->last_moved = world.now;
    if (is_frozen(member))
        host_wake(member);
}

static void run_when_due(void *subject)
{
    struct member *member = subject;
    member->run_is_due = false;
    if (is_frozen(member))
        host_wake(member);
    else if (member->alive)
        host_run(member);
}

void host_wake(struct member *member)
{
    if (member->run_is_due)
        return;
    member->run_is_due = true;
    world_schedule(MAX(world.now, member->frozen_until) + random_between(0, world.run_delay),
                   run_when_due, member);
}

void host_note_peer(struct member *member, const struct member *peer)
{
    if (member->has_group && member->stage != STAGE_LEAVING)
        group_note_peer(&member->group, peer->id);
    host_wake(member);
}

void host_quit(struct member *member)
{
    struct fault why;
    fault_set(&why, CONVOY_ERR_CANCELLED, member->id, "m%" PRIu64 " gave up its place", member->id);
    group_quit(&member->group, &why);
}

static void enter(struct member *member, struct reader welcome, uint64_t wish)
{
    prepare_group(member);
    require(group_enter(&member->group, welcome), member, "progress: it cannot use its welcome");
    if (member->stage == STAGE_ENTERING && wish == member->views[member->id].wish) {
        trace(member, "enters as rank %d", member->group.exchange.rank);
        member->stage = STAGE_READY;
        plane_wish(member, false);
    } else {
        trace(member, "is welcomed for a stale wish, and quits");
        oracle_disturb(member);
        host_quit(member);
    }
    host_replay(member);
}

static bool must_keep(const struct member *member, const struct notice *notice)
{
    const struct group *group = &member->group;
    if (notice->type == NOTICE_WELCOME)
        return is_seated(member) && notice->instance > group->instance;
    return !member->has_group || member->stage == STAGE_ENTERING;
}

void host_receive(struct member *member, struct packet *packet)
{
    struct reader message = reader_of(packet->data, packet->size);
    struct notice notice = notice_in(packet);
    if (member->stage == STAGE_LEAVING || must_keep(member, &notice)) {
        /* It may be about the place that was given up, which only the tombstone can say. */
        if (member->stage == STAGE_ENTERING && member->has_group)
            group_receive(&member->group, packet->from->id, message);
        list_append(&member->kept, &packet->node);
        return;
    }
    struct group_address address;
    require(group_address_of(message, &address), member, "the port's contract: no address");
    trace_message(member, "from", packet->from, &notice);
    if (!address.is_welcome)
        group_receive(&member->group, packet->from->id, message);
    else if (!member->has_group || address.instance > member->group.instance)
        enter(member, message, address.wish);
    free(packet);
    host_wake(member);
}

void host_replay(struct member *member)
{
    struct list kept;
    list_init(&kept);
    list_splice(&kept, &member->kept);
    list_each_safe (struct packet, packet, &kept, node) {
        list_remove(&packet->node);
        host_receive(member, packet);
    }
}
