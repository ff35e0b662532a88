/* The kernels: a reduction for each dtype, and a copy between a strided tensor and packed bytes.
 *
 * In a reduction a thread takes 16 bytes of every input in turn, keeps the results in registers,
 * and writes 16 bytes. Every array index is a constant after unrolling, or it would spill. */
#ifndef CONVOY_CUDA_KERNELS_H
#define CONVOY_CUDA_KERNELS_H

#include "arguments.h"
#include "arithmetic.h"

/* Only the first `left` bytes exist, which may be none. */
DEVICE struct quad load_quad(const char *from, int64_t left)
{
    if (left >= 16 && (uintptr_t)from % 16 == 0)
        return AT(const struct quad, from);
    struct quad quad = {{0}};
    UNROLL
    for (int64_t word = 0; word < 4; word++) {
        if (left >= 4 * word + 4 && (uintptr_t)from % 4 == 0)
            quad.words[word] = AT(const uint32_t, from + 4 * word);
        else
            for (int64_t i = 4 * word; i < 4 * word + 4 && i < left; i++)
                quad.words[word] |= (uint32_t)AT(const uint8_t, from + i) << i % 4 * 8;
    }
    return quad;
}

DEVICE void store_quad(char *to, int64_t left, struct quad quad)
{
    if (left >= 16 && (uintptr_t)to % 16 == 0) {
        AT(struct quad, to) = quad;
        return;
    }
    UNROLL
    for (int64_t word = 0; word < 4; word++) {
        if (left >= 4 * word + 4 && (uintptr_t)to % 4 == 0)
            AT(uint32_t, to + 4 * word) = quad.words[word];
        else
            for (int64_t i = 4 * word; i < 4 * word + 4 && i < left; i++)
                AT(uint8_t, to + i) = (uint8_t)(quad.words[word] >> i % 4 * 8);
    }
}

/* The elements that one thread reduces at once. */
struct span {
    int64_t first, left; /* its first, and those from there to the arrays' end */
    int count;
};

DEVICE void load_span(convoy_dtype dtype, const void *array, struct span span, uint64_t *values)
{
    int width = width_of(dtype), in_quad = 16 / width;
    UNROLL
    for (int done = 0; done < span.count; done += in_quad) {
        struct quad quad = load_quad((const char *)array + (span.first + done) * width,
                                     (span.left - done) * width);
        UNROLL
        for (int i = 0; i < in_quad; i++) {
            int word = i * width / 4;
            uint64_t bits = quad.words[word] >> i * width % 4 * 8;
            bits = width == 8 ? bits | (uint64_t)quad.words[word | 1] << 32
                              : bits & (UINT64_MAX >> (64 - 8 * width));
            values[done + i] = widen(dtype, bits);
        }
    }
}

DEVICE void store_span(convoy_dtype dtype, void *array, struct span span, const uint64_t *values)
{
    int width = width_of(dtype), in_quad = 16 / width;
    UNROLL
    for (int done = 0; done < span.count; done += in_quad) {
        struct quad quad = {{0}};
        UNROLL
        for (int i = 0; i < in_quad; i++) {
            int word = i * width / 4;
            uint64_t bits = narrow(dtype, values[done + i]) & (UINT64_MAX >> (64 - 8 * width));
            quad.words[word] |= (uint32_t)bits << i * width % 4 * 8;
            if (width == 8)
                quad.words[word | 1] = (uint32_t)(bits >> 32);
        }
        store_quad((char *)array + (span.first + done) * width, (span.left - done) * width, quad);
    }
}

DEVICE void combine_span(convoy_dtype dtype, const struct reduction *reduction, int count,
                         uint64_t *results, const uint64_t *operands)
{
    bool pairs = (dtype == CONVOY_FLOAT32 || dtype == CONVOY_FLOAT64) &&
                 reduction->dtype != dtype && reduction->op == CONVOY_PROD;
    UNROLL
    for (int i = 0; i < count; i++) {
        if (!pairs)
            results[i] = combine(dtype, reduction->op, results[i], operands[i]);
        else if (i % 2 == 0 && dtype == CONVOY_FLOAT32)
            multiply_complex_float(results + i, operands + i);
        else if (i % 2 == 0)
            multiply_complex_double(results + i, operands + i);
    }
}

DEVICE void reduce_span(convoy_dtype dtype, const struct reduction *reduction, struct span span)
{
    uint64_t results[16] = {0}, operands[16];
    for (int input = 0; input < reduction->input_count; input++) {
        if (is_small_float(dtype) && (reduction->partial_inputs >> input & 1))
            load_span(CONVOY_FLOAT32, reduction->inputs[input], span, operands);
        else
            load_span(dtype, reduction->inputs[input], span, operands);
        if (dtype <= CONVOY_UINT64 && reduction->op >= CONVOY_LAND) {
            UNROLL
            for (int i = 0; i < span.count; i++)
                operands[i] = operands[i] != 0;
        }
        if (input > 0) {
            combine_span(dtype, reduction, span.count, results, operands);
            continue;
        }
        UNROLL
        for (int i = 0; i < span.count; i++)
            results[i] = operands[i];
    }
    if (dtype > CONVOY_UINT64 && reduction->op == CONVOY_AVG && !reduction->partial_output) {
        UNROLL
        for (int i = 0; i < span.count; i++)
            results[i] = divide(dtype, results[i], reduction->divisor);
    }
    if (is_small_float(dtype) && reduction->partial_output)
        store_span(CONVOY_FLOAT32, reduction->output, span, results);
    else
        store_span(dtype, reduction->output, span, results);
}

/* As dtype_partial_size. */
DEVICE int sum_width_of(convoy_dtype dtype)
{
    return width_of(dtype) == 1 ? 4 : width_of(dtype) == 8 ? 16 : 8;
}

DEVICE struct wide load_integer(convoy_dtype dtype, const void *array, uint64_t index, int width)
{
    struct quad quad = load_quad((const char *)array + index * width, width);
    struct wide wide = {quad.words[0] | (uint64_t)quad.words[1] << 32,
                        quad.words[2] | (uint64_t)quad.words[3] << 32};
    return width == 16 ? wide : wide_from(dtype, wide.low, width);
}

DEVICE void store_integer(void *array, uint64_t index, int width, struct wide value)
{
    struct quad quad = {{(uint32_t)value.low, (uint32_t)(value.low >> 32), (uint32_t)value.high,
                         (uint32_t)(value.high >> 32)}};
    store_quad((char *)array + index * width, width, quad);
}

/* One element at a time, or its wide sums would take registers from the kernel's other ops. */
DEVICE void average_integer(convoy_dtype dtype, const struct reduction *reduction, uint64_t index)
{
    struct wide sum = {0, 0};
    for (int input = 0; input < reduction->input_count; input++) {
        const void *array = reduction->inputs[input];
        sum = wide_add(sum, reduction->partial_inputs >> input & 1
                                ? load_integer(dtype, array, index, sum_width_of(dtype))
                                : load_integer(dtype, array, index, width_of(dtype)));
    }
    if (reduction->partial_output) {
        store_integer(reduction->output, index, sum_width_of(dtype), sum);
        return;
    }
    sum.low = wide_divide(sum, (uint64_t)reduction->divisor);
    store_integer(reduction->output, index, width_of(dtype), sum);
}

DEVICE void pick_pair(convoy_dtype dtype, const struct reduction *reduction, uint64_t index)
{
    bool is_wide = dtype == CONVOY_INT64_INT || dtype == CONVOY_FLOAT64_INT;
    int width = is_wide ? 16 : 8;
    struct pair best = {0, 0};
    for (int input = 0; input < reduction->input_count; input++) {
        struct quad quad = load_quad((const char *)reduction->inputs[input] + index * width, width);
        struct pair pair = {quad.words[0] | (uint64_t)quad.words[1] << 32,
                            (int32_t)quad.words[is_wide ? 2 : 1]};
        if (input == 0 || pair_wins(dtype, reduction->op, pair, best))
            best = pair;
    }
    struct wide result = {best.value, (uint32_t)best.index};
    store_integer(reduction->output, index, width, result);
}

DEVICE void reduce_all(convoy_dtype dtype, const struct reduction *reduction, uint64_t thread,
                       uint64_t threads)
{
    if (dtype >= CONVOY_INT32_INT) {
        for (uint64_t index = thread; index < reduction->count; index += threads)
            pick_pair(dtype, reduction, index);
        return;
    }
    if (dtype != CONVOY_BOOL && dtype <= CONVOY_UINT64 && reduction->op == CONVOY_AVG) {
        for (uint64_t index = thread; index < reduction->count; index += threads)
            average_integer(dtype, reduction, index);
        return;
    }
    int count = 16 / width_of(dtype);
    for (uint64_t first = thread * count; first < reduction->count; first += threads * count) {
        struct span span = {(int64_t)first, (int64_t)(reduction->count - first), count};
        reduce_span(dtype, reduction, span);
    }
}

#define REDUCE_KERNEL(dtype) \
    KERNEL(reduce_##dtype, struct reduction, reduce_all(CONVOY_##dtype, arguments, thread, threads))
EACH_REDUCED_DTYPE(REDUCE_KERNEL)

DEVICE void move_unit(char *to, const char *from, int unit)
{
    if (unit == 16)
        AT(struct quad, to) = AT(const struct quad, from);
    else if (unit == 8)
        AT(uint64_t, to) = AT(const uint64_t, from);
    else if (unit == 4)
        AT(uint32_t, to) = AT(const uint32_t, from);
    else if (unit == 2)
        AT(uint16_t, to) = AT(const uint16_t, from);
    else
        AT(uint8_t, to) = AT(const uint8_t, from);
}

DEVICE void copy_all(const struct strided_copy *copy, uint64_t thread, uint64_t threads)
{
    for (uint64_t i = thread; i < copy->count; i += threads) {
        char *place = copy->tensor, *packed = copy->packed + i * copy->unit;
        uint64_t index = copy->first + i;
        for (int axis = 0; axis < copy->ndim - 1; axis++) {
            place += (int64_t)(index % copy->shape[axis]) * copy->strides[axis];
            index /= copy->shape[axis];
        }
        place += (int64_t)index * copy->strides[copy->ndim - 1];
        move_unit(copy->unpacks ? place : packed, copy->unpacks ? packed : place, copy->unit);
    }
}

KERNEL(copy_strided, struct strided_copy, copy_all(arguments, thread, threads))

#endif
