/* Large tensors go round a ring, in the order of the atlas, and every rank sends the least that it
 * can. The ring's stations are ranks, or in the layered form whole hosts. */
#include "coll/algorithm.h"

enum { RING_DEPTH = 2 }; /* the chunks that each rank has under way, at least */

/* Among n stations, a chunk gathers inputs in hops 0 to n - 1, and from that hop on leaves the
 * result. An allreduce makes all hops, a reduce-scatter the first half, and an allgather the
 * second. A station takes `lead` chunks through each hop in turn. */
struct passage {
    int64_t chunk;
    int hop;
    bool is_first, is_last;
    bool gathers, has_result; /* both, at the station that makes the result */
};

static int hop_count(const struct schedule *schedule, int stations)
{
    return schedule->task.pattern == PATTERN_ALLREDUCE ? 2 * stations - 1 : stations;
}

static struct passage passage_at(const struct schedule *schedule, int stations, int64_t index)
{
    int hops = hop_count(schedule, stations), depth = schedule->lead;
    int made = (int)(index / depth % hops);
    int hop = made + (schedule->task.pattern == PATTERN_ALLGATHER ? stations - 1 : 0);
    return (struct passage){.chunk = index / depth / hops * depth + index % depth,
                            .hop = hop,
                            .is_first = made == 0,
                            .is_last = made == hops - 1,
                            .gathers = hop < stations,
                            .has_result = hop >= stations - 1};
}

/* Selects a chunk of a rank's part, or in an allreduce of a share. */
static bool select_owned(const struct schedule *schedule, int rank, int share, int64_t chunk,
                         struct step *step)
{
    if (schedule->task.pattern == PATTERN_ALLREDUCE)
        return select_chunk(schedule, share_of(schedule, share), chunk, step);
    bool exists = select_chunk(schedule, part_of(schedule, rank), chunk, step);
    *(schedule->task.pattern == PATTERN_ALLGATHER ? &step->from : &step->to) =
        chunk * schedule->chunk;
    return exists;
}

/* For a step that has its sources. */
static void pass_on(struct passage passage, int next, struct step *step)
{
    step->reduce = step->source_count > 1;
    step->partial_result = step->reduce && !passage.has_result;
    if (passage.has_result) {
        step->store = PLACE_OUTPUT;
        step->lands_at = step->to;
    }
    if (!passage.is_last)
        add_target(step, next);
}

/* Returns the passages that each station makes. */
static int64_t plan_passages(struct schedule *schedule, int stations, int shares, int depth)
{
    if (schedule->task.pattern != PATTERN_ALLGATHER)
        chunk_for_partials(schedule);
    int64_t chunks = schedule->task.pattern == PATTERN_ALLREDUCE
                         ? cut_shares(schedule, shares, RING_DEPTH)
                         : chunks_in(schedule, largest_part(schedule, schedule->task.starts));
    schedule->lead = (int)MAX(MIN(depth, chunks), RING_DEPTH);
    return ROUND_UP(chunks, schedule->lead) * hop_count(schedule, stations);
}

/* ---- A ring of ranks: only one of its links enters and leaves each host ---- */

static void describe_ring(const struct schedule *schedule, int64_t index, struct step *step)
{
    const struct atlas *atlas = schedule->task.atlas;
    struct passage passage = passage_at(schedule, schedule->size, index);
    int rank = schedule->task.rank, owner = atlas_neighbour(atlas, rank, -passage.hop - 1);
    if (!select_owned(schedule, owner, owner, passage.chunk, step))
        return;
    if (!passage.is_first)
        add_source(step, atlas_neighbour(atlas, rank, -1), passage.hop > 1 && passage.gathers);
    if (passage.gathers)
        add_source(step, PLACE_INPUT, false);
    pass_on(passage, atlas_neighbour(atlas, rank, 1), step);
}

void plan_ring(struct schedule *schedule)
{
    use_pieces(schedule);
    /* Only the links between hosts hold many frames, and the ranks of a host fill one together. */
    int depth = schedule->task.depth, hosts = schedule->task.atlas->host_count;
    depth = (int)MAX(MIN(depth, 4), (int64_t)depth * hosts / schedule->size);
    schedule->describe = describe_ring;
    schedule->steps = plan_passages(schedule, schedule->size, schedule->size, depth);
}

/* ---- Rings of hosts, side by side ----
 *
 * The first ranks of all hosts form one ring, the second ranks another, and so on while every host
 * has one. Each reduces its host's inputs for its ring's shares, and hands the results to its host.
 * So all cards carry traffic, and a rank sends only its own ring's shares to another host. */

static int rank_on(const struct atlas *atlas, int host, int place)
{
    return atlas->ranks[atlas->host_starts[host % atlas->host_count] + place];
}

static void serve_ring(const struct schedule *schedule, struct passage passage, int ring,
                       struct step *step)
{
    const struct task *task = &schedule->task;
    const struct atlas *atlas = task->atlas;
    int host = atlas->hosts[task->rank];
    int count = atlas->host_starts[host + 1] - atlas->host_starts[host];
    if (!passage.is_first)
        add_source(step, rank_on(atlas, host + atlas->host_count - 1, ring), passage.gathers);
    for (int place = 0; place < count && passage.gathers; place++)
        if (task->pattern != PATTERN_ALLGATHER || place == ring)
            add_input(schedule, step, rank_on(atlas, host, place));
    pass_on(passage, rank_on(atlas, host + 1, ring), step);
    for (int place = 0; place < count && passage.has_result; place++)
        if (task->pattern != PATTERN_REDUCE_SCATTER && place != ring)
            add_target(step, rank_on(atlas, host, place));
}

/* A turn gives each ring the input for one passage, serves this rank's ring for the passage before,
 * and takes each ring's result of the one before that. */
static void describe_layered(const struct schedule *schedule, int64_t index, struct step *step)
{
    const struct task *task = &schedule->task;
    const struct atlas *atlas = task->atlas;
    int rings = atlas->fewest, hosts = atlas->host_count, host = atlas->hosts[task->rank];
    int place = atlas->positions[task->rank] - atlas->host_starts[host];
    int moves = 2 * rings + 1, move = (int)(index % moves);
    int ring = move == rings ? place : move % (rings + 1);
    int64_t number = index / moves - (move >= rings) - (move > rings);
    if (number < 0 || ring >= rings || (move != rings && ring == place))
        return;
    struct passage passage = passage_at(schedule, hosts, number);
    int home = (host + 2 * hosts - passage.hop - 1) % hosts, server = rank_on(atlas, host, ring);
    if (!select_owned(schedule, rank_on(atlas, home, ring), home * rings + ring, passage.chunk,
                      step))
        return;
    if (move == rings)
        serve_ring(schedule, passage, ring, step);
    else if (move < rings && passage.gathers && task->pattern != PATTERN_ALLGATHER)
        add_send(step, PLACE_INPUT, server);
    else if (move > rings && passage.has_result && task->pattern != PATTERN_REDUCE_SCATTER)
        add_copy(step, server, PLACE_OUTPUT);
}

void plan_layered(struct schedule *schedule)
{
    use_pieces(schedule);
    int rings = schedule->task.atlas->fewest, hosts = schedule->task.atlas->host_count;
    int depth = MAX(schedule->task.depth, NETWORK_LEAD);
    schedule->describe = describe_layered;
    schedule->steps = (plan_passages(schedule, hosts, hosts * rings, depth) + 2) * (2 * rings + 1);
}
