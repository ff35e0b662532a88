/* Answers observers, such as `convoy status`. See control/handshake.h for how they get in.
 *
 * An answer is made of the records below, which the library writes and cli/ reads. */
#ifndef CONVOY_OBSERVE_OBSERVE_H
#define CONVOY_OBSERVE_OBSERVE_H

#include "member/groups.h"

/* QUESTION_STATE has no body. Its answer is the member's id, its activity as text, the number of
 * operations that it has ended, a byte that says whether its processors are oversubscribed, and
 * then a block of link records and one of group records. Last comes its oldest call that is blocked
 * until others make theirs: for how long, a byte that says whether it needs all of them or any, and
 * a block of wait records. */

struct link_record {
    convoy_id peer;
    convoy_counters counters;
    char path[8];        /* empty if none is open */
    struct reader rails; /* their records */
};

struct rail_record {
    enum path path;
    enum rail_state state;
    uint64_t speed;
    int64_t round_trip;
    char device[PORT_NAME_SIZE];
    char remark[256];
};

struct group_record {
    uint64_t id, epoch, round;
    struct position reach, position; /* the second only if there is an operation */
    int64_t stalled;                 /* for this long nothing has moved in the operation */
    char name[CONVOY_MAX_NAME];
    struct signature_text operation; /* empty if there is none */
    char fault[ERROR_TEXT_SIZE];     /* empty unless the group is broken */
    struct reader roster;            /* an id for each rank */
    convoy_counters counters;
    struct reader waited_for; /* nanoseconds for each rank; may be empty */
};

struct wait_record {
    convoy_id peer; /* or CONVOY_ANY_PEER */
    uint64_t group; /* or 0 */
    bool is_transfer;
    char operation[TRACE_TEXT_SIZE];
};

/* QUESTION_PATH has a peer's id, a patience in nanoseconds, and a byte that says whether to measure
 * the path or only to open it. Its answer is a path record. */

enum path_outcome {
    OUTCOME_WORKS,
    OUTCOME_PEER_GONE,
    OUTCOME_NO_CONTROL, /* not even a control connection leads to the peer */
    OUTCOME_NO_PATH,
    OUTCOME_STALLED, /* the path is open, but the measurement did not end */
    OUTCOMES
};

struct path_record {
    enum path_outcome outcome;
    int64_t latency;    /* one way, in nanoseconds; 0 if it was not measured */
    uint64_t bandwidth; /* bytes a second */
    bool fell_back;     /* a better path was tried, and failed */
    char path[8], transport[32], device[64];
    char remark[ERROR_TEXT_SIZE]; /* why there is no path, or why better ones were passed over */
};

/* ---- records.c ---- */

void link_record_put(struct writer *writer, const struct link_record *record);
void link_record_get(struct reader *reader, struct link_record *record);
void rail_record_put(struct writer *writer, const struct rail_report *report);
void rail_record_get(struct reader *reader, struct rail_record *record);
void group_record_put(struct writer *writer, const struct group_record *record);
void group_record_get(struct reader *reader, struct group_record *record);
void wait_record_put(struct writer *writer, const struct wait_record *record);
void wait_record_get(struct reader *reader, struct wait_record *record);
void path_record_put(struct writer *writer, const struct path_record *record);
void path_record_get(struct reader *reader, struct path_record *record);

/* ---- observe.c ---- */

/* Makes the member answer. False if memory ran out. */
bool observe_member(convoy_member *member);

/* ---- paths.c ---- */

/* Takes on a QUESTION_PATH, and adds it to `inquiries` until it is answered. */
void paths_ask(struct list *inquiries, convoy_member *member, uint64_t ticket,
               struct reader question);
void paths_review(struct list *inquiries);
void paths_destroy(struct list *inquiries);

#endif
