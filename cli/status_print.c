/* Prints a job's status, for people. Members' text was escaped when it was read. */
#include "status.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LOSSES_SHOWN = 8, ABSENTEES_SHOWN = 16 };

struct words job_name(const struct job *job)
{
    struct words name = {""};
    for (size_t i = 0; i < 6; i++)
        text_append(name.text, sizeof name.text, "%02x", job->id[i]);
    return name;
}

/* Such as "3 shm, 1 tcp". */
static struct words count_paths(const struct subject *subject)
{
    struct words paths = {""};
    for (size_t path = 0; path < PATH_COUNT; path++) {
        size_t count = 0;
        for (size_t i = 0; i < subject->link_count; i++)
            count += strcmp(subject->links[i].path, path_names[path]) == 0;
        if (count > 0)
            text_append(paths.text, sizeof paths.text, "%s%zu %s", paths.text[0] ? ", " : "", count,
                        path_names[path]);
    }
    return paths.text[0] ? paths : (struct words){"none"};
}

static void print_doing(const struct subject *subject)
{
    if (!subject)
        puts("is not known yet");
    else if (subject->standing != STANDING_LIVE)
        puts(standing_text(subject->standing));
    else if (subject->silence)
        printf("does not answer at %s: %s\n", subject->card.address, subject->silence);
    else
        puts(subject->activity);
}

static void print_members(const struct survey *survey)
{
    int id_width = 6, name_width = 4, paths_width = 5;
    for (size_t i = 0; i < survey->count; i++) {
        const struct subject *subject = &survey->subjects[i];
        if (subject->standing != STANDING_LIVE)
            continue;
        id_width = MAX(id_width, snprintf(NULL, 0, "%" PRIu64, subject->card.id));
        name_width = MAX(name_width, (int)strlen(subject->card.name));
        paths_width = MAX(paths_width, (int)strlen(count_paths(subject).text));
    }
    printf("\n%*s  %-*s  %8s  %8s  %-*s  DOING\n", id_width, "MEMBER", name_width, "NAME", "SENT",
           "RECEIVED", paths_width, "LINKS");
    for (size_t i = 0; i < survey->count; i++) {
        const struct subject *subject = &survey->subjects[i];
        if (subject->standing != STANDING_LIVE)
            continue;
        bool known = !subject->silence;
        printf("%*" PRIu64 "  %-*s  %8s  %8s  %-*s  ", id_width, subject->card.id, name_width,
               subject->card.name, known ? format_bytes((double)subject->sent).text : "?",
               known ? format_bytes((double)subject->received).text : "?", paths_width,
               known ? count_paths(subject).text : "?");
        print_doing(subject);
    }
}

const char *const rail_states[RAIL_STATES] = {[RAIL_IN_USE] = "in use",
                                              [RAIL_IN_RESERVE] = "in reserve",
                                              [RAIL_OPENING] = "opening",
                                              [RAIL_DOWN] = "down",
                                              [RAIL_HELD_OFF] = "held off"};

/* A member's rails that have a device and a state in common. */
struct bundle {
    struct rail_record first;
    convoy_id peer;
    size_t count;
    uint64_t slowest, fastest; /* of those that have been measured */
};

static size_t gather_bundles(const struct subject *subject, struct bundle **bundles)
{
    size_t count = 0;
    for (size_t i = 0; i < subject->link_count; i++) {
        for (struct reader rails = subject->links[i].rails; rails.left > 0 && !rails.failed;) {
            struct rail_record rail;
            size_t at = 0;
            rail_record_get(&rails, &rail);
            while (at < count && ((*bundles)[at].first.state != rail.state ||
                                  (*bundles)[at].first.path != rail.path ||
                                  strcmp((*bundles)[at].first.device, rail.device) != 0))
                at++;
            if (at == count) {
                *bundles = grow(*bundles, count++, sizeof **bundles);
                (*bundles)[at] = (struct bundle){rail, subject->links[i].peer, 0, UINT64_MAX, 0};
            }
            struct bundle *bundle = &(*bundles)[at];
            bundle->count++;
            bundle->slowest = rail.speed ? MIN(bundle->slowest, rail.speed) : bundle->slowest;
            bundle->fastest = MAX(bundle->fastest, rail.speed);
        }
    }
    return count;
}

static void print_bundle(convoy_id member, const struct bundle *bundle)
{
    const struct rail_record *rail = &bundle->first;
    struct words peers = format_count(bundle->count, "member"), speed = {""};
    if (bundle->count == 1)
        text_format(peers.text, sizeof peers.text, "member %" PRIu64, bundle->peer);
    if (bundle->slowest < bundle->fastest)
        text_format(speed.text, sizeof speed.text, "%s to ",
                    format_bytes((double)bundle->slowest).text);
    text_append(speed.text, sizeof speed.text, "%s",
                bundle->fastest ? format_bytes((double)bundle->fastest).text : "-");
    text_append(speed.text, sizeof speed.text, "%s", bundle->fastest ? "/s" : "");
    printf("%6" PRIu64 "  %-4s  %-12s  %-11s  %-10s  %s\n", member, path_names[rail->path],
           rail->device[0] ? rail->device : "-", peers.text, rail_states[rail->state],
           rail->remark[0] ? rail->remark : speed.text);
}

static void print_rails(const struct survey *survey)
{
    bool has_heading = false;
    for (size_t i = 0; i < survey->count; i++) {
        struct bundle *bundles = NULL;
        size_t count = gather_bundles(&survey->subjects[i], &bundles);
        if (count > 0 && !has_heading)
            printf("\n%6s  %-4s  %-12s  %-11s  %-10s  %s\n", "MEMBER", "RAIL", "DEVICE", "TO",
                   "STATE", "SPEED");
        has_heading |= count > 0;
        for (size_t j = 0; j < count; j++)
            print_bundle(survey->subjects[i].card.id, &bundles[j]);
        free(bundles);
    }
}

static void print_losses(const struct survey *survey)
{
    size_t count = 0;
    for (size_t i = survey->count; i-- > 0;) {
        const struct subject *subject = &survey->subjects[i];
        if (subject->standing == STANDING_LIVE || subject->standing == STANDING_LEFT ||
            ++count > LOSSES_SHOWN)
            continue;
        printf("%slost: member %" PRIu64 " (%s) ", count == 1 ? "\n" : "", subject->card.id,
               subject->card.name);
        print_doing(subject);
    }
    if (count > LOSSES_SHOWN)
        printf("lost: %zu more; --json lists all\n", count - LOSSES_SHOWN);
}

static const char *name_of(const struct group_view *group)
{
    return group->record->name[0] ? group->record->name : "(unnamed)";
}

static void print_groups(const struct status *status)
{
    int width = 5;
    for (size_t i = 0; i < status->group_count; i++)
        width = MAX(width, (int)strlen(name_of(&status->groups[i])));
    printf("\n%-*s  %5s  %5s  STATE\n", width, "GROUP", "SIZE", "EPOCH");
    for (size_t i = 0; i < status->group_count; i++) {
        const struct group_view *group = &status->groups[i];
        const struct group_record *record = group->record;
        printf("%-*s  %5d  %5" PRIu64 "  ", width, name_of(group), group->size, record->epoch);
        if (record->operation.text[0])
            printf("%s %s", group->stuck ? "stuck in" : "in", record->operation.text);
        else
            fputs("between collectives", stdout);
        if (group->fault)
            printf("; broken until its next commit: %s", group->fault);
        putchar('\n');
    }
}

/* Some rank is always the last. One whose lag is within the noise of the others' waits is no news.
 */
static void print_straggler(const struct status *status, const struct group_view *group)
{
    const struct group_record *own =
        group->straggler < 0 ? NULL : group_view_record(status, group, group->straggler);
    if (!own || group->lag < MAX(100 * MILLISECOND, own->counters.waited_ns / 2))
        return;
    convoy_id id = group_view_id(group, group->straggler);
    printf("straggler: rank %d (member %" PRIu64
           ", %s) of group %s; the others have waited %s longer\n",
           group->straggler, id, survey_find(&status->survey, id)->card.name, name_of(group),
           format_duration(group->lag).text);
}

static bool is_missing(const void *group, int rank)
{
    return ((const struct group_view *)group)->attendance[rank] != ARRIVED;
}

static void print_stall(const struct survey *survey, const struct group_view *group)
{
    char ranks[1024];
    int count = text_ranges(ranks, sizeof ranks, group->size, is_missing, group), shown = 0;
    printf("\nstuck: group %s has waited %s in %s", name_of(group),
           format_duration(group->record->stalled).text, group->record->operation.text);
    if (count == 0)
        puts(", though all ranks have arrived; try convoy doctor on this address");
    else
        printf(" for rank%s %s\n", count == 1 ? "" : "s", ranks);
    for (int rank = 0; rank < group->size && shown < ABSENTEES_SHOWN; rank++) {
        if (!is_missing(group, rank))
            continue;
        convoy_id id = group_view_id(group, rank);
        const struct subject *subject = survey_find(survey, id);
        printf("  rank %d (member %" PRIu64 ", %s) ", rank, id,
               subject ? subject->card.name : "unknown");
        print_doing(subject);
        shown++;
    }
    if (shown < count)
        printf("  and %d more\n", count - shown);
}

static void print_cycle(const struct status *status)
{
    printf("\ndeadlock: %s\n", status->cycle_length > 1 ? "these members wait for each other"
                                                        : "this member waits for itself");
    for (size_t i = 0; i < status->cycle_length; i++) {
        const struct cycle_step *step = &status->cycle[i];
        printf("  member %" PRIu64 " (%s) has waited %s for member %" PRIu64 " in %s\n",
               step->waiter->card.id, step->waiter->card.name,
               format_duration(step->waiter->blocked).text, step->awaited->card.id,
               step->wait->operation);
    }
}

void status_print(const struct status *status)
{
    const struct survey *survey = &status->survey;
    printf("job %s", job_name(&survey->job).text);
    if (survey->age > 0)
        printf(", %s old", format_duration(survey->age).text);
    printf(": %s", format_count(survey->live_count, "member").text);
    if (survey->count > survey->live_count)
        printf(", and %zu gone", survey->count - survey->live_count);
    putchar('\n');
    print_members(survey);
    print_rails(survey);
    print_losses(survey);
    if (status->group_count > 0)
        print_groups(status);
    for (size_t i = 0; i < status->group_count; i++)
        print_straggler(status, &status->groups[i]);
    for (size_t i = 0; i < status->group_count; i++)
        if (status->groups[i].stuck)
            print_stall(survey, &status->groups[i]);
    if (status->cycle_length > 0)
        print_cycle(status);
}
