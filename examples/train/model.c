/* The forward pass, the backward pass and Adam. */
#include "model.h"

#include <math.h>
#include <string.h>

uint64_t random_at(uint64_t counter)
{
    for (int round = 0; round < 3; round++) {
        counter = (counter + 1) * 0xd1342543de82ef95;
        counter ^= counter >> 29;
    }
    return counter;
}

void model_randomize(struct model *model)
{
    memset(model, 0, sizeof *model);
    for (size_t i = 0; i < PARAMETERS; i++)
        model->weights.flat[i] = (float)(random_at(~i) % 2001) * 1e-4F - 0.1F;
}

/* Separate partial sums let the compiler use vectors without being allowed to reorder. */
static inline float dot(const float *left, const float *right, int count)
{
    enum { LANES = 4 };
    _Static_assert(INPUTS % LANES == 0 && HIDDEN % LANES == 0, "rows are whole vectors");
    float sums[LANES] = {0};
    for (int i = 0; i < count; i += LANES)
        for (int lane = 0; lane < LANES; lane++)
            sums[lane] += left[i + lane] * right[i + lane];
    return sums[0] + sums[1] + sums[2] + sums[3];
}

static inline void add_scaled(float *restrict to, const float *restrict from, float scale,
                              int count)
{
    for (int i = 0; i < count; i++)
        to[i] += scale * from[i];
}

/* Turns scores into probabilities, and returns minus the logarithm of that of `target`. */
static float softmax(float scores[SYMBOLS], int target)
{
    float top = scores[0], total = 0;
    for (int i = 1; i < SYMBOLS; i++)
        top = scores[i] > top ? scores[i] : top;
    float shortfall = top - scores[target];
    for (int i = 0; i < SYMBOLS; i++) {
        /* The floor keeps out subnormal numbers, which are slow. */
        scores[i] = expf(scores[i] - top > -30 ? scores[i] - top : -30);
        total += scores[i];
    }
    for (int i = 0; i < SYMBOLS; i++)
        scores[i] /= total;
    return shortfall + logf(total);
}

float model_learn(const struct model *model, const unsigned char example[CONTEXT + 1], float scale,
                  union parameters *gradient)
{
    const struct layers *weights = &model->weights.layers;
    float input[INPUTS], hidden[HIDDEN], output[SYMBOLS];
    for (size_t i = 0; i < CONTEXT; i++)
        memcpy(&input[i * EMBEDDING], weights->embedding[example[i]], sizeof *weights->embedding);
    for (int i = 0; i < HIDDEN; i++)
        hidden[i] = tanhf(dot(weights->hidden[i], input, INPUTS) + weights->hidden_bias[i]);
    for (int i = 0; i < SYMBOLS; i++)
        output[i] = dot(weights->output[i], hidden, HIDDEN) + weights->output_bias[i];
    float loss = softmax(output, example[CONTEXT]);

    struct layers *slopes = &gradient->layers;
    float hidden_slopes[HIDDEN] = {0}, input_slopes[INPUTS] = {0};
    output[example[CONTEXT]] -= 1;
    for (int i = 0; i < SYMBOLS; i++) {
        float slope = scale * output[i];
        slopes->output_bias[i] += slope;
        add_scaled(slopes->output[i], hidden, slope, HIDDEN);
        add_scaled(hidden_slopes, weights->output[i], slope, HIDDEN);
    }
    for (int i = 0; i < HIDDEN; i++) {
        float slope = hidden_slopes[i] * (1 - hidden[i] * hidden[i]);
        slopes->hidden_bias[i] += slope;
        add_scaled(slopes->hidden[i], input, slope, INPUTS);
        add_scaled(input_slopes, weights->hidden[i], slope, INPUTS);
    }
    for (size_t i = 0; i < CONTEXT; i++)
        add_scaled(slopes->embedding[example[i]], &input_slopes[i * EMBEDDING], 1, EMBEDDING);
    return loss;
}

/* `base` to the power `exponent`. Unlike powf it gives the same bits with every C library, so that
 * members on different hosts keep the same weights. */
static float power(float base, int64_t exponent)
{
    float result = 1;
    for (; exponent > 0; exponent /= 2) {
        if (exponent % 2)
            result *= base;
        base *= base;
    }
    return result;
}

void model_update(struct model *model, const union parameters *gradient, int64_t step)
{
    const float rate = 5e-3F, mean_decay = 0.9F, square_decay = 0.99F, epsilon = 1e-6F;
    float corrected = rate * sqrtf(1 - power(square_decay, step)) / (1 - power(mean_decay, step));
    float *mean = model->mean.flat, *square = model->square.flat;
    for (size_t i = 0; i < PARAMETERS; i++) {
        float slope = gradient->flat[i];
        mean[i] = mean_decay * mean[i] + (1 - mean_decay) * slope;
        square[i] = square_decay * square[i] + (1 - square_decay) * slope * slope;
        model->weights.flat[i] -= corrected * mean[i] / (sqrtf(square[i]) + epsilon);
    }
}
