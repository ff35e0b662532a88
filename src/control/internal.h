/* What the files of this folder share. Everything here is used with the control plane locked.
 *
 * After its handshake a connection carries packets one way only, from its dialler. A member's
 * *line* to another is the one connection on which it speaks to it. Nothing is ever sent to the
 * dialler, so its kernel ends the line in order when it dies, after all that it has said. That is
 * half of the proof of an exit: see connection.c. */
#ifndef CONVOY_CONTROL_INTERNAL_H
#define CONVOY_CONTROL_INTERNAL_H

#include "base/bell.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/table.h"
#include "control/control.h"
#include "control/handshake.h"
#include "control/socket.h"
#include "control/stream.h"

#include <pthread.h>

#define MESSAGE_LIMIT (64 * MIB)

enum packet_type { PACKET_MESSAGE, PACKET_NEWS, PACKET_PING, PACKET_ENDS, PACKET_OUTCOME };

/* Another member, present or former. */
struct contact {
    struct card card; /* only the id is set while the member is known by hearsay */
    enum standing standing;
    struct wish wish;
    struct list news_node, former_node;
    uint64_t news_number;
    int64_t news_time; /* by running_time */

    /* Messages are numbered from 0 in each direction. */
    struct writer outbox; /* the packets of those that it has not confirmed */
    uint64_t sent, delivered, received;

    /* While it is being watched: see watch.c. */
    struct list active_node;
    bool neighbour, awaited;
    bool has_heard;  /* of this member's leaving */
    bool would_tell; /* of its own leaving: it has answered, and has not been sent this one's */
    int64_t needed_until;  /* by this member */
    int64_t sounded_until; /* as if needed, but with no conclusion from silence */
    int64_t wanted_until;  /* it needs this member */
    int64_t silent_since;
    int64_t pinged;
    int64_t stamp;        /* of its latest ping, on its clock */
    int64_t confirmed;    /* the stamp of the latest ping that it has echoed */
    int64_t spared_until; /* from this member's suspicions */
    bool hung_up;         /* its line has ended as by an exit */

    /* See dial.c. */
    struct list connections; /* in both directions, open or not */
    struct connection *line;
    int64_t next_dial;
    unsigned dials;          /* since a line last worked */
    int dial_error;          /* an errno value; 0 once a line has opened */
    union endpoint endpoint; /* of the last line; zeros if there has been none */
};

enum connection_state {
    CONNECTION_HELLO,
    CONNECTION_SEAL,
    CONNECTION_WELCOMED, /* an accepted one, until its first packet */
    CONNECTION_ANSWERED, /* of a joiner or observer, which is to hang up */
    CONNECTION_OPEN,
    CONNECTION_CLOSED
};

struct connection {
    struct list node; /* of its contact, or among the callers */
    struct stream stream;
    struct handshake handshake;
    enum connection_state state;
    struct contact *contact; /* NULL for a caller */
    int64_t since;           /* its start; once it is open, its opening or latest packet */
    bool wants_output;

    /* A dialled one's. */
    bool dialled;
    bool ends_in_order; /* rather than by a reset, if this process dies */
    union endpoint endpoint;
    uint64_t news_sent;

    /* An accepted one's. */
    bool direct;     /* both ends see the same addresses */
    uint64_t ticket; /* of an observer's question; 0 for anybody else */
    struct card card;
};

enum control_phase {
    PHASE_NEW,
    PHASE_RUNNING,
    PHASE_LEAVING, /* its messages are on their way */
    PHASE_LEFT,    /* the news of its leaving is */
    PHASE_PARTED,
    PHASE_STOPPED
};

/* The members that have declared this one lost, in a row and since anybody else came or went. */
struct accusers {
    size_t count;
    convoy_id senior;
    int64_t last_time;
};

/* This member's first steps: see meeting.c. */
struct meeting {
    size_t awaited, met;
    struct fault fault;  /* about the first that was awaited in vain */
    convoy_id announcer; /* the founder whose outcome is awaited; CONVOY_ANY_PEER if none is */
    bool has_outcome;
    struct fault outcome;
};

/* Accepted connections that are not yet a member's line. Each list has the oldest first. */
struct callers {
    struct list mute;    /* have said nothing */
    struct list greeted; /* have said hello, which anybody can */
    struct list proven;
    size_t unproven, limit;
    uint64_t tickets;
    bool accepting, warned;
    int shortage; /* the errno value, if the last accept failed for this process's lack */
};

/* Looks for the anchor: see anchor.c. */
struct seeker {
    char *where; /* NULL unless the thread runs */
    pthread_t thread;
    struct bell bell;
    bool is_stranded;
};

struct control {
    const struct settings *settings;
    struct control_listener *listener;
    pthread_mutex_t lock;
    pthread_cond_t turned; /* signalled after each turn of the thread */
    pthread_t thread;
    enum control_phase phase;
    int epoll_fd, listen_fd, wake_fd;
    int64_t now;
    int64_t left_at;
    int64_t planned_wake;
    int64_t stopped_time; /* for which the thread has not run when it should */
    bool woken;           /* the thread is about to take a turn, or is in one */

    struct job job;
    struct contact *self;
    struct table contacts;
    struct contact **ring; /* the live members, by id */
    size_t ring_size, ring_capacity;
    bool ring_changed;
    struct list formers; /* in the order of their going */
    size_t former_count;
    convoy_id horizon;   /* a lower id that has no contact is that of a forgotten former member */
    int64_t last_return; /* of a member that had long been silent */
    struct accusers accusers;
    struct meeting meeting;
    struct callers callers;
    struct seeker seeker;
    struct list active, closed;

    struct list news; /* contacts, by news_number */
    uint64_t news_count;
    struct list events;
    bool starved; /* see control_starve */
};

static inline int64_t ping_interval(const struct control *control)
{
    return control->settings->peer_timeout / 50;
}

/* However patient a member is with its peers, it looks for another way to them within a second. */
static inline int64_t beat(const struct control *control)
{
    return MIN(ping_interval(control), 200 * MILLISECOND);
}

/* A clock that stands while this process does. */
static inline int64_t running_time(const struct control *control)
{
    return control->now - control->stopped_time;
}

/* Whether packets have lately gone both ways. */
static inline bool is_in_touch(const struct control *control, const struct contact *contact)
{
    return contact->confirmed > 0 &&
           control->now - contact->confirmed < 10 * ping_interval(control);
}

static inline int64_t handshake_timeout(const struct settings *settings)
{
    return MIN(settings->peer_timeout, 5 * SECOND);
}

static inline void control_lock(struct control *control)
{
    pthread_mutex_lock(&control->lock);
    control->now = clock_now();
}

static inline void control_unlock(struct control *control)
{
    pthread_mutex_unlock(&control->lock);
}

/* ---- control.c ---- */

/* For a lack of memory or descriptors that leaves a gap in what this member knows or has said. It
 * then judges nobody, and its member takes itself out of the job. */
void control_starve(struct control *control);

/* Returns the event, already queued, for the caller to fill. NULL if memory ran out. */
struct control_event *control_emit(struct control *control, enum control_event_kind kind,
                                   convoy_id peer, size_t size);

/* ---- thread.c ---- */

/* These two are called without the lock. A turn waits for something to be due, and does it. */
convoy_status control_start(struct control *control);
void control_turn(struct control *control);

/* Makes the thread look at its timers again. */
void control_wake(struct control *control);

/* Releases the lock until the thread has taken a turn, or until the deadline. */
void control_await_turn(struct control *control, int64_t deadline);

/* Each source is told by its address: a field of `control`, or else a connection. */
bool control_poll(struct control *control, int operation, int fd, uint32_t events, void *source);

/* ---- directory.c ---- */

/* These create what they do not find. NULL if memory ran out, or the member is forgotten. */
struct contact *directory_contact(struct control *control, convoy_id id);
struct contact *directory_learn(struct control *control, const struct card *card);

/* STANDING_SILENT for a member that is forgotten. */
enum standing directory_standing(const struct control *control, convoy_id id);

/* Whether the job has gone on without this member, or may be about to. */
bool directory_is_cut_off(const struct control *control);

void directory_condemn(struct control *control, struct contact *contact, enum standing standing);
void directory_publish(struct control *control, struct contact *contact);
void directory_put_news(struct writer *writer, const struct contact *contact);
void directory_take_news(struct control *control, struct contact *from, struct reader *news);

/* Queues the news that a line has not had, as far as it may have it. */
void directory_gossip(struct control *control, struct connection *line);

/* The number of the last news that is old enough for all to know. */
uint64_t directory_old_news(const struct control *control);

/* Frees the records of the earliest former members. No pointer to one may be in use. */
void directory_forget(struct control *control);

/* ---- watch.c ---- */

/* Watches a member for a while, and gives it up if it falls silent. */
void watch_need(struct control *control, struct contact *contact);
void watch_activate(struct control *control, struct contact *contact);
void watch_stop(struct control *control, struct contact *contact);
void watch_choose_neighbours(struct control *control);

/* Flushes the line, if there is one. An urgent ping is answered at once. */
void watch_ping(struct control *control, struct contact *contact, bool urgent);
void watch_take_ping(struct control *control, struct contact *contact, struct reader ping);

/* Dials, pings and gives up as is due. Returns when to be called next. */
int64_t watch_tick(struct control *control);

/* ---- dial.c ---- */

/* Dials if the member has no line that works. Returns when to be called next. */
int64_t dial_tend(struct control *control, struct contact *contact);

/* A dialled connection has ended with this errno value; ECONNREFUSED if another answered. */
void dial_ended(struct control *control, const struct connection *connection, int error);
void dial_opened(struct control *control, struct connection *connection);

/* Whether each address has had its turn, and the last word is a refusal. That proves nothing. */
bool dial_is_refused(const struct contact *contact);

/* Completes "member 3 ..." for one with which packets do not go both ways. */
void dial_explain(const struct control *control, const struct contact *contact, char *text,
                  size_t size);

/* ---- post.c ---- */

void post_send(struct control *control, struct contact *contact, unsigned channel,
               const struct writer *message);
void post_take(struct control *control, struct contact *contact, struct reader packet);

/* The member has received this many. */
void post_confirm(struct contact *contact, uint64_t count);

/* ---- connection.c ---- */

/* Takes over `fd`. `contact` is the member dialled, or NULL. */
struct connection *connection_open(struct control *control, int fd, struct contact *contact);
void connection_flush(struct control *control, struct connection *connection);
void connection_read(struct control *control, struct connection *connection);

/* The connection stays valid until the end of the thread's turn. */
void connection_close(struct control *control, struct connection *connection);
void connection_free_closed(struct control *control);

/* ---- callers.c ---- */

void callers_init(struct control *control);
void callers_accept(struct control *control);

/* Tries again after a shortage. */
void callers_resume(struct control *control);

/* Puts a caller last in one of their lists, or with NULL in none, and gives it its next state. */
void callers_move(struct control *control, struct connection *connection, struct list *list,
                  enum connection_state state);

/* Drops those that are overdue at `time`. Returns the next deadline. */
int64_t callers_drop(struct control *control, int64_t time);

/* ---- admit.c ---- */

/* Answers a caller's sealed request. */
void admit(struct control *control, struct connection *connection, struct reader request);

/* Seals and sends the last message of a caller that is not to stay, and frees it. */
void admit_send_last(struct control *control, struct connection *connection, struct writer *reply);

/* What a joiner is told, and what it makes of that. */
void admit_put_welcome(const struct control *control, convoy_id joiner, struct writer *welcome);
convoy_status join_take_welcome(struct control *control, struct card *card, struct reader welcome);

/* ---- anchor.c ---- */

/* Without the lock, once the control plane has stopped. */
void anchor_stop_seeking(struct control *control);

/* ---- meeting.c ---- */

/* Once the directory is filled. */
void meeting_begin(struct control *control);

/* The member has answered for the first time, or is gone. */
void meeting_note(struct control *control, struct contact *contact);

void meeting_put_outcome(const struct control *control, struct connection *line);
void meeting_take_outcome(struct control *control, struct reader packet);

/* Without the lock. */
convoy_status meeting_await_any(struct control *control);

/* ---- parting.c ---- */

/* Without the lock. */
void parting_begin(struct control *control);

void parting_note_heard(struct control *control, struct contact *contact);

/* Returns when to be called next. */
int64_t parting_tick(struct control *control);

#endif
