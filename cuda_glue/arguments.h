/* What the kernels are launched with. */
#ifndef CONVOY_CUDA_ARGUMENTS_H
#define CONVOY_CUDA_ARGUMENTS_H

#include "reduce/reduce.h"

/* A tensor as units of 1 to 16 bytes, each of which one thread moves. */
struct strided_copy {
    char *tensor, *packed;
    uint64_t first, count; /* in units */
    int unit, ndim;
    bool unpacks;
    uint64_t shape[CONVOY_MAX_DIMS + 1]; /* innermost first */
    int64_t strides[CONVOY_MAX_DIMS + 1];
};

/* Each has a kernel reduce_NAME, which takes a struct reduction. A complex reduction goes to the
 * kernel of its parts, with `count` in parts. */
#define EACH_REDUCED_DTYPE(apply)                                                             \
    apply(BOOL) apply(INT8) apply(INT16) apply(INT32) apply(INT64) apply(UINT8) apply(UINT16) \
        apply(UINT32) apply(UINT64) apply(FLOAT8_E4M3) apply(FLOAT8_E5M2) apply(FLOAT16)      \
            apply(BFLOAT16) apply(FLOAT32) apply(FLOAT64) apply(INT32_INT) apply(INT64_INT)   \
                apply(FLOAT32_INT) apply(FLOAT64_INT)

#endif
