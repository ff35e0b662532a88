/* init: what founding a job adds to MPI_Init. Only a process's first time is cold, so a run is one
 * sample. */
#include "bench.h"
#include "library.h"

#include <stdio.h>

/* Collective. The slowest rank's milliseconds since `start`. */
static double milliseconds_since(double start)
{
    return max_over_ranks((now() - start) * 1e3);
}

void run_init(const struct options *options)
{
    double mpi = milliseconds_since(options->launched);
    double start = now();
    convoy_group *world = library_start();
    double init = milliseconds_since(start);
    start = now();
    require(convoy_barrier(world, NULL));
    double barrier = milliseconds_since(start);

    if (convoy_rank(world) == 0) {
        print_heading(options, convoy_size(world), library_path());
        printf(options->json ? "  \"mpi_init_ms\": %.3f,\n"
                               "  \"init_ms\": %.3f,\n"
                               "  \"first_barrier_ms\": %.3f\n}\n"
                             : "MPI_Init (ms)                         %10.1f\n"
                               "convoy_init_mpi (ms)                  %10.1f\n"
                               "First barrier, which opens paths (ms) %10.1f\n",
               mpi, init, barrier);
    }
    library_stop();
}
