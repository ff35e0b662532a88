/* Cases for reduce, and for the collectives that cut a tensor into parts. */
#include "exercise.h"

/* Each rank chooses for itself whether the call blocks. */
static void run(struct job *job, convoy_group *group, struct outline outline)
{
    struct exercise exercise = plan_exercise(group, &job->common, outline);
    start_exercise(&exercise, group, !one_in(&job->own, 4));
    finish_exercise(&exercise);
}

static struct outline outline_of(struct job *job, enum kind kind, convoy_dtype dtype, int64_t count)
{
    return draw_outline(job->world, &job->common, kind, dtype, count);
}

/* A narrow float's partial results are wider than its elements. */
static convoy_dtype two_byte_dtype(struct job *job, enum kind kind)
{
    bool reduces = kind == REDUCE || kind == REDUCE_SCATTER;
    return reduces && one_in(&job->common, 2) ? CONVOY_BFLOAT16 : CONVOY_INT16;
}

/* Many ranks are slow on few cores, so a run with them takes a share of the trials, by its seed. */
static bool is_drawn(struct job *job)
{
    return draw_below(&job->common, job->size) < 3;
}

static void roots(struct job *job)
{
    static const enum kind rooted[] = {REDUCE, GATHER, SCATTER};
    for (size_t i = 0; i < LENGTH(rooted); i++) {
        for (int trial = 0; trial < 2 * job->size; trial++) {
            struct outline outline = outline_of(job, rooted[i], CONVOY_INT32, trial % 2 ? 5000 : 3);
            outline.root = trial / 2;
            outline.cut = one_in(&job->common, 2) ? EQUAL : UNEVEN;
            run(job, job->world, outline);
        }
    }
}

/* Algorithms change at a power of two bytes in a part, or in all parts together. */
static void sizes(struct job *job)
{
    for (enum kind kind = REDUCE; kind < KINDS; kind++) {
        for (int64_t count = 0; count <= 3; count++)
            run(job, job->world, outline_of(job, kind, CONVOY_UINT8, count));
        for (int64_t power = 512; power <= INT64_C(32) * KIB; power *= 2) {
            int64_t together = kind == REDUCE ? power * job->size : power / job->size;
            const int64_t counts[] = {power, power + 1, together, together + 1};
            for (size_t i = 0; i < LENGTH(counts); i++)
                if (is_drawn(job))
                    run(job, job->world,
                        outline_of(job, kind, two_byte_dtype(job, kind), counts[i]));
        }
    }
}

static void cuts(struct job *job)
{
    static const int64_t counts[] = {0, 2, 300, 40000};
    for (enum kind kind = ALLGATHER; kind < KINDS; kind++) {
        for (enum cut cut = UNEVEN; cut < CUTS; cut++) {
            for (size_t i = 0; i < LENGTH(counts); i++) {
                struct outline outline =
                    outline_of(job, kind, two_byte_dtype(job, kind), counts[i]);
                outline.cut = cut;
                if (counts[i] < 1000 || is_drawn(job))
                    run(job, job->world, outline);
            }
        }
    }
}

static void dtypes(struct job *job)
{
    for (convoy_dtype dtype = CONVOY_BOOL; dtype <= CONVOY_COMPLEX128; dtype++) {
        for (enum kind kind = REDUCE; kind < KINDS; kind++) {
            int64_t count = draw_count(&job->common, dtype, kind == REDUCE ? 18 : 15);
            run(job, job->world, outline_of(job, kind, dtype, count));
        }
    }
}

/* More than fits in any link, so that all of them fill. */
static void large(struct job *job)
{
    for (enum kind kind = REDUCE; kind < KINDS; kind++) {
        int64_t count = LARGE / 3 / (kind == REDUCE ? 1 : job->size);
        struct outline outline = outline_of(job, kind, two_byte_dtype(job, kind), count);
        outline.cut = one_in(&job->common, 2) ? EQUAL : UNEVEN;
        run(job, job->world, outline);
    }
}

/* Some of the ranks in any order. Across hosts that gives many placements in one job. */
static void shuffled_groups(struct job *job)
{
    for (int round = 0; round < 4; round++) {
        int color = round > 0 && one_in(&job->own, 3), key = draw_below(&job->own, 1000);
        convoy_group *group;
        EXPECT_OK(convoy_group_split(job->world, NULL, color, key, &group));
        struct dice dice = {derive(draw(&job->common), (uint64_t)color)};
        for (int trial = 0; trial < 12; trial++)
            run_exercise(plan_any(group, &dice, 21), group);
        free_together(group);
    }
}

/* Peers on this host may read such tensors in place. Ranks differ in which of theirs they can. */
static void shared_memory(struct job *job)
{
    for (int trial = 0; trial < 2 * KINDS; trial++) {
        enum kind kind = (enum kind)(trial % KINDS);
        int64_t count =
            (MIB / 8 + draw_below(&job->common, MIB / 4)) / (kind < ALLGATHER ? 1 : job->size);
        struct outline outline = outline_of(job, kind, two_byte_dtype(job, kind), count);
        outline.cut = one_in(&job->common, 2) ? EQUAL : UNEVEN;
        samples_share(trial < KINDS || one_in(&job->own, 2) ? job->member : NULL);
        run(job, job->world, outline);
    }
    samples_share(NULL);
}

const struct test_case parts_cases[] = {
    {"parts.roots", roots, 1, MANY},
    {"parts.sizes", sizes, 1, MANY},
    {"parts.cuts", cuts, 1, MANY},
    {"parts.dtypes", dtypes, 1, MANY},
    {"parts.large", large, 2, MANY},
    {"parts.shuffled_groups", shuffled_groups, 3, MANY},
    {"parts.shared_memory", shared_memory, 1, MANY},
    {0},
};
