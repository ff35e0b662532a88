/* The ops, on vectors of an accumulator type. */
#ifndef CONVOY_REDUCE_ARITHMETIC_H
#define CONVOY_REDUCE_ARITHMETIC_H

#include "reduce/vector.h"

#include <convoy.h>

/* Sums and products are unsigned, so that they wrap. */
#define INTEGER_ARITHMETIC(type, unsigned_type)                    \
    INLINE vector combine_##type(convoy_op op, vector a, vector b) \
    {                                                              \
        if (op == CONVOY_MIN)                                      \
            return CHOOSE((type)a < (type)b, a, b);                \
        if (op == CONVOY_MAX)                                      \
            return CHOOSE((type)a > (type)b, a, b);                \
        if (op == CONVOY_PROD)                                     \
            return (vector)((unsigned_type)a * (unsigned_type)b);  \
        return (vector)((unsigned_type)a + (unsigned_type)b);      \
    }

INTEGER_ARITHMETIC(int8s, uint8s)
INTEGER_ARITHMETIC(int16s, uint16s)
INTEGER_ARITHMETIC(int32s, uint32s)
INTEGER_ARITHMETIC(int64s, uint64s)
INTEGER_ARITHMETIC(uint8s, uint8s)
INTEGER_ARITHMETIC(uint16s, uint16s)
INTEGER_ARITHMETIC(uint32s, uint32s)
INTEGER_ARITHMETIC(uint64s, uint64s)

/* In `least`, the two choices differ only between zeros and beside a NaN. The OR of their bits is
 * then -0 if either is, and a NaN if either is.
 *
 * In `multiply_complex`, making each product canonical keeps any compiler from fusing it with the
 * addition, which would round differently where the processor has such an instruction. */
#define FLOAT_ARITHMETIC(type, element, bits, quiet_nan)                                       \
    INLINE vector canonical_##type(type x)                                                     \
    {                                                                                          \
        return CHOOSE(x != x, (bits){0} + (quiet_nan), x);                                     \
    }                                                                                          \
    INLINE type least_##type(type a, type b)                                                   \
    {                                                                                          \
        return (type)(CHOOSE(a < b, a, b) | CHOOSE(b < a, b, a));                              \
    }                                                                                          \
    INLINE vector combine_##type(convoy_op op, vector a, vector b)                             \
    {                                                                                          \
        if (op == CONVOY_MIN)                                                                  \
            return (vector)least_##type((type)a, (type)b);                                     \
        if (op == CONVOY_MAX)                                                                  \
            return (vector)(-least_##type(-(type)a, -(type)b));                                \
        return (vector)(op == CONVOY_PROD ? (type)a * (type)b : (type)a + (type)b);            \
    }                                                                                          \
    INLINE vector divide_##type(vector sum, int divisor)                                       \
    {                                                                                          \
        return (vector)((type)sum / (element)divisor);                                         \
    }                                                                                          \
    INLINE vector multiply_complex_##type(type a, type b)                                      \
    {                                                                                          \
        type real = a, imaginary = a, turned = b;                                              \
        _Pragma("GCC unroll 16") for (size_t i = 0; i < VECTOR_SIZE / sizeof(element); i += 2) \
        {                                                                                      \
            real[i + 1] = a[i];                                                                \
            imaginary[i] = a[i + 1];                                                           \
            turned[i] = -b[i + 1];                                                             \
            turned[i + 1] = b[i];                                                              \
        }                                                                                      \
        return (vector)((type)canonical_##type(real * b) +                                     \
                        (type)canonical_##type(imaginary * turned));                           \
    }

/* NOLINTBEGIN(misc-redundant-expression): x != x finds NaN */
FLOAT_ARITHMETIC(floats, float, uint32s, UINT32_C(0x7fc00000))
FLOAT_ARITHMETIC(doubles, double, uint64s, UINT64_C(0x7ff8000000000000))
/* NOLINTEND(misc-redundant-expression) */

#define EACH_NUMBER(apply)                                                                    \
    apply(CONVOY_INT8, int8s) apply(CONVOY_INT16, int16s) apply(CONVOY_INT32, int32s)         \
        apply(CONVOY_INT64, int64s) apply(CONVOY_UINT8, uint8s) apply(CONVOY_UINT16, uint16s) \
            apply(CONVOY_UINT32, uint32s) apply(CONVOY_UINT64, uint64s)                       \
                apply(CONVOY_FLOAT32, floats) apply(CONVOY_FLOAT64, doubles)

INLINE vector combine(convoy_dtype accumulator, convoy_op op, vector a, vector b)
{
    if (op == CONVOY_AND)
        return a & b;
    if (op == CONVOY_OR)
        return a | b;
    if (op == CONVOY_XOR)
        return a ^ b;
#define COMBINE(dtype, type)    \
    if (accumulator == (dtype)) \
        return combine_##type(op, a, b);
    EACH_NUMBER(COMBINE)
    /* Only their product needs complex numbers to be taken in pairs. */
    return accumulator == CONVOY_COMPLEX64 ? multiply_complex_floats((floats)a, (floats)b)
                                           : multiply_complex_doubles((doubles)a, (doubles)b);
}

INLINE vector divide(convoy_dtype accumulator, vector sum, int divisor)
{
    return accumulator == CONVOY_FLOAT32 ? divide_floats(sum, divisor)
                                         : divide_doubles(sum, divisor);
}

/* Processors differ in which NaN an operation yields, so every NaN is replaced by the same one. */
INLINE vector canonical(convoy_dtype accumulator, vector value)
{
    if (accumulator == CONVOY_FLOAT32 || accumulator == CONVOY_COMPLEX64)
        return canonical_floats((floats)value);
    if (accumulator == CONVOY_FLOAT64 || accumulator == CONVOY_COMPLEX128)
        return canonical_doubles((doubles)value);
    return value;
}

#endif
