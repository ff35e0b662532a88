/* convoy-bench: measures Convoy, and MPI beside it. docs/benchmarks.md gives the method. */
#include "bench.h"
#include "gpu.h"
#include "recover.h"

#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    if (run_as_worker(argc, argv))
        return 0;
    struct options options = parse_options(argc, argv);
    if (options.mode == MODE_RECOVER) {
        run_recover(&options);
    } else {
        if (options.placements[0])
            gpu_start();
        double launched = now();
        /* MPI_THREAD_SINGLE, at which MPI takes no locks and is at its fastest. */
        MPI_Init(&argc, &argv);
        if (options.placements[0] && options.versus_mpi)
            options.versus_mpi = gpu_works_with_mpi();
        if (options.mode == MODE_COMMIT)
            run_commit(&options);
        else if (options.mode == MODE_INIT)
            run_init(&options, launched);
        else
            run_sweep(&options);
        MPI_Finalize();
    }
    if (fflush(stdout) != 0)
        quit(1, "cannot write the results");
    return 0;
}
