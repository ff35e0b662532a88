/* Prints a job's status as JSON. */
#include "status.h"

#include "json.h"

static void print_rails_json(struct reader rails)
{
    json_open_array("rails");
    while (rails.left > 0 && !rails.failed) {
        struct rail_record rail;
        rail_record_get(&rails, &rail);
        json_open_object(NULL);
        json_text("path", path_names[rail.path]);
        json_text("device", rail.device);
        json_text("state", rail_states[rail.state]);
        json_number("bytes_per_second", (double)rail.speed);
        json_number("round_trip_seconds", clock_seconds(rail.round_trip));
        json_text("remark", rail.remark);
        json_close();
    }
    json_close();
}

static void print_counters_json(const convoy_counters *counters)
{
    json_count("bytes_sent", counters->bytes_sent);
    json_count("bytes_received", counters->bytes_received);
    json_count("messages_sent", counters->messages_sent);
    json_count("messages_received", counters->messages_received);
    json_number("waited_seconds", clock_seconds(counters->waited_ns));
}

static void print_member_json(const struct subject *subject)
{
    static const char *const standings[STANDING_COUNT] = {"live", "silent", "silent", "died",
                                                          "left"};
    json_open_object(NULL);
    json_id("id", subject->card.id);
    json_text("name", subject->card.name);
    json_text("address", subject->card.address);
    json_text("standing", standings[subject->standing]);
    if (subject_has_answered(subject)) {
        json_text("doing", subject->activity);
        json_count("operations", subject->operations);
        json_count("bytes_sent", subject->sent);
        json_count("bytes_received", subject->received);
        json_open_array("links");
        for (size_t i = 0; i < subject->link_count; i++) {
            json_open_object(NULL);
            json_id("peer", subject->links[i].peer);
            json_text("path", subject->links[i].path);
            print_counters_json(&subject->links[i].counters);
            print_rails_json(subject->links[i].rails);
            json_close();
        }
        json_close();
    } else if (subject->standing == STANDING_LIVE) {
        json_text("error", subject->silence);
    }
    json_close();
}

static void print_ranks_json(const char *key, const struct group_view *group, enum attendance which)
{
    json_open_array(key);
    for (int rank = 0; group->stuck && rank < group->size; rank++)
        if (group->attendance[rank] == which)
            json_count(NULL, (uint64_t)rank);
    json_close();
}

static void print_group_json(const struct status *status, const struct group_view *group)
{
    json_open_object(NULL);
    json_text("name", group->record->name);
    json_count("epoch", group->record->epoch);
    json_open_array("members");
    for (int rank = 0; rank < group->size; rank++)
        json_id(NULL, group_view_id(group, rank));
    json_close();
    json_text("operation", group->record->operation.text);
    json_number("waited_seconds", clock_seconds(group->record->stalled));
    json_text("broken", group->fault);
    json_bool("stuck", group->stuck);
    print_ranks_json("absent_ranks", group, ABSENT);
    print_ranks_json("unknown_ranks", group, UNKNOWN);
    json_open_array("counters");
    for (int rank = 0; rank < group->size; rank++) {
        const struct group_record *own = group_view_record(status, group, rank);
        if (!own)
            continue;
        json_open_object(NULL);
        json_count("rank", (uint64_t)rank);
        json_count("collectives", own->counters.collectives);
        print_counters_json(&own->counters);
        json_close();
    }
    json_close();
    if (group->straggler >= 0) {
        json_open_object("straggler");
        json_count("rank", (uint64_t)group->straggler);
        json_number("lag_seconds", clock_seconds(group->lag));
        json_close();
    } else {
        json_text("straggler", NULL);
    }
    json_close();
}

static void print_cycle_json(const struct status *status)
{
    json_open_array("cycle");
    for (const struct cycle_step *step = status->cycle; step < status->cycle + status->cycle_length;
         step++) {
        json_open_object(NULL);
        json_id("member", step->waiter->card.id);
        json_id("waits_for", step->awaited->card.id);
        json_text("operation", step->wait->operation);
        json_number("waited_seconds", clock_seconds(step->waiter->blocked));
        json_close();
    }
    json_close();
}

void status_print_json(const struct status *status)
{
    json_begin("status");
    json_bool("healthy", status->healthy);
    json_text("job", job_name(&status->survey.job).text);
    json_number("age_seconds", clock_seconds(status->survey.age));
    json_open_array("members");
    for (size_t i = 0; i < status->survey.count; i++)
        print_member_json(&status->survey.subjects[i]);
    json_close();
    json_open_array("groups");
    for (size_t i = 0; i < status->group_count; i++)
        print_group_json(status, &status->groups[i]);
    json_close();
    print_cycle_json(status);
    json_end();
}
