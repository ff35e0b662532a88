/* Runs the rounds of some work at each size, in Convoy and its rival, and prints the results. */
#include "workload.h"

#include "gpu.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CONVOY, RIVAL };

static const struct {
    const char *column, *unit, *bandwidth_key;
} labels[] = {
    [LATENCY] = {"Latency (us)", "us", "bandwidth_mb_s"},
    [BANDWIDTH] = {"Bandwidth (MB/s)", "MB/s", "bandwidth_mb_s"},
    [LATENCY_AND_BUS_BANDWIDTH] = {"Avg Latency (us)", "us", "bus_bandwidth_mb_s"},
};

struct sweep {
    const struct options *options;
    enum figure figure;
    struct workload workloads[2];
    int count; /* 2 if there is a rival: MPI, NCCL, or Convoy with another dtype */
    const char *rival_name, *rival_key;
    double extra_memory[MAX_SIZES];

    /* Of the present size. */
    int rounds;
    double seconds[2]; /* medians */
    struct copy_rates copy;
};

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
    double samples[2][MAX_SAMPLES];
    int rounds = 0;
    for (double start = now(); wants_another_round(sweep->options, rounds, start); rounds++)
        for (int turn = 1; turn <= sweep->count; turn++) {
            int i = (rounds + turn) % sweep->count;
            samples[i][rounds] = workload_round(&sweep->workloads[i]);
        }
    sweep->rounds = rounds;
    for (int i = 0; i < sweep->count; i++)
        sweep->seconds[i] = median(samples[i], rounds);
    const struct workload *workload = &sweep->workloads[CONVOY];
    if (sweep->options->placements[0] && workload->rank == 0)
        sweep->copy = gpu_copy_rates(workload->size, workload->iterations[size_index]);
}

/* In MB/s. */
static double bandwidth(const struct sweep *sweep, int who)
{
    return sweep->workloads[who].shape.traffic / sweep->seconds[who] / 1e6;
}

static double speedup(const struct sweep *sweep)
{
    return sweep->seconds[RIVAL] / sweep->seconds[CONVOY];
}

static const char *json_boolean(bool value)
{
    return value ? "true" : "false";
}

static void print_json_start(const struct options *options)
{
    if (options->placements[0])
        printf("  \"placements\": \"%c %c\",\n", options->placements[0], options->placements[1]);
    printf("  \"dtype\": \"%s\",\n  \"rewrite\": %s,\n  \"in_place\": %s,\n  \"alloc\": %s,\n"
           "  \"results\": [",
           convoy_dtype_name(options->dtype), json_boolean(options->rewrite),
           json_boolean(options->in_place), json_boolean(options->library_memory));
}

static void print_json_row(const struct sweep *sweep)
{
    const struct workload *workload = &sweep->workloads[CONVOY];
    int index = workload->size_index;
    printf("%s\n    {\"%s\": %zu, \"rounds\": %d, \"extra_resident_bytes\": %.0f",
           index > 0 ? "," : "", workload->work->unit ? workload->work->unit : "bytes",
           workload->size, sweep->rounds, sweep->extra_memory[index]);
    if (sweep->figure == BANDWIDTH)
        printf(", \"window\": %d", workload->shape.messages);
    for (int i = 0; i < sweep->count; i++)
        printf(", \"%s\": {\"iterations\": %d, \"latency_us\": %.4f, \"%s\": %.6g}",
               i == RIVAL ? sweep->rival_key : convoy_library.key,
               sweep->workloads[i].iterations[index], sweep->seconds[i] * 1e6,
               labels[sweep->figure].bandwidth_key, bandwidth(sweep, i));
    if (sweep->count > 1)
        printf(", \"speedup\": %.4f", speedup(sweep));
    if (sweep->options->placements[0])
        printf(", \"gpu_copy_mb_s\": %.2f, \"pinned_copy_mb_s\": %.2f", sweep->copy.on_device,
               sweep->copy.pinned);
    printf("}");
}

static void print_table_start(const struct sweep *sweep)
{
    const struct options *options = sweep->options;
    if (options->placements[0])
        printf("# Buffers: %c %c\n", options->placements[0], options->placements[1]);
    printf("# Datatype: %s, medians, results validated%s%s%s\n", convoy_dtype_name(options->dtype),
           options->rewrite ? ", send buffer rewritten" : "", options->in_place ? ", in place" : "",
           options->library_memory ? ", each library's own memory" : "");
    printf("%-10s%18s", options->mode->work->unit ? "# Posted" : "# Size",
           labels[sweep->figure].column);
    if (sweep->figure == LATENCY_AND_BUS_BANDWIDTH)
        printf("%18s", "Bus BW (MB/s)");
    if (sweep->count > 1) {
        char column[32];
        snprintf(column, sizeof column, "%s (%s)", sweep->rival_name, labels[sweep->figure].unit);
        printf(" %17s%10s", column, "Speedup");
    }
    if (options->placements[0])
        printf("%18s%18s", "GPU copy (MB/s)", "Pinned (MB/s)");
    printf("\n");
}

/* Two decimals, or as many as keep a small figure from reading as zero. */
static void print_figure(int width, double value)
{
    int decimals = value > 0 && value < 0.01 ? 1 - (int)floor(log10(value)) : 2;
    printf("%*.*f", width, decimals, value);
}

static void print_table_figure(const struct sweep *sweep, int who)
{
    if (sweep->figure == BANDWIDTH)
        print_figure(18, bandwidth(sweep, who));
    else
        printf("%18.3f", sweep->seconds[who] * 1e6);
}

static void print_table_row(const struct sweep *sweep)
{
    printf("%-10zu", sweep->workloads[CONVOY].size);
    print_table_figure(sweep, CONVOY);
    if (sweep->figure == LATENCY_AND_BUS_BANDWIDTH)
        print_figure(18, bandwidth(sweep, CONVOY));
    if (sweep->count > 1) {
        print_table_figure(sweep, RIVAL);
        print_figure(10, speedup(sweep));
    }
    if (sweep->options->placements[0])
        printf("%18.2f%18.2f", sweep->copy.on_device, sweep->copy.pinned);
    printf("\n");
}

static void print_start(const struct sweep *sweep)
{
    print_heading(sweep->options, sweep->workloads[CONVOY].ranks, library_path());
    if (sweep->options->json)
        print_json_start(sweep->options);
    else
        print_table_start(sweep);
}

static void print_row(const struct sweep *sweep)
{
    if (sweep->options->json)
        print_json_row(sweep);
    else
        print_table_row(sweep);
    fflush(stdout);
}

static void print_end(const struct sweep *sweep, double mean_speedup)
{
    double extra_memory = sweep->extra_memory[sweep->options->size_count - 1];
    if (sweep->options->json) {
        printf("\n  ],\n");
        if (sweep->count > 1)
            printf("  \"geometric_mean_speedup\": %.4f,\n", mean_speedup);
        printf("  \"extra_resident_bytes\": %.0f\n}\n", extra_memory);
        return;
    }
    if (sweep->count > 1)
        printf("# Geometric mean speedup: %.2f\n", mean_speedup);
    printf("# Extra resident memory: %.1f MiB a process\n", extra_memory / (1 << 20));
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
        print_start(&sweep);
    double mean_speedup = 1;
    for (int i = 0; i < options->size_count; i++) {
        measure(&sweep, i);
        mean_speedup *= pow(speedup(&sweep), 1.0 / options->size_count);
        if (prints)
            print_row(&sweep);
    }
    if (prints)
        print_end(&sweep, mean_speedup);
    for (int i = 0; i < sweep.count; i++)
        workload_destroy(&sweep.workloads[i]);
    library_stop();
}
