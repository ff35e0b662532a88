/* Allreduce among few ranks, where each reduction takes all inputs at once. No partial result
 * travels, so 8- and 16-bit floats cross the links at their own size. */
#include "coll/algorithm.h"

/* Everybody sends everything to everybody, and all reduce it alike. */
static void describe_direct(const struct schedule *schedule, int64_t index, struct step *step)
{
    if (index % 2 == 1) {
        if (select_chunk(schedule, whole_of(schedule), index / 2 - schedule->lead, step))
            reduce_all_inputs(schedule, step);
    } else if (schedule->size > 1 && select_chunk(schedule, whole_of(schedule), index / 2, step)) {
        add_source(step, PLACE_INPUT, false);
        target_all_others(schedule, step);
        step->lendable = !schedule->task.in_place;
    }
}

void plan_direct(struct schedule *schedule)
{
    use_pieces(schedule);
    int64_t chunks = chunks_in(schedule, schedule->task.count);
    schedule->describe = describe_direct;
    schedule->lead = lead_for(schedule, chunks);
    schedule->steps = 2 * (chunks + schedule->lead);
}

/* Each rank reduces one share. A turn scatters a chunk of every share, reduces the one that lies
 * `lead` before it, and gathers those as far before that. */
static void describe_split(const struct schedule *schedule, int64_t index, struct step *step)
{
    int size = schedule->size, move = (int)(index % (2 * size - 1)) + 1;
    int64_t chunk =
        index / (2 * size - 1) - (int64_t)schedule->lead * ((move >= size) + (move > size));
    int owner = rank_after(schedule, move <= size ? move : size - move);
    if (!select_chunk(schedule, share_of(schedule, owner), chunk, step))
        return;
    if (move < size) {
        add_send(step, PLACE_INPUT, owner);
    } else if (move == size) {
        reduce_all_inputs(schedule, step);
        target_all_others(schedule, step);
        step->lands_at = step->to;
    } else {
        add_copy(step, owner, PLACE_OUTPUT);
    }
}

void plan_split(struct schedule *schedule)
{
    use_pieces(schedule);
    int64_t chunks = cut_shares(schedule, schedule->size, 1);
    schedule->describe = describe_split;
    schedule->lead = (int)CLAMP(schedule->task.depth / 2, 1, chunks);
    schedule->steps = (chunks + 2 * (int64_t)schedule->lead) * (2 * schedule->size - 1);
}

/* With the bits that a ring on one host gives. */
void plan_turned_split(struct schedule *schedule)
{
    plan_split(schedule);
    schedule->sums_as_ring = true;
}
