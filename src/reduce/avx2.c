/* The kernels for x86-64 with AVX2 and F16C. */
#include "reduce/instruction_set.h"

#ifdef __x86_64__
#define VECTOR_SIZE 32
#define TARGET __attribute__((target("avx2,f16c")))
#include "reduce/kernels.h"

#include <cpuid.h>
#include <immintrin.h>

INLINE __m128i low_half(vector value)
{
    return _mm256_castsi256_si128((__m256i)value);
}

INLINE vector from_half(__m128i half)
{
    return (vector)_mm256_castsi128_si256(half);
}

INLINE vector blend(vector mask, vector yes, vector no)
{
    return (vector)_mm256_blendv_epi8((__m256i)no, (__m256i)yes, (__m256i)mask);
}

INLINE vector spread(vector packed, size_t width)
{
    __m128i half = low_half(packed);
    return (vector)(width == 1 ? _mm256_cvtepu8_epi16(half) : _mm256_cvtepu16_epi32(half));
}

INLINE vector pack(vector lanes, size_t width)
{
    __m128i half = _mm_packus_epi32(low_half(lanes), _mm256_extracti128_si256((__m256i)lanes, 1));
    return from_half(width == 1 ? _mm_packus_epi16(half, half) : half);
}

INLINE vector widen_float16(vector packed)
{
    return (vector)_mm256_cvtph_ps(low_half(packed));
}

INLINE vector narrow_float16(vector lanes)
{
    return from_half(_mm256_cvtps_ph((__m256)lanes, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vector load(const char *from, size_t size)
{
    if (size == 32)
        return (vector)_mm256_loadu_si256((const void *)from);
    return from_half(_mm_loadu_si128((const void *)from));
}

INLINE void store(char *to, vector value, size_t size, bool streaming)
{
    if (streaming && size == 32)
        _mm256_stream_si256((void *)to, (__m256i)value);
    else if (streaming)
        _mm_stream_si128((void *)to, low_half(value));
    else if (size == 32)
        _mm256_storeu_si256((void *)to, (__m256i)value);
    else
        _mm_storeu_si128((void *)to, low_half(value));
}

INLINE void finish_streaming(void)
{
    _mm_sfence();
}

static bool available(void)
{
    /* Not every compiler's __builtin_cpu_supports knows F16C. */
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
}

const struct instruction_set reduce_avx2 = INSTRUCTION_SET("avx2");
#endif
