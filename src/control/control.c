/* The control plane's life, its thread, and the calls that other threads make. */
#include "control/internal.h"

#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { MAX_STRANGERS = 256, EVENTS_PER_TURN = 64 };

/* An observer has shown the key, and may have asked for something slow. */
#define OBSERVER_TIMEOUT (3600 * SECOND)

static void lock(struct control *control)
{
    pthread_mutex_lock(&control->lock);
    control->now = clock_now();
}

static void unlock(struct control *control)
{
    pthread_mutex_unlock(&control->lock);
}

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
    list_init(&control->connections);
    list_init(&control->closed);
    list_init(&control->news);
    list_init(&control->events);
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

void control_wake(struct control *control)
{
    if (control->planned_wake > 0)
        eventfd_write(control->wake_fd, 1);
    control->planned_wake = 0;
}

/* Each source is told by its address: a field of `control`, or else a connection. */
static bool poll_for(struct control *control, int operation, int fd, uint32_t events, void *source)
{
    struct epoll_event event = {.events = events, .data.ptr = source};
    return epoll_ctl(control->epoll_fd, operation, fd, &event) == 0;
}

static void set_accepting(struct control *control, bool accepting)
{
    if (accepting != control->accepting)
        poll_for(control, EPOLL_CTL_MOD, control->listen_fd, accepting ? EPOLLIN : 0,
                 &control->listen_fd);
    control->accepting = accepting;
}

/* Strangers go by a deadline; and when there are too many, the oldest go, so that idle ones cannot
 * keep a member out. Returns the next deadline. */
static int64_t drop_strangers(struct control *control)
{
    int64_t next = NEVER, patience = handshake_timeout(control->settings);
    if (control->strangers == 0)
        return next;
    list_each_safe (struct connection, connection, &control->connections, node) {
        int64_t deadline = connection->opened + (connection->ticket ? OBSERVER_TIMEOUT : patience);
        if (connection->contact)
            continue;
        if (deadline > control->now && control->strangers <= MAX_STRANGERS)
            next = MIN(next, deadline);
        else
            connection_close(control, connection);
    }
    return next;
}

static void warn_of_accepting(struct control *control, int error)
{
    if (!control->warned_of_accepting)
        log_line(&control->settings->log, LOG_WARNING, "cannot accept a connection: %s",
                 text_errno(error));
    control->warned_of_accepting = true;
}

static void accept_some(struct control *control)
{
    for (int i = 0; i < EVENTS_PER_TURN; i++) {
        int fd = socket_accept(control->listen_fd, control->settings);
        if (fd < 0) {
            int error = errno;
            if (process_is_shortage(error))
                warn_of_accepting(control, error);
            /* Without descriptors the listener stays readable, and the thread would spin. */
            set_accepting(control, error == EAGAIN || error == ECONNABORTED);
            return;
        }
        connection_open(control, fd, NULL);
    }
}

static void handle(struct control *control, const struct epoll_event *event)
{
    eventfd_t ignored;
    if (event->data.ptr == &control->wake_fd) {
        eventfd_read(control->wake_fd, &ignored);
    } else if (event->data.ptr == &control->listen_fd) {
        accept_some(control);
    } else if (event->data.ptr == &control->listener) {
        control->listener->descriptor_ready(control->listener);
    } else {
        if (event->events != EPOLLOUT)
            connection_read(control, event->data.ptr);
        connection_flush(control, event->data.ptr);
    }
}

static void free_closed(struct control *control)
{
    list_each_safe (struct connection, connection, &control->closed, node) {
        stream_close(&connection->stream);
        free(connection);
    }
    list_init(&control->closed);
}

/* While this process was stopped or starved it could hear nobody, which is no fault of theirs. */
static void excuse_silence(struct control *control, int64_t expected)
{
    control->now = clock_now();
    int64_t late = control->now - expected;
    if (late < ping_interval(control))
        return;
    list_each (struct contact, contact, &control->active, active_node) {
        contact->heard = MIN(contact->heard + late, control->now);
        contact->queued = MIN(contact->queued + late, control->now);
    }
}

static void *run(void *argument)
{
    struct control *control = argument;
    struct epoll_event events[EVENTS_PER_TURN];
    lock(control);
    int64_t wake = control->now;
    while (control->phase != PHASE_STOPPED) {
        excuse_silence(control, wake);
        wake = watch_tick(control);
        int64_t deadline = drop_strangers(control);
        wake = MIN(MIN(wake, deadline), control->now + ping_interval(control));
        wake = MAX(wake, control->now);
        free_closed(control);
        if (control->phase != PHASE_RUNNING)
            pthread_cond_broadcast(&control->turned);
        control->planned_wake = wake;
        int timeout_ms = (int)MIN(DIVIDE_UP(wake - control->now, MILLISECOND), 60000);
        unlock(control);
        int count = epoll_wait(control->epoll_fd, events, EVENTS_PER_TURN, timeout_ms);
        lock(control);
        control->planned_wake = 0;
        set_accepting(control, true);
        for (int i = 0; i < count; i++)
            handle(control, &events[i]);
    }
    unlock(control);
    return NULL;
}

convoy_status control_listen(struct control *control, bool beyond_host, struct card *card)
{
    process_close_guarded(control->listen_fd);
    control->listen_fd = -1;
    return socket_listen(control->settings, beyond_host, &control->listen_fd, card->address);
}

convoy_status control_start(struct control *control)
{
    control->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    control->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (control->epoll_fd < 0 || control->wake_fd < 0 ||
        !poll_for(control, EPOLL_CTL_ADD, control->wake_fd, EPOLLIN, &control->wake_fd) ||
        !poll_for(control, EPOLL_CTL_ADD, control->listen_fd, EPOLLIN, &control->listen_fd))
        return fail(CONVOY_ERR_RESOURCE, "cannot poll sockets: %s", text_errno(errno));
    if (!control->self || control->starved)
        return fail_memory();
    control->accepting = true;
    control->phase = PHASE_RUNNING;
    convoy_status status = process_start_thread(&control->thread, "convoy-control", run, control);
    if (status != CONVOY_OK)
        control->phase = PHASE_NEW;
    return status;
}

convoy_status control_found(struct control *control, const struct job *job,
                            const struct card *cards, int size, int rank)
{
    control->now = clock_now();
    control->job = *job;
    control->self = directory_contact(control, (convoy_id)rank);
    for (int i = 0; i < size; i++) {
        struct contact *contact = directory_learn(control, &cards[i]);
        if (!contact)
            return fail_memory();
        contact->vouched = control->now; /* the launcher has just heard from it */
    }
    return control_start(control);
}

static bool all_delivered(struct control *control)
{
    if (control->ring_changed)
        return false;
    list_each (struct contact, contact, &control->active, active_node)
        if (contact->standing == STANDING_LIVE &&
            (contact->sent > contact->confirmed ||
             (contact->neighbour && !is_open(contact->dialled))))
            return false;
    return true;
}

static bool all_hung_up(struct control *control)
{
    list_each (struct connection, connection, &control->connections, node)
        if (connection->contact)
            return false;
    return true;
}

static void wait_until(struct control *control, bool (*condition)(struct control *),
                       int64_t timeout)
{
    struct timespec deadline = clock_timespec(clock_now() + timeout);
    control_wake(control);
    while (!condition(control) && !control->starved &&
           pthread_cond_clockwait(&control->turned, &control->lock, CLOCK_MONOTONIC, &deadline) ==
               0)
        continue;
}

/* The news of the leaving spreads by many routes, and must not overtake this member's messages. And
 * the others hang up first, because closing a socket with unread data would discard the news. */
void control_leave(struct control *control)
{
    lock(control);
    control->phase = PHASE_LEAVING;
    list_each (struct contact, contact, &control->active, active_node)
        watch_ping(control, contact);
    wait_until(control, all_delivered, control->settings->peer_timeout);
    control->phase = PHASE_LEFT;
    control->self->standing = STANDING_LEFT;
    directory_publish(control, control->self);
    wait_until(control, all_hung_up, MIN(control->settings->peer_timeout, SECOND));
    unlock(control);
}

void control_stop(struct control *control)
{
    lock(control);
    bool running = control->phase != PHASE_NEW && control->phase != PHASE_STOPPED;
    control->phase = PHASE_STOPPED;
    control_wake(control);
    unlock(control);
    if (running)
        pthread_join(control->thread, NULL);
    lock(control);
    process_close_guarded(control->listen_fd);
    control->listen_fd = -1;
    list_each_safe (struct connection, connection, &control->connections, node)
        connection_close(control, connection);
    free_closed(control);
    unlock(control);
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
    lock(control);
    list_splice(events, &control->events);
    bool complete = !control->starved;
    unlock(control);
    return complete;
}

/* NULL unless the member is another one, and live. */
static struct contact *use_contact(struct control *control, convoy_id id)
{
    struct contact *contact = directory_contact(control, id);
    if (!contact || contact == control->self || contact->standing != STANDING_LIVE)
        return NULL;
    contact->used = control->now;
    watch_activate(control, contact);
    return contact;
}

void control_send(struct control *control, convoy_id to, unsigned channel,
                  const struct writer *message)
{
    lock(control);
    struct contact *contact = use_contact(control, to);
    if (contact) {
        bool open = is_open(contact->dialled);
        struct writer *out = open ? &contact->dialled->stream.out : &contact->outbox;
        if (contact->outbox.size == 0)
            contact->queued = control->now;
        put_u32(out, (uint32_t)message->size + 2);
        put_u8(out, PACKET_MESSAGE);
        put_u8(out, channel);
        put_bytes(out, message->data, message->size);
        out->failed |= message->failed;
        contact->sent = control->now;
        if (out->failed)
            control_starve(control);
        if (open)
            connection_flush(control, contact->dialled);
    }
    unlock(control);
}

void control_answer(struct control *control, uint64_t ticket, struct writer *answer)
{
    struct writer reply = {.failed = answer->failed};
    put_u8(&reply, ANSWER_WELCOME);
    put_bytes(&reply, answer->data, answer->size);
    writer_free(answer);
    lock(control);
    list_each (struct connection, connection, &control->connections, node)
        if (connection->ticket == ticket)
            admit_send_last(control, connection, &reply);
    unlock(control);
    writer_free(&reply);
}

bool control_reaches(struct control *control, convoy_id id)
{
    lock(control);
    const struct contact *contact = table_get(&control->contacts, id);
    bool reaches = contact && is_open(contact->dialled);
    unlock(control);
    return reaches;
}

enum standing control_recall(struct control *control, convoy_id id, char name[CONVOY_MAX_NAME])
{
    lock(control);
    const struct contact *contact = table_get(&control->contacts, id);
    enum standing standing = contact ? contact->standing : STANDING_LIVE;
    text_copy(name, CONVOY_MAX_NAME, contact ? contact->card.name : "");
    unlock(control);
    return standing;
}

void control_watch(struct control *control, convoy_id id)
{
    lock(control);
    use_contact(control, id);
    unlock(control);
}

void control_condemn(struct control *control, convoy_id id, enum standing standing)
{
    lock(control);
    struct contact *contact = directory_contact(control, id);
    if (contact)
        directory_condemn(control, contact, standing);
    unlock(control);
}

void control_wish(struct control *control, const struct wish *wish)
{
    lock(control);
    control->self->wish = *wish;
    directory_publish(control, control->self);
    unlock(control);
}

void control_await_descriptor(struct control *control, int fd)
{
    if (!poll_for(control, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT, &control->listener))
        poll_for(control, EPOLL_CTL_ADD, fd, EPOLLIN | EPOLLONESHOT, &control->listener);
}
