/* Chooses cases from the command line, runs each in namespaces of its own, and reports on them. */
#include "rig.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <getopt.h>
#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_JOBS = 64, MAX_LOG_LINES = 400 };

static const char usage[] =
    "usage: %s [--seed N] [--repeat N] [--jobs N] [--verbose] [--list] [PATTERN...]\n"
    "Runs the cases whose NAME or NAME/FABRIC matches a shell pattern; all, if none is given.\n"
    "  --seed N    chooses victims and moments (default: a new one each run)\n"
    "  --repeat N  runs every case with N consecutive seeds\n"
    "  --jobs N    cases at a time (default 6)\n"
    "  --verbose   shows the time and output of cases that pass, too\n";

typedef struct {
    pid_t pid; /* 0 if the slot is free */
    int log;
    char name[128];
    uint64_t seed;
    double start;
} job;

static struct {
    uint64_t seed, repeat, job_limit;
    bool verbose, list;
    char **patterns;
    job jobs[MAX_JOBS];
    uint64_t running, chosen, failed;
} runner = {.repeat = 1, .job_limit = 6};

static void must(bool worked, const char *what)
{
    if (!worked)
        rig_fail("cannot %s: %s", what, strerror(errno));
}

const char *rig_fabric_name(rig_fabric fabric)
{
    static const char *const names[] = {
        [RIG_SHM] = "shm", [RIG_TCP] = "tcp", [RIG_HOSTS] = "hosts", [RIG_RDMA] = "rdma"};
    return names[fabric];
}

static _Noreturn void direct(const rig_case *chosen, rig_fabric fabric, uint64_t seed)
{
    must(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0, "tie the case to its runner");
    int network = fabric == RIG_RDMA ? 0 : CLONE_NEWNET;
    must(unshare(network | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWNS) == 0, "make namespaces");
    must(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0, "make mounts private");
    must(mount("proc", "/proc", "proc", 0, NULL) == 0, "mount /proc");
    must(!network || mount("sysfs", "/sys", "sysfs", 0, NULL) == 0, "mount /sys");
    must(mount("tmpfs", "/dev/shm", "tmpfs", 0, NULL) == 0, "mount /dev/shm");
    must(mount("tmpfs", RIG_SCRATCH, "tmpfs", 0, NULL) == 0, "mount " RIG_SCRATCH);
    rig_begin(fabric, seed);
    rig_shell(RIG_NO_HOST, "ip link set lo up");
    chosen->direct();
    rig_finish();
    (void)fflush(NULL);
    _exit(0);
}

static bool passed(pid_t pid)
{
    int status = 0;
    return waitpid(pid, &status, 0) == pid && status == 0;
}

/* A negative `log` leaves the output where it is. */
static pid_t start(const rig_case *chosen, rig_fabric fabric, uint64_t seed, int log)
{
    (void)fflush(NULL);
    pid_t pid = fork();
    must(pid >= 0, "fork");
    if (pid > 0)
        return pid;

    must(log < 0 || (dup2(log, STDOUT_FILENO) >= 0 && dup2(log, STDERR_FILENO) >= 0), "log");
    must(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0, "tie the case to its runner");
    must(unshare(CLONE_NEWPID) == 0, "make namespaces (run as root, or under scripts/isolated)");
    pid_t director = fork();
    must(director >= 0, "fork");
    if (director == 0)
        direct(chosen, fabric, seed);
    _exit(passed(director) ? 0 : 1);
}

bool rig_run(const rig_case *chosen, rig_fabric fabric, uint64_t seed)
{
    return passed(start(chosen, fabric, seed, -1));
}

uint64_t rig_fresh_seed(void)
{
    return rig_mix((uint64_t)(rig_seconds() * 1e9)) % 1000000000;
}

uint64_t rig_parse_number(const char *option, const char *text)
{
    char *end = NULL;
    errno = 0;
    uint64_t value = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)text[0]) || *end != '\0' || errno != 0) {
        (void)fprintf(stderr, "%s needs a whole number, not \"%s\"\n", option, text);
        exit(2);
    }
    return value;
}

/* The end of a log is where the failure is. */
static void show_log(FILE *log)
{
    char *line = NULL;
    size_t capacity = 0;
    long lines = 0;
    for (rewind(log); getline(&line, &capacity, log) > 0;)
        lines++;
    for (rewind(log); getline(&line, &capacity, log) > 0;)
        if (lines-- <= MAX_LOG_LINES || runner.verbose)
            printf("# %.*s\n", (int)strcspn(line, "\n"), line);
    free(line);
}

static void collect_one(void)
{
    int status = 0;
    pid_t pid = wait(&status);
    must(pid > 0, "wait for a case");
    for (job *ended = runner.jobs; ended < runner.jobs + MAX_JOBS; ended++) {
        if (ended->pid != pid)
            continue;
        printf("%s %s\n", status == 0 ? "ok" : "not ok", ended->name);
        FILE *log = fdopen(ended->log, "r");
        must(log != NULL, "read a case's log");
        if (status != 0 || runner.verbose) {
            show_log(log);
            printf("# took %.1f s; to run it again: %s --seed %" PRIu64 " %s\n",
                   rig_seconds() - ended->start, program_invocation_name, ended->seed, ended->name);
        }
        (void)fclose(log);
        (void)fflush(stdout);
        runner.failed += status != 0;
        runner.running--;
        ended->pid = 0;
    }
}

static bool is_chosen(const char *name, const char *full_name)
{
    for (char **pattern = runner.patterns; *pattern != NULL; pattern++)
        if (fnmatch(*pattern, name, 0) == 0 || fnmatch(*pattern, full_name, 0) == 0)
            return true;
    return runner.patterns[0] == NULL;
}

static bool runs_on(const rig_case *candidate, rig_fabric fabric)
{
    const char *isolation = getenv("ISOLATION");
    bool in_guest = isolation && strcmp(isolation, "guest") == 0;
    return candidate->fabrics & fabric && in_guest == (fabric == RIG_RDMA);
}

static void consider(const rig_case *candidate, rig_fabric fabric, uint64_t seed)
{
    job next = {.seed = seed};
    (void)snprintf(next.name, sizeof next.name, "%s/%s", candidate->name, rig_fabric_name(fabric));
    if (!runs_on(candidate, fabric) || !is_chosen(candidate->name, next.name))
        return;
    runner.chosen++;
    if (runner.list) {
        puts(next.name);
        return;
    }

    while (runner.running == runner.job_limit)
        collect_one();
    next.log = memfd_create("log", MFD_CLOEXEC);
    must(next.log >= 0 && fcntl(next.log, F_SETFL, O_APPEND) == 0, "make a log");
    next.start = rig_seconds();
    next.pid = start(candidate, fabric, seed, next.log);
    job *slot = runner.jobs;
    while (slot->pid != 0)
        slot++;
    *slot = next;
    runner.running++;
}

static bool parse_options(int argc, char **argv)
{
    static const struct option options[] = {
        {"seed", required_argument, NULL, 's'}, {"repeat", required_argument, NULL, 'r'},
        {"jobs", required_argument, NULL, 'j'}, {"verbose", no_argument, NULL, 'v'},
        {"list", no_argument, NULL, 'l'},       {0},
    };
    runner.seed = rig_fresh_seed();
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (option == 's')
            runner.seed = rig_parse_number("--seed", optarg);
        else if (option == 'r')
            runner.repeat = rig_parse_number("--repeat", optarg);
        else if (option == 'j')
            runner.job_limit = rig_parse_number("--jobs", optarg);
        else if (option == 'v')
            runner.verbose = true;
        else if (option == 'l')
            runner.list = true;
        else
            return false;
    }
    runner.patterns = argv + optind;
    return runner.repeat > 0 && runner.job_limit > 0 && runner.job_limit <= MAX_JOBS;
}

int rig_main(int argc, char **argv, const rig_case *const *tables)
{
    if (!parse_options(argc, argv)) {
        (void)fprintf(stderr, usage, argv[0]);
        return 2;
    }
    for (uint64_t round = 0; round < runner.repeat; round++)
        for (const rig_case *const *table = tables; *table != NULL; table++)
            for (const rig_case *candidate = *table; candidate->name != NULL; candidate++)
                for (unsigned fabric = RIG_SHM; fabric <= RIG_RDMA; fabric *= 2)
                    consider(candidate, (rig_fabric)fabric, runner.seed + round);
    while (runner.running > 0)
        collect_one();
    if (runner.chosen == 0) {
        (void)fprintf(stderr, "no case matches; --list shows them\n");
        return 2;
    }
    return runner.failed == 0 ? 0 : 1;
}
