/* The paths between a job's hosts: measured, judged and drawn. */
#ifndef CONVOY_CLI_PAIRS_H
#define CONVOY_CLI_PAIRS_H

#include "findings.h"
#include "survey.h"

/* The members that share a network and shared memory. */
struct host {
    char name[CONVOY_MAX_NAME];
    size_t member_count;
    const struct subject *first, *second; /* that stand for it; the second may be NULL */
};

/* A pair has at most one, the gravest. */
enum mark {
    MARK_NONE,
    MARK_SLOW_START, /* its latency stands out */
    MARK_NARROW,     /* its bandwidth does */
    MARK_DETOUR,     /* its path is worse than that of its like */
    MARK_STALLED,
    MARK_NO_PATH,
    MARK_NO_CONTROL,
    MARK_GONE,
    MARKS
};

struct pair {
    bool tested;               /* false within a host of one member, or if neither end answers */
    struct path_record record; /* its bandwidth is from the earlier host to the later */
    uint64_t bandwidth_back;   /* 0 within a host, or if only one end answers */
    enum mark mark;
    const struct pair *model; /* a good one of its like, if it is marked for standing out */
};

struct pairs {
    struct host *hosts;
    int host_count;
    struct pair *items;
};

static inline size_t pairs_count(const struct pairs *pairs)
{
    return (size_t)pairs->host_count * (size_t)(pairs->host_count + 1) / 2;
}

/* In either order. A host with itself is a pair too. */
static inline struct pair *pair_at(const struct pairs *pairs, int a, int b)
{
    return &pairs->items[(size_t)MAX(a, b) * (size_t)(MAX(a, b) + 1) / 2 + (size_t)MIN(a, b)];
}

static inline bool pair_works(const struct pair *pair)
{
    return pair->tested && pair->record.outcome == OUTCOME_WORKS;
}

static inline uint64_t pair_bandwidth(const struct pair *pair, bool is_back)
{
    return is_back && pair->bandwidth_back ? pair->bandwidth_back : pair->record.bandwidth;
}

static inline uint64_t pair_narrowest(const struct pair *pair)
{
    return MIN(pair_bandwidth(pair, false), pair_bandwidth(pair, true));
}

/* ---- measure.c ---- */

/* The survey outlives the pairs. */
void pairs_measure(struct pairs *pairs, const struct survey *survey, int64_t timeout);
void pairs_free(struct pairs *pairs);

/* ---- judge.c ---- */

void pairs_mark(struct pairs *pairs);

/* One finding covers all of a host's pairs that have the same mark. */
void pairs_explain(const struct pairs *pairs, struct findings *findings);

/* ---- matrix.c ---- */

void pairs_print(const struct pairs *pairs);
void pairs_print_json(const struct pairs *pairs);

#endif
