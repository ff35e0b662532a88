/* What the files of this folder share. */
#ifndef CONVOY_GROUP_INTERNAL_H
#define CONVOY_GROUP_INTERNAL_H

#include "group/group.h"

enum notice_type {
    /* About collectives, within a round. */
    NOTICE_BREAK,     /* they fail from this one on; flooded */
    NOTICE_QUIT,      /* a member has given up its place; flooded */
    NOTICE_CHECK,     /* "I wait for you in this collective" */
    NOTICE_WAITING,   /* "and I wait for that member" */
    NOTICE_ROLL_CALL, /* "who has not come to this position?"; flooded */
    NOTICE_ABSENT,    /* "this rank has not, and here is what it does"; flooded */
    /* About one commit. */
    NOTICE_ASK,
    NOTICE_REPORT,
    NOTICE_PROPOSE,
    NOTICE_ACCEPT,
    NOTICE_DECIDE,
    NOTICE_WELCOME,
    NOTICE_TYPES
};

struct notice {
    enum notice_type type;
    uint64_t group, round, instance;
    convoy_id from;
    struct reader body;
};

/* Bits of seat.report. */
enum {
    REPORT_GIVEN = 1,
    REPORT_OK = 2,
    REPORT_RETIRING = 4,
    REPORT_USES_STATE = 8,
    REPORT_SYNCED = 16,
    REPORT_TORN = 32,
};

enum { BALLOT_FAST = 1 };

static inline bool seat_is_gone(const struct seat *seat)
{
    return seat->standing != STANDING_LIVE || seat->quit;
}

static inline bool seat_is_final(const struct seat *seat)
{
    return standing_is_final(seat->standing) || seat->quit;
}

static inline bool group_is_out(const struct group *group)
{
    return group->exchange.rank < 0;
}

/* ---- notice.c ---- */

struct writer notice_header(enum notice_type type, uint64_t id, uint64_t round, uint64_t instance);
struct writer notice_begin(const struct group *group, enum notice_type type);
struct writer notice_begin_for(const struct group *group, enum notice_type type, uint64_t instance);
bool notice_parse(struct notice *notice, convoy_id from, struct reader message);

/* These free the message. */
void notice_send(struct group *group, convoy_id to, struct writer *message);
void notice_send_all(struct group *group, struct writer *message);
void notice_flood(struct group *group, struct writer *message);

/* Handles the deferred messages whose time has come. */
void notice_replay(struct group *group);

/* ---- roster.c ---- */

/* Brings the atlas up to date with the seats. False if memory ran out. */
bool roster_draw_atlas(struct group *group);

/* Starts the collectives afresh on the present seats. */
void roster_begin_round(struct group *group);
void roster_refresh_seat(struct group *group, int rank);
void roster_send_welcomes(struct group *group, bool decided_here);

/* Quits if a message or a decision could not be stored, and returns whether it did. An empty
 * decision means something, so such a one must not be used. */
bool roster_quit_without_memory(struct group *group);

/* ---- queue.c ---- */

/* The first collective that has not ended here. */
uint64_t queue_front(const struct group *group);

/* Return whether this was news. Only queue_break_all tells the others. */
bool queue_break(struct group *group, uint64_t sequence, const struct fault *fault);
void queue_break_all(struct group *group, uint64_t sequence, const struct fault *fault);

void queue_describe_mismatch(struct group *group, convoy_id one, const struct frame *ones,
                             convoy_id other, const struct frame *others, struct fault *fault);

void queue_receive(struct group *group, struct notice *notice);
void queue_flood_quit(struct group *group);
void queue_put_quit(struct writer *message, convoy_id id, uint64_t sequence);

/* ---- refusal.c ---- */

/* The stand-in has left the queue. */
void refusal_ended(struct group *group, bool by_all);

void refusal_follow_commit(struct group *group);
void refusal_describe(struct group *group, convoy_id id, const struct frame *refusal,
                      struct fault *fault);

/* ---- roll.c ---- */

void roll_receive(struct group *group, struct notice *notice);
void roll_reset(struct group *group);

/* ---- commit.c ---- */

void commit_collective_ended(struct group *group, bool succeeded);

/* Applies the accepted decision, which has been chosen, and ends the commit. */
void commit_conclude(struct group *group, bool decided_here);
void commit_reset(struct commit *commit);

/* ---- agreement.c ---- */

/* Does whatever has become possible. Safe to call at any time. */
void agreement_advance(struct group *group);
void agreement_seat_lost(struct group *group, int rank);
void agreement_nudge(struct group *group);
void agreement_receive(struct group *group, struct notice *notice);
convoy_id agreement_straggler(const struct group *group);

/* ---- decision.c ---- */

/* Appends a struct entrant for each member that could be admitted now. */
void decision_entrants(struct group *group, struct writer *entrants);

/* Decides from the reports. */
void decision_make(struct group *group, struct writer *decision);

/* Changes the roster, and fills in the commit's result and verdict. False if it cannot. */
bool decision_apply(struct group *group, struct reader decision);

#endif
