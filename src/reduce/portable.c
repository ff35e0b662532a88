/* The kernels for any processor. The compiler maps their vectors to SSE2, NEON or scalars. */
#include "reduce/kernels.h"

typedef uint8_t packed_bytes __attribute__((vector_size(LANES)));
typedef uint8_t half_of_bytes __attribute__((vector_size(2 * LANES)));
typedef uint16_t packed_halves __attribute__((vector_size(2 * LANES)));

INLINE vector blend(vector mask, vector yes, vector no)
{
    return (mask & yes) | (~mask & no);
}

INLINE vector spread(vector packed, size_t width)
{
    uint64_t half = ((uint64s)packed)[0];
    return width == 1 ? (vector) __builtin_convertvector((half_of_bytes)half, uint16s)
                      : __builtin_convertvector((packed_halves)half, vector);
}

INLINE vector pack(vector lanes, size_t width)
{
    packed_halves halves = __builtin_convertvector(lanes, packed_halves);
    if (width == 1)
        return (vector){(uint32_t) __builtin_convertvector(halves, packed_bytes)};
    return (vector)(uint64s){(uint64_t)halves};
}

INLINE vector widen_float16(vector packed)
{
    int32s code = (int32s)spread(packed, 2), magnitude = code & 0x7fff;
    int32s normal = (magnitude << 13) + ((FLOAT32_BIAS - 15) << FLOAT32_FRACTION);
    floats subnormal = __builtin_convertvector(magnitude, floats) * 0x1p-24F;
    int32s special = (magnitude >= 0x7c00) & (int32_t)FLOAT32_INFINITY;
    return (vector)(code ^ magnitude) << 16 | (vector)special |
           CHOOSE(magnitude < 0x400, subnormal, normal);
}

INLINE vector narrow_float16(vector lanes)
{
    return narrow_small(FLOAT16_FORMAT, lanes);
}

INLINE vector load(const char *from, size_t size)
{
    (void)size;
    vector value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(char *to, vector value, size_t size, bool streaming)
{
    (void)streaming;
    (void)size;
    memcpy(to, &value, sizeof value);
}

INLINE void finish_streaming(void)
{
}

static bool available(void)
{
    return true;
}

const struct instruction_set reduce_portable = INSTRUCTION_SET("portable");
