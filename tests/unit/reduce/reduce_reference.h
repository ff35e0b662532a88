/* What convoy.h says a reduction yields, one element at a time. It shares no method with the
 * kernels: a small float's value is computed from its fields, and rounding is a search for the
 * nearest value. */
#ifndef CONVOY_TESTS_REDUCE_REFERENCE_H
#define CONVOY_TESTS_REDUCE_REFERENCE_H

#include "reduce/reduce.h"
#include "tensor/dtype.h"

#include <math.h>
#include <string.h>

static const struct format {
    int fraction_bits, bias;
    uint32_t sign, past_finite, nan;
} formats[DTYPE_LIMIT] = {
    [CONVOY_FLOAT8_E4M3] = {3, 7, 0x80, 0x7f, 0x7f},
    [CONVOY_FLOAT8_E5M2] = {2, 15, 0x80, 0x7c, 0x7e},
    [CONVOY_FLOAT16] = {10, 15, 0x8000, 0x7c00, 0x7e00},
    [CONVOY_BFLOAT16] = {7, 127, 0x8000, 0x7f80, 0x7fc0},
};

/* The value of a code without a sign, were it a finite number. */
static inline double magnitude_of(const struct format *format, uint32_t code)
{
    uint32_t one = 1U << format->fraction_bits, exponent = code / one;
    return ldexp(code % one + (exponent ? one : 0),
                 (int)(exponent ? exponent : 1) - format->bias - format->fraction_bits);
}

static inline double decode(const struct format *format, uint32_t code)
{
    uint32_t low = code & ~format->sign;
    if (low > format->past_finite || low == format->nan)
        return NAN;
    double magnitude = low == format->past_finite ? INFINITY : magnitude_of(format, low);
    return code & format->sign ? -magnitude : magnitude;
}

static inline uint32_t encode(const struct format *format, double value)
{
    uint32_t low = 0, high = format->past_finite;
    while (high - low > 1) {
        uint32_t half = (low + high) / 2;
        *(magnitude_of(format, half) <= fabs(value) ? &low : &high) = half;
    }
    double tie = (magnitude_of(format, low) + magnitude_of(format, high)) / 2;
    uint32_t code = fabs(value) < tie || (fabs(value) == tie && low % 2 == 0) ? low : high;
    if (isnan(value) || code == format->nan)
        return format->nan;
    return signbit(value) ? code | format->sign : code;
}

static inline uint64_t get_bits(const void *array, size_t size, size_t index)
{
    uint64_t bits = 0;
    memcpy(&bits, (const char *)array + index * size, size);
    return bits;
}

static inline void put_bits(void *array, size_t size, size_t index, uint64_t bits)
{
    memcpy((char *)array + index * size, &bits, size);
}

/* A complex array is one of twice as many reals. */
static inline convoy_dtype part_of(convoy_dtype dtype)
{
    return dtype == CONVOY_COMPLEX64    ? CONVOY_FLOAT32
           : dtype == CONVOY_COMPLEX128 ? CONVOY_FLOAT64
                                        : dtype;
}

union real {
    uint64_t bits;
    double wide;
    float single;
};

static inline double get_real(const void *array, convoy_dtype dtype, size_t index)
{
    union real real = {get_bits(array, dtype_size(dtype), index)};
    if (formats[dtype].sign)
        return decode(&formats[dtype], (uint32_t)real.bits);
    return dtype == CONVOY_FLOAT32 ? real.single : real.wide;
}

static inline void put_real(void *array, convoy_dtype dtype, size_t index, double value)
{
    union real real = {.wide = isnan(value) ? NAN : value};
    if (formats[dtype].sign)
        real.bits = encode(&formats[dtype], value);
    else if (dtype == CONVOY_FLOAT32)
        real.single = (float)real.wide;
    put_bits(array, dtype_size(dtype), index, real.bits);
}

static inline convoy_dtype input_dtype(const struct reduction *reduction, int input)
{
    return reduction->partial_inputs >> input & 1 ? dtype_accumulator(reduction->dtype)
                                                  : reduction->dtype;
}

static inline convoy_dtype output_dtype(const struct reduction *reduction)
{
    return reduction->partial_output ? dtype_accumulator(reduction->dtype) : reduction->dtype;
}

static inline size_t width_in(const struct reduction *reduction, bool partial)
{
    return partial ? dtype_partial_size(reduction->dtype, reduction->op)
                   : dtype_size(reduction->dtype);
}

static inline size_t input_width(const struct reduction *reduction, int input)
{
    return width_in(reduction, reduction->partial_inputs >> input & 1);
}

static inline size_t output_width(const struct reduction *reduction)
{
    return width_in(reduction, reduction->partial_output);
}

/* A double is so much wider than a float that rounding one operation through it is harmless. The
 * volatile keeps a product from being fused with a sum. */
static inline double rounded(convoy_dtype dtype, double value)
{
    volatile double kept = part_of(dtype) == CONVOY_FLOAT64 ? value : (float)value;
    return kept;
}

static inline double real_op(convoy_op op, double a, double b)
{
    if (op != CONVOY_MIN && op != CONVOY_MAX)
        return op == CONVOY_PROD ? a * b : a + b;
    if (isnan(a) || isnan(b))
        return NAN;
    bool less = a < b || (a == b && signbit(a));
    return less == (op == CONVOY_MIN) ? a : b;
}

static inline void reference_float(const struct reduction *reduction, size_t index)
{
    convoy_dtype dtype = reduction->dtype;
    size_t parts = part_of(dtype) == dtype ? 1 : 2;
    double result[2] = {0};
    for (int input = 0; input < reduction->input_count; input++) {
        double a[2] = {result[0], result[1]}, b[2] = {0};
        for (size_t part = 0; part < parts; part++) {
            b[part] = get_real(reduction->inputs[input], part_of(input_dtype(reduction, input)),
                               index * parts + part);
            result[part] =
                input ? rounded(dtype, real_op(reduction->op, a[part], b[part])) : b[part];
        }
        if (input && parts == 2 && reduction->op == CONVOY_PROD) {
            result[0] = rounded(dtype, rounded(dtype, a[0] * b[0]) - rounded(dtype, a[1] * b[1]));
            result[1] = rounded(dtype, rounded(dtype, a[0] * b[1]) + rounded(dtype, a[1] * b[0]));
        }
    }
    for (size_t part = 0; part < parts; part++) {
        if (reduction->op == CONVOY_AVG && !reduction->partial_output)
            result[part] = rounded(dtype, result[part] / rounded(dtype, reduction->divisor));
        put_real(reduction->output, part_of(output_dtype(reduction)), index * parts + part,
                 result[part]);
    }
}

static inline __int128 wrapped(convoy_dtype dtype, unsigned __int128 value)
{
    if (dtype == CONVOY_BOOL)
        return value != 0;
    __int128 range = (__int128)1 << 8 * dtype_size(dtype);
    __int128 low = (__int128)(value % (unsigned __int128)range);
    return dtype <= CONVOY_INT64 && low >= range / 2 ? low - range : low;
}

static inline void reference_integer(const struct reduction *reduction, size_t index)
{
    convoy_dtype dtype = reduction->dtype;
    __int128 a = wrapped(dtype, get_bits(reduction->inputs[0], dtype_size(dtype), index));
    for (int input = 1; input < reduction->input_count; input++) {
        __int128 b = wrapped(dtype, get_bits(reduction->inputs[input], dtype_size(dtype), index));
        const __int128 results[] = {
            [CONVOY_SUM] = a + b,
            [CONVOY_PROD] = (__int128)((unsigned __int128)a * (unsigned __int128)b),
            [CONVOY_MIN] = a < b ? a : b,
            [CONVOY_MAX] = a < b ? b : a,
            [CONVOY_AND] = a & b,
            [CONVOY_OR] = a | b,
            [CONVOY_XOR] = a ^ b,
        };
        a = wrapped(dtype, (unsigned __int128)results[reduction->op]);
    }
    put_bits(reduction->output, dtype_size(dtype), index, (uint64_t)a);
}

/* Of the lowest `width` bytes. */
static inline unsigned __int128 extended(convoy_dtype dtype, unsigned __int128 bits, size_t width)
{
    size_t spare = 128 - 8 * width;
    return dtype <= CONVOY_INT64 ? (unsigned __int128)((__int128)(bits << spare) >> spare)
                                 : bits << spare >> spare;
}

/* Made-up partial sums may wrap, as real ones cannot. */
static inline void reference_average(const struct reduction *reduction, size_t index)
{
    unsigned __int128 sum = 0;
    for (int input = 0; input < reduction->input_count; input++) {
        unsigned __int128 bits = 0;
        size_t width = input_width(reduction, input);
        memcpy(&bits, (const char *)reduction->inputs[input] + index * width, width);
        sum += extended(reduction->dtype, bits, width);
    }
    sum = extended(reduction->dtype, sum, width_in(reduction, true));
    if (!reduction->partial_output)
        sum = reduction->dtype <= CONVOY_INT64
                  ? (unsigned __int128)((__int128)sum / reduction->divisor)
                  : sum / (unsigned)reduction->divisor;
    memcpy((char *)reduction->output + index * output_width(reduction), &sum,
           output_width(reduction));
}

static inline void reference_reduce(const struct reduction *reduction)
{
    for (size_t i = 0; i < reduction->count; i++)
        (reduction->dtype > CONVOY_UINT64 ? reference_float
         : reduction->op == CONVOY_AVG    ? reference_average
                                          : reference_integer)(reduction, i);
}

#endif
