/* One member: its peers, requests and groups, and the layers under them, all under one lock.
 *
 * Whichever thread holds the lock moves everything: a caller that waits, or else the progress
 * thread. Functions of this folder expect the lock held unless they say otherwise. */
#ifndef CONVOY_MEMBER_MEMBER_H
#define CONVOY_MEMBER_MEMBER_H

#include "base/host.h"
#include "base/lock.h"
#include "base/process.h"
#include "base/trace.h"
#include "control/control.h"
#include "gpu/staging.h"
#include "member/activity.h"
#include "member/delays.h"
#include "member/keeper.h"
#include "member/pace.h"

struct peer;

/* See wait.c and progress.c. */
struct waiting {
    struct bell *bell; /* on which this member's waiters sleep */
    _Atomic unsigned interrupts;
    _Atomic int waiters;
    int sleepers;
    _Atomic unsigned polls;
    unsigned calls;
    uint64_t dwellings; /* since the last poll */
    _Atomic bool has_work, parked, stopping;
    _Atomic bool summoned; /* the thread is to poll, since no caller will */
    bool crowded;          /* this host has more members than processors */
    int64_t shuns_yield_until;
    struct list delays;
    struct pace pace;
    struct bell own_bell, thread_bell;
    pthread_t thread;
    bool has_thread;
};

/* See request.h. */
struct requests {
    struct list all;
    size_t running;        /* those that have not ended */
    convoy_request *spare; /* the first of `spare_count` */
    size_t spare_count;
    unsigned failures;   /* so far */
    struct list notices; /* for which a descriptor had no room */
};

/* See peer.h. */
struct peers {
    struct peer *self, *last_used, *last_gone;
    struct table by_id;
    struct list all;
    struct list former;  /* the joiners among them that are gone, in that order */
    struct list wishers; /* those that want to enter a group */
    struct list finds;   /* requests that wait for a role */
    size_t live_count, most_live, former_count, gone_count;
    bool locals_changed, has_lost_a_founder;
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

/* See groups.h. */
struct groups {
    struct list busy;  /* with a collective or commit under way */
    bool take_turns;   /* too many are busy for one poll */
    bool sweep_is_due; /* see exchange.c */
    convoy_group *_Atomic world;
    struct table by_id; /* until they are freed */
    struct list all, freed;
    struct absent absent;
    struct list invitations;
    uint64_t hosted; /* calls of convoy_group_create that listed this member first */
    struct wish wish;
    convoy_group *entered; /* in answer to it */
};

/* For the application: see events.c. */
struct events {
    struct list queue;
    size_t count, dropped;
    int fd;
};

/* Answers questions from outside the job; see src/observe. Whichever thread polls calls it. */
struct observer {
    void (*ask)(struct observer *observer, uint64_t ticket, struct reader question);
    void (*review)(struct observer *observer); /* on each tick, and when a link has changed */
    void (*destroy)(struct observer *observer);
};

struct convoy_member {
    struct lock lock;
    unsigned generation;          /* of the process that made it */
    unsigned untraced_generation; /* the same unless it is traced, so that one test finds both */
    struct trace *trace;          /* or NULL */
    struct alarm alarm;
    struct waiting waiting;
    struct requests requests;
    struct activity activity;
    struct peers peers;
    struct groups groups;
    struct events events;
    struct keeper keeper;
    struct fault untold; /* a failure that no call has reported */
    bool leaving, abandoned;

    /* The other layers. */
    struct observer *observer; /* or NULL */
    struct gpus gpus;
    struct messages messages;
    struct links links;
    struct control *control;
    struct control_listener listener;
    struct transport *shm, *mpi; /* either may be NULL */
    struct fault shm_fault;      /* why there is none */
    int segment_count;           /* see memory.c */
    bool warned_of_segments;

    /* What it is, and where. */
    convoy_launcher launcher;  /* its size is 0 if there was none */
    int any_source, proc_null; /* its MPI's */
    struct job job;
    struct card card;
    struct host_marks marks;
    int quota; /* of processors; 0 for none */
    struct fabric_plan plan;
    struct port_ranking ranking; /* zeros until a link needs it */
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

/* Starts the member as the anchor of its job. */
convoy_status member_anchor(convoy_member *member);

/* ---- poll.c ---- */

/* Moves whatever can move, without blocking. Returns whether anything did. A thorough poll also
 * clears the links of frames that nobody can use yet. */
bool member_poll(convoy_member *member, bool thorough);

/* Takes what the control plane and the links have found. */
void member_take_events(convoy_member *member);

/* Does what is due by the clock. */
void member_tend(convoy_member *member, int64_t now);

/* Reads all that has arrived from one peer. */
void member_drain(convoy_member *member, struct peer *peer);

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
    if (!links_need_no_help(&member->links) || member->waiting.sleepers > 0 || member->trace) {
        member_unlock(member);
        return;
    }
    member->waiting.calls++;
    lock_release(&member->lock);
}

enum wait_result { WAIT_DONE, WAIT_TIMED_OUT, WAIT_INTERRUPTED };
typedef bool wait_condition(const void *argument);

/* Polls until the condition holds. Other threads get the lock meanwhile. `interest` may be NULL. */
enum wait_result member_wait_with(convoy_member *member, const struct interest *interest,
                                  wait_condition *done, const void *argument, int64_t deadline);

/* For what depends on no peer in particular. */
static inline enum wait_result member_wait(convoy_member *member, wait_condition *done,
                                           const void *argument, int64_t deadline)
{
    return member_wait_with(member, NULL, done, argument, deadline);
}

/* The same for the progress thread, which spares the processor and is never interrupted. */
void member_wait_in_background(convoy_member *member, wait_condition *done, const void *argument,
                               int64_t deadline);

/* Whether anything would move if somebody polled long enough. */
bool member_has_work(const convoy_member *member);

/* Each takes a few microseconds: a round trip between cores that are far apart. */
enum { LOOKS_AT_A_LINK = 768, LOOKS_FOR_A_STEP = 192 };

/* How many of so many looks a blocking call may take for the one frame that it needs, before it
 * polls everything. That is only while nothing else is known to need a poll, and not always, since
 * something else may have arrived. */
static inline int member_dwell(convoy_member *member, int looks)
{
    enum { POLL_EVERY = 64 };
    if (!list_empty(&member->groups.busy) || gpus_are_busy(&member->gpus) ||
        !links_need_no_help(&member->links) || ++member->waiting.dwellings >= POLL_EVERY)
        return 0;
    return member->waiting.crowded ? 1 : looks;
}

/* For a call that must not block. */
void member_poll_once(convoy_member *member);

/* ---- progress.c: none of these is called with the lock held ---- */

convoy_status member_start_thread(convoy_member *member);
void member_stop_thread(convoy_member *member);
void member_summon_thread(convoy_member *member); /* with the lock or without */
void member_events_wait(struct control_listener *listener);
void member_descriptor_ready(struct control_listener *listener);

/* ---- events.c ---- */

void events_add(convoy_member *member, convoy_event_kind kind, const struct peer *peer);
convoy_status events_take(convoy_member *member, int timeout_ms, convoy_event *event);
convoy_status events_open_fd(convoy_member *member);
void events_destroy(convoy_member *member);

/* ---- memory.c ---- */

convoy_status memory_allocate(convoy_member *member, size_t size, void **memory);
convoy_status memory_free(convoy_member *member, void *memory);
void memory_destroy(convoy_member *member);

/* ---- port.c ---- */

extern const struct link_port member_link_port;

/* ---- reclaim.c ---- */

/* Neither may be called while a caller further up has a record at hand that it does not hold. */
void reclaim_groups(convoy_member *member);
void reclaim_peers(convoy_member *member);

/* ---- locals.c ---- */

void locals_review(convoy_member *member);

/* Releases the lock, because hwloc is slow. */
convoy_status locals_place(convoy_member *member, convoy_placement *placement);

void locals_rank_ports(convoy_member *member);

#endif
