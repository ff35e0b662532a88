/* Buffers on a GPU, and the rates of plain copies to compare with. Any failure ends the program. */
#ifndef BENCH_GPU_H
#define BENCH_GPU_H

#include <stdbool.h>
#include <stddef.h>

/* Before MPI starts, which looks for a context. Ranks of a host take its GPUs in turn. */
void gpu_start(void);

/* Says so if it does not. */
bool gpu_works_with_mpi(void);

/* For placement D or M, memory that lasts as long as the program. For any other, `host`. */
char *gpu_place(char *host, size_t bytes, char placement);

/* Waits. Does nothing if both are the same. */
void gpu_copy(void *to, const void *from, size_t bytes);

/* In MB/s. The second is the slower direction between the GPU and pinned memory. */
struct copy_rates {
    double on_device, pinned;
};
struct copy_rates gpu_copy_rates(size_t bytes, int iterations);

/* For all that is queued on the default stream. */
void gpu_wait(void);

#endif
