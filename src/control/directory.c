/* Who is in the job, and the gossip that tells everybody.
 *
 * A piece of news is one member's whole record, and records only move forward, so news can be
 * repeated and merged in any order. A finding that a member is lost is adopted by all who hear it:
 * two members that have given up on each other cannot both stay. */
#include "control/internal.h"

#include <stdlib.h>

enum { FORMERS_KEPT = 256 };

enum standing directory_standing(const struct control *control, convoy_id id)
{
    const struct contact *contact = table_get(&control->contacts, id);
    return contact ? contact->standing : id < control->horizon ? STANDING_SILENT : STANDING_LIVE;
}

struct contact *directory_contact(struct control *control, convoy_id id)
{
    struct contact *contact = table_get(&control->contacts, id);
    if (contact || id < control->horizon)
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
    list_init(&contact->connections);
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

static void queue_news(struct connection *line, const struct contact *about)
{
    struct writer packet = {0};
    put_u8(&packet, PACKET_NEWS);
    directory_put_news(&packet, about);
    stream_put(&line->stream, &packet);
}

void directory_gossip(struct control *control, struct connection *line)
{
    struct list *node = &control->news;
    while (node->previous != &control->news &&
           container_of(node->previous, struct contact, news_node)->news_number > line->news_sent)
        node = node->previous;
    for (; node != &control->news; node = node->next) {
        const struct contact *about = container_of(node, struct contact, news_node);
        /* A member that is itself cut off suspects everybody. Were that left in its sockets, it
         * would tear the others apart when the network heals. */
        if (standing_is_in_doubt(about->standing) &&
            (!is_in_touch(control, line->contact) || control->now < line->contact->spared_until))
            return;
        if (about != line->contact)
            queue_news(line, about);
        line->news_sent = about->news_number;
    }
    line->news_sent = control->news_count;
}

static bool is_old(const struct control *control, const struct contact *about)
{
    return running_time(control) - about->news_time > 3 * control->settings->peer_timeout;
}

uint64_t directory_old_news(const struct control *control)
{
    for (struct list *node = control->news.previous; node != &control->news;
         node = node->previous) {
        const struct contact *about = container_of(node, struct contact, news_node);
        if (is_old(control, about))
            return about->news_number;
    }
    return 0;
}

void directory_publish(struct control *control, struct contact *contact)
{
    /* What a joiner is told is no news; but its word of an exit must follow the suspicions too. */
    if (control->phase == PHASE_NEW && !standing_is_in_doubt(contact->standing))
        return;
    list_remove(&contact->news_node);
    list_append(&control->news, &contact->news_node);
    contact->news_number = ++control->news_count;
    contact->news_time = running_time(control);
    list_each (struct contact, other, &control->active, active_node)
        if (other->line)
            connection_flush(control, other->line);
}

/* Ids grow with time, so one number stands for all who are forgotten. There is room for the whole
 * job to go at once, and a suspicion is kept until all have it. */
void directory_forget(struct control *control)
{
    list_each_safe (struct contact, contact, &control->formers, former_node) {
        if (control->former_count <= FORMERS_KEPT + control->ring_capacity ||
            (standing_is_in_doubt(contact->standing) && !is_old(control, contact)))
            return;
        if (contact->card.address[0])
            control->horizon = MAX(control->horizon, contact->card.id + 1);
        control->former_count--;
        list_remove(&contact->former_node);
        list_remove(&contact->news_node);
        list_remove(&contact->active_node);
        table_remove(&control->contacts, contact->card.id);
        free(contact);
    }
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

void directory_condemn(struct control *control, struct contact *contact, enum standing standing)
{
    if (contact->standing != STANDING_LIVE || contact == control->self)
        return;
    contact->standing = standing;
    meeting_note(control, contact);
    /* This spares a member that wakes up, or is cut off in one direction, the wait to find out. */
    if (standing == STANDING_SILENT && contact->line) {
        queue_news(contact->line, contact);
        stream_flush(&contact->line->stream);
    }
    watch_stop(control, contact);
    list_append(&control->formers, &contact->former_node);
    control->former_count++;
    writer_free(&contact->outbox);
    note_accuser(control, contact);
    ring_remove(control, contact);
    list_remove(&contact->news_node);
    if (standing == STANDING_CUT) {
        /* Its finding came first, and gets a head start: see watch.c. */
        contact->news_time = running_time(control);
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
