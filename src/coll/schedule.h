/* Collective algorithms, as descriptions of work. A step is a pure function of the schedule and its
 * index: nothing here touches data or knows how it travels. */
#ifndef CONVOY_COLL_SCHEDULE_H
#define CONVOY_COLL_SCHEDULE_H

#include <convoy.h>

enum { STEP_MAX_PEERS = 8 };

/* A place is a rank, or one of these. The scratch buffer holds one chunk of partial results. */
enum { PLACE_NONE = -1, PLACE_INPUT = -2, PLACE_OUTPUT = -3, PLACE_SCRATCH = -4 };

/* Takes a range of elements from each source, reduces them in order or copies the only one, and
 * gives the result to `store` and to each target. Each rank runs its steps in order, and frames
 * between two ranks are consumed in the order they were sent. */
struct step {
    int64_t offset, count; /* in elements; an empty range still exchanges frames */
    bool reduce;
    unsigned partial_sources; /* bit i: sources[i] holds partial results */
    bool partial_result;
    int store;
    int source_count, target_count;
    int sources[STEP_MAX_PEERS], targets[STEP_MAX_PEERS];
};

struct schedule;
typedef void step_function(const struct schedule *schedule, int64_t index, struct step *step);

struct schedule {
    step_function *describe;
    int rank, size, root;
    int64_t count, chunk; /* in elements: in all, and at most in one step */
    int64_t steps;
    bool needs_scratch;
};

/* No rank finishes this before every rank has begun it. With a count of 0 it is a barrier. */
void schedule_allreduce(struct schedule *schedule, int rank, int size, int64_t count,
                        convoy_dtype dtype);

/* Copies the root's PLACE_OUTPUT to that of all others. The root does not hear from them. */
void schedule_spread(struct schedule *schedule, int rank, int size, int root, int64_t count,
                     convoy_dtype dtype);

/* A step may be idle: it then has no source. */
static inline void schedule_step(const struct schedule *schedule, int64_t index, struct step *step)
{
    step->reduce = step->partial_result = false;
    step->partial_sources = 0;
    step->store = PLACE_NONE;
    step->source_count = step->target_count = 0;
    schedule->describe(schedule, index, step);
}

#endif
