/* The kernels for x86-64 with AVX-512, as in Skylake servers, Zen 4 and their successors. */
#include "reduce/instruction_set.h"

#ifdef __x86_64__
#define VECTOR_SIZE 64
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#include "reduce/kernels.h"

#include <immintrin.h>

INLINE __m256i low_half(vector value)
{
    return _mm512_castsi512_si256((__m512i)value);
}

INLINE __m128i low_quarter(vector value)
{
    return _mm512_castsi512_si128((__m512i)value);
}

INLINE vector blend(vector mask, vector yes, vector no)
{
    enum { FIRST_CHOOSES = 0xca }; /* the truth table of a ? b : c */
    return (vector)_mm512_ternarylogic_epi32((__m512i)mask, (__m512i)yes, (__m512i)no,
                                             FIRST_CHOOSES);
}

INLINE vector spread(vector packed, size_t width)
{
    return (vector)(width == 1 ? _mm512_cvtepu8_epi16(low_half(packed))
                               : _mm512_cvtepu16_epi32(low_half(packed)));
}

INLINE vector pack(vector lanes, size_t width)
{
    return (vector)(width == 1 ? _mm512_castsi128_si512(_mm512_cvtepi32_epi8((__m512i)lanes))
                               : _mm512_castsi256_si512(_mm512_cvtepi32_epi16((__m512i)lanes)));
}

INLINE vector widen_float16(vector packed)
{
    return (vector)_mm512_cvtph_ps(low_half(packed));
}

INLINE vector narrow_float16(vector lanes)
{
    return (vector)_mm512_castsi256_si512(
        _mm512_cvtps_ph((__m512)lanes, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vector load(const char *from, size_t size)
{
    if (size == 64)
        return (vector)_mm512_loadu_si512(from);
    if (size == 32)
        return (vector)_mm512_castsi256_si512(_mm256_loadu_si256((const void *)from));
    return (vector)_mm512_castsi128_si512(_mm_loadu_si128((const void *)from));
}

INLINE void store(char *to, vector value, size_t size, bool streaming)
{
    if (streaming && size == 64)
        _mm512_stream_si512((void *)to, (__m512i)value);
    else if (streaming && size == 32)
        _mm256_stream_si256((void *)to, low_half(value));
    else if (streaming)
        _mm_stream_si128((void *)to, low_quarter(value));
    else if (size == 64)
        _mm512_storeu_si512(to, (__m512i)value);
    else if (size == 32)
        _mm256_storeu_si256((void *)to, low_half(value));
    else
        _mm_storeu_si128((void *)to, low_quarter(value));
}

INLINE void finish_streaming(void)
{
    _mm_sfence();
}

static bool available(void)
{
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

const struct instruction_set reduce_avx512 = INSTRUCTION_SET("avx512");
#endif
