/* The collectives under the names of nccl-tests, with their flags, their sizes, their way of timing
 * and their table. There a size is that of the larger buffer, and calls follow each other without a
 * barrier. */
#include "gpu.h"
#include "workload.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum average { AT_RANK_0, MEAN, LEAST, GREATEST };

static const struct {
    const char *name;
    convoy_dtype dtype;
} types[] = {
    {"int8", CONVOY_INT8},         {"uint8", CONVOY_UINT8},        {"int32", CONVOY_INT32},
    {"uint32", CONVOY_UINT32},     {"int64", CONVOY_INT64},        {"uint64", CONVOY_UINT64},
    {"half", CONVOY_FLOAT16},      {"float", CONVOY_FLOAT32},      {"double", CONVOY_FLOAT64},
    {"bfloat16", CONVOY_BFLOAT16}, {"f8e4m3", CONVOY_FLOAT8_E4M3}, {"f8e5m2", CONVOY_FLOAT8_E5M2}};

struct test {
    struct options options;
    size_t least, most, step, factor;
    const char *type;
    bool checks;
    enum average average;
};

static size_t parse_bytes(const char *flag)
{
    const char *text = optarg;
    size_t bytes;
    if (!scan_size(&text, &bytes) || *text)
        quit(EXIT_USAGE, "--%s takes a size such as 8, 4K or 1G, not '%s'", flag, optarg);
    return bytes;
}

static void parse_type(struct test *test, const char *name)
{
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        if (strcmp(name, types[i].name) == 0) {
            test->type = types[i].name;
            test->options.dtype = types[i].dtype;
            return;
        }
    }
    quit(EXIT_USAGE, "--datatype takes one of nccl-tests' types, such as float or half, not '%s'",
         name);
}

static void apply(struct test *test, int flag)
{
    struct options *options = &test->options;
    if (flag == 'b')
        test->least = parse_bytes("minbytes");
    else if (flag == 'e')
        test->most = parse_bytes("maxbytes");
    else if (flag == 'i')
        test->step = parse_bytes("stepbytes");
    else if (flag == 'f')
        test->factor = (size_t)parse_number("stepfactor", 1, 1 << 20);
    else if (flag == 'n')
        options->iterations = parse_number("iters", 1, INT_MAX);
    else if (flag == 'w')
        options->warmup = parse_number("warmup_iters", 0, INT_MAX);
    else if (flag == 'c')
        test->checks = parse_number("check", 0, INT_MAX) > 0;
    else if (flag == 'a')
        test->average = (enum average)parse_number("average", AT_RANK_0, GREATEST);
    else if (flag == 'g')
        memcpy(options->placements, parse_number("ngpus", 0, 1) ? "DD" : "\0", 2);
    else if (flag == 'd')
        parse_type(test, optarg);
    else if (flag == 't' || flag == 'r' || flag == 'z')
        parse_number(flag == 't'   ? "nthreads"
                     : flag == 'r' ? "root"
                                   : "blocking",
                     flag == 't', flag != 'r');
    else if (flag == 'o' && strcmp(optarg, "sum") != 0)
        quit(EXIT_USAGE, "--op takes only sum, not '%s'", optarg);
    else if (flag == 'h')
        show_help();
    else if (flag != 'o')
        quit(EXIT_USAGE, "try --help");
}

static struct test parse_test(const struct mode *mode, int argc, char **argv)
{
    static const struct option known[] = {{"minbytes", required_argument, NULL, 'b'},
                                          {"maxbytes", required_argument, NULL, 'e'},
                                          {"stepbytes", required_argument, NULL, 'i'},
                                          {"stepfactor", required_argument, NULL, 'f'},
                                          {"iters", required_argument, NULL, 'n'},
                                          {"warmup_iters", required_argument, NULL, 'w'},
                                          {"check", required_argument, NULL, 'c'},
                                          {"average", required_argument, NULL, 'a'},
                                          {"ngpus", required_argument, NULL, 'g'},
                                          {"datatype", required_argument, NULL, 'd'},
                                          {"nthreads", required_argument, NULL, 't'},
                                          {"root", required_argument, NULL, 'r'},
                                          {"blocking", required_argument, NULL, 'z'},
                                          {"op", required_argument, NULL, 'o'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    struct test test = {{.mode = mode, .iterations = 20, .warmup = 1, .placements = "DD"},
                        .least = 32 << 20,
                        .most = 32 << 20,
                        .step = 1 << 20,
                        .checks = true,
                        .average = MEAN};
    parse_type(&test, "float");
    for (int flag;
         (flag = getopt_long(argc, argv, "b:e:i:f:n:w:c:a:g:d:t:r:z:o:h", known, NULL)) != -1;)
        apply(&test, flag);
    if (optind < argc)
        quit(EXIT_USAGE, "unexpected argument '%s'; try --help", argv[optind]);
    if (test.least > test.most)
        quit(EXIT_USAGE, "--minbytes is above --maxbytes");
    return test;
}

static int parts_of(const struct test *test, int ranks)
{
    enum collective collective = test->options.mode->work->collective;
    return collective == ALLREDUCE || collective == REDUCE || collective == BROADCAST ? 1 : ranks;
}

/* The parts of a cut buffer are multiples of 16 bytes. */
static void choose_sizes(struct test *test, int ranks)
{
    struct options *options = &test->options;
    size_t parts = (size_t)parts_of(test, ranks),
           unit = parts > 1 ? 16 : convoy_dtype_size(options->dtype);
    for (size_t bytes = test->least; bytes <= test->most;
         bytes = test->factor > 1 ? bytes * test->factor : bytes + test->step) {
        if (options->size_count == MAX_SIZES)
            quit(EXIT_USAGE, "that makes more than %d sizes; give --stepfactor, and sizes above 0",
                 MAX_SIZES);
        options->sizes[options->size_count++] = bytes / parts / unit * unit;
    }
}

/* Prints one half of a row, and returns its bus bandwidth. A wrong result ends the program. */
static double measure(const struct test *test, struct workload *workload)
{
    double seconds = workload_stream(workload, test->options.warmup, test->options.iterations);
    if (test->checks)
        workload_check_once(workload);
    seconds = test->average == MEAN       ? mean_over_ranks(seconds)
              : test->average == LEAST    ? -max_over_ranks(-seconds)
              : test->average == GREATEST ? max_over_ranks(seconds)
                                          : seconds;
    double bytes = (double)workload->size * parts_of(test, workload->ranks);
    double bus = workload->shape.traffic / seconds / 1e9;
    if (workload->rank == 0)
        printf("  %7.*f  %6.2f  %6.2f  %6s", seconds < 1e-4 ? 2 : seconds < 1e-2, seconds * 1e6,
               bytes / seconds / 1e9, bus, test->checks ? "0" : "N/A");
    return bus;
}

static void print_start(const struct test *test, int ranks)
{
    static const char half[] = "     time   algbw   busbw  #wrong",
                      units[] = "     (us)  (GB/s)  (GB/s)        ";
    print_heading(&test->options, ranks, library_path());
    printf("# minBytes %zu maxBytes %zu warmup iters: %d iters: %d validation: %d\n#\n",
           test->least, test->most, test->options.warmup, test->options.iterations, test->checks);
    printf("#%76s%33s\n", "out-of-place", "in-place");
    printf("#%11s%14s%10s%8s%8s%s%s\n", "size", "count", "type", "redop", "root", half, half);
    printf("#%11s%14s%26s%s%s\n", "(B)", "(elements)", "", units, units);
}

void run_nccl_test(const struct mode *mode, int argc, char **argv)
{
    struct test test = parse_test(mode, argc, argv);
    struct workload workload;
    int ranks;
    if (test.options.placements[0])
        gpu_start();
    MPI_Init(NULL, NULL);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    choose_sizes(&test, ranks);
    require(convoy_barrier(library_start(), NULL));
    workload_create(&workload, &test.options, &convoy_library, test.options.dtype, NULL);
    if (workload.rank == 0)
        print_start(&test, ranks);

    enum collective collective = mode->work->collective;
    bool has_root = collective == REDUCE || collective == BROADCAST || collective == GATHER ||
                    collective == SCATTER;
    double bus = 0;
    for (int i = 0; i < test.options.size_count; i++) {
        workload_describe_size(&workload, i);
        if (workload.rank == 0)
            printf("%12zu  %12zu  %8s  %6s  %6d", workload.size * (size_t)parts_of(&test, ranks),
                   workload.size / convoy_dtype_size(workload.dtype), test.type,
                   mode->work->sums ? "sum" : "none", has_root ? ROOT : -1);
        bus += measure(&test, &workload);
        struct workload in_place = collective_in_place(&workload);
        bus += measure(&test, &in_place);
        if (workload.rank == 0)
            printf("\n");
        fflush(stdout);
    }
    if (workload.rank == 0)
        printf("# Out of bounds values : 0 OK\n# Avg bus bandwidth    : %g\n#\n",
               bus / 2 / test.options.size_count);
    workload_destroy(&workload);
    library_stop();
    MPI_Finalize();
}
