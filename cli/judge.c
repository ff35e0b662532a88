/* Finds the pairs that fail or stand out, and the hosts that they have in common.
 *
 * A pair is compared with a model: the pair a quarter of the way down from the best of its like.
 * The median would not do, since one bad host of four spoils half the pairs. */
#include "pairs.h"

#include <stdlib.h>
#include <string.h>

enum { LATENCY_FACTOR = 3, BANDWIDTH_FACTOR = 2, FINDINGS_PER_MARK = 8 };

static size_t rank_of_path(const struct pair *pair)
{
    size_t path = 0;
    while (path < PATH_COUNT && strcmp(pair->record.path, path_names[path]) != 0)
        path++;
    return path;
}

/* More is worse. */
static double cost_of(const struct pair *pair, enum mark mark)
{
    return mark == MARK_DETOUR   ? (double)rank_of_path(pair)
           : mark == MARK_NARROW ? 1 / (double)MAX(pair_narrowest(pair), 1)
                                 : (double)pair->record.latency;
}

static int compare_costs(const void *left, const void *right, void *mark)
{
    double a = cost_of(*(struct pair *const *)left, *(enum mark *)mark);
    double b = cost_of(*(struct pair *const *)right, *(enum mark *)mark);
    return (a > b) - (a < b);
}

static void mark_outliers(struct pair **like, size_t count, enum mark mark, double factor)
{
    qsort_r((void *)like, count, sizeof(struct pair *), compare_costs, &mark);
    for (size_t i = 0; i < count; i++) {
        const struct pair *model = like[count / 4];
        if (cost_of(like[i], mark) > factor * cost_of(model, mark)) {
            like[i]->mark = mark;
            like[i]->model = model;
        }
    }
}

/* The working pairs within hosts or between them: the measured ones on `path`, or with PATH_COUNT
 * all. */
static size_t gather_like(const struct pairs *pairs, bool within, size_t path, struct pair **like)
{
    size_t count = 0;
    for (int a = 0; a < pairs->host_count; a++) {
        for (int b = a; b < pairs->host_count; b++) {
            struct pair *pair = pair_at(pairs, a, b);
            if ((a == b) == within && pair_works(pair) &&
                (path == PATH_COUNT || (rank_of_path(pair) == path && pair->record.latency > 0)))
                like[count++] = pair;
        }
    }
    return count;
}

void pairs_mark(struct pairs *pairs)
{
    static const enum mark by_outcome[OUTCOMES] = {[OUTCOME_PEER_GONE] = MARK_GONE,
                                                   [OUTCOME_NO_CONTROL] = MARK_NO_CONTROL,
                                                   [OUTCOME_NO_PATH] = MARK_NO_PATH,
                                                   [OUTCOME_STALLED] = MARK_STALLED};
    for (size_t i = 0; i < pairs_count(pairs); i++) {
        pairs->items[i].mark = by_outcome[pairs->items[i].record.outcome];
        pairs->items[i].model = NULL;
    }
    struct pair **like = allocate(pairs_count(pairs), sizeof(struct pair *));
    for (int within = 0; within < 2; within++) {
        for (size_t path = 0; path < PATH_COUNT; path++) {
            size_t count = gather_like(pairs, within, path, like);
            mark_outliers(like, count, MARK_SLOW_START, LATENCY_FACTOR);
            mark_outliers(like, count, MARK_NARROW, BANDWIDTH_FACTOR);
        }
        mark_outliers(like, gather_like(pairs, within, PATH_COUNT, like), MARK_DETOUR, 1);
    }
    free((void *)like);
    /* If all hosts have lost their best path, none stands out. */
    for (size_t i = 0; i < pairs_count(pairs); i++)
        if (pair_works(&pairs->items[i]) && pairs->items[i].record.fell_back)
            pairs->items[i].mark = MARK_DETOUR;
}

/* A host's pairs that have one mark, and that no finding has covered yet. */
struct row {
    const struct pairs *pairs;
    const bool *covered; /* by host */
    int host;
    enum mark mark;
};

static bool is_in_row(const void *argument, int other)
{
    const struct row *row = argument;
    return !row->covered[row->host] && !row->covered[other] &&
           pair_at(row->pairs, row->host, other)->mark == row->mark;
}

static int row_size(const struct row *row)
{
    int size = 0;
    for (int other = 0; other < row->pairs->host_count; other++)
        size += is_in_row(row, other);
    return size;
}

static bool is_lopsided(const struct pair *pair)
{
    return MAX(pair->record.bandwidth, pair->bandwidth_back) >
           BANDWIDTH_FACTOR * pair_narrowest(pair);
}

static void describe_example(const struct pair *pair, char *text, size_t size)
{
    const struct path_record *own = &pair->record;
    const struct path_record *model = pair->model ? &pair->model->record : NULL;
    text[0] = '\0';
    if (model && pair->mark == MARK_SLOW_START)
        text_format(text, size, ": %s, where others take %s", format_duration(own->latency).text,
                    format_duration(model->latency).text);
    else if (model && pair->mark == MARK_NARROW)
        text_format(text, size, ": %s/s%s, where others get %s/s",
                    format_bytes((double)pair_narrowest(pair)).text,
                    is_lopsided(pair) ? " in one direction" : "",
                    format_bytes((double)pair_narrowest(pair->model)).text);
    else if (pair->mark == MARK_DETOUR)
        text_format(text, size, ": it uses %s, having passed over %s", own->path, own->remark);
    else if (own->remark[0] && pair->mark != MARK_STALLED)
        text_format(text, size, ": %s", own->remark);
}

static const struct {
    enum level level;
    const char *topic, *complaint, *remedy;
} verdicts[MARKS] = {
    [MARK_SLOW_START] = {LEVEL_WARNING, "latency", "has a high latency",
                         "Look for other load on its cores, for power saving, and for a longer "
                         "route: another switch, zone or placement group."},
    [MARK_NARROW] = {LEVEL_WARNING, "bandwidth", "has a low bandwidth",
                     "Check its link's rate and error counters (ethtool, ibstat), its cable and "
                     "PCIe slot, and whether other traffic or a rate limit shares the link."},
    [MARK_DETOUR] = {LEVEL_WARNING, "path", "falls back to a slower path",
                     "Run convoy doctor alone on that host. Check its ports, and that no firewall "
                     "or security group drops the fabric's traffic."},
    [MARK_STALLED] = {LEVEL_ERROR, "path", "has a path that stops carrying data",
                      "Look for packet loss and for an MTU that differs along the route. On the "
                      "mpi path, the job may only be outside Convoy's calls."},
    [MARK_NO_PATH] =
        {LEVEL_ERROR, "path", "has a control connection but no data path",
         "Let the hosts reach each other on all TCP ports, or open a range and give "
         "it as CONVOY_PORT_RANGE. Check the MTU, CONVOY_PATHS and CONVOY_INTERFACES."},
    [MARK_NO_CONTROL] = {LEVEL_ERROR, "control", "has no connection",
                         "Check routes, firewalls and security groups: each host must reach the "
                         "other's TCP ports, in both directions. CONVOY_PORT_RANGE narrows the "
                         "ports, and CONVOY_INTERFACES chooses the network."},
    [MARK_GONE] = {LEVEL_ERROR, "member", "could not be measured",
                   "See convoy status for who is left, and run the doctor again."},
};

static void explain_row(const struct row *row, struct findings *findings)
{
    const struct pairs *pairs = row->pairs;
    char numbers[256], whom[320], example[ERROR_TEXT_SIZE + 64];
    int count = text_ranges(numbers, sizeof numbers, pairs->host_count, is_in_row, row), first = 0;
    while (!is_in_row(row, first))
        first++;
    if (count > 1)
        text_format(whom, sizeof whom, "to hosts %s", numbers);
    else if (first == row->host)
        text_copy(whom, sizeof whom, "between its own members");
    else
        text_format(whom, sizeof whom, "to host %d (%s)", first, pairs->hosts[first].name);
    describe_example(pair_at(pairs, row->host, first), example, sizeof example);
    findings_add(findings, verdicts[row->mark].level, verdicts[row->mark].topic,
                 verdicts[row->mark].remedy, "host %d (%s) %s %s%s", row->host,
                 pairs->hosts[row->host].name, verdicts[row->mark].complaint, whom, example);
}

/* The host with the most marked pairs is the likeliest cause of them. */
static void explain_mark(const struct pairs *pairs, enum mark mark, struct findings *findings)
{
    bool *covered = allocate((size_t)pairs->host_count, sizeof *covered);
    for (int told = 0;; told++) {
        struct row worst = {pairs, covered, 0, mark};
        int most = 0, hosts = 0;
        for (struct row row = worst; row.host < pairs->host_count; row.host++) {
            int size = row_size(&row);
            hosts += size > 0;
            if (size > most) {
                most = size;
                worst = row;
            }
        }
        if (most > 0 && told == FINDINGS_PER_MARK)
            findings_add(findings, verdicts[mark].level, verdicts[mark].topic,
                         "See the matrix; --json has each pair.",
                         "each of %d more hosts %s to some other", hosts, verdicts[mark].complaint);
        if (most == 0 || told == FINDINGS_PER_MARK)
            break;
        explain_row(&worst, findings);
        covered[worst.host] = true;
    }
    free(covered);
}

void pairs_explain(const struct pairs *pairs, struct findings *findings)
{
    for (int mark = MARKS - 1; mark > MARK_NONE; mark--)
        explain_mark(pairs, (enum mark)mark, findings);
}
