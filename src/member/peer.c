/* Keeps the records of peers in step with what the control plane and the links find. */
#include "member/peer.h"

#include "base/text.h"
#include "member/groups.h"
#include "member/request.h"

#include <inttypes.h>
#include <stdlib.h>

static struct peer *create(convoy_member *member, convoy_id id)
{
    struct peer *peer = calloc(1, sizeof *peer);
    if (!peer || !table_put(&member->peers.by_id, id, peer)) {
        free(peer);
        alarm_starve(&member->alarm);
        return NULL;
    }
    list_init(&peer->wisher_node);
    list_init(&peer->former_node);
    link_init(&peer->link, &member->links, id, &peer->card);
    mailbox_init(&peer->mailbox, &member->messages, &peer->link, id, peer->card.name, &peer->fault);
    list_append(&member->peers.all, &peer->node);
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
    list_append(&peer->member->peers.former, &peer->former_node);
    peer->member->peers.former_count++;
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
    link_end(&peer->link);
    mailbox_end(&peer->mailbox);
    list_as_former(peer);
    return peer;
}

struct peer *peer_find(convoy_member *member, convoy_id id)
{
    struct peer *peer = table_get(&member->peers.by_id, id);
    return likely(peer) ? peer : recall(member, id);
}

struct peer *peer_get(convoy_member *member, convoy_id id)
{
    struct peer *peer = peer_find(member, id);
    return likely(peer) || member->alarm.starved ? peer : create(member, id);
}

const char *peer_name(convoy_member *member, convoy_id id)
{
    const struct peer *peer = peer_find(member, id);
    return peer ? peer->card.name : "unknown";
}

static void count_member(struct peer *peer, int change)
{
    convoy_member *member = peer->member;
    member->peers.live_count += (size_t)change;
    member->peers.most_live = MAX(member->peers.most_live, member->peers.live_count);
    links_set_allowance(&member->links, messages_allowance(member->peers.live_count));
    member->peers.locals_changed |= peer->card.kernel == member->card.kernel;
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
    link_learn(&peer->link);
    roles_note_peer(peer);
}

void peer_mark_gone(struct peer *peer, enum standing standing)
{
    if (peer->standing != STANDING_LIVE)
        return;
    peer->standing = standing;
    peer->loss_order = peer->member->peers.gone_count++;
    list_remove(&peer->wisher_node);
    fault_set(&peer->fault, CONVOY_ERR_PEER_LOST, peer->id, "member %" PRIu64 " (%s) %s", peer->id,
              peer->card.name, standing_text(standing));
    if (!peer->known)
        return;
    count_member(peer, -1);
    peer->member->peers.last_gone = peer;
}

void peer_fail(struct peer *peer)
{
    link_end(&peer->link);
    mailbox_end(&peer->mailbox);
    requests_take_events(peer->member);
    groups_note_peer(peer);
}

void peer_excuse(convoy_member *member, convoy_id id)
{
    struct peer *peer = table_get(&member->peers.by_id, id);
    if (peer)
        receipts_excuse(&peer->mailbox);
}

static void take_link_change(struct peer *peer)
{
    const convoy_member *member = peer->member;
    mailbox_note_link(&peer->mailbox);
    if (link_state(&peer->link) != LINK_UNREACHABLE || peer->fault.status != CONVOY_OK)
        return;
    link_describe_unreachable(&peer->link, &peer->fault);
    /* A program that recovers by a commit would never show the cause. */
    log_line(&member->settings.log, member->leaving ? LOG_INFO : LOG_WARNING, "%s",
             peer->fault.text);
    peer_fail(peer);
}

void peer_take_link_changes(convoy_member *member)
{
    for (struct link *link; (link = links_next_changed(&member->links));)
        take_link_change(peer_of_link(link));
}

static bool has_link_or_fault(const void *argument)
{
    const struct peer *peer = argument;
    return link_is_open(&peer->link) || peer->fault.status != CONVOY_OK;
}

convoy_status peer_await_link(struct peer *peer)
{
    link_need(&peer->link);
    peer->holds++;
    enum wait_result result = member_wait(peer->member, has_link_or_fault, peer, NEVER);
    peer->holds--;
    if (result == WAIT_INTERRUPTED)
        return fail(CONVOY_ERR_CANCELLED, "the search for a path was interrupted");
    return peer->fault.status == CONVOY_OK ? CONVOY_OK : fault_raise(&peer->fault);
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
    member->peers.has_lost_a_founder |= !left && peer->card.id < (convoy_id)member->launcher.size;
    if (is_news)
        log_line(&member->settings.log, left || member->leaving ? LOG_INFO : LOG_WARNING, "%s",
                 peer->fault.text);
    peer_fail(peer);
    bool had_room = mailbox_keep_leftovers(&peer->mailbox);
    if (!had_room)
        text_append(peer->fault.text, sizeof peer->fault.text,
                    ", and there was no room to keep its unreceived messages");
    if (is_news) {
        events_add(member, left && had_room ? CONVOY_EVENT_LEFT : CONVOY_EVENT_LOST, peer);
        keeper_note_change(member, peer->standing);
    }
}

static void take_wish(struct peer *peer, const struct wish *wish)
{
    peer->wish = *wish;
    list_remove(&peer->wisher_node);
    if (wish->group[0])
        list_append(&peer->member->peers.wishers, &peer->wisher_node);
}

static void take_message(struct peer *peer, enum topic topic, struct reader message)
{
    if (topic == TOPIC_LINK) {
        if (link_message_closes(message))
            member_drain(peer->member, peer);
        link_receive(&peer->link, message);
        peer_take_link_changes(peer->member);
    } else if (topic == TOPIC_INVITATION) {
        invitations_receive(peer, message);
    } else if (topic == TOPIC_GOODBYE || topic == TOPIC_FAREWELL) {
        mailbox_receive(&peer->mailbox, topic, message);
    }
}

void peer_take_event(convoy_member *member, struct control_event *event)
{
    /* What the control plane would recall lies ahead of this event. */
    struct peer *peer = table_get(&member->peers.by_id, event->peer);
    if (!peer && event->kind != CONTROL_QUESTION)
        peer = create(member, event->peer);
    if (event->kind == CONTROL_QUESTION) {
        if (member->observer)
            member->observer->ask(member->observer, event->peer,
                                  reader_of(event->data, event->size));
    } else if (peer && event->kind == CONTROL_GONE) {
        bury(peer, event);
    } else if (peer && peer->standing == STANDING_LIVE) {
        if (event->kind == CONTROL_JOINED) {
            take_card(peer, event);
        } else if (event->kind == CONTROL_WISH) {
            take_wish(peer, &event->wish);
        } else if (event->data[0] != TOPIC_GROUP) {
            take_message(peer, event->data[0], reader_of(event->data + 1, event->size - 1));
        } else {
            groups_receive(member, event);
            return;
        }
    }
    free(event);
}

void peer_destroy(struct peer *peer)
{
    link_destroy(&peer->link);
    mailbox_destroy(&peer->mailbox);
    invitations_forget(peer);
    list_remove(&peer->node);
    free(peer);
}
