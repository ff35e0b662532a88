/* Reductions that climb a tree, and results that come down it. The ranks of a host are reduced
 * first, so each byte crosses the network once for each host. */
#include "coll/algorithm.h"

/* A rank lags this many turns more than its parent, one for each way, so that neither waits. */
enum { LAG_PER_LEVEL = 2 };

static void target_children(const struct schedule *schedule, struct step *step)
{
    for (int i = 0; i < schedule->tree.child_count; i++)
        add_target(step, schedule->tree.children[i].rank);
}

/* Reduces this rank's input with its children's sums, and passes that to the parent, if any. */
static void climb(const struct schedule *schedule, struct step *step)
{
    const struct tree *tree = &schedule->tree;
    add_source(step, PLACE_INPUT, false);
    for (int i = tree->child_count - 1; i >= 0; i--)
        add_source(step, tree->children[i].rank,
                   tree->children[i].end - tree->children[i].first > 1);
    step->reduce = tree->parent < 0 || tree->child_count > 0;
    step->partial_result = tree->parent >= 0 && step->reduce;
    if (tree->parent >= 0)
        add_target(step, tree->parent);
}

/* In a reduce-scatter each rank sees the whole result go by, and keeps its part. */
static void hand_down(const struct schedule *schedule, struct step *step)
{
    target_children(schedule, step);
    if (schedule->task.pattern == PATTERN_REDUCE_SCATTER) {
        step->store = PLACE_PACKET;
        step->to = 0;
    } else {
        step->store = PLACE_OUTPUT;
        step->lands_at = step->to;
    }
}

static void keep_own_part(const struct schedule *schedule, struct step *step)
{
    struct range part = part_of(schedule, schedule->task.rank);
    struct range kept = intersect(part, (struct range){step->from, step->count});
    step->count = kept.count;
    step->from = kept.start - step->from;
    step->to = kept.start - part.start;
    if (kept.count > 0)
        add_copy(step, PLACE_PACKET, PLACE_OUTPUT);
}

static void describe_up_and_down(const struct schedule *schedule, int64_t index, struct step *step)
{
    int parent = schedule->tree.parent, move = (int)(index % 3);
    int64_t chunk = index / 3 - (move > 0 ? schedule->lead : 0);
    if (!select_chunk(schedule, whole_of(schedule), chunk, step))
        return;
    if (move == 0) {
        climb(schedule, step);
        if (parent < 0)
            hand_down(schedule, step);
    } else if (move == 1 && parent >= 0) {
        add_source(step, parent, false);
        hand_down(schedule, step);
    } else if (move == 2 && schedule->task.pattern == PATTERN_REDUCE_SCATTER) {
        keep_own_part(schedule, step);
    }
}

static void describe_up(const struct schedule *schedule, int64_t index, struct step *step)
{
    select_chunk(schedule, whole_of(schedule), index, step);
    climb(schedule, step);
    if (schedule->tree.parent < 0)
        step->store = PLACE_OUTPUT;
}

static void describe_down(const struct schedule *schedule, int64_t index, struct step *step)
{
    select_chunk(schedule, whole_of(schedule), index, step);
    if (schedule->tree.parent >= 0)
        add_copy(step, schedule->tree.parent, PLACE_OUTPUT);
    else if (schedule->size > 1)
        add_source(step, PLACE_INPUT, false);
    target_children(schedule, step);
    step->lands_at = step->to;
}

static void plan_with_fan(struct schedule *schedule, int host_fan)
{
    const struct task *task = &schedule->task;
    bool copies = task->pattern == PATTERN_BROADCAST || task->pattern == PATTERN_SPREAD;
    atlas_tree(task->atlas, task->root, task->rank, host_fan, &schedule->tree);
    if (!copies)
        chunk_for_partials(schedule);
    int64_t chunks = chunks_in(schedule, task->count);
    if (copies || task->pattern == PATTERN_REDUCE) {
        schedule->describe = copies ? describe_down : describe_up;
        schedule->steps = chunks;
        schedule->proof = PROOF_BARRIER_FIRST;
    } else {
        schedule->describe = describe_up_and_down;
        schedule->lead = LAG_PER_LEVEL * schedule->tree.depth;
        schedule->steps = 3 * (chunks + schedule->lead);
        schedule->needs_scratch = task->pattern == PATTERN_REDUCE_SCATTER;
    }
}

void plan_tree(struct schedule *schedule)
{
    plan_with_fan(schedule, 2);
}

/* Slow to fill, but no host sends or receives a byte twice. */
void plan_chain(struct schedule *schedule)
{
    use_pieces(schedule);
    plan_with_fan(schedule, 1);
}

/* ---- Recursive doubling between hosts, with a tree on each ---- */

static int floor_log2(int value)
{
    return 31 - __builtin_clz((unsigned)value);
}

static struct subtree whole_host(const struct atlas *atlas, int host)
{
    const int *start = &atlas->host_starts[host];
    return (struct subtree){atlas->ranks[start[0]], start[0], start[1]};
}

/* The first rank of a host: after step 0, step 2k + 1 sends in round k, and step 2k + 2 reduces. */
static void describe_doubling(const struct schedule *schedule, int64_t index, struct step *step)
{
    const struct atlas *atlas = schedule->task.atlas;
    int host = atlas->hosts[schedule->task.rank];
    int other = index > 0 ? host ^ (1 << ((index - 1) / 2)) : host;
    int partner = whole_host(atlas, other).rank;
    step->count = schedule->task.count;
    if (index % 2 == 1) {
        add_source(step, PLACE_SCRATCH, true);
        add_target(step, partner);
        step->partial_result = true;
        return;
    }
    if (index == 0) {
        climb(schedule, step);
    } else {
        add_source(step, host < other ? PLACE_SCRATCH : partner, true);
        add_source(step, host < other ? partner : PLACE_SCRATCH, true);
        step->reduce = true;
    }
    step->partial_result = index < schedule->steps - 1;
    if (step->partial_result)
        step->store = PLACE_SCRATCH;
    else
        hand_down(schedule, step);
}

/* A host beyond the largest power of two hangs below another, like one of that host's ranks. */
void plan_doubling(struct schedule *schedule)
{
    const struct atlas *atlas = schedule->task.atlas;
    struct tree *tree = &schedule->tree;
    int host = atlas->hosts[schedule->task.rank];
    int rounds = floor_log2(atlas->host_count), core = 1 << rounds;
    atlas_tree(atlas, 0, schedule->task.rank, 0, tree);
    if (tree->parent < 0 && host >= core)
        tree->parent = whole_host(atlas, host - core).rank;
    if (tree->parent < 0 && host + core < atlas->host_count)
        tree->children[tree->child_count++] = whole_host(atlas, host + core);
    schedule->describe = tree->parent < 0 ? describe_doubling : describe_up_and_down;
    schedule->steps = tree->parent < 0 ? 2 * rounds + 1 : 2;
    schedule->lead = 0;
    schedule->needs_scratch = tree->parent < 0;
}
