/* Fortran's arrays as tensors. */
#ifndef CONVOY_FORTRAN_ARRAY_H
#define CONVOY_FORTRAN_ARRAY_H

#include <ISO_Fortran_binding.h>
#include <convoy.h>

/* The elements are in Fortran's order. Without `dtype`, characters and derived types are bytes,
 * unless the call `reduces`. One that cannot be described yields a tensor that any call refuses.
 * Returns `tensor`. */
const convoy_tensor *describe_array(const CFI_cdesc_t *array, const int *dtype, bool reduces,
                                    convoy_tensor *tensor);

/* Gives the caller the status, or without a place for it ends the program if it is a failure. */
void conclude(convoy_status status, int *to);

#endif
