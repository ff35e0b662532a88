/* Cases for scans, and for the logical ops and those on pairs. Any rank can work out any other's
 * input. */
#include "suite.h"

#include <math.h>

static int32_t input_of(int rank, int64_t index)
{
    return (int32_t)(derive((uint64_t)rank, (uint64_t)index) % 7) - 3;
}

/* Sums stay small enough for any of the three dtypes to hold exactly. */
static void put(void *array, convoy_dtype dtype, int64_t index, int32_t value)
{
    float real = (float)value;
    uint32_t bits;
    memcpy(&bits, &real, sizeof bits);
    if (dtype == CONVOY_BFLOAT16)
        ((uint16_t *)array)[index] = (uint16_t)(bits >> 16);
    else if (dtype == CONVOY_INT64)
        ((int64_t *)array)[index] = value;
    else
        ((int8_t *)array)[index] = (int8_t)value;
}

static int32_t fold(convoy_op op, int ranks, int64_t index)
{
    int32_t sum = 0, most = INT32_MIN, trues = 0;
    for (int rank = 0; rank < ranks; rank++) {
        int32_t value = input_of(rank, index);
        sum += value;
        most = value > most ? value : most;
        trues += value != 0;
    }
    const int32_t results[] = {[CONVOY_SUM] = sum,
                               [CONVOY_MAX] = most,
                               [CONVOY_LAND] = trues == ranks,
                               [CONVOY_LOR] = trues > 0,
                               [CONVOY_LXOR] = trues % 2};
    return results[op];
}

enum form { INCLUSIVE, EXCLUSIVE, TO_ALL };

static void run(struct job *job, enum form form, convoy_dtype dtype, convoy_op op, int64_t count)
{
    describe_trial("form %d, op %d, %lld %s", form, op, (long long)count, convoy_dtype_name(dtype));
    struct sample in = sample_random(&job->own, dtype, count),
                  apart = sample_random(&job->own, dtype, count);
    bool is_in_place = one_in(&job->common, 2);
    struct sample *out = is_in_place ? &in : &apart;
    void *values = allocate(in.size);
    for (int64_t i = 0; i < count; i++)
        put(values, dtype, i, input_of(job->rank, i));
    sample_store(&in, values);
    sample_store(&apart, values);
    for (int calls = is_in_place ? 1 : 2; calls > 0; calls--) {
        convoy_request *request = NULL, **wanted = one_in(&job->own, 2) ? &request : NULL;
        EXPECT_OK(
            form == TO_ALL
                ? convoy_allreduce(job->world, &in.tensor, &out->tensor, op, wanted)
                : convoy_scan(job->world, &in.tensor, &out->tensor, op, form == EXCLUSIVE, wanted));
        EXPECT_OK(convoy_wait_all(&request, 1));
    }
    int ranks = form == TO_ALL ? job->size : job->rank + (form == INCLUSIVE);
    for (int64_t i = 0; i < count && ranks > 0; i++)
        put(values, dtype, i, fold(op, ranks, i));
    sample_expect(out, values);
    free(values);
    sample_free(&in);
    sample_free(&apart);
}

static void sums(struct job *job)
{
    static const int64_t counts[] = {0, 1, 30, 40001};
    for (size_t i = 0; i < 2 * LENGTH(counts); i++) {
        run(job, i % 2, CONVOY_INT64, one_in(&job->common, 2) ? CONVOY_SUM : CONVOY_MAX,
            counts[i / 2]);
        run(job, i % 2, CONVOY_BFLOAT16, CONVOY_SUM, counts[i / 2]);
    }
    if (job->size <= 3)
        run(job, one_in(&job->common, 2), CONVOY_INT64, CONVOY_SUM, LARGE / 8);
}

static void truths(struct job *job)
{
    for (convoy_op op = CONVOY_LAND; op <= CONVOY_LXOR; op++)
        for (enum form form = INCLUSIVE; form <= TO_ALL; form++)
            run(job, form, one_in(&job->common, 2) ? CONVOY_INT8 : CONVOY_INT64, op,
                1 + draw_below(&job->common, 9000));
}

static void refusals(struct job *job)
{
    float value = 1;
    convoy_tensor tensor = convoy_vector(&value, CONVOY_FLOAT32, 1);
    EXPECT_REFUSED(convoy_scan(job->world, &tensor, &tensor, CONVOY_AVG, false, NULL), "`op`");
    EXPECT_REFUSED(convoy_allreduce(job->world, &tensor, &tensor, CONVOY_MINLOC, NULL), "`op`");
    convoy_group *group = copy_of_world(job);
    EXPECT_STATUS(convoy_scan(group, &tensor, &tensor, CONVOY_SUM, job->rank == 1, NULL),
                  CONVOY_ERR_MISMATCH);
    EXPECT_MENTION("exclusive scan(sum, 1 float32)");
    free_together(group);
}

/* Indices fall as ranks rise, so that a tie goes to the last rank. Rank 0 begins with an odd value
 * that wins. */
#define CHECK_PAIRS(name, type, dtype, odd_value)                                          \
    static void name(struct job *job, convoy_op op, int64_t count)                         \
    {                                                                                      \
        struct pair {                                                                      \
            type value;                                                                    \
            int32_t index;                                                                 \
        } *pairs = allocate((size_t)count * sizeof *pairs);                                \
        struct sample sample = sample_random(&job->own, dtype, count);                     \
        for (int64_t i = 0; i < count; i++) {                                              \
            pairs[i].value =                                                               \
                i == 0 && job->rank == 0 ? (odd_value) : (type)input_of(job->rank, i);     \
            pairs[i].index = -job->rank;                                                   \
        }                                                                                  \
        sample_store(&sample, pairs);                                                      \
        EXPECT_OK(convoy_allreduce(job->world, &sample.tensor, &sample.tensor, op, NULL)); \
        for (int64_t i = 0; i < count; i++) {                                              \
            int best = 0, sign = op == CONVOY_MINLOC ? -1 : 1;                             \
            for (int rank = 1; rank < job->size && i > 0; rank++)                          \
                best = sign * input_of(rank, i) >= sign * input_of(best, i) ? rank : best; \
            pairs[i].value = i == 0 ? (odd_value) : (type)input_of(best, i);               \
            pairs[i].index = -best;                                                        \
        }                                                                                  \
        sample_expect(&sample, pairs);                                                     \
        sample_free(&sample);                                                              \
        free(pairs);                                                                       \
    }

CHECK_PAIRS(check_int32s, int32_t, CONVOY_INT32_INT, op == CONVOY_MINLOC ? INT32_MIN : INT32_MAX)
CHECK_PAIRS(check_int64s, int64_t, CONVOY_INT64_INT, op == CONVOY_MINLOC ? INT64_MIN : INT64_MAX)
CHECK_PAIRS(check_floats, float, CONVOY_FLOAT32_INT, NAN)
CHECK_PAIRS(check_doubles, double, CONVOY_FLOAT64_INT, (double)NAN)

static void pairs(struct job *job)
{
    for (convoy_op op = CONVOY_MINLOC; op <= CONVOY_MAXLOC; op++) {
        check_int32s(job, op, 1 + draw_below(&job->common, 100));
        check_int64s(job, op, 1 + draw_below(&job->common, 100));
        check_floats(job, op, 1 + draw_below(&job->common, 100));
        check_doubles(job, op, 1 + draw_below(&job->common, 30000));
    }
}

const struct test_case scan_cases[] = {
    {"scan.sums", sums, 1, MANY},
    {"scan.truths", truths, 1, MANY},
    {"scan.refusals", refusals, 2, 4},
    {"scan.pairs", pairs, 1, MANY},
    {0},
};
