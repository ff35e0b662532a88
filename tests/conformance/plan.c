/* Exchange plans. */
#include "suite.h"

enum { EDGES = 6, STEPS = 3 };

static uint64_t key_of(int sender, int edge, int step)
{
    return derive(derive((uint64_t)sender, (uint64_t)edge), (uint64_t)step);
}

/* Edges go round the ring both ways and to the rank itself, twice each and all with one tag. The
 * last rank has no next. */
static void repeats(struct job *job)
{
    for (int trial = 0; trial < 6; trial++) {
        struct sample sent[EDGES], received[EDGES];
        convoy_edge sends[EDGES], receives[EDGES];
        for (int i = 0; i < EDGES; i++) {
            convoy_dtype dtype = draw_dtype(&job->common);
            int64_t count = draw_count(&job->common, dtype, 19);
            int shift = i % 3 - 1, to = job->rank + shift, from = job->rank - shift;
            sent[i] = sample_random(&job->own, dtype, count);
            received[i] = sample_random(&job->own, dtype, count);
            sends[i] = (convoy_edge){to < job->size ? (to + job->size) % job->size : CONVOY_NO_RANK,
                                     5, .tensor = sent[i].tensor};
            receives[i] = (convoy_edge){from >= 0 ? from % job->size : CONVOY_NO_RANK, 5,
                                        .tensor = received[i].tensor};
        }
        convoy_plan *plan;
        EXPECT_OK(convoy_plan_create(job->world, sends, EDGES, receives, EDGES, &plan));
        for (int step = 0; step < STEPS; step++) {
            describe_trial("trial %d, step %d", trial, step);
            for (int i = 0; i < EDGES; i++) {
                sample_fill(&sent[i], key_of(job->rank, i, step));
                sample_fill(&received[i], key_of(CONVOY_NO_RANK, i, step));
            }
            EXPECT_OK(convoy_plan_start(plan));
            EXPECT_OK(convoy_plan_wait(plan));
            for (int i = 0; i < EDGES; i++)
                sample_expect_filled(&received[i], key_of(receives[i].rank, i, step));
        }
        convoy_plan_free(plan);
        for (int i = 0; i < EDGES; i++) {
            sample_finish(&sent[i], key_of(job->rank, i, STEPS - 1));
            sample_free(&received[i]);
        }
    }
}

static void bad_input(struct job *job)
{
    int32_t numbers[4];
    convoy_plan *plan;
    convoy_edge good = {.tensor = convoy_vector(numbers, CONVOY_INT32, 4)}, bad[4];
    for (size_t i = 0; i < LENGTH(bad); i++)
        bad[i] = good;
    bad[0].rank = job->size;
    bad[1].tag = CONVOY_ANY_TAG;
    bad[2].tensor.data = NULL;
    bad[3].reserved[3] = 1;
    for (size_t i = 0; i < LENGTH(bad); i++) {
        EXPECT_STATUS(convoy_plan_create(job->world, NULL, 0, &bad[i], 1, &plan),
                      CONVOY_ERR_ARGUMENT);
        EXPECT_MENTION("receives[0]");
        EXPECT(!plan);
    }
    EXPECT_STATUS(convoy_plan_create(job->world, &good, 1, &good, 1, &plan), CONVOY_ERR_ARGUMENT);
    EXPECT_MENTION("overlaps");
    EXPECT_REFUSED(convoy_plan_create(job->world, NULL, 1, NULL, 0, &plan), "sends");
    EXPECT_REFUSED(convoy_plan_create(NULL, NULL, 0, NULL, 0, &plan), "group");
    EXPECT_REFUSED(convoy_plan_create(job->world, NULL, 0, NULL, 0, NULL), "plan");
    EXPECT_REFUSED(convoy_plan_start(NULL), "plan");

    EXPECT_OK(convoy_plan_create(job->world, NULL, 0, &good, 1, &plan));
    EXPECT_REFUSED(convoy_plan_wait(plan), "plan");
    EXPECT_OK(convoy_plan_start(plan));
    EXPECT_REFUSED(convoy_plan_start(plan), "plan");
    convoy_plan_free(plan);
}

/* Nothing ever comes for the first receive. */
static void failure_ends_all(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    int32_t numbers[4] = {0};
    convoy_edge send = {job->rank, 2, .tensor = convoy_vector(numbers, CONVOY_INT32, 2)};
    convoy_edge receives[] = {
        {job->rank, 1, .tensor = convoy_vector(numbers + 2, CONVOY_INT32, 1)},
        {job->rank, 2, .tensor = convoy_vector(numbers + 3, CONVOY_INT32, 1)}};
    convoy_plan *plan;
    EXPECT_OK(convoy_plan_create(group, &send, 1, receives, 2, &plan));
    EXPECT_OK(convoy_plan_start(plan));
    EXPECT_STATUS(convoy_plan_wait(plan), CONVOY_ERR_MISMATCH);
    convoy_plan_free(plan);
    free_together(group);
}

static void void_after_change(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    convoy_plan *plan;
    convoy_verdict verdict;
    EXPECT_OK(convoy_plan_create(group, NULL, 0, NULL, 0, &plan));
    if (job->rank == 1)
        convoy_retire(group);
    EXPECT_OK(convoy_commit(group, true, &verdict));
    EXPECT_STATUS(convoy_plan_start(plan),
                  job->rank == 1 ? CONVOY_ERR_EXPELLED : CONVOY_ERR_CANCELLED);
    convoy_plan_free(plan);
    free_together(group);
}

/* All sends read one number, which takes no search. One receive is then moved onto another. */
static void many_edges(struct job *job)
{
    enum { COUNT = 5000 };
    convoy_edge *sends = allocate(2 * sizeof *sends * COUNT), *receives = sends + COUNT;
    int32_t mine = job->rank, *theirs = allocate(COUNT * sizeof *theirs);
    for (int i = 0; i < COUNT; i++) {
        theirs[i] = -1;
        sends[i] = (convoy_edge){.rank = (int)job->next,
                                 .tag = (convoy_tag)i,
                                 .tensor = convoy_vector(&mine, CONVOY_INT32, 1)};
        receives[i] = (convoy_edge){.rank = (int)job->previous,
                                    .tag = (convoy_tag)i,
                                    .tensor = convoy_vector(&theirs[i], CONVOY_INT32, 1)};
    }
    convoy_plan *plan;
    EXPECT_OK(convoy_plan_create(job->world, sends, COUNT, receives, COUNT, &plan));
    EXPECT_OK(convoy_plan_start(plan));
    EXPECT_OK(convoy_plan_wait(plan));
    convoy_plan_free(plan);
    for (int i = 0; i < COUNT; i++)
        EXPECT_EQUAL(theirs[i], job->previous);

    receives[4321].tensor = receives[17].tensor;
    EXPECT_STATUS(convoy_plan_create(job->world, sends, COUNT, receives, COUNT, &plan),
                  CONVOY_ERR_ARGUMENT);
    EXPECT_MENTION("`receives[4321]` overlaps `receives[17]`");
    free(sends);
    free(theirs);
}

const struct test_case plan_cases[] = {
    {"plan.repeats", repeats, 1, INT_MAX},
    {"plan.bad_input", bad_input, 1, INT_MAX},
    {"plan.failure_ends_all", failure_ends_all, 1, INT_MAX},
    {"plan.void_after_change", void_after_change, 2, INT_MAX},
    {"plan.many_edges", many_edges, 1, 3},
    {0},
};
