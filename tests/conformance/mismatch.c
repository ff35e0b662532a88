/* Cases in which one rank disagrees with the others about a collective, or stays away from it. */
#include "suite.h"

enum kind { ALLREDUCE, BROADCAST, BARRIER, COMMIT };

struct call {
    enum kind kind;
    convoy_dtype dtype;
    int64_t count;
    int detail;       /* the op or the root */
    const char *word; /* by which an error shows this side */
};

static convoy_status make_call(convoy_group *group, const struct call *call)
{
    if (call->kind == BARRIER)
        return convoy_barrier(group, NULL);
    if (call->kind == COMMIT)
        return convoy_commit(group, true, &(convoy_verdict){0});

    struct sample in = sample_vector(call->dtype, call->count);
    struct sample out = sample_vector(call->dtype, call->count);
    sample_fill(&in, 1);
    convoy_status status =
        call->kind == BROADCAST
            ? convoy_broadcast(group, &out.tensor, call->detail, NULL)
            : convoy_allreduce(group, &in.tensor, &out.tensor, (convoy_op)call->detail, NULL);
    sample_finish(&in, 1);
    sample_free(&out);
    return status;
}

static void expect_both_sides(convoy_status status, const struct call *sides, int odd_rank)
{
    EXPECT_STATUS(status, CONVOY_ERR_MISMATCH);
    EXPECT_MENTION(sides[0].word);
    EXPECT_MENTION(sides[1].word);
    EXPECT_MENTION(name_of_rank(odd_rank));
}

/* Each side is the odd one in turn. */
static void disagree(struct job *job, const struct call (*table)[2], size_t count)
{
    for (size_t trial = 0; trial < 2 * count; trial++) {
        const struct call *sides = table[trial / 2];
        const struct call *odd = &sides[trial % 2], *usual = &sides[1 - trial % 2];
        int odd_rank = draw_below(&job->common, job->size);
        describe_trial("trial %zu: rank %d has %s, the others %s", trial, odd_rank, odd->word,
                       usual->word);
        const struct call *mine = job->rank == odd_rank ? odd : usual;
        convoy_group *group = copy_of_world(job);
        convoy_status status = make_call(group, mine);
        bool only_sends = mine->kind == BROADCAST && mine->detail == job->rank;
        if (status != CONVOY_OK || !only_sends)
            expect_both_sides(status, sides, odd_rank);
        if (mine->kind != COMMIT) {
            expect_both_sides(convoy_barrier(group, NULL), sides, odd_rank);
            bool vote = one_in(&job->own, 2);
            expect_both_sides(convoy_commit(group, vote, &(convoy_verdict){0}), sides, odd_rank);
        }
        free_together(group);
    }
}

static void allreduce(struct job *job)
{
    static const struct call table[][2] = {
        {{ALLREDUCE, CONVOY_FLOAT32, 2, CONVOY_SUM, "float32"},
         {ALLREDUCE, CONVOY_INT32, 2, CONVOY_SUM, "int32"}},
        {{ALLREDUCE, CONVOY_FLOAT64, 40000, CONVOY_SUM, "float64"},
         {ALLREDUCE, CONVOY_BFLOAT16, 160000, CONVOY_SUM, "bfloat16"}},
        {{ALLREDUCE, CONVOY_INT8, 900, CONVOY_SUM, "sum"},
         {ALLREDUCE, CONVOY_INT8, 900, CONVOY_MAX, "max"}},
        {{ALLREDUCE, CONVOY_FLOAT32, 300000, CONVOY_SUM, "sum"},
         {ALLREDUCE, CONVOY_FLOAT32, 300000, CONVOY_AVG, "avg"}},
        {{ALLREDUCE, CONVOY_FLOAT32, 300000, CONVOY_SUM, "300000"},
         {ALLREDUCE, CONVOY_FLOAT32, 300001, CONVOY_SUM, "300001"}},
        /* These counts choose different algorithms. */
        {{ALLREDUCE, CONVOY_FLOAT32, 17, CONVOY_SUM, "17"},
         {ALLREDUCE, CONVOY_FLOAT32, 500000, CONVOY_SUM, "500000"}},
        {{ALLREDUCE, CONVOY_FLOAT32, 0, CONVOY_SUM, " 0"},
         {ALLREDUCE, CONVOY_FLOAT32, 5000, CONVOY_SUM, "5000"}},
    };
    disagree(job, table, LENGTH(table));
}

static void broadcast(struct job *job)
{
    static const struct call table[][2] = {
        {{BROADCAST, CONVOY_INT64, 1, 0, "int64"}, {BROADCAST, CONVOY_FLOAT64, 1, 0, "float64"}},
        {{BROADCAST, CONVOY_UINT8, 17, 1, "17"}, {BROADCAST, CONVOY_UINT8, 900000, 1, "900000"}},
        {{BROADCAST, CONVOY_UINT8, 8, 0, " 0"}, {BROADCAST, CONVOY_UINT8, 8, 1, " 1"}},
        {{BROADCAST, CONVOY_UINT8, 900000, 0, " 0"}, {BROADCAST, CONVOY_UINT8, 900000, 1, " 1"}},
    };
    disagree(job, table, LENGTH(table));
}

static void operation(struct job *job)
{
    static const struct call table[][2] = {
        {{ALLREDUCE, CONVOY_INT32, 4, CONVOY_SUM, "allreduce"},
         {BROADCAST, CONVOY_INT32, 4, 1, "broadcast"}},
        {{ALLREDUCE, CONVOY_INT32, 200000, CONVOY_SUM, "allreduce"}, {BARRIER, .word = "barrier"}},
        {{BROADCAST, CONVOY_INT32, 0, 0, "broadcast"}, {BARRIER, .word = "barrier"}},
        {{ALLREDUCE, CONVOY_INT32, 4, CONVOY_SUM, "allreduce"}, {COMMIT, .word = "commit"}},
    };
    disagree(job, table, LENGTH(table));
}

/* The same two collectives, which one rank issues in the other order. */
static void order(struct job *job)
{
    int odd_rank = draw_below(&job->common, job->size);
    convoy_group *group = copy_of_world(job);
    int32_t values[2] = {0};
    convoy_request *requests[2];
    convoy_status statuses[2];
    for (int i = 0; i < 2; i++) {
        convoy_tensor tensor = convoy_vector(&values[i], CONVOY_INT32, 1);
        convoy_op op = (job->rank == odd_rank) == (i == 0) ? CONVOY_MIN : CONVOY_MAX;
        statuses[i] = convoy_allreduce(group, &tensor, &tensor, op, &requests[i]);
    }
    for (int i = 0; i < 2; i++)
        EXPECT_STATUS(requests[i] ? convoy_wait(requests[i]) : statuses[i], CONVOY_ERR_MISMATCH);
    free_together(group);
}

static void absent(struct job *parent)
{
    struct job job = job_found(parent, "timeout", "1500ms");
    int absent_rank = draw_below(&job.common, job.size);
    struct call call = {ALLREDUCE, CONVOY_FLOAT32, one_in(&job.common, 2) ? 2 : 200000,
                        .detail = CONVOY_SUM};
    describe_trial("rank %d stays away", absent_rank);
    for (int attempt = 0; attempt < 2 && job.rank != absent_rank; attempt++) {
        EXPECT_STATUS(make_call(job.world, &call), CONVOY_ERR_TIMEOUT);
        expect_blame(absent_rank);
    }
    side_barrier();
    expect_commit(job.world, true, false);
    expect_first_members(job.world, (convoy_id)job.rank, job.size);
    job_leave(&job);
}

const struct test_case mismatch_cases[] = {
    {"mismatch.allreduce", allreduce, 2, MANY}, {"mismatch.broadcast", broadcast, 2, MANY},
    {"mismatch.operation", operation, 2, MANY}, {"mismatch.order", order, 2, MANY},
    {"mismatch.absent", absent, 7, 7},          {0},
};
