/* Has one member of each host measure its path to one of every other.
 *
 * All paths are opened at once, so that those that fail share one timeout. The rest are measured in
 * rounds, in which a host is in one pair at most, and then in the other direction. */
#include "pairs.h"

#include <stdlib.h>
#include <string.h>

struct round {
    struct query *queries;
    struct pair **pairs;
    size_t count;
    bool goes_back;
};

static bool share_host(const struct card *a, const struct card *b)
{
    return a->network == b->network && a->memory == b->memory;
}

/* A member's name is "host:pid" unless it has chosen one. */
static void name_host(struct host *host)
{
    text_copy(host->name, sizeof host->name, host->first->card.name);
    char *colon = strrchr(host->name, ':');
    if (colon && colon > host->name && colon[1 + strspn(colon + 1, "0123456789")] == '\0')
        *colon = '\0';
}

static void add_member(struct pairs *pairs, const struct subject *subject)
{
    int index = 0;
    while (index < pairs->host_count &&
           !share_host(&pairs->hosts[index].first->card, &subject->card))
        index++;
    if (index == pairs->host_count)
        pairs->hosts = grow(pairs->hosts, (size_t)pairs->host_count++, sizeof *pairs->hosts);
    struct host *host = &pairs->hosts[index];
    host->member_count++;
    if (!host->first || (host->first->silence && !subject->silence)) {
        host->first = subject;
        name_host(host);
    } else if (!host->second && !subject->silence) {
        host->second = subject;
    }
}

/* Either end can be asked, so a host that is out of the doctor's reach still gets its row. */
static void add_query(struct round *round, const struct pairs *pairs, int a, int b,
                      int64_t patience, bool measures)
{
    const struct subject *asked = pairs->hosts[a].first;
    const struct subject *other = a == b ? pairs->hosts[a].second : pairs->hosts[b].first;
    if (asked->silence && other) {
        other = asked;
        asked = pairs->hosts[b].first;
    }
    if (asked->silence || !other)
        return;
    round->queries = grow(round->queries, round->count, sizeof *round->queries);
    round->pairs = grow(round->pairs, round->count, sizeof(struct pair *));
    round->pairs[round->count] = pair_at(pairs, a, b);
    struct query *query = &round->queries[round->count++];
    query->endpoints[0] = asked->endpoint;
    query->endpoint_count = 1;
    query->thinking_time = patience;
    put_u8(&query->question, QUESTION_PATH);
    put_u64(&query->question, other->card.id);
    put_u64(&query->question, (uint64_t)patience);
    put_u8(&query->question, measures);
}

/* Noise only ever slows a measurement, so the better of two is the truer. */
static void take_result(struct pair *pair, const struct query *query, bool is_back)
{
    struct path_record record;
    struct reader answer = reader_of(query->answer.data, query->answer.size);
    path_record_get(&answer, &record);
    if (answer.failed) {
        record = (struct path_record){.outcome = OUTCOME_PEER_GONE};
        text_format(record.remark, sizeof record.remark, "a member has stopped answering: %s",
                    query->status == CONVOY_OK ? "its answer is malformed" : query->error);
    } else if (is_back && record.outcome == OUTCOME_WORKS) {
        pair->record.latency = MIN(record.latency, pair->record.latency);
        pair->bandwidth_back = MAX(record.bandwidth, pair->bandwidth_back);
        return;
    } else if (record.latency > 0 && pair->record.latency > 0) {
        record.latency = MIN(record.latency, pair->record.latency);
        record.bandwidth = MAX(record.bandwidth, pair->record.bandwidth);
    }
    pair->record = record;
    pair->tested = true;
}

static void run_round(struct round *round, const struct job *job, int64_t timeout)
{
    queries_run(job, round->queries, round->count, timeout, false);
    for (size_t i = 0; i < round->count; i++)
        take_result(round->pairs[i], &round->queries[i], round->goes_back);
    queries_free(round->queries, round->count);
    free((void *)round->pairs);
}

/* False once nothing is due. A host that keeps failing is left out, as each round would wait for it
 * until the timeout. */
static bool measure_some(struct pairs *pairs, bool *due, const struct job *job, int64_t timeout)
{
    struct round round = {0}, back = {.goes_back = true};
    int *partners = allocate((size_t)pairs->host_count, sizeof *partners); /* later hosts, or 0 */
    bool *busy = allocate((size_t)pairs->host_count, sizeof *busy);
    for (int a = 0; a < pairs->host_count; a++) {
        int failures = 0;
        for (int b = 0; b < pairs->host_count; b++) {
            const struct path_record *record = &pair_at(pairs, a, b)->record;
            failures += record->outcome == OUTCOME_STALLED || record->outcome == OUTCOME_PEER_GONE;
        }
        busy[a] = failures >= 3;
    }
    for (int a = 0; a < pairs->host_count; a++) {
        for (int b = a; b < pairs->host_count && !busy[a]; b++) {
            size_t index = (size_t)(pair_at(pairs, a, b) - pairs->items);
            if (!due[index] || busy[b])
                continue;
            add_query(&round, pairs, a, b, timeout, true);
            busy[a] = busy[b] = true;
            partners[a] = b > a ? b : 0;
            due[index] = false;
        }
    }
    free(busy);
    run_round(&round, job, timeout);
    for (int a = 0; a < pairs->host_count; a++) {
        int b = partners[a];
        if (b && pair_works(pair_at(pairs, a, b)) && !pairs->hosts[a].first->silence &&
            !pairs->hosts[b].first->silence)
            add_query(&back, pairs, b, a, timeout, true);
    }
    free(partners);
    run_round(&back, job, timeout);
    return round.count > 0;
}

void pairs_measure(struct pairs *pairs, const struct survey *survey, int64_t timeout)
{
    *pairs = (struct pairs){0};
    for (size_t i = 0; i < survey->count; i++)
        if (survey->subjects[i].standing == STANDING_LIVE)
            add_member(pairs, &survey->subjects[i]);
    pairs->items = allocate(pairs_count(pairs), sizeof *pairs->items);

    struct round opening = {0};
    for (int a = 0; a < pairs->host_count; a++)
        for (int b = a; b < pairs->host_count; b++)
            add_query(&opening, pairs, a, b, timeout, false);
    run_round(&opening, &survey->job, timeout);

    /* What stands out is measured again, with less going on beside it. */
    bool *due = allocate(pairs_count(pairs), sizeof *due);
    for (int pass = 0; pass < 3; pass++) {
        for (size_t i = 0; i < pairs_count(pairs); i++) {
            const struct pair *pair = &pairs->items[i];
            due[i] = pair_works(pair) &&
                     (pass == 0 || pair->mark == MARK_SLOW_START || pair->mark == MARK_NARROW);
        }
        while (measure_some(pairs, due, &survey->job, timeout))
            continue;
        pairs_mark(pairs);
    }
    free(due);
}

void pairs_free(struct pairs *pairs)
{
    free(pairs->hosts);
    free(pairs->items);
}
