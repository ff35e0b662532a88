/* Cases for parts that lie where their displacements say. Each rank has its own. */
#include "suite.h"

enum { UNTOUCHED = -1, MOST_RANKS = MANY + 1 };

/* A tensor with parts, and what it holds or is to hold. */
struct spread {
    struct sample sample;
    int64_t counts[MOST_RANKS], places[MOST_RANKS];
    int32_t *values;
};

static int64_t count_of(int64_t scale, int from, int to)
{
    uint64_t bits = derive((uint64_t)scale, (uint64_t)from << 8 | (uint64_t)to);
    return bits % 5 == 0 ? 0 : (int64_t)(bits / 5 % (uint64_t)scale) + 1;
}

static int32_t value_of(int from, int to, int64_t index)
{
    return (int32_t)(from * 1000 + to * 50 + index % 47);
}

/* Its counts are set. The parts lie in any order and with gaps, or sometimes end to end. */
static void lay_out(struct job *job, struct spread *spread)
{
    bool is_packed = one_in(&job->own, 4);
    int first = is_packed ? 0 : draw_below(&job->own, job->size),
        step = is_packed || one_in(&job->own, 2) ? 1 : job->size - 1;
    int64_t end = draw_below(&job->own, 3);
    for (int i = 0, rank = first; i < job->size; i++, rank = (rank + step) % job->size) {
        spread->places[rank] = end;
        end += spread->counts[rank] + (is_packed ? 0 : draw_below(&job->own, 3));
    }
    spread->sample = sample_vector(CONVOY_INT32, end);
    spread->values = memset(allocate(spread->sample.size), UNTOUCHED, spread->sample.size);
    sample_store(&spread->sample, spread->values);
    spread->sample.tensor.displacements = spread->places;
}

static void set_part(const struct spread *spread, int part, int from, int to, int factor)
{
    for (int64_t i = 0; i < spread->counts[part]; i++)
        spread->values[spread->places[part] + i] = factor * value_of(from, to, i);
}

static void finish(struct spread *spread)
{
    sample_expect(&spread->sample, spread->values);
    sample_free(&spread->sample);
    free(spread->values);
}

static void exchange(struct job *job, int64_t scale)
{
    struct spread in, out;
    for (int rank = 0; rank < job->size; rank++) {
        in.counts[rank] = count_of(scale, job->rank, rank);
        out.counts[rank] = count_of(scale, rank, job->rank);
    }
    lay_out(job, &in);
    lay_out(job, &out);
    for (int rank = 0; rank < job->size; rank++) {
        set_part(&in, rank, job->rank, rank, 1);
        set_part(&out, rank, rank, job->rank, 1);
    }
    sample_store(&in.sample, in.values);
    convoy_request *request;
    EXPECT_OK(convoy_alltoall(job->world, &in.sample.tensor, in.counts, &out.sample.tensor,
                              out.counts, &request));
    memset(in.places, 0xff, sizeof in.places);
    EXPECT_OK(convoy_wait(request));
    finish(&in);
    finish(&out);
}

/* The parts go out, summed or not, and come back into an empty whole. */
static void out_and_back(struct job *job, int64_t scale, bool is_even)
{
    struct spread whole, back;
    int root = draw_below(&job->common, job->size), self = job->rank;
    bool reduces = one_in(&job->common, 2), to_all = one_in(&job->common, 2);
    for (int rank = 0; rank < job->size; rank++)
        whole.counts[rank] = back.counts[rank] = count_of(scale, is_even ? 0 : rank, 0);
    lay_out(job, &whole);
    lay_out(job, &back);
    for (int rank = 0; rank < job->size; rank++)
        set_part(&whole, rank, 0, rank, 1);
    sample_store(&whole.sample, whole.values);

    struct sample apart = sample_random(&job->own, CONVOY_INT32, whole.counts[self]);
    convoy_tensor part = apart.tensor;
    bool is_in_place = one_in(&job->own, 2);
    if (is_in_place) {
        part = back.sample.tensor;
        part.data = (int32_t *)part.data + back.places[self];
        part.shape[0] = back.counts[self];
        part.displacements = NULL;
    }
    EXPECT_OK(reduces ? convoy_reduce_scatter(job->world, &whole.sample.tensor, &part, whole.counts,
                                              CONVOY_SUM, NULL)
                      : convoy_scatter(job->world, &whole.sample.tensor, &part, whole.counts, root,
                                       NULL));
    EXPECT_OK(to_all
                  ? convoy_allgather(job->world, &part, &back.sample.tensor, back.counts, NULL)
                  : convoy_gather(job->world, &part, &back.sample.tensor, back.counts, root, NULL));
    for (int rank = 0; rank < job->size; rank++)
        if (to_all || self == root || (is_in_place && rank == self))
            set_part(&back, rank, 0, rank, reduces ? job->size : 1);
    sample_free(&apart);
    finish(&whole);
    finish(&back);
}

static void any_order(struct job *job)
{
    static const int64_t scales[] = {1, 3, 400, 9000, 150000};
    for (size_t i = 0; i < LENGTH(scales) - (job->size > 4); i++) {
        describe_trial("parts of up to %lld", (long long)scales[i]);
        exchange(job, scales[i]);
        for (int trial = 0; trial < 4; trial++)
            out_and_back(job, scales[i] + trial, trial == 0);
    }
}

static void refusals(struct job *job)
{
    int32_t numbers[8] = {0};
    const int64_t twos[] = {2, 2};
    convoy_tensor part = convoy_vector(numbers + 6, CONVOY_INT32, 2),
                  whole = convoy_vector(numbers, CONVOY_INT32, 6);
    whole.displacements = (int64_t[]){1, 0};
    EXPECT_REFUSED(convoy_allgather(job->world, &part, &whole, twos, NULL),
                   "parts 0 and 1 overlap");
    EXPECT_REFUSED(convoy_allgather(job->world, &part, &whole, NULL, NULL), "need counts");
    EXPECT_REFUSED(convoy_broadcast(job->world, &whole, 0, NULL), "displacements");
    EXPECT_OK(convoy_scatter(job->world, &whole, &part, twos, 0, NULL));
    EXPECT_REFUSED(convoy_alltoall(job->world, &whole, twos,
                                   &(convoy_tensor){numbers + 2, CONVOY_INT32, .ndim = 1,
                                                    .shape = {4}, .strides = {1}},
                                   twos, NULL),
                   "`out` overlaps");
    whole.displacements = (int64_t[]){0, 5};
    EXPECT_REFUSED(convoy_allgather(job->world, &part, &whole, twos, NULL),
                   "part 1 is 2 from displacement 5");
    whole.displacements = (int64_t[]){4, 0};
    part.data = numbers + 1;
    EXPECT_REFUSED(convoy_allgather(job->world, &part, &whole, twos, NULL), "overlaps part 1");
    whole.strides[0] = -1;
    whole.data = numbers + 5;
    EXPECT_REFUSED(convoy_allgather(job->world, &part, &whole, twos, NULL), "not contiguous");
}

const struct test_case displacement_cases[] = {
    {"displacement.any_order", any_order, 1, MANY},
    {"displacement.refusals", refusals, 2, 2},
    {0},
};
