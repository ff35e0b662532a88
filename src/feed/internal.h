/* Feeds. This folder uses Convoy through its public interface alone.
 *
 * A version lies in a *snapshot*, and moves in *flows* of pieces, which a subscriber pulls from a
 * source: the publisher, or another subscriber that has the version or is getting it. Subscribers
 * report to the publisher all the time, and it tells each where to pull from (routes.c).
 *
 * Each end has a thread that sleeps until one of its requests ends, and that holds the feed's lock
 * otherwise. Functions here expect it held. */
#ifndef CONVOY_FEED_INTERNAL_H
#define CONVOY_FEED_INTERNAL_H

#include "base/clock.h"
#include "base/error.h"
#include "base/list.h"
#include "base/table.h"

#include <pthread.h>

#define PIECE MIB
#define REPORT_INTERVAL (200 * MILLISECOND)
#define SILENCE (3 * REPORT_INTERVAL) /* after which a subscriber is passed over */
#define STALL (30 * SECOND)           /* after which a flow or a note is given up */

enum { SNAPSHOTS = 4, WINDOW = 8 /* pieces under way in a flow */ };

/* One end of a feed, as others address it. */
struct end {
    convoy_id id;
    convoy_tag inbox;
};

struct version {
    uint64_t origin; /* differs for each publisher's feed */
    uint64_t number; /* 0 for none */
};

/* What ends tell each other, as a message's metadata. */
struct note {
    uint64_t feed;     /* the hash of its role and name */
    convoy_tag sender; /* its inbox */
    uint64_t kind;
    uint64_t serial; /* of an order, or of the last that a reporter has taken */
    struct version version;
    uint64_t bytes;
    struct end source;
    uint64_t state;
    convoy_tag flow;
};

enum note_kind {
    NOTE_REPORT, /* to the publisher: `version` is here whole; of the order, `state` and `bytes` */
    NOTE_ORDER,  /* from the publisher: pull `version`, of so many `bytes`, from `source` */
    NOTE_PULL,   /* to a source: send `version` from `bytes` on, as `flow` */
    NOTE_STOP    /* between the two ends of `flow` */
};

enum order_state { ORDER_ENDED, ORDER_UNDER_WAY, ORDER_LOST_ITS_SOURCE };

/* A request of the feed's, with what to do when it ends. It must stay in place until then. */
struct job {
    struct list node;
    convoy_request *request; /* NULL unless it is under way */
    void (*end)(convoy_feed *feed, struct job *job, convoy_status status);
    void *subject;
    int64_t expiry; /* 0 for none */
};

struct snapshot {
    struct version version;
    char *bytes;
    size_t size, capacity, filled;
    int holds;       /* by the program's calls and messages */
    bool is_ordered; /* somebody has been told to pull it from here */
};

struct flow {
    struct list node;
    struct end peer;
    convoy_tag tag;
    struct version version;
    struct snapshot *snapshot; /* NULL until this end has begun the version */
    size_t started, ended;     /* bytes */
    int64_t moved_at;
    bool is_closed;
    struct job pieces[WINDOW];
};

/* What differs between a publisher and a subscriber. */
struct side {
    void (*take_note)(convoy_feed *feed, struct end from, const struct note *note);
    /* After each batch of ends. `is_due` comes once in each REPORT_INTERVAL. */
    void (*review)(convoy_feed *feed, int64_t now, bool is_due);
    /* A subscriber's inflow is whole, or has broken off. */
    void (*end_inflow)(convoy_feed *feed, enum order_state state);
    void (*destroy)(convoy_feed *feed);
};

struct convoy_feed {
    const struct side *side;
    convoy_member *member;
    uint64_t name;
    struct end self;

    pthread_mutex_t lock;
    pthread_t thread;
    unsigned generation; /* of the process */
    int pipe[2];         /* carries the addresses of jobs that have ended */
    bool is_closing;
    struct list jobs;
    struct job inbox;

    struct snapshot snapshots[SNAPSHOTS];
    struct snapshot *newest; /* of the whole ones; or NULL */
    struct version begun;    /* last */
    struct list outflows;
    struct flow *inflow;
};

static inline bool is_version(struct version one, struct version other)
{
    return one.origin == other.origin && one.number == other.number;
}

/* ---- feed.c ---- */

/* These three are called without the lock. A feed begins a zeroed allocation, which feed_start
 * takes over. A publisher's inbox follows from the name. */
void feed_address(convoy_feed *feed, convoy_member *member, const char *role, const char *name,
                  bool publishes);
convoy_status feed_start(convoy_feed *feed);
convoy_status feed_check(const convoy_feed *feed, const struct side *side);

convoy_tag feed_publishers_inbox(const convoy_feed *feed);

/* One that is not in use, and nor are the WINDOW - 1 after it. */
convoy_tag feed_new_tag(void);

void feed_wake(convoy_feed *feed);

/* For a job whose request was started with `status`. If that or this fails, it will not end. */
convoy_status job_watch(convoy_feed *feed, struct job *job, convoy_status status);

/* With no job it makes one, and forgets it. */
void note_send(convoy_feed *feed, struct end to, struct note note, struct job *job);

/* ---- snapshots.c ---- */

/* One to overwrite, with room for `size` bytes and no version. It may end flows for that. Unless
 * `spares_newest`, it may be the newest. */
convoy_status snapshot_take(convoy_feed *feed, size_t size, bool spares_newest,
                            struct snapshot **taken);
struct snapshot *snapshot_find(convoy_feed *feed, struct version version);

/* For a claimed message. The second needs no lock, and receives or discards the message. */
size_t snapshot_size_for(const convoy_message *message);
convoy_status snapshot_receive(struct snapshot *snapshot, convoy_message *message);

/* Starts to send it to this member itself, as the message that it was. */
convoy_status snapshot_send(convoy_feed *feed, const struct snapshot *snapshot, convoy_tag tag,
                            convoy_request **request);

/* ---- flows.c ---- */

/* Makes the inflow, which fills the rest of the snapshot. False if it cannot. */
bool flow_pull(convoy_feed *feed, struct end source, struct snapshot *snapshot);

/* Its memory is free at once. The other end is told. */
void flow_stop(convoy_feed *feed, struct flow *flow);

void flows_take_note(convoy_feed *feed, struct end from, const struct note *note);

/* Starts the pieces that can start, and gives up on flows that have stalled. */
void flows_review(convoy_feed *feed, int64_t now);

#endif
