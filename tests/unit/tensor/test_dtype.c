/* Sizes and names of element types, and the functions that describe contiguous memory. */
#include "unit/unit.h"

#include "tensor/dtype.h"
#include "tensor/layout.h"

TEST(a_name_tells_the_size)
{
    assert_string_equal(convoy_dtype_name(CONVOY_BOOL), "bool");
    assert_int_equal(convoy_dtype_size(CONVOY_BOOL), 1);
    for (convoy_dtype dtype = CONVOY_INT8; dtype <= CONVOY_COMPLEX128; dtype++) {
        const char *name = convoy_dtype_name(dtype);
        assert_int_equal(8 * convoy_dtype_size(dtype),
                         strtol(strpbrk(name, "123456789"), NULL, 10));
        for (convoy_dtype other = CONVOY_BOOL; other < dtype; other++)
            assert_string_not_equal(name, convoy_dtype_name(other));
    }
    assert_string_equal(convoy_dtype_name(CONVOY_FLOAT8_E4M3), "float8_e4m3");
}

TEST(other_numbers_are_no_dtype)
{
    const int numbers[] = {0, -1, CONVOY_FLOAT64_INT + 1, INT32_MAX, INT32_MIN};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        assert_int_equal(convoy_dtype_size((convoy_dtype)numbers[i]), 0);
        assert_null(convoy_dtype_name((convoy_dtype)numbers[i]));
    }
}

TEST(only_small_floats_accumulate_in_another_type)
{
    for (convoy_dtype dtype = CONVOY_BOOL; dtype <= CONVOY_COMPLEX128; dtype++) {
        bool small = strstr(convoy_dtype_name(dtype), "float") && convoy_dtype_size(dtype) < 4;
        assert_int_equal(dtype_accumulator(dtype), small ? CONVOY_FLOAT32 : dtype);
    }
}

TEST(arrays_are_row_major)
{
    float data[24];
    convoy_tensor array = convoy_array(data, CONVOY_FLOAT32, 3, (int64_t[]){2, 3, 4});
    assert_memory_equal(array.shape, ((int64_t[CONVOY_MAX_DIMS]){2, 3, 4}), sizeof array.shape);
    assert_memory_equal(array.strides, ((int64_t[CONVOY_MAX_DIMS]){12, 4, 1}),
                        sizeof array.strides);

    struct layout of_array, of_vector;
    convoy_tensor vector = convoy_vector(data, CONVOY_FLOAT32, 24);
    assert_int_equal(layout_init(&of_array, &array, LAYOUT_WRITE, "array"), CONVOY_OK);
    assert_int_equal(layout_init(&of_vector, &vector, LAYOUT_WRITE, "vector"), CONVOY_OK);
    assert_true(layout_same(&of_array, &of_vector));

    convoy_tensor scalar = convoy_array(data, CONVOY_FLOAT32, 0, NULL);
    assert_int_equal(layout_init(&of_array, &scalar, LAYOUT_WRITE, "scalar"), CONVOY_OK);
    assert_int_equal(of_array.count, 1);
}

TEST(bad_arguments_yield_a_tensor_that_is_refused)
{
    char data[1];
    const int64_t huge[] = {INT64_MAX, INT64_MAX, INT64_MAX};
    const convoy_tensor tensors[] = {
        convoy_vector(NULL, CONVOY_INT8, 1),
        convoy_vector(data, CONVOY_INT8, -1),
        convoy_vector(data, 0, 1),
        convoy_array(data, CONVOY_INT8, -1, huge),
        convoy_array(data, CONVOY_INT8, CONVOY_MAX_DIMS + 1, huge),
        convoy_array(data, CONVOY_INT8, 3, huge),
        convoy_array(data, CONVOY_INT8, 2, NULL),
        convoy_array(data, CONVOY_INT8, 2, (int64_t[]){0, -1}),
    };
    struct layout layout;
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        assert_int_equal(layout_init(&layout, &tensors[i], LAYOUT_READ, "in"), CONVOY_ERR_ARGUMENT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_name_tells_the_size),
        cmocka_unit_test(other_numbers_are_no_dtype),
        cmocka_unit_test(only_small_floats_accumulate_in_another_type),
        cmocka_unit_test(arrays_are_row_major),
        cmocka_unit_test(bad_arguments_yield_a_tensor_that_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
