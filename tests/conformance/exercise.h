/* One collective of random values in random layouts, from its start to its check. */
#ifndef CONFORMANCE_EXERCISE_H
#define CONFORMANCE_EXERCISE_H

#include "reference.h"
#include "suite.h"

/* Those from ALLGATHER on cut a tensor into parts. */
enum kind {
    ALLREDUCE,
    BROADCAST,
    REDUCE,
    ALLGATHER,
    REDUCE_SCATTER,
    GATHER,
    SCATTER,
    ALLTOALL,
    KINDS
};

enum cut {
    EQUAL,
    UNEVEN,       /* each part has up to twice the usual count */
    MOSTLY_EMPTY, /* and may all be */
    LOPSIDED,     /* one part is as long as all would be, and the others have one element */
    CUTS
};

/* What all ranks agree on. */
struct outline {
    enum kind kind;
    convoy_dtype dtype;
    int64_t count; /* in the tensor, or in a usual part */
    convoy_op op;  /* of a reduction */
    int root;
    enum cut cut;
    bool in_place; /* where the kind and the rank allow it */
};

/* A tensor that a rank passes, and what its memory must hold in the end. */
struct operand {
    convoy_tensor tensor;  /* zeros if the call ignores it */
    struct sample sample;  /* unset if the tensor lies in the other operand's */
    unsigned char *wanted; /* all of the sample */
};

struct exercise {
    struct outline outline;
    int rank, ranks;
    uint64_t seed;
    struct operand in, out;
    int64_t in_counts[MANY], out_counts[MANY]; /* all kinds but alltoall have the first alone */
    convoy_request *request;
};

const char *kind_name(enum kind kind);
convoy_op draw_op(struct dice *dice, convoy_dtype dtype);

/* All of these draw from `dice`, which must be the same on all members of `group`. */
struct exercise plan_exercise(convoy_group *group, struct dice *dice, struct outline outline);
struct exercise plan_allreduce(convoy_group *group, struct dice *dice, convoy_dtype dtype,
                               convoy_op op, int64_t count, bool in_place);
struct exercise plan_broadcast(convoy_group *group, struct dice *dice, convoy_dtype dtype,
                               int64_t count, int root);

/* A random op, root and choice of in place, with equal parts. */
struct outline draw_outline(convoy_group *group, struct dice *dice, enum kind kind,
                            convoy_dtype dtype, int64_t count);

/* Any kind and cut, of about 2^`bits` bytes at most. */
struct exercise plan_any(convoy_group *group, struct dice *dice, int bits);

/* Whether a rank in this role gets nothing from the others. */
bool only_sends(enum kind kind, bool as_root);

convoy_status try_exercise(struct exercise *exercise, convoy_group *group, bool blocking);
void start_exercise(struct exercise *exercise, convoy_group *group, bool blocking);

/* Waits for it, checks the output and that the input is unchanged, and frees both. */
void finish_exercise(struct exercise *exercise);

/* The same after a failure, which leaves the output undefined. */
void abandon_exercise(struct exercise *exercise);

/* Starts it blocking, and finishes it. */
void run_exercise(struct exercise exercise, convoy_group *group);

#endif
