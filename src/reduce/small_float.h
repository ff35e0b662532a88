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

/* An E4M3 is 256 times the float16 with the same sign, exponent and fraction, but for NaN. */
INLINE vector widen_e4m3(vector packed)
{
    uint16s code = (uint16s)spread(packed, 1), magnitude = code & 0x7f;
    uint16s half = (code ^ magnitude) << 8 | magnitude << 7 | (uint16s)(magnitude == 0x7f);
    return (vector)((floats)widen_float16((vector)half) * 256);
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

/* A bfloat16 is the upper half of a float32, so a full vector of them widens with no shuffle: into
 * one vector of the even elements, and one of the odd. */
INLINE void widen_bfloat16_pairs(vector packed, vector values[2])
{
    values[0] = packed << 16;
    values[1] = packed & 0xffff0000;
}

/* Rounds both at once, in 16-bit lanes. A NaN must show in its upper half, as does every one that
 * comes of bfloat16 operands. */
INLINE vector narrow_bfloat16_pairs(const vector values[2])
{
    uint16s upper = (uint16s)(values[0] >> 16 | (values[1] & 0xffff0000));
    uint16s lower = (uint16s)((values[0] & 0xffff) | values[1] << 16);
    uint16s rounded = upper - (uint16s)((lower | (upper & 1)) > 0x8000);
    return CHOOSE((int16s)(upper & 0x7fff) > 0x7f80, splat(0x7fc07fc0), rounded);
}

/* From packed elements to their accumulator. */
INLINE vector widen(convoy_dtype dtype, vector packed)
{
    switch (dtype) {
    case CONVOY_FLOAT8_E4M3:
        return widen_e4m3(packed);
    case CONVOY_FLOAT8_E5M2:
        return widen_float16(
            (vector)((uint16s)spread(packed, 1) << 8)); /* a float16's upper half */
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
