/* What the unit tests share: cmocka, and random numbers that are the same in every run. */
#ifndef CONVOY_TESTS_UNIT_H
#define CONVOY_TESTS_UNIT_H

#include "base/macros.h"

#include <convoy.h>

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

/* The library has a macro of this name too. Tests use fail_msg. */
#undef fail
#undef fail_msg
#define fail_msg(...) \
    (print_error(__VA_ARGS__), print_error("\n"), _fail(__FILE__, __LINE__), abort())

#define TEST(name) static void name(void **state __attribute__((unused)))

#define assert_contains(text, part) \
    ((void)(strstr(text, part) || (fail_msg("\"%s\" lacks \"%s\"", text, part), 0)))

/* SplitMix64. */
static inline uint64_t random_bits(void)
{
    static uint64_t seed;
    uint64_t bits = seed += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

/* Both ends included. */
static inline int64_t random_between(int64_t low, int64_t high)
{
    return low + (int64_t)(random_bits() % (uint64_t)(high - low + 1));
}

static inline void random_fill(void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((uint8_t *)bytes)[i] = (uint8_t)random_bits();
}

#endif
