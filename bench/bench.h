/* What the parts of convoy-bench share: its options, its modes, and small tools for measuring. */
#ifndef BENCH_H
#define BENCH_H

#include <convoy.h>
#include <stdnoreturn.h>

enum { MAX_SIZES = 64, MAX_WINDOW = 1024, MAX_SAMPLES = 1000, EXIT_USAGE = 2 };

enum mode {
    MODE_LATENCY,
    MODE_BW,
    MODE_BIBW,
    MODE_ALLREDUCE,
    MODE_COMMIT,
    MODE_INIT,
    MODE_RECOVER
};

struct options {
    enum mode mode;
    const char *mode_name;
    size_t sizes[MAX_SIZES]; /* bytes */
    int size_count;
    int iterations, warmup; /* negative: chosen by size */
    int rounds, window, trials, idle_ms, peer_timeout_ms;
    convoy_dtype dtype;
    char placements[3]; /* H, D or M for ranks 0 and 1; empty without a GPU */
    bool json, versus_mpi, rewrite;
};

/* Exits after --help or on a bad argument. */
struct options parse_options(int argc, char **argv);

/* The modes. The first three run under mpirun, with MPI initialised. */
void run_sweep(const struct options *options);
void run_commit(const struct options *options);
void run_init(const struct options *options, double launched); /* the time before MPI_Init */
void run_recover(const struct options *options);

/* Prints one line and exits with `status`. Under mpirun that ends the other ranks too. */
__attribute__((format(printf, 2, 3))) noreturn void quit(int status, const char *format, ...);

/* Quits with Convoy's own explanation. */
static inline void require(convoy_status status)
{
    if (status != CONVOY_OK)
        quit(1, "%s", convoy_last_error());
}

/* From malloc, with every page resident. */
void *allocate(size_t bytes);

/* Seconds on a clock that all processes of a host share. */
double now(void);
void sleep_seconds(double seconds);

/* Sorts `samples`, so that the least and the greatest can be read off as well. */
double median(double *samples, int count);

/* Collective over MPI_COMM_WORLD. */
double mean_over_ranks(double value);
double max_over_ranks(double value);

/* Starts the output: the title of a table, or the opening brace and common fields of the JSON.
 * `path` may be NULL. */
void print_heading(const struct options *options, const char *title, int ranks, const char *path);

#endif
