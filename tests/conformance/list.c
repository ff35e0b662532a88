/* Cases for convoy_allreduce_list. Each tensor must come out as from an allreduce of its own. */
#include "exercise.h"

struct entry {
    convoy_dtype dtype;
    int64_t count;
};

enum placing { APART, IN_PLACE, MIXED };

static void reduce_list(struct job *job, const struct entry *entries, size_t count, convoy_op op)
{
    enum placing placing = (enum placing)draw_below(&job->common, MIXED + 1);
    struct exercise *exercises = allocate(count * sizeof *exercises);
    convoy_tensor *in = allocate(count * sizeof *in), *out = allocate(count * sizeof *out);
    for (size_t i = 0; i < count; i++) {
        bool in_place = placing == MIXED ? one_in(&job->own, 2) : placing == IN_PLACE;
        exercises[i] = plan_allreduce(job->world, &job->common, entries[i].dtype, op,
                                      entries[i].count, in_place);
        in[i] = exercises[i].in.tensor;
        out[i] = exercises[i].out.tensor;
    }
    describe_trial("a list of %zu with op %d and placing %d", count, op, placing);
    convoy_request *request = NULL;
    EXPECT_OK(convoy_allreduce_list(job->world, in, placing == IN_PLACE ? in : out, count, op,
                                    one_in(&job->own, 2) ? &request : NULL));
    memset(in, 0xff, count * sizeof *in);
    memset(out, 0xff, count * sizeof *out);
    if (request)
        EXPECT_OK(convoy_wait(request));
    for (size_t i = 0; i < count; i++)
        finish_exercise(&exercises[i]);
    free(exercises);
    free(in);
    free(out);
}

static void nothing(struct job *job)
{
    EXPECT_OK(convoy_allreduce_list(job->world, NULL, NULL, 0, CONVOY_SUM, NULL));
    const struct entry empty[] = {{CONVOY_INT8, 0}, {CONVOY_FLOAT32, 0}, {CONVOY_FLOAT32, 0}};
    reduce_list(job, empty, LENGTH(empty), CONVOY_SUM);
}

/* Together they are too long for the algorithms for small tensors. */
static void many_tiny(struct job *job)
{
    struct entry entries[600];
    convoy_dtype dtype = one_in(&job->common, 2) ? CONVOY_FLOAT64 : CONVOY_FLOAT16;
    for (size_t i = 0; i < LENGTH(entries); i++)
        entries[i] = (struct entry){dtype, draw_below(&job->common, 160)};
    reduce_list(job, entries, LENGTH(entries), CONVOY_AVG);
}

static void large_between_small(struct job *job)
{
    static const struct entry entries[] = {
        {CONVOY_FLOAT32, 3},  {CONVOY_FLOAT32, MIB / 4 + 1},
        {CONVOY_FLOAT32, 1},  {CONVOY_FLOAT32, 0},
        {CONVOY_FLOAT32, 77}, {CONVOY_BFLOAT16, MIB / 4 - 1},
        {CONVOY_BFLOAT16, 5}, {CONVOY_INT8, 1},
        {CONVOY_FLOAT32, 9},
    };
    for (int trial = 0; trial < 2; trial++) {
        samples_share(trial ? job->member : NULL);
        reduce_list(job, entries, LENGTH(entries), CONVOY_SUM);
    }
    samples_share(NULL);
}

static void mixed_dtypes(struct job *job)
{
    for (convoy_op op = CONVOY_SUM; op <= CONVOY_XOR; op++) {
        struct entry entries[24];
        size_t count = 1 + (size_t)draw_below(&job->common, LENGTH(entries));
        convoy_dtype dtype = CONVOY_INT32;
        for (size_t i = 0; i < count; i++) {
            convoy_dtype other = draw_dtype(&job->common);
            if (reference_defines(other, op) && one_in(&job->common, 2))
                dtype = other;
            entries[i] = (struct entry){dtype, draw_count(&job->common, dtype, 17)};
        }
        reduce_list(job, entries, count, op);
    }
}

const struct test_case list_cases[] = {
    {"list.nothing", nothing, 1, MANY},
    {"list.many_tiny", many_tiny, 1, 4},
    {"list.large_between_small", large_between_small, 1, MANY},
    {"list.mixed_dtypes", mixed_dtypes, 1, MANY},
    {0},
};
