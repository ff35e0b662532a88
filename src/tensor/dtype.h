/* Facts about element types. */
#ifndef CONVOY_TENSOR_DTYPE_H
#define CONVOY_TENSOR_DTYPE_H

#include <convoy.h>

enum { DTYPE_LIMIT = CONVOY_FLOAT64_INT + 1 };

/* In the header, so that the size of a constant dtype is a constant. */
static const uint8_t dtype_sizes[DTYPE_LIMIT] = {
    [CONVOY_BOOL] = 1,        [CONVOY_INT8] = 1,        [CONVOY_INT16] = 2,
    [CONVOY_INT32] = 4,       [CONVOY_INT64] = 8,       [CONVOY_UINT8] = 1,
    [CONVOY_UINT16] = 2,      [CONVOY_UINT32] = 4,      [CONVOY_UINT64] = 8,
    [CONVOY_FLOAT8_E4M3] = 1, [CONVOY_FLOAT8_E5M2] = 1, [CONVOY_FLOAT16] = 2,
    [CONVOY_BFLOAT16] = 2,    [CONVOY_FLOAT32] = 4,     [CONVOY_FLOAT64] = 8,
    [CONVOY_COMPLEX64] = 8,   [CONVOY_COMPLEX128] = 16, [CONVOY_INT32_INT] = 8,
    [CONVOY_INT64_INT] = 16,  [CONVOY_FLOAT32_INT] = 8, [CONVOY_FLOAT64_INT] = 16,
};

/* Bytes in one element, always a power of two, or 0 if `dtype` is none. */
static inline size_t dtype_size(convoy_dtype dtype)
{
    return (unsigned)dtype < DTYPE_LIMIT ? dtype_sizes[dtype] : 0;
}

/* The type in which partial results are held and travel, but for those of an integer average. */
static inline convoy_dtype dtype_accumulator(convoy_dtype dtype)
{
    return dtype >= CONVOY_FLOAT8_E4M3 && dtype <= CONVOY_BFLOAT16 ? CONVOY_FLOAT32 : dtype;
}

/* Bytes in one partial result: at most four elements' worth. Those of an integer average are sums,
 * which do not wrap in a group of up to 2^24 ranks. */
static inline size_t dtype_partial_size(convoy_dtype dtype, convoy_op op)
{
    static const uint8_t sums[] = {[1] = 4, [2] = 8, [4] = 8, [8] = 16};
    return op == CONVOY_AVG && dtype <= CONVOY_UINT64 ? sums[dtype_size(dtype)]
                                                      : dtype_size(dtype_accumulator(dtype));
}

#endif
