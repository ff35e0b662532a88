/* recover: starts a job of four, kills, freezes and replaces its members, and times the rest. */
#include "recover.h"

#include "bench.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

enum { NOBODY = -1, PATIENCE_SECONDS = 30 };

struct series {
    const char *key, *label;
    int count;
    double milliseconds[2 * MAX_SAMPLES];
};

struct supervisor {
    const struct options *options;
    struct board *board;
    char board_path[64], program[PATH_MAX], path[8];
    struct series kill, stop, join, join_step, ulfm;
};

static void record(struct series *series, double seconds)
{
    series->milliseconds[series->count++] = seconds * 1e3;
}

static void create_board(struct supervisor *supervisor)
{
    int file = memfd_create("convoy-bench", MFD_CLOEXEC);
    uint64_t secret[2];
    if (file < 0 || ftruncate(file, sizeof(struct board)) != 0 ||
        readlink("/proc/self/exe", supervisor->program, sizeof supervisor->program - 1) < 0 ||
        getrandom(secret, sizeof secret, 0) != sizeof secret)
        quit(1, "cannot prepare the job: %s", strerror(errno));
    snprintf(supervisor->board_path, sizeof supervisor->board_path, "/proc/%d/fd/%d", getpid(),
             file);
    struct board *board = supervisor->board = board_map(supervisor->board_path);
    snprintf(board->secret, sizeof board->secret, "%016llx%016llx", (unsigned long long)secret[0],
             (unsigned long long)secret[1]);
    snprintf(board->peer_timeout, sizeof board->peer_timeout, "%dms",
             supervisor->options->peer_timeout_ms);
}

/* The child gets `orphan_signal` should this process end first. */
static pid_t spawn(char *const *arguments, int orphan_signal)
{
    pid_t pid = fork();
    if (pid < 0)
        quit(1, "cannot fork: %s", strerror(errno));
    if (pid > 0)
        return pid;
    prctl(PR_SET_PDEATHSIG, orphan_signal);
    dup2(STDERR_FILENO, STDOUT_FILENO); /* only results go to stdout */
    execvp(arguments[0], arguments);
    quit(1, "cannot run %s: %s", arguments[0], strerror(errno));
}

/* Waits until the first `seats` members, but for `absent`, have finished a step without it. */
static void await_step(const struct supervisor *supervisor, int seats, int absent)
{
    int size = absent == NOBODY ? seats : seats - 1;
    double deadline = now() + PATIENCE_SECONDS + supervisor->options->peer_timeout_ms / 1e3;
    for (int i = 0; i < seats; i++) {
        const struct seat *seat = &supervisor->board->seats[i];
        while (i != absent && seat->committed_size != size) {
            siginfo_t child = {0};
            waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT);
            if (child.si_pid &&
                (absent == NOBODY || child.si_pid != supervisor->board->seats[absent].pid))
                quit(1, "process %d ended unasked", child.si_pid);
            if (now() > deadline)
                quit(1, "process %d finished no step with %d ranks in time", seat->pid, size);
            /* Members note their own times, so polling seldom costs no precision. */
            sleep_seconds(0.01);
        }
    }
}

static void start_member(struct supervisor *supervisor, int index, int sponsor)
{
    struct seat *seats = supervisor->board->seats;
    memset(&seats[index], 0, sizeof *seats);
    char number[16];
    snprintf(number, sizeof number, "%d", index);
    char *arguments[] = {supervisor->program,
                         MEMBER_COMMAND,
                         supervisor->board_path,
                         number,
                         sponsor == NOBODY ? NULL : seats[sponsor].address,
                         NULL};
    seats[index].pid = spawn(arguments, SIGKILL);
}

/* Returns the seconds from the signal until the last survivor has finished an allreduce. */
static double strike(const struct supervisor *supervisor, int victim, int signal)
{
    const struct seat *seats = supervisor->board->seats;
    /* A random delay, so that faults fall anywhere in a step and between two heartbeats. */
    double spread = signal == SIGSTOP ? supervisor->options->peer_timeout_ms / 4e3 : 0.02;
    sleep_seconds(0.02 + drand48() * spread);
    double start = now(), end = start;
    if (kill(seats[victim].pid, signal) != 0)
        quit(1, "cannot signal process %d: %s", seats[victim].pid, strerror(errno));
    await_step(supervisor, SEATS, victim);
    for (int i = 0; i < SEATS; i++)
        if (i != victim)
            end = fmax(end, seats[i].size_since);
    return end - start;
}

static void replace(struct supervisor *supervisor, int victim)
{
    struct seat *seats = supervisor->board->seats;
    kill(seats[victim].pid, SIGKILL);
    waitpid(seats[victim].pid, NULL, 0);
    sleep_seconds(0.02);

    for (int i = 0; i < SEATS; i++)
        seats[i].longest_step = 0;
    start_member(supervisor, victim, (victim + 1) % SEATS);
    await_step(supervisor, SEATS, NOBODY);
    double joining_steps = 0, longest_step = 0;
    for (int i = 0; i < SEATS; i++) {
        if (i == victim)
            continue;
        joining_steps = fmax(joining_steps, seats[i].joining_steps);
        longest_step = fmax(longest_step, seats[i].longest_step);
    }
    record(&supervisor->join, joining_steps);
    record(&supervisor->join_step, longest_step);
}

static int seat_of_rank(const struct board *board, int rank)
{
    for (int i = 0; i < SEATS; i++)
        if (board->seats[i].rank == rank)
            return i;
    quit(1, "no member has rank %d", rank);
}

static void measure_convoy(struct supervisor *supervisor)
{
    struct board *board = supervisor->board;
    for (int i = 0; i < SEATS; i++) {
        start_member(supervisor, i, i == 0 ? NOBODY : 0);
        await_step(supervisor, i + 1, NOBODY);
    }
    memcpy(supervisor->path, board->seats[0].path, sizeof supervisor->path);

    int trials = supervisor->options->trials;
    for (int trial = 0; trial < 2 * trials; trial++) {
        bool freeze = trial >= trials;
        int victim = seat_of_rank(board, trial % SEATS);
        record(freeze ? &supervisor->stop : &supervisor->kill,
               strike(supervisor, victim, freeze ? SIGSTOP : SIGKILL));
        replace(supervisor, victim);
    }

    board->stop = true;
    for (int i = 0; i < SEATS; i++) {
        int status;
        if (waitpid(board->seats[i].pid, &status, 0) < 0 || status != 0)
            quit(1, "process %d did not leave cleanly", board->seats[i].pid);
    }
}

/* A shrunk MPI job does not grow again here, so each trial is a job of its own. */
static void measure_ulfm(struct supervisor *supervisor)
{
    struct board *board = supervisor->board;
    char *mpirun = getenv("MPIRUN"), ranks[16];
    snprintf(ranks, sizeof ranks, "%d", SEATS);
    char *arguments[] = {mpirun ? mpirun : "mpirun",
                         "--with-ft",
                         "ulfm",
                         "--map-by",
                         ":OVERSUBSCRIBE",
                         "--bind-to",
                         "none",
                         "-n",
                         ranks,
                         supervisor->program,
                         ULFM_COMMAND,
                         supervisor->board_path,
                         NULL};
    for (int trial = 0; trial < supervisor->options->trials; trial++) {
        memset(board->seats, 0, sizeof board->seats);
        board->stop = false;
        pid_t launcher = spawn(arguments, SIGTERM);
        await_step(supervisor, SEATS, NOBODY);
        record(&supervisor->ulfm, strike(supervisor, trial % SEATS, SIGKILL));
        board->stop = true;
        waitpid(launcher, NULL, 0);
    }
}

static void print_series(const struct options *options, struct series *series)
{
    if (series->count == 0)
        return;
    double *sorted = series->milliseconds, middle = median(sorted, series->count);
    printf(options->json ? ",\n  \"%s\": {\"trials\": %d, \"median_ms\": %.3f, \"min_ms\": %.3f, "
                           "\"max_ms\": %.3f}"
                         : "%-34s%8d%14.2f%12.2f%12.2f\n",
           options->json ? series->key : series->label, series->count, middle, sorted[0],
           sorted[series->count - 1]);
}

static void print_results(struct supervisor *supervisor)
{
    const struct options *options = supervisor->options;
    print_heading(options, SEATS, supervisor->path[0] ? supervisor->path : NULL);
    if (options->json)
        printf("  \"peer_timeout_ms\": %d", options->peer_timeout_ms);
    else
        printf("# peer_timeout: %d ms\n%-34s%8s%14s%12s%12s\n", options->peer_timeout_ms, "# Event",
               "Trials", "Median (ms)", "Min (ms)", "Max (ms)");
    print_series(options, &supervisor->kill);
    print_series(options, &supervisor->ulfm);
    print_series(options, &supervisor->stop);
    print_series(options, &supervisor->join);
    print_series(options, &supervisor->join_step);
    if (options->json)
        printf("\n}\n");
}

void run_recover(const struct options *options)
{
    if (getenv("PMIX_RANK") || getenv("PMI_RANK"))
        quit(EXIT_USAGE, "recover starts its own processes: run it without mpirun");
    if (options->versus_mpi && !have_ulfm())
        quit(EXIT_USAGE, "recover --vs-mpi needs a build against an MPI with ULFM (Open MPI 5)");
    struct supervisor supervisor = {
        .options = options,
        .kill = {.key = "kill", .label = "SIGKILL to next allreduce"},
        .ulfm = {.key = "mpi_kill", .label = "SIGKILL to next allreduce, ULFM"},
        .stop = {.key = "stop", .label = "SIGSTOP to next allreduce"},
        .join = {.key = "join", .label = "Join: the two steps that admit"},
        .join_step = {.key = "join_longest_step", .label = "Join: longest step meanwhile"},
    };
    create_board(&supervisor);
    measure_convoy(&supervisor);
    if (options->versus_mpi)
        measure_ulfm(&supervisor);
    print_results(&supervisor);
}
