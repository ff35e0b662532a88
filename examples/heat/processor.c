/* The only part of the example that differs between the host and a GPU. */
#include "processor.h"

#include "../../cuda_glue/application.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ON_HOST(address) (*(address))
DEFINE_UPDATE(static, update_on_host, ON_HOST)

/* kernels.h, if nvcc was there to compile it. */
extern const unsigned char kernels_image[] __attribute__((weak));

static struct cuda cuda;
static void *kernel, *stream;

void die(const char *why)
{
    fprintf(stderr, "heat: %s\n", why);
    exit(1);
}

static void check(int error)
{
    if (error)
        die(cuda_error_name(&cuda, error));
}

void use_gpu(int rank_on_host)
{
    void *module;
    const char *obstacle = kernels_image ? cuda_load(&cuda) : "this build has no CUDA support";
    if (obstacle)
        die(obstacle);
    check(cuda_use(&cuda, rank_on_host % cuda.device_count));
    check(cuda.ModuleLoadData(&module, kernels_image));
    check(cuda.ModuleGetFunction(&kernel, module, "heat_step"));
    check(cuda.StreamCreate(&stream, CUDA_NON_BLOCKING));
}

void *processor_stream(void)
{
    return stream;
}

double *processor_copy(const double *cells, size_t count)
{
    void *copy = NULL;
    if (kernel)
        check(cuda.MemAlloc(&copy, count * sizeof *cells));
    else if (!(copy = malloc(count * sizeof *cells)))
        die("out of memory");
    processor_fetch(copy, cells, count);
    return copy;
}

void processor_update(struct step step)
{
    if (kernel)
        check(cuda.LaunchKernel(kernel, 256, 1, 1, 256, 1, 1, 0, stream, (void *[]){&step}, NULL));
    else
        for (int64_t number = 0; number < step.size[0] * step.size[1] * step.size[2]; number++)
            update_on_host(&step, number);
}

void processor_fetch(double *to, const double *from, size_t count)
{
    if (!kernel) {
        memcpy(to, from, count * sizeof *to);
        return;
    }
    check(cuda.MemcpyAsync(to, from, count * sizeof *to, stream));
    check(cuda.StreamSynchronize(stream));
}
