/* The schedules, run by the real executor for all ranks in one thread, in random order, over links
 * that hold the fewest frames with which none deadlocks. */
#include "unit/unit.h"

#include "coll/collective.h"
#include "unit/reduce/reduce_reference.h"

enum { MAX_RANKS = 33, LINK_FRAMES = 4 };

_Static_assert((LINK_FRAMES + 1) * FRAME_MAX <= RAIL_CAPACITY, "a ring may waste one frame's room");

struct queue {
    unsigned written, read;
    struct frame frames[LINK_FRAMES];
    void *payloads[LINK_FRAMES]; /* of exactly the size reserved, for a sanitizer's sake */
};

static struct rank {
    struct exchange exchange;
    struct collective collective;
    enum collective_state state;
    struct layout input, output;
    char *memory[2];
    struct queue to[MAX_RANKS];
} ranks[MAX_RANKS];

static int size;

static struct queue *queue_between(int from, int to)
{
    assert_in_range(from, 0, size - 1);
    assert_in_range(to, 0, size - 1);
    assert_int_not_equal(from, to);
    return &ranks[from].to[to];
}

static void *reserve(struct exchange *exchange, int rank, size_t length)
{
    struct queue *queue = queue_between(exchange->rank, rank);
    assert_in_range(length, 0, FRAME_MAX);
    if (queue->written - queue->read == LINK_FRAMES)
        return NULL;
    void **payload = &queue->payloads[queue->written % LINK_FRAMES];
    free(*payload);
    return *payload = malloc(MAX(length, 1));
}

static void fill(struct exchange *exchange, int rank, void *room, const void *bytes, size_t length)
{
    (void)exchange, (void)rank;
    memcpy(room, bytes, length);
}

static void commit(struct exchange *exchange, int rank, struct frame *frame)
{
    struct queue *queue = queue_between(exchange->rank, rank);
    queue->frames[queue->written++ % LINK_FRAMES] = *frame;
}

static const void *peek(struct exchange *exchange, int rank, struct frame *frame)
{
    struct queue *queue = queue_between(rank, exchange->rank);
    if (queue->read == queue->written)
        return NULL;
    *frame = queue->frames[queue->read % LINK_FRAMES];
    return queue->payloads[queue->read % LINK_FRAMES];
}

static void consume(struct exchange *exchange, int rank, size_t length)
{
    struct queue *queue = queue_between(rank, exchange->rank);
    assert_int_equal(length, queue->frames[queue->read++ % LINK_FRAMES].length);
}

/* By the group's size: one host, a host for each rank, or several ranks on each. */
static uint64_t host_of(int rank)
{
    return (uint64_t)(size % 3 == 0 ? 0 : size % 3 == 1 ? rank : rank % (size / 3 + 1));
}

static void reset(int new_size)
{
    static const struct exchange_methods methods = {reserve, fill, commit, peek, consume};
    for (int i = 0; i < MAX_RANKS; i++) {
        for (int j = 0; j < MAX_RANKS * LINK_FRAMES; j++)
            free(ranks[i].to[j / LINK_FRAMES].payloads[j % LINK_FRAMES]);
        exchange_destroy(&ranks[i].exchange);
        free(ranks[i].memory[0]);
        free(ranks[i].memory[1]);
        ranks[i] = (struct rank){.exchange = {.methods = &methods, .rank = i, .size = new_size}};
    }
    size = new_size;
    uint64_t hosts[MAX_RANKS];
    for (int i = 0; i < size; i++)
        hosts[i] = host_of(i);
    for (int i = 0; i < size; i++)
        assert_true(atlas_build(&ranks[i].exchange.atlas, hosts, size));
}

/* Runs all but the rank `absent` until none can move, and returns how many are in `state`. */
static int run(int absent, enum collective_state state)
{
    for (int i = 0; i < size; i++)
        collective_start(&ranks[i].collective, &ranks[i].exchange);
    for (bool moved = true; moved;) {
        moved = false;
        int first = (int)random_between(0, size - 1),
            direction = random_between(0, 1) ? 1 : size - 1;
        for (int i = 0; i < size; i++) {
            struct rank *rank = &ranks[(first + i * direction) % size];
            if (rank->exchange.rank == absent ||
                (rank->state != COLLECTIVE_BLOCKED && rank->state != COLLECTIVE_MOVED))
                continue;
            rank->state = collective_advance(&rank->collective, &rank->exchange);
            moved |= rank->state != COLLECTIVE_BLOCKED;
        }
    }
    int count = 0;
    for (int i = 0; i < size; i++)
        count += ranks[i].state == state;
    return count;
}

static void run_to_the_end(void)
{
    assert_int_equal(run(-1, COLLECTIVE_DONE), size);
    for (int i = 0; i < size; i++) {
        struct debt debt = {0};
        collective_leave_debt(&ranks[i].collective, &debt);
        assert_int_equal(collective_collect_debt(&ranks[i].collective, &ranks[i].exchange, &debt),
                         COLLECTIVE_MOVED);
    }
    for (int i = 0; i < size; i++)
        for (int j = 0; j < size; j++)
            assert_int_equal(ranks[i].to[j].read, ranks[i].to[j].written);
}

/* One tensor in four is reversed, which takes it through the executor's strided detour. */
static struct layout create_tensor(char **memory, convoy_dtype dtype, int64_t count)
{
    *memory = calloc((size_t)count + 1, dtype_size(dtype));
    assert_non_null(*memory);
    convoy_tensor tensor = convoy_vector(*memory, dtype, count);
    if (random_between(0, 3) == 0) {
        tensor.data = *memory + (size_t)count * dtype_size(dtype);
        tensor.strides[0] = -1;
    }
    struct layout layout;
    assert_int_equal(layout_init(&layout, &tensor, LAYOUT_WRITE, "tensor"), CONVOY_OK);
    return layout;
}

static void post_allreduce(struct rank *rank, convoy_dtype dtype, convoy_op op, int64_t count)
{
    rank->input = rank->output = create_tensor(&rank->memory[0], dtype, count);
    if (random_between(0, 1))
        rank->output = create_tensor(&rank->memory[1], dtype, count);
    rank->collective = (struct collective){
        .signature = signature_make(COLLECTIVE_ALLREDUCE, dtype, op, (uint64_t)count, 0)};
    collective_describe(&rank->collective, PATTERN_ALLREDUCE, &rank->input, &rank->output, 1);
}

/* Tensors repeat a pattern whose length is a prime, so that no chunk looks like its neighbour. */
enum { PERIOD = 251, PATTERN_SIZE = PERIOD * 16 };

static void write_pattern(const struct layout *layout, const char *pattern)
{
    size_t period = PERIOD * dtype_size(layout->dtype);
    for (size_t offset = 0; offset < layout->size; offset += period)
        layout_write(layout, offset, MIN(period, layout->size - offset), pattern);
}

static void assert_pattern(const struct layout *layout, const char *pattern)
{
    char got[PATTERN_SIZE];
    size_t period = PERIOD * dtype_size(layout->dtype);
    for (size_t offset = 0; offset < layout->size; offset += period) {
        layout_read(layout, offset, MIN(period, layout->size - offset), got);
        if (memcmp(got, pattern, MIN(period, layout->size - offset)) != 0)
            fail_msg("%d ranks, %jd %s: wrong from byte %zu on", size, (intmax_t)layout->count,
                     convoy_dtype_name(layout->dtype), offset);
    }
}

/* Whole numbers up to 255 have an exact sum in float32, in any order, but not in 16 bits. */
static void check_allreduce(int ranks_in_all, convoy_dtype dtype, convoy_op op, int64_t count)
{
    static char patterns[MAX_RANKS][PATTERN_SIZE], partial[PATTERN_SIZE], expected[PATTERN_SIZE];
    reset(ranks_in_all);
    for (int i = 0; i < size; i++) {
        random_fill(patterns[i], PERIOD * dtype_size(dtype));
        for (size_t j = 0; j < PERIOD && dtype > CONVOY_UINT64; j++)
            put_real(patterns[i], dtype, j, (double)random_between(-100, 255));
        post_allreduce(&ranks[i], dtype, op, count);
        write_pattern(&ranks[i].input, patterns[i]);
        reference_reduce(&(struct reduction){.dtype = dtype,
                                             .op = op,
                                             .input_count = i ? 2 : 1,
                                             .partial_inputs = 2,
                                             .partial_output = i < size - 1,
                                             .divisor = size,
                                             .count = PERIOD,
                                             .inputs = {patterns[i], partial},
                                             .output = i < size - 1 ? partial : expected});
    }
    run_to_the_end();
    for (int i = 0; i < size; i++) {
        assert_pattern(&ranks[i].output, expected);
        if (ranks[i].memory[1])
            assert_pattern(&ranks[i].input, patterns[i]);
    }
}

static struct schedule plan_allreduce(int rank, int64_t count, convoy_dtype dtype)
{
    struct schedule schedule = {
        .task = {
            .dtype = dtype, .rank = rank, .count = count, .atlas = &ranks[rank].exchange.atlas}};
    schedule_plan(&schedule);
    return schedule;
}

/* The least count at which the algorithm differs from that for one element; or a frame's worth. */
static int64_t threshold(int ranks_in_all, convoy_dtype dtype)
{
    reset(ranks_in_all);
    struct schedule small = plan_allreduce(0, 1, dtype);
    for (int64_t count = 2; count <= small.chunk; count++)
        if (plan_allreduce(0, count, dtype).describe != small.describe)
            return count;
    return small.chunk + 1;
}

TEST(allreduce_at_every_size_and_beside_each_threshold)
{
    const struct {
        convoy_dtype dtype;
        convoy_op op;
    } cases[] = {{CONVOY_UINT64, CONVOY_SUM},      {CONVOY_BFLOAT16, CONVOY_AVG},
                 {CONVOY_INT8, CONVOY_AVG},        {CONVOY_INT64, CONVOY_AVG},
                 {CONVOY_FLOAT8_E5M2, CONVOY_SUM}, {CONVOY_FLOAT32, CONVOY_MAX}};
    for (int n = 1; n <= MAX_RANKS; n++) {
        for (size_t i = 0; i < COUNT_OF(cases); i++) {
            int64_t edge = threshold(n, cases[i].dtype);
            const int64_t counts[] = {0, 1, edge - 1, edge, random_between(edge, 4 * edge)};
            for (size_t j = 0; j < COUNT_OF(counts); j++)
                check_allreduce(n, cases[i].dtype, cases[i].op, counts[j]);
        }
    }
}

TEST(allreduce_of_many_segments)
{
    const int sizes[] = {1, 2, 3, 4, 7, 8, 9, 10, 11};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        int64_t frames = 5 * (int64_t)sizes[i];
        check_allreduce(sizes[i], CONVOY_UINT32, CONVOY_SUM, frames * (int64_t)FRAME_MAX / 4);
        check_allreduce(sizes[i], CONVOY_FLOAT16, CONVOY_AVG, frames * (int64_t)FRAME_MAX / 4 + 1);
        check_allreduce(sizes[i], CONVOY_INT16, CONVOY_AVG, frames * (int64_t)FRAME_MAX / 8 + 1);
    }
    check_allreduce(2, CONVOY_FLOAT32, CONVOY_SUM, 3 << 20); /* past where stores begin to stream */
}

TEST(all_ranks_get_the_same_bits_in_every_run)
{
    enum { COUNT = 20000 };
    static float values[COUNT + MAX_RANKS], first[COUNT], got[COUNT];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = ldexpf((float)random_between(-999999, 999999), (int)random_between(-9, 9));
    for (int round = 0; round < 4 * MAX_RANKS; round++) {
        reset(round / 4 + 1);
        for (int i = 0; i < size; i++) {
            post_allreduce(&ranks[i], CONVOY_FLOAT32, CONVOY_SUM, round % 4 < 2 ? 100 : COUNT);
            layout_write(&ranks[i].input, 0, ranks[i].input.size, values + i);
        }
        run_to_the_end();
        if (round % 2 == 0)
            layout_read(&ranks[0].output, 0, ranks[0].output.size, first);
        for (int i = 0; i < size; i++) {
            layout_read(&ranks[i].output, 0, ranks[i].output.size, got);
            assert_memory_equal(got, first, ranks[i].output.size);
        }
    }
}

static const int64_t counts_of_each_kind[] = {0, 1, 3000, 40000};

TEST(nobody_finishes_while_a_rank_is_absent)
{
    for (int n = 2; n <= MAX_RANKS; n++) {
        for (size_t j = 0; j < COUNT_OF(counts_of_each_kind); j++) {
            reset(n);
            for (int i = 0; i < size; i++)
                post_allreduce(&ranks[i], CONVOY_INT32, CONVOY_SUM, counts_of_each_kind[j]);
            assert_int_equal(run((int)random_between(0, size - 1), COLLECTIVE_DONE), 0);
        }
    }
}

/* Ranks in different algorithms may wait for each other without a frame to compare. The group then
 * finds the mismatch by asking; the executor only has to withhold success. */
TEST(nobody_finishes_if_a_rank_disagrees)
{
    for (int n = 2; n <= MAX_RANKS; n++) {
        for (size_t pair = 0; pair < 16; pair++) {
            reset(n);
            int64_t usual = counts_of_each_kind[pair / 4], other = counts_of_each_kind[pair % 4];
            int odd = (int)random_between(0, size - 1);
            for (int i = 0; i < size; i++)
                post_allreduce(&ranks[i], i == odd && usual == other ? CONVOY_UINT32 : CONVOY_INT32,
                               CONVOY_SUM, i == odd ? other : usual);
            assert_int_equal(run(-1, COLLECTIVE_DONE), 0);
        }
    }
}

static void check_broadcast(int ranks_in_all, int root, int64_t count)
{
    char pattern[PATTERN_SIZE];
    random_fill(pattern, sizeof pattern);
    reset(ranks_in_all);
    for (int i = 0; i < size; i++) {
        ranks[i].output = create_tensor(&ranks[i].memory[0], CONVOY_COMPLEX128, count);
        ranks[i].collective =
            (struct collective){.signature = signature_make(COLLECTIVE_BROADCAST, CONVOY_COMPLEX128,
                                                            0, (uint64_t)count, (uint32_t)root)};
        collective_describe(&ranks[i].collective, PATTERN_BROADCAST, &ranks[i].output,
                            &ranks[i].output, 1);
        ranks[i].collective.task.root = root;
    }
    write_pattern(&ranks[root].output, pattern);
    run_to_the_end();
    for (int i = 0; i < size; i++)
        assert_pattern(&ranks[i].output, pattern);
}

TEST(broadcast_at_every_size_from_every_root)
{
    for (int n = 1; n <= MAX_RANKS; n++) {
        for (int root = 0; root < n; root++)
            check_broadcast(n, root, random_between(0, 20));
        check_broadcast(n, n / 2, 4 * (int64_t)FRAME_MAX / 16 + n % 3 - 1);
    }
}

/* Too large to run, but every element must be stored once, in steps that fit a frame. */
TEST(schedules_cover_more_elements_than_32_bits_count)
{
    const int64_t count = (INT64_C(1) << 32) + 12345;
    for (int n = 2; n <= 12; n += 5) {
        reset(n);
        struct schedule schedule = plan_allreduce(n - 1, count, CONVOY_UINT8);
        int64_t stored = 0, end = 0;
        for (int64_t index = 0; index < schedule.steps; index++) {
            struct step step;
            schedule_step(&schedule, index, &step);
            if (step.source_count > 0 && step.store == PLACE_OUTPUT) {
                assert_in_range(step.count, 1, FRAME_MAX);
                stored += step.count;
                end = MAX(end, step.to + step.count);
            }
        }
        assert_int_equal(stored, count);
        assert_int_equal(end, count);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(allreduce_at_every_size_and_beside_each_threshold),
        cmocka_unit_test(allreduce_of_many_segments),
        cmocka_unit_test(all_ranks_get_the_same_bits_in_every_run),
        cmocka_unit_test(nobody_finishes_while_a_rank_is_absent),
        cmocka_unit_test(nobody_finishes_if_a_rank_disagrees),
        cmocka_unit_test(broadcast_at_every_size_from_every_root),
        cmocka_unit_test(schedules_cover_more_elements_than_32_bits_count),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
