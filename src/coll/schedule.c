/* The table of when each algorithm applies.
 *
 * The choice, and with it the order of every reduction, depends only on what all ranks share: the
 * signature and the atlas. That makes results reproducible. */
#include "coll/algorithm.h"

/* What a rule asks of the group. */
enum {
    ANY = 0,
    FEW = 1,      /* up to FEW_RANKS */
    FOUR = 2,     /* up to four ranks: a link for every pair still fits the cache */
    PAIR = 4,     /* up to two ranks */
    ONE_HOST = 8, /* so sending to every rank loads no network */
    ALIKE = 16,   /* one host, or a host for each rank: no pair of ranks is closer than another */
    UNEVEN = 32,  /* the parts are not all of one size */
    NARROW = 64,  /* partial results would be wider than the elements */
    LAYERS = 128, /* see has_layers */
    PIECES = 256, /* on one host. Each such rule gives the bits of the one that it passes over */
};

/* The tensor, or the whole, may hold this many bytes for each of these. */
enum unit {
    UNLIMITED,
    IN_ALL,
    PER_RANK,
    PER_HOST,
    ACROSS_PEERS /* when sent to each other rank */
};

struct rule {
    unsigned needs;
    enum unit unit;
    size_t bytes;
    algorithm *plan;
    const char *name;
};

#define USE(name) plan_##name, #name

/* clang-format off */
static const struct rule allreduce[] = {
    {PIECES | FEW,          PER_RANK,     32 * KIB,  USE(direct)},
    {PIECES | FOUR,         ACROSS_PEERS, 2 * MIB,   USE(direct)},
    {PIECES | FEW | NARROW, ACROSS_PEERS, 2 * MIB,   USE(direct)},
    {FEW,                   ACROSS_PEERS, 32 * KIB,  USE(direct)},
    {PAIR,                  UNLIMITED,    0,         USE(direct)},
    {FEW | ALIKE,           PER_RANK,     32 * KIB,  USE(split)},
    {FOUR | ALIKE,          UNLIMITED,    0,         USE(split)},
    {FEW | ALIKE | NARROW,  UNLIMITED,    0,         USE(split)},
    {PIECES | FEW,          UNLIMITED,    0,         USE(turned_split)},
    {ANY,                   IN_ALL,       16 * KIB,  USE(doubling)},
    {ANY,                   PER_RANK,     32 * KIB,  USE(tree)},
    {LAYERS,                UNLIMITED,    0,         USE(layered)},
    {ANY,                   UNLIMITED,    0,         USE(ring)},
}, reduce_or_broadcast[] = {
    {PAIR,                  UNLIMITED,    0,         USE(pairwise)},
    {FEW | ONE_HOST,        UNLIMITED,    0,         USE(pairwise)},
    {FEW,                   ACROSS_PEERS, 32 * KIB,  USE(pairwise)},
    {ANY,                   PER_HOST,     64 * KIB,  USE(tree)},
    {ANY,                   UNLIMITED,    0,         USE(chain)},
}, spread[] = {
    {ANY,                   PER_HOST,     64 * KIB,  USE(tree)},
    {ANY,                   UNLIMITED,    0,         USE(chain)},
}, scan[] = {
    {ANY,                   UNLIMITED,    0,         USE(scan)},
}, allgather[] = {
    {FEW | ALIKE,           UNLIMITED,    0,         USE(pairwise)},
    {FEW,                   IN_ALL,       32 * KIB,  USE(pairwise)},
    {ANY,                   PER_RANK,     2 * KIB,   USE(packed_tree)},
    {LAYERS,                UNLIMITED,    0,         USE(layered)},
    {ANY,                   UNLIMITED,    0,         USE(ring)},
}, reduce_scatter[] = {
    {FEW | ALIKE,           UNLIMITED,    0,         USE(pairwise)},
    {FEW,                   IN_ALL,       32 * KIB,  USE(pairwise)},
    {ANY,                   PER_RANK,     4 * KIB,   USE(tree)},
    {LAYERS,                UNLIMITED,    0,         USE(layered)},
    {ANY,                   UNLIMITED,    0,         USE(ring)},
}, gather_or_scatter[] = {
    {FEW,                   UNLIMITED,    0,         USE(pairwise)},
    {ANY,                   PER_RANK,     8 * KIB,   USE(packed_tree)},
    {ANY,                   UNLIMITED,    0,         USE(pairwise)},
}, alltoall[] = {
    {FEW,                   UNLIMITED,    0,         USE(pairwise)},
    {UNEVEN,                UNLIMITED,    0,         USE(pairwise)},
    {ANY,                   IN_ALL,       FRAME_MAX, USE(bruck)},
    {ANY,                   UNLIMITED,    0,         USE(pairwise)},
};
/* clang-format on */

/* The first rule that fits applies, and the last fits all. */
static const struct rule *const rules[PATTERNS] = {[PATTERN_ALLREDUCE] = allreduce,
                                                   [PATTERN_REDUCE] = reduce_or_broadcast,
                                                   [PATTERN_BROADCAST] = reduce_or_broadcast,
                                                   [PATTERN_SPREAD] = spread,
                                                   [PATTERN_SCAN] = scan,
                                                   [PATTERN_EXCLUSIVE_SCAN] = scan,
                                                   [PATTERN_ALLGATHER] = allgather,
                                                   [PATTERN_REDUCE_SCATTER] = reduce_scatter,
                                                   [PATTERN_GATHER] = gather_or_scatter,
                                                   [PATTERN_SCATTER] = gather_or_scatter,
                                                   [PATTERN_ALLTOALL] = alltoall};

/* Several hosts of a few ranks each. An allreduce cuts its own shares, and so bears the loss of a
 * rank or two. */
static bool has_layers(const struct task *task)
{
    const struct atlas *atlas = task->atlas;
    return atlas->host_count > 1 && atlas->fewest > 1 && atlas->most <= FEW_RANKS &&
           atlas->most <= atlas->fewest * (task->pattern == PATTERN_ALLREDUCE ? 2 : 1);
}

static unsigned traits_of(const struct task *task)
{
    int size = task->atlas->size, hosts = task->atlas->host_count;
    return (size <= FEW_RANKS ? FEW : 0) | (size <= 4 ? FOUR : 0) | (size <= 2 ? PAIR : 0) |
           (hosts == 1 ? ONE_HOST : 0) | (hosts == 1 || hosts == size ? ALIKE : 0) |
           (task->starts ? UNEVEN : 0) | (has_layers(task) ? LAYERS : 0) |
           (task->allows_pieces && hosts == 1 ? PIECES : 0) |
           (dtype_partial_size(task->dtype, task->op) > dtype_size(task->dtype) ? NARROW : 0);
}

static bool is_within(const struct rule *rule, const struct atlas *atlas, size_t bytes)
{
    switch (rule->unit) {
    case IN_ALL:
        return bytes <= rule->bytes;
    case PER_RANK:
        return bytes <= rule->bytes * (size_t)atlas->size;
    case PER_HOST:
        return bytes <= rule->bytes * (size_t)atlas->host_count;
    case ACROSS_PEERS:
        return bytes <= rule->bytes && bytes * (size_t)(atlas->size - 1) <= rule->bytes;
    default:
        return true;
    }
}

const char *schedule_plan(struct schedule *schedule)
{
    const struct task *task = &schedule->task;
    schedule->size = task->atlas->size;
    size_t bytes = (size_t)task->count * dtype_size(task->dtype);
    schedule->frame =
        task->atlas->host_count > 1 && bytes > 2 * FRAME_MAX ? NETWORK_FRAME : FRAME_MAX;
    schedule->chunk = elements_in(schedule->frame, task->dtype);
    schedule->part = task->pattern >= PATTERN_ALLGATHER ? task->count / schedule->size : 0;
    schedule->proof = PROOF_WITHIN;
    schedule->needs_scratch = schedule->in_pieces = schedule->sums_as_ring = false;

    unsigned traits = traits_of(task);
    const struct rule *rule = rules[task->pattern];
    while (rule->needs & ~traits || !is_within(rule, task->atlas, bytes))
        rule++;
    rule->plan(schedule);
    return rule->name;
}
