/* The stencil as a kernel. */
#ifndef HEAT_KERNELS_H
#define HEAT_KERNELS_H

#include "../../cuda_glue/thread.h"
#include "stencil.h"

#define ON_GPU(address) AT(double, address)
DEFINE_UPDATE(DEVICE, update_on_gpu, ON_GPU)

DEVICE void update_share(const struct step *step, uint64_t thread, uint64_t threads)
{
    uint64_t cells = (uint64_t)(step->size[0] * step->size[1] * step->size[2]);
    for (uint64_t number = thread; number < cells; number += threads)
        update_on_gpu(step, (int64_t)number);
}

KERNEL(heat_step, struct step, update_share(arguments, thread, threads))

#endif
