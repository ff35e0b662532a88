/* overlap: how much of a non-blocking allreduce hides behind arithmetic that calls no library. */
#include "workload.h"

#include <math.h>
#include <stdio.h>

enum { TRIAL_STEPS = 1 << 20, TRIALS = 5 };

/* Median seconds, and the share of the first that the last does not add to the second. */
struct overlap {
    double alone, arithmetic, together, hidden;
};

/* Each step needs the one before, so a step takes the same time whatever else the machine does with
 * its memory. The amount is fixed: time that another thread takes from this one shows. */
static void compute(int64_t steps)
{
    static volatile double kept = 1;
    double value = kept;
    for (int64_t i = 0; i < steps; i++)
        value = value * 0.999 + 0.001;
    kept = value;
}

static double time_arithmetic(int64_t steps)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    compute(steps);
    return mean_over_ranks(now() - start);
}

static int64_t steps_lasting(double seconds)
{
    double trials[TRIALS];
    for (int i = 0; i < TRIALS; i++)
        trials[i] = time_arithmetic(TRIAL_STEPS);
    return (int64_t)(TRIAL_STEPS * seconds / median(trials, TRIALS));
}

static void reduce_while_computing(const struct workload *workload)
{
    workload->library->start_allreduce(&workload->in, &workload->out);
    compute(workload->arithmetic);
    workload->library->wait_all();
}

const struct work overlap_work = {collective_shape, reduce_while_computing, collective_check,
                                  .collective = ALLREDUCE, .sums = true};

static double time_allreduce(struct workload *workload, int64_t steps)
{
    workload->arithmetic = steps;
    return workload_round(workload);
}

/* As in osu_iallreduce, the arithmetic lasts as long as that library's allreduce does alone. */
static struct overlap measure(struct workload *workload, int size_index)
{
    workload->arithmetic = 0;
    workload_set_size(workload, size_index);
    int64_t steps = steps_lasting(workload_round(workload));
    double alone[MAX_SAMPLES], arithmetic[MAX_SAMPLES], together[MAX_SAMPLES];
    int rounds = 0;
    for (double start = now(); wants_another_round(workload->options, rounds, start); rounds++) {
        alone[rounds] = time_allreduce(workload, 0);
        arithmetic[rounds] = time_arithmetic(steps);
        together[rounds] = time_allreduce(workload, steps);
    }
    struct overlap overlap = {.alone = median(alone, rounds),
                              .arithmetic = median(arithmetic, rounds),
                              .together = median(together, rounds)};
    overlap.hidden = fmin(1, fmax(0, 1 - (overlap.together - overlap.arithmetic) / overlap.alone));
    return overlap;
}

static void print_start(const struct workload *workload)
{
    const struct options *options = workload->options;
    print_heading(options, workload->ranks, library_path());
    if (options->json)
        printf("  \"dtype\": \"%s\",\n  \"results\": [", convoy_dtype_name(options->dtype));
    else
        printf("%-10s%10s%18s%18s%18s%12s\n", "# Size", "Library", "Alone (us)", "Arithmetic (us)",
               "Together (us)", "Hidden (%)");
}

static void print_row(const struct workload *workloads, const struct overlap *overlaps, int count)
{
    bool json = workloads->options->json;
    if (json)
        printf("%s\n    {\"bytes\": %zu", workloads->size_index > 0 ? "," : "", workloads->size);
    for (int i = 0; i < count; i++) {
        if (json)
            printf(", \"%s\": ", workloads[i].library->key);
        else
            printf("%-10zu%10s", workloads->size, workloads[i].library->name);
        printf(json ? "{\"alone_us\": %.3f, \"arithmetic_us\": %.3f, \"together_us\": %.3f, "
                      "\"hidden_percent\": %.1f}"
                    : "%18.1f%18.1f%18.1f%12.1f\n",
               overlaps[i].alone * 1e6, overlaps[i].arithmetic * 1e6, overlaps[i].together * 1e6,
               overlaps[i].hidden * 100);
    }
    if (json)
        printf("}");
}

void run_overlap(const struct options *options)
{
    workload_check_options(options);
    library_start();
    struct workload workloads[2];
    int count = options->versus_mpi ? 2 : 1;
    workload_create(&workloads[0], options, &convoy_library, options->dtype, NULL);
    if (options->versus_mpi)
        workload_create(&workloads[1], options, &mpi_library, options->dtype, workloads);
    bool prints = workloads->rank == 0;
    for (int size = 0; size < options->size_count; size++) {
        struct overlap overlaps[2];
        for (int i = 0; i < count; i++)
            overlaps[i] = measure(&workloads[i], size);
        if (prints && size == 0)
            print_start(workloads);
        if (prints)
            print_row(workloads, overlaps, count);
    }
    if (prints && options->json)
        printf("\n  ]\n}\n");
    for (int i = 0; i < count; i++)
        workload_destroy(&workloads[i]);
    library_stop();
}
