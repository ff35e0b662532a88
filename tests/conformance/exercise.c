/* Collectives checked against the reference. */
#include "exercise.h"

convoy_op draw_op(struct dice *dice, convoy_dtype dtype)
{
    for (;;) {
        convoy_op op = (convoy_op)(CONVOY_SUM + draw_below(dice, CONVOY_XOR));
        if (reference_defines(dtype, op))
            return op;
    }
}

struct exercise plan_allreduce(convoy_group *group, struct dice *dice, convoy_dtype dtype,
                               convoy_op op, int64_t count, bool in_place)
{
    struct exercise exercise = {{dtype, op, count, convoy_size(group), draw(dice)},
                                convoy_rank(group),
                                .root = CONVOY_ANY_RANK};
    /* Contiguous tensors on all ranks at once are the common case, and must not be a rare one. */
    struct dice own = {derive(exercise.problem.seed, (uint64_t)exercise.rank)};
    bool plain = one_in(dice, count > MIB ? 1 : 2);
    exercise.out = plain ? sample_vector(dtype, count) : sample_random(&own, dtype, count);
    if (!in_place)
        exercise.in = plain ? sample_vector(dtype, count) : sample_random(&own, dtype, count);

    unsigned char *input = reference_input(&exercise.problem, exercise.rank);
    sample_store(in_place ? &exercise.out : &exercise.in, input);
    free(input);
    return exercise;
}

struct exercise plan_broadcast(convoy_group *group, struct dice *dice, convoy_dtype dtype,
                               int64_t count, int root)
{
    struct exercise exercise = plan_allreduce(group, dice, dtype, CONVOY_SUM, count, true);
    exercise.root = root;
    return exercise;
}

struct exercise plan_any(convoy_group *group, struct dice *dice, int bits)
{
    convoy_dtype dtype = draw_dtype(dice);
    int64_t count = draw_count(dice, dtype, bits);
    if (one_in(dice, 3))
        return plan_broadcast(group, dice, dtype, count, draw_below(dice, convoy_size(group)));
    convoy_op op = draw_op(dice, dtype);
    return plan_allreduce(group, dice, dtype, op, count, one_in(dice, 2));
}

static void describe(const struct exercise *exercise)
{
    const struct problem *problem = &exercise->problem;
    const char *dtype = convoy_dtype_name(problem->dtype);
    if (exercise->root == CONVOY_ANY_RANK)
        describe_trial("allreduce of %lld %s with op %d over %d ranks%s", (long long)problem->count,
                       dtype, problem->op, problem->ranks, exercise->in.block ? "" : ", in place");
    else
        describe_trial("broadcast of %lld %s from rank %d of %d", (long long)problem->count, dtype,
                       exercise->root, problem->ranks);
}

void start_exercise(struct exercise *exercise, convoy_group *group, bool blocking)
{
    describe(exercise);
    convoy_request **request = blocking ? NULL : &exercise->request;
    const convoy_tensor *out = &exercise->out.tensor;
    const convoy_tensor *in = exercise->in.block ? &exercise->in.tensor : out;
    if (exercise->root == CONVOY_ANY_RANK)
        EXPECT_OK(convoy_allreduce(group, in, out, exercise->problem.op, request));
    else
        EXPECT_OK(convoy_broadcast(group, out, exercise->root, request));
}

static void finish_sample(struct sample *sample, unsigned char *wanted)
{
    sample_expect(sample, wanted);
    sample_free(sample);
    free(wanted);
}

void finish_exercise(struct exercise *exercise)
{
    describe(exercise);
    if (exercise->request)
        EXPECT_OK(convoy_wait(exercise->request));
    const struct problem *problem = &exercise->problem;
    finish_sample(&exercise->out, exercise->root == CONVOY_ANY_RANK
                                      ? reference_result(problem)
                                      : reference_input(problem, exercise->root));
    if (exercise->in.block)
        finish_sample(&exercise->in, reference_input(problem, exercise->rank));
}

void run_exercise(struct exercise exercise, convoy_group *group)
{
    start_exercise(&exercise, group, true);
    finish_exercise(&exercise);
}
