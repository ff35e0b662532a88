/* What C lacks. */
#ifndef CONVOY_BASE_MACROS_H
#define CONVOY_BASE_MACROS_H

#include <stddef.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(value, low, high) MIN(MAX(value, low), high)
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define DIVIDE_UP(a, b) (((a) + (b)-1) / (b))
#define ROUND_UP(a, b) (DIVIDE_UP(a, b) * (b))
#define container_of(pointer, type, field) \
    ((type *)(void *)((char *)(pointer)-offsetof(type, field)))
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

/* For the paths of small calls, where a call and its saved registers cost as much as the work. */
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define LINKER_INLINE inline __attribute__((always_inline)) /* of one that a header declares */
#define OUT_OF_LINE __attribute__((noinline))

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)
#define CACHE_LINE 64

#endif
