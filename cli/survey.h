/* A running job, seen from outside: its members, and what each says of itself. */
#ifndef CONVOY_CLI_SURVEY_H
#define CONVOY_CLI_SURVEY_H

#include "control/query.h"
#include "observe/observe.h"

struct subject {
    struct card card;
    enum standing standing;

    /* Of a live one. */
    const char *silence; /* why it has not answered; NULL if it has */
    union endpoint endpoint;
    char activity[ERROR_TEXT_SIZE];
    uint64_t operations, sent, received;
    bool crowded;
    struct link_record *links;
    struct group_record *groups;
    struct wait_record *waits;
    size_t link_count, group_count, wait_count;
    int64_t blocked; /* for this long, in those waits */
    bool needs_all;
};

struct survey {
    struct job job;
    int64_t age;              /* 0 for a job with an anchor, which has no one beginning */
    struct subject *subjects; /* present and former members, by id */
    size_t count, live_count;
    struct query *queries; /* by subject; the records point into their answers */
};

/* Finds the job at `address`, which is as for convoy_join, and asks each member. `secret` is NULL
 * for that of the environment. Only on success is there something to free. */
convoy_status survey_take(struct survey *survey, const char *address, const char *secret,
                          int64_t timeout);
void survey_free(struct survey *survey);

/* NULL if the member is not known. */
const struct subject *survey_find(const struct survey *survey, convoy_id id);

static inline bool subject_has_answered(const struct subject *subject)
{
    return subject && subject->standing == STANDING_LIVE && !subject->silence;
}

#endif
