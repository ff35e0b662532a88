/* Runs the rounds of some work at each size, in Convoy and its rival. */
#include "sweep.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A line of /proc/self/status, such as "VmRSS:", in bytes. */
static double memory_figure(const char *key)
{
    FILE *status = fopen("/proc/self/status", "re");
    if (!status)
        quit(1, "cannot read /proc/self/status");
    char line[256];
    double kibibytes = 0;
    while (fgets(line, sizeof line, status))
        if (strncmp(line, key, strlen(key)) == 0)
            kibibytes = strtod(line + strlen(key), NULL);
    fclose(status);
    return kibibytes * 1024;
}

/* Starts Convoy and tries every size, before MPI's own scratch memory can blur the figure of by how
 * much the peak of resident memory has grown, beyond the buffers, on the worst rank. */
static void start_convoy(struct sweep *sweep)
{
    const struct options *options = sweep->options;
    struct workload *workload = &sweep->workloads[CONVOY];
    double before = memory_figure("VmRSS:");
    library_start();
    workload_create(workload, options, &convoy_library, options->dtype, NULL);
    before += (double)(workload->input.bytes + (options->in_place ? 0 : workload->output.bytes));
    for (int i = 0; i < options->size_count; i++) {
        workload_set_size(workload, i);
        sweep->extra_memory[i] = max_over_ranks(memory_figure("VmHWM:") - before);
    }
}

static void start_rival(struct sweep *sweep)
{
    const struct options *options = sweep->options;
    const struct library *library = options->versus_mpi    ? &mpi_library
                                    : options->versus_nccl ? &nccl_library
                                                           : &convoy_library;
    convoy_dtype dtype = options->versus_dtype ? options->versus_dtype : options->dtype;
    if (options->versus_nccl)
        library_start_nccl();
    workload_create(&sweep->workloads[RIVAL], options, library, dtype, &sweep->workloads[CONVOY]);
    sweep->rival_name = options->versus_dtype ? convoy_dtype_name(dtype) : library->name;
    sweep->rival_key = options->versus_dtype ? convoy_dtype_name(dtype) : library->key;
    sweep->count = 2;
}

static void measure(struct sweep *sweep, int size_index)
{
    for (int i = 0; i < sweep->count; i++)
        workload_set_size(&sweep->workloads[i], size_index);
    double samples[2][MAX_SAMPLES], least[MAX_SAMPLES], greatest[MAX_SAMPLES];
    int rounds = 0;
    for (double start = now(); wants_another_round(sweep->options, rounds, start); rounds++)
        for (int turn = 1; turn <= sweep->count; turn++) {
            int i = (rounds + turn) % sweep->count;
            samples[i][rounds] = workload_round(&sweep->workloads[i]);
            least[rounds] = sweep->workloads[CONVOY].least;
            greatest[rounds] = sweep->workloads[CONVOY].greatest;
        }
    sweep->rounds = rounds;
    for (int i = 0; i < sweep->count; i++)
        sweep->seconds[i] = median(samples[i], rounds);
    sweep->least = median(least, rounds);
    sweep->greatest = median(greatest, rounds);
    struct workload *workload = &sweep->workloads[CONVOY];
    /* OSU's tail of bandwidths is that of the highest. */
    for (int i = 0; i < sweep->options->tail_count; i++)
        sweep->tails[i] = percentile(workload->times, workload->time_count,
                                     sweep->options->tails[i], sweep->figure == BANDWIDTH);
    if (sweep->options->placements[0] && workload->rank == 0)
        sweep->copy = gpu_copy_rates(workload->size, workload->iterations[size_index]);
}

void run_sweep(const struct options *options)
{
    workload_check_options(options);
    struct sweep sweep = {.options = options, .figure = options->mode->work->figure, .count = 1};
    start_convoy(&sweep);
    if (options->versus_mpi || options->versus_nccl || options->versus_dtype)
        start_rival(&sweep);
    bool prints = sweep.workloads[CONVOY].rank == 0;
    if (prints)
        report_start(&sweep);
    double mean_speedup = 1;
    for (int i = 0; i < options->size_count; i++) {
        measure(&sweep, i);
        mean_speedup *= pow(sweep_speedup(&sweep), 1.0 / options->size_count);
        if (prints)
            report_row(&sweep);
    }
    if (prints)
        report_end(&sweep, mean_speedup);
    for (int i = 0; i < sweep.count; i++)
        workload_destroy(&sweep.workloads[i]);
    library_stop();
}
