/* A small byte-level language model and its optimiser. Nothing here knows of Convoy. */
#ifndef TRAIN_MODEL_H
#define TRAIN_MODEL_H

#include <stddef.h>
#include <stdint.h>

enum { SYMBOLS = 256, CONTEXT = 8, EMBEDDING = 12, INPUTS = CONTEXT * EMBEDDING, HIDDEN = 96 };

/* Embeds the last CONTEXT bytes, and predicts the next through one hidden layer. */
struct layers {
    float embedding[SYMBOLS][EMBEDDING];
    float hidden[HIDDEN][INPUTS], hidden_bias[HIDDEN];
    float output[SYMBOLS][HIDDEN], output_bias[SYMBOLS];
};

enum { PARAMETERS = sizeof(struct layers) / sizeof(float) };

union parameters {
    struct layers layers;
    float flat[PARAMETERS];
};

/* The weights, and Adam's running means of the gradient and of its square. */
struct model {
    union parameters weights, mean, square;
};

/* The same number for the same `counter` in every process. */
uint64_t random_at(uint64_t counter);

void model_randomize(struct model *model);

/* Predicts example[CONTEXT] from the bytes before it. Adds `scale` times the loss's gradient to
 * `gradient`, and returns the loss in nats. */
float model_learn(const struct model *model, const unsigned char example[CONTEXT + 1], float scale,
                  union parameters *gradient);

/* One step of Adam; the first is step 1. */
void model_update(struct model *model, const union parameters *gradient, int64_t step);

#endif
