/* The data paths: a lane from each member to each other, which keeps its order and can be held up.
 */
#include "sim.h"

#include <stdlib.h>
#include <string.h>

struct lane {
    struct route *route;
    struct list packets;
    int64_t held_until;
    bool scheduled;
};

struct route {
    struct member *from, *to;
    struct lane lanes[LANES];
    struct list inbox; /* frames that have arrived */
    struct packet *reserved;
    uint64_t round; /* the sender's latest; each has a window of its own */
    int unconsumed;
    bool broken;
};

static struct table routes;

struct packet *packet_make(enum lane_kind lane, size_t size)
{
    struct packet *packet = allocate(1, sizeof *packet + size);
    packet->lane = lane;
    packet->size = size;
    return packet;
}

static void packet_drop(struct packet *packet)
{
    list_remove(&packet->node);
    free(packet);
}

void packets_free(struct list *packets)
{
    list_each_safe (struct packet, packet, packets, node)
        free(packet);
    list_init(packets);
}

static struct route *route_between(struct member *from, struct member *to)
{
    uint64_t key = from->id << 32 | to->id;
    struct route *route = table_get(&routes, key);
    if (route)
        return route;
    route = allocate(1, sizeof *route);
    route->from = from;
    route->to = to;
    list_init(&route->inbox);
    for (int kind = 0; kind < LANES; kind++) {
        route->lanes[kind].route = route;
        list_init(&route->lanes[kind].packets);
    }
    require(table_put(&routes, key, route), NULL, "the simulator's needs: out of memory");
    return route;
}

static void deliver(struct route *route, struct packet *packet)
{
    struct member *to = route->to;
    if (!to->alive || !listens_to(to, route->from)) {
        free(packet);
    } else if (packet->lane == LANE_FRAMES) {
        list_append(&route->inbox, &packet->node);
        host_wake(to);
    } else if (packet->lane == LANE_MESSAGES) {
        host_receive(to, packet);
    } else {
        scale_spread_exit(to);
        free(packet);
    }
}

/* Delivers one packet at a time, so that anything can happen between two. */
static void serve_lane(void *subject)
{
    struct lane *lane = subject;
    struct packet *packet = list_first(&lane->packets, struct packet, node);
    lane->scheduled = packet != NULL;
    if (!packet)
        return;
    int64_t due = MAX(packet->due, MAX(lane->held_until, lane->route->to->frozen_until));
    if (due > world.now) {
        world_schedule(due + random_between(0, world.run_delay), serve_lane, lane);
        return;
    }
    list_remove(&packet->node);
    const struct packet *next = list_first(&lane->packets, struct packet, node);
    lane->scheduled = next != NULL;
    if (next)
        world_schedule(next->due, serve_lane, lane);
    deliver(lane->route, packet);
}

void network_send(struct member *from, struct member *to, struct packet *packet)
{
    struct route *route = route_between(from, to);
    if (!from->alive || route->broken) {
        free(packet);
        return;
    }
    from->sent[packet->lane]++;
    struct lane *lane = &route->lanes[packet->lane];
    packet->from = from;
    packet->due = MAX(world.now, from->frozen_until) + random_between(1, world.latency);
    list_append(&lane->packets, &packet->node);
    if (!lane->scheduled)
        world_schedule(packet->due, serve_lane, lane);
    lane->scheduled = true;
}

void network_hold(struct member *from, struct member *to, int64_t until)
{
    struct lane *held = &route_between(from, to)->lanes[LANE_FRAMES];
    held->held_until = MAX(held->held_until, until);
}

bool network_is_drained(struct member *from, struct member *to)
{
    return list_empty(&route_between(from, to)->lanes[LANE_FRAMES].packets);
}

void network_lose_tail(struct member *from, struct member *to)
{
    struct list *packets = &route_between(from, to)->lanes[LANE_FRAMES].packets;
    for (struct list *node = packets->previous; node != packets && one_in(2);) {
        struct packet *last = container_of(node, struct packet, node);
        node = node->previous;
        packet_drop(last);
    }
}

void network_break_path(struct member *from, struct member *to)
{
    struct route *route = route_between(from, to);
    route->broken = true;
    packets_free(&route->lanes[LANE_FRAMES].packets);
}

void network_end(void)
{
    for (size_t i = 0; i < routes.capacity; i++) {
        struct route *route = routes.slots[i].value;
        if (!route)
            continue;
        for (int kind = 0; kind < LANES; kind++)
            packets_free(&route->lanes[kind].packets);
        packets_free(&route->inbox);
        free(route->reserved);
        free(route);
    }
    table_free(&routes);
}

/* ---- The exchange of a group's frames ---- */

static struct member *owner_of(struct exchange *exchange)
{
    return container_of(exchange, struct member, group.exchange);
}

static struct member *at_rank(struct exchange *exchange, int rank)
{
    struct member *member = owner_of(exchange);
    require(rank >= 0 && rank < exchange->size && rank != exchange->rank, member,
            "the exchange's contract: rank %d is no other member's", rank);
    return &world.members[member->group.seats[rank].id];
}

static void *reserve_frame(struct exchange *exchange, int rank, size_t length)
{
    struct member *member = owner_of(exchange), *to = at_rank(exchange, rank);
    struct route *route = route_between(member, to);
    require(length <= FRAME_MAX, member, "the exchange's contract: a frame of %zu bytes", length);
    if (route->round != member->group.round)
        route->unconsumed = 0;
    route->round = member->group.round;
    if (!listens_to(member, to) || member->views[to->id].no_path ||
        route->unconsumed == world.window)
        return NULL;
    free(route->reserved);
    route->reserved = packet_make(LANE_FRAMES, length);
    return route->reserved->data;
}

static enum moment moment_of(const struct frame *frame)
{
    if (frame->variant == COLLECTIVE_COMMIT)
        return frame->count > 0 ? MOMENT_POLL : MOMENT_CONFIRM;
    return frame->variant == COLLECTIVE_SYNC ? MOMENT_SYNC : MOMENT_ALLREDUCE;
}

static void fill_frame(struct exchange *exchange, int rank, void *room, const void *bytes,
                       size_t length)
{
    (void)exchange, (void)rank;
    memcpy(room, bytes, length);
}

static void commit_frame(struct exchange *exchange, int rank, struct frame *frame)
{
    struct member *member = owner_of(exchange), *to = at_rank(exchange, rank);
    struct route *route = route_between(member, to);
    struct packet *packet = route->reserved;
    require(packet && packet->size == frame->length, member,
            "the exchange's contract: a frame is not what was reserved");
    route->reserved = NULL;
    route->unconsumed++;
    packet->frame = *frame;
    packet->frame.space = member->group.round;
    faults_consider(member, moment_of(frame));
    network_send(member, to, packet);
}

static const void *peek_frame(struct exchange *exchange, int rank, struct frame *frame)
{
    struct member *member = owner_of(exchange);
    struct route *route = route_between(at_rank(exchange, rank), member);
    list_each_safe (struct packet, packet, &route->inbox, node) {
        if (packet->frame.space > member->group.round)
            break;
        if (packet->frame.space == member->group.round) {
            *frame = packet->frame;
            return packet->data;
        }
        packet_drop(packet);
    }
    return NULL;
}

static void consume_frame(struct exchange *exchange, int rank, size_t length)
{
    struct member *member = owner_of(exchange);
    struct route *route = route_between(at_rank(exchange, rank), member);
    struct packet *packet = list_first(&route->inbox, struct packet, node);
    require(packet && packet->size == length, member,
            "the exchange's contract: a frame is not what was peeked");
    if (packet->frame.space == route->round && route->unconsumed-- == world.window)
        host_wake(route->from);
    packet_drop(packet);
}

const struct exchange_methods network_exchange = {reserve_frame, fill_frame, commit_frame,
                                                  peek_frame, consume_frame};
