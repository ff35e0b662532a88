/* Hosts src/group. */
#include "member/groups.h"

#include "member/request.h"

#include <stdlib.h>
#include <string.h>

static convoy_group *host_of(struct group *core)
{
    return container_of(core, convoy_group, core);
}

static void port_send(struct group *core, convoy_id to, const struct writer *message)
{
    control_send(host_of(core)->member->control, to, TOPIC_GROUP, message);
}

static enum standing port_standing(struct group *core, convoy_id id, const struct fault **fault)
{
    const struct peer *peer = peer_find(host_of(core)->member, id);
    *fault = peer && peer->fault.status != CONVOY_OK ? &peer->fault : NULL;
    return peer ? peer->standing : STANDING_LIVE;
}

static void port_condemn(struct group *core, convoy_id id, enum standing standing)
{
    convoy_member *member = host_of(core)->member;
    struct peer *peer = peer_get(member, id);
    control_condemn(member->control, id, standing);
    if (peer)
        peer_mark_gone(peer, standing);
}

static void port_entrants(struct group *core, struct writer *entrants)
{
    list_each (struct peer, peer, &host_of(core)->member->peers.wishers, wisher_node)
        if (strcmp(peer->wish.group, core->name) == 0)
            put_bytes(entrants,
                      &(struct entrant){peer->id, peer->wish.number, card_host(&peer->card)},
                      sizeof(struct entrant));
}

static void port_finished(struct group *core, struct collective *collective,
                          const struct fault *fault)
{
    if (!fault)
        tally_collective(&host_of(core)->tally, collective);
    request_finish(container_of(collective, convoy_request, collective), fault);
}

static void drop_messages(convoy_group *group, uint64_t space)
{
    convoy_member *member = group->member;
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER,
              groups_is_out(group) ? "this member has left the group"
                                   : "the group's membership has changed");
    messages_end_space(&member->messages, space, &fault, groups_has_quit(member, space));
    requests_take_events(member);
}

static void adopt_spaces(convoy_group *group)
{
    group->collective_space = space_of(group->core.id, group->core.round);
    group->message_space = space_of(group->core.id, group->core.epoch);
}

static void port_renewed(struct group *core)
{
    convoy_group *group = host_of(core);
    convoy_member *member = group->member;
    uint64_t old_space = group->message_space;
    gpus_end_space(&member->gpus, group->collective_space);
    adopt_spaces(group);
    if (core->id == WORLD_ID && !groups_is_out(group))
        keeper_note_quorum(member);
    if (old_space != group->message_space || groups_is_out(group)) {
        drop_messages(group, old_space);
        tally_reset(&group->tally);
    }
    exchange_detach(group);
}

static const char *port_name_of(struct group *core, convoy_id id)
{
    return peer_name(host_of(core)->member, id);
}

static void port_excuse(struct group *core, char text[EXCUSE_SIZE])
{
    activity_describe(host_of(core)->member, text, EXCUSE_SIZE);
}

static void port_removed(struct group *core, convoy_id id)
{
    peer_excuse(host_of(core)->member, id);
}

static uint64_t port_loss_order(struct group *core, convoy_id id)
{
    const struct peer *peer = peer_find(host_of(core)->member, id);
    return peer ? peer->loss_order : UINT64_MAX;
}

static convoy_group *create(convoy_member *member)
{
    static const struct group_port port = {
        port_send,    port_standing, port_condemn, port_entrants, port_finished,
        port_renewed, port_name_of,  port_excuse,  port_removed,  port_loss_order};
    convoy_group *group = calloc(1, sizeof *group);
    if (!group)
        return NULL;
    group->member = member;
    group->core.port = &port;
    group->core.exchange.methods = &exchange_methods;
    group->core.self = member->card.id;
    group->core.quorum = member->settings.quorum;
    group->core.exchange.lending = &exchange_lending;
    list_init(&group->node);
    list_init(&group->busy_node);
    return group;
}

void groups_discard(convoy_group *group)
{
    list_remove(&group->node);
    group_destroy(&group->core);
    for (int i = 0; i < PREPARED_CALLS; i++)
        free(group->prepared[i].request);
    tally_reset(&group->tally);
    free(group->channels);
    free(group);
}

/* Takes over a group whose core has been set up, with success or not. */
static convoy_group *install(convoy_group *group, bool ready)
{
    convoy_member *member = group->member;
    if (!ready || !table_put(&member->groups.by_id, group->core.id, group)) {
        groups_discard(group);
        return NULL;
    }
    adopt_spaces(group);
    list_append(&member->groups.all, &group->node);
    absent_note_arrival(group);
    return group;
}

uint64_t groups_choose_id(const convoy_member *member, uint64_t seed)
{
    uint64_t id;
    do {
        seed = hash_mix(seed, 0);
        id = seed >> GROUP_ROUND_BITS;
    } while (id <= WORLD_ID || table_get(&member->groups.by_id, id));
    return id;
}

convoy_group *groups_found(convoy_member *member, uint64_t id, const char *name,
                           const convoy_id *members, const uint64_t *hosts, int size)
{
    convoy_group *group = create(member);
    return group ? install(group, group_found(&group->core, id, name, members, hosts, size)) : NULL;
}

convoy_group *groups_welcomed(convoy_member *member, struct reader welcome)
{
    convoy_group *group = create(member);
    return group ? install(group, group_enter(&group->core, welcome)) : NULL;
}

void groups_confirm(convoy_group *group, int64_t deadline)
{
    convoy_member *member = group->member;
    group_announce_refusal(&group->core);
    if (!group_is_unconfirmed(&group->core))
        return;
    convoy_request *request = request_create(member, REQUEST_COLLECTIVE, 0);
    if (!request)
        return;
    request->group = group;
    group_confirm(&group->core, &request->collective);
    groups_run(group);
    while (!request->done) {
        enum wait_result result = request_await_until(request, deadline);
        if (result == WAIT_INTERRUPTED)
            request_cancel(request);
        else if (result == WAIT_TIMED_OUT && !request->done)
            group_forgo_confirming(&group->core);
    }
    if (request->status == CONVOY_ERR_MISMATCH)
        member->untold = group->core.fault;
    request_free(request);
}

void groups_release(convoy_group *group, const char *why)
{
    convoy_member *member = group->member;
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER, "%s", why);
    group_quit(&group->core, &fault);
    /* If this member has entered again since it retired, the id is the later group's. */
    if (table_get(&member->groups.by_id, group->core.id) == group) {
        table_remove(&member->groups.by_id, group->core.id);
        absent_keep_relic(member, group_relic_of(&group->core));
    }
    if (member->groups.world == group)
        member->groups.world = NULL;
    group_destroy(&group->core);
    list_remove(&group->busy_node);
    list_remove(&group->node);
    list_append(&member->groups.freed, &group->node);
    reclaim_groups(member);
}

void groups_receive(convoy_member *member, struct control_event *event)
{
    struct group_address address;
    struct reader notice = groups_notice_of(event);
    if (!group_address_of(notice, &address)) {
        free(event);
        return;
    }
    convoy_group *group = table_get(&member->groups.by_id, address.id);
    if (address.is_welcome)
        groups_take_welcome(member, group, &address, notice);
    else if (group)
        group_receive(&group->core, event->peer, notice);
    if (address.is_welcome || (group && !groups_is_out(group)))
        free(event);
    else
        absent_receive(member, address.id, event);
}

void groups_note_peer(struct peer *peer)
{
    list_each (convoy_group, group, &peer->member->groups.all, node)
        group_note_peer(&group->core, peer->id);
}

bool groups_poll(convoy_member *member, bool thorough)
{
    enum { GROUPS_PER_POLL = 8 };
    struct list *busy = &member->groups.busy;
    bool moved = false;
    int polled = 0;
    member->groups.take_turns = false;
    list_each_safe (convoy_group, group, busy, busy_node) {
        if (unlikely(polled++ == GROUPS_PER_POLL)) {
            member->groups.take_turns = true;
            if (!thorough && !moved)
                list_move(&group->busy_node, busy); /* the list now begins here */
            if (!thorough)
                break;
        }
        if (group_poll(&group->core))
            moved = group->moved = true;
        if (!group_is_busy(&group->core))
            list_remove(&group->busy_node);
    }
    return moved;
}

void groups_favour(convoy_member *member, uint64_t space)
{
    convoy_group *group = table_get(&member->groups.by_id, space >> GROUP_ROUND_BITS);
    if (group && !list_empty(&group->busy_node) && member->groups.busy.next != &group->busy_node)
        list_move(member->groups.busy.next, &group->busy_node);
}

void groups_destroy(convoy_member *member)
{
    list_splice(&member->groups.all, &member->groups.freed);
    list_each_safe (convoy_group, group, &member->groups.all, node)
        groups_discard(group);
    table_free(&member->groups.by_id);
}
