/* `convoy status`: merges what the members say, and finds who has not arrived. */
#include "status.h"

#include "cli.h"

#include <stdlib.h>

convoy_id group_view_id(const struct group_view *group, int rank)
{
    struct reader roster = group->record->roster;
    get_span(&roster, (size_t)rank * sizeof(convoy_id));
    return get_u64(&roster);
}

const struct group_record *group_view_record(const struct status *status,
                                             const struct group_view *group, int rank)
{
    const struct subject *subject = survey_find(&status->survey, group_view_id(group, rank));
    for (size_t i = 0; subject_has_answered(subject) && i < subject->group_count; i++)
        if (subject->groups[i].id == group->record->id &&
            subject->groups[i].epoch == group->record->epoch)
            return &subject->groups[i];
    return NULL;
}

const struct group_view *status_find_group(const struct status *status, uint64_t id)
{
    for (size_t i = 0; i < status->group_count; i++)
        if (status->groups[i].record->id == id)
            return &status->groups[i];
    return NULL;
}

static void name_straggler(const struct status *status, struct group_view *group)
{
    int64_t *awaited = allocate(2 * (size_t)group->size, sizeof *awaited),
            *waited = awaited + group->size;
    for (int rank = 0; rank < group->size; rank++) {
        const struct group_record *own = group_view_record(status, group, rank);
        if (!own)
            continue;
        waited[rank] = own->counters.waited_ns;
        struct reader times = own->waited_for;
        for (int other = 0; other < group->size && times.left > 0; other++)
            awaited[other] = (int64_t)(((uint64_t)awaited[other] + get_u64(&times)) & INT64_MAX);
    }
    group->straggler = tally_name_straggler(awaited, waited, group->size, &group->lag);
    free(awaited);
}

static void merge_record(struct status *status, const struct group_record *record)
{
    size_t index = 0;
    while (index < status->group_count && status->groups[index].record->id != record->id)
        index++;
    if (index == status->group_count)
        status->groups = grow(status->groups, status->group_count++, sizeof *status->groups);
    struct group_view *group = &status->groups[index];
    if (!group->record || record->round > group->record->round)
        *group = (struct group_view){.record = record};
    if (record->round < group->record->round)
        return;
    if (record->stalled > group->record->stalled)
        group->record = record;
    if (record->fault[0] && !group->fault)
        group->fault = record->fault;
}

/* A member that lacks the group has yet to call convoy_group_create, or has freed it. */
static enum attendance attendance_of(const struct subject *subject,
                                     const struct group_record *waiter)
{
    if (!subject_has_answered(subject))
        return UNKNOWN;
    for (size_t i = 0; i < subject->group_count; i++) {
        const struct group_record *own = &subject->groups[i];
        if (own->id == waiter->id && own->round == waiter->round &&
            position_is_before(waiter->position, own->reach))
            return ARRIVED;
    }
    return ABSENT;
}

static void examine(struct status *status, int64_t stall)
{
    const struct survey *survey = &status->survey;
    status->healthy = true;
    for (size_t i = 0; i < survey->count; i++) {
        const struct subject *subject = &survey->subjects[i];
        status->healthy &= subject->standing != STANDING_LIVE || !subject->silence;
        for (size_t j = 0; subject_has_answered(subject) && j < subject->group_count; j++)
            merge_record(status, &subject->groups[j]);
    }
    for (size_t i = 0; i < status->group_count; i++) {
        struct group_view *group = &status->groups[i];
        group->size = (int)(group->record->roster.left / sizeof(convoy_id));
        name_straggler(status, group);
        group->stuck = group->record->stalled >= stall;
        if (!group->stuck)
            continue;
        status->healthy = false;
        group->attendance = allocate((size_t)group->size, sizeof *group->attendance);
        for (int rank = 0; rank < group->size; rank++)
            group->attendance[rank] =
                attendance_of(survey_find(survey, group_view_id(group, rank)), group->record);
    }
    status_find_cycle(status, stall);
    status->healthy &= status->cycle_length == 0;
}

enum exit_code status_run(const struct options *options)
{
    struct status status = {0};
    convoy_status outcome = survey_take(&status.survey, options->address, NULL, options->timeout);
    if (outcome != CONVOY_OK)
        return report_failure(options, outcome);
    examine(&status, options->stall);
    if (options->json)
        status_print_json(&status);
    else if (options->prometheus)
        status_print_metrics(&status);
    else
        status_print(&status);
    for (size_t i = 0; i < status.group_count; i++)
        free(status.groups[i].attendance);
    free(status.groups);
    free(status.cycle);
    survey_free(&status.survey);
    return status.healthy ? EXIT_HEALTHY : EXIT_PROBLEM;
}
