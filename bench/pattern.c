/* Builds patterns, and tiles buffers with them at the speed of memcpy. */
#include "pattern.h"

#include "bench.h"

#include <stdlib.h>
#include <string.h>

/* A prime, so that a chunk that lands in the wrong place shows, whatever the chunk size. A pattern
 * stores two periods, so that one period from any phase is contiguous. */
enum { PERIOD = 4099, STORED = 2 * PERIOD };

static uint64_t scramble(uint64_t value)
{
    for (int round = 0; round < 2; round++) {
        value = (value + 1) * 0x9e3779b97f4a7c15;
        value ^= value >> 32;
    }
    return value;
}

/* The bits of a whole number up to 8 in a binary floating-point format. */
static uint64_t float_bits(unsigned value, int exponent_bits, int fraction_bits)
{
    if (value == 0)
        return 0;
    int power = 31 - __builtin_clz(value), bias = (1 << (exponent_bits - 1)) - 1;
    uint64_t fraction = (uint64_t)(value - (1U << power)) << fraction_bits >> power;
    return (uint64_t)(bias + power) << fraction_bits | fraction;
}

static uint64_t scalar_bits(convoy_dtype dtype, unsigned value)
{
    switch (dtype) {
    case CONVOY_BOOL:
        return value != 0;
    case CONVOY_FLOAT8_E4M3:
        return float_bits(value, 4, 3);
    case CONVOY_FLOAT8_E5M2:
        return float_bits(value, 5, 2);
    case CONVOY_FLOAT16:
        return float_bits(value, 5, 10);
    case CONVOY_BFLOAT16:
        return float_bits(value, 8, 7);
    case CONVOY_FLOAT32:
    case CONVOY_COMPLEX64:
        return float_bits(value, 8, 23);
    case CONVOY_FLOAT64:
    case CONVOY_COMPLEX128:
        return float_bits(value, 11, 52);
    default:
        return value;
    }
}

static struct pattern blank(convoy_dtype dtype)
{
    size_t size = convoy_dtype_size(dtype);
    return (struct pattern){.elements = allocate(STORED * size), .element_size = size};
}

/* A complex element gets `value` in both parts. */
static void store(struct pattern *pattern, convoy_dtype dtype, size_t index, unsigned value)
{
    size_t size = pattern->element_size;
    size_t part = dtype == CONVOY_COMPLEX64 || dtype == CONVOY_COMPLEX128 ? size / 2 : size;
    uint64_t bits = scalar_bits(dtype, value);
    const char *low_bytes = (const char *)&bits;
    if (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__)
        low_bytes += sizeof bits - part;
    for (size_t offset = 0; offset < size; offset += part)
        memcpy(pattern->elements + index * size + offset, low_bytes, part);
}

struct pattern pattern_of_sender(convoy_dtype dtype, int rank)
{
    struct pattern pattern = blank(dtype);
    size_t period = PERIOD * pattern.element_size;
    for (size_t i = 0; i < 2 * period; i++)
        pattern.elements[i] = (unsigned char)scramble((uint64_t)rank << 32 | i % period);
    return pattern;
}

/* Each element has two terms from 0 to 4, given by ranks drawn at random. So every rank matters,
 * yet no sum passes 8, beyond which float8_e5m2 skips whole numbers. */
struct pattern pattern_of_term(convoy_dtype dtype, int rank, int ranks)
{
    struct pattern pattern = blank(dtype);
    for (size_t i = 0; i < STORED; i++) {
        unsigned value = 0;
        for (uint64_t term = 0; term < 2; term++) {
            uint64_t draw = scramble(term << 32 | i % PERIOD);
            if ((draw >> 32) % (uint64_t)ranks == (uint64_t)rank)
                value += (uint32_t)draw % 5;
        }
        store(&pattern, dtype, i, value);
    }
    return pattern;
}

struct pattern pattern_of_sum(convoy_dtype dtype)
{
    return pattern_of_term(dtype, 0, 1);
}

void pattern_free(struct pattern *pattern)
{
    free(pattern->elements);
}

static const unsigned char *start_of(const struct pattern *pattern, size_t phase)
{
    return pattern->elements + phase % PERIOD * pattern->element_size;
}

static size_t tile_size(const struct pattern *pattern, size_t left)
{
    size_t period = PERIOD * pattern->element_size;
    return left < period ? left : period;
}

void pattern_fill(const struct pattern *pattern, size_t phase, void *buffer, size_t bytes)
{
    for (size_t done = 0, size; (size = tile_size(pattern, bytes - done)) > 0; done += size)
        memcpy((char *)buffer + done, start_of(pattern, phase), size);
}

int64_t pattern_find_error(const struct pattern *pattern, size_t phase, const void *buffer,
                           size_t bytes)
{
    const unsigned char *expected = start_of(pattern, phase);
    for (size_t done = 0, size; (size = tile_size(pattern, bytes - done)) > 0; done += size) {
        const unsigned char *actual = (const unsigned char *)buffer + done;
        if (memcmp(actual, expected, size) == 0)
            continue;
        size_t at = 0;
        while (actual[at] == expected[at])
            at++;
        return (int64_t)((done + at) / pattern->element_size);
    }
    return -1;
}
