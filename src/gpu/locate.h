/* Tells where a pointer points, without creating a context or loading a driver. */
#ifndef CONVOY_GPU_LOCATE_H
#define CONVOY_GPU_LOCATE_H

#include "base/macros.h"

#include <convoy.h>
#include <stdatomic.h>

enum memory_kind { MEMORY_PAGEABLE, MEMORY_PINNED, MEMORY_MANAGED, MEMORY_DEVICE };

/* False on a host without a driver, which spares every call all else in this folder. */
extern _Atomic bool cuda_is_possible;

/* Sets cuda_is_possible. */
void locate_prepare(void);

ALWAYS_INLINE bool may_be_cuda(const convoy_tensor *tensor)
{
    return tensor->memory == CONVOY_MEMORY_AUTO
               ? atomic_load_explicit(&cuda_is_possible, memory_order_relaxed)
               : tensor->memory == CONVOY_MEMORY_CUDA;
}

/* Also false if its `memory` is no kind of memory. */
ALWAYS_INLINE bool is_surely_on_host(const convoy_tensor *tensor)
{
    return tensor->memory == CONVOY_MEMORY_AUTO ? !may_be_cuda(tensor)
                                                : tensor->memory == CONVOY_MEMORY_HOST;
}

/* Whether the process has loaded the driver. If not, it has no CUDA memory. */
bool cuda_is_loaded(void);

/* Sets *ordinal unless the memory is pageable. */
enum memory_kind locate(const void *address, int *ordinal);

#endif
