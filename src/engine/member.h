/* The engine: one member's peers, links, transfers and groups, under one lock.
 *
 * Whichever thread holds the lock moves everything: a caller that waits, or else the progress
 * thread. Functions of this folder expect the lock held unless they say otherwise. */
#ifndef CONVOY_ENGINE_MEMBER_H
#define CONVOY_ENGINE_MEMBER_H

#include "base/clock.h"
#include "base/host.h"
#include "base/lock.h"
#include "base/process.h"
#include "base/queue.h"
#include "base/table.h"
#include "control/control.h"
#include "engine/activity.h"
#include "engine/keeper.h"
#include "engine/pace.h"
#include "engine/transport.h"
#include "topo/fabric.h"

#define TEND_INTERVAL (50 * MILLISECOND)

struct peer;

/* The first byte of a control message between engines. */
enum topic { TOPIC_PATH, TOPIC_GROUP, TOPIC_GOODBYE, TOPIC_FAREWELL, TOPIC_INVITATION };

/* Messages that nobody will receive: see receipts.c. */
struct losses {
    uint64_t count, of_first;
    struct fault first;
};

/* See leftovers.c. */
struct leftovers {
    size_t size;
    int64_t full_since; /* 0 unless room has been lacking, and none has been made since */
};

/* See absent.c. */
struct absent {
    struct list expected; /* of splits under way */
    bool had_world;
    struct list orphans; /* control events for groups that are not here yet */
    size_t orphan_count, orphan_bytes;
    struct table relics; /* by id */
    struct list all_relics;
};

struct convoy_member {
    struct lock lock;
    unsigned generation; /* of the process that made it */
    struct bell *bell;   /* on which this member's waiters sleep */
    _Atomic unsigned interrupts;
    _Atomic bool events_wait; /* from the control plane */

    /* Shared with the progress thread: see progress.c. */
    _Atomic int waiters;
    int sleepers;
    _Atomic unsigned polls;
    unsigned calls, dwellings;
    _Atomic bool has_work, parked, stopping;
    bool crowded; /* this host has more members than processors */
    int64_t shuns_yield_until;
    struct pace pace;

    struct list linked;       /* peers with an open link */
    struct list flushing;     /* peers with something to send */
    struct list negotiating;  /* peers whose link is being set up */
    struct list busy_groups;  /* with a collective or commit under way */
    struct list networks;     /* transports that need progress */
    struct list stagings;     /* of requests that wait for a GPU */
    size_t running;           /* requests that have not ended */
    size_t goodbyes_expected; /* from peers that are leaving */
    bool groups_take_turns;   /* too many are busy for one poll */

    struct peer *self, *last_used, *last_gone;
    struct table peers; /* by id */
    struct list all_peers;
    struct list former_peers; /* the joiners among them that are gone, in that order */
    size_t live_count, most_live, former_count, gone_count;
    bool locals_changed;
    int quota; /* of processors; 0 for none */

    struct list requests;
    convoy_request *spare_request; /* the first of `spare_count` */
    size_t spare_count;
    unsigned failures;       /* of requests, so far */
    struct devices *devices; /* NULL until a tensor is in CUDA memory */
    struct list spare_stagings;
    struct queue posted;     /* receives from any peer */
    struct queue unexpected; /* messages that no receive has matched, from all peers */
    struct list stalled;     /* peers that are out of credit here */
    uint64_t posts;
    struct activity activity;

    void *regions; /* a tree for tsearch */
    uint64_t regions_made;
    int segment_count; /* of regions that are shared */
    bool warned_of_segments;

    struct list gauges; /* paths that observers have asked about */
    int echo_ticks;     /* for which a peer's gauge may send more */
    char *gauge_scratch;

    struct table groups; /* by id, until they are freed */
    struct list all_groups, freed_groups;
    struct absent absent;
    struct list invitations;
    uint64_t hosted; /* calls of convoy_group_create that listed this member first */
    convoy_group *_Atomic world;
    struct list wishers; /* peers that want to enter a group */
    struct wish wish;
    convoy_group *entered; /* in answer to it */

    struct list events; /* for the application */
    size_t event_count, events_dropped;
    int event_fd;

    struct fault untold;       /* a failure that no call has reported */
    struct losses discards;    /* here, and not yet warned of */
    struct losses undelivered; /* from here */
    struct leftovers leftovers;
    bool leaving, out_of_memory, abandoned;
    struct keeper keeper;

    struct fabric_plan plan;
    struct list dead_ends; /* see route.c */
    struct transport *shm, *mpi;
    struct fault shm_fault; /* why there is none */
    unsigned warned_paths;
    struct bell own_bell, thread_bell;
    pthread_t thread;
    bool has_thread;
    struct control *control;
    struct control_listener listener;
    convoy_launcher launcher; /* its size is 0 if there was none */
    struct job job;
    struct card card;
    struct host_marks marks;
    struct settings settings;
};

/* ---- member.c: none of these is called with the lock held ---- */

/* Loads the settings and opens the local path. `mpi` may be NULL. *member is set if there is one to
 * destroy. */
convoy_status member_create(const convoy_config *config, struct transport *mpi,
                            convoy_member **created);

/* Once the control plane runs. */
convoy_status member_start(convoy_member *member);

convoy_status member_leave(convoy_member *member);
void member_destroy(convoy_member *member);

/* ---- founding.c ---- */

/* Starts the member with its world. If `creation` is no success, it only tells the other founders
 * so, and `member` may be NULL. */
convoy_status member_found(convoy_member *member, convoy_status creation,
                           const convoy_launcher *launcher);

/* ---- poll.c ---- */

/* Moves whatever can move, without blocking. Returns whether anything did. A thorough poll also
 * clears the links of frames that nobody can use yet. */
bool member_poll(convoy_member *member, bool thorough);

/* Networks gather frames. Whoever may have written one calls this before releasing the lock. */
static inline void member_flush(convoy_member *member)
{
    list_each (struct transport, transport, &member->networks, node)
        if (transport->methods->flush)
            transport->methods->flush(transport);
}

/* Does what is due by the clock. */
void member_tend(convoy_member *member, int64_t now);

/* Reads all that has arrived from one peer. */
void member_drain(convoy_member *member, struct peer *peer);

/* Notes that memory ran out where no call can report it. The member then drops out of the job. */
static inline void member_starve(convoy_member *member)
{
    member->out_of_memory = true;
    member->events_wait = true; /* which the next poll looks at anyway */
}

/* ---- wait.c ---- */

static inline void member_lock(convoy_member *member)
{
    lock_take(&member->lock);
}

void member_unlock(convoy_member *member);

/* For a call that has succeeded without polling, and that leaves no request behind. It can have
 * made no work but frames to send. */
ALWAYS_INLINE void member_unlock_after_little(convoy_member *member)
{
    if (!list_empty(&member->networks) || !list_empty(&member->flushing) || member->sleepers > 0) {
        member_unlock(member);
        return;
    }
    member->calls++;
    lock_release(&member->lock);
}

enum wait_result { WAIT_DONE, WAIT_TIMED_OUT, WAIT_INTERRUPTED };
typedef bool wait_condition(const void *argument);

/* Polls until the condition holds. Other threads get the lock meanwhile. */
enum wait_result member_wait(convoy_member *member, wait_condition *done, const void *argument,
                             int64_t deadline);

/* The same for the progress thread, which spares the processor and is never interrupted. */
void member_wait_in_background(convoy_member *member, wait_condition *done, const void *argument,
                               int64_t deadline);

/* Whether anything would move if somebody polled long enough. */
bool member_has_work(const convoy_member *member);

/* How often a blocking call may look for the one frame that it needs, before it polls everything.
 * That is only while nothing else is known to need a poll, and not always, since something else may
 * have arrived. `own` is its number of requests. */
static inline int member_dwell(convoy_member *member, size_t own)
{
    enum { LOOKS = 48, POLL_EVERY = 64 };
    if (member->running > own || !list_empty(&member->networks) || !list_empty(&member->flushing) ||
        ++member->dwellings % POLL_EVERY == 0)
        return 0;
    return member->crowded ? 1 : LOOKS;
}

/* For a call that must not block. */
void member_poll_once(convoy_member *member);

/* ---- progress.c: none of these is called with the lock held ---- */

convoy_status member_start_thread(convoy_member *member);
void member_stop_thread(convoy_member *member);
void member_events_wait(struct control_listener *listener);
void member_descriptor_ready(struct control_listener *listener);

/* ---- events.c ---- */

void events_add(convoy_member *member, convoy_event_kind kind, const struct peer *peer);
convoy_status events_take(convoy_member *member, int timeout_ms, convoy_event *event);
convoy_status events_open_fd(convoy_member *member);
void events_destroy(convoy_member *member);

/* ---- reclaim.c ---- */

/* Neither may be called while a caller further up has a record at hand that it does not hold. */
void reclaim_groups(convoy_member *member);
void reclaim_peers(convoy_member *member);

/* ---- locals.c ---- */

void locals_review(convoy_member *member);

/* Releases the lock, because hwloc is slow. */
convoy_status locals_place(convoy_member *member, convoy_placement *placement);

#endif
