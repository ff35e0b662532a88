/* Small parts among many ranks: each frame packs the parts of several, so that rounds and links
 * grow with the logarithm of the group's size. */
#include "coll/algorithm.h"

/* ---- Gather, scatter and allgather on a tree ----
 *
 * Laid out in the order of seats, the parts of a subtree are one range. That row is cut into
 * segments of one frame, and each passes through the scratch buffer in these moves. */

enum move {
    MOVE_OWN,      /* between this rank's part and the segment */
    MOVE_CHILDREN, /* one for each */
    MOVE_PARENT = MOVE_CHILDREN + TREE_MAX_CHILDREN,
    MOVE_DOWN,  /* an allgather's segment, from the parent to the children */
    MOVE_SEATS, /* one for each, between the segment and the whole */
};

static bool has_whole(const struct schedule *schedule)
{
    return schedule->task.pattern == PATTERN_ALLGATHER || schedule->tree.parent < 0;
}

static int64_t move_count(const struct schedule *schedule)
{
    return MOVE_SEATS + (has_whole(schedule) ? schedule->size : 0);
}

static struct range seats_of(const struct schedule *schedule, int first, int end)
{
    return parts_in(schedule, schedule->task.seat_starts, first, end);
}

static int rank_at(const struct schedule *schedule, int seat)
{
    return atlas_rank_at(schedule->task.atlas, schedule->task.root, seat);
}

/* Moves what the segment has of `range` between the scratch buffer and `place`. If that is a
 * tensor, the range begins at its element `start`. */
static void move_range(struct range segment, struct range range, int place, int64_t start,
                       bool inward, struct step *step)
{
    struct range moved = intersect(segment, range);
    /* An empty frame still proves the signature. */
    if (moved.count <= 0 && (place < 0 || segment.start > 0))
        return;
    step->count = MAX(moved.count, 0);
    *(inward ? &step->to : &step->from) = step->count ? moved.start - segment.start : 0;
    *(inward ? &step->from : &step->to) = start + moved.start - range.start;
    if (inward)
        add_copy(step, place, PLACE_SCRATCH);
    else if (place < 0)
        add_copy(step, PLACE_SCRATCH, place);
    else
        add_send(step, PLACE_SCRATCH, place);
}

/* Seats with consecutive ranks lie together in the whole too, so the first moves them all. */
static void move_seats(const struct schedule *schedule, struct range segment, int seat, bool inward,
                       struct step *step)
{
    int rank = rank_at(schedule, seat), end = seat + 1;
    if (seat > 0 && rank_at(schedule, seat - 1) == rank - 1)
        return;
    while (end < schedule->size && rank_at(schedule, end) == rank + end - seat)
        end++;
    move_range(segment, seats_of(schedule, seat, end), inward ? PLACE_INPUT : PLACE_OUTPUT,
               part_of(schedule, rank).start, inward, step);
}

static void move_down(const struct schedule *schedule, struct range segment, struct step *step)
{
    const struct tree *tree = &schedule->tree;
    step->count = segment.count;
    if (tree->parent >= 0)
        add_copy(step, tree->parent, PLACE_SCRATCH);
    else
        add_source(step, PLACE_SCRATCH, false);
    for (int i = 0; i < tree->child_count; i++)
        add_target(step, tree->children[i].rank);
}

/* A scatter is a gather run backwards. */
static void describe_packed_tree(const struct schedule *schedule, int64_t index, struct step *step)
{
    const struct tree *tree = &schedule->tree;
    bool gathers = schedule->task.pattern != PATTERN_SCATTER;
    int64_t moves = move_count(schedule);
    int move = (int)(gathers ? index % moves : moves - 1 - index % moves);
    struct range segment = intersect(
        whole_of(schedule), (struct range){index / moves * schedule->chunk, schedule->chunk});
    if (move == MOVE_OWN) {
        move_range(segment, seats_of(schedule, tree->own.first, tree->own.first + 1),
                   gathers ? PLACE_INPUT : PLACE_OUTPUT, 0, gathers, step);
    } else if (move < MOVE_CHILDREN + tree->child_count) {
        const struct subtree *child = &tree->children[tree->child_count - move];
        move_range(segment, seats_of(schedule, child->first, child->end), child->rank, 0, gathers,
                   step);
    } else if (move == MOVE_PARENT && tree->parent >= 0) {
        move_range(segment, seats_of(schedule, tree->own.first, tree->own.end), tree->parent, 0,
                   !gathers, step);
    } else if (move == MOVE_DOWN && schedule->task.pattern == PATTERN_ALLGATHER) {
        move_down(schedule, segment, step);
    } else if (move >= MOVE_SEATS) {
        move_seats(schedule, segment, move - MOVE_SEATS, !gathers, step);
    }
}

void plan_packed_tree(struct schedule *schedule)
{
    const struct task *task = &schedule->task;
    atlas_tree(task->atlas, task->root, task->rank, 2, &schedule->tree);
    schedule->describe = describe_packed_tree;
    schedule->steps = chunks_in(schedule, task->count) * move_count(schedule);
    schedule->needs_scratch = true;
    if (task->pattern != PATTERN_ALLGATHER)
        schedule->proof = PROOF_BARRIER_FIRST;
}

/* ---- Bruck's alltoall ----
 *
 * Slot j of the scratch buffer starts with the part for the rank j further on. In the round of each
 * bit, the slots whose number has that bit move that far. Slot j ends with the part from j back. */

/* The slots that have the bit come in this many runs, of `bit` slots but for the last. */
static int run_count(const struct schedule *schedule, int bit)
{
    return DIVIDE_UP(schedule->size - bit, 2 * bit);
}

static int slots_in_run(const struct schedule *schedule, int bit, int run)
{
    return MIN(bit, schedule->size - bit - 2 * bit * run);
}

static void copy_slots(const struct schedule *schedule, int count, int source, int from, int store,
                       int to, struct step *step)
{
    step->count = count * schedule->part;
    step->from = from * schedule->part;
    step->to = to * schedule->part;
    add_copy(step, source, store);
}

/* Packs each run, sends, receives, and unpacks each run. */
static void describe_round(const struct schedule *schedule, int bit, int move, struct step *step)
{
    int runs = run_count(schedule, bit), run = move < runs ? move : move - runs - 2;
    step->count = ((runs - 1) * bit + slots_in_run(schedule, bit, runs - 1)) * schedule->part;
    if (move < runs)
        copy_slots(schedule, slots_in_run(schedule, bit, run), PLACE_SCRATCH, bit + 2 * bit * run,
                   PLACE_PACKET, bit * run, step);
    else if (move == runs)
        add_send(step, PLACE_PACKET, rank_after(schedule, bit));
    else if (move == runs + 1)
        add_copy(step, rank_after(schedule, -bit), PLACE_PACKET);
    else
        copy_slots(schedule, slots_in_run(schedule, bit, run), PLACE_PACKET, bit * run,
                   PLACE_SCRATCH, bit + 2 * bit * run, step);
}

static void describe_bruck(const struct schedule *schedule, int64_t index, struct step *step)
{
    int rank = schedule->task.rank, size = schedule->size, move = (int)index - 2;
    if (index == 0)
        copy_slots(schedule, size - rank, PLACE_INPUT, rank, PLACE_SCRATCH, 0, step);
    if (index == 1)
        copy_slots(schedule, rank, PLACE_INPUT, 0, PLACE_SCRATCH, size - rank, step);
    for (int bit = 1; bit < size && move >= 0; bit *= 2) {
        int moves = 2 * run_count(schedule, bit) + 2;
        if (move < moves)
            describe_round(schedule, bit, move, step);
        move -= moves;
    }
    if (move >= 0)
        copy_slots(schedule, 1, PLACE_SCRATCH, move, PLACE_OUTPUT, rank_after(schedule, -move),
                   step);
}

void plan_bruck(struct schedule *schedule)
{
    schedule->describe = describe_bruck;
    schedule->steps = 2 + schedule->size;
    for (int bit = 1; bit < schedule->size; bit *= 2)
        schedule->steps += 2 * run_count(schedule, bit) + 2;
    schedule->needs_scratch = true;
}
