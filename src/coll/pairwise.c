/* Any pattern in one hop: each rank sends its data straight to the ranks that need it.
 *
 * A turn sends one chunk to every rank, and then takes an earlier chunk from every rank. Among few
 * ranks, those with nothing for each other still exchange an empty frame. It proves the signature
 * in the same hop, where a barrier would add one. */
#include "coll/algorithm.h"

/* Where data goes one way, short chunks let the receiver begin while the sender still copies. */
#define SHORT_CHUNK (16 * KIB)

static const struct range nothing = {0, 0};

static bool is_root(const struct schedule *schedule)
{
    return schedule->task.rank == schedule->task.root;
}

static struct range own_part(const struct schedule *schedule)
{
    return (struct range){0, part_of(schedule, schedule->task.rank).count};
}

/* What of the input goes to that rank. */
static struct range outgoing(const struct schedule *schedule, int to)
{
    switch (schedule->task.pattern) {
    case PATTERN_REDUCE:
        return to == schedule->task.root ? whole_of(schedule) : nothing;
    case PATTERN_BROADCAST:
        return is_root(schedule) ? whole_of(schedule) : nothing;
    case PATTERN_ALLGATHER:
        return own_part(schedule);
    case PATTERN_GATHER:
        return to == schedule->task.root ? own_part(schedule) : nothing;
    case PATTERN_SCATTER:
        return is_root(schedule) ? part_of(schedule, to) : nothing;
    default:
        return part_of(schedule, to);
    }
}

/* What of the output comes from that rank. */
static struct range incoming(const struct schedule *schedule, int from)
{
    switch (schedule->task.pattern) {
    case PATTERN_REDUCE:
        return is_root(schedule) ? whole_of(schedule) : nothing;
    case PATTERN_BROADCAST:
        return from == schedule->task.root && !is_root(schedule) ? whole_of(schedule) : nothing;
    case PATTERN_REDUCE_SCATTER:
        return own_part(schedule);
    case PATTERN_GATHER:
        return is_root(schedule) ? part_of(schedule, from) : nothing;
    case PATTERN_SCATTER:
        return from == schedule->task.root ? own_part(schedule) : nothing;
    case PATTERN_ALLTOALL:
        return parts_in(schedule, schedule->task.output_starts, from, from + 1);
    default:
        return part_of(schedule, from);
    }
}

static bool reduces(const struct schedule *schedule)
{
    return schedule->task.pattern == PATTERN_REDUCE ||
           schedule->task.pattern == PATTERN_REDUCE_SCATTER;
}

/* Every rank gets the same, so one step serves all, and a strided tensor is packed once. */
static bool multicasts(const struct schedule *schedule)
{
    return schedule->task.pattern == PATTERN_BROADCAST ||
           schedule->task.pattern == PATTERN_ALLGATHER;
}

static bool leaves_root(const struct schedule *schedule)
{
    return schedule->task.pattern == PATTERN_BROADCAST || schedule->task.pattern == PATTERN_SCATTER;
}

static bool meets_at_root(const struct schedule *schedule)
{
    return schedule->task.pattern == PATTERN_REDUCE || schedule->task.pattern == PATTERN_GATHER;
}

static bool only_sends(const struct schedule *schedule)
{
    return is_root(schedule) ? leaves_root(schedule) : meets_at_root(schedule);
}

/* Only the two ends know the size of a part in an uneven alltoall, so its frames state it. */
static int64_t claim_for(const struct schedule *schedule, struct range range)
{
    return schedule->proof == PROOF_BARRIER_LAST ? range.count + 1 : 0;
}

/* Where what this rank sends begins in the outputs of others, or -1 if they reduce it or if only
 * they know. */
static int64_t landing_of(const struct schedule *schedule)
{
    if (reduces(schedule) || schedule->task.output_starts || schedule->proof == PROOF_BARRIER_LAST)
        return -1;
    return leaves_root(schedule) ? 0 : part_of(schedule, schedule->task.rank).start;
}

static void send_chunk(const struct schedule *schedule, int to, int64_t chunk, struct step *step)
{
    struct range range = outgoing(schedule, to);
    if (!select_chunk(schedule, range, chunk, step))
        return;
    step->claim = claim_for(schedule, range);
    if (landing_of(schedule) >= 0)
        step->lands_at = landing_of(schedule) + chunk * schedule->chunk;
    add_source(step, PLACE_INPUT, false);
    if (multicasts(schedule))
        target_all_others(schedule, step);
    else
        add_target(step, to);
}

static void receive_chunk(const struct schedule *schedule, int from, int64_t chunk,
                          struct step *step)
{
    struct range range = incoming(schedule, from);
    step->claim = claim_for(schedule, range);
    if (select_chunk(schedule, range, chunk, step))
        add_copy(step, from, PLACE_OUTPUT);
}

/* Copies or reduces a chunk of what this rank has for itself. */
static void keep_chunk(const struct schedule *schedule, int64_t chunk, struct step *step)
{
    int rank = schedule->task.rank;
    struct range range = incoming(schedule, rank);
    if (!select_chunk(schedule, range, chunk, step))
        return;
    step->from += outgoing(schedule, rank).start - range.start;
    if (reduces(schedule))
        reduce_all_inputs(schedule, step);
    else if (step->count > 0)
        add_copy(step, PLACE_INPUT, PLACE_OUTPUT);
}

/* A link within a host holds only a few frames, however many the others need. */
static int lag_behind(const struct schedule *schedule, int from)
{
    const int *hosts = schedule->task.atlas->hosts;
    return hosts[from] == hosts[schedule->task.rank] ? MIN(schedule->lead, NETWORK_LEAD)
                                                     : schedule->lead;
}

static void describe_pairwise(const struct schedule *schedule, int64_t index, struct step *step)
{
    int size = schedule->size, moves = 2 * size - 1;
    int64_t turn = index < moves ? 0 : index / moves, behind = turn - schedule->lead;
    int move = (int)(index - turn * moves) + 1;
    bool among_many = schedule->proof == PROOF_BARRIER_FIRST;
    if (move < size) {
        if (multicasts(schedule) ? move == 1 : !among_many || only_sends(schedule))
            send_chunk(schedule, rank_after(schedule, move), turn, step);
    } else if (move == size) {
        if (!reduces(schedule) || !only_sends(schedule))
            keep_chunk(schedule, reduces(schedule) || only_sends(schedule) ? behind : turn, step);
    } else if (!reduces(schedule) && !only_sends(schedule)) {
        int from = rank_after(schedule, size - move);
        receive_chunk(schedule, from, turn - lag_behind(schedule, from), step);
    }
}

/* Among many ranks, all but the root deal with the root alone. */
static void describe_spoke(const struct schedule *schedule, int64_t index, struct step *step)
{
    if (only_sends(schedule))
        send_chunk(schedule, schedule->task.root, index, step);
    else
        receive_chunk(schedule, schedule->task.root, index, step);
}

void plan_pairwise(struct schedule *schedule)
{
    const struct task *task = &schedule->task;
    if (task->pattern == PATTERN_ALLTOALL && task->starts)
        schedule->proof = PROOF_BARRIER_LAST;
    else if (schedule->size > FEW_RANKS && task->pattern != PATTERN_ALLTOALL)
        schedule->proof = PROOF_BARRIER_FIRST;
    else if (schedule->size > 1 && only_sends(schedule))
        schedule->proof = PROOF_LATER;

    int64_t longest =
        task->pattern < PATTERN_ALLGATHER ? task->count : largest_part(schedule, task->starts);
    if (task->output_starts)
        longest = MAX(longest, largest_part(schedule, task->output_starts));
    bool one_way = leaves_root(schedule) || meets_at_root(schedule);
    bool sends_apart = !one_way && !multicasts(schedule);
    if (!sends_apart || 2 * schedule->size <= BACKLOG)
        use_pieces(schedule);
    if (one_way && task->atlas->host_count == 1 && !schedule->in_pieces &&
        longest <= 16 * elements_in(SHORT_CHUNK, task->dtype))
        schedule->chunk = elements_in(SHORT_CHUNK, task->dtype);

    if (schedule->proof == PROOF_BARRIER_FIRST && !is_root(schedule)) {
        schedule->describe = describe_spoke;
        schedule->steps = chunks_in(schedule, own_part(schedule).count);
        return;
    }
    int64_t chunks = chunks_in(schedule, longest);
    schedule->describe = describe_pairwise;
    schedule->lead = one_way ? 0 : lead_for(schedule, chunks);
    if (sends_apart && schedule->in_pieces)
        schedule->lead = MIN(schedule->lead, 1);
    /* Others wait for what the root sends, but not for what it keeps. */
    if (task->pattern == PATTERN_SCATTER && is_root(schedule))
        schedule->lead = (int)MIN(chunks - 1, (int64_t)(RAIL_CAPACITY / SHORT_CHUNK));
    schedule->steps = (chunks + schedule->lead) * (2 * schedule->size - 1);
}
