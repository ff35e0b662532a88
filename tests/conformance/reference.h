/* What a reduction must give, worked out from convoy.h alone. */
#ifndef CONFORMANCE_REFERENCE_H
#define CONFORMANCE_REFERENCE_H

#include <convoy.h>

/* A reduction of random inputs. They are drawn so that no step before the last rounds, which makes
 * one result right in whatever order up to 15 ranks are combined. */
struct problem {
    convoy_dtype dtype;
    convoy_op op;
    int64_t count;
    int ranks;
    uint64_t seed;
};

bool reference_defines(convoy_dtype dtype, convoy_op op);

/* Both return `count` contiguous elements, for the caller to free. */
unsigned char *reference_input(const struct problem *problem, int rank);
unsigned char *reference_result(const struct problem *problem);

/* Convert between a real floating-point dtype's bits and their value, rounding to nearest even. */
uint64_t reference_encode(convoy_dtype dtype, double value);
double reference_decode(convoy_dtype dtype, uint64_t bits);

#endif
