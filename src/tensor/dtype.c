/* Facts about element types. */
#include "tensor/dtype.h"

size_t convoy_dtype_size(convoy_dtype dtype)
{
    return dtype_size(dtype);
}

const char *convoy_dtype_name(convoy_dtype dtype)
{
    static const char *const names[DTYPE_LIMIT] = {
        [CONVOY_BOOL] = "bool",
        [CONVOY_INT8] = "int8",
        [CONVOY_INT16] = "int16",
        [CONVOY_INT32] = "int32",
        [CONVOY_INT64] = "int64",
        [CONVOY_UINT8] = "uint8",
        [CONVOY_UINT16] = "uint16",
        [CONVOY_UINT32] = "uint32",
        [CONVOY_UINT64] = "uint64",
        [CONVOY_FLOAT8_E4M3] = "float8_e4m3",
        [CONVOY_FLOAT8_E5M2] = "float8_e5m2",
        [CONVOY_FLOAT16] = "float16",
        [CONVOY_BFLOAT16] = "bfloat16",
        [CONVOY_FLOAT32] = "float32",
        [CONVOY_FLOAT64] = "float64",
        [CONVOY_COMPLEX64] = "complex64",
        [CONVOY_COMPLEX128] = "complex128",
        [CONVOY_INT32_INT] = "int32_int",
        [CONVOY_INT64_INT] = "int64_int",
        [CONVOY_FLOAT32_INT] = "float32_int",
        [CONVOY_FLOAT64_INT] = "float64_int",
    };
    return (unsigned)dtype < DTYPE_LIMIT ? names[dtype] : NULL;
}
