/* What `convoy status` makes of a survey: each group as one, and who holds it up. */
#ifndef CONVOY_CLI_STATUS_H
#define CONVOY_CLI_STATUS_H

#include "survey.h"

enum attendance { ARRIVED, ABSENT, UNKNOWN /* it is gone, or does not answer */ };

struct group_view {
    /* That of the member that has waited longest, among those in the latest round. */
    const struct group_record *record;
    const char *fault; /* NULL unless some member has found it broken */
    int size;
    bool stuck;
    enum attendance *attendance; /* by rank, if it is stuck */
};

struct status {
    struct survey survey;
    struct group_view *groups;
    size_t group_count;
    bool healthy;
};

convoy_id group_view_id(const struct group_view *group, int rank);

void status_print(const struct status *status);
void status_print_json(const struct status *status);

#endif
