/* Seeded random numbers (SplitMix64). Ranks that start from one seed draw the same sequence. */
#ifndef CONFORMANCE_DRAW_H
#define CONFORMANCE_DRAW_H

#include <convoy.h>

struct dice {
    uint64_t state;
};

static inline uint64_t draw(struct dice *dice)
{
    uint64_t bits = dice->state += 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
}

/* A seed that depends on both arguments. */
static inline uint64_t derive(uint64_t seed, uint64_t detail)
{
    struct dice dice = {seed};
    dice.state = draw(&dice) ^ detail;
    return draw(&dice);
}

static inline int draw_below(struct dice *dice, int limit)
{
    return (int)(draw(dice) % (uint64_t)limit);
}

static inline bool one_in(struct dice *dice, int chances)
{
    return draw_below(dice, chances) == 0;
}

static inline convoy_dtype draw_dtype(struct dice *dice)
{
    return (convoy_dtype)(CONVOY_BOOL + draw_below(dice, CONVOY_COMPLEX128));
}

/* A count of elements that take at most 2^`bits` bytes. Every order of magnitude is as likely, and
 * most counts have several factors, so that they can be given interesting shapes. */
static inline int64_t draw_count(struct dice *dice, convoy_dtype dtype, int bits)
{
    int64_t limit = (INT64_C(2) << draw_below(dice, bits)) / (int64_t)convoy_dtype_size(dtype);
    if (limit == 0 || one_in(dice, 4))
        return (int64_t)(draw(dice) % (uint64_t)(limit + 1));
    int64_t count = 1;
    for (int factor = 1; count * factor <= limit; factor = 2 + draw_below(dice, 12))
        count *= factor;
    return count;
}

#endif
