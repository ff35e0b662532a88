/* Which tensors of a list are fused. */
#include "coll/operand.h"

/* Fusing copies a tensor twice more, which above this size costs more than the rounds it saves. */
#define FUSED_TENSOR_MAX (32 * KIB)

/* Bounds the search for a step's first slice. */
enum { FUSED_COUNT_MAX = 1024 };

size_t operand_fuse(const struct layout *tensors, size_t count)
{
    size_t fused = 0;
    while (fused < MIN(count, FUSED_COUNT_MAX) && tensors[fused].size <= FUSED_TENSOR_MAX &&
           tensors[fused].dtype == tensors->dtype)
        fused++;
    return MAX(fused, 1);
}
