/* latency, bw, bibw and allreduce: runs the rounds for each size and prints the results. */
#include "workload.h"

#include "gpu.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *title, *column, *mpi_column;
} labels[] = {
    [MODE_LATENCY] = {"Latency", "Latency (us)", "MPI (us)"},
    [MODE_BW] = {"Bandwidth", "Bandwidth (MB/s)", "MPI (MB/s)"},
    [MODE_BIBW] = {"Bi-Directional Bandwidth", "Bandwidth (MB/s)", "MPI (MB/s)"},
    [MODE_ALLREDUCE] = {"Allreduce Latency", "Avg Latency (us)", "MPI (us)"},
};

struct timing {
    double convoy, mpi; /* median seconds */
    struct copy_rates copy;
};

static void check_usable(const struct options *options)
{
    int ranks;
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (options->mode != MODE_ALLREDUCE && ranks != 2)
        quit(EXIT_USAGE, "%s needs 2 ranks, not %d: start it with mpirun -n 2", options->mode_name,
             ranks);
    if (!options->versus_mpi)
        return;
    if (options->mode == MODE_ALLREDUCE && mpi_datatype(options->dtype) == MPI_DATATYPE_NULL)
        quit(EXIT_USAGE, "--vs-mpi: MPI cannot add %s", convoy_dtype_name(options->dtype));
    for (int i = 0; i < options->size_count; i++)
        if (options->sizes[i] > INT_MAX)
            quit(EXIT_USAGE, "--vs-mpi takes sizes below 2 GiB, since MPI counts in int");
}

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

/* Starts Convoy and runs a round of every size, before MPI's own scratch memory can blur the
 * figure. Returns by how much the peak of resident memory grew, on the worst rank. */
static double start_and_measure_memory(struct workload *workload)
{
    double before = memory_figure("VmRSS:");
    library_start();
    for (int i = 0; i < workload->options->size_count; i++) {
        workload_set_size(workload, workload->options->sizes[i]);
        workload_round(workload, &convoy_library);
    }
    return max_over_ranks(memory_figure("VmHWM:") - before);
}

static struct timing measure(struct workload *workload)
{
    const struct options *options = workload->options;
    double convoy[MAX_SAMPLES], mpi[MAX_SAMPLES] = {0};
    if (options->versus_mpi)
        workload_round(workload, &mpi_library); /* Convoy has had an uncounted round too */
    for (int round = 0; round < options->rounds; round++) {
        bool mpi_first = round % 2 == 0;
        if (options->versus_mpi && mpi_first)
            mpi[round] = workload_round(workload, &mpi_library);
        convoy[round] = workload_round(workload, &convoy_library);
        if (options->versus_mpi && !mpi_first)
            mpi[round] = workload_round(workload, &mpi_library);
    }
    struct timing timing = {.convoy = median(convoy, options->rounds),
                            .mpi = median(mpi, options->rounds)};
    if (options->placements[0] && workload->rank == 0)
        timing.copy = gpu_copy_rates(workload->bytes, workload->iterations);
    return timing;
}

/* In MB/s. For allreduce this is bus bandwidth: what each rank of an ideal algorithm must send. */
static double bandwidth(const struct workload *workload, double seconds)
{
    double copies = workload->options->mode == MODE_BIBW ? 2 : 1;
    if (workload->options->mode == MODE_ALLREDUCE)
        copies = 2.0 * (workload->ranks - 1) / workload->ranks;
    return copies * (double)workload->bytes / seconds / 1e6;
}

static void print_start(const struct workload *workload)
{
    const struct options *options = workload->options;
    const char *dtype = convoy_dtype_name(options->dtype);
    print_heading(options, labels[options->mode].title, workload->ranks, library_path());
    if (options->placements[0])
        printf(options->json ? "  \"placements\": \"%c %c\",\n" : "# Buffers: %c %c\n",
               options->placements[0], options->placements[1]);
    if (options->json) {
        printf("  \"dtype\": \"%s\",\n  \"rounds\": %d,\n  \"rewrite\": %s,\n  \"results\": [",
               dtype, options->rounds, options->rewrite ? "true" : "false");
        return;
    }
    printf("# Datatype: %s, median of %d rounds, results validated%s\n", dtype, options->rounds,
           options->rewrite ? ", send buffer rewritten" : "");
    printf("%-10s%18s", "# Size", labels[options->mode].column);
    if (options->mode == MODE_ALLREDUCE)
        printf("%18s", "Bus BW (MB/s)");
    if (options->versus_mpi)
        printf("%18s%10s", labels[options->mode].mpi_column, "Speedup");
    if (options->placements[0])
        printf("%18s%18s", "GPU copy (MB/s)", "Pinned (MB/s)");
    printf("\n");
}

static void print_json_figures(const struct workload *workload, const char *library, double seconds)
{
    printf(", \"%s\": {\"latency_us\": %.4f, \"%sbandwidth_mb_s\": %.6g}", library, seconds * 1e6,
           workload->options->mode == MODE_ALLREDUCE ? "bus_" : "", bandwidth(workload, seconds));
}

static void print_json_row(const struct workload *workload, struct timing timing, bool first)
{
    printf("%s\n    {\"bytes\": %zu, \"iterations\": %d, \"window\": %d", first ? "" : ",",
           workload->bytes, workload->iterations, workload->window);
    print_json_figures(workload, "convoy", timing.convoy);
    if (workload->options->versus_mpi) {
        print_json_figures(workload, "mpi", timing.mpi);
        printf(", \"speedup\": %.4f", timing.mpi / timing.convoy);
    }
    if (workload->options->placements[0])
        printf(", \"gpu_copy_mb_s\": %.2f, \"pinned_copy_mb_s\": %.2f", timing.copy.on_device,
               timing.copy.pinned);
    printf("}");
}

/* Two decimals, or as many as keep a small figure from reading as zero. */
static void print_figure(int width, double value)
{
    int decimals = value > 0 && value < 0.01 ? 1 - (int)floor(log10(value)) : 2;
    printf("%*.*f", width, decimals, value);
}

static void print_table_figure(const struct workload *workload, double seconds)
{
    if (workload->options->mode == MODE_BW || workload->options->mode == MODE_BIBW)
        print_figure(18, bandwidth(workload, seconds));
    else
        printf("%18.3f", seconds * 1e6);
}

static void print_table_row(const struct workload *workload, struct timing timing)
{
    printf("%-10zu", workload->bytes);
    print_table_figure(workload, timing.convoy);
    if (workload->options->mode == MODE_ALLREDUCE)
        print_figure(18, bandwidth(workload, timing.convoy));
    if (workload->options->versus_mpi) {
        print_table_figure(workload, timing.mpi);
        print_figure(10, timing.mpi / timing.convoy);
    }
    if (workload->options->placements[0])
        printf("%18.2f%18.2f", timing.copy.on_device, timing.copy.pinned);
    printf("\n");
    fflush(stdout);
}

static void print_end(const struct options *options, double speedup, double extra_memory)
{
    if (options->json) {
        printf("\n  ],\n");
        if (options->versus_mpi)
            printf("  \"geometric_mean_speedup\": %.4f,\n", speedup);
        printf("  \"extra_resident_bytes\": %.0f\n}\n", extra_memory);
        return;
    }
    if (options->versus_mpi)
        printf("# Geometric mean speedup: %.2f\n", speedup);
    printf("# Extra resident memory: %.1f MiB a process\n", extra_memory / (1 << 20));
}

void run_sweep(const struct options *options)
{
    check_usable(options);
    struct workload workload;
    workload_create(&workload, options);
    double extra_memory = start_and_measure_memory(&workload), speedup = 1;
    bool prints = workload.rank == 0;
    if (prints)
        print_start(&workload);
    for (int i = 0; i < options->size_count; i++) {
        workload_set_size(&workload, options->sizes[i]);
        struct timing timing = measure(&workload);
        speedup *= pow(timing.mpi / timing.convoy, 1.0 / options->size_count);
        if (prints && options->json)
            print_json_row(&workload, timing, i == 0);
        else if (prints)
            print_table_row(&workload, timing);
    }
    if (prints)
        print_end(options, speedup, extra_memory);
    library_stop();
    workload_destroy(&workload);
}
