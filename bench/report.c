/* Prints a sweep: as a table, as a table with OSU's columns, or as JSON. */
#include "sweep.h"

#include <math.h>
#include <stdio.h>

static const struct {
    const char *column, *unit, *bandwidth_key;
} labels[] = {
    [LATENCY] = {"Latency (us)", "us", "bandwidth_mb_s"},
    [BANDWIDTH] = {"Bandwidth (MB/s)", "MB/s", "bandwidth_mb_s"},
    [LATENCY_AND_BUS_BANDWIDTH] = {"Avg Latency (us)", "us", "bus_bandwidth_mb_s"},
};

/* In MB/s. */
static double bandwidth(const struct sweep *sweep, int who)
{
    return sweep->workloads[who].shape.traffic / sweep->seconds[who] / 1e6;
}

/* A time as the table shows it. */
static double figure_of(const struct sweep *sweep, double seconds)
{
    return sweep->figure == BANDWIDTH ? sweep->workloads[CONVOY].shape.traffic / seconds / 1e6
                                      : seconds * 1e6;
}

static double message_rate(const struct sweep *sweep)
{
    return sweep->workloads[CONVOY].pairs / sweep->seconds[CONVOY];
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
    if (sweep->options->shows_rate)
        printf(", \"pairs\": %d, \"messages_per_second\": %.6g", workload->pairs,
               message_rate(sweep));
    if (sweep->options->full)
        printf(", \"min_latency_us\": %.4f, \"max_latency_us\": %.4f", sweep->least * 1e6,
               sweep->greatest * 1e6);
    for (int i = 0; i < sweep->options->tail_count; i++)
        printf(", \"p%d_%s\": %.6g", sweep->options->tails[i],
               sweep->figure == BANDWIDTH ? "mb_s" : "us", figure_of(sweep, sweep->tails[i]));
    for (int i = 0; i < sweep->count; i++)
        printf(", \"%s\": {\"iterations\": %d, \"latency_us\": %.4f, \"%s\": %.6g}",
               i == RIVAL ? sweep->rival_key : convoy_library.key,
               sweep->workloads[i].iterations[index], sweep->seconds[i] * 1e6,
               labels[sweep->figure].bandwidth_key, bandwidth(sweep, i));
    if (sweep->count > 1)
        printf(", \"speedup\": %.4f", sweep_speedup(sweep));
    if (sweep->options->placements[0])
        printf(", \"gpu_copy_mb_s\": %.2f, \"pinned_copy_mb_s\": %.2f", sweep->copy.on_device,
               sweep->copy.pinned);
    printf("}");
}

/* ---- Tables ---- */

static bool shows_bus_bandwidth(const struct sweep *sweep)
{
    return sweep->figure == LATENCY_AND_BUS_BANDWIDTH && !sweep->options->as_osu;
}

static bool shows_size(const struct sweep *sweep)
{
    return !sweep->options->as_osu || sweep->options->mode->takes & TAKES_SIZES;
}

static void print_osu_columns(const struct sweep *sweep)
{
    const struct options *options = sweep->options;
    bool is_pair = options->mode->work->paired;
    const char *first = options->mode->work->many_pairs && sweep->figure == BANDWIDTH ? "MB/s"
                        : sweep->figure == BANDWIDTH ? "Bandwidth (MB/s)"
                        : is_pair                    ? "Latency (us)"
                                                     : "Avg Latency(us)";
    printf(shows_size(sweep) ? "# Size    %20s" : "# %s", first);
    if (options->shows_rate)
        printf("%20s", "Messages/s");
    if (options->full)
        printf("%20s%20s%12s", "Min Latency(us)", "Max Latency(us)", "Iterations");
    if (options->validates_each)
        printf("%20s", "Validation");
    for (int i = 0; i < options->tail_count; i++) {
        char column[32];
        snprintf(column, sizeof column, "P%d Tail %s", options->tails[i],
                 sweep->figure == BANDWIDTH ? "BW(MB/s)" : "Lat(us)");
        printf("%20s", column);
    }
}

static void print_table_start(const struct sweep *sweep)
{
    const struct options *options = sweep->options;
    const struct work *work = options->mode->work;
    if (options->placements[0])
        printf("# Buffers: %c %c\n", options->placements[0], options->placements[1]);
    if (work->many_pairs && sweep->figure == BANDWIDTH)
        printf("# [ pairs: %d ] [ window size: %d ]\n", sweep->workloads[CONVOY].pairs,
               options->window);
    if (options->osu_type)
        printf("# Datatype: %s.\n", options->osu_type);
    else
        printf("# Datatype: %s, medians, results validated%s%s%s\n",
               convoy_dtype_name(options->dtype), options->rewrite ? ", send buffer rewritten" : "",
               options->in_place ? ", in place" : "",
               options->library_memory ? ", each library's own memory" : "");
    if (options->as_osu)
        print_osu_columns(sweep);
    else
        printf("%-10s%18s", work->unit ? "# Posted" : "# Size", labels[sweep->figure].column);
    if (shows_bus_bandwidth(sweep))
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

static void print_osu_figures(const struct sweep *sweep)
{
    const struct options *options = sweep->options;
    const struct workload *workload = &sweep->workloads[CONVOY];
    print_figure(shows_size(sweep) ? 20 : 17, figure_of(sweep, sweep->seconds[CONVOY]));
    if (options->shows_rate)
        print_figure(20, message_rate(sweep));
    if (options->full)
        printf("%20.2f%20.2f%12d", sweep->least * 1e6, sweep->greatest * 1e6,
               workload->iterations[workload->size_index]);
    if (options->validates_each)
        printf("%20s", "Pass"); /* a wrong result has ended the program */
    for (int i = 0; i < options->tail_count; i++)
        print_figure(20, figure_of(sweep, sweep->tails[i]));
}

static void print_table_row(const struct sweep *sweep)
{
    if (shows_size(sweep))
        printf("%-10zu", sweep->workloads[CONVOY].size);
    if (sweep->options->as_osu)
        print_osu_figures(sweep);
    else
        print_table_figure(sweep, CONVOY);
    if (shows_bus_bandwidth(sweep))
        print_figure(18, bandwidth(sweep, CONVOY));
    if (sweep->count > 1) {
        print_table_figure(sweep, RIVAL);
        print_figure(10, sweep_speedup(sweep));
    }
    if (sweep->options->placements[0])
        printf("%18.2f%18.2f", sweep->copy.on_device, sweep->copy.pinned);
    printf("\n");
}

void report_start(const struct sweep *sweep)
{
    print_heading(sweep->options, sweep->workloads[CONVOY].ranks, library_path());
    if (sweep->options->json)
        print_json_start(sweep->options);
    else
        print_table_start(sweep);
}

void report_row(const struct sweep *sweep)
{
    if (sweep->options->json)
        print_json_row(sweep);
    else
        print_table_row(sweep);
    fflush(stdout);
}

void report_end(const struct sweep *sweep, double mean_speedup)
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
