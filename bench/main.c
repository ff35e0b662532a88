/* convoy-bench: measures Convoy, and MPI beside it. docs/benchmarks.md gives the method. */
#include "bench.h"
#include "gpu.h"
#include "recover.h"
#include "workload.h"

#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum {
    TIMED = TAKES_ROUNDS | TAKES_ROUND_TIME | TAKES_VERSUS_MPI,
    SWEPT = TIMED | TAKES_SIZES | TAKES_DTYPE | TAKES_MEMORY | TAKES_VERSUS_DTYPE | TAKES_CHECKS,
    JOINT = SWEPT | TAKES_VERSUS_NCCL | TAKES_FULL,
    PAIRED = SWEPT | TAKES_PLACEMENTS,
};

/* Then come its names in OSU and in nccl-tests. */
#define SWEEP(label, heading, what, type, options, osu, nccl)                                    \
    {                                                                                            \
        .name = (label), .title = (heading), .run = run_sweep, .work = &(what), .dtype = (type), \
        .takes = (options), .osu_name = (osu), .nccl_name = (nccl)                               \
    }

const struct mode modes[] = {
    SWEEP("latency", "Latency", latency_work, CONVOY_UINT8, PAIRED, "osu_latency", NULL),
    SWEEP("bw", "Bandwidth", bw_work, CONVOY_UINT8, PAIRED | TAKES_WINDOW, "osu_bw", NULL),
    SWEEP("bibw", "Bi-Directional Bandwidth", bibw_work, CONVOY_UINT8, PAIRED | TAKES_WINDOW,
          "osu_bibw", NULL),
    SWEEP("multi_lat", "Multi Latency", multi_lat_work, CONVOY_UINT8, SWEPT | TAKES_PAIRS,
          "osu_multi_lat", NULL),
    SWEEP("mbw_mr", "Multiple Bandwidth / Message Rate", mbw_mr_work, CONVOY_UINT8,
          SWEPT | TAKES_WINDOW | TAKES_PAIRS, "osu_mbw_mr", NULL),
    SWEEP("allreduce", "Allreduce Latency", allreduce_work, CONVOY_FLOAT32, JOINT | TAKES_IN_PLACE,
          "osu_allreduce", "all_reduce_perf"),
    SWEEP("reduce", "Reduce Latency", reduce_work, CONVOY_FLOAT32, JOINT, "osu_reduce",
          "reduce_perf"),
    SWEEP("reduce-scatter", "Reduce-Scatter Latency", reduce_scatter_work, CONVOY_FLOAT32, JOINT,
          NULL, "reduce_scatter_perf"),
    SWEEP("broadcast", "Broadcast Latency", broadcast_work, CONVOY_UINT8, JOINT, "osu_bcast",
          "broadcast_perf"),
    SWEEP("allgather", "Allgather Latency", allgather_work, CONVOY_UINT8, JOINT, "osu_allgather",
          "all_gather_perf"),
    SWEEP("alltoall", "All-to-All Latency", alltoall_work, CONVOY_UINT8, JOINT, "osu_alltoall",
          "alltoall_perf"),
    SWEEP("alltoallv", "All-to-Allv Latency", alltoallv_work, CONVOY_UINT8,
          SWEPT | TAKES_FULL | TAKES_UNEVEN, "osu_alltoallv", NULL),
    SWEEP("gather", "Gather Latency", gather_work, CONVOY_UINT8, JOINT, "osu_gather",
          "gather_perf"),
    SWEEP("scatter", "Scatter Latency", scatter_work, CONVOY_UINT8, JOINT, "osu_scatter",
          "scatter_perf"),
    {"barrier", "Barrier Latency", run_sweep, &barrier_work, "0", CONVOY_UINT8,
     .takes = TIMED | TAKES_FULL | TAKES_CHECKS, .osu_name = "osu_barrier"},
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

static bool is_named(const char *name, const char *text)
{
    return name && strcmp(name, text) == 0;
}

static const struct mode *find_mode(const char *name)
{
    for (const struct mode *mode = modes; mode->name; mode++)
        if (is_named(mode->name, name) || is_named(mode->osu_name, name) ||
            is_named(mode->nccl_name, name))
            return mode;
    return NULL;
}

static void run(struct options options)
{
    if (options.mode->launches) {
        options.mode->run(&options);
        return;
    }
    if (options.placements[0])
        gpu_start();
    options.launched = now();
    /* MPI_THREAD_SINGLE, at which MPI takes no locks and is at its fastest. */
    MPI_Init(NULL, NULL);
    if (options.placements[0] && options.versus_mpi)
        options.versus_mpi = gpu_works_with_mpi();
    do
        options.mode->run(&options);
    while (options_next_type(&options));
    MPI_Finalize();
}

/* A link to this program may be named for a mode. */
int main(int argc, char **argv)
{
    if (run_as_worker(argc, argv))
        return 0;
    argv[0] = basename(argv[0]);
    if (!find_mode(argv[0]))
        argc--, argv++;
    if (argc < 1)
        quit(EXIT_USAGE, "name a benchmark; try --help");
    if (is_named("-h", argv[0]) || is_named("--help", argv[0]))
        show_help();
    const struct mode *mode = find_mode(argv[0]);
    if (!mode)
        quit(EXIT_USAGE, "unknown benchmark '%s'; try --help", argv[0]);
    if (is_named(mode->nccl_name, argv[0]))
        run_nccl_test(mode, argc, argv);
    else
        run(parse_options(mode, argc, argv));
    if (fflush(stdout) != 0)
        quit(1, "cannot write the results");
    return 0;
}
