/* What the learner and its collectors say to each other, and the policy that they share. */
#ifndef LEARNER_PROTOCOL_H
#define LEARNER_PROTOCOL_H

#include <convoy.h>
#include <math.h>

enum { LEARNER = 0 }; /* the id of whoever created the job */

enum { FEATURES = 4, LONGEST_EPISODE = 500 };

enum {
    TAG_REQUEST,    /* to the learner: an empty message */
    TAG_WEIGHTS,    /* its answer: float32[FEATURES] */
    TAG_TRAJECTORY, /* to the learner: float32[length][FEATURES] and bool[length] */
};

/* One attempt to balance a pole on a cart: what was seen, and whether the cart was pushed right. */
struct trajectory {
    int64_t length;
    float observations[LONGEST_EPISODE][FEATURES];
    bool actions[LONGEST_EPISODE];
};

static inline void describe(struct trajectory *trajectory, convoy_tensor tensors[2])
{
    int64_t shape[] = {trajectory->length, FEATURES};
    tensors[0] = convoy_array(trajectory->observations, CONVOY_FLOAT32, 2, shape);
    tensors[1] = convoy_vector(trajectory->actions, CONVOY_BOOL, trajectory->length);
}

static inline float chance_of_right(const float weights[FEATURES], const float seen[FEATURES])
{
    float score = 0;
    for (int i = 0; i < FEATURES; i++)
        score += weights[i] * seen[i];
    return 1 / (1 + expf(-score));
}

/* Each runs for `episodes`, or until `stopping` says so, and returns whether all went well. */
bool serve(convoy_member *member, long episodes);
bool collect(convoy_member *member, long episodes);

/* Whether SIGTERM or SIGINT has come. */
bool stopping(void);

#endif
