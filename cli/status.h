/* What `convoy status` makes of a survey: each group as one, and who holds it up. */
#ifndef CONVOY_CLI_STATUS_H
#define CONVOY_CLI_STATUS_H

#include "cli.h"
#include "survey.h"

enum attendance { ARRIVED, ABSENT, UNKNOWN /* it is gone, or does not answer */ };

struct group_view {
    /* That of the member that has waited longest, among those in the latest round. */
    const struct group_record *record;
    const char *fault; /* NULL unless some member has found it broken */
    int size;
    bool stuck;
    enum attendance *attendance; /* by rank, if it is stuck */
    int straggler;               /* as from convoy_straggler */
    int64_t lag;
};

struct cycle_step {
    const struct subject *waiter;
    const struct wait_record *wait;
    const struct subject *awaited;
};

struct status {
    struct survey survey;
    struct group_view *groups;
    size_t group_count;
    struct cycle_step *cycle; /* of members that wait for each other */
    size_t cycle_length;
    bool healthy;
};

extern const char *const rail_states[RAIL_STATES];

struct words job_name(const struct job *job);

convoy_id group_view_id(const struct group_view *group, int rank);

/* What that rank says of the group in its present epoch, or NULL. */
const struct group_record *group_view_record(const struct status *status,
                                             const struct group_view *group, int rank);

const struct group_view *status_find_group(const struct status *status, uint64_t id); /* or NULL */

void status_find_cycle(struct status *status, int64_t stall);

void status_print(const struct status *status);
void status_print_json(const struct status *status);
void status_print_metrics(const struct status *status);

#endif
