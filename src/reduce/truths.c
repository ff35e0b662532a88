/* LAND, LOR and LXOR of integers. */
#include "reduce/scalar.h"

#include "tensor/dtype.h"

#define COMBINE(type)                                                                  \
    for (size_t at = 0; at < reduction->count * sizeof(type); at += sizeof(type)) {    \
        int trues = 0;                                                                 \
        type value;                                                                    \
        for (int input = 0; input < reduction->input_count; input++) {                 \
            memcpy(&value, (const char *)reduction->inputs[input] + at, sizeof value); \
            trues += value != 0;                                                       \
        }                                                                              \
        value = verdicts >> trues & 1;                                                 \
        memcpy((char *)reduction->output + at, &value, sizeof value);                  \
    }

void combine_truths(const struct reduction *reduction)
{
    /* Bit n is the result if n inputs are true. */
    unsigned verdicts = reduction->op == CONVOY_LAND  ? 1U << reduction->input_count
                        : reduction->op == CONVOY_LOR ? ~1U
                                                      : 0xaaaaaaaa;
    size_t width = dtype_size(reduction->dtype);
    if (width == 1)
        COMBINE(uint8_t)
    else if (width == 2)
        COMBINE(uint16_t)
    else if (width == 4)
        COMBINE(uint32_t)
    else
        COMBINE(uint64_t)
}
