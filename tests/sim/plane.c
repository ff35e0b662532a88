/* Runs the shipped control plane for each member, and hands its events to the host. */
#include "sim.h"

#include "base/text.h"
#include "control/internal.h"

#include <stdlib.h>
#include <string.h>

static const struct settings settings = {.peer_timeout = PEER_TIMEOUT * MILLISECOND};

static int64_t ticks_of(int64_t time)
{
    return DIVIDE_UP(time - SECOND, MILLISECOND);
}

static void end_process(struct member *member, bool has_power)
{
    member->powerless = !has_power;
    kernel_close_all(member);
    member->alive = false;
    member->departed = true;
}

static void take_turn(void *subject)
{
    struct member *member = subject;
    if (!member->alive || world.now != member->next_turn)
        return;
    member->next_turn = INT64_MAX;
    if (is_frozen(member)) {
        plane_wake(member);
        return;
    }
    kernel_caller = member;
    control_turn(member->control);
    if (member->control->phase == PHASE_PARTED) {
        trace(member, "has said goodbye");
        end_process(member, true);
    } else if (kernel_has_events(member)) {
        plane_wake(member);
    } else if (member->next_turn == INT64_MAX) {
        member->next_turn = MAX(ticks_of(member->control->planned_wake), world.now + 1);
        world_schedule(member->next_turn, take_turn, member);
    }
}

void plane_wake(struct member *member)
{
    int64_t due = MAX(world.now + 1, member->frozen_until);
    if (!member->alive || member->next_turn <= due)
        return;
    member->next_turn = due;
    world_schedule(due, take_turn, member);
}

void plane_note_send(struct member *member, const uint8_t *bytes, size_t size)
{
    if (size > sizeof(uint32_t) && bytes[sizeof(uint32_t)] == PACKET_NEWS)
        faults_consider(member, MOMENT_GOSSIP);
}

static void events_wait(struct control_listener *listener)
{
    host_wake(container_of(listener, struct member, control_listener));
}

static struct card card_of(convoy_id id)
{
    struct card card = {.id = id, .address = "somewhere"};
    text_format(card.name, sizeof card.name, "m%" PRIu64, id);
    return card;
}

static convoy_status found(struct member *member)
{
    struct card *cards = allocate((size_t)world.founders, sizeof *cards);
    for (int rank = 0; rank < world.founders; rank++)
        cards[rank] = card_of((convoy_id)rank);
    convoy_status status =
        control_found(member->control, &(struct job){0}, cards, world.founders, (int)member->id, 0);
    free(cards);
    return status;
}

/* The joiner's own dialling blocks, so it is handed what that would get. */
static convoy_status join(struct member *member, const struct member *sponsor)
{
    struct card card = card_of(member->id);
    struct writer welcome = {0};
    sponsor->control->now = clock_now();
    admit_put_welcome(sponsor->control, card.id, &welcome);
    convoy_status status =
        join_take_welcome(member->control, &card, reader_of(welcome.data, welcome.size));
    writer_free(&welcome);
    return status == CONVOY_OK ? control_start(member->control) : status;
}

void plane_begin(struct member *member, const struct member *sponsor)
{
    list_init(&member->sockets);
    list_init(&member->backlog);
    member->next_turn = INT64_MAX;
    member->control_listener.events_wait = events_wait;
    member->control = control_create(&settings, &member->control_listener);
    kernel_caller = member;
    require(member->control && !control_listen(member->control, true, &(struct card){0}) &&
                !(sponsor ? join(member, sponsor) : found(member)),
            member, "the simulator's needs: %s", convoy_last_error());
    plane_wake(member);
}

void plane_free(struct member *member)
{
    member->alive = false;
    kernel_close_all(member);
    control_destroy(member->control);
}

void plane_crash(struct member *member, bool has_power)
{
    if (!member->alive)
        return;
    oracle_disturb(member);
    each_member (other)
        if (other != member)
            network_lose_tail(member, other);
    end_process(member, has_power);
}

void plane_wish(struct member *member, bool to_enter)
{
    uint8_t *number = &member->views[member->id].wish;
    if (*number % 2 == to_enter)
        return;
    struct wish wish = {.number = ++*number};
    text_copy(wish.group, sizeof wish.group, to_enter ? "world" : "");
    control_wish(member->control, &wish);
}

/* As a real member does, it first sees its frames delivered. */
static void leave_once_drained(void *subject)
{
    struct member *member = subject;
    bool drained = !is_frozen(member);
    each_member (other)
        drained &=
            other == member || !listens_to(member, other) || network_is_drained(member, other);
    if (member->alive && drained)
        parting_begin(member->control);
    else if (member->alive)
        world_schedule(world.now + HEARTBEAT / 4, leave_once_drained, member);
}

void plane_leave(struct member *member)
{
    world_schedule(world.now, leave_once_drained, member);
}

static void take_event(struct member *member, const struct control_event *event)
{
    struct member *peer = &world.members[event->peer];
    if (event->kind == CONTROL_GONE) {
        host_mark_gone(member, peer, event->standing);
        host_note_peer(member, peer);
    } else if (event->kind == CONTROL_JOINED) {
        member->views[peer->id].known = true;
    } else if (event->kind == CONTROL_WISH) {
        member->views[peer->id].wish = (uint8_t)event->wish.number;
    } else if (event->kind == CONTROL_MESSAGE && listens_to(member, peer)) {
        require(event->data[0] == peer->views[member->id].messages_taken++, member,
                "the port's contract: a message from m%" PRIu64 " is lost or repeated", peer->id);
        struct packet *packet = packet_make(LANE_MESSAGES, event->size - 1);
        packet->from = peer;
        memcpy(packet->data, event->data + 1, packet->size);
        host_receive(member, packet);
    }
}

void plane_send(struct member *member, const struct member *to, const struct writer *message)
{
    control_send(member->control, to->id, member->views[to->id].messages_sent++, message);
}

bool plane_take_event(struct member *member)
{
    require(control_take_events(member->control, &member->events), member,
            "the simulator's needs: its control plane has starved");
    struct control_event *event = list_first(&member->events, struct control_event, node);
    if (!event)
        return false;
    list_remove(&event->node);
    take_event(member, event);
    free(event);
    return true;
}
