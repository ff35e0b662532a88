/* The benchmark's own use of CUDA. */
#include "gpu.h"

#include "../cuda_glue/application.h"
#include "bench.h"

#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static struct cuda cuda;

static void check(int error)
{
    if (error)
        quit(1, "CUDA failed: %s", cuda_error_name(&cuda, error));
}

void gpu_start(void)
{
    static const char *const names[] = {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                                        "SLURM_LOCALID"};
    const char *rank = NULL, *obstacle = cuda_load(&cuda);
    if (obstacle)
        quit(1, "-d cuda: there is no GPU: %s", obstacle);
    for (size_t i = 0; i < sizeof names / sizeof *names && !rank; i++)
        rank = getenv(names[i]);
    check(cuda_use(&cuda, (int)(strtoul(rank ? rank : "0", NULL, 10) % cuda.device_count)));
}

/* Only asking at run time tells: the header's macro says what MPI was built with. */
bool gpu_works_with_mpi(void)
{
    int (*query)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "MPIX_Query_cuda_support");
    if (max_over_ranks(!query || !query()) == 0)
        return true;
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0)
        fputs("convoy-bench: this MPI takes no GPU memory, so --vs-mpi is left out\n", stderr);
    return false;
}

char *gpu_place(char *host, size_t bytes, char placement)
{
    void *memory = host;
    if (placement == 'D' && bytes > 0)
        check(cuda.MemAlloc(&memory, bytes));
    if (placement == 'M' && bytes > 0)
        check(cuda.MemAllocManaged(&memory, bytes, CUDA_ATTACH_GLOBAL));
    return memory;
}

void gpu_wait(void)
{
    check(cuda.StreamSynchronize(NULL));
}

static double time_copies(void *to, const void *from, size_t bytes, int count)
{
    double start = now();
    for (int i = 0; i < count; i++)
        check(cuda.MemcpyAsync(to, from, bytes, NULL));
    gpu_wait();
    return now() - start;
}

void gpu_copy(void *to, const void *from, size_t bytes)
{
    if (to != from && bytes > 0)
        time_copies(to, from, bytes, 1);
}

static double rate(void *to, const void *from, size_t bytes, int iterations)
{
    gpu_copy(to, from, bytes);
    return (double)bytes * iterations / time_copies(to, from, bytes, iterations) / 1e6;
}

struct copy_rates gpu_copy_rates(size_t bytes, int iterations)
{
    if (bytes == 0)
        return (struct copy_rates){0};
    void *first = gpu_place(NULL, bytes, 'D'), *second = gpu_place(NULL, bytes, 'D'), *pinned;
    check(cuda.MemHostAlloc(&pinned, bytes, CUDA_PORTABLE_MAPPED));
    struct copy_rates rates = {
        rate(second, first, bytes, iterations),
        fmin(rate(pinned, first, bytes, iterations), rate(first, pinned, bytes, iterations))};
    check(cuda.MemFree(first));
    check(cuda.MemFree(second));
    check(cuda.MemFreeHost(pinned));
    return rates;
}
