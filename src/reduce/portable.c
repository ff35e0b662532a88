/* The kernels for any processor. The compiler maps their vectors to SSE2, NEON or scalars. */
#include "reduce/kernels.h"

typedef uint8_t packed_bytes __attribute__((vector_size(LANES)));
typedef uint16_t packed_halves __attribute__((vector_size(2 * LANES)));

INLINE vector blend(vector mask, vector yes, vector no)
{
    return (mask & yes) | (~mask & no);
}

INLINE vector spread(vector packed, size_t width)
{
    packed_halves halves = (packed_halves)((uint64s)packed)[0];
    if (width == 1)
        halves = __builtin_convertvector((packed_bytes)packed[0], packed_halves);
    return __builtin_convertvector(halves, vector);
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
    return widen_small(FLOAT16_FORMAT, packed);
}

INLINE vector narrow_float16(vector lanes)
{
    return narrow_small(FLOAT16_FORMAT, lanes);
}

INLINE vector load(const char *from, size_t size)
{
    return load_piece(from, size);
}

INLINE void store(char *to, vector value, size_t size, bool streaming)
{
    (void)streaming;
    store_piece(to, value, size);
}

INLINE void finish_streaming(void)
{
}

static bool available(void)
{
    return true;
}

const struct instruction_set reduce_portable = INSTRUCTION_SET("portable");
