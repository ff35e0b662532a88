/* Who is in the job, and the gossip that tells everybody.
 *
 * A piece of news is one member's whole record, and records only move forward, so news can be
 * repeated and merged in any order. A finding that a member is lost is adopted by all who hear it:
 * two members that have given up on each other cannot both stay. */
#include "control/internal.h"

#include <stdlib.h>

struct contact *directory_contact(struct control *control, convoy_id id)
{
    struct contact *contact = table_get(&control->contacts, id);
    if (contact)
        return contact;
    contact = calloc(1, sizeof *contact);
    if (!contact || !table_put(&control->contacts, id, contact)) {
        free(contact);
        control_starve(control);
        return NULL;
    }
    contact->card.id = id;
    list_init(&contact->news_node);
    list_init(&contact->active_node);
    return contact;
}

static void ring_insert(struct control *control, struct contact *contact)
{
    if (control->ring_size == control->ring_capacity) {
        size_t capacity = 2 * control->ring_capacity + 16;
        struct contact **ring = reallocarray(control->ring, capacity, sizeof(struct contact *));
        if (!ring) {
            control_starve(control);
            return;
        }
        control->ring = ring;
        control->ring_capacity = capacity;
    }
    size_t index = control->ring_size++;
    for (; index > 0 && control->ring[index - 1]->card.id > contact->card.id; index--)
        control->ring[index] = control->ring[index - 1];
    control->ring[index] = contact;
    control->ring_changed = true;
}

static void ring_remove(struct control *control, const struct contact *contact)
{
    size_t kept = 0;
    for (size_t i = 0; i < control->ring_size; i++)
        if (control->ring[i] != contact)
            control->ring[kept++] = control->ring[i];
    control->ring_size = kept;
    control->ring_changed = true;
}

void directory_put_news(struct writer *writer, const struct contact *contact)
{
    card_put(writer, &contact->card);
    put_u8(writer, contact->standing == STANDING_CUT ? STANDING_SILENT : contact->standing);
    put_u64(writer, contact->wish.number);
    put_text(writer, contact->wish.group);
}

static void send_news(struct control *control, struct connection *connection,
                      const struct contact *about)
{
    struct writer packet = {0};
    put_u8(&packet, PACKET_NEWS);
    directory_put_news(&packet, about);
    connection_send(control, connection, &packet);
}

void directory_gossip(struct control *control, struct connection *connection)
{
    if (!is_open(connection) || connection->news_sent == control->news_count)
        return;
    struct list *node = &control->news;
    while (node->previous != &control->news &&
           container_of(node->previous, struct contact, news_node)->news_number >
               connection->news_sent)
        node = node->previous;
    for (; node != &control->news; node = node->next) {
        const struct contact *about = container_of(node, struct contact, news_node);
        /* A member that is itself cut off suspects everybody. Were that left in its sockets, it
         * would tear the others apart when the network heals. */
        if (standing_is_in_doubt(about->standing) &&
            !is_recent(control, connection->contact->heard))
            return;
        if (about != connection->contact)
            send_news(control, connection, about);
        connection->news_sent = about->news_number;
    }
}

uint64_t directory_old_news(const struct control *control)
{
    for (struct list *node = control->news.previous; node != &control->news;
         node = node->previous) {
        const struct contact *about = container_of(node, struct contact, news_node);
        if (control->now - about->news_time > 3 * control->settings->peer_timeout)
            return about->news_number;
    }
    return 0;
}

void directory_publish(struct control *control, struct contact *contact)
{
    if (control->phase == PHASE_NEW)
        return;
    list_remove(&contact->news_node);
    list_append(&control->news, &contact->news_node);
    contact->news_number = ++control->news_count;
    contact->news_time = control->now;
    list_each (struct connection, connection, &control->connections, node)
        directory_gossip(control, connection);
}

struct contact *directory_learn(struct control *control, const struct card *card)
{
    struct contact *contact = directory_contact(control, card->id);
    if (!contact || contact->card.address[0] || !card->address[0] ||
        contact->standing != STANDING_LIVE)
        return contact;
    contact->card = *card;
    ring_insert(control, contact);
    control->accusers.count = 0;
    struct control_event *event = control_emit(control, CONTROL_JOINED, card->id, 0);
    if (event)
        event->card = *card;
    directory_publish(control, contact);
    return contact;
}

/* More accusations may follow the last for a while. After that, sides are judged as in a commit. */
bool directory_is_cut_off(const struct control *control)
{
    const struct accusers *accusers = &control->accusers;
    if (accusers->count == 0)
        return false;
    return control->now - accusers->last_time < control->settings->peer_timeout ||
           accusers->count > control->ring_size ||
           (accusers->count == control->ring_size && accusers->senior < control->ring[0]->card.id);
}

static void note_accuser(struct control *control, const struct contact *gone)
{
    struct accusers *accusers = &control->accusers;
    if (gone->standing != STANDING_CUT || !directory_is_cut_off(control))
        *accusers = (struct accusers){.senior = CONVOY_ANY_PEER};
    if (gone->standing != STANDING_CUT)
        return;
    accusers->count++;
    accusers->senior = MIN(accusers->senior, gone->card.id);
    accusers->last_time = control->now;
}

/* The member is told before anything else happens here. Otherwise this one might go on without it,
 * finish and exit, and the member would take that for a plain exit and go on too. */
void directory_condemn(struct control *control, struct contact *contact, enum standing standing)
{
    if (contact->standing != STANDING_LIVE || contact == control->self)
        return;
    contact->standing = standing;
    list_each_safe (struct connection, connection, &control->connections, node) {
        if (connection->contact != contact)
            continue;
        if (standing == STANDING_SILENT && is_open(connection))
            send_news(control, connection, contact);
        connection_close(control, connection);
    }
    writer_free(&contact->outbox);
    note_accuser(control, contact);
    ring_remove(control, contact);
    list_remove(&contact->news_node);
    if (standing == STANDING_CUT) {
        /* Its finding came first, and gets a head start: see watch.c. */
        contact->news_time = control->now;
        watch_activate(control, contact);
    } else {
        directory_publish(control, contact);
    }
    struct control_event *event = control_emit(control, CONTROL_GONE, contact->card.id, 0);
    if (event)
        event->standing = standing;
    control_wake(control);
}

void news_get(struct reader *news, struct card *card, enum standing *standing, struct wish *wish)
{
    card_get(news, card);
    *standing = (enum standing)get_enum(news, STANDING_COUNT);
    wish->number = get_u64(news);
    get_text(news, wish->group, sizeof wish->group);
}

void directory_take_news(struct control *control, struct contact *from, struct reader *news)
{
    struct card card;
    enum standing standing;
    struct wish wish;
    news_get(news, &card, &standing, &wish);
    if (news->failed || card.id == CONVOY_ANY_PEER || standing == STANDING_CUT)
        return;
    struct contact *contact = directory_learn(control, &card);
    /* Later news, of an exit above all, must not overtake this finding on its way to others. */
    if (contact && contact->standing == STANDING_CUT && standing == STANDING_SILENT &&
        list_empty(&contact->news_node))
        directory_publish(control, contact);
    if (!contact || contact->standing != STANDING_LIVE)
        return;
    if (standing != STANDING_LIVE) {
        if (contact != control->self)
            directory_condemn(control, contact, standing);
        else if (from)
            directory_condemn(control, from, STANDING_CUT);
    } else if (wish.number > contact->wish.number && contact != control->self) {
        contact->wish = wish;
        struct control_event *event = control_emit(control, CONTROL_WISH, card.id, 0);
        if (event)
            event->wish = wish;
        directory_publish(control, contact);
    }
}
