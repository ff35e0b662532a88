/* The kernels of every instruction set that this processor has, bit for bit against a reference. */
#include "unit/unit.h"

#include "reduce/instruction_set.h"
#include "reduce_reference.h"

#include <fenv.h>
#include <stdio.h>

enum { GUARD = 64, GUARD_BYTE = 0xa5, CODES = 1 << 16 };

static const struct instruction_set *sets[8];
static size_t set_count;

static void assert_same_bits(const char *name, const struct reduction *reduction,
                             const char *expected)
{
    size_t size = dtype_size(part_of(output_dtype(reduction)));
    size_t total = reduction->count * output_width(reduction);
    if (memcmp(reduction->output, expected, total) == 0)
        return;
    size_t i = 0;
    while (get_bits(reduction->output, size, i) == get_bits(expected, size, i))
        i++;
    fail_msg("%s: %s of %d times %zu %s: number %zu is %#jx, not %#jx", name,
             reduce_op_name(reduction->op), reduction->input_count, reduction->count,
             convoy_dtype_name(reduction->dtype), i,
             (uintmax_t)get_bits(reduction->output, size, i),
             (uintmax_t)get_bits(expected, size, i));
}

/* Room for `size` bytes at any alignment, between guards. */
struct guarded {
    char *memory, *data;
    size_t size;
};

static struct guarded guarded_create(size_t size, size_t shift)
{
    char *memory = malloc(size + shift + GUARD + GUARD);
    assert_non_null(memory);
    memset(memory, GUARD_BYTE, size + shift + GUARD + GUARD);
    return (struct guarded){memory, memory + GUARD + shift, size};
}

static void guarded_free(struct guarded guarded)
{
    for (int i = 0; i < GUARD; i++) {
        assert_int_equal((uint8_t)guarded.data[-1 - i], GUARD_BYTE);
        assert_int_equal((uint8_t)guarded.data[guarded.size + (size_t)i], GUARD_BYTE);
    }
    free(guarded.memory);
}

/* The output takes the place of input `in_place`, if there is one of that number and type. */
static void check(struct reduction reduction, size_t shift, int in_place)
{
    size_t size = reduction.count * output_width(&reduction);
    struct guarded expected = guarded_create(size, 0);
    reduction.output = expected.data;
    reference_reduce(&reduction);
    for (size_t i = 0; i < set_count; i++) {
        struct guarded output = guarded_create(size, shift);
        struct reduction run = reduction;
        run.output = output.data;
        if (in_place < run.input_count && input_width(&run, in_place) == output_width(&run))
            run.inputs[in_place] = memcpy(run.output, run.inputs[in_place], size);
        sets[i]->kernels[run.dtype][run.op](&run);
        assert_same_bits(sets[i]->name, &run, expected.data);
        guarded_free(output);
    }
    guarded_free(expected);
}

/* Random bits, ordinary numbers, and the edges of the range. */
static void fill(void *array, convoy_dtype dtype, size_t count)
{
    static const double edges[] = {0, 1, INFINITY, NAN, 448, 65504, 0x1p-149, 0x1p-1074, 0x1p127};
    convoy_dtype part = part_of(dtype);
    size_t size = dtype_size(part);
    for (size_t i = 0; i < count * dtype_size(dtype) / size; i++) {
        int64_t kind = random_between(0, 9);
        double sign = random_between(0, 1) ? 1 : -1;
        if (kind < 2)
            put_bits(array, size, i, random_bits());
        else if (part <= CONVOY_UINT64)
            put_bits(array, size, i,
                     (uint64_t)random_between(-2, 2) +
                         (kind < 4 ? UINT64_C(1) << (8 * size - 1) : 0));
        else if (kind < 4)
            put_real(array, part, i,
                     sign * edges[random_between(0, 1) ? 0 : random_bits() % COUNT_OF(edges)]);
        else
            put_real(array, part, i, sign * 0x1p-62 * (double)random_bits());
    }
}

static void check_random(convoy_dtype dtype, convoy_op op, size_t count)
{
    struct reduction reduction = {
        .dtype = dtype,
        .op = op,
        .count = count,
        .input_count = (int)random_between(1, random_between(0, 3) ? 3 : REDUCE_MAX_INPUTS),
        .partial_output = random_between(0, 2) == 0,
        .streaming = random_between(0, 1),
        .divisor = (int)random_between(1, random_between(0, 3) ? 9 : 100000),
    };
    reduction.partial_inputs = (unsigned)random_between(0, (1 << reduction.input_count) - 1);
    /* Each input ends where its allocation does, so that a sanitizer sees a read beyond it. */
    char *memory[REDUCE_MAX_INPUTS] = {0};
    for (int i = 0; i < reduction.input_count; i++) {
        size_t shift = (size_t)random_between(1, 64);
        memory[i] = malloc(shift + count * input_width(&reduction, i));
        assert_non_null(memory[i]);
        convoy_dtype held = input_dtype(&reduction, i);
        fill(memory[i] + shift, held, count * input_width(&reduction, i) / dtype_size(held));
        reduction.inputs[i] = memory[i] + shift;
    }
    size_t alignment = random_between(0, 3) ? output_width(&reduction) : 1;
    check(reduction, (size_t)random_between(0, 63) * alignment, (int)random_between(0, 4));
    for (int i = 0; i < REDUCE_MAX_INPUTS; i++)
        free(memory[i]);
}

TEST(every_op_on_every_dtype_at_any_length_and_alignment)
{
    for (convoy_dtype dtype = CONVOY_BOOL; dtype <= CONVOY_COMPLEX128; dtype++)
        for (convoy_op op = CONVOY_SUM; op <= CONVOY_XOR; op++)
            for (size_t round = 0; round < 80 && reduce_supports(dtype, op); round++)
                check_random(dtype, op,
                             round < 20
                                 ? round
                                 : (size_t)random_between(
                                       20, 3000 / (int64_t)dtype_size(dtype_accumulator(dtype))));
}

TEST(every_pair_of_8_bit_values)
{
    static uint8_t a[CODES], b[CODES];
    for (size_t i = 0; i < CODES; i++) {
        a[i] = (uint8_t)i;
        b[i] = (uint8_t)(i >> 8);
    }
    for (convoy_dtype dtype = CONVOY_BOOL; dtype <= CONVOY_COMPLEX128; dtype++)
        for (convoy_op op = CONVOY_SUM; op <= CONVOY_XOR; op++)
            if (dtype_size(dtype) == 1 && reduce_supports(dtype, op))
                check((struct reduction){.dtype = dtype,
                                         .op = op,
                                         .input_count = 2,
                                         .divisor = 3,
                                         .count = CODES,
                                         .inputs = {a, b}},
                      0, 0);
}

/* These sums have a rounding of their own. The other operand is at each distance from the first in
 * exponent that can matter, which makes ties, overflows, subnormals and NaNs in both lanes. */
TEST(every_bfloat16_in_a_sum)
{
    static uint16_t a[CODES], b[CODES];
    for (size_t round = 0; round < 48; round++) {
        for (size_t i = 0; i < CODES; i++) {
            a[i] = (uint16_t)(i + round / 24);
            b[i] = (uint16_t)(((a[i] & 0xff80) - (round % 12 << 7)) ^ (round / 12 % 2 << 15));
        }
        check((struct reduction){.dtype = CONVOY_BFLOAT16,
                                 .op = round % 5 ? CONVOY_SUM : CONVOY_AVG,
                                 .input_count = round % 7 ? 2 : 3,
                                 .divisor = 3,
                                 .count = CODES,
                                 .inputs = {a, b, b}},
              0, 0);
    }
}

static void check_conversion(convoy_dtype dtype, const void *input, size_t count, bool widening)
{
    check((struct reduction){.dtype = dtype,
                             .op = CONVOY_SUM,
                             .input_count = 1,
                             .partial_inputs = !widening,
                             .partial_output = widening,
                             .count = count,
                             .inputs = {input}},
          0, 1);
}

TEST(every_small_float_widens)
{
    static uint16_t codes[CODES];
    for (size_t i = 0; i < CODES; i++)
        codes[i] = (uint16_t)i;
    for (convoy_dtype dtype = CONVOY_FLOAT8_E4M3; dtype <= CONVOY_BFLOAT16; dtype++)
        check_conversion(dtype, codes, CODES, true);
}

/* A format's values and the ties between them all have at most one more bit of fraction than it. */
TEST(float32_narrows_at_and_beside_every_value_and_tie)
{
    static uint32_t bits[3 << 20];
    for (convoy_dtype dtype = CONVOY_FLOAT8_E4M3; dtype <= CONVOY_BFLOAT16; dtype++) {
        int zeros = 22 - formats[dtype].fraction_bits;
        size_t count = (size_t)3 << (32 - zeros);
        for (size_t i = 0; i < count; i++)
            bits[i] = (uint32_t)((i / 3 << zeros) + i % 3 - 1);
        check_conversion(dtype, bits, count, false);
    }
}

static uint64_t reduced(convoy_dtype dtype, convoy_op op, int count, const uint64_t *values)
{
    uint64_t result = 0;
    struct reduction reduction = {.dtype = dtype,
                                  .op = op,
                                  .input_count = count,
                                  .divisor = count,
                                  .count = 1,
                                  .output = &result};
    for (int i = 0; i < count; i++)
        reduction.inputs[i] = &values[i];
    reduce_run(&reduction);
    return result;
}

#define REDUCED(dtype, op, ...)                                                 \
    reduced(CONVOY_##dtype, CONVOY_##op, COUNT_OF(((uint64_t[]){__VA_ARGS__})), \
            (uint64_t[]){__VA_ARGS__})

TEST(known_answers)
{
    assert_int_equal(REDUCED(BFLOAT16, SUM, 0x4380, 0x3f80, 0x3f80, 0x3f80, 0x3f80),
                     0x4382);                                        /* 260 */
    assert_int_equal(REDUCED(FLOAT16, AVG, 0x7bff, 0x7bff), 0x7bff); /* the sum fits in float32 */
    assert_int_equal(REDUCED(FLOAT16, SUM, 0x7bff, 0x7bff), 0x7c00);
    assert_int_equal(REDUCED(FLOAT8_E4M3, SUM, 0x7e, 0x58), 0x7e); /* 448 + 16 ties to 448 */
    assert_int_equal(REDUCED(FLOAT8_E4M3, SUM, 0xfe, 0xd9), 0x7f); /* -448 - 18 is NaN */
    assert_int_equal(REDUCED(FLOAT32, SUM, 0x7f800000, 0xff800000), 0x7fc00000);
    assert_int_equal(REDUCED(FLOAT32, MAX, 0xff800001, 0x7f800000), 0x7fc00000);
    assert_int_equal(REDUCED(FLOAT32, MIN, 0, 0x80000000), 0x80000000);
    assert_int_equal(REDUCED(FLOAT32, MAX, 0x80000000, 0), 0);
    assert_int_equal(REDUCED(INT8, AVG, 100, 101), 100);
    assert_int_equal(REDUCED(INT8, AVG, 0x80, 0x81), 0x81); /* -127.5, toward zero */
    assert_int_equal(REDUCED(INT32, AVG, 2000000000, 2000000000), 2000000000);
    assert_int_equal(REDUCED(UINT64, AVG, UINT64_MAX, UINT64_MAX, UINT64_MAX - 1), UINT64_MAX - 1);
    assert_int_equal(REDUCED(INT64, AVG, 1ULL << 63, 1ULL << 63, 1ULL << 63), 1ULL << 63);
    assert_int_equal(REDUCED(BOOL, AND, 1, 2), 1);
    assert_int_equal(REDUCED(BOOL, XOR, 1, 2), 0);
}

TEST(the_table_of_ops_is_that_of_the_header)
{
    for (int dtype = -1; dtype <= DTYPE_LIMIT; dtype++) {
        char ops[64] = "";
        for (int op = -1; op <= OP_LIMIT; op++) {
            assert_int_equal(reduce_op_name(op) != NULL, op >= CONVOY_SUM && op <= CONVOY_MAXLOC);
            if (reduce_supports(dtype, op))
                (void)snprintf(ops + strlen(ops), sizeof ops - strlen(ops), "%s ",
                               reduce_op_name(op));
        }
        assert_string_equal(
            ops, !dtype_size(dtype)           ? ""
                 : dtype == CONVOY_BOOL       ? "sum prod min max and or xor land lor lxor "
                 : dtype <= CONVOY_UINT64     ? "sum avg prod min max and or xor land lor lxor "
                 : dtype <= CONVOY_FLOAT64    ? "sum avg prod min max "
                 : dtype <= CONVOY_COMPLEX128 ? "sum avg prod "
                                              : "minloc maxloc ");
    }
}

#if defined(__x86_64__) || defined(__aarch64__)
TEST(the_callers_floating_point_mode_is_ignored_and_kept)
{
    fenv_t original;
    assert_int_equal(fegetenv(&original), 0);
    assert_int_equal(fesetround(FE_UPWARD), 0);
    (void)feenableexcept(FE_INVALID); /* not every Arm processor can trap */
#ifdef __x86_64__
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040); /* flush subnormals, in and out */
#else
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)FE_UPWARD | 1 << 24));
#endif
    uint64_t tiny = REDUCED(FLOAT32, SUM, 1, 2),
             one = REDUCED(FLOAT32, SUM, 0x3f800000, 0x30000000);
    uint64_t invalid = REDUCED(FLOAT32, PROD, 0, 0x7f800000);
    volatile float least = 0x1p-149F, small = 0x1p-30F;
    volatile bool flushes = least + least == 0, rounds_up = 1 + small > 1;
    assert_int_equal(fesetenv(&original), 0);
    assert_int_equal(tiny, 3);
    assert_int_equal(one, 0x3f800000);
    assert_int_equal(invalid, 0x7fc00000);
    assert_true(flushes && rounds_up);
}
#endif

/* At a random alignment of each end, streaming or not. `source` has 63 bytes to spare. */
static void check_copy(void (*run)(void *, const void *, size_t, bool), const char *source,
                       size_t size)
{
    struct guarded copy = guarded_create(size, random_bits() % 64);
    const char *from = source + random_between(0, 63);
    run(copy.data, from, size, random_between(0, 1));
    assert_memory_equal(copy.data, from, size);
    guarded_free(copy);
}

TEST(a_streaming_copy_is_a_copy)
{
    char source[600];
    random_fill(source, sizeof source);
    reduce_copy(NULL, NULL, 0, true);
    for (size_t round = 0; round < 20000; round++)
        check_copy(sets[round % set_count]->copy, source, (size_t)random_between(0, 500));
}

/* On either side of the size from which the processor's own way is taken. */
TEST(the_chosen_copy_is_a_copy)
{
    char source[9000];
    random_fill(source, sizeof source);
    for (size_t size = 0; size + 64 <= sizeof source; size++)
        check_copy(reduce_copy, source, size);
}

int main(void)
{
    for (const struct instruction_set *const *set = reduce_instruction_sets; *set; set++) {
        if ((*set)->available()) {
            sets[set_count++] = *set;
            print_message("# testing the %s kernels\n", (*set)->name);
        }
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_op_on_every_dtype_at_any_length_and_alignment),
        cmocka_unit_test(every_pair_of_8_bit_values),
        cmocka_unit_test(every_bfloat16_in_a_sum),
        cmocka_unit_test(every_small_float_widens),
        cmocka_unit_test(float32_narrows_at_and_beside_every_value_and_tie),
        cmocka_unit_test(known_answers),
        cmocka_unit_test(the_table_of_ops_is_that_of_the_header),
#if defined(__x86_64__) || defined(__aarch64__)
        cmocka_unit_test(the_callers_floating_point_mode_is_ignored_and_kept),
#endif
        cmocka_unit_test(a_streaming_copy_is_a_copy),
        cmocka_unit_test(the_chosen_copy_is_a_copy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
