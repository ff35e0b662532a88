/* Finds members that wait for each other.
 *
 * At first every member counts as blocked whose call has waited long enough for others' calls. One
 * that a free member could release is free too, and that is repeated until nothing changes. Those
 * that are left wait only for each other, so following their waits leads round a cycle. */
#include "status.h"

#include "cli.h"

#include <stdlib.h>

struct hunt {
    const struct status *status;
    bool *blocked; /* by subject */
};

static size_t index_of(const struct hunt *hunt, convoy_id id)
{
    const struct survey *survey = &hunt->status->survey;
    const struct subject *subject = survey_find(survey, id);
    return subject ? (size_t)(subject - survey->subjects) : survey->count;
}

/* A blocked member that the wait depends on, if no free one could end it; else the survey's count.
 * Any other member of its group, or of the job, can end a receive from anybody. */
static size_t find_blocker(const struct hunt *hunt, size_t waiter, const struct wait_record *wait)
{
    const struct survey *survey = &hunt->status->survey;
    size_t none = survey->count, blocker = none;
    if (wait->peer != CONVOY_ANY_PEER)
        return hunt->blocked[blocker = index_of(hunt, wait->peer)] ? blocker : none;
    const struct group_view *group = status_find_group(hunt->status, wait->group);
    for (size_t i = 0; i < (group ? (size_t)group->size : survey->count); i++) {
        size_t other = group ? index_of(hunt, group_view_id(group, (int)i)) : i;
        if (other == waiter || (other < none && survey->subjects[other].standing != STANDING_LIVE))
            continue;
        if (!hunt->blocked[other])
            return none;
        blocker = MIN(blocker, other);
    }
    return blocker;
}

/* Sets the wait to follow, a transfer if there is one. False if the member could be released. */
static bool find_step(const struct hunt *hunt, size_t waiter, struct cycle_step *step)
{
    const struct survey *survey = &hunt->status->survey;
    const struct subject *subject = &survey->subjects[waiter];
    *step = (struct cycle_step){.waiter = subject};
    for (size_t i = 0; i < subject->wait_count; i++) {
        size_t blocker = find_blocker(hunt, waiter, &subject->waits[i]);
        if (blocker == survey->count && !subject->needs_all)
            return false;
        if (blocker < survey->count && !(step->wait && step->wait->is_transfer))
            *step = (struct cycle_step){subject, &subject->waits[i], &survey->subjects[blocker]};
    }
    return step->wait;
}

/* Ranks that are all in collectives point at each other too, but show as a stuck group. */
static void take_cycle(struct status *status, const struct cycle_step *steps, size_t first)
{
    const struct subject *subjects = status->survey.subjects;
    bool has_transfer = false;
    size_t at = first;
    do {
        status->cycle = grow(status->cycle, status->cycle_length, sizeof *status->cycle);
        status->cycle[status->cycle_length++] = steps[at];
        has_transfer |= steps[at].wait->is_transfer;
        at = (size_t)(steps[at].awaited - subjects);
    } while (at != first);
    if (!has_transfer)
        status->cycle_length = 0;
}

void status_find_cycle(struct status *status, int64_t stall)
{
    const struct survey *survey = &status->survey;
    size_t count = survey->count;
    struct hunt hunt = {status, allocate(count + 1, sizeof *hunt.blocked)};
    struct cycle_step *steps = allocate(count, sizeof *steps);
    size_t *walks = allocate(count, sizeof *walks); /* 1 + the start of the one that passed here */
    for (size_t i = 0; i < count; i++)
        hunt.blocked[i] =
            subject_has_answered(&survey->subjects[i]) && survey->subjects[i].blocked >= stall;
    for (bool changed = true; changed;) {
        changed = false;
        for (size_t i = 0; i < count; i++) {
            if (hunt.blocked[i] && !find_step(&hunt, i, &steps[i])) {
                hunt.blocked[i] = false;
                changed = true;
            }
        }
    }
    for (size_t start = 0; start < count && status->cycle_length == 0; start++) {
        size_t at = start;
        for (; hunt.blocked[at] && !walks[at]; at = (size_t)(steps[at].awaited - survey->subjects))
            walks[at] = start + 1;
        if (walks[at] == start + 1)
            take_cycle(status, steps, at);
    }
    free(hunt.blocked);
    free(steps);
    free(walks);
}
