/* Large tensors go round a ring, in the order of the atlas. Every rank sends the least that it can,
 * and only one link of the ring enters and leaves each host. */
#include "coll/algorithm.h"

enum { RING_DEPTH = 2 }; /* the chunks that each rank has under way, at least */

/* A chunk gathers inputs in hops 0 to size - 1, and from that hop on leaves the result. An
 * allreduce makes all hops, a reduce-scatter the first half, and an allgather the second. */
static int first_hop(const struct schedule *schedule)
{
    return schedule->task.pattern == PATTERN_ALLGATHER ? schedule->size - 1 : 0;
}

static int hop_count(const struct schedule *schedule)
{
    return schedule->task.pattern == PATTERN_ALLREDUCE ? 2 * schedule->size - 1 : schedule->size;
}

/* Selects the chunk of this number among those whose result is made at `owner`. */
static bool select_owned(const struct schedule *schedule, int owner, int64_t chunk,
                         struct step *step)
{
    if (schedule->task.pattern == PATTERN_ALLREDUCE)
        return select_chunk(schedule, whole_of(schedule), chunk * schedule->size + owner, step);
    bool exists = select_chunk(schedule, part_of(schedule, owner), chunk, step);
    *(schedule->task.pattern == PATTERN_ALLGATHER ? &step->from : &step->to) =
        chunk * schedule->chunk;
    return exists;
}

static void describe_ring(const struct schedule *schedule, int64_t index, struct step *step)
{
    const struct task *task = &schedule->task;
    int turning = schedule->size - 1, first = first_hop(schedule), hops = hop_count(schedule);
    int depth = schedule->lead;
    int64_t hop = first + index / depth % hops;
    int64_t chunk = index / depth / hops * depth + index % depth;
    if (!select_owned(schedule, atlas_neighbour(task->atlas, task->rank, -hop - 1), chunk, step))
        return;
    if (hop > first)
        add_source(step, atlas_neighbour(task->atlas, task->rank, -1), hop > 1 && hop <= turning);
    if (hop <= turning)
        add_source(step, PLACE_INPUT, false);
    step->reduce = step->source_count == 2;
    step->partial_result = step->reduce && hop < turning;
    if (hop >= turning) {
        step->store = PLACE_OUTPUT;
        step->lands_at = step->to;
    }
    if (hop < first + hops - 1)
        add_target(step, atlas_neighbour(task->atlas, task->rank, 1));
}

void plan_ring(struct schedule *schedule)
{
    if (schedule->task.pattern != PATTERN_ALLGATHER)
        chunk_for_partials(schedule);
    /* The size of a chunk decides the order of a sum, so it does not depend on the depth. */
    int64_t chunks =
        schedule->task.pattern == PATTERN_ALLREDUCE
            ? RING_DEPTH * balance_chunks(schedule, (int64_t)schedule->size * RING_DEPTH)
            : chunks_in(schedule, largest_part(schedule, schedule->task.starts));
    schedule->describe = describe_ring;
    /* Only the links between hosts hold many frames, and the ranks of a host fill one together. */
    int depth = schedule->task.depth, hosts = schedule->task.atlas->host_count;
    int64_t share = MAX(MIN(depth, 4), (int64_t)depth * hosts / schedule->size);
    schedule->lead = (int)MAX(MIN(share, chunks), RING_DEPTH);
    schedule->steps = ROUND_UP(chunks, schedule->lead) * hop_count(schedule);
}
