/* Slow, plain arithmetic on one element at a time. Assumes a little-endian machine. */
#include "reference.h"

#include "draw.h"
#include "expect.h"

#include <math.h>
#include <string.h>

/* Values repeat after this many elements, which keeps large tensors cheap to check. Being prime, it
 * divides no chunk size, so a misplaced chunk still shows. */
enum { PERIOD = 1021 };

struct element {
    uint64_t part[2]; /* the second is a complex number's imaginary part */
};

struct format {
    int exponent_bits, fraction_bits;
};

static const struct format formats[] = {
    [CONVOY_FLOAT8_E4M3] = {4, 3}, [CONVOY_FLOAT8_E5M2] = {5, 2}, [CONVOY_FLOAT16] = {5, 10},
    [CONVOY_BFLOAT16] = {8, 7},    [CONVOY_FLOAT32] = {8, 23},    [CONVOY_FLOAT64] = {11, 52},
};

static uint64_t ones(int count)
{
    return count >= 64 ? UINT64_MAX : (UINT64_C(1) << count) - 1;
}

static int bits_in(convoy_dtype dtype)
{
    return 8 * (int)convoy_dtype_size(dtype);
}

static uint64_t sign_bit(convoy_dtype dtype)
{
    return ones(bits_in(dtype)) / 2 + 1;
}

static bool is_complex(convoy_dtype dtype)
{
    return dtype >= CONVOY_COMPLEX64;
}

static convoy_dtype part_dtype(convoy_dtype dtype)
{
    if (!is_complex(dtype))
        return dtype;
    return dtype == CONVOY_COMPLEX64 ? CONVOY_FLOAT32 : CONVOY_FLOAT64;
}

bool reference_defines(convoy_dtype dtype, convoy_op op)
{
    if (dtype == CONVOY_BOOL)
        return op != CONVOY_AVG;
    if (dtype <= CONVOY_UINT64)
        return true;
    return op <= (is_complex(dtype) ? CONVOY_PROD : CONVOY_MAX);
}

/* The first magnitude that is not finite: infinity, or NaN where there is none. */
static uint64_t beyond_finite(convoy_dtype dtype)
{
    struct format format = formats[dtype];
    return dtype == CONVOY_FLOAT8_E4M3 ? 0x7f : ones(format.exponent_bits) << format.fraction_bits;
}

double reference_decode(convoy_dtype dtype, uint64_t bits)
{
    struct format format = formats[dtype];
    double sign = bits & sign_bit(dtype) ? -1 : 1;
    uint64_t magnitude = bits & (sign_bit(dtype) - 1);
    if (magnitude == beyond_finite(dtype) && dtype != CONVOY_FLOAT8_E4M3)
        return sign * INFINITY;
    if (magnitude >= beyond_finite(dtype))
        return NAN;

    int exponent = (int)(magnitude >> format.fraction_bits);
    uint64_t digits = magnitude & ones(format.fraction_bits);
    if (exponent > 0)
        digits += ones(format.fraction_bits) + 1;
    else
        exponent = 1;
    int bias = (int)ones(format.exponent_bits - 1);
    return sign * ldexp((double)digits, exponent - bias - format.fraction_bits);
}

uint64_t reference_encode(convoy_dtype dtype, double value)
{
    struct format format = formats[dtype];
    uint64_t limit = beyond_finite(dtype);
    uint64_t magnitude = limit;
    if (isfinite(value)) {
        int least = 1 - (int)ones(format.exponent_bits - 1);
        int exponent = value == 0 || ilogb(value) < least ? least : ilogb(value);
        uint64_t digits = (uint64_t)nearbyint(ldexp(fabs(value), format.fraction_bits - exponent));
        /* The leading digit, and a carry out of the rounding, land in the exponent. */
        magnitude = ((uint64_t)(exponent - least) << format.fraction_bits) + digits;
    }
    if (isnan(value) || (magnitude >= limit && dtype == CONVOY_FLOAT8_E4M3))
        return limit | (ones(format.fraction_bits) + 1) / 2;
    uint64_t sign = signbit(value) ? sign_bit(dtype) : 0;
    return sign | (magnitude < limit ? magnitude : limit);
}

/* ---- Inputs ---- */

static uint64_t draw_special(struct dice *dice, convoy_dtype dtype)
{
    uint64_t sign = draw(dice) & sign_bit(dtype);
    if (one_in(dice, 2))
        return sign;
    uint64_t payload = one_in(dice, 2) ? draw(dice) & ones(formats[dtype].fraction_bits) : 0;
    return sign | beyond_finite(dtype) | payload;
}

/* A multiple of 2^scale with too few digits for a sum of such to round in the accumulator, yet with
 * enough that a narrow dtype would round at every step. */
static uint64_t draw_term(struct dice *dice, convoy_dtype dtype, int scale)
{
    int digits = dtype == CONVOY_FLOAT64 ? 44 : dtype <= CONVOY_FLOAT8_E5M2 ? 8 : 15;
    double value = ldexp((double)(draw(dice) & ones(digits)), scale - digits);
    return reference_encode(dtype, one_in(dice, 2) ? value : -value);
}

static uint64_t draw_real(const struct problem *problem, struct dice *dice, int scale)
{
    static const double factors[] = {1, -1, 2, -0.5, 3, -1.5, 0.75, 0.25};
    if (one_in(dice, 16 * problem->ranks) || scale == 0)
        return draw_special(dice, problem->dtype);
    if (problem->op == CONVOY_PROD)
        return reference_encode(problem->dtype, factors[draw_below(dice, LENGTH(factors))]);
    if (problem->op == CONVOY_MIN || problem->op == CONVOY_MAX)
        return draw(dice) & ones(bits_in(problem->dtype));
    return draw_term(dice, problem->dtype, scale);
}

static struct element draw_complex(const struct problem *problem, struct dice *dice, int rank,
                                   int scale)
{
    convoy_dtype part = part_dtype(problem->dtype);
    if (problem->op != CONVOY_PROD)
        return (struct element){{draw_term(dice, part, scale), draw_term(dice, part, scale)}};
    /* The sign of a zero part would depend on the order. No product of these has one, as 2+i and
     * 3+2i are primes whose conjugates never appear. */
    int real = rank == 0 ? 3 : 2, imaginary = real - 1;
    for (int turns = draw_below(dice, 4); turns > 0; turns--) {
        int previous = real;
        real = -imaginary;
        imaginary = previous;
    }
    return (struct element){{reference_encode(part, real), reference_encode(part, imaginary)}};
}

static struct element input_element(const struct problem *problem, int rank, int64_t index)
{
    struct dice common = {derive(problem->seed, (uint64_t)index)};
    struct dice dice = {derive(common.state, (uint64_t)rank)};
    if (problem->dtype == CONVOY_BOOL) {
        /* Most ranks agree, or an AND would hardly ever be true, nor an OR false. */
        bool truth = one_in(&common, 2) != one_in(&dice, problem->ranks + 1);
        return (struct element){{truth ? 1 + (uint64_t)draw_below(&dice, 255) : 0}};
    }
    if (problem->dtype <= CONVOY_UINT64)
        return (struct element){{draw(&dice) & ones(bits_in(problem->dtype))}};

    /* Wide enough for the narrow dtypes to overflow and to be subnormal. */
    int scale = draw_below(&common, 34) - 17;
    if (is_complex(problem->dtype))
        return draw_complex(problem, &dice, rank, scale);
    return (struct element){{draw_real(problem, &dice, scale)}};
}

/* ---- Results ---- */

static int64_t sign_extend(uint64_t value, int bits)
{
    return (int64_t)(value >> (bits - 1) & 1 ? value | ~ones(bits) : value);
}

static uint64_t combine_integers(convoy_dtype dtype, convoy_op op, uint64_t a, uint64_t b)
{
    int bits = bits_in(dtype);
    bool less = dtype >= CONVOY_UINT8 ? a < b : sign_extend(a, bits) < sign_extend(b, bits);
    switch (op) {
    case CONVOY_PROD:
        return a * b & ones(bits);
    case CONVOY_MIN:
        return less ? a : b;
    case CONVOY_MAX:
        return less ? b : a;
    case CONVOY_AND:
        return a & b;
    case CONVOY_OR:
        return a | b;
    case CONVOY_XOR:
        return a ^ b;
    default:
        return (a + b) & ones(bits);
    }
}

static uint64_t integer_mean(const struct problem *problem, int64_t index)
{
    __int128 sum = 0;
    for (int rank = 0; rank < problem->ranks; rank++) {
        uint64_t bits = input_element(problem, rank, index).part[0];
        sum += problem->dtype >= CONVOY_UINT8 ? (__int128)bits
                                              : sign_extend(bits, bits_in(problem->dtype));
    }
    return (uint64_t)(sum / problem->ranks);
}

static uint64_t integer_result(const struct problem *problem, int64_t index)
{
    if (problem->op == CONVOY_AVG)
        return integer_mean(problem, index);
    uint64_t result = input_element(problem, 0, index).part[0];
    for (int rank = 1; rank < problem->ranks; rank++)
        result = combine_integers(problem->dtype, problem->op, result,
                                  input_element(problem, rank, index).part[0]);
    return result;
}

static bool bool_result(const struct problem *problem, int64_t index)
{
    int truths = 0;
    for (int rank = 0; rank < problem->ranks; rank++)
        truths += input_element(problem, rank, index).part[0] != 0;
    if (problem->op == CONVOY_XOR)
        return truths % 2;
    if (problem->op == CONVOY_PROD || problem->op == CONVOY_MIN || problem->op == CONVOY_AND)
        return truths == problem->ranks;
    return truths > 0;
}

static double combine_reals(convoy_op op, double a, double b)
{
    if (op == CONVOY_SUM || op == CONVOY_AVG)
        return a + b;
    if (op == CONVOY_PROD)
        return a * b;
    if (isnan(a) || isnan(b))
        return NAN;
    bool less = a < b || (a == b && signbit(a));
    return less == (op == CONVOY_MIN) ? a : b;
}

static struct element floating_result(const struct problem *problem, int64_t index)
{
    convoy_dtype part = part_dtype(problem->dtype);
    double real = 0, imaginary = 0;
    for (int rank = 0; rank < problem->ranks; rank++) {
        struct element input = input_element(problem, rank, index);
        double x = reference_decode(part, input.part[0]), y = reference_decode(part, input.part[1]);
        if (rank == 0) {
            real = x;
            imaginary = y;
        } else if (problem->op == CONVOY_PROD && is_complex(problem->dtype)) {
            double next_real = real * x - imaginary * y;
            imaginary = real * y + imaginary * x;
            real = next_real;
        } else {
            real = combine_reals(problem->op, real, x);
            imaginary += y;
        }
    }
    int divisor = problem->op == CONVOY_AVG ? problem->ranks : 1;
    return (struct element){
        {reference_encode(part, real / divisor), reference_encode(part, imaginary / divisor)}};
}

static struct element result_element(const struct problem *problem, int rank, int64_t index)
{
    (void)rank;
    if (problem->dtype == CONVOY_BOOL)
        return (struct element){{bool_result(problem, index)}};
    if (problem->dtype <= CONVOY_UINT64)
        return (struct element){{integer_result(problem, index)}};
    return floating_result(problem, index);
}

static unsigned char *tabulate(const struct problem *problem, int rank,
                               struct element (*element_at)(const struct problem *, int, int64_t))
{
    size_t width = convoy_dtype_size(problem->dtype);
    size_t part_width = convoy_dtype_size(part_dtype(problem->dtype));
    size_t size = (size_t)problem->count * width, period = PERIOD * width;
    unsigned char *bytes = allocate(size);
    for (int64_t index = 0; index < problem->count && index < PERIOD; index++) {
        struct element element = element_at(problem, rank, index);
        unsigned char *at = bytes + (size_t)index * width;
        memcpy(at, &element.part[0], part_width);
        memcpy(at + part_width, &element.part[1], width - part_width);
    }
    for (size_t done = period; done < size; done += period)
        memcpy(bytes + done, bytes, size - done < period ? size - done : period);
    return bytes;
}

unsigned char *reference_input(const struct problem *problem, int rank)
{
    return tabulate(problem, rank, input_element);
}

unsigned char *reference_result(const struct problem *problem)
{
    return tabulate(problem, 0, result_element);
}
