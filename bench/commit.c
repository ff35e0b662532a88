/* commit: what being able to recover costs while nothing goes wrong. */
#include "bench.h"
#include "library.h"

#include <stdio.h>
#include <time.h>

enum { DEFAULT_ITERATIONS = 10000 };

static void commit_repeatedly(convoy_group *world, int count)
{
    for (int i = 0; i < count; i++) {
        convoy_verdict verdict;
        require(convoy_commit(world, true, &verdict));
        if (!verdict.committed || verdict.entered || verdict.removed)
            quit(1, "a commit was refused or changed the membership");
    }
}

static void allreduce_repeatedly(convoy_group *world, int count)
{
    double one = 1, sum = 0;
    convoy_tensor in = convoy_vector(&one, CONVOY_FLOAT64, 1);
    convoy_tensor out = convoy_vector(&sum, CONVOY_FLOAT64, 1);
    for (int i = 0; i < count; i++)
        require(convoy_allreduce(world, &in, &out, CONVOY_SUM, NULL));
    if (count > 0 && sum != convoy_size(world))
        quit(1, "%d ones added up to %g", convoy_size(world), sum);
}

/* Microseconds for one call. */
static double time_round(const struct options *options, convoy_group *world,
                         void (*repeat)(convoy_group *, int))
{
    int iterations = options->iterations > 0 ? options->iterations : DEFAULT_ITERATIONS;
    repeat(world, options->warmup >= 0 ? options->warmup : iterations / 10 + 1);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    repeat(world, iterations);
    return mean_over_ranks((now() - start) / iterations * 1e6);
}

/* Percent of a core that all of the process's threads use while it calls nothing. */
static double idle_share(const struct options *options)
{
    double start = now();
    clock_t before = clock();
    sleep_seconds(options->idle_ms / 1e3);
    double used = (double)(clock() - before) / CLOCKS_PER_SEC;
    return max_over_ranks(100 * used / (now() - start));
}

void run_commit(const struct options *options)
{
    convoy_group *world = library_start();
    double commits[MAX_SAMPLES], allreduces[MAX_SAMPLES];
    int rounds = 0;
    for (double start = now(); wants_another_round(options, rounds, start); rounds++) {
        allreduces[rounds] = time_round(options, world, allreduce_repeatedly);
        commits[rounds] = time_round(options, world, commit_repeatedly);
    }
    double commit = median(commits, rounds);
    double allreduce = median(allreduces, rounds);
    double idle = idle_share(options);

    if (convoy_rank(world) == 0) {
        print_heading(options, convoy_size(world), library_path());
        printf(options->json ? "  \"commit_us\": %.4f,\n"
                               "  \"allreduce_us\": %.4f,\n"
                               "  \"allreduces_per_commit\": %.3f,\n"
                               "  \"idle_cpu_percent\": %.4f\n}\n"
                             : "Commit with no change (us)  %10.3f\n"
                               "8-byte allreduce (us)       %10.3f\n"
                               "Allreduces per commit       %10.2f\n"
                               "Idle member (%% of a core)   %10.3f\n",
               commit, allreduce, commit / allreduce, idle);
    }
    library_stop();
}
