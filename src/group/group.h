/* One member's view of a group: its roster, its queue of collectives, and its commits.
 *
 * This folder sees no socket, clock or thread. Its host feeds it messages, losses and nudges, and
 * acts through a port. The member is one host and the simulator is another. */
#ifndef CONVOY_GROUP_GROUP_H
#define CONVOY_GROUP_GROUP_H

#include "base/error.h"
#include "base/standing.h"
#include "coll/collective.h"

struct group;

/* A member that wants to enter. `wish` tells one of its attempts from the next. */
struct entrant {
    convoy_id id;
    uint64_t wish, host;
};

enum { EXCUSE_SIZE = 192 };

/* No method calls back into the group. */
struct group_port {
    /* Messages to one member arrive in order, unless either end comes to find the other gone. */
    void (*send)(struct group *group, convoy_id to, const struct writer *message);
    /* Sets *fault if the member is gone or no path reaches it, and to NULL otherwise. */
    enum standing (*standing)(struct group *group, convoy_id id, const struct fault **fault);
    /* Takes over another member's finding. From now on nothing from `id` may be delivered, and `id`
     * must be told so before anything that is sent later. Other groups hear of it afterwards. */
    void (*condemn)(struct group *group, convoy_id id, enum standing standing);
    /* Appends a struct entrant for each live member that asks for this group's name. */
    void (*entrants)(struct group *group, struct writer *entrants);
    /* `fault` is NULL on success. */
    void (*finished)(struct group *group, struct collective *collective, const struct fault *fault);
    /* The round has changed, and perhaps the roster; or this member is out. */
    void (*renewed)(struct group *group);
    const char *(*name_of)(struct group *group, convoy_id id);
    /* Optional. Says what this member does while others wait for it, completing "rank 2 ...". */
    void (*excuse)(struct group *group, char text[EXCUSE_SIZE]);
    /* Optional. The commit that is ending has removed this member, which was lost or has quit. */
    void (*removed)(struct group *group, convoy_id id);
    /* Optional. For a member that is gone: less for one that went earlier. */
    uint64_t (*loss_order)(struct group *group, convoy_id id);
};

/* A collective's place within a round. A commit's agreement has the sequence UINT64_MAX. */
struct position {
    uint64_t instance, sequence;
};

static inline bool position_is_before(struct position a, struct position b)
{
    return a.instance != b.instance ? a.instance < b.instance : a.sequence < b.sequence;
}

void position_put(struct writer *writer, struct position position);
struct position position_get(struct reader *reader);

/* See roll.c. */
struct roll {
    uint64_t call;            /* the number of the last one heard of */
    uint64_t trusted;         /* answers to earlier calls are stale */
    struct position position; /* that the last call asks about */
    struct absence *absences; /* by rank; allocated on first need */
};

/* This member's messages within the group and its present epoch. The host counts them: a send from
 * its start unless it fails, and a receive once it has succeeded. */
struct message_counts {
    uint64_t sent, received;
    uint64_t reported; /* as sent, in the last report */
};

/* See refusal.c. */
struct refusals {
    struct collective stand_in;
    bool queued;
    convoy_status cause;   /* of the latest */
    uint64_t after_commit; /* calls that came during the commit under way */
};

struct seat {
    convoy_id id;
    uint64_t host;  /* equal for members of one host */
    uint64_t since; /* the first commit that it takes part in */
    uint8_t standing;
    bool quit;     /* it gave up its place, though it may live */
    bool dead_end; /* nothing more will come from it over a data path */
    bool holder;   /* of the state; before the group is seeded, of a founder's own */

    /* The leader's notes on the commit under way. */
    uint8_t report;
    bool accepted;
    bool cut_off; /* it has no path to a senior member */
    bool waits;   /* it has turned to this member, and may get the outcome from nobody else */
};

enum commit_phase { COMMIT_IDLE, COMMIT_POLL, COMMIT_CONFIRM, COMMIT_AGREE };

/* A decision that some leader has proposed. An empty one says "committed, and nothing changes". */
struct proposal {
    uint32_t ballot; /* 0 for none, 1 for the fast path, and 2 + the leader's rank */
    struct writer decision;
};

/* The commit under way. All but the first three fields are reset once it is decided. */
struct commit {
    enum commit_phase phase;
    struct fault result; /* valid when the phase returns to idle */
    convoy_verdict verdict;

    bool vote;
    uint8_t changes;
    struct layout changes_layout;
    struct collective collective;
    struct proposal accepted;
    int leader; /* the rank that has this member's report, or -1 */

    /* Gathered from reports, in case this member comes to lead. */
    struct proposal highest;
    struct writer entrants; /* that every report lists */
    bool any_report, any_waits;
    char mismatch[ERROR_TEXT_SIZE];
    struct debt debt; /* the latest of any member */
    convoy_id debtor;
    uint64_t unreceived; /* messages, summed over the reports */
    uint32_t attempt;    /* 0 until this member proposes */
};

struct group {
    const struct group_port *port;
    struct exchange exchange; /* holds rank and size; the rank is -1 once this member is out */
    convoy_id self;
    uint64_t id;
    char name[CONVOY_MAX_NAME]; /* empty if the group is closed */
    bool quorum;
    int64_t timeout; /* in nanoseconds; 0 if the host's setting holds */
    struct seat *seats;
    bool seeded;             /* a sync has committed */
    struct atlas sync_atlas; /* of those that a sync copies between; built on first need */

    uint64_t epoch;    /* counts changes of membership */
    uint64_t round;    /* counts fresh starts of the collectives */
    uint64_t instance; /* counts commits */
    uint64_t first_instance;

    struct list queue; /* the first collective runs */
    struct debt debt;  /* of the one before it */
    uint64_t next_sequence;
    uint64_t broken_from; /* collectives from this one on fail with `fault`; UINT64_MAX if none */
    struct fault fault;
    convoy_id straggler; /* who the awaited rank says it is waiting for, or CONVOY_ANY_PEER */

    /* What this member has to report. */
    _Atomic bool retiring;
    bool uses_state, step_failed, synced, torn;
    struct message_counts messages;
    convoy_id unreachable;
    char mismatch[ERROR_TEXT_SIZE];

    struct commit commit;
    struct writer newcomers; /* struct entrant: those of the last decision, until welcomed */
    struct writer deferred;  /* messages from members that are ahead */
    bool has_quit;
    struct roll roll;
    struct refusals refusals;
};

#define GROUP_ID_BITS 40
#define GROUP_ROUND_BITS (64 - GROUP_ID_BITS)

/* Before either of these the host zeroes the group and sets port, exchange.methods, self and
 * quorum. They return false if memory ran out or the welcome is malformed. */
bool group_found(struct group *group, uint64_t id, const char *name, const convoy_id *members,
                 const uint64_t *hosts, int size);
bool group_enter(struct group *group, struct reader welcome);

/* Corrects the founders' hosts, between the same two collectives on each. */
bool group_locate(struct group *group, const uint64_t *hosts);

void group_destroy(struct group *group);

/* What a host must know of a message to route it. False if it is malformed. */
struct group_address {
    uint64_t id, instance;
    bool is_welcome;
    uint64_t wish; /* that a welcome answers */
};
bool group_address_of(struct reader message, struct group_address *address);

void group_receive(struct group *group, convoy_id from, struct reader message);

/* All that a member needs of a group that it is out of, to answer those that lag. */
struct group_relic {
    uint64_t id, epoch, round, instance, first_instance, sequence;
    bool has_quit;
};
struct group_relic group_relic_of(const struct group *group);

/* The answer to a message for a group that this member has given up; empty if none is due. `relic`
 * is NULL if the group is forgotten. */
struct writer group_answer_for(const struct group_relic *relic, convoy_id self,
                               struct reader message);

/* A message that fails a new group's first collective, from a founder that will not found it. */
struct writer group_veto(uint64_t id, const struct fault *fault);

/* Tells the group that the port's answer about `id` has changed. */
void group_note_peer(struct group *group, convoy_id id);

/* Queues a collective that has been described. It ends through the port, in
 * this call or a later one. */
void group_post(struct group *group, struct collective *collective);

/* Whether a collective would begin at once, and could succeed. */
static inline bool group_is_ready(const struct group *group)
{
    return list_empty(&group->queue) && group->commit.phase == COMMIT_IDLE &&
           group->exchange.rank >= 0 && group->next_sequence < group->broken_from;
}

/* As group_post and group_poll, for a ready group and a collective that has been restarted. If that
 * succeeds within so many looks for its frames, this returns true, and the port hears nothing. */
bool group_repeat(struct group *group, struct collective *collective, int looks);

/* Takes the place of a call that failed with `cause` before it could be posted. Unless all members
 * refuse that call, the group breaks there. Needs no memory. */
void group_refuse(struct group *group, convoy_status cause);

/* For a member that is about to go: tells the others of a refusal that they may not have met. */
void group_announce_refusal(struct group *group);

/* What the others get for member `id`'s refusal: "`who` refused `what`", and why. */
void group_describe_refusal(struct fault *fault, convoy_status cause, convoy_id id, const char *who,
                            const char *what);

/* A rank that only sent in its last collective has yet to learn whether the others agreed. */
static inline bool group_is_unconfirmed(const struct group *group)
{
    return group->debt.ranks_left > 0 && list_empty(&group->queue) && group->exchange.rank >= 0;
}

/* For such a rank, if it will post nothing more: queues a stand-in that ends as the last collective
 * would have, had it waited. */
void group_confirm(struct group *group, struct collective *stand_in);

/* Ends that stand-in with success. Unlike cancelling, it lets the others finish the collective. */
void group_forgo_confirming(struct group *group);

/* Advances the queue. Returns whether anything happened. */
bool group_poll(struct group *group);

/* Breaks the group, for all members, from this collective on. */
void group_cancel(struct group *group, const struct collective *collective);

/* Begins a commit, which has ended once commit.phase is idle again. */
void group_commit(struct group *group, bool vote);

static inline bool group_is_busy(const struct group *group)
{
    return !list_empty(&group->queue) || group->commit.phase != COMMIT_IDLE;
}

/* The host calls this now and then while the group is busy and nothing happens. It finds the
 * mismatches that no frame reveals, and the members that have quit unnoticed. */
void group_nudge(struct group *group);

/* The member that holds up a busy group, as far as is known. */
convoy_id group_straggler(const struct group *group);

/* What a busy group is in, and where that is. */
struct signature_text group_operation(const struct group *group);
struct position group_position(const struct group *group);

/* The first position that this member has not come to. */
struct position group_reach(const struct group *group);

/* Asks who has not come to a busy group's operation, unless a recent call has asked the same. The
 * host does this a little before it needs one of the next two. */
void group_call_roll(struct group *group, bool last_is_recent);

/* Says who is missing and what they do instead, and returns the first of them. `how_long` follows
 * "has not come to barrier in group X". */
convoy_id group_explain_stall(struct group *group, const char *how_long,
                              char text[ERROR_TEXT_SIZE]);

/* Gives up on those that are missing. `waited` is in nanoseconds. */
void group_time_out(struct group *group, int64_t waited);

/* Takes this member out of the group, ending its collectives and its commit with `why`. */
void group_quit(struct group *group, const struct fault *why);

/* Such as `rank 2 (member 2, host:41)`. */
struct label {
    char text[CONVOY_MAX_NAME + 48];
};
struct label roster_label(struct group *group, convoy_id id);
struct label roster_title(const struct group *group); /* such as `group "world"` */

/* -1 if `id` has no seat. */
int group_rank_of(const struct group *group, convoy_id id);

bool group_sync_needed(const struct group *group);

/* Describes the copying of the state. CONVOY_ERR_STATE_LOST if nobody holds it, or
 * CONVOY_ERR_RESOURCE. */
convoy_status group_plan_sync(struct group *group, struct collective *sync,
                              const struct layout *state, size_t count);

#endif
