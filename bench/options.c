/* The command line. Short flags mean what they mean in the OSU micro-benchmarks. */
#include "workload.h"

#include <ctype.h>
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char usage[] =
    "usage: mpirun -n 2 convoy-bench latency|bw|bibw|matching [OPTION...]\n"
    "       mpirun -n N convoy-bench multi_lat|mbw_mr|COLLECTIVE|barrier [OPTION...]\n"
    "       mpirun -n N convoy-bench halo|overlap|commit|init [OPTION...]\n"
    "       convoy-bench recover [OPTION...]\n"
    "COLLECTIVE: allreduce reduce reduce-scatter broadcast allgather alltoall alltoallv\n"
    "            gather scatter\n"
    "OSU's names, such as osu_bcast, give its columns. Those of nccl-tests, such as\n"
    "all_reduce_perf, take its flags instead of these: see man convoy-bench.\n"
    "\n"
    "What is moved:\n"
    "  -m, --message-size [MIN:]MAX  doubling sizes in bytes; K, M, G allowed (1:4M)\n"
    "      --sizes LIST              these sizes instead, such as 8,4K,1M; for halo the\n"
    "                                bytes in a face, for matching the receives posted\n"
    "      --dtype NAME              element type (sums: float32, halo: float64, uint8)\n"
    "  -T, --type LIST               instead: mpi_char, mpi_int, mpi_float or all, in turn\n"
    "      --rewrite                 rewrite the send buffer before each iteration\n"
    "  -l, --in-place                allreduce: one buffer, and so --rewrite\n"
    "      --alloc                   buffers from convoy_alloc and MPI_Alloc_mem\n"
    "  -d, --accelerator cuda [S R]  buffers on the GPU; S and R place those of ranks\n"
    "                                0 and 1: H (host), D (device) or M (managed)\n"
    "  -W, --window-size N           bw, bibw: messages under way at once (64)\n"
    "  -p, --num-pairs N             multi_lat, mbw_mr: pairs of ranks (half of all)\n"
    "      --uneven                  alltoallv: parts of 1/4 to 4/4 of the size\n"
    "How long:\n"
    "  -t, --round-time MS           length of a round (20)\n"
    "  -i, --iterations N            timed iterations in a round, instead\n"
    "  -x, --warmup N                untimed iterations before a round (a tenth)\n"
    "  -r, --rounds N                rounds, of which the median is shown (3 to 9)\n"
    "      --idle MS                 commit: how long to watch an idle member (3000)\n"
    "      --trials N                recover: faults of each kind (21)\n"
    "      --peer-timeout MS         recover: silence before a member is lost (1000)\n"
    "Output:\n"
    "  -f, --full                    collectives: the fastest and slowest rank's time too\n"
    "  -z, --tail-lat[=LIST]         percentiles of single iterations (50,90,99)\n"
    "  -c, --validation              new data and a check in every iteration, not each round\n"
    "  -R, --print-rate 0|1          mbw_mr: show messages a second (1)\n"
    "      --vs-mpi                  time MPI too, alternately\n"
    "      --vs-nccl                 collectives with -d cuda: time NCCL too, alternately\n"
    "      --vs-dtype NAME           time Convoy with another type too, alternately\n"
    "      --json                    print JSON instead of a table\n"
    "  -h, --help\n";

enum {
    SIZES = 256,
    DTYPE,
    REWRITE,
    UNEVEN,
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
    {"in-place", 'l', no_argument, TAKES_IN_PLACE},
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
    {"type", 'T', required_argument, TAKES_DTYPE},
    {"num-pairs", 'p', required_argument, TAKES_PAIRS},
    {"uneven", UNEVEN, no_argument, TAKES_UNEVEN},
    {"full", 'f', no_argument, TAKES_FULL},
    {"tail-lat", 'z', optional_argument, TAKES_CHECKS},
    {"validation", 'c', no_argument, TAKES_CHECKS},
    {"print-rate", 'R', required_argument, TAKES_PAIRS | TAKES_WINDOW},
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
    int value = getopt_long(argc, argv, "d:m:W:t:i:x:r:T:p:R:z::fclh", known, NULL);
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

int parse_number(const char *flag, int least, int most)
{
    char *end;
    long value = strtol(optarg, &end, 10);
    if (end == optarg || *end || value < least || value > most)
        quit(EXIT_USAGE, "--%s takes a number from %d to %d, not '%s'", flag, least, most, optarg);
    return (int)value;
}

bool scan_size(const char **text, size_t *bytes)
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
    for (convoy_dtype dtype = CONVOY_BOOL; dtype <= CONVOY_COMPLEX128; dtype++) {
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

void show_help(void)
{
    fputs(usage, stdout);
    exit(0);
}

static const struct {
    const char *name;
    convoy_dtype dtype;
} osu_types[] = {
    {"MPI_CHAR", CONVOY_INT8}, {"MPI_INT", CONVOY_INT32}, {"MPI_FLOAT", CONVOY_FLOAT32}};

enum { OSU_TYPES = sizeof osu_types / sizeof *osu_types };

static unsigned parse_osu_types(const char *list)
{
    unsigned chosen = 0;
    const char *text = list;
    do {
        size_t length = strcspn(text, ",");
        unsigned found =
            length == 3 && strncasecmp(text, "all", 3) == 0 ? (1U << OSU_TYPES) - 1 : 0;
        for (int i = 0; i < OSU_TYPES; i++)
            found |= (unsigned)(length == strlen(osu_types[i].name) &&
                                strncasecmp(text, osu_types[i].name, length) == 0)
                     << i;
        if (!found)
            quit(EXIT_USAGE, "--type takes mpi_char, mpi_int, mpi_float or all, not '%s'", list);
        chosen |= found;
        text += length;
    } while (*text++);
    return chosen;
}

static void parse_tails(struct options *options, const char *list)
{
    char *end;
    options->tail_count = 0;
    for (const char *text = list; text; text = *end ? end + 1 : NULL) {
        long percent = strtol(text, &end, 10);
        if (percent < 1 || percent > 100 || (*end && *end != ',') ||
            options->tail_count == MAX_TAILS)
            quit(EXIT_USAGE,
                 "--tail-lat takes up to %d percentiles from 1 to 100, as in -z50,99, not '%s'",
                 MAX_TAILS, list);
        options->tails[options->tail_count++] = (int)percent;
    }
}

static void choose_sizes(struct options *options)
{
    const struct mode *mode = options->mode;
    options->size_count = 0;
    if (options->size_list || (mode->sizes && !options->size_range))
        parse_size_list(options, options->size_list ? options->size_list : mode->sizes);
    else if (mode->work)
        parse_size_range(options, options->size_range ? options->size_range : "1:4M");
}

bool options_next_type(struct options *options)
{
    if (!options->osu_types)
        return false;
    int next = __builtin_ctz(options->osu_types);
    options->osu_types &= options->osu_types - 1;
    options->osu_type = osu_types[next].name;
    options->dtype = osu_types[next].dtype;
    choose_sizes(options);
    return true;
}

static void apply(const struct flag *flag, struct options *options)
{
    switch (flag->value) {
    case 'm':
        options->size_range = optarg;
        break;
    case SIZES:
        options->size_list = optarg;
        break;
    case DTYPE:
        options->dtype = parse_dtype(optarg);
        break;
    case REWRITE:
        options->rewrite = true;
        break;
    case 'l':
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
        options->window = parse_number(flag->name, 1, MAX_WINDOW);
        break;
    case 't':
        options->round_ms = parse_number(flag->name, 1, 3600000);
        break;
    case 'i':
        options->iterations = parse_number(flag->name, 1, INT_MAX);
        break;
    case 'x':
        options->warmup = parse_number(flag->name, 0, INT_MAX);
        break;
    case 'r':
        options->rounds = parse_number(flag->name, 1, MAX_SAMPLES);
        break;
    case IDLE:
        options->idle_ms = parse_number(flag->name, 1, 3600000);
        break;
    case TRIALS:
        options->trials = parse_number(flag->name, 1, MAX_SAMPLES);
        break;
    case PEER_TIMEOUT:
        options->peer_timeout_ms = parse_number(flag->name, 100, 3600000);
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
    case 'T':
        options->osu_types = parse_osu_types(optarg);
        break;
    case 'p':
        options->pairs = parse_number(flag->name, 1, INT_MAX / 2);
        break;
    case UNEVEN:
        options->uneven = true;
        break;
    case 'f':
        options->full = true;
        break;
    case 'z':
        parse_tails(options, optarg ? optarg : "50,90,99");
        break;
    case 'c':
        options->validates_each = true;
        break;
    case 'R':
        options->shows_rate = parse_number(flag->name, 0, 1);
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

struct options parse_options(const struct mode *mode, int argc, char **argv)
{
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
        .shows_rate = mode->work == &mbw_mr_work,
    };
    for (const struct flag *flag; (flag = next_flag(argc, argv, mode));)
        apply(flag, &options);
    if (options.placements[0] && mode->takes & TAKES_PLACEMENTS && argc - optind == 2)
        for (int rank = 0; rank < 2; rank++)
            options.placements[rank] = parse_placement(argv[optind++]);
    if (optind < argc)
        quit(EXIT_USAGE, "unexpected argument '%s'; try --help", argv[optind]);
    refuse_together(options.size_range && options.size_list, "message-size", "sizes");
    refuse_together(options.library_memory && options.placements[0], "alloc", "accelerator");
    refuse_together(options.versus_mpi && options.versus_dtype, "vs-mpi", "vs-dtype");
    refuse_together(options.versus_nccl && (options.versus_mpi || options.versus_dtype), "vs-nccl",
                    options.versus_mpi ? "vs-mpi" : "vs-dtype");
    if (options.versus_nccl && !options.placements[0])
        quit(EXIT_USAGE, "--vs-nccl needs -d cuda");

    refuse_together(options.json && options.osu_types & (options.osu_types - 1), "json",
                    "type with several");
    options.as_osu = strcmp(argv[0], mode->name) != 0 || mode->takes & TAKES_PAIRS ||
                     options.full || options.tail_count > 0 || options.validates_each ||
                     (options.osu_types && mode->osu_name);
    options.rewrite |= options.validates_each && mode->takes & TAKES_MEMORY;
    if (!options_next_type(&options))
        choose_sizes(&options);
    return options;
}
