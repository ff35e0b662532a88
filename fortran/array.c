/* Fortran's arrays as tensors, and its way with errors. */
#include "array.h"

#include <stdio.h>
#include <stdlib.h>

/* Why the call that is about to be refused will be, in better words than the library has. */
static _Thread_local const char *complaint;

/* A logical is an integer of its size, with 1 for true. */
static convoy_dtype dtype_of(const CFI_cdesc_t *array)
{
    static const struct {
        int kind;
        convoy_dtype dtype;
    } types[] = {{CFI_type_Logical, CONVOY_BOOL},      {CFI_type_Integer, CONVOY_INT8},
                 {CFI_type_Integer, CONVOY_INT16},     {CFI_type_Integer, CONVOY_INT32},
                 {CFI_type_Integer, CONVOY_INT64},     {CFI_type_Real, CONVOY_FLOAT32},
                 {CFI_type_Real, CONVOY_FLOAT64},      {CFI_type_Complex, CONVOY_COMPLEX64},
                 {CFI_type_Complex, CONVOY_COMPLEX128}};
    int kind = array->type & CFI_type_mask;
    if (kind == CFI_type_Logical && array->elem_len > 1)
        kind = CFI_type_Integer;
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (types[i].kind == kind && convoy_dtype_size(types[i].dtype) == array->elem_len)
            return types[i].dtype;
    return 0;
}

static const convoy_tensor *refuse(convoy_tensor *tensor, const char *why)
{
    complaint = why;
    tensor->dtype = 0;
    return tensor;
}

const convoy_tensor *describe_array(const CFI_cdesc_t *array, const int *dtype, bool reduces,
                                    convoy_tensor *tensor)
{
    convoy_dtype known = dtype ? (convoy_dtype)*dtype : dtype_of(array);
    bool is_bytes = !known && !dtype;
    *tensor = convoy_vector(array->base_addr, is_bytes ? CONVOY_UINT8 : known, 1);
    CFI_index_t element = (CFI_index_t)convoy_dtype_size(tensor->dtype);
    if (is_bytes && reduces)
        return refuse(tensor, "an array of this type needs the argument `dtype` to be reduced");
    if (!is_bytes && (size_t)element != array->elem_len)
        return refuse(tensor, "argument `dtype` is not of the size of the array's elements");
    if (array->rank + is_bytes > CONVOY_MAX_DIMS)
        return refuse(tensor, "an array has more than 12 dimensions");
    for (int i = 0; i < array->rank; i++) {
        const CFI_dim_t *dimension = &array->dim[array->rank - 1 - i];
        if (i == 0 && dimension->extent == -1)
            return refuse(tensor,
                          "an assumed-size array has no known size; pass a section, as in a(1:n)");
        if (element == 0 || dimension->sm % element != 0)
            return refuse(tensor, "an array's elements are no whole number of elements apart");
        tensor->shape[i] = dimension->extent > 0 ? dimension->extent : 0;
        tensor->strides[i] = dimension->sm / element;
    }
    if (is_bytes) {
        tensor->shape[array->rank] = (int64_t)array->elem_len;
        tensor->strides[array->rank] = 1;
    }
    tensor->ndim = array->rank + is_bytes > 0 ? array->rank + is_bytes : 1;
    return tensor;
}

void conclude(convoy_status status, int *to)
{
    if (complaint && status == CONVOY_ERR_ARGUMENT)
        convoy_set_error(status, complaint);
    complaint = NULL;
    if (to) {
        *to = (int)status;
    } else if (status != CONVOY_OK) {
        (void)fprintf(stderr, "convoy: %s\n", convoy_last_error());
        exit(EXIT_FAILURE); /* NOLINT(concurrency-mt-unsafe): as ERROR STOP would */
    }
}
