/* MINLOC and MAXLOC. The index follows its value, and any padding after it comes out as zeros. */
#include "reduce/scalar.h"

/* NOLINTBEGIN(bugprone-macro-parentheses,misc-redundant-expression): a type, and x != x */
#define PICK(type)                                                                              \
    static void pick_##type(const struct reduction *reduction)                                  \
    {                                                                                           \
        for (size_t at = 0; at < reduction->count * 2 * sizeof(type); at += 2 * sizeof(type)) { \
            type best = 0, value;                                                               \
            int32_t best_index = 0, index;                                                      \
            for (int input = 0; input < reduction->input_count; input++) {                      \
                const char *pair = (const char *)reduction->inputs[input] + at;                 \
                memcpy(&value, pair, sizeof value);                                             \
                memcpy(&index, pair + sizeof value, sizeof index);                              \
                bool is_nan = value != value, differs = value < best || value > best;           \
                bool wins = is_nan != (best != best) ? is_nan                                   \
                            : differs ? (value < best) == (reduction->op == CONVOY_MINLOC)      \
                                      : index < best_index;                                     \
                if (wins || input == 0) {                                                       \
                    best = value;                                                               \
                    best_index = index;                                                         \
                }                                                                               \
            }                                                                                   \
            char result[2 * sizeof(type)] = {0};                                                \
            memcpy(result, &best, sizeof best);                                                 \
            memcpy(result + sizeof best, &best_index, sizeof best_index);                       \
            memcpy((char *)reduction->output + at, result, sizeof result);                      \
        }                                                                                       \
    }

PICK(int32_t)
PICK(int64_t)
PICK(float)
PICK(double)
/* NOLINTEND(bugprone-macro-parentheses,misc-redundant-expression) */

void pick_pairs(const struct reduction *reduction)
{
    static void (*const picks[])(const struct reduction *) = {pick_int32_t, pick_int64_t,
                                                              pick_float, pick_double};
    picks[reduction->dtype - CONVOY_INT32_INT](reduction);
}
