/* Gets a job's directory from any one member, and then each member's state from itself. So one that
 * is frozen or out of reach costs a timeout, and hides nobody else. */
#include "survey.h"

#include "base/host.h"
#include "cli.h"
#include "control/address_file.h"

#include <stdlib.h>
#include <string.h>

struct doors {
    struct query *queries;
    size_t count;
};

/* Each address is dialled at once, since the first may be that of a frozen member. */
static convoy_status add_doors(struct doors *doors, const char *list)
{
    const char *entry = list;
    do {
        char host[HOST_SIZE];
        const char *error = "";
        int port;
        size_t length = strcspn(entry, ",");
        if (!settings_split_address(entry, length, host, &port) || port == 0)
            return fail(CONVOY_ERR_ARGUMENT,
                        "the address is %s, but must be HOST:PORT[,HOST:PORT...] or file:PATH",
                        text_quote(list).text);
        doors->queries = grow(doors->queries, doors->count, sizeof *doors->queries);
        struct query *query = &doors->queries[doors->count++];
        put_u8(&query->question, QUESTION_DIRECTORY);
        query->endpoint_count = net_resolve(host, port, query->endpoints, &error);
        if (query->endpoint_count == 0) {
            query->status = CONVOY_ERR_TIMEOUT;
            text_copy(query->error, sizeof query->error, error);
        }
        entry += length;
    } while (*entry++);
    return CONVOY_OK;
}

static convoy_status find_doors(struct doors *doors, struct job *job, const char *address,
                                const char *secret)
{
    const char *path = control_file_of(address);
    if (path) {
        struct address_file file = {0};
        convoy_status status = address_file_read(path, &file);
        *job = file.job;
        for (int i = 0; i < file.count && status == CONVOY_OK; i++)
            status = add_doors(doors, file.members[i]);
        return status;
    }
    handshake_derive_key(job->key, secret);
    convoy_status status = add_doors(doors, address);
    if (status == CONVOY_OK && !secret[0])
        return fail(CONVOY_ERR_DENIED, "an address needs the job's secret in CONVOY_SECRET; or "
                                       "give file:PATH of its address file");
    return status;
}

static int compare_subjects(const void *left, const void *right)
{
    convoy_id a = ((const struct subject *)left)->card.id;
    convoy_id b = ((const struct subject *)right)->card.id;
    return (a > b) - (a < b);
}

/* The same as a joiner gets: see control/admit.c. */
static convoy_status read_directory(struct survey *survey, struct reader answer)
{
    get_bytes(&answer, survey->job.id, JOB_ID_SIZE);
    survey->age = (int64_t)(get_u64(&answer) & INT64_MAX);
    get_span(&answer, 2 * sizeof(convoy_id));
    while (answer.left > 0 && !answer.failed) {
        struct subject subject = {0};
        struct wish wish;
        news_get(&answer, &subject.card, &subject.standing, &wish);
        if (!subject.card.address[0])
            continue;
        survey->subjects = grow(survey->subjects, survey->count, sizeof subject);
        survey->subjects[survey->count++] = subject;
        survey->live_count += subject.standing == STANDING_LIVE;
        if (subject.card.is_anchor)
            survey->age = 0;
    }
    if (answer.failed || survey->live_count == 0) {
        free(survey->subjects);
        return fail(CONVOY_ERR_UNSUPPORTED, "the job's list of members is malformed");
    }
    qsort(survey->subjects, survey->count, sizeof *survey->subjects, compare_subjects);
    return CONVOY_OK;
}

static convoy_status knock(struct survey *survey, const struct doors *doors, const char *address,
                           int64_t timeout)
{
    queries_run(&survey->job, doors->queries, doors->count, timeout, true);
    struct query failed = {.status = CONVOY_ERR_TIMEOUT, .error = "it lists no member"};
    for (size_t i = 0; i < doors->count; i++) {
        const struct query *query = &doors->queries[i];
        if (query->status == CONVOY_OK)
            return read_directory(survey, reader_of(query->answer.data, query->answer.size));
        if (i == 0 || query->status == CONVOY_ERR_DENIED)
            failed = *query;
    }
    return fail(failed.status, "%s at %s: %s",
                failed.status == CONVOY_ERR_DENIED ? "refused" : "no job answers",
                text_quote(address).text, failed.error);
}

static bool read_state(struct subject *subject, struct reader answer)
{
    convoy_id id = get_u64(&answer);
    get_text(&answer, subject->activity, sizeof subject->activity);
    subject->operations = get_u64(&answer);
    subject->crowded = get_u8(&answer);
    struct reader links = get_block(&answer), groups = get_block(&answer);
    while (links.left > 0 && !links.failed) {
        subject->links = grow(subject->links, subject->link_count, sizeof *subject->links);
        struct link_record *link = &subject->links[subject->link_count++];
        link_record_get(&links, link);
        subject->sent += link->counters.bytes_sent;
        subject->received += link->counters.bytes_received;
    }
    while (groups.left > 0 && !groups.failed) {
        subject->groups = grow(subject->groups, subject->group_count, sizeof *subject->groups);
        group_record_get(&groups, &subject->groups[subject->group_count++]);
    }
    subject->blocked = (int64_t)(get_u64(&answer) & INT64_MAX);
    subject->needs_all = get_u8(&answer);
    struct reader waits = get_block(&answer);
    while (waits.left > 0 && !waits.failed) {
        subject->waits = grow(subject->waits, subject->wait_count, sizeof *subject->waits);
        wait_record_get(&waits, &subject->waits[subject->wait_count++]);
    }
    return id == subject->card.id && !answer.failed && !links.failed && !groups.failed &&
           !waits.failed;
}

static void ask_members(struct survey *survey, const struct settings *settings, int64_t timeout)
{
    struct host_marks marks = {0};
    host_open_marks(&marks);
    struct card self = {.network = marks.of[HOST_NETWORK]};
    host_close_marks(&marks);
    survey->queries = allocate(survey->count, sizeof *survey->queries);
    for (size_t i = 0; i < survey->count; i++) {
        struct query *query = &survey->queries[i];
        put_u8(&query->question, QUESTION_STATE);
        if (survey->subjects[i].standing == STANDING_LIVE)
            query->endpoint_count =
                net_candidates(settings, &self, &survey->subjects[i].card, query->endpoints);
    }
    queries_run(&survey->job, survey->queries, survey->count, timeout, false);
    for (size_t i = 0; i < survey->count; i++) {
        const struct query *query = &survey->queries[i];
        struct subject *subject = &survey->subjects[i];
        subject->endpoint = query->endpoints[query->answered_by];
        if (query->status != CONVOY_OK)
            subject->silence = query->error;
        else if (!read_state(subject, reader_of(query->answer.data, query->answer.size)))
            subject->silence = "another member answers at its address";
    }
}

convoy_status survey_take(struct survey *survey, const char *address, const char *secret,
                          int64_t timeout)
{
    struct settings settings;
    struct doors doors = {0};
    *survey = (struct survey){0};
    convoy_status status = settings_load(&settings, NULL);
    if (status == CONVOY_OK)
        status = handshake_prepare();
    if (status == CONVOY_OK)
        status = find_doors(&doors, &survey->job, address, secret ? secret : settings.secret);
    if (status == CONVOY_OK)
        status = knock(survey, &doors, address, timeout);
    queries_free(doors.queries, doors.count);
    if (status == CONVOY_OK)
        ask_members(survey, &settings, timeout);
    return status;
}

void survey_free(struct survey *survey)
{
    for (size_t i = 0; i < survey->count; i++) {
        free(survey->subjects[i].links);
        free(survey->subjects[i].groups);
        free(survey->subjects[i].waits);
    }
    queries_free(survey->queries, survey->count);
    free(survey->subjects);
}

const struct subject *survey_find(const struct survey *survey, convoy_id id)
{
    return bsearch(&(struct subject){.card.id = id}, survey->subjects, survey->count,
                   sizeof *survey->subjects, compare_subjects);
}
