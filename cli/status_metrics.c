/* Prints a job's status in Prometheus's text format. */
#include "status.h"

#include "cli.h"

#include <inttypes.h>
#include <stdio.h>

/* Its samples must follow it together. */
static void declare(const char *prefix, const char *name, const char *type, const char *help)
{
    printf("# HELP convoy_%s%s %s\n# TYPE convoy_%s%s %s\n", prefix, name, help, prefix, name,
           type);
}

/* Members' text is printable ASCII by now, which a label escapes as JSON does. */
static void put_label(const char *key, const char *text)
{
    printf(",%s=\"", key);
    for (; *text; text++)
        fputs(text_json_byte(*text).text, stdout);
    putchar('"');
}

static void begin_member_sample(const char *prefix, const char *name, const struct subject *subject)
{
    printf("convoy_%s%s{member=\"%" PRIu64 "\"", prefix, name, subject->card.id);
    put_label("name", subject->card.name);
}

/* Names need not be unique. */
static void begin_group_sample(const char *name, const struct group_view *group)
{
    printf("convoy_group_%s{group_id=\"%" PRIu64 "\"", name, group->record->id);
    put_label("group", group->record->name);
}

static void end_sample(double value)
{
    printf("} %.15g\n", value);
}

static const struct {
    const char *name, *help;
} counters[] = {{"sent_messages_total", "Messages sent."},
                {"received_messages_total", "Messages received."},
                {"sent_bytes_total", "Bytes sent."},
                {"received_bytes_total", "Bytes received."},
                {"wait_seconds_total", "Time that the member has waited in calls."},
                {"collectives_total", "Collectives that have succeeded."}};

enum { GROUP_COUNTERS = COUNT_OF(counters), PEER_COUNTERS = GROUP_COUNTERS - 1 };

static double value_of(const convoy_counters *of, int counter)
{
    const double values[GROUP_COUNTERS] = {
        (double)of->messages_sent,  (double)of->messages_received, (double)of->bytes_sent,
        (double)of->bytes_received, clock_seconds(of->waited_ns),  (double)of->collectives};
    return values[counter];
}

static void print_members(const struct survey *survey)
{
    const struct subject *end = survey->subjects + survey->count;
    declare("member_", "up", "gauge", "Whether a member that counts as live has answered.");
    for (const struct subject *subject = survey->subjects; subject < end; subject++) {
        if (subject->standing != STANDING_LIVE)
            continue;
        begin_member_sample("member_", "up", subject);
        end_sample(subject_has_answered(subject));
    }
    for (int counter = 0; counter < PEER_COUNTERS; counter++) {
        declare("peer_", counters[counter].name, "counter", counters[counter].help);
        for (const struct subject *subject = survey->subjects; subject < end; subject++) {
            for (size_t i = 0; subject_has_answered(subject) && i < subject->link_count; i++) {
                begin_member_sample("peer_", counters[counter].name, subject);
                printf(",peer=\"%" PRIu64 "\"", subject->links[i].peer);
                end_sample(value_of(&subject->links[i].counters, counter));
            }
        }
    }
}

static void print_group_counter(const struct status *status, const struct group_view *group,
                                int counter)
{
    for (int rank = 0; rank < group->size; rank++) {
        const struct group_record *own = group_view_record(status, group, rank);
        if (!own)
            continue;
        begin_group_sample(counters[counter].name, group);
        printf(",rank=\"%d\",member=\"%" PRIu64 "\"", rank, group_view_id(group, rank));
        end_sample(value_of(&own->counters, counter));
    }
}

static void print_groups(const struct status *status)
{
    static const struct {
        const char *name, *help;
    } gauges[] = {{"size", "Members of the group."},
                  {"epoch", "Changes of its membership, each of which resets its counters."},
                  {"stuck", "Whether an operation has not moved for the time of --stall."}};
    const struct group_view *end = status->groups + status->group_count;
    for (size_t gauge = 0; gauge < COUNT_OF(gauges); gauge++) {
        declare("group_", gauges[gauge].name, "gauge", gauges[gauge].help);
        for (const struct group_view *group = status->groups; group < end; group++) {
            begin_group_sample(gauges[gauge].name, group);
            end_sample((double[]){group->size, (double)group->record->epoch, group->stuck}[gauge]);
        }
    }
    declare("group_", "straggler_lag_seconds", "gauge",
            "How much longer the others have waited than the rank for which they wait most.");
    for (const struct group_view *group = status->groups; group < end; group++) {
        if (group->straggler < 0)
            continue;
        begin_group_sample("straggler_lag_seconds", group);
        printf(",rank=\"%d\",member=\"%" PRIu64 "\"", group->straggler,
               group_view_id(group, group->straggler));
        end_sample(clock_seconds(group->lag));
    }
    for (int counter = 0; counter < GROUP_COUNTERS; counter++) {
        declare("group_", counters[counter].name, "counter", counters[counter].help);
        for (const struct group_view *group = status->groups; group < end; group++)
            print_group_counter(status, group, counter);
    }
}

void status_print_metrics(const struct status *status)
{
    declare("", "healthy", "gauge", "Whether all members answer, and none is stuck.");
    printf("convoy_healthy %d\n", status->healthy);
    declare("", "deadlocked_members", "gauge", "Members in a cycle of waits.");
    printf("convoy_deadlocked_members %zu\n", status->cycle_length);
    print_members(&status->survey);
    print_groups(status);
}
