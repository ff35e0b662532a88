/* The reduction loop, and a kernel made of it for each dtype and op. See vector.h for its use.
 *
 * Every input is read once and the output written once, with all else done in registers. The ends
 * of an array go through the same vector arithmetic in partly filled vectors, so an element's
 * result cannot depend on its position. */
#ifndef CONVOY_REDUCE_KERNELS_H
#define CONVOY_REDUCE_KERNELS_H

#include "base/macros.h"
#include "reduce/arithmetic.h"
#include "reduce/instruction_set.h"
#include "reduce/scalar.h"
#include "reduce/small_float.h"

#include <string.h>

enum { BLOCK_VECTORS = 4, ALIGN_FROM_BLOCKS = 8 };

#define UNROLLED _Pragma("GCC unroll 4")

/* `size` is a power of two up to VECTOR_SIZE. A memcpy of that size would stall the load. */
INLINE vector load_piece(const char *from, size_t size)
{
#define LOAD_PIECE(type, element)           \
    if (size == sizeof(element)) {          \
        element piece;                      \
        memcpy(&piece, from, sizeof piece); \
        return (vector)(type){piece};       \
    }
    LOAD_PIECE(uint64s, uint64_t)
    LOAD_PIECE(uint32s, uint32_t)
    LOAD_PIECE(uint16s, uint16_t)
    LOAD_PIECE(uint8s, uint8_t)
    return load(from, size);
}

INLINE void store_piece(char *to, vector value, size_t size, bool streaming)
{
#define STORE_PIECE(type, element)        \
    if (size == sizeof(element)) {        \
        element piece = ((type)value)[0]; \
        memcpy(to, &piece, sizeof piece); \
        return;                           \
    }
    STORE_PIECE(uint64s, uint64_t)
    STORE_PIECE(uint32s, uint32_t)
    STORE_PIECE(uint16s, uint16_t)
    STORE_PIECE(uint8s, uint8_t)
    store(to, value, size, streaming);
}

/* The elements that are reduced at once: BLOCK_VECTORS full vectors, or a piece of one. */
struct step {
    size_t first, count;
    int vectors;
    bool paired; /* see widen_bfloat16_pairs */
};

INLINE void load_as(convoy_dtype dtype, const char *array, struct step step, vector *values)
{
    size_t size = step.count / (size_t)step.vectors * dtype_size(dtype);
    array += step.first * dtype_size(dtype);
    if (step.paired) {
        UNROLLED
        for (int i = 0; i < step.vectors; i += 2)
            widen_bfloat16_pairs(load(array + (size_t)i * size, VECTOR_SIZE), &values[i]);
        return;
    }
    UNROLLED
    for (int i = 0; i < step.vectors; i++) {
        vector packed = load_piece(array + (size_t)i * size, size);
        values[i] =
            dtype == CONVOY_BOOL ? (vector)(((uint8s)packed != 0) & 1) : widen(dtype, packed);
    }
}

INLINE void store_as(convoy_dtype dtype, char *array, struct step step, const vector *values,
                     bool streaming)
{
    size_t size = step.count / (size_t)step.vectors * dtype_size(dtype);
    array += step.first * dtype_size(dtype);
    if (step.paired) {
        UNROLLED
        for (int i = 0; i < step.vectors; i += 2)
            store(array + (size_t)i * size, narrow_bfloat16_pairs(&values[i]), VECTOR_SIZE,
                  streaming);
        return;
    }
    UNROLLED
    for (int i = 0; i < step.vectors; i++) {
        vector packed = narrow(dtype, canonical(dtype_accumulator(dtype), values[i]));
        store_piece(array + (size_t)i * size, packed, size, streaming);
    }
}

INLINE void load_input(convoy_dtype dtype, const struct reduction *reduction, int input,
                       struct step step, vector *values)
{
    if (dtype_accumulator(dtype) != dtype && !step.paired &&
        (reduction->partial_inputs >> input & 1))
        load_as(dtype_accumulator(dtype), reduction->inputs[input], step, values);
    else
        load_as(dtype, reduction->inputs[input], step, values);
}

INLINE void reduce_step(convoy_dtype dtype, convoy_op op, const struct reduction *reduction,
                        struct step step, bool streaming)
{
    convoy_dtype accumulator = dtype_accumulator(dtype);
    vector results[BLOCK_VECTORS], operands[BLOCK_VECTORS];
    load_input(dtype, reduction, 0, step, results);
    for (int input = 1; input < reduction->input_count; input++) {
        load_input(dtype, reduction, input, step, operands);
        UNROLLED
        for (int i = 0; i < step.vectors; i++)
            results[i] = combine(accumulator, op, results[i], operands[i]);
    }
    if (op == CONVOY_AVG && !reduction->partial_output) {
        UNROLLED
        for (int i = 0; i < step.vectors; i++)
            results[i] = divide(accumulator, results[i], reduction->divisor);
    }
    if (accumulator != dtype && !step.paired && reduction->partial_output)
        store_as(accumulator, reduction->output, step, results, streaming);
    else
        store_as(dtype, reduction->output, step, results, streaming);
}

static inline size_t bytes_to_cache_line(const void *address)
{
    return -(uintptr_t)address % CACHE_LINE;
}

INLINE void reduce_all(convoy_dtype dtype, convoy_op op, const struct reduction *reduction,
                       bool paired)
{
    size_t count = reduction->count * dtype_sizes[reduction->dtype] / dtype_size(dtype);
    size_t width = dtype_size(dtype_accumulator(dtype));
    size_t block = BLOCK_VECTORS * (VECTOR_SIZE / width);

    /* Pieces lead up to a cache line of the output: streaming stores must be aligned, and others
     * are slow across lines. */
    size_t output_width = reduction->partial_output ? width : dtype_size(dtype);
    bool aligning =
        count >= ALIGN_FROM_BLOCKS * block && (uintptr_t)reduction->output % output_width == 0;
    bool streaming = aligning && reduction->streaming;
    size_t done = 0, end = aligning ? bytes_to_cache_line(reduction->output) / output_width : 0;
    end = count < block ? count : end;
    for (;;) {
        while (done < end) {
            size_t piece = VECTOR_SIZE / width;
            while (piece > end - done)
                piece /= 2;
            reduce_step(dtype, op, reduction, (struct step){done, piece, 1, false}, false);
            done += piece;
        }
        if (done == count)
            break;
        for (; count - done >= block; done += block)
            reduce_step(dtype, op, reduction, (struct step){done, block, BLOCK_VECTORS, paired},
                        streaming);
        end = count;
    }
    if (streaming)
        finish_streaming();
}

/* `dtype` is that of the reduction, or one that gives the same result for the same bytes. */
INLINE void reduce_as(convoy_dtype dtype, convoy_op op, const struct reduction *reduction)
{
    bool is_partial = reduction->partial_inputs || reduction->partial_output;
    bool paired = dtype == CONVOY_BFLOAT16 && op <= CONVOY_AVG && !is_partial;
    if ((paired || (dtype == CONVOY_FLOAT32 && op <= CONVOY_AVG)) && reduction->input_count == 2) {
        /* The commonest cases get loops of their own. A private copy, which no store to the output
         * can change, stays in registers: a quarter faster while the data is in cache. */
        struct reduction two = *reduction;
        two.input_count = 2;
        reduce_all(dtype, op, &two, dtype == CONVOY_BFLOAT16);
    } else if (paired) {
        reduce_all(dtype, op, reduction, true);
    } else {
        reduce_all(dtype, op, reduction, false);
    }
}

INLINE void copy_lines(char *to, const char *from, size_t size, bool streaming)
{
    for (size_t done = 0; done < size; done += CACHE_LINE) {
        UNROLLED
        for (size_t i = 0; i < CACHE_LINE; i += VECTOR_SIZE)
            store(to + done + i, load(from + done + i, VECTOR_SIZE), VECTOR_SIZE, streaming);
        __asm__ volatile("" ::: "memory"); /* or the compiler would call memcpy after all */
    }
}

TARGET static void copy(void *to, const void *from, size_t size, bool streaming)
{
    size_t head = MIN(bytes_to_cache_line(to), size),
           lines = (size - head) / CACHE_LINE * CACHE_LINE;
    if (head > 0)
        memcpy(to, from, head);
    if (streaming) {
        copy_lines((char *)to + head, (const char *)from + head, lines, true);
        finish_streaming();
    } else {
        copy_lines((char *)to + head, (const char *)from + head, lines, false);
    }
    size_t done = head + lines;
    if (done < size)
        memcpy((char *)to + done, (const char *)from + done, size - done);
}

/* clang-format off */
#define KERNEL(dtype, op)                                                \
    TARGET static void op##_##dtype(const struct reduction *reduction)   \
    {                                                                    \
        reduce_as(CONVOY_##dtype, CONVOY_##op, reduction);               \
    }
#define ORDERED_KERNELS(dtype) KERNEL(dtype, MIN) KERNEL(dtype, MAX)
#define NUMBER_KERNELS(dtype) KERNEL(dtype, SUM) KERNEL(dtype, PROD) ORDERED_KERNELS(dtype)
#define FLOAT_KERNELS(dtype) KERNEL(dtype, AVG) NUMBER_KERNELS(dtype)
#define BITWISE_KERNELS(dtype) KERNEL(dtype, AND) KERNEL(dtype, OR) KERNEL(dtype, XOR)

BITWISE_KERNELS(BOOL)       BITWISE_KERNELS(UINT8)
ORDERED_KERNELS(INT8)       NUMBER_KERNELS(UINT8)
ORDERED_KERNELS(INT16)      NUMBER_KERNELS(UINT16)
ORDERED_KERNELS(INT32)      NUMBER_KERNELS(UINT32)
ORDERED_KERNELS(INT64)      NUMBER_KERNELS(UINT64)
FLOAT_KERNELS(FLOAT8_E4M3)  FLOAT_KERNELS(FLOAT8_E5M2)
FLOAT_KERNELS(FLOAT16)      FLOAT_KERNELS(BFLOAT16)
FLOAT_KERNELS(FLOAT32)      FLOAT_KERNELS(FLOAT64)
KERNEL(COMPLEX64, PROD)     KERNEL(COMPLEX128, PROD)

/* Rows of the table, in the order of convoy_op. */
#define INTEGER_ROW(dtype, wrapping)                                                      \
    [CONVOY_##dtype] = {NULL, SUM_##wrapping, average_integers, PROD_##wrapping,          \
                        MIN_##dtype, MAX_##dtype, AND_UINT8, OR_UINT8, XOR_UINT8,         \
                        combine_truths, combine_truths, combine_truths}
#define FLOAT_ROW(dtype) \
    [CONVOY_##dtype] = {NULL, SUM_##dtype, AVG_##dtype, PROD_##dtype, MIN_##dtype, MAX_##dtype}
#define COMPLEX_ROW(dtype, part) [CONVOY_##dtype] = {NULL, SUM_##part, AVG_##part, PROD_##dtype}
#define PAIR_ROW(dtype) [CONVOY_##dtype] = {[CONVOY_MINLOC] = pick_pairs, pick_pairs}

#define INSTRUCTION_SET(name) {name, available, copy, {                                            \
    [CONVOY_BOOL] = {NULL, OR_BOOL, NULL, AND_BOOL, AND_BOOL, OR_BOOL, AND_BOOL, OR_BOOL, XOR_BOOL, \
                     AND_BOOL, OR_BOOL, XOR_BOOL},                                                 \
    INTEGER_ROW(INT8, UINT8),        INTEGER_ROW(UINT8, UINT8),                                    \
    INTEGER_ROW(INT16, UINT16),      INTEGER_ROW(UINT16, UINT16),                                  \
    INTEGER_ROW(INT32, UINT32),      INTEGER_ROW(UINT32, UINT32),                                  \
    INTEGER_ROW(INT64, UINT64),      INTEGER_ROW(UINT64, UINT64),                                  \
    FLOAT_ROW(FLOAT8_E4M3),          FLOAT_ROW(FLOAT8_E5M2),                                       \
    FLOAT_ROW(FLOAT16),              FLOAT_ROW(BFLOAT16),                                          \
    FLOAT_ROW(FLOAT32),              FLOAT_ROW(FLOAT64),                                           \
    PAIR_ROW(INT32_INT),             PAIR_ROW(INT64_INT),                                          \
    PAIR_ROW(FLOAT32_INT),           PAIR_ROW(FLOAT64_INT),                                        \
    COMPLEX_ROW(COMPLEX64, FLOAT32), COMPLEX_ROW(COMPLEX128, FLOAT64)}}
/* clang-format on */

#endif
