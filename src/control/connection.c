/* One control connection, from its handshake to its end.
 *
 * An exit takes a member out of the quorum, so its proof must be something that no network can
 * fake: the orderly end of its line, and then a refused dial. A firewall resets or drops, but sends
 * no FIN. A proxy does, so a line counts only if both ends see the same addresses. And a living
 * member ends its lines by a reset, so the proof also shows that it had not given up on the prover.
 *
 * A line ends in order only while the kernel has all of this member's news. Word of an exit thus
 * never overtakes the suspicions on which the dead member may have acted. */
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
    return control_poll(control, operation, connection->stream.fd,
                        EPOLLIN | (connection->wants_output ? EPOLLOUT : 0), connection);
}

static void set_orderly(struct connection *connection, bool orderly)
{
    if (orderly != connection->ends_in_order && socket_set_orderly(connection->stream.fd, orderly))
        connection->ends_in_order = orderly;
}

static bool is_line(const struct connection *connection)
{
    return connection->contact && connection->contact->line == connection;
}

struct connection *connection_open(struct control *control, int fd, struct contact *contact)
{
    struct connection *connection = calloc(1, sizeof *connection);
    if (connection) {
        connection->stream = (struct stream){.fd = fd, .limit = HANDSHAKE_LIMIT};
        connection->wants_output = connection->dialled = contact != NULL;
    }
    if (!connection || (contact && !socket_set_orderly(fd, false)) ||
        !poll_connection(control, EPOLL_CTL_ADD, connection)) {
        free(connection);
        process_close_guarded(fd);
        return NULL;
    }
    connection->contact = contact;
    connection->since = control->now;
    list_init(&connection->node);
    if (contact) {
        /* Only queued: a write now could swallow the error of a refused connection. */
        struct writer hello = handshake_hello(&connection->handshake, SIDE_DIALLER);
        stream_put(&connection->stream, &hello);
        list_append(&contact->connections, &connection->node);
    } else {
        callers_move(control, connection, &control->callers.mute, CONNECTION_HELLO);
    }
    return connection;
}

void connection_flush(struct control *control, struct connection *connection)
{
    if (connection->state == CONNECTION_CLOSED)
        return;
    if (is_line(connection))
        directory_gossip(control, connection);
    if (is_line(connection) && connection->stream.out.failed)
        control_starve(control);
    bool more = stream_flush(&connection->stream);
    if (is_line(connection))
        set_orderly(connection, !more && !connection->stream.out.failed &&
                                    connection->news_sent == control->news_count);
    if (more == connection->wants_output)
        return;
    connection->wants_output = more;
    poll_connection(control, EPOLL_CTL_MOD, connection);
}

void connection_close(struct control *control, struct connection *connection)
{
    if (connection->state == CONNECTION_CLOSED)
        return;
    if (control->phase != PHASE_STOPPED)
        set_orderly(connection, false);
    if (is_line(connection))
        connection->contact->line = NULL;
    if (!connection->contact)
        callers_move(control, connection, NULL, CONNECTION_CLOSED);
    connection->state = CONNECTION_CLOSED;
    epoll_ctl(control->epoll_fd, EPOLL_CTL_DEL, connection->stream.fd, NULL);
    process_close_guarded(connection->stream.fd);
    connection->stream.fd = -1;
    list_remove(&connection->node);
    list_append(&control->closed, &connection->node);
}

void connection_free_closed(struct control *control)
{
    list_each_safe (struct connection, connection, &control->closed, node) {
        stream_close(&connection->stream);
        free(connection);
    }
    list_init(&control->closed);
}

/* The other end has hung up, or is not who it should be. */
static void end(struct control *control, struct connection *connection, int error)
{
    struct contact *contact = connection->contact;
    bool was_line = is_line(connection);
    connection_close(control, connection);
    if (was_line && error == EPIPE && control->phase == PHASE_LEFT) {
        parting_note_heard(control, contact);
    } else if (connection->dialled) {
        dial_ended(control, connection, error);
    } else if (connection->direct && error == EPIPE) {
        contact->hung_up = true;
        contact->next_dial = control->now;
        contact->dials = 0;
        watch_need(control, contact);
    }
}

/* The addresses follow the news, since they are what makes the line's end count. */
static void open_line(struct control *control, struct connection *line)
{
    struct contact *contact = line->contact;
    dial_opened(control, line);
    line->state = CONNECTION_OPEN;
    line->stream.limit = 0;
    line->news_sent = directory_old_news(control);
    meeting_put_outcome(control, line);
    directory_gossip(control, line);
    set_orderly(line, line->news_sent == control->news_count);

    struct writer packet = {0};
    struct ends ends = socket_ends(line->stream.fd, true);
    put_u8(&packet, PACKET_ENDS);
    put_bytes(&packet, &ends, sizeof ends);
    stream_put(&line->stream, &packet);
    put_bytes(&line->stream.out, contact->outbox.data, contact->outbox.size);
    line->stream.out.failed |= contact->outbox.failed;
    watch_ping(control, contact, true);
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
    if (version == PROTOCOL_VERSION || (version && !contact)) {
        stream_put(&connection->stream, &reply);
        connection_flush(control, connection);
    }
    writer_free(&reply);
    if (version != PROTOCOL_VERSION)
        end(control, connection, version ? ECONNREFUSED : EPROTO);
    else if (contact)
        connection->state = CONNECTION_SEAL;
    else
        callers_move(control, connection, &control->callers.greeted, CONNECTION_SEAL);
}

static void take_answer(struct control *control, struct connection *connection, struct reader body)
{
    enum answer answer = ANSWER_OTHER_JOB;
    if (handshake_open(&connection->handshake, &control->job, &body) && body.left > 0)
        answer = (enum answer)get_u8(&body);
    if (answer == ANSWER_WELCOME)
        open_line(control, connection);
    else if (answer == ANSWER_CUT && control->phase == PHASE_LEFT)
        parting_note_heard(control, connection->contact);
    else if (answer == ANSWER_CUT)
        directory_condemn(control, connection->contact, STANDING_CUT);
    else
        end(control, connection, ECONNREFUSED);
}

/* A joiner becomes known only now, when its exit could be proved. */
static bool adopt(struct control *control, struct connection *connection)
{
    struct contact *contact = directory_learn(control, &connection->card);
    if (!contact || contact->standing != STANDING_LIVE) {
        connection_close(control, connection);
        return false;
    }
    callers_move(control, connection, &contact->connections, CONNECTION_OPEN);
    connection->contact = contact;
    contact->wanted_until = control->now + control->settings->peer_timeout; /* until its ping */
    watch_activate(control, contact);
    return true;
}

static void take_ends(struct connection *connection, struct reader body)
{
    struct ends ours = socket_ends(connection->stream.fd, false);
    connection->direct = ours.acceptor.port != 0 && body.left == sizeof ours &&
                         memcmp(body.data, &ours, sizeof ours) == 0;
}

static void take_packet(struct control *control, struct connection *connection, struct reader body)
{
    struct contact *contact = connection->contact;
    connection->since = control->now;
    unsigned type = get_u8(&body);
    if (type == PACKET_MESSAGE)
        post_take(control, contact, body);
    else if (type == PACKET_NEWS)
        directory_take_news(control, contact, &body);
    else if (type == PACKET_PING)
        watch_take_ping(control, contact, body);
    else if (type == PACKET_ENDS)
        take_ends(connection, body);
    else if (type == PACKET_OUTCOME)
        meeting_take_outcome(control, body);
}

static void take(struct control *control, struct connection *connection, struct reader message)
{
    enum connection_state state = connection->state;
    if (state == CONNECTION_HELLO)
        take_hello(control, connection, message);
    else if (state == CONNECTION_SEAL && connection->dialled)
        take_answer(control, connection, message);
    else if (state == CONNECTION_SEAL)
        admit(control, connection, message);
    else if (state == CONNECTION_ANSWERED || connection->dialled)
        end(control, connection, EPROTO);
    else if (state == CONNECTION_OPEN || adopt(control, connection))
        take_packet(control, connection, message);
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
        end(control, connection, stream->error);
}
