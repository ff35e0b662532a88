/* The command line. Short flags mean what they mean in the OSU micro-benchmarks. */
#include "bench.h"

#include <ctype.h>
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: mpirun -n 2 convoy-bench latency|bw|bibw|matching [OPTION...]\n"
    "       mpirun -n N convoy-bench COLLECTIVE|barrier|halo|overlap|commit|init [OPTION...]\n"
    "       convoy-bench recover [OPTION...]\n"
    "COLLECTIVE: allreduce reduce reduce-scatter broadcast allgather alltoall gather scatter\n"
    "\n"
    "What is moved:\n"
    "  -m, --message-size [MIN:]MAX  doubling sizes in bytes; K, M, G allowed (1:4M)\n"
    "      --sizes LIST              these sizes instead, such as 8,4K,1M; for halo the\n"
    "                                bytes in a face, for matching the receives posted\n"
    "      --dtype NAME              element type (sums: float32, halo: float64, uint8)\n"
    "      --rewrite                 rewrite the send buffer before each iteration\n"
    "      --in-place                allreduce: one buffer, and so --rewrite\n"
    "      --alloc                   buffers from convoy_alloc and MPI_Alloc_mem\n"
    "  -d, --accelerator cuda [S R]  buffers on the GPU; S and R place those of ranks\n"
    "                                0 and 1: H (host), D (device) or M (managed)\n"
    "  -W, --window-size N           bw, bibw: messages under way at once (64)\n"
    "How long:\n"
    "  -t, --round-time MS           length of a round (20)\n"
    "  -i, --iterations N            timed iterations in a round, instead\n"
    "  -x, --warmup N                untimed iterations before a round (a tenth)\n"
    "  -r, --rounds N                rounds, of which the median is shown (3 to 9)\n"
    "      --idle MS                 commit: how long to watch an idle member (3000)\n"
    "      --trials N                recover: faults of each kind (21)\n"
    "      --peer-timeout MS         recover: silence before a member is lost (1000)\n"
    "Output:\n"
    "      --vs-mpi                  time MPI too, alternately\n"
    "      --vs-nccl                 collectives with -d cuda: time NCCL too, alternately\n"
    "      --vs-dtype NAME           time Convoy with another type too, alternately\n"
    "      --json                    print JSON instead of a table\n"
    "  -h, --help\n";

enum {
    SIZES = 256,
    DTYPE,
    REWRITE,
    IN_PLACE,
    ALLOC,
    IDLE,
    TRIALS,
    PEER_TIMEOUT,
    VERSUS_MPI,
    VERSUS_NCCL,
    VERSUS_DTYPE,
    JSON,
};

/* A flag that a mode would ignore is refused, lest a figure be taken for what it is not. */
static const struct flag {
    const char *name;
    int value, has_argument;
    unsigned needs;
} flags[] = {
    {"message-size", 'm', required_argument, TAKES_SIZES},
    {"sizes", SIZES, required_argument, TAKES_SIZES},
    {"dtype", DTYPE, required_argument, TAKES_DTYPE},
    {"rewrite", REWRITE, no_argument, TAKES_MEMORY},
    {"in-place", IN_PLACE, no_argument, TAKES_IN_PLACE},
    {"alloc", ALLOC, no_argument, TAKES_MEMORY},
    {"accelerator", 'd', required_argument, TAKES_MEMORY},
    {"window-size", 'W', required_argument, TAKES_WINDOW},
    {"round-time", 't', required_argument, TAKES_ROUND_TIME},
    {"iterations", 'i', required_argument, TAKES_ROUNDS},
    {"warmup", 'x', required_argument, TAKES_ROUNDS},
    {"rounds", 'r', required_argument, TAKES_ROUNDS},
    {"idle", IDLE, required_argument, TAKES_IDLE},
    {"trials", TRIALS, required_argument, TAKES_FAULTS},
    {"peer-timeout", PEER_TIMEOUT, required_argument, TAKES_FAULTS},
    {"vs-mpi", VERSUS_MPI, no_argument, TAKES_VERSUS_MPI},
    {"vs-nccl", VERSUS_NCCL, no_argument, TAKES_VERSUS_NCCL},
    {"vs-dtype", VERSUS_DTYPE, required_argument, TAKES_VERSUS_DTYPE},
    {"json", JSON, no_argument, 0},
    {"help", 'h', no_argument, 0},
};

enum { FLAG_COUNT = sizeof flags / sizeof *flags };

/* NULL after the last. */
static const struct flag *next_flag(int argc, char **argv, const struct mode *mode)
{
    struct option known[FLAG_COUNT + 1] = {{0}};
    for (int i = 0; i < FLAG_COUNT; i++)
        known[i] = (struct option){flags[i].name, flags[i].has_argument, NULL, flags[i].value};
    int value = getopt_long(argc, argv, "d:m:W:t:i:x:r:h", known, NULL);
    if (value == -1)
        return NULL;
    for (const struct flag *flag = flags; flag < flags + FLAG_COUNT; flag++) {
        if (flag->value != value)
            continue;
        if (flag->needs & ~mode->takes)
            quit(EXIT_USAGE, "--%s does not apply to %s", flag->name, mode->name);
        return flag;
    }
    quit(EXIT_USAGE, "try --help");
}

static int parse_number(const struct flag *flag, int least, int most)
{
    char *end;
    long value = strtol(optarg, &end, 10);
    if (end == optarg || *end || value < least || value > most)
        quit(EXIT_USAGE, "--%s takes a number from %d to %d, not '%s'", flag->name, least, most,
             optarg);
    return (int)value;
}

/* Reads one size and moves *text past it. */
static bool scan_size(const char **text, size_t *bytes)
{
    static const char units[] = "KMG";
    const size_t limit = (size_t)1 << 40;
    if (!isdigit((unsigned char)**text))
        return false;
    char *end;
    unsigned long long value = strtoull(*text, &end, 10);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    int shift = unit ? 10 * (int)(unit - units + 1) : 0;
    *text = unit ? end + 1 : end;
    *bytes = (size_t)value << shift;
    return value <= limit >> shift;
}

/* Of the two in use, the one with larger elements. */
static convoy_dtype widest_dtype(const struct options *options)
{
    bool other = convoy_dtype_size(options->versus_dtype) > convoy_dtype_size(options->dtype);
    return other ? options->versus_dtype : options->dtype;
}

static void parse_size_list(struct options *options, const char *list)
{
    size_t element = convoy_dtype_size(widest_dtype(options));
    const char *text = list;
    do {
        size_t bytes;
        if (!scan_size(&text, &bytes) || (*text && *text != ','))
            quit(EXIT_USAGE, "--sizes takes a list such as 8,4K,1M, not '%s'", list);
        if (bytes % element)
            quit(EXIT_USAGE, "--sizes: %zu bytes are no whole number of %s elements", bytes,
                 convoy_dtype_name(widest_dtype(options)));
        if (options->size_count == MAX_SIZES)
            quit(EXIT_USAGE, "--sizes takes at most %d sizes", MAX_SIZES);
        options->sizes[options->size_count++] = bytes;
    } while (*text++);
}

static void parse_size_range(struct options *options, const char *range)
{
    size_t element = convoy_dtype_size(widest_dtype(options)), least = 1, most = 0;
    const char *text = range;
    bool valid = !strchr(text, ':') || (scan_size(&text, &least) && *text++ == ':');
    if (!valid || !scan_size(&text, &most) || *text)
        quit(EXIT_USAGE, "--message-size takes [MIN:]MAX such as 8:1M, not '%s'", range);
    for (size_t bytes = least; bytes <= most; bytes = bytes ? 2 * bytes : 1)
        if (bytes % element == 0)
            options->sizes[options->size_count++] = bytes;
    if (options->size_count == 0)
        quit(EXIT_USAGE, "--message-size %s holds no whole number of %s elements", range,
             convoy_dtype_name(widest_dtype(options)));
}

static convoy_dtype parse_dtype(const char *name)
{
    char known[256] = "";
    size_t length = 0;
    for (convoy_dtype dtype = CONVOY_BOOL; convoy_dtype_name(dtype); dtype++) {
        if (strcmp(name, convoy_dtype_name(dtype)) == 0)
            return dtype;
        if (length < sizeof known)
            length += (size_t)snprintf(known + length, sizeof known - length, " %s",
                                       convoy_dtype_name(dtype));
    }
    quit(EXIT_USAGE, "unknown dtype '%s'; choose from%s", name, known);
}

static char parse_placement(const char *text)
{
    if (strlen(text) != 1 || !strchr("HDM", *text))
        quit(EXIT_USAGE, "a placement is H, D or M, not '%s'", text);
    return *text;
}

static noreturn void show_help(void)
{
    fputs(usage, stdout);
    exit(0);
}

static const struct mode *parse_mode(const char *name)
{
    if (strcmp(name, "-h") == 0 || strcmp(name, "--help") == 0)
        show_help();
    for (const struct mode *mode = modes; mode->name; mode++)
        if (strcmp(name, mode->name) == 0)
            return mode;
    quit(EXIT_USAGE, "unknown benchmark '%s'; try --help", name);
}

/* Sizes are read last, since they depend on the dtype. */
struct size_texts {
    const char *range, *list;
};

static void apply(const struct flag *flag, struct options *options, struct size_texts *sizes)
{
    switch (flag->value) {
    case 'm':
        sizes->range = optarg;
        break;
    case SIZES:
        sizes->list = optarg;
        break;
    case DTYPE:
        options->dtype = parse_dtype(optarg);
        break;
    case REWRITE:
        options->rewrite = true;
        break;
    case IN_PLACE:
        options->in_place = options->rewrite = true;
        break;
    case ALLOC:
        options->library_memory = true;
        break;
    case 'd':
        if (strcmp(optarg, "cuda") != 0)
            quit(EXIT_USAGE, "--accelerator takes only cuda, not '%s'", optarg);
        memcpy(options->placements, "DD", 2);
        break;
    case 'W':
        options->window = parse_number(flag, 1, MAX_WINDOW);
        break;
    case 't':
        options->round_ms = parse_number(flag, 1, 3600000);
        break;
    case 'i':
        options->iterations = parse_number(flag, 1, INT_MAX);
        break;
    case 'x':
        options->warmup = parse_number(flag, 0, INT_MAX);
        break;
    case 'r':
        options->rounds = parse_number(flag, 1, MAX_SAMPLES);
        break;
    case IDLE:
        options->idle_ms = parse_number(flag, 1, 3600000);
        break;
    case TRIALS:
        options->trials = parse_number(flag, 1, MAX_SAMPLES);
        break;
    case PEER_TIMEOUT:
        options->peer_timeout_ms = parse_number(flag, 100, 3600000);
        break;
    case VERSUS_MPI:
        options->versus_mpi = true;
        break;
    case VERSUS_NCCL:
        options->versus_nccl = true;
        break;
    case VERSUS_DTYPE:
        options->versus_dtype = parse_dtype(optarg);
        break;
    case JSON:
        options->json = true;
        break;
    default:
        show_help();
    }
}

static void refuse_together(bool both, const char *first, const char *second)
{
    if (both)
        quit(EXIT_USAGE, "give --%s or --%s, not both", first, second);
}

struct options parse_options(int argc, char **argv)
{
    if (argc < 2)
        quit(EXIT_USAGE, "name a benchmark\n%s", usage);
    const struct mode *mode = parse_mode(argv[1]);
    struct options options = {
        .mode = mode,
        .dtype = mode->dtype,
        .iterations = -1,
        .warmup = -1,
        .rounds = -1,
        .round_ms = 20,
        .window = 64,
        .trials = 21,
        .idle_ms = 3000,
        .peer_timeout_ms = 1000,
    };
    struct size_texts sizes = {0};

    optind = 2;
    for (const struct flag *flag; (flag = next_flag(argc, argv, mode));)
        apply(flag, &options, &sizes);
    if (options.placements[0] && mode->takes & TAKES_PLACEMENTS && argc - optind == 2)
        for (int rank = 0; rank < 2; rank++)
            options.placements[rank] = parse_placement(argv[optind++]);
    if (optind < argc)
        quit(EXIT_USAGE, "unexpected argument '%s'; try --help", argv[optind]);
    refuse_together(sizes.range && sizes.list, "message-size", "sizes");
    refuse_together(options.library_memory && options.placements[0], "alloc", "accelerator");
    refuse_together(options.versus_mpi && options.versus_dtype, "vs-mpi", "vs-dtype");
    refuse_together(options.versus_nccl && (options.versus_mpi || options.versus_dtype), "vs-nccl",
                    options.versus_mpi ? "vs-mpi" : "vs-dtype");
    if (options.versus_nccl && !options.placements[0])
        quit(EXIT_USAGE, "--vs-nccl needs -d cuda");

    if (sizes.list || (mode->sizes && !sizes.range))
        parse_size_list(&options, sizes.list ? sizes.list : mode->sizes);
    else if (mode->work)
        parse_size_range(&options, sizes.range ? sizes.range : "1:4M");
    return options;
}
