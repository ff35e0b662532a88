/* Collective algorithms, as descriptions of work. A step is a pure function of the schedule and its
 * index: nothing here touches data or knows how it travels. */
#ifndef CONVOY_COLL_SCHEDULE_H
#define CONVOY_COLL_SCHEDULE_H

#include "coll/atlas.h"

#include <convoy.h>

enum pattern {
    PATTERN_ALLREDUCE, /* of no elements, a barrier */
    PATTERN_REDUCE,
    PATTERN_BROADCAST,
    PATTERN_SPREAD, /* a broadcast among some of the ranks */
    PATTERN_SCAN,
    PATTERN_EXCLUSIVE_SCAN,
    /* These cut a whole into one part for each rank. */
    PATTERN_ALLGATHER,
    PATTERN_REDUCE_SCATTER,
    PATTERN_GATHER,
    PATTERN_SCATTER,
    PATTERN_ALLTOALL,
    PATTERNS
};

/* What one rank is asked to do. */
struct task {
    enum pattern pattern;
    convoy_dtype dtype;
    int rank, root; /* the root is 0 in patterns that have none */
    bool in_place;  /* the output of an allreduce or reduce is its input */
    uint8_t op;     /* a convoy_op, if it reduces */
    int64_t count;  /* elements in the tensor, or in the whole */
    const struct atlas *atlas;
    /* Frames to keep on their way to each peer, if that is more than usual. It changes no result.
     * Where a rank passes on what it gets, all must have the same: see task_shares_depth. */
    int depth;
    /* All ranks' executors can take steps of a *piece*, which is many frames. It changes no result.
     */
    bool allows_pieces;

    /* Where each part begins, and the last one ends. NULL if the parts are equal. */
    const int64_t *starts;        /* in the whole; for an alltoall, in the input */
    const int64_t *output_starts; /* an alltoall's */
    const int64_t *seat_starts;   /* the others', were the parts in the order of the root's seats */
};

static inline bool task_shares_depth(enum pattern pattern, int size)
{
    return size > 2 && (pattern == PATTERN_ALLREDUCE || pattern == PATTERN_ALLGATHER ||
                        pattern == PATTERN_REDUCE_SCATTER);
}

/* With no more ranks than this, one step can take a frame from every rank, and from one more. */
enum { FEW_RANKS = TREE_MAX_CHILDREN + 1, STEP_MAX_PEERS = FEW_RANKS + 1 };

/* Starting work on a GPU takes as long as moving a megabyte or two. A network needs overlap more.
 */
#define PIECE_MAX (2 * MIB)
#define NETWORK_PIECE (512 * KIB)

/* No link holds a piece. A schedule in pieces ends if each rank keeps the results of this many
 * steps for their targets. */
enum { BACKLOG = 32 };

/* A place is a rank, or one of these. The last two are buffers of one frame's size. */
enum {
    PLACE_INPUT = -1,
    PLACE_OUTPUT = -2,
    PLACE_SCRATCH = -3,
    PLACE_PACKET = -4,
    PLACE_NONE = -5
};

/* The commonest steps, for which the executor is compiled apart. All their results are whole. */
enum step_form {
    FORM_OTHER,
    FORM_SEND,        /* from the input to one rank */
    FORM_RECEIVE,     /* from one rank to the output */
    FORM_COPY,        /* from the input to the output */
    FORM_REDUCE_MINE, /* the input and then one rank's, to the output */
    FORM_REDUCE_ITS,  /* one rank's and then the input, to the output */
};

struct step_bytes {
    size_t from, to, size, partial_size, result_size;
};

/* Takes `count` elements from each source, reduces them in order or copies the only one, and gives
 * the result to `store` and to each target. Each rank runs its steps in order, and frames between
 * two ranks are consumed in the order they were sent. The output is never a source. */
struct step {
    int64_t count;    /* a step of none still exchanges frames */
    int64_t from, to; /* the first element, in local sources and in the store */
    int64_t claim;    /* added to the signature's count in the step's frames */
    int64_t lands_at; /* where its targets only store the result, in their outputs; or -1 */
    bool reduce;
    bool lendable; /* what it sends of a tensor stays as it is until the targets have consumed it */
    bool partial_result;
    unsigned partial_sources; /* bit i: sources[i] holds partial results */
    int store;
    int source_count, target_count;
    int sources[STEP_MAX_PEERS], targets[STEP_MAX_PEERS];

    /* What the executor works out. */
    enum step_form form;
    struct step_bytes bytes;
};

static inline size_t step_source_size(const struct step *step, int source)
{
    return step->partial_sources >> source & 1 ? step->bytes.partial_size : step->bytes.size;
}

struct schedule;
typedef void step_function(const struct schedule *schedule, int64_t index, struct step *step);

/* No rank may succeed unless all have shown it the same signature, if only through others. Most
 * algorithms see to that by themselves. The rest say what they need. */
enum proof {
    PROOF_WITHIN,
    PROOF_BARRIER_FIRST,
    PROOF_BARRIER_LAST, /* some frames carry claims, which only their receivers can check */
    PROOF_LATER,        /* this rank only sends; an empty frame from each other is left unread */
};

struct schedule {
    step_function *describe;
    int64_t steps;
    enum proof proof;
    bool needs_scratch, in_pieces;
    struct task task;

    /* The algorithm's own. */
    int size;
    int lead;            /* turns by which its sending runs ahead of its receiving */
    size_t frame;        /* the most bytes in one step */
    int64_t chunk, part; /* in elements: the most in one step, and in each of equal parts */
    bool sums_as_ring;
    struct tree tree;
};

/* Chooses the algorithm for schedule->task, and returns its name. All ranks choose alike. */
const char *schedule_plan(struct schedule *schedule);

/* A step may be idle: it then has no source. */
static inline void schedule_step(const struct schedule *schedule, int64_t index, struct step *step)
{
    step->from = step->to = step->claim = 0;
    step->lands_at = -1;
    step->reduce = step->partial_result = false;
    step->lendable = true;
    step->partial_sources = 0;
    step->store = PLACE_NONE;
    step->source_count = step->target_count = 0;
    schedule->describe(schedule, index, step);
}

#endif
