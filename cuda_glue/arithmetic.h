/* The ops on single values, with the bits of src/reduce. A value is an accumulator's bits, and
 * `dtype` is always a constant, so that each kernel keeps only its own branch. */
#ifndef CONVOY_CUDA_ARITHMETIC_H
#define CONVOY_CUDA_ARITHMETIC_H

#include "thread.h"

#include <convoy.h>

DEVICE bool is_small_float(convoy_dtype dtype)
{
    return dtype >= CONVOY_FLOAT8_E4M3 && dtype <= CONVOY_BFLOAT16;
}

DEVICE int width_of(convoy_dtype dtype)
{
    if (dtype == CONVOY_INT64 || dtype == CONVOY_UINT64 || dtype == CONVOY_FLOAT64)
        return 8;
    if (dtype == CONVOY_INT32 || dtype == CONVOY_UINT32 || dtype == CONVOY_FLOAT32)
        return 4;
    bool half = dtype == CONVOY_FLOAT16 || dtype == CONVOY_BFLOAT16;
    return half || dtype == CONVOY_INT16 || dtype == CONVOY_UINT16 ? 2 : 1;
}

/* NOLINTBEGIN(bugprone-macro-parentheses,misc-redundant-expression): types, and x != x */
#define FLOAT_ARITHMETIC(type, bits_type, quiet_nan)                                 \
    DEVICE type as_##type(uint64_t value)                                            \
    {                                                                                \
        bits_type bits = (bits_type)value;                                           \
        type number;                                                                 \
        memcpy(&number, &bits, sizeof number);                                       \
        return number;                                                               \
    }                                                                                \
    DEVICE uint64_t from_##type(type number)                                         \
    {                                                                                \
        bits_type bits;                                                              \
        memcpy(&bits, &number, sizeof bits);                                         \
        return number != number ? quiet_nan : bits;                                  \
    }                                                                                \
    DEVICE uint64_t combine_##type(convoy_op op, uint64_t a, uint64_t b)             \
    {                                                                                \
        type x = as_##type(a), y = as_##type(b);                                     \
        if (op != CONVOY_MIN && op != CONVOY_MAX)                                    \
            return from_##type(op == CONVOY_PROD ? x * y : x + y);                   \
        if (x == y) /* they may be zeros of both signs */                            \
            return op == CONVOY_MIN ? a | b : a & b;                                 \
        return x != x || y != y ? quiet_nan : (x < y) == (op == CONVOY_MIN) ? a : b; \
    }                                                                                \
    DEVICE void multiply_complex_##type(uint64_t *a, const uint64_t *b)              \
    {                                                                                \
        type real = as_##type(a[0]), imaginary = as_##type(a[1]);                    \
        a[0] = from_##type(real * as_##type(b[0]) - imaginary * as_##type(b[1]));    \
        a[1] = from_##type(real * as_##type(b[1]) + imaginary * as_##type(b[0]));    \
    }

FLOAT_ARITHMETIC(float, uint32_t, UINT32_C(0x7fc00000))
FLOAT_ARITHMETIC(double, uint64_t, UINT64_C(0x7ff8000000000000))
/* NOLINTEND(bugprone-macro-parentheses,misc-redundant-expression) */

DEVICE bool is_signed(convoy_dtype dtype)
{
    return dtype >= CONVOY_INT8 && dtype <= CONVOY_INT64;
}

/* Integers carry rubbish above their width until it matters. */
DEVICE uint64_t extend(convoy_dtype dtype, uint64_t value)
{
    int spare = 64 - 8 * width_of(dtype);
    return is_signed(dtype) ? (uint64_t)((int64_t)(value << spare) >> spare)
                            : value << spare >> spare;
}

DEVICE uint64_t combine(convoy_dtype dtype, convoy_op op, uint64_t a, uint64_t b)
{
    if (dtype == CONVOY_FLOAT64)
        return combine_double(op, a, b);
    if (dtype > CONVOY_UINT64)
        return combine_float(op, a, b);
    if (op == CONVOY_MIN || op == CONVOY_MAX) {
        uint64_t x = extend(dtype, a), y = extend(dtype, b);
        return (is_signed(dtype) ? (int64_t)x < (int64_t)y : x < y) == (op == CONVOY_MIN) ? a : b;
    }
    if (op == CONVOY_OR || op == CONVOY_LOR || (op == CONVOY_SUM && dtype == CONVOY_BOOL))
        return a | b;
    if (op == CONVOY_AND || op == CONVOY_LAND)
        return a & b;
    if (op == CONVOY_XOR || op == CONVOY_LXOR)
        return a ^ b;
    return op == CONVOY_PROD ? a * b : a + b;
}

/* For MINLOC and MAXLOC. The value is in a 64-bit word, as the pair's first bytes have it. */
struct pair {
    uint64_t value;
    int32_t index;
};

DEVICE bool pair_wins(convoy_dtype dtype, convoy_op op, struct pair a, struct pair b)
{
    bool less, more;
    if (dtype <= CONVOY_INT64_INT) {
        int64_t x = dtype == CONVOY_INT32_INT ? (int32_t)a.value : (int64_t)a.value;
        int64_t y = dtype == CONVOY_INT32_INT ? (int32_t)b.value : (int64_t)b.value;
        less = x < y;
        more = x > y;
    } else {
        double x = dtype == CONVOY_FLOAT32_INT ? as_float(a.value) : as_double(a.value);
        double y = dtype == CONVOY_FLOAT32_INT ? as_float(b.value) : as_double(b.value);
        /* NOLINTNEXTLINE(misc-redundant-expression): x != x finds NaN */
        bool x_is_nan = x != x, y_is_nan = y != y;
        if (x_is_nan != y_is_nan)
            return x_is_nan;
        less = x < y;
        more = x > y;
    }
    return less || more ? less == (op == CONVOY_MINLOC) : a.index < b.index;
}

DEVICE uint64_t divide(convoy_dtype dtype, uint64_t sum, int divisor)
{
    if (dtype == CONVOY_FLOAT64)
        return from_double(as_double(sum) / (double)divisor);
    return from_float(as_float(sum) / (float)divisor);
}

/* A sum of integers, in two's complement. */
struct wide {
    uint64_t low, high;
};

/* Of a number that fills `width` bytes, up to 8. */
DEVICE struct wide wide_from(convoy_dtype dtype, uint64_t value, int width)
{
    int spare = 64 - 8 * width;
    bool negative = is_signed(dtype) && (int64_t)(value << spare) < 0;
    struct wide wide = {negative ? value | ~(UINT64_MAX >> spare) : value,
                        negative ? UINT64_MAX : 0};
    return wide;
}

DEVICE struct wide wide_add(struct wide a, struct wide b)
{
    struct wide sum = {a.low + b.low, a.high + b.high};
    sum.high += sum.low < a.low;
    return sum;
}

/* Long division of the magnitude, which has at most 96 bits, so toward zero. */
DEVICE uint64_t wide_divide(struct wide sum, uint64_t divisor)
{
    bool negative = (int64_t)sum.high < 0;
    uint64_t low = negative ? -sum.low : sum.low, high = negative ? ~sum.high + !low : sum.high;
    uint64_t top = high << 32 | low >> 32;
    uint64_t quotient = top / divisor << 32 | (top % divisor << 32 | (uint32_t)low) / divisor;
    return negative ? -quotient : quotient;
}

/* Of the small floats but bfloat16. `overflow` is the first code past the finite numbers. */
struct format {
    uint32_t sign_bit, fraction_bits, bias, overflow, nan;
};

DEVICE struct format format_of(convoy_dtype dtype)
{
    struct format e4m3 = {7, 3, 7, 0x7f, 0x7f}, e5m2 = {7, 2, 15, 0x7c, 0x7e};
    struct format half = {15, 10, 15, 0x7c00, 0x7e00};
    return dtype == CONVOY_FLOAT8_E4M3 ? e4m3 : dtype == CONVOY_FLOAT8_E5M2 ? e5m2 : half;
}

DEVICE uint64_t widen(convoy_dtype dtype, uint64_t element)
{
    if (!is_small_float(dtype))
        return dtype == CONVOY_BOOL ? element != 0 : element;
    if (dtype == CONVOY_BFLOAT16)
        return element << 16;
    struct format format = format_of(dtype);
    uint32_t magnitude = (uint32_t)element & ((1U << format.sign_bit) - 1);
    uint32_t sign = (uint32_t)element >> format.sign_bit << 31;
    if (magnitude >= format.overflow)
        return magnitude > format.overflow || magnitude == format.nan ? 0x7fc00000
                                                                      : sign | 0x7f800000;
    if (magnitude >> format.fraction_bits)
        return sign | ((magnitude << (23 - format.fraction_bits)) + ((127 - format.bias) << 23));
    float least = as_float((128 - format.bias - format.fraction_bits) << 23);
    return sign | from_float((float)magnitude * least);
}

DEVICE uint32_t shift_to_even(uint32_t value, uint32_t shift)
{
    return (value + (1U << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

DEVICE uint64_t narrow(convoy_dtype dtype, uint64_t value)
{
    if (dtype <= CONVOY_UINT64)
        return value;
    if (dtype == CONVOY_FLOAT64)
        return from_double(as_double(value));
    uint32_t bits = (uint32_t)from_float(as_float(value)), magnitude = bits & INT32_MAX;
    if (dtype == CONVOY_FLOAT32 || dtype == CONVOY_BFLOAT16)
        return dtype == CONVOY_FLOAT32 ? bits : shift_to_even(bits, 16);
    /* Adding the anchor rounds a subnormal, and leaves its code in the low bits. */
    struct format format = format_of(dtype);
    uint32_t rebias = (127 - format.bias) << 23;
    uint32_t anchor = (151 - format.bias - format.fraction_bits) << 23;
    uint32_t code = magnitude < rebias + (1U << 23)
                        ? (uint32_t)from_float(as_float(magnitude) + as_float(anchor)) - anchor
                        : shift_to_even(magnitude - rebias, 23 - format.fraction_bits);
    code = code < format.overflow ? code : format.overflow;
    return magnitude > 0x7f800000 || code == format.nan ? format.nan
                                                        : code | bits >> 31 << format.sign_bit;
}

#endif
