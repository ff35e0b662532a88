/* The conformance suite: checks the promises of convoy.h and convoy_mpi.h among real processes.
 * This file chooses the cases and runs them. */
#include "suite.h"

#include <convoy_mpi.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static const char usage[] =
    "usage: mpirun -n RANKS conformance [OPTION...] [PREFIX...]\n"
    "Runs the cases that suit RANKS and whose names start with a PREFIX; by default, all but\n"
    "heavy.*. CONVOY_PATHS chooses the one path to test; for mpi it is mpi,tcp, since joiners\n"
    "never get mpi.\n"
    "  --gpu                 put most tensors in CUDA memory, on any device\n"
    "  --own-gpu             put all on one device for each rank, so that windows serve\n"
    "  --list                print the names of all cases\n"
    "  --seed NUMBER         repeat a run\n"
    "  --thread-level LEVEL  of MPI: single, funneled (default), serialized or multiple\n"
    "  --watchdog SECONDS    after which a case counts as hanging (default 60)\n";

static const struct test_case *const tables[] = {
    send_cases,         request_cases,   cancel_cases,  message_cases, pressure_cases,
    thread_cases,       allreduce_cases, parts_cases,   list_cases,    scan_cases,
    displacement_cases, porting_cases,   layer_cases,   counter_cases, collective_cases,
    mismatch_cases,     group_cases,     commit_cases,  join_cases,    init_cases,
    setting_cases,      argument_cases,  process_cases, plan_cases,    heavy_cases,
};

struct options {
    uint64_t seed;
    int thread_level, watchdog;
    bool list, gpu, own_gpu;
    char **prefixes;
};

_Noreturn static void refuse(const char *what, const char *text)
{
    fprintf(stderr, "conformance: %s: %s\n%s", what, text, usage);
    exit(2);
}

static uint64_t parse_number(const char *text, uint64_t most)
{
    char *end;
    uint64_t number = strtoull(text, &end, 10);
    if (end == text || *end || number > most)
        refuse("not a number in range", text);
    return number;
}

static int parse_thread_level(const char *text)
{
    static const char *const names[] = {"single", "funneled", "serialized", "multiple"};
    static const int levels[] = {MPI_THREAD_SINGLE, MPI_THREAD_FUNNELED, MPI_THREAD_SERIALIZED,
                                 MPI_THREAD_MULTIPLE};
    for (size_t i = 0; i < LENGTH(names); i++)
        if (strcmp(text, names[i]) == 0)
            return levels[i];
    refuse("no such thread level", text);
}

static bool starts_with(const char *name, const char *prefix)
{
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

static bool names_a_case(const char *prefix)
{
    for (size_t i = 0; i < LENGTH(tables); i++)
        for (const struct test_case *test = tables[i]; test->name; test++)
            if (starts_with(test->name, prefix))
                return true;
    return false;
}

static struct options parse_options(int argc, char **argv)
{
    static const struct option known[] = {{"list", no_argument, NULL, 'l'},
                                          {"gpu", no_argument, NULL, 'g'},
                                          {"seed", required_argument, NULL, 's'},
                                          {"thread-level", required_argument, NULL, 't'},
                                          {"watchdog", required_argument, NULL, 'w'},
                                          {"own-gpu", no_argument, NULL, 'o'},
                                          {0}};
    struct options options = {derive((uint64_t)now_us(), (uint64_t)getpid()) % 1000000000,
                              MPI_THREAD_FUNNELED, .watchdog = 60};
    for (int letter; (letter = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        if (letter == 'l')
            options.list = true;
        else if (letter == 'g')
            options.gpu = true;
        else if (letter == 'o')
            options.gpu = options.own_gpu = true;
        else if (letter == 's')
            options.seed = parse_number(optarg, UINT64_MAX);
        else if (letter == 't')
            options.thread_level = parse_thread_level(optarg);
        else if (letter == 'w')
            options.watchdog = (int)parse_number(optarg, INT_MAX);
        else
            refuse("bad option", argv[optind - 1]);
    }
    options.prefixes = argv + optind;
    for (char **prefix = options.prefixes; *prefix; prefix++)
        if (!names_a_case(*prefix))
            refuse("no such case", *prefix);
    return options;
}

static bool is_chosen(const struct test_case *test, const struct options *options, int ranks)
{
    if (ranks < test->least_ranks || ranks > test->most_ranks)
        return false;
    for (char **prefix = options->prefixes; *prefix; prefix++)
        if (starts_with(test->name, *prefix))
            return true;
    return !*options->prefixes && !starts_with(test->name, "heavy.");
}

/* Points stdout at an empty file, which the library must leave empty. Returns the real one. */
static int divert_stdout(void)
{
    int real = dup(STDOUT_FILENO), trap = memfd_create("stdout", 0);
    EXPECT(real >= 0 && trap >= 0 && dup2(trap, STDOUT_FILENO) >= 0);
    close(trap);
    return real;
}

static void expect_silent_stdout(void)
{
    char text[512] = "";
    fflush(stdout);
    if (pread(STDOUT_FILENO, text, sizeof text - 1, 0) != 0)
        FAIL("something wrote to stdout: %s", text);
}

/* A case's draws depend on the seed and its name alone, so it can be repeated by itself. */
static void run_case(const struct test_case *test, struct job *job, const struct options *options)
{
    begin_case(test->name, job->rank, options->seed, options->watchdog);
    job->seed = options->seed;
    for (const char *letter = test->name; *letter; letter++)
        job->seed = derive(job->seed, (uint64_t)*letter);
    job->common.state = job->seed;
    job->own.state = derive(job->seed, (uint64_t)job->rank);

    test->run(job);

    describe_trial("after its last step");
    side_barrier();
    expect_no_message(job, 0);
    expect_silent_stdout();
    side_barrier();
}

static void run_cases(struct options *options)
{
    struct job job = {0};
    MPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &job.size);
    job.next = (convoy_id)((job.rank + 1) % job.size);
    job.previous = (convoy_id)((job.rank + job.size - 1) % job.size);
    side_broadcast(&options->seed, sizeof options->seed, 0);

    if (options->gpu)
        samples_use_gpus(derive(options->seed, (uint64_t)job.rank),
                         options->own_gpu ? job.rank : -1);
    int report = divert_stdout(), passed = 0;
    job = job_found(&job, NULL, NULL);
    for (size_t i = 0; i < LENGTH(tables); i++) {
        for (const struct test_case *test = tables[i]; test->name; test++) {
            if (!is_chosen(test, options, job.size))
                continue;
            int64_t start = now_us();
            run_case(test, &job, options);
            passed++;
            if (job.rank == 0)
                dprintf(report, "passed %-32s %6" PRId64 " ms\n", test->name,
                        (now_us() - start) / 1000);
        }
    }
    begin_case("end", job.rank, options->seed, options->watchdog);
    job_leave(&job);
    expect_silent_stdout();
    if (passed == 0)
        FAIL("no chosen case runs with %d ranks", job.size);
    if (job.rank == 0)
        dprintf(report, "%d cases passed with seed %" PRIu64 "\n", passed, options->seed);
}

static void print_cases(void)
{
    for (size_t i = 0; i < LENGTH(tables); i++)
        for (const struct test_case *test = tables[i]; test->name; test++)
            printf("%-32s %d to %d ranks\n", test->name, test->least_ranks, test->most_ranks);
}

/* Convoy neither starts MPI nor calls it after its end, which would abort. */
static void expect_mpi_needed(void)
{
    convoy_member *member;
    EXPECT_REFUSED(convoy_init_mpi(MPI_COMM_WORLD, NULL, &member), "MPI_Init");
}

int main(int argc, char **argv)
{
    struct options options = parse_options(argc, argv);
    if (options.list) {
        print_cases();
        return 0;
    }
    int provided;
    begin_case("start", -1, options.seed, options.watchdog);
    expect_mpi_needed();
    MPI_Init_thread(&argc, &argv, options.thread_level, &provided);
    EXPECT(provided >= options.thread_level);
    run_cases(&options);
    EXPECT_EQUAL(MPI_Finalize(), MPI_SUCCESS);
    expect_mpi_needed();
    return 0;
}
