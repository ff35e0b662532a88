/* Cases for the arithmetic of convoy_allreduce. */
#include "exercise.h"

#include <math.h>

static void allreduce(struct job *job, convoy_dtype dtype, convoy_op op, int64_t count,
                      bool in_place)
{
    run_exercise(plan_allreduce(job->world, &job->common, dtype, op, count, in_place), job->world);
}

/* Each pair in place and not; one of the two is long enough to be cut into pieces. */
static void every_dtype_and_op(struct job *job)
{
    for (convoy_dtype dtype = CONVOY_BOOL; dtype <= CONVOY_COMPLEX128; dtype++) {
        for (convoy_op op = CONVOY_SUM; op <= CONVOY_XOR; op++) {
            if (!reference_defines(dtype, op)) {
                convoy_tensor tensor = convoy_vector((double[2]){0}, dtype, 1);
                EXPECT_REFUSED(convoy_allreduce(job->world, &tensor, &tensor, op, NULL), "op");
                continue;
            }
            bool in_place = one_in(&job->common, 2);
            int size = 16 * KIB + draw_below(&job->common, 160 * KIB);
            allreduce(job, dtype, op, 1 + draw_below(&job->common, 200), in_place);
            allreduce(job, dtype, op, size / (int)convoy_dtype_size(dtype), !in_place);
        }
    }
}

static void sum(struct job *job, convoy_dtype dtype, int64_t count)
{
    bool in_place = one_in(&job->common, 2);
    allreduce(job, dtype, one_in(&job->common, 4) ? CONVOY_AVG : CONVOY_SUM, count, in_place);
}

/* Fewer elements than ranks, and each power of two with its neighbours. A narrow float goes with
 * them, since its partial sums are wider than its elements. */
static void sizes(struct job *job)
{
    for (int64_t count = 0; count <= 66; count++) {
        sum(job, CONVOY_UINT8, count);
        sum(job, count % 2 ? CONVOY_BFLOAT16 : CONVOY_FLOAT32, count / 2);
    }
    for (int64_t power = 32; power <= MIB / 4; power *= 2) {
        for (int64_t count = power - 1; count <= power + 1; count++)
            sum(job, CONVOY_FLOAT32, count);
        sum(job, CONVOY_BFLOAT16, power + draw_below(&job->common, 2));
    }
}

static void large(struct job *job)
{
    allreduce(job, CONVOY_FLOAT32, CONVOY_SUM, 9 * MIB / 4 + 3, job->size % 2 == 1);
    allreduce(job, CONVOY_FLOAT16, CONVOY_AVG, 3 * MIB / 2 - 1, job->size % 2 == 0);
}

static void random_problems(struct job *job)
{
    for (int trial = 0; trial < 240 / job->size; trial++) {
        convoy_dtype dtype = draw_dtype(&job->common);
        convoy_op op = draw_op(&job->common, dtype);
        int64_t count = draw_count(&job->common, dtype, 21);
        allreduce(job, dtype, op, count, one_in(&job->common, 2));
    }
}

static float inexact_value(const struct job *job, int rank, int64_t index)
{
    uint64_t bits = derive(job->seed, (uint64_t)(index % 1021 * job->size + rank));
    return ldexpf((float)(int32_t)bits, (int)(bits >> 60) - 40);
}

/* The error of a sum is at most one rounding of its terms' magnitudes for each addition. */
static void expect_close_sums(const struct job *job, const float *sums, int64_t count)
{
    for (int64_t i = 0; i < count; i += 1 + i / 64) {
        double exact = 0, magnitude = 0;
        for (int rank = 0; rank < job->size; rank++) {
            exact += inexact_value(job, rank, i);
            magnitude += fabsf(inexact_value(job, rank, i));
        }
        EXPECT(fabs(sums[i] - exact) <= magnitude * job->size * 0x1p-24);
    }
}

/* Sums whose bits depend on the order of their terms. That order must not depend on the rank, nor
 * on who arrives first. */
static void same_bits(struct job *job)
{
    for (int64_t count = 5; count <= MIB / 2; count *= 9) {
        describe_trial("%lld elements", (long long)count);
        struct sample in = sample_on_host(sample_vector(CONVOY_FLOAT32, count));
        struct sample out = sample_on_host(sample_vector(CONVOY_FLOAT32, count));
        for (int64_t i = 0; i < count; i++)
            ((float *)in.tensor.data)[i] = inexact_value(job, job->rank, i);
        EXPECT_OK(convoy_allreduce(job->world, &in.tensor, &out.tensor, CONVOY_SUM, NULL));
        expect_close_sums(job, out.tensor.data, count);
        side_expect_same(out.tensor.data, out.size);

        for (int repeat = 0; repeat < 3; repeat++) {
            struct sample again = sample_random(&job->own, CONVOY_FLOAT32, count);
            sample_store(&again, in.tensor.data);
            sleep_us(draw_below(&job->own, 1000));
            EXPECT_OK(convoy_allreduce(job->world, &again.tensor, &again.tensor, CONVOY_SUM, NULL));
            sample_expect(&again, out.tensor.data);
            sample_free(&again);
        }
        sample_free(&in);
        sample_free(&out);
    }
}

/* An answer spelled out in bits, so that it rests on the reference no more than on the library. */
struct known_answer {
    convoy_dtype dtype;
    convoy_op op;
    uint64_t odd_one, others; /* the value of one rank, and that of all the rest */
    uint64_t result;
};

static void store_everywhere(const struct sample *sample, uint64_t value)
{
    size_t width = convoy_dtype_size(sample->tensor.dtype);
    char *bytes = allocate(sample->size);
    for (size_t offset = 0; offset < sample->size; offset += width)
        memcpy(bytes + offset, &value, width);
    sample_store(sample, bytes);
    free(bytes);
}

static void expect_answer(struct job *job, convoy_group *group, const struct known_answer *answer)
{
    for (int64_t count = 3; count < MIB / 8; count *= 181) {
        int odd_rank = draw_below(&job->common, convoy_size(group));
        describe_trial("%lld %s with op %d: %#llx on rank %d, others %#llx", (long long)count,
                       convoy_dtype_name(answer->dtype), answer->op,
                       (unsigned long long)answer->odd_one, odd_rank,
                       (unsigned long long)answer->others);
        struct sample sample = sample_vector(answer->dtype, count);
        struct sample wanted = sample_on_host(sample_vector(answer->dtype, count));
        store_everywhere(&sample,
                         convoy_rank(group) == odd_rank ? answer->odd_one : answer->others);
        store_everywhere(&wanted, answer->result);
        EXPECT_OK(convoy_allreduce(group, &sample.tensor, &sample.tensor, answer->op, NULL));
        sample_expect(&sample, wanted.tensor.data);
        sample_free(&sample);
        sample_free(&wanted);
    }
}

/* Adding a 1 to 256 in bfloat16 changes nothing, yet 256 and four 1s make 260. */
static void rounds_once(struct job *job)
{
    static const struct known_answer table[] = {
        {CONVOY_BFLOAT16, CONVOY_SUM, 0x4380, 0x3f80, 0x4382},
        {CONVOY_BFLOAT16, CONVOY_AVG, 0x4380, 0x3f80, 0x4250}, /* 52 */
        {CONVOY_FLOAT16, CONVOY_SUM, 0x6800, 0x3c00, 0x6802},  /* 2048 + 4 */
        {CONVOY_FLOAT16, CONVOY_AVG, 0x7bff, 0x7bff, 0x7bff},  /* the sum is beyond float16 */
        {CONVOY_FLOAT8_E4M3, CONVOY_SUM, 0x58, 0x38, 0x5a},    /* 16 + 4 */
        {CONVOY_FLOAT8_E5M2, CONVOY_SUM, 0x48, 0x3c, 0x4a},    /* 8 + 4 */
    };
    convoy_group *five;
    EXPECT_OK(convoy_group_split(job->world, NULL, job->rank < 5 ? 0 : CONVOY_NO_COLOR, 0, &five));
    for (size_t i = 0; five && i < LENGTH(table); i++)
        expect_answer(job, five, &table[i]);
    side_barrier();
    if (five)
        convoy_group_free(five);
}

static void special_values(struct job *job)
{
    static const struct known_answer table[] = {
        {CONVOY_FLOAT32, CONVOY_MIN, 0xffc12345, 0xff800000, 0x7fc00000},
        {CONVOY_FLOAT32, CONVOY_MAX, 0x7f800001, 0x7f800000, 0x7fc00000},
        {CONVOY_FLOAT32, CONVOY_SUM, 0xff800000, 0x7f800000, 0x7fc00000},
        {CONVOY_FLOAT32, CONVOY_MIN, 0x80000000, 0, 0x80000000},
        {CONVOY_FLOAT32, CONVOY_MAX, 0, 0x80000000, 0},
        {CONVOY_FLOAT32, CONVOY_SUM, 1, 0, 1},
        {CONVOY_FLOAT64, CONVOY_MAX, UINT64_MAX, 0, 0x7ff8000000000000},
        {CONVOY_FLOAT16, CONVOY_MIN, 0xfc01, 0x3c00, 0x7e00},
        {CONVOY_FLOAT16, CONVOY_SUM, 0x7bff, 0x7bff, 0x7c00},
        {CONVOY_BFLOAT16, CONVOY_MAX, 0xffff, 0x3f80, 0x7fc0},
        {CONVOY_FLOAT8_E5M2, CONVOY_MAX, 0xfd, 0x3c, 0x7e},
        {CONVOY_FLOAT8_E4M3, CONVOY_MIN, 0xff, 0x38, 0x7f},
        {CONVOY_FLOAT8_E4M3, CONVOY_SUM, 0xfe, 0xfe, 0x7f},
        {CONVOY_COMPLEX64, CONVOY_SUM, 0x3f800000ffc00001, 0, 0x3f8000007fc00000},
        {CONVOY_BOOL, CONVOY_SUM, 0x80, 0x80, 1},
        {CONVOY_BOOL, CONVOY_MAX, 2, 0, 1},
        {CONVOY_BOOL, CONVOY_PROD, 16, 16, 1},
        {CONVOY_BOOL, CONVOY_MIN, 0, 1, 0},
        {CONVOY_BOOL, CONVOY_AND, 1, 2, 1},
        {CONVOY_INT8, CONVOY_AVG, 0xff, 0, 0},
        {CONVOY_INT8, CONVOY_AVG, 0x81, 0x80, 0x81},
        {CONVOY_UINT16, CONVOY_AVG, 0xfffe, 0xffff, 0xfffe},
        {CONVOY_INT32, CONVOY_AVG, 2000000000, 2000000000, 2000000000},
        {CONVOY_INT64, CONVOY_AVG, 1ULL << 63, 1ULL << 63, 1ULL << 63},
        {CONVOY_UINT64, CONVOY_AVG, UINT64_MAX - 1, UINT64_MAX, UINT64_MAX - 1},
        {CONVOY_INT64, CONVOY_PROD, 1ULL << 63, 2, 0},
    };
    for (size_t i = 0; i < LENGTH(table); i++)
        expect_answer(job, job->world, &table[i]);
}

/* Tensors that interleave do not overlap, and two descriptors of the same elements are in place. */
static void neighbours(struct job *job)
{
    int32_t pairs[4][2] = {{1, 0}, {2, 0}, {3, 0}, {4, 0}};
    convoy_tensor left = {pairs, CONVOY_INT32, .ndim = 1, .shape = {4}, .strides = {2}};
    convoy_tensor right = left;
    right.data = &pairs[0][1];
    EXPECT_OK(convoy_allreduce(job->world, &left, &right, CONVOY_SUM, NULL));
    for (int i = 0; i < 4; i++)
        EXPECT(pairs[i][0] == i + 1 && pairs[i][1] == (i + 1) * job->size);

    convoy_tensor flat = convoy_vector(pairs, CONVOY_INT32, 8);
    convoy_tensor shaped = convoy_array(pairs, CONVOY_INT32, 2, (int64_t[]){4, 2});
    EXPECT_OK(convoy_allreduce(job->world, &flat, &shaped, CONVOY_SUM, NULL));
    EXPECT_EQUAL(pairs[3][1], 4 * job->size * job->size);
}

const struct test_case allreduce_cases[] = {
    {"allreduce.every_dtype_and_op", every_dtype_and_op, 1, MANY},
    {"allreduce.sizes", sizes, 1, MANY},
    {"allreduce.large", large, 1, MANY},
    {"allreduce.random", random_problems, 1, MANY},
    {"allreduce.same_bits", same_bits, 2, MANY},
    {"allreduce.rounds_once", rounds_once, 5, MANY},
    {"allreduce.special_values", special_values, 2, MANY},
    {"allreduce.neighbours", neighbours, 1, 2},
    {0},
};
