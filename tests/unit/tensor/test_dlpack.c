/* convoy_dlpack.h, against the system's dlpack.h. */
#include "unit/unit.h"

#include <convoy_dlpack.h>

static const DLDevice host = {kDLCPU, 0};

TEST(dtypes_have_dlpacks_codes)
{
    static const struct {
        convoy_dtype dtype;
        uint8_t code, bits;
    } pairs[] = {
        {CONVOY_BOOL, 6, 8},
        {CONVOY_INT8, kDLInt, 8},
        {CONVOY_INT16, kDLInt, 16},
        {CONVOY_INT32, kDLInt, 32},
        {CONVOY_INT64, kDLInt, 64},
        {CONVOY_UINT8, kDLUInt, 8},
        {CONVOY_UINT16, kDLUInt, 16},
        {CONVOY_UINT32, kDLUInt, 32},
        {CONVOY_UINT64, kDLUInt, 64},
        {CONVOY_FLOAT8_E4M3, 10, 8},
        {CONVOY_FLOAT8_E5M2, 12, 8},
        {CONVOY_FLOAT16, kDLFloat, 16},
        {CONVOY_BFLOAT16, kDLBfloat, 16},
        {CONVOY_FLOAT32, kDLFloat, 32},
        {CONVOY_FLOAT64, kDLFloat, 64},
        {CONVOY_COMPLEX64, kDLComplex, 64},
        {CONVOY_COMPLEX128, kDLComplex, 128},
    };
    assert_int_equal(COUNT_OF(pairs) + 1, CONVOY_INT32_INT);
    assert_int_equal(convoy_dtype_to_dlpack(CONVOY_INT32_INT).bits, 0);
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        convoy_tensor tensor = convoy_vector(NULL, pairs[i].dtype, 0), back = {0};
        DLTensor theirs = convoy_to_dlpack(&tensor, host);
        assert_int_equal(theirs.dtype.code, pairs[i].code);
        assert_int_equal(theirs.dtype.bits, pairs[i].bits);
        assert_int_equal(convoy_from_dlpack(&theirs, &back), CONVOY_OK);
        assert_int_equal(back.dtype, pairs[i].dtype);
    }
    assert_int_equal(convoy_dtype_to_dlpack((convoy_dtype)-1).bits, 0);
}

TEST(offset_and_strides_are_kept)
{
    int32_t elements[12];
    int64_t shape[] = {2, 3}, strides[] = {-1, 4};
    DLTensor theirs = {elements, host, 2, {kDLInt, 32, 1}, shape, strides, sizeof *elements};
    convoy_tensor tensor = {0};
    assert_int_equal(convoy_from_dlpack(&theirs, &tensor), CONVOY_OK);
    assert_ptr_equal(tensor.data, &elements[1]);
    assert_int_equal(tensor.ndim, 2);
    assert_memory_equal(tensor.shape, shape, sizeof shape);
    assert_memory_equal(tensor.strides, strides, sizeof strides);

    DLTensor back = convoy_to_dlpack(&tensor, host);
    assert_ptr_equal((char *)back.data + back.byte_offset, &elements[1]);
    assert_int_equal(back.ndim, 2);
    assert_memory_equal(back.shape, shape, sizeof shape);
    assert_memory_equal(back.strides, strides, sizeof strides);

    theirs.strides = NULL;
    assert_int_equal(convoy_from_dlpack(&theirs, &tensor), CONVOY_OK);
    assert_memory_equal(tensor.strides, ((int64_t[]){3, 1}), sizeof strides);
}

TEST(the_device_tells_the_memory)
{
    const DLDeviceType devices[] = {kDLCPU, kDLCUDA, kDLCUDAHost, kDLCUDAManaged};
    for (size_t i = 0; i < COUNT_OF(devices); i++) {
        float element;
        DLTensor scalar = {.data = &element, .device = {devices[i], 0}, .dtype = {kDLFloat, 32, 1}};
        convoy_tensor tensor = {0};
        assert_int_equal(convoy_from_dlpack(&scalar, &tensor), CONVOY_OK);
        assert_int_equal(tensor.dtype, CONVOY_FLOAT32);
        assert_int_equal(tensor.memory, i == 0 ? CONVOY_MEMORY_HOST : CONVOY_MEMORY_CUDA);
    }
}

static void expect_refusal(const DLTensor *theirs, convoy_status status, const char *words)
{
    assert_int_equal(convoy_from_dlpack(theirs, &(convoy_tensor){0}), status);
    assert_contains(convoy_last_error(), words);
}

TEST(what_convoy_cannot_carry_is_refused)
{
    const DLDataType byte = {kDLUInt, 8, 1};
    int64_t shape[CONVOY_MAX_DIMS + 1] = {0};
    expect_refusal(NULL, CONVOY_ERR_ARGUMENT, "NULL");
    expect_refusal(&(DLTensor){.device = host, .dtype = byte, .ndim = 1}, CONVOY_ERR_ARGUMENT,
                   "shape");
    expect_refusal(&(DLTensor){.device = host, .dtype = byte, .ndim = -1}, CONVOY_ERR_ARGUMENT,
                   "shape");
    expect_refusal(
        &(DLTensor){.device = host, .dtype = byte, .ndim = COUNT_OF(shape), .shape = shape},
        CONVOY_ERR_UNSUPPORTED, "dimensions");
    expect_refusal(&(DLTensor){.device = {kDLROCM, 0}, .dtype = byte}, CONVOY_ERR_UNSUPPORTED,
                   "memory");
    const DLDataType foreign[] = {{kDLFloat, 32, 4}, {kDLInt, 4, 1}, {kDLComplex, 32, 1}, {0}};
    for (size_t i = 0; i < COUNT_OF(foreign); i++)
        expect_refusal(&(DLTensor){.device = host, .dtype = foreign[i]}, CONVOY_ERR_UNSUPPORTED,
                       "dtype");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dtypes_have_dlpacks_codes),
        cmocka_unit_test(offset_and_strides_are_kept),
        cmocka_unit_test(the_device_tells_the_memory),
        cmocka_unit_test(what_convoy_cannot_carry_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
