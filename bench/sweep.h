/* Some work at each of several sizes, in Convoy and perhaps its rival. */
#ifndef BENCH_SWEEP_H
#define BENCH_SWEEP_H

#include "gpu.h"
#include "workload.h"

enum { CONVOY, RIVAL };

struct sweep {
    const struct options *options;
    enum figure figure;
    struct workload workloads[2];
    int count; /* 2 if there is a rival: MPI, NCCL, or Convoy with another dtype */
    const char *rival_name, *rival_key;
    double extra_memory[MAX_SIZES];

    /* Of the present size. All times are in seconds. */
    int rounds;
    double seconds[2];      /* medians */
    double least, greatest; /* Convoy's, of the fastest and of the slowest rank */
    double tails[MAX_TAILS];
    struct copy_rates copy;
};

static inline double sweep_speedup(const struct sweep *sweep)
{
    return sweep->seconds[RIVAL] / sweep->seconds[CONVOY];
}

/* ---- report.c: for rank 0 ---- */

void report_start(const struct sweep *sweep);
void report_row(const struct sweep *sweep);
void report_end(const struct sweep *sweep, double mean_speedup);

#endif
