/* Vectors as wide as one instruction set's registers, and what that set must supply for them.
 *
 * An instruction set's file defines VECTOR_SIZE in bytes and TARGET, the attribute that enables its
 * instructions. It includes kernels.h, and then defines the functions that are declared here. */
#ifndef CONVOY_REDUCE_VECTOR_H
#define CONVOY_REDUCE_VECTOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "Reductions need IEEE arithmetic: build without -ffast-math, -Ofast and -ffinite-math-only."
#endif

#ifndef VECTOR_SIZE
#define VECTOR_SIZE 16
#define TARGET
#endif

/* Each kernel passes its dtype and op down as constants, so inlining leaves one case of every
 * switch. Without optimisation it would only multiply the code. */
#ifdef __OPTIMIZE__
#define INLINE TARGET __attribute__((always_inline)) static inline
#else
#define INLINE TARGET static inline
#endif

#define VECTOR_OF(type) type __attribute__((vector_size(VECTOR_SIZE)))
typedef VECTOR_OF(int8_t) int8s;
typedef VECTOR_OF(int16_t) int16s;
typedef VECTOR_OF(int32_t) int32s;
typedef VECTOR_OF(int64_t) int64s;
typedef VECTOR_OF(uint8_t) uint8s;
typedef VECTOR_OF(uint16_t) uint16s;
typedef VECTOR_OF(uint32_t) uint32s;
typedef VECTOR_OF(uint64_t) uint64s;
typedef VECTOR_OF(float) floats;
typedef VECTOR_OF(double) doubles;

/* Bits of any type. Casts between vectors keep the bits. */
typedef uint32s vector;

enum { LANES = VECTOR_SIZE / sizeof(uint32_t) };

/* Lanes of `yes` where a comparison held, and of `no` elsewhere. */
#define CHOOSE(comparison, yes, no) blend((vector)(comparison), (vector)(yes), (vector)(no))

/* `mask` is all ones or all zeros in each lane. */
INLINE vector blend(vector mask, vector yes, vector no);

/* Zero-extends the integers of `width` 1 or 2 bytes in the first half of a vector to twice that. */
INLINE vector spread(vector packed, size_t width);

/* Packs lanes whose values fit in `width` 1 or 2 bytes at the start of a vector. */
INLINE vector pack(vector lanes, size_t width);

/* Between LANES packed float16 and float32. A NaN to be narrowed is the canonical one. */
INLINE vector widen_float16(vector packed);
INLINE vector narrow_float16(vector lanes);

/* The first `size` bytes of a vector: a power of two, from 16 to VECTOR_SIZE. A streaming store
 * is aligned to its size, and is ordered with later stores only by finish_streaming. */
INLINE vector load(const char *from, size_t size);
INLINE void store(char *to, vector value, size_t size, bool streaming);
INLINE void finish_streaming(void);

static bool available(void);

#endif
