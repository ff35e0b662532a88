/* A seeded simulator that hosts the shipped control plane, groups and collectives; see
 * docs/testing.md.
 *
 *   trainer.c   the application of each member: the training loop
 *   host.c      its library: drives the group, routes messages and implements the port
 *   plane.c     its control thread
 *   kernel.c    its sockets and clock
 *   wires.c     what becomes of a packet
 *   network.c   the exchange of frames
 *   faults.c    what goes wrong, and when
 *   oracle.c    what must hold
 *   world.c     virtual time, chance and the trace */
#ifndef CONVOY_TESTS_SIM_H
#define CONVOY_TESTS_SIM_H

#include "base/table.h"
#include "control/control.h"
#include "group/internal.h"

#include <inttypes.h>

/* Time is in ticks, each a millisecond to the control plane. */
enum { PEER_TIMEOUT = 10000, HEARTBEAT = 1000 };

enum { MAX_NETWORKS = 3 };

/* What a run's faults are like, which says how much must hold. */
enum weather {
    WEATHER_STORM,     /* anything */
    WEATHER_PLAIN,     /* what a group gets over without the help of its timer */
    WEATHER_HARMLESS,  /* nothing may fail */
    WEATHER_ONE_FAULT, /* only its victim may go */
};

/* What a member knows of another. */
struct view {
    uint8_t standing;
    bool known, no_path;
    /* Counts its wishes to enter and their withdrawals, so it is odd while one stands. */
    uint8_t wish;
    uint8_t messages_sent, messages_taken; /* to it, and by it */
};

enum stage {
    STAGE_OUTSIDE, /* in the job, but not in the group */
    STAGE_ENTERING,
    STAGE_READY,
    STAGE_SYNCING,
    STAGE_COMPUTING,
    STAGE_REDUCING,
    STAGE_COMMITTING,
    STAGE_LEAVING,
};

/* How a member's next step departs from the usual. */
enum quirk {
    QUIRK_NONE,
    QUIRK_NO_AT_ONCE, /* votes no in place of the allreduce */
    QUIRK_NO_AT_END,
    QUIRK_OTHER_OP, /* this one and those below are mismatches */
    QUIRK_OTHER_COUNT,
    QUIRK_NO_ALLREDUCE,
};

/* Only a run that counts costs has the last two. */
enum lane_kind { LANE_FRAMES, LANE_MESSAGES, LANE_GOSSIP, LANES };

struct request {
    struct collective collective;
    bool pending, succeeded;
};

struct member {
    convoy_id id;
    bool alive, powerless;
    int64_t frozen_until, slow_until;
    struct view *views;

    struct control *control; /* NULL in a run that only counts costs */
    struct control_listener control_listener;
    struct list events;
    int64_t next_turn;

    /* Its kernel's. */
    struct list sockets, backlog;
    bool listens;
    void *listener;

    struct group group;
    bool has_group; /* if only as a tombstone */
    bool run_is_due, has_news;
    int64_t last_moved;
    struct list kept; /* messages for a group that is not entered yet */

    enum stage stage;
    enum quirk quirk;
    int64_t computes_until;
    uint64_t instance; /* of the step under way */
    uint64_t step;     /* the state is this and the weights */
    uint32_t *weights, *gradient, *sum;
    struct layout state[2], input, output;
    struct request sync, allreduce;

    /* The oracle's notes. */
    bool holds_state;
    bool doubted;  /* someone holds it cut or silent, or it lacks a path */
    bool departed; /* it has ended, quit or asked to retire, at least once */
    uint64_t sent[LANES];
};

struct world {
    /* Fixed for a run. */
    int founders, capacity;
    int64_t elements;
    int64_t latency, compute_time, run_delay; /* upper bounds */
    int window;                               /* frames that may be unconsumed, per pair */
    bool quorum;       /* without one, a scheduler kills whoever is suspected */
    int slow_steps;    /* one step in so many may take longer than PEER_TIMEOUT */
    bool has_seed;     /* and is run again with a trace if it fails */
    bool counts_costs; /* and has no control planes, which would not fit in memory */
    enum weather weather;
    int networks;
    int congestion_window; /* segments that go out without an acknowledgement */
    size_t socket_buffer, segment_size;

    int64_t now;
    struct member *members; /* by id */
    int count;
    bool stormy;            /* faults are still to come */
    uint64_t last_step;     /* members leave once they have committed it */
    uint64_t last_instance; /* members pause before any later step */
    bool commit_only;       /* steps have no allreduce */
};

extern struct world world;
extern bool tracing;

/* NOLINTBEGIN(bugprone-macro-parentheses): `each` is declared. */
#define each_member(each) \
    for (struct member *each = world.members; each < world.members + world.count; each++)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline bool is_frozen(const struct member *member)
{
    return member->frozen_until > world.now;
}

static inline bool is_seated(const struct member *member)
{
    return member->alive && member->stage >= STAGE_READY && member->stage <= STAGE_COMMITTING;
}

static inline bool listens_to(const struct member *member, const struct member *other)
{
    return member->views[other->id].standing == STANDING_LIVE;
}

/* ---- world.c ---- */

/* Founds a job from the fields of `world` that are fixed for a run. */
void world_begin(void);
void world_end(void);

/* Actions that are due at the same time run in the order they were scheduled. */
void world_schedule(int64_t time, void (*action)(void *), void *subject);

/* Runs the next action. False if there is none. */
bool world_step(void);

void random_seed(uint64_t seed);
int64_t random_between(int64_t low, int64_t high); /* both included */
bool one_in(int chances);
uint32_t draw_members(void); /* a bit for each of about half */

void *allocate(size_t count, size_t size); /* zeros, or the end of the process */

/* `member` may be NULL. */
void trace_line(const struct member *member, const char *format, ...) PRINTF_LIKE(2);
#define trace(...) (tracing ? trace_line(__VA_ARGS__) : (void)0)

/* Reports a broken promise, which the text names first, and ends the process. */
_Noreturn void violation(const struct member *member, const char *format, ...) PRINTF_LIKE(2);
#define require(condition, ...) ((condition) ? (void)0 : violation(__VA_ARGS__))

/* ---- network.c ---- */

struct packet {
    struct list node;
    enum lane_kind lane;
    int64_t due;
    struct member *from;
    struct frame frame;
    size_t size;
    uint8_t data[];
};

extern const struct exchange_methods network_exchange;

struct packet *packet_make(enum lane_kind lane, size_t size);
void packets_free(struct list *packets);

/* Takes the packet. A dead member sends nothing, and a frozen one only when it thaws. */
void network_send(struct member *from, struct member *to, struct packet *packet);

void network_hold(struct member *from, struct member *to, int64_t until);
bool network_is_drained(struct member *from, struct member *to);

/* Loses some of the last frames that are under way. */
void network_lose_tail(struct member *from, struct member *to);

/* From now on no frame passes. */
void network_break_path(struct member *from, struct member *to);
void network_end(void);

/* ---- wires.c ---- */

enum fate { PASSES, DROPPED, REJECTED };

struct block {
    uint32_t from, to, networks; /* a bit for each */
    enum fate fate;
    bool only_syns;
    int64_t end;
};

void wires_begin(void);
void wires_block(struct block block);
enum fate wires_fate(const struct member *from, const struct member *to, int network, bool is_syn);
bool wires_have_proxy(const struct member *one, const struct member *other);

/* ---- kernel.c ---- */

extern struct member *kernel_caller;

void kernel_begin(void);
void kernel_end(void);
bool kernel_has_events(const struct member *member);

/* As the end of its process does. */
void kernel_close_all(struct member *member);

/* Resets its connections at one end or both. A proxy ends them in order instead. */
void kernel_cut_connections(struct member *member);

/* ---- plane.c ---- */

void plane_begin(struct member *member, const struct member *sponsor);
void plane_free(struct member *member);

/* Gives its control thread a turn, soon. */
void plane_wake(struct member *member);

/* Returns whether there was one. */
bool plane_take_event(struct member *member);

void plane_send(struct member *member, const struct member *to, const struct writer *message);
void plane_note_send(struct member *member, const uint8_t *bytes, size_t size);
void plane_wish(struct member *member, bool to_enter);
void plane_leave(struct member *member);
void plane_crash(struct member *member, bool has_power);

/* ---- host.c ---- */

/* A founder if `sponsor` is NULL. */
struct member *host_start(const struct member *sponsor);
void host_free(struct member *member);

/* Lets the group and the trainer do what they can: now, or soon. */
void host_run(struct member *member);
void host_wake(struct member *member);

void host_receive(struct member *member, struct packet *packet); /* takes it */
void host_replay(struct member *member);
void host_mark_gone(struct member *member, struct member *peer, enum standing standing);
void host_note_peer(struct member *member, const struct member *peer);
void host_quit(struct member *member);

/* ---- trainer.c ---- */

void trainer_begin(struct member *member, bool founder);
void trainer_free(struct member *member);

/* Returns whether it did anything. */
bool trainer_advance(struct member *member);
void trainer_finished(struct member *member, struct collective *collective,
                      const struct fault *fault);
void trainer_enter(struct member *member);
void trainer_leave(struct member *member);
void trainer_step_out(struct member *member);

/* The model's arithmetic wraps, so it is exact. A gradient is linear in its member's share. */
uint32_t model_initial(convoy_id founder, int64_t index);
uint32_t model_share(convoy_id id, uint64_t instance);
uint32_t model_gradient(uint32_t weight, int64_t index, uint32_t share);
uint32_t model_update(uint32_t weight, uint32_t sum);

/* ---- faults.c ---- */

/* What a member is about to send. The first are the values of enum notice_type. */
enum moment {
    MOMENT_SYNC = NOTICE_TYPES,
    MOMENT_ALLREDUCE,
    MOMENT_POLL,
    MOMENT_CONFIRM,
    MOMENT_GOSSIP,
    MOMENT_ANY, /* no send: a fault that strikes by the clock */
    MOMENTS
};

extern const char *const moment_names[MOMENTS];

void faults_begin(void);

/* Called before every send, so that a fault can fall between any two. */
void faults_consider(struct member *member, enum moment moment);

/* Starts a new member, if the job has room and a live member to join through. */
void faults_join(void);

/* When the last freeze or partition so far ends. */
int64_t faults_end_time(void);

/* Prints how often each fault struck at each moment. False if some never did. */
bool faults_print_coverage(void);

/* ---- oracle.c ---- */

void oracle_end(void);

/* Something has happened that may fail a step, and the errors should name `culprit`. */
void oracle_disturb(const struct member *culprit);

/* The fault of a run that has only one. */
void oracle_note_victim(const struct member *victim, bool exits);

void oracle_check_finding(const struct member *member, struct member *peer, enum standing standing);

/* False if this step cannot have a mismatch, or has one already. */
bool oracle_allow_mismatch(const struct member *member);

void oracle_check_roster(const struct member *member); /* as a step begins */
void oracle_check_state(const struct member *member);  /* after a sync */
void oracle_check_sum(const struct member *member);
void oracle_check_failure(const struct member *member, const struct fault *fault);
void oracle_note_yes(const struct member *member);
void oracle_check_commit(struct member *member); /* once the trainer has applied it */

uint64_t oracle_steps(void); /* committed so far */
void oracle_print_totals(void);

/* ---- scale.c ---- */

void scale_run(int size);

/* Tells a member of the one exit that such a run has. */
void scale_spread_exit(struct member *member);

/* ---- algorithms.c ---- */

void algorithms_check(int most_ranks);
void algorithms_count(int ranks);

/* ---- links.c, rails.c and speeds.c ---- */

void links_check(uint64_t first, uint64_t seeds);
void rails_check(uint64_t first, uint64_t seeds);
void speeds_check(uint64_t first, uint64_t seeds);

#endif
