/* What the parts of convoy-bench share: its options, its modes, and small tools for measuring. */
#ifndef BENCH_H
#define BENCH_H

#include <convoy.h>
#include <stdnoreturn.h>

enum {
    MAX_SIZES = 128,
    MAX_WINDOW = 1024,
    MAX_POSTED = 32000, /* each has a tag of its own, and MPI promises only 32,767 */
    MAX_SAMPLES = 1000,
    MAX_TAILS = 5,
    EXIT_USAGE = 2,
};

/* The options that a mode has a use for. */
enum {
    TAKES_SIZES = 1 << 0,
    TAKES_DTYPE = 1 << 1,
    TAKES_MEMORY = 1 << 2, /* --rewrite, --alloc, --accelerator */
    TAKES_PLACEMENTS = 1 << 3,
    TAKES_IN_PLACE = 1 << 4,
    TAKES_WINDOW = 1 << 5,
    TAKES_ROUNDS = 1 << 6,
    TAKES_ROUND_TIME = 1 << 7,
    TAKES_IDLE = 1 << 8,
    TAKES_FAULTS = 1 << 9,
    TAKES_VERSUS_MPI = 1 << 10,
    TAKES_VERSUS_DTYPE = 1 << 11,
    TAKES_VERSUS_NCCL = 1 << 12,
    TAKES_CHECKS = 1 << 13, /* --tail-lat, --validation */
    TAKES_FULL = 1 << 14,
    TAKES_PAIRS = 1 << 15,
    TAKES_UNEVEN = 1 << 16,
};

struct options;

struct mode {
    const char *name, *title;
    void (*run)(const struct options *options);
    const struct work *work; /* what a sweep times */
    const char *sizes;       /* by default, as for --sizes; NULL is -m 1:4M */
    convoy_dtype dtype;      /* by default */
    unsigned takes;
    bool launches;                    /* it starts its own processes, and runs without mpirun */
    const char *osu_name, *nccl_name; /* either may be NULL */
};

/* Ends with an entry that has no name. */
extern const struct mode modes[];

struct options {
    const struct mode *mode;
    size_t sizes[MAX_SIZES]; /* bytes, or for matching, receives */
    int size_count;
    int iterations, warmup, rounds; /* negative: chosen by time */
    int round_ms, window, trials, idle_ms, peer_timeout_ms;
    convoy_dtype dtype, versus_dtype; /* the second may be 0 */
    char placements[3];               /* H, D or M for ranks 0 and 1; empty without a GPU */
    bool json, versus_mpi, versus_nccl, rewrite, in_place, library_memory;
    bool uneven;
    int pairs;                          /* 0 for as many as there can be */
    const char *size_range, *size_list; /* as given; they are read once the dtype is known */

    /* OSU's. */
    bool as_osu; /* the table has its columns */
    bool full, validates_each, shows_rate;
    int tails[MAX_TAILS], tail_count; /* percentiles */
    unsigned osu_types;               /* a bit for each that is yet to run */
    const char *osu_type;             /* the present one, or NULL */

    double launched; /* the time before MPI_Init */
};

/* These exit after --help or on a bad argument. argv[0] is the mode's name. */
struct options parse_options(const struct mode *mode, int argc, char **argv);
int parse_number(const char *flag, int least, int most); /* from optarg */
noreturn void show_help(void);

/* Moves on to the next dtype of -T, and its sizes. False if there is none. */
bool options_next_type(struct options *options);

/* Reads one size and moves *text past it. */
bool scan_size(const char **text, size_t *bytes);

/* All of a run, from its arguments on. */
void run_nccl_test(const struct mode *mode, int argc, char **argv);

/* All but the last run under mpirun, with MPI initialised. */
void run_sweep(const struct options *options);
void run_overlap(const struct options *options);
void run_commit(const struct options *options);
void run_init(const struct options *options);
void run_recover(const struct options *options);

/* Prints one line and exits with `status`. Under mpirun that ends the other ranks too. */
__attribute__((format(printf, 2, 3))) noreturn void quit(int status, const char *format, ...);

/* Quits with Convoy's own explanation. */
static inline void require(convoy_status status)
{
    if (status != CONVOY_OK)
        quit(1, "%s", convoy_last_error());
}

/* For free. It starts a page, as in the OSU benchmarks, and every page is resident. */
void *allocate(size_t bytes);

/* Seconds on a clock that all processes of a host share. */
double now(void);
void sleep_seconds(double seconds);

/* Sorts `samples`, so that the least and the greatest can be read off as well. */
double median(double *samples, int count);

/* The least sample that so many percent do not exceed; `from_top`, the greatest that they reach. It
 * sorts them. */
double percentile(double *samples, size_t count, int percent, bool from_top);

/* Collective over MPI_COMM_WORLD. */
double mean_over_ranks(double value);
double max_over_ranks(double value);

/* Collective. Whether to run another round after `done`, the first of which began at `start`. */
bool wants_another_round(const struct options *options, int done, double start);

/* Starts the output: the title of a table, or the opening brace and common fields of the JSON.
 * `path` may be NULL. */
void print_heading(const struct options *options, int ranks, const char *path);

#endif
