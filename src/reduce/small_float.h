/* Converts 8- and 16-bit floats to float32 and back, rounding to nearest even. */
#ifndef CONVOY_REDUCE_SMALL_FLOAT_H
#define CONVOY_REDUCE_SMALL_FLOAT_H

#include "reduce/vector.h"

#include <convoy.h>

enum { FLOAT32_FRACTION = 23, FLOAT32_BIAS = 127, FLOAT32_INFINITY = 0x7f800000 };

struct small_float {
    unsigned bits, fraction_bits, bias;
    uint32_t overflow; /* the first code past the finite numbers: infinity, or else NaN */
    uint32_t nan;
};

#define FLOAT8_E4M3_FORMAT ((struct small_float){8, 3, 7, 0x7f, 0x7f})
#define FLOAT8_E5M2_FORMAT ((struct small_float){8, 2, 15, 0x7c, 0x7e})
#define FLOAT16_FORMAT ((struct small_float){16, 10, 15, 0x7c00, 0x7e00})

INLINE vector splat(uint32_t value)
{
    return (vector){0} + value;
}

/* The float32 whose last place is worth the format's least subnormal. Adding it to a small number
 * rounds that number and leaves its code in the low bits. */
INLINE vector subnormal_anchor(struct small_float format)
{
    unsigned exponent = FLOAT32_BIAS + FLOAT32_FRACTION + 1 - format.bias - format.fraction_bits;
    return splat(exponent << FLOAT32_FRACTION);
}

INLINE vector widen_small(struct small_float format, vector packed)
{
    vector code = spread(packed, format.bits / 8), anchor = subnormal_anchor(format);
    vector sign = code >> (format.bits - 1) << 31;
    code &= (1U << (format.bits - 1)) - 1;
    vector normal = (code << (FLOAT32_FRACTION - format.fraction_bits)) +
                    ((FLOAT32_BIAS - format.bias) << FLOAT32_FRACTION);
    floats subnormal = (floats)(anchor + code) - (floats)anchor;
    vector special =
        (vector)((int32s)code > (int32_t)format.overflow - 1) & (uint32_t)FLOAT32_INFINITY;
    return sign | special | CHOOSE((int32s)code < 1 << format.fraction_bits, subnormal, normal);
}

INLINE vector shift_rounding(vector value, unsigned shift)
{
    return (value + ((1U << (shift - 1)) - 1) + (value >> shift & 1)) >> shift;
}

INLINE vector narrow_small(struct small_float format, vector value)
{
    vector magnitude = value & (uint32_t)INT32_MAX, anchor = subnormal_anchor(format);
    vector rebiased = magnitude - ((FLOAT32_BIAS - format.bias) << FLOAT32_FRACTION);
    vector normal = shift_rounding(rebiased, FLOAT32_FRACTION - format.fraction_bits);
    vector subnormal = (vector)((floats)magnitude + (floats)anchor) - anchor;
    vector code = CHOOSE((int32s)rebiased < 1 << FLOAT32_FRACTION, subnormal, normal);
    int32s overflows = (int32s)code > (int32_t)format.overflow - 1;
    int32s is_nan =
        format.overflow == format.nan ? overflows : (int32s)magnitude > (int32_t)FLOAT32_INFINITY;
    code = CHOOSE(overflows, splat(format.overflow), code) | value >> 31 << (format.bits - 1);
    return pack(CHOOSE(is_nan, splat(format.nan), code), format.bits / 8);
}

/* From packed elements to their accumulator. */
INLINE vector widen(convoy_dtype dtype, vector packed)
{
    switch (dtype) {
    case CONVOY_FLOAT8_E4M3:
        return widen_small(FLOAT8_E4M3_FORMAT, packed);
    case CONVOY_FLOAT8_E5M2:
        return widen_small(FLOAT8_E5M2_FORMAT, packed);
    case CONVOY_FLOAT16:
        return widen_float16(packed);
    case CONVOY_BFLOAT16:
        return spread(packed, 2) << 16;
    default:
        return packed;
    }
}

/* And back. A NaN is the canonical one. */
INLINE vector narrow(convoy_dtype dtype, vector value)
{
    switch (dtype) {
    case CONVOY_FLOAT8_E4M3:
        return narrow_small(FLOAT8_E4M3_FORMAT, value);
    case CONVOY_FLOAT8_E5M2:
        return narrow_small(FLOAT8_E5M2_FORMAT, value);
    case CONVOY_FLOAT16:
        return narrow_float16(value);
    case CONVOY_BFLOAT16:
        return pack(shift_rounding(value, 16), 2);
    default:
        return value;
    }
}

#endif
