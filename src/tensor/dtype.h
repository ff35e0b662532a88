/* Facts about element types. */
#ifndef CONVOY_TENSOR_DTYPE_H
#define CONVOY_TENSOR_DTYPE_H

#include <convoy.h>

enum { DTYPE_LIMIT = CONVOY_COMPLEX128 + 1 };

extern const uint8_t dtype_sizes[DTYPE_LIMIT];

/* Bytes in one element, always a power of two, or 0 if `dtype` is none. */
static inline size_t dtype_size(convoy_dtype dtype)
{
    return (unsigned)dtype < DTYPE_LIMIT ? dtype_sizes[dtype] : 0;
}

/* The type in which partial results are held and travel. */
static inline convoy_dtype dtype_accumulator(convoy_dtype dtype)
{
    return dtype >= CONVOY_FLOAT8_E4M3 && dtype <= CONVOY_BFLOAT16 ? CONVOY_FLOAT32 : dtype;
}

#endif
