/* Keeps the engine's record of peers in step with what the control plane finds. */
#include "engine/peer.h"

#include "base/text.h"
#include "engine/groups.h"
#include "engine/observe.h"
#include "engine/receipts.h"
#include "engine/transfer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Beyond those that this member's own operations account for. */
enum { MAX_NOTES = 65536 };

static struct peer *create(convoy_member *member, convoy_id id)
{
    struct peer *peer = calloc(1, sizeof *peer);
    if (!peer || !table_put(&member->peers, id, peer)) {
        free(peer);
        member_starve(member);
        return NULL;
    }
    struct list *lists[] = {&peer->linked_node,      &peer->flushing_node, &peer->out.wanted,
                            &peer->out.pulled,       &peer->in.claimed,    &peer->in.stalled_node,
                            &peer->in.pulled,        &peer->channels,      &peer->wisher_node,
                            &peer->negotiation.node, &peer->out.lent,      &peer->exposures,
                            &peer->former_node};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    struct queue *queues[] = {&peer->out.held, &peer->out.offered, &peer->out.wants,
                              &peer->in.posted, &peer->in.unexpected};
    for (size_t i = 0; i < COUNT_OF(queues); i++)
        queue_init(queues[i]);
    list_append(&member->all_peers, &peer->node);
    peer->member = member;
    peer->id = id;
    text_copy(peer->card.name, sizeof peer->card.name, "unknown");
    return peer;
}

/* Founders keep their records, since their number does not grow. */
static void list_as_former(struct peer *peer)
{
    if (peer->id >> JOINER_RANDOM_BITS == 0 || !list_empty(&peer->former_node))
        return;
    list_append(&peer->member->former_peers, &peer->former_node);
    peer->member->former_count++;
}

/* The record of a member that is gone may have been freed. */
static struct peer *recall(convoy_member *member, convoy_id id)
{
    char name[CONVOY_MAX_NAME];
    enum standing standing = control_recall(member->control, id, name);
    struct peer *peer = standing != STANDING_LIVE ? create(member, id) : NULL;
    if (!peer)
        return NULL;
    if (name[0])
        text_copy(peer->card.name, sizeof peer->card.name, name);
    peer_mark_gone(peer, standing);
    if (!name[0])
        fault_set(&peer->fault, CONVOY_ERR_PEER_LOST, id, "member %" PRIu64 " is long gone", id);
    path_close(peer);
    list_as_former(peer);
    return peer;
}

struct peer *peer_find(convoy_member *member, convoy_id id)
{
    struct peer *peer = table_get(&member->peers, id);
    return likely(peer) ? peer : recall(member, id);
}

struct peer *peer_get(convoy_member *member, convoy_id id)
{
    struct peer *peer = peer_find(member, id);
    return likely(peer) || member->out_of_memory ? peer : create(member, id);
}

const char *peer_name(convoy_member *member, convoy_id id)
{
    const struct peer *peer = peer_find(member, id);
    return peer ? peer->card.name : "unknown";
}

bool peer_flush_notes(struct peer *peer)
{
    struct link *link = peer->link;
    size_t sent = 0;
    while (sent < peer->notes.size && link->methods->reserve(link, 0)) {
        struct frame note;
        memcpy(&note, peer->notes.data + sent, sizeof note);
        link->methods->commit(link, &note);
        sent += sizeof note;
    }
    writer_drop(&peer->notes, sent);
    return peer->notes.size == 0;
}

void peer_note(struct peer *peer, enum frame_kind kind, uint64_t space, uint64_t tag,
               uint64_t count)
{
    peer_note_frame(
        peer, &(struct frame){.kind = (uint8_t)kind, .space = space, .tag = tag, .count = count});
}

void peer_note_frame(struct peer *peer, const struct frame *note)
{
    if (!peer->link)
        return;
    bool waits = peer->notes.size > 0; /* behind others, for send_flush */
    /* Only a peer that asks and asks, but reads nothing, gets here. The next tick cuts it off. */
    size_t limit = MAX_NOTES + 2 * peer->member->running + peer->in.wants_named;
    peer->notes_overflowed |= peer->notes.size / sizeof *note >= limit;
    if (unlikely(peer->notes_overflowed))
        return;
    put_bytes(&peer->notes, note, sizeof *note);
    if (peer->notes.failed)
        member_starve(peer->member);
    if (waits || !peer_flush_notes(peer))
        peer_want_flush(peer);
}

static void count_member(struct peer *peer, int change)
{
    convoy_member *member = peer->member;
    member->live_count += (size_t)change;
    member->most_live = MAX(member->most_live, member->live_count);
    member->locals_changed |= peer->card.kernel == member->card.kernel;
}

static void take_card(struct peer *peer, const struct control_event *event)
{
    if (peer->known || peer->standing != STANDING_LIVE)
        return;
    peer->card = event->card;
    peer->known = true;
    count_member(peer, 1);
    keeper_note_change(peer->member, STANDING_LIVE);
    if (!event->past) {
        log_line(&peer->member->settings.log, LOG_INFO, "member %" PRIu64 " (%s) joined", peer->id,
                 peer->card.name);
        events_add(peer->member, CONVOY_EVENT_JOINED, peer);
    }
    if (peer->negotiation.wanted)
        path_open(peer);
}

void peer_mark_gone(struct peer *peer, enum standing standing)
{
    if (peer->standing != STANDING_LIVE)
        return;
    peer->standing = standing;
    peer->loss_order = peer->member->gone_count++;
    list_remove(&peer->wisher_node);
    fault_set(&peer->fault, CONVOY_ERR_PEER_LOST, peer->id, "member %" PRIu64 " (%s) %s", peer->id,
              peer->card.name, standing_text(standing));
    if (!peer->known)
        return;
    count_member(peer, -1);
    peer->member->last_gone = peer;
}

void peer_fail(struct peer *peer)
{
    path_close(peer);
    send_fail(peer, NULL, &peer->fault);
    receive_fail(peer);
    groups_note_peer(peer);
}

static void bury(struct peer *peer, const struct control_event *event)
{
    convoy_member *member = peer->member;
    if (peer->buried)
        return;
    peer->buried = true;
    list_as_former(peer);
    member_drain(member, peer);
    peer_mark_gone(peer, event->standing);
    bool left = peer->standing == STANDING_LEFT, is_news = !event->past && peer->known;
    if (is_news)
        log_line(&member->settings.log, left || member->leaving ? LOG_INFO : LOG_WARNING, "%s",
                 peer->fault.text);
    peer_fail(peer);
    leftovers_take(peer);
    if (peer->in.had_no_room)
        text_append(peer->fault.text, sizeof peer->fault.text,
                    ", and there was no room to keep its unreceived messages");
    if (is_news) {
        events_add(member, left && !peer->in.had_no_room ? CONVOY_EVENT_LEFT : CONVOY_EVENT_LOST,
                   peer);
        keeper_note_change(member, peer->standing);
    }
}

static void take_wish(struct peer *peer, const struct wish *wish)
{
    peer->wish = *wish;
    list_remove(&peer->wisher_node);
    if (wish->group[0])
        list_append(&peer->member->wishers, &peer->wisher_node);
}

static void take_message(struct peer *peer, const struct control_event *event)
{
    switch (event->data[0]) {
    case TOPIC_PATH:
        path_receive(peer, reader_of(event->data + 1, event->size - 1));
        break;
    case TOPIC_INVITATION:
        invitations_receive(peer, reader_of(event->data + 1, event->size - 1));
        break;
    case TOPIC_GOODBYE:
        if (peer->link && !peer->goodbye_heard)
            peer_expect_goodbye(peer, true);
        break;
    case TOPIC_FAREWELL:
        receipts_take_farewell(peer, reader_of(event->data + 1, event->size - 1));
        break;
    default:
        break;
    }
}

static void take_event(convoy_member *member, struct control_event *event)
{
    /* What the control plane would recall lies ahead of this event. */
    struct peer *peer = table_get(&member->peers, event->peer);
    if (!peer && event->kind != CONTROL_QUESTION)
        peer = create(member, event->peer);
    if (event->kind == CONTROL_QUESTION) {
        observe_answer(member, event->peer, reader_of(event->data, event->size));
    } else if (peer && event->kind == CONTROL_GONE) {
        bury(peer, event);
    } else if (peer && peer->standing == STANDING_LIVE) {
        if (event->kind == CONTROL_JOINED) {
            take_card(peer, event);
        } else if (event->kind == CONTROL_WISH) {
            take_wish(peer, &event->wish);
        } else if (event->data[0] != TOPIC_GROUP) {
            take_message(peer, event);
        } else {
            groups_receive(member, event);
            return;
        }
    }
    free(event);
}

void peer_take_events(convoy_member *member)
{
    struct list events;
    list_init(&events);
    member->events_wait = false;
    if (!control_take_events(member->control, &events) && !member->out_of_memory)
        member_starve(member);
    list_each_safe (struct control_event, event, &events, node)
        take_event(member, event);
    if (member->locals_changed)
        locals_review(member);
}

void peer_destroy(struct peer *peer)
{
    path_close(peer);
    invitations_forget(peer);
    receive_destroy(peer);
    channel_sweep(peer, true);
    send_destroy(peer);
    list_remove(&peer->node);
    free(peer);
}
