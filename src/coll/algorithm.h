/* The algorithms, and the words in which they describe their steps. */
#ifndef CONVOY_COLL_ALGORITHM_H
#define CONVOY_COLL_ALGORITHM_H

#include "coll/schedule.h"
#include "tensor/dtype.h"
#include "wire/rail.h"

/* Each completes a schedule whose task, size, chunk and part are set. */
typedef void algorithm(struct schedule *schedule);

algorithm plan_direct, plan_split, plan_turned_split; /* direct.c */
algorithm plan_pairwise;                              /* pairwise.c */
algorithm plan_doubling, plan_tree, plan_chain;       /* tree.c */
algorithm plan_packed_tree, plan_bruck;               /* packed.c */
algorithm plan_scan;                                  /* scan.c */
algorithm plan_ring, plan_layered;                    /* ring.c */

struct range {
    int64_t start, count;
};

static inline int64_t elements_in(size_t bytes, convoy_dtype dtype)
{
    return (int64_t)(bytes >> __builtin_ctzl(dtype_size(dtype)));
}

static inline struct range whole_of(const struct schedule *schedule)
{
    return (struct range){0, schedule->task.count};
}

/* The parts from `first` up to `end`, by one of the task's lists of starts. */
static inline struct range parts_in(const struct schedule *schedule, const int64_t *starts,
                                    int first, int end)
{
    if (starts)
        return (struct range){starts[first], starts[end] - starts[first]};
    return (struct range){first * schedule->part, (end - first) * schedule->part};
}

static inline struct range part_of(const struct schedule *schedule, int rank)
{
    return parts_in(schedule, schedule->task.starts, rank, rank + 1);
}

static inline int64_t largest_part(const struct schedule *schedule, const int64_t *starts)
{
    int64_t largest = starts ? 0 : schedule->part;
    for (int rank = 0; starts && rank < schedule->size; rank++)
        largest = MAX(largest, starts[rank + 1] - starts[rank]);
    return largest;
}

/* The count is 0 or less if they do not meet. */
static inline struct range intersect(struct range a, struct range b)
{
    int64_t start = MAX(a.start, b.start);
    return (struct range){start, MIN(a.start + a.count, b.start + b.count) - start};
}

/* An empty range has one. */
static inline int64_t chunks_in(const struct schedule *schedule, int64_t count)
{
    return count <= schedule->chunk ? 1 : DIVIDE_UP(count, schedule->chunk);
}

/* Aims the step at one chunk of the range. False if it has no such chunk. */
static inline bool select_chunk(const struct schedule *schedule, struct range range, int64_t chunk,
                                struct step *step)
{
    int64_t offset = chunk * schedule->chunk;
    step->from = step->to = range.start + offset;
    step->count = MIN(schedule->chunk, range.count - offset);
    return chunk >= 0 && step->count >= (chunk > 0);
}

/* For algorithms whose frames carry partial results. */
static inline void chunk_for_partials(struct schedule *schedule)
{
    size_t size = dtype_partial_size(schedule->task.dtype, schedule->task.op);
    schedule->chunk = (int64_t)(schedule->frame >> __builtin_ctzl(size));
}

/* Cuts an allreduce into so many *shares*, each reduced in an order of its own. Chunks have no say
 * in that order. Returns the chunks in a share, a multiple of `unit`, and makes them even. */
static inline int64_t cut_shares(struct schedule *schedule, int shares, int unit)
{
    schedule->part = ROUND_UP(DIVIDE_UP(schedule->task.count, shares), CACHE_LINE);
    int64_t chunks = ROUND_UP(chunks_in(schedule, schedule->part), unit);
    schedule->chunk = MIN(schedule->chunk, ROUND_UP(DIVIDE_UP(schedule->part, chunks), CACHE_LINE));
    return chunks;
}

static inline struct range share_of(const struct schedule *schedule, int number)
{
    return intersect(whole_of(schedule), (struct range){number * schedule->part, schedule->part});
}

/* For algorithms that keep within BACKLOG, with a depth of up to four. Call it first. */
static inline void use_pieces(struct schedule *schedule)
{
    struct task *task = &schedule->task;
    if (!task->allows_pieces)
        return;
    schedule->in_pieces = true;
    schedule->frame = task->atlas->host_count > 1 ? NETWORK_PIECE : PIECE_MAX;
    schedule->chunk = elements_in(schedule->frame, task->dtype);
    task->depth = MIN(task->depth / (int)(schedule->frame / FRAME_MAX), 4);
}

enum { NETWORK_LEAD = 3 };

/* Chunks sent ahead of the one awaited: one to ride out jitter, and more to fill a network. */
static inline int lead_for(const struct schedule *schedule, int64_t chunks)
{
    return (int)MIN(chunks - 1, MAX(schedule->task.depth,
                                    schedule->task.atlas->host_count > 1 ? NETWORK_LEAD : 1));
}

/* The rank `distance` further on, which is within the group's size either way. */
static inline int rank_after(const struct schedule *schedule, int distance)
{
    int rank = schedule->task.rank + distance;
    return rank < 0 ? rank + schedule->size : rank < schedule->size ? rank : rank - schedule->size;
}

static inline void add_source(struct step *step, int place, bool partial)
{
    step->partial_sources |= (unsigned)partial << step->source_count;
    step->sources[step->source_count++] = place;
}

static inline void add_target(struct step *step, int rank)
{
    step->targets[step->target_count++] = rank;
}

static inline void add_send(struct step *step, int place, int rank)
{
    add_source(step, place, false);
    add_target(step, rank);
}

static inline void add_copy(struct step *step, int place, int store)
{
    add_source(step, place, false);
    step->store = store;
}

static inline void target_all_others(const struct schedule *schedule, struct step *step)
{
    for (int distance = 1; distance < schedule->size; distance++)
        add_target(step, rank_after(schedule, distance));
}

static inline void add_input(const struct schedule *schedule, struct step *step, int rank)
{
    add_source(step, rank == schedule->task.rank ? PLACE_INPUT : rank, false);
}

static inline void reduce_all_inputs(const struct schedule *schedule, struct step *step)
{
    for (int i = 0; i < schedule->size; i++)
        add_input(schedule, step, schedule->sums_as_ring ? rank_after(schedule, i + 1) : i);
    step->reduce = true;
    step->store = PLACE_OUTPUT;
}

#endif
