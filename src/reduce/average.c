/* The average of integers, whose sums are held wide enough not to wrap. */
#include "reduce/scalar.h"

#include "base/macros.h"

#include <string.h>

enum { BLOCK = 256 };

__extension__ typedef __int128 int128;
__extension__ typedef unsigned __int128 uint128;

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types. */
#define ADD_ALL(type, bits, input)                                        \
    for (size_t i = 0; i < count; i++) {                                  \
        type value;                                                       \
        memcpy(&value, input + (first + i) * sizeof value, sizeof value); \
        sums[i] += (bits)value;                                           \
    }

/* A block is read whole before it is written, as the output may be an input. `bits` is `sum`
 * without a sign. Most sums also fit `quick`, whose division is much the faster. */
#define AVERAGE(element, sum, bits, quick)                                                       \
    static void average_##element(const struct reduction *reduction, size_t first, size_t count) \
    {                                                                                            \
        bits sums[BLOCK];                                                                        \
        char *output = reduction->output;                                                        \
        int divisor = reduction->divisor;                                                        \
        memset(sums, 0, count * sizeof *sums);                                                   \
        for (int number = 0; number < reduction->input_count; number++) {                        \
            const char *input = reduction->inputs[number];                                       \
            if (reduction->partial_inputs >> number & 1)                                         \
                ADD_ALL(bits, bits, input)                                                       \
            else                                                                                 \
                ADD_ALL(element, bits, input)                                                    \
        }                                                                                        \
        if (reduction->partial_output) {                                                         \
            memcpy(output + first * sizeof *sums, sums, count * sizeof *sums);                   \
            return;                                                                              \
        }                                                                                        \
        for (size_t i = 0; i < count; i++) {                                                     \
            sum total = (sum)sums[i];                                                            \
            element mean = (quick)total == total ? (element)((quick)total / (quick)divisor)      \
                                                 : (element)(total / (sum)divisor);              \
            memcpy(output + (first + i) * sizeof mean, &mean, sizeof mean);                      \
        }                                                                                        \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

AVERAGE(int8_t, int32_t, uint32_t, int32_t)
AVERAGE(int16_t, int64_t, uint64_t, int32_t)
AVERAGE(int32_t, int64_t, uint64_t, int32_t)
AVERAGE(int64_t, int128, uint128, int64_t)
AVERAGE(uint8_t, uint32_t, uint32_t, uint32_t)
AVERAGE(uint16_t, uint64_t, uint64_t, uint32_t)
AVERAGE(uint32_t, uint64_t, uint64_t, uint32_t)
AVERAGE(uint64_t, uint128, uint128, uint64_t)

void average_integers(const struct reduction *reduction)
{
    static void (*const averages[])(const struct reduction *, size_t, size_t) = {
        [CONVOY_INT8] = average_int8_t,     [CONVOY_INT16] = average_int16_t,
        [CONVOY_INT32] = average_int32_t,   [CONVOY_INT64] = average_int64_t,
        [CONVOY_UINT8] = average_uint8_t,   [CONVOY_UINT16] = average_uint16_t,
        [CONVOY_UINT32] = average_uint32_t, [CONVOY_UINT64] = average_uint64_t};
    for (size_t first = 0; first < reduction->count; first += BLOCK)
        averages[reduction->dtype](reduction, first, MIN(reduction->count - first, BLOCK));
}
