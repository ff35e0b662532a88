/* The control plane's life, and the calls that other threads make. */
#include "control/internal.h"

#include "base/process.h"
#include "base/text.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

struct control *control_create(const struct settings *settings, struct control_listener *listener)
{
    struct control *control = calloc(1, sizeof *control);
    if (!control)
        return NULL;
    control->settings = settings;
    control->listener = listener;
    control->epoll_fd = control->listen_fd = control->wake_fd = -1;
    pthread_mutex_init(&control->lock, NULL);
    pthread_cond_init(&control->turned, NULL);
    list_init(&control->active);
    list_init(&control->formers);
    list_init(&control->closed);
    list_init(&control->news);
    list_init(&control->events);
    callers_init(control);
    control->meeting.announcer = CONVOY_ANY_PEER;
    return control;
}

void control_starve(struct control *control)
{
    control->starved = true;
    control->listener->events_wait(control->listener);
}

struct control_event *control_emit(struct control *control, enum control_event_kind kind,
                                   convoy_id peer, size_t size)
{
    struct control_event *event = malloc(sizeof *event + size);
    if (list_empty(&control->events))
        control->listener->events_wait(control->listener);
    if (!event) {
        control_starve(control);
        return NULL;
    }
    event->kind = kind;
    event->past = control->phase == PHASE_NEW;
    event->peer = peer;
    event->size = size;
    list_append(&control->events, &event->node);
    return event;
}

convoy_status control_listen(struct control *control, bool beyond_host, struct card *card)
{
    process_close_guarded(control->listen_fd);
    control->listen_fd = -1;
    return socket_listen(control->settings, beyond_host, &control->listen_fd, card->address);
}

convoy_status control_keep_to_host(struct control *control)
{
    return socket_keep_to_host(&control->listen_fd);
}

convoy_status control_found(struct control *control, const struct job *job,
                            const struct card *cards, int size, int rank, int announcer)
{
    control->now = clock_now();
    control->job = *job;
    control->meeting.announcer = cards[announcer].id;
    control->self = directory_contact(control, cards[rank].id);
    for (int i = 0; i < size; i++)
        if (!directory_learn(control, &cards[i]))
            return fail_memory();
    return control_start(control);
}

void control_stop(struct control *control)
{
    control_lock(control);
    bool running = control->phase != PHASE_NEW && control->phase != PHASE_STOPPED;
    control->phase = PHASE_STOPPED;
    control_wake(control);
    control_unlock(control);
    if (running)
        pthread_join(control->thread, NULL);
    anchor_stop_seeking(control);
    control_lock(control);
    callers_drop(control, NEVER);
    process_close_guarded(control->listen_fd);
    control->listen_fd = -1;
    list_each_safe (struct contact, contact, &control->active, active_node)
        watch_stop(control, contact);
    connection_free_closed(control);
    control_unlock(control);
}

void control_destroy(struct control *control)
{
    control_stop(control);
    list_each_safe (struct control_event, event, &control->events, node)
        free(event);
    for (size_t i = 0; i < control->contacts.capacity; i++) {
        struct contact *contact = control->contacts.slots[i].value;
        if (contact)
            writer_free(&contact->outbox);
        free(contact);
    }
    table_free(&control->contacts);
    free(control->ring);
    if (control->epoll_fd >= 0)
        close(control->epoll_fd);
    if (control->wake_fd >= 0)
        close(control->wake_fd);
    pthread_cond_destroy(&control->turned);
    pthread_mutex_destroy(&control->lock);
    free(control);
}

bool control_take_events(struct control *control, struct list *events)
{
    control_lock(control);
    list_splice(events, &control->events);
    bool complete = !control->starved;
    control_unlock(control);
    return complete;
}

/* NULL unless the member is another one, and live. */
static struct contact *use_contact(struct control *control, convoy_id id)
{
    struct contact *contact = directory_contact(control, id);
    if (!contact || contact == control->self || contact->standing != STANDING_LIVE)
        return NULL;
    watch_need(control, contact);
    return contact;
}

void control_send(struct control *control, convoy_id to, unsigned channel,
                  const struct writer *message)
{
    control_lock(control);
    struct contact *contact = use_contact(control, to);
    if (contact)
        post_send(control, contact, channel, message);
    control_unlock(control);
}

void control_answer(struct control *control, uint64_t ticket, struct writer *answer)
{
    struct writer reply = {.failed = answer->failed};
    put_u8(&reply, ANSWER_WELCOME);
    put_bytes(&reply, answer->data, answer->size);
    writer_free(answer);
    control_lock(control);
    list_each_safe (struct connection, connection, &control->callers.proven, node)
        if (connection->ticket == ticket)
            admit_send_last(control, connection, &reply);
    control_unlock(control);
    writer_free(&reply);
}

bool control_reaches(struct control *control, convoy_id id)
{
    control_lock(control);
    const struct contact *contact = table_get(&control->contacts, id);
    bool reaches = contact && contact->line && is_in_touch(control, contact);
    control_unlock(control);
    return reaches;
}

enum standing control_recall(struct control *control, convoy_id id, char name[CONVOY_MAX_NAME])
{
    control_lock(control);
    const struct contact *contact = table_get(&control->contacts, id);
    enum standing standing = directory_standing(control, id);
    text_copy(name, CONVOY_MAX_NAME, contact ? contact->card.name : "");
    control_unlock(control);
    return standing;
}

void control_watch(struct control *control, convoy_id id)
{
    control_lock(control);
    use_contact(control, id);
    control_unlock(control);
}

void control_sound(struct control *control, convoy_id id)
{
    control_lock(control);
    struct contact *contact = table_get(&control->contacts, id);
    if (contact && contact != control->self && contact->standing == STANDING_LIVE) {
        contact->sounded_until = control->now + SECOND;
        watch_activate(control, contact);
    }
    control_unlock(control);
}

void control_condemn(struct control *control, convoy_id id, enum standing standing)
{
    control_lock(control);
    struct contact *contact = directory_contact(control, id);
    if (contact)
        directory_condemn(control, contact, standing);
    control_unlock(control);
}

void control_wish(struct control *control, const struct wish *wish)
{
    control_lock(control);
    control->self->wish = *wish;
    directory_publish(control, control->self);
    control_unlock(control);
}

void control_await_descriptor(struct control *control, int fd)
{
    if (!control_poll(control, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT, &control->listener))
        control_poll(control, EPOLL_CTL_ADD, fd, EPOLLIN | EPOLLONESHOT, &control->listener);
}
