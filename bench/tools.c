/* Clocks, statistics, fatal errors and the heading that every mode prints. */
#include "bench.h"

#include <errno.h>
#include <mpi.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Raised when a JSON field goes away or changes its meaning. */
enum { JSON_FORMAT_VERSION = 1 };

void quit(int status, const char *format, ...)
{
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "convoy-bench: %s\n", line);
    exit(status);
}

void *allocate(size_t bytes)
{
    void *memory = malloc(bytes ? bytes : 1);
    if (!memory)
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

void print_heading(const struct options *options, const char *title, int ranks, const char *path)
{
    char mpi[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    MPI_Get_library_version(mpi, &length);
    /* Keeps the name and number, and nothing that JSON would need escaped. */
    mpi[strcspn(mpi, ",\"\\\t\r\n")] = '\0';

    if (options->json) {
        printf("{\n  \"format_version\": %d,\n  \"benchmark\": \"%s\",\n", JSON_FORMAT_VERSION,
               options->mode_name);
        printf("  \"convoy\": \"%s\",\n  \"mpi\": \"%s\",\n  \"ranks\": %d,\n", convoy_version(),
               mpi, ranks);
        printf(path ? "  \"path\": \"%s\",\n" : "  \"path\": %s,\n", path ? path : "null");
        return;
    }
    printf("# Convoy %s Test v%s\n# Ranks: %d, path: %s", title, convoy_version(), ranks,
           path ? path : "none");
    if (options->versus_mpi)
        printf(", against %s", mpi);
    printf("\n");
}
