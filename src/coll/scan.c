/* Scans by doubling, chunk after chunk. After the round of distance d, a rank's scratch buffer
 * holds the reduction of the 2d ranks up to its own. An exclusive scan then moves each result one
 * rank on. Data flows only to higher ranks, so lower ones run ahead by as much as the links hold.
 */
#include "coll/algorithm.h"

/* Loading, a send and a reduction for each round, and two moves for the result. */
static int moves_in_chunk(const struct schedule *schedule)
{
    int rounds = schedule->size > 1 ? 32 - __builtin_clz((unsigned)schedule->size - 1) : 0;
    return 2 * rounds + 3;
}

static void reduce_into_scratch(struct step *step)
{
    step->reduce = step->partial_result = true;
    step->store = PLACE_SCRATCH;
    step->to = 0;
}

static void describe_round(const struct schedule *schedule, int move, struct step *step)
{
    int rank = schedule->task.rank, distance = 1 << move / 2;
    if (move % 2 == 0 && rank + distance < schedule->size) {
        add_source(step, PLACE_SCRATCH, true);
        add_target(step, rank + distance);
        step->partial_result = true;
    } else if (move % 2 == 1 && rank >= distance) {
        add_source(step, rank - distance, true);
        add_source(step, PLACE_SCRATCH, true);
        reduce_into_scratch(step);
    }
}

static void describe_scan(const struct schedule *schedule, int64_t index, struct step *step)
{
    int moves = moves_in_chunk(schedule), move = (int)(index % moves), rank = schedule->task.rank;
    bool shifts = schedule->task.pattern == PATTERN_EXCLUSIVE_SCAN;
    select_chunk(schedule, whole_of(schedule), index / moves, step);
    if (move == 0) {
        add_source(step, PLACE_INPUT, false);
        reduce_into_scratch(step);
        return;
    }
    step->from = 0;
    if (move < moves - 2) {
        describe_round(schedule, move - 1, step);
    } else if (move == moves - 2 && (!shifts || rank + 1 < schedule->size)) {
        add_source(step, PLACE_SCRATCH, true);
        step->reduce = true;
        if (shifts)
            add_target(step, rank + 1);
        else
            step->store = PLACE_OUTPUT;
    } else if (move == moves - 1 && shifts && rank > 0) {
        add_copy(step, rank - 1, PLACE_OUTPUT);
    }
}

void plan_scan(struct schedule *schedule)
{
    chunk_for_partials(schedule);
    schedule->describe = describe_scan;
    schedule->steps = chunks_in(schedule, schedule->task.count) * moves_in_chunk(schedule);
    schedule->needs_scratch = true;
    schedule->proof = PROOF_BARRIER_FIRST;
}
