/* What the files of this folder share. Everything here is used with the control plane locked.
 *
 * A connection carries messages from its dialler to its acceptor only, so two members that dial at
 * once need no tie-break. Pings go the same way and are echoed. News goes both ways. */
#ifndef CONVOY_CONTROL_INTERNAL_H
#define CONVOY_CONTROL_INTERNAL_H

#include "base/clock.h"
#include "base/table.h"
#include "control/control.h"
#include "control/handshake.h"
#include "control/socket.h"
#include "control/stream.h"

#include <pthread.h>

#define MESSAGE_LIMIT (64 * MIB)

enum packet_type { PACKET_MESSAGE, PACKET_NEWS, PACKET_PING, PACKET_ECHO, PACKET_IDLE };

/* Another member, present or former. */
struct contact {
    struct card card; /* only the id is set while the member is known by hearsay */
    enum standing standing;
    struct wish wish;
    struct list news_node;
    uint64_t news_number;
    int64_t news_time;

    /* While it is being watched. */
    struct list active_node;
    bool neighbour;
    struct connection *dialled;
    struct writer outbox; /* what waits for the handshake */
    int64_t queued;       /* when the first of that was sent */
    int64_t heard;        /* when something last came from it */
    int64_t vouched;      /* it answered something that was sent at this time */
    int64_t confirmed;    /* it has read all that was sent before this time */
    int64_t used, sent, pinged, next_dial, first_refusal;
    int attempts, refusals;
    bool hung_up, may_have_missed;
    int shortage; /* the errno value of the last dial, if that failed for this process's lack */
    union endpoint endpoint; /* the last one dialled */
    bool endpoint_works;
    int candidates;
};

enum connection_state { CONNECTION_HELLO, CONNECTION_SEAL, CONNECTION_OPEN, CONNECTION_CLOSED };

struct connection {
    struct list node;
    struct stream stream;
    struct handshake handshake;
    enum connection_state state;
    struct contact *contact; /* NULL for a stranger */
    int64_t opened;
    uint64_t news_sent;
    uint64_t ticket; /* of an observer's question; 0 for anybody else */
    bool wants_output;
};

enum control_phase { PHASE_NEW, PHASE_RUNNING, PHASE_LEAVING, PHASE_LEFT, PHASE_STOPPED };

/* The members that have declared this one lost, in a row and since anybody else came or went. */
struct accusers {
    size_t count;
    convoy_id senior;
    int64_t last_time;
};

struct control {
    const struct settings *settings;
    struct control_listener *listener;
    pthread_mutex_t lock;
    pthread_cond_t turned; /* signalled after each turn of the loop while leaving */
    pthread_t thread;
    enum control_phase phase;
    int epoll_fd, listen_fd, wake_fd;
    bool accepting, warned_of_accepting;
    int64_t now, planned_wake;

    struct job job;
    struct contact *self;
    struct table contacts;
    struct contact **ring; /* the live members, by id */
    size_t ring_size, ring_capacity;
    bool ring_changed;
    struct accusers accusers;
    struct list active, connections, closed;
    int strangers;
    uint64_t tickets;

    struct list news; /* contacts, by news_number */
    uint64_t news_count;
    struct list events;
    bool starved; /* see control_starve */
};

static inline int64_t ping_interval(const struct control *control)
{
    return control->settings->peer_timeout / 25;
}

/* Short enough that the other member cannot have given up on this one since. */
static inline bool is_recent(const struct control *control, int64_t time)
{
    return time > 0 && control->now - time < control->settings->peer_timeout / 5 * 4;
}

static inline int64_t handshake_timeout(const struct settings *settings)
{
    return MIN(settings->peer_timeout, 5 * SECOND);
}

static inline bool is_open(const struct connection *connection)
{
    return connection && connection->state == CONNECTION_OPEN;
}

/* ---- control.c ---- */

convoy_status control_start(struct control *control);

/* Makes the thread look at its timers again. */
void control_wake(struct control *control);

/* For a lack of memory or descriptors that leaves a gap in what this member knows or has said. It
 * then judges nobody, and its engine takes it out of the job. */
void control_starve(struct control *control);

/* Returns the event, already queued, for the caller to fill. NULL if memory ran out. */
struct control_event *control_emit(struct control *control, enum control_event_kind kind,
                                   convoy_id peer, size_t size);

/* ---- directory.c ---- */

/* These create what they do not find, and return NULL if memory ran out. */
struct contact *directory_contact(struct control *control, convoy_id id);
struct contact *directory_learn(struct control *control, const struct card *card);

/* Whether the job has gone on without this member, or may be about to. */
bool directory_is_cut_off(const struct control *control);

void directory_condemn(struct control *control, struct contact *contact, enum standing standing);
void directory_publish(struct control *control, struct contact *contact);
void directory_put_news(struct writer *writer, const struct contact *contact);
void directory_take_news(struct control *control, struct contact *from, struct reader *news);

/* Sends the news that a connection has not had. */
void directory_gossip(struct control *control, struct connection *connection);

/* The number of the last news that is old enough for all to know. */
uint64_t directory_old_news(const struct control *control);

/* ---- watch.c ---- */

void watch_activate(struct control *control, struct contact *contact);
void watch_ping(struct control *control, struct contact *contact);

/* The dialled connection has ended. `refused`: the member is not at that address. */
void watch_dial_ended(struct control *control, struct contact *contact, bool was_open,
                      bool refused);
void watch_dial_opened(struct control *control, struct contact *contact);

/* Dials, pings and gives up as is due. Returns when to be called next. */
int64_t watch_tick(struct control *control);

/* ---- connection.c ---- */

/* Takes over `fd`. `contact` is the member dialled, or NULL. */
struct connection *connection_open(struct control *control, int fd, struct contact *contact);
void connection_send(struct control *control, struct connection *connection, struct writer *packet);
void connection_flush(struct control *control, struct connection *connection);
void connection_read(struct control *control, struct connection *connection);

/* The connection stays valid until the end of the thread's turn. */
void connection_close(struct control *control, struct connection *connection);

/* ---- admit.c ---- */

/* Answers a stranger's sealed request. Returns the member that it is, if it is to stay connected.
 */
struct contact *admit(struct control *control, struct connection *connection,
                      struct reader request);

/* Seals and sends the last message of a stranger that is not to stay, and frees it. */
void admit_send_last(struct control *control, struct connection *connection, struct writer *reply);

#endif
