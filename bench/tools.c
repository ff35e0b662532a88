/* Clocks, statistics, fatal errors and the heading that every mode prints. */
#include "bench.h"

#include <errno.h>
#include <mpi.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Raised when a JSON field goes away or changes its meaning. */
enum { JSON_FORMAT_VERSION = 2 };

/* Unless -r is given, slow rounds are fewer. */
enum { FEWEST_ROUNDS = 3, USUAL_ROUNDS = 9, PATIENCE_IN_ROUND_TIMES = 100 };

void quit(int status, const char *format, ...)
{
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "convoy-bench: %s\n", line);
    /* The job may be running, and exit handlers would tear its libraries down under it. */
    fflush(stdout);
    _Exit(status);
}

void *allocate(size_t bytes)
{
    void *memory;
    if (posix_memalign(&memory, (size_t)sysconf(_SC_PAGESIZE), bytes ? bytes : 1) != 0)
        quit(1, "cannot allocate %zu bytes", bytes);
    /* Not zeros, for which the compiler would call calloc and touch nothing. */
    return memset(memory, 0xff, bytes);
}

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

void sleep_seconds(double seconds)
{
    struct timespec left = {.tv_sec = (time_t)seconds};
    left.tv_nsec = (long)((seconds - (double)left.tv_sec) * 1e9);
    while (nanosleep(&left, &left) != 0 && errno == EINTR)
        continue;
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double median(double *samples, int count)
{
    qsort(samples, (size_t)count, sizeof *samples, ascending);
    return (samples[(count - 1) / 2] + samples[count / 2]) / 2;
}

double percentile(double *samples, size_t count, int percent, bool from_top)
{
    qsort(samples, count, sizeof *samples, ascending);
    size_t rank = (count * (size_t)percent + 99) / 100;
    return samples[from_top ? count - rank : rank - 1];
}

double mean_over_ranks(double value)
{
    int ranks;
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return value / ranks;
}

double max_over_ranks(double value)
{
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
}

bool wants_another_round(const struct options *options, int done, double start)
{
    if (options->rounds > 0)
        return done < options->rounds;
    double patience = PATIENCE_IN_ROUND_TIMES * options->round_ms / 1e3;
    return done < FEWEST_ROUNDS ||
           (done < USUAL_ROUNDS && max_over_ranks(now() - start) < patience);
}

void print_heading(const struct options *options, int ranks, const char *path)
{
    char mpi[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    MPI_Get_library_version(mpi, &length);
    /* Keeps the name and number, and nothing that JSON would need escaped. */
    mpi[strcspn(mpi, ",\"\\\r\n")] = '\0';
    for (char *tab = mpi; (tab = strchr(tab, '\t'));)
        *tab = ' ';

    if (options->json) {
        printf("{\n  \"format_version\": %d,\n  \"benchmark\": \"%s\",\n", JSON_FORMAT_VERSION,
               options->mode->name);
        printf("  \"convoy\": \"%s\",\n  \"mpi\": \"%s\",\n  \"ranks\": %d,\n", convoy_version(),
               mpi, ranks);
        printf(path ? "  \"path\": \"%s\",\n" : "  \"path\": %s,\n", path ? path : "null");
        return;
    }
    printf("# Convoy %s Test v%s\n# Ranks: %d, path: %s", options->mode->title, convoy_version(),
           ranks, path ? path : "none");
    if (options->versus_mpi)
        printf(", against %s", mpi);
    printf("\n");
}
