/* One control connection, from its handshake to its end. */
#include "control/internal.h"

#include "base/process.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

/* So that one talkative connection cannot starve the others. */
enum { READS_PER_TURN = 16 };

static bool poll_connection(struct control *control, int operation, struct connection *connection)
{
    struct epoll_event event = {.events = EPOLLIN | (connection->wants_output ? EPOLLOUT : 0),
                                .data.ptr = connection};
    return epoll_ctl(control->epoll_fd, operation, connection->stream.fd, &event) == 0;
}

struct connection *connection_open(struct control *control, int fd, struct contact *contact)
{
    struct connection *connection = calloc(1, sizeof *connection);
    if (connection) {
        connection->stream = (struct stream){.fd = fd, .limit = HANDSHAKE_LIMIT};
        connection->wants_output = contact != NULL;
    }
    if (!connection || !poll_connection(control, EPOLL_CTL_ADD, connection)) {
        free(connection);
        process_close_guarded(fd);
        return NULL;
    }
    connection->contact = contact;
    connection->opened = control->now;
    list_append(&control->connections, &connection->node);
    if (contact) {
        /* Only queued: a write now could swallow the error of a refused connection. */
        struct writer hello = handshake_hello(&connection->handshake, SIDE_DIALLER);
        stream_put(&connection->stream, &hello);
        contact->dialled = connection;
    } else {
        control->strangers++;
    }
    return connection;
}

void connection_flush(struct control *control, struct connection *connection)
{
    if (connection->state == CONNECTION_CLOSED)
        return;
    if (connection->stream.out.failed && is_open(connection))
        control_starve(control);
    bool more = stream_flush(&connection->stream);
    if (more == connection->wants_output)
        return;
    connection->wants_output = more;
    poll_connection(control, EPOLL_CTL_MOD, connection);
}

void connection_send(struct control *control, struct connection *connection, struct writer *packet)
{
    stream_put(&connection->stream, packet);
    connection_flush(control, connection);
}

void connection_close(struct control *control, struct connection *connection)
{
    if (connection->state == CONNECTION_CLOSED)
        return;
    if (!connection->contact)
        control->strangers--;
    else if (connection->contact->dialled == connection)
        connection->contact->dialled = NULL;
    connection->state = CONNECTION_CLOSED;
    epoll_ctl(control->epoll_fd, EPOLL_CTL_DEL, connection->stream.fd, NULL);
    process_close_guarded(connection->stream.fd);
    connection->stream.fd = -1;
    list_remove(&connection->node);
    list_append(&control->closed, &connection->node);
}

/* The other end has hung up, or is not who it should be. */
static void end(struct control *control, struct connection *connection, bool refused)
{
    struct contact *contact = connection->contact;
    bool dialled = contact && contact->dialled == connection, was_open = is_open(connection);
    connection_close(control, connection);
    if (!contact || control->phase == PHASE_LEFT)
        return;
    if (dialled) {
        watch_dial_ended(control, contact, was_open, refused);
    } else {
        contact->used = control->now;
        watch_activate(control, contact);
    }
}

static void establish(struct control *control, struct connection *connection)
{
    connection->state = CONNECTION_OPEN;
    connection->stream.limit = MESSAGE_LIMIT;
    connection->news_sent = directory_old_news(control);
    connection->contact->heard = control->now;
    connection->contact->vouched = MAX(connection->contact->vouched, connection->opened);
    directory_gossip(control, connection);
}

static void take_hello(struct control *control, struct connection *connection, struct reader hello)
{
    struct contact *contact = connection->contact;
    struct writer reply = {0};
    if (!contact)
        reply = handshake_hello(&connection->handshake, SIDE_ACCEPTOR);
    uint32_t version = handshake_take_hello(&connection->handshake, hello);
    if (contact)
        reply = handshake_request(&connection->handshake, &control->job, contact->card.id,
                                  &control->self->card);
    /* A joiner of another version gets a hello, so that it can say what is wrong. */
    if (version == PROTOCOL_VERSION || (version && !contact))
        connection_send(control, connection, &reply);
    writer_free(&reply);
    if (version == PROTOCOL_VERSION)
        connection->state = CONNECTION_SEAL;
    else
        end(control, connection, version != 0);
}

static void take_answer(struct control *control, struct connection *connection, struct reader body)
{
    enum answer answer = ANSWER_OTHER_JOB;
    if (handshake_open(&connection->handshake, &control->job, &body) && body.left > 0)
        answer = (enum answer)get_u8(&body);
    if (answer == ANSWER_WELCOME) {
        establish(control, connection);
        watch_dial_opened(control, connection->contact);
    } else if (answer == ANSWER_CUT) {
        directory_condemn(control, connection->contact, STANDING_CUT);
    } else {
        end(control, connection, true);
    }
}

static void take_request(struct control *control, struct connection *connection, struct reader body)
{
    struct contact *contact = admit(control, connection, body);
    if (contact) {
        connection->contact = contact;
        control->strangers--;
        establish(control, connection);
    }
}

static void take_packet(struct control *control, struct connection *connection, struct reader body)
{
    struct contact *contact = connection->contact;
    contact->heard = control->now;
    unsigned type = get_u8(&body);
    if (type == PACKET_MESSAGE && body.left > 0) {
        struct control_event *event =
            control_emit(control, CONTROL_MESSAGE, contact->card.id, body.left);
        if (event)
            memcpy(event->data, body.data, body.left);
    } else if (type == PACKET_NEWS) {
        directory_take_news(control, contact, &body);
    } else if (type == PACKET_PING) {
        struct writer echo = {0};
        put_u8(&echo, PACKET_ECHO);
        put_u64(&echo, get_u64(&body));
        connection_send(control, connection, &echo);
    } else if (type == PACKET_ECHO) {
        int64_t sent = (int64_t)get_u64(&body);
        contact->confirmed = CLAMP(sent, contact->confirmed, control->now);
        contact->vouched = MAX(contact->vouched, contact->confirmed);
    } else if (type == PACKET_IDLE && contact->dialled != connection) {
        connection_close(control, connection);
    }
    directory_gossip(control, connection);
}

static void take(struct control *control, struct connection *connection, struct reader message)
{
    if (connection->state == CONNECTION_OPEN)
        take_packet(control, connection, message);
    else if (connection->state == CONNECTION_HELLO)
        take_hello(control, connection, message);
    else if (connection->contact)
        take_answer(control, connection, message);
    else
        take_request(control, connection, message);
}

void connection_read(struct control *control, struct connection *connection)
{
    struct stream *stream = &connection->stream;
    bool more = true;
    for (int reads = 0; more && reads < READS_PER_TURN; reads++) {
        if (connection->state == CONNECTION_CLOSED)
            return;
        more = stream_fill(stream);
        for (struct reader message;
             connection->state != CONNECTION_CLOSED && stream_next(stream, &message);)
            take(control, connection, message);
    }
    if (stream->error && connection->state != CONNECTION_CLOSED)
        end(control, connection, stream->error == ECONNREFUSED);
}
