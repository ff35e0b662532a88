/* Which tensors of a list are fused, and where a range of a displaced one begins. */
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

struct slice slice_find_in_parts(const struct layout *displaced, size_t from, size_t size)
{
    size_t element = dtype_size(displaced->dtype);
    int low = 0;
    for (int high = displaced->part_count; high - low > 1;) {
        int middle = low + (high - low) / 2;
        *((size_t)displaced->starts[middle] * element <= from ? &low : &high) = middle;
    }
    size_t offset = from - (size_t)displaced->starts[low] * element;
    return slice_find((struct slice){&displaced->parts[low], offset, 0, 0, size});
}
