/* One allreduce or broadcast of random values in random layouts, from its start to its check. */
#ifndef CONFORMANCE_EXERCISE_H
#define CONFORMANCE_EXERCISE_H

#include "reference.h"
#include "suite.h"

struct exercise {
    struct problem problem;
    int rank;
    int root;              /* of a broadcast; CONVOY_ANY_RANK makes it an allreduce */
    struct sample in, out; /* `in` is unset if the exercise is in place */
    convoy_request *request;
};

convoy_op draw_op(struct dice *dice, convoy_dtype dtype);

/* Draw from `dice`, which must be the same on all members of `group`. */
struct exercise plan_allreduce(convoy_group *group, struct dice *dice, convoy_dtype dtype,
                               convoy_op op, int64_t count, bool in_place);
struct exercise plan_broadcast(convoy_group *group, struct dice *dice, convoy_dtype dtype,
                               int64_t count, int root);

/* Either kind, of at most 2^`bits` bytes. */
struct exercise plan_any(convoy_group *group, struct dice *dice, int bits);

void start_exercise(struct exercise *exercise, convoy_group *group, bool blocking);

/* Waits for it, checks the output and that the input is unchanged, and frees both. */
void finish_exercise(struct exercise *exercise);

/* Starts it blocking, and finishes it. */
void run_exercise(struct exercise exercise, convoy_group *group);

#endif
