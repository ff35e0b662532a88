/* The algorithms, and the table of when each applies.
 *
 *              up to 8 ranks            more
 *   small      direct: 1 hop            recursive doubling: log n hops
 *   large      scatter and gather       ring
 *   spread     flat                     binary tree
 *
 * Two ranks always go direct, since that moves no more bytes than scattering would. The order of
 * every reduction depends on rank, size and count alone, which makes results reproducible. */
#include "coll/schedule.h"

#include "tensor/dtype.h"
#include "wire/link.h"

#define DIRECT_MAX_BYTES (32 * KIB) /* that one rank sends in all */
#define DOUBLING_MAX_BYTES (16 * KIB)

enum {
    DIRECT_LEAD = 1, /* chunks sent ahead of the one being reduced, to ride out jitter */
    RING_DEPTH = 2,  /* chunks that each rank has under way */
};

static void add_source(struct step *step, int place, bool partial)
{
    step->partial_sources |= (unsigned)partial << step->source_count;
    step->sources[step->source_count++] = place;
}

static void add_target(struct step *step, int rank)
{
    step->targets[step->target_count++] = rank;
}

static void target_all_others(const struct schedule *schedule, struct step *step)
{
    for (int rank = 0; rank < schedule->size; rank++)
        if (rank != schedule->rank)
            add_target(step, rank);
}

static void reduce_all_inputs(const struct schedule *schedule, struct step *step)
{
    for (int rank = 0; rank < schedule->size; rank++)
        add_source(step, rank == schedule->rank ? PLACE_INPUT : rank, false);
    step->reduce = true;
    step->store = PLACE_OUTPUT;
}

/* False if the tensor has no such chunk. An empty tensor has one. */
static bool select_chunk(const struct schedule *schedule, int64_t chunk, struct step *step)
{
    step->offset = chunk * schedule->chunk;
    step->count = MIN(schedule->chunk, schedule->count - step->offset);
    return chunk == 0 || (chunk > 0 && step->count > 0);
}

static int64_t chunk_count(const struct schedule *schedule)
{
    return schedule->count <= schedule->chunk ? 1 : DIVIDE_UP(schedule->count, schedule->chunk);
}

static int neighbour(const struct schedule *schedule, int64_t distance)
{
    int64_t rank = (schedule->rank + distance) % schedule->size;
    return (int)(rank < 0 ? rank + schedule->size : rank);
}

static int64_t direct_lead(const struct schedule *schedule)
{
    return schedule->count > schedule->chunk ? DIRECT_LEAD : 0;
}

/* Everybody sends everything to everybody, and all reduce it alike. */
static void describe_direct(const struct schedule *schedule, int64_t index, struct step *step)
{
    if (index % 2 == 1) {
        if (select_chunk(schedule, index / 2 - direct_lead(schedule), step))
            reduce_all_inputs(schedule, step);
    } else if (schedule->size > 1 && select_chunk(schedule, index / 2, step)) {
        add_source(step, PLACE_INPUT, false);
        target_all_others(schedule, step);
    }
}

/* Of each segment of `size` chunks, rank r reduces chunk r. A turn scatters one segment, reduces
 * the one before, and gathers the one before that. */
static void describe_scatter(const struct schedule *schedule, int64_t index, struct step *step)
{
    int size = schedule->size;
    int64_t turn = index / (2 * size - 1), move = index % (2 * size - 1) + 1;
    int64_t segment = turn - (move >= size) - (move > size);
    int owner = neighbour(schedule, move);
    if (!select_chunk(schedule, segment * size + owner, step))
        return;
    if (move < size) {
        add_source(step, PLACE_INPUT, false);
        add_target(step, owner);
    } else if (move == size) {
        reduce_all_inputs(schedule, step);
        target_all_others(schedule, step);
    } else {
        add_source(step, owner, false);
        step->store = PLACE_OUTPUT;
    }
}

static int floor_log2(int value)
{
    return 31 - __builtin_clz((unsigned)value);
}

/* Ranks beyond the largest power of two hand their input to a partner first, and get the result
 * from it last. Between those, step 2k + 1 sends in round k, and step 2k + 2 reduces. */
static void describe_doubling(const struct schedule *schedule, int64_t index, struct step *step)
{
    int rank = schedule->rank, rounds = floor_log2(schedule->size), core = 1 << rounds;
    bool has_extra = rank + core < schedule->size;
    select_chunk(schedule, 0, step);
    if (rank >= core) {
        if (index == 0) {
            add_source(step, PLACE_INPUT, false);
            add_target(step, rank - core);
        } else if (index == 1) {
            add_source(step, rank - core, false);
            step->store = PLACE_OUTPUT;
        }
        return;
    }
    step->reduce = index % 2 == 0;
    step->partial_result = index < schedule->steps - 1;
    if (index == 0) {
        add_source(step, PLACE_INPUT, false);
        if (has_extra)
            add_source(step, rank + core, false);
        step->store = PLACE_SCRATCH;
        return;
    }
    int partner = rank ^ (1 << ((index - 1) / 2));
    if (!step->reduce) {
        add_source(step, PLACE_SCRATCH, true);
        add_target(step, partner);
        return;
    }
    add_source(step, rank < partner ? PLACE_SCRATCH : partner, true);
    add_source(step, rank < partner ? partner : PLACE_SCRATCH, true);
    step->store = step->partial_result ? PLACE_SCRATCH : PLACE_OUTPUT;
    if (!step->partial_result && has_extra)
        add_target(step, rank + core);
}

/* Each chunk goes round twice: gathering inputs for size - 1 hops, then leaving the result. */
static void describe_ring(const struct schedule *schedule, int64_t index, struct step *step)
{
    int size = schedule->size, hops = 2 * size - 1;
    int64_t lane = index % RING_DEPTH, hop = index / RING_DEPTH % hops;
    int64_t segment = index / RING_DEPTH / hops;
    int origin = neighbour(schedule, -hop);
    if (!select_chunk(schedule, (segment * RING_DEPTH + lane) * size + origin, step))
        return;
    if (hop > 0)
        add_source(step, neighbour(schedule, -1), hop > 1 && hop < size);
    if (hop < size)
        add_source(step, PLACE_INPUT, false);
    step->reduce = hop > 0 && hop < size;
    step->partial_result = hop > 0 && hop < size - 1;
    if (hop >= size - 1)
        step->store = PLACE_OUTPUT;
    if (hop < hops - 1)
        add_target(step, neighbour(schedule, 1));
}

static void describe_tree(const struct schedule *schedule, int64_t index, struct step *step)
{
    int size = schedule->size, fan = size <= STEP_MAX_PEERS ? size : 2;
    int position = neighbour(schedule, -schedule->root);
    select_chunk(schedule, index, step);
    add_source(step, position ? ((position - 1) / fan + schedule->root) % size : PLACE_OUTPUT,
               false);
    if (position)
        step->store = PLACE_OUTPUT;
    for (int child = position * fan + 1; child <= position * fan + fan && child < size; child++)
        add_target(step, (child + schedule->root) % size);
}

/* Shrinks the chunks until they fill whole segments of `width`, and returns the segments. */
static int64_t balance(struct schedule *schedule, int64_t width)
{
    int64_t segments = DIVIDE_UP(chunk_count(schedule), width);
    int64_t even = DIVIDE_UP(schedule->count, segments * width);
    schedule->chunk = MIN(schedule->chunk, ROUND_UP(even, CACHE_LINE));
    return segments;
}

static int64_t elements_in(size_t bytes, convoy_dtype dtype)
{
    return (int64_t)(bytes >> __builtin_ctzl(dtype_size(dtype)));
}

void schedule_allreduce(struct schedule *schedule, int rank, int size, int64_t count,
                        convoy_dtype dtype)
{
    *schedule = (struct schedule){
        .rank = rank, .size = size, .count = count, .chunk = elements_in(FRAME_MAX, dtype)};
    bool few = size <= STEP_MAX_PEERS;
    if (size <= 2 || (few && count <= elements_in(DIRECT_MAX_BYTES, dtype) / (size - 1))) {
        schedule->describe = describe_direct;
        schedule->steps = 2 * (chunk_count(schedule) + direct_lead(schedule));
    } else if (few) {
        schedule->describe = describe_scatter;
        schedule->steps = (balance(schedule, size) + 2) * (2 * size - 1);
    } else if (count <= elements_in(DOUBLING_MAX_BYTES, dtype)) {
        schedule->describe = describe_doubling;
        schedule->steps = 2 * floor_log2(size) + 1;
        schedule->needs_scratch = true;
    } else {
        schedule->describe = describe_ring;
        schedule->chunk = elements_in(FRAME_MAX, dtype_accumulator(dtype));
        schedule->steps =
            balance(schedule, (int64_t)size * RING_DEPTH) * (2 * size - 1) * RING_DEPTH;
    }
}

void schedule_spread(struct schedule *schedule, int rank, int size, int root, int64_t count,
                     convoy_dtype dtype)
{
    *schedule = (struct schedule){.describe = describe_tree,
                                  .rank = rank,
                                  .size = size,
                                  .root = root,
                                  .count = count,
                                  .chunk = elements_in(FRAME_MAX, dtype)};
    schedule->steps = size > 1 && count > 0 ? chunk_count(schedule) : 0;
}
