/* convoy-bench: measures Convoy, and MPI beside it. docs/benchmarks.md gives the method. */
#include "bench.h"
#include "gpu.h"
#include "recover.h"
#include "workload.h"

#include <mpi.h>
#include <stdio.h>

enum {
    TIMED = TAKES_ROUNDS | TAKES_ROUND_TIME | TAKES_VERSUS_MPI,
    SWEPT = TIMED | TAKES_SIZES | TAKES_DTYPE | TAKES_MEMORY | TAKES_VERSUS_DTYPE,
    JOINT = SWEPT | TAKES_VERSUS_NCCL,
    PAIRED = SWEPT | TAKES_PLACEMENTS,
};

#define SWEEP(label, heading, what, type, options)                                               \
    {                                                                                            \
        .name = (label), .title = (heading), .run = run_sweep, .work = &(what), .dtype = (type), \
        .takes = (options)                                                                       \
    }

const struct mode modes[] = {
    SWEEP("latency", "Latency", latency_work, CONVOY_UINT8, PAIRED),
    SWEEP("bw", "Bandwidth", bw_work, CONVOY_UINT8, PAIRED | TAKES_WINDOW),
    SWEEP("bibw", "Bi-Directional Bandwidth", bibw_work, CONVOY_UINT8, PAIRED | TAKES_WINDOW),
    SWEEP("allreduce", "Allreduce Latency", allreduce_work, CONVOY_FLOAT32, JOINT | TAKES_IN_PLACE),
    SWEEP("reduce", "Reduce Latency", reduce_work, CONVOY_FLOAT32, JOINT),
    SWEEP("reduce-scatter", "Reduce-Scatter Latency", reduce_scatter_work, CONVOY_FLOAT32, JOINT),
    SWEEP("broadcast", "Broadcast Latency", broadcast_work, CONVOY_UINT8, JOINT),
    SWEEP("allgather", "Allgather Latency", allgather_work, CONVOY_UINT8, JOINT),
    SWEEP("alltoall", "All-to-All Latency", alltoall_work, CONVOY_UINT8, JOINT),
    SWEEP("gather", "Gather Latency", gather_work, CONVOY_UINT8, JOINT),
    SWEEP("scatter", "Scatter Latency", scatter_work, CONVOY_UINT8, JOINT),
    {"barrier", "Barrier Latency", run_sweep, &barrier_work, "0", CONVOY_UINT8, .takes = TIMED},
    {"halo", "Halo Exchange", run_sweep, &halo_work, "512,2K,8K,32K,128K,512K", CONVOY_FLOAT64,
     .takes = TIMED | TAKES_SIZES | TAKES_DTYPE},
    {"matching", "Matching", run_sweep, &matching_work, "1,10,100,1000,10000", CONVOY_UINT8,
     .takes = TIMED | TAKES_SIZES},
    {"overlap", "Overlap", run_overlap, &overlap_work, "1M,16M", CONVOY_FLOAT32,
     .takes = TIMED | TAKES_SIZES | TAKES_DTYPE},
    {"commit", "Commit", run_commit, .takes = TAKES_ROUNDS | TAKES_IDLE},
    {"init", "Init", run_init, .takes = 0},
    {"recover", "Recovery", run_recover, .takes = TAKES_FAULTS | TAKES_VERSUS_MPI,
     .launches = true},
    {0},
};

int main(int argc, char **argv)
{
    if (run_as_worker(argc, argv))
        return 0;
    struct options options = parse_options(argc, argv);
    if (options.mode->launches) {
        options.mode->run(&options);
    } else {
        if (options.placements[0])
            gpu_start();
        options.launched = now();
        /* MPI_THREAD_SINGLE, at which MPI takes no locks and is at its fastest. */
        MPI_Init(&argc, &argv);
        if (options.placements[0] && options.versus_mpi)
            options.versus_mpi = gpu_works_with_mpi();
        options.mode->run(&options);
        MPI_Finalize();
    }
    if (fflush(stdout) != 0)
        quit(1, "cannot write the results");
    return 0;
}
