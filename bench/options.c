/* The command line. Short flags mean what they mean in the OSU micro-benchmarks. */
#include "bench.h"

#include <ctype.h>
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: mpirun -n 2 convoy-bench latency|bw|bibw [OPTION...]\n"
    "       mpirun -n N convoy-bench allreduce|commit|init [OPTION...]\n"
    "       convoy-bench recover [OPTION...]\n"
    "\n"
    "latency, bw, bibw, allreduce:\n"
    "  -m, --message-size [MIN:]MAX  doubling sizes in bytes; K, M, G allowed (1:4M)\n"
    "      --sizes LIST              these sizes instead, such as 8,4K,1M\n"
    "      --dtype NAME              element type (float32 for allreduce, else uint8)\n"
    "      --rewrite                 rewrite the send buffer before each iteration\n"
    "  -d, --accelerator cuda [S R]  buffers on the GPU; S and R place those of ranks\n"
    "                                0 and 1: H (host), D (device) or M (managed)\n"
    "  -W, --window-size N           bw, bibw: messages under way at once (64)\n"
    "these and commit:\n"
    "  -i, --iterations N            timed iterations in a round (by size)\n"
    "  -x, --warmup N                untimed iterations before a round (a tenth)\n"
    "  -r, --rounds N                rounds, of which the median is shown (9)\n"
    "commit:\n"
    "      --idle MS                 how long to watch an idle member (3000)\n"
    "recover:\n"
    "      --trials N                faults of each kind (21)\n"
    "      --peer-timeout MS         silence before a member counts as lost (1000)\n"
    "all:\n"
    "      --vs-mpi                  time MPI too, alternately (not for commit or init)\n"
    "      --json                    print JSON instead of a table\n"
    "  -h, --help\n";

static const char *const mode_names[] = {"latency", "bw",   "bibw",   "allreduce",
                                         "commit",  "init", "recover"};

enum { SIZES = 256, DTYPE, REWRITE, IDLE, TRIALS, PEER_TIMEOUT, VERSUS_MPI, JSON };

static const struct option flags[] = {
    {"message-size", required_argument, NULL, 'm'},
    {"sizes", required_argument, NULL, SIZES},
    {"dtype", required_argument, NULL, DTYPE},
    {"accelerator", required_argument, NULL, 'd'},
    {"rewrite", no_argument, NULL, REWRITE},
    {"window-size", required_argument, NULL, 'W'},
    {"iterations", required_argument, NULL, 'i'},
    {"warmup", required_argument, NULL, 'x'},
    {"rounds", required_argument, NULL, 'r'},
    {"idle", required_argument, NULL, IDLE},
    {"trials", required_argument, NULL, TRIALS},
    {"peer-timeout", required_argument, NULL, PEER_TIMEOUT},
    {"vs-mpi", no_argument, NULL, VERSUS_MPI},
    {"json", no_argument, NULL, JSON},
    {"help", no_argument, NULL, 'h'},
    {0},
};

static const char *flag_name(int flag)
{
    const struct option *entry = flags;
    while (entry->val != flag)
        entry++;
    return entry->name;
}

/* A flag that a mode would ignore is refused, lest a figure be taken for what it is not. */
static bool applies(int flag, enum mode mode)
{
    if (mode == MODE_INIT)
        return flag == JSON || flag == 'h' || flag == '?';
    switch (flag) {
    case 'd':
    case 'm':
    case SIZES:
    case DTYPE:
    case REWRITE:
        return mode != MODE_COMMIT && mode != MODE_RECOVER;
    case 'W':
        return mode == MODE_BW || mode == MODE_BIBW;
    case 'i':
    case 'x':
    case 'r':
        return mode != MODE_RECOVER;
    case IDLE:
        return mode == MODE_COMMIT;
    case TRIALS:
    case PEER_TIMEOUT:
        return mode == MODE_RECOVER;
    case VERSUS_MPI:
        return mode != MODE_COMMIT;
    default:
        return true;
    }
}

static int parse_number(int flag, int least, int most)
{
    char *end;
    long value = strtol(optarg, &end, 10);
    if (end == optarg || *end || value < least || value > most)
        quit(EXIT_USAGE, "--%s takes a number from %d to %d, not '%s'", flag_name(flag), least,
             most, optarg);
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

static void parse_size_list(struct options *options, const char *list)
{
    size_t element = convoy_dtype_size(options->dtype);
    const char *text = list;
    do {
        size_t bytes;
        if (!scan_size(&text, &bytes) || (*text && *text != ','))
            quit(EXIT_USAGE, "--sizes takes a list such as 8,4K,1M, not '%s'", list);
        if (bytes % element)
            quit(EXIT_USAGE, "--sizes: %zu bytes are no whole number of %s elements", bytes,
                 convoy_dtype_name(options->dtype));
        if (options->size_count == MAX_SIZES)
            quit(EXIT_USAGE, "--sizes takes at most %d sizes", MAX_SIZES);
        options->sizes[options->size_count++] = bytes;
    } while (*text++);
}

static void parse_size_range(struct options *options, const char *range)
{
    size_t element = convoy_dtype_size(options->dtype), least = 1, most = 0;
    const char *text = range;
    bool valid = !strchr(text, ':') || (scan_size(&text, &least) && *text++ == ':');
    if (!valid || !scan_size(&text, &most) || *text)
        quit(EXIT_USAGE, "--message-size takes [MIN:]MAX such as 8:1M, not '%s'", range);
    for (size_t bytes = least; bytes <= most; bytes = bytes ? 2 * bytes : 1)
        if (bytes % element == 0)
            options->sizes[options->size_count++] = bytes;
    if (options->size_count == 0)
        quit(EXIT_USAGE, "--message-size %s holds no whole number of %s elements", range,
             convoy_dtype_name(options->dtype));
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

static enum mode parse_mode(const char *name)
{
    if (strcmp(name, "-h") == 0 || strcmp(name, "--help") == 0)
        show_help();
    for (enum mode mode = MODE_LATENCY; mode <= MODE_RECOVER; mode++)
        if (strcmp(name, mode_names[mode]) == 0)
            return mode;
    quit(EXIT_USAGE, "unknown benchmark '%s'; try --help", name);
}

struct options parse_options(int argc, char **argv)
{
    if (argc < 2)
        quit(EXIT_USAGE, "name a benchmark\n%s", usage);
    struct options options = {
        .mode = parse_mode(argv[1]),
        .mode_name = argv[1],
        .iterations = -1,
        .warmup = -1,
        .rounds = 9,
        .window = 64,
        .trials = 21,
        .idle_ms = 3000,
        .peer_timeout_ms = 1000,
    };
    options.dtype = options.mode == MODE_ALLREDUCE ? CONVOY_FLOAT32 : CONVOY_UINT8;
    const char *range = NULL, *list = NULL;

    optind = 2;
    for (int flag; (flag = getopt_long(argc, argv, "d:m:W:i:x:r:h", flags, NULL)) != -1;) {
        if (!applies(flag, options.mode))
            quit(EXIT_USAGE, "--%s does not apply to %s", flag_name(flag), options.mode_name);
        switch (flag) {
        case 'm':
            range = optarg;
            break;
        case SIZES:
            list = optarg;
            break;
        case DTYPE:
            options.dtype = parse_dtype(optarg);
            break;
        case 'd':
            if (strcmp(optarg, "cuda") != 0)
                quit(EXIT_USAGE, "--accelerator takes only cuda, not '%s'", optarg);
            memcpy(options.placements, "DD", 2);
            break;
        case REWRITE:
            options.rewrite = true;
            break;
        case 'W':
            options.window = parse_number(flag, 1, MAX_WINDOW);
            break;
        case 'i':
            options.iterations = parse_number(flag, 1, INT_MAX);
            break;
        case 'x':
            options.warmup = parse_number(flag, 0, INT_MAX);
            break;
        case 'r':
            options.rounds = parse_number(flag, 1, MAX_SAMPLES);
            break;
        case IDLE:
            options.idle_ms = parse_number(flag, 1, 3600000);
            break;
        case TRIALS:
            options.trials = parse_number(flag, 1, MAX_SAMPLES);
            break;
        case PEER_TIMEOUT:
            options.peer_timeout_ms = parse_number(flag, 100, 3600000);
            break;
        case VERSUS_MPI:
            options.versus_mpi = true;
            break;
        case JSON:
            options.json = true;
            break;
        case 'h':
            show_help();
        default:
            quit(EXIT_USAGE, "try --help");
        }
    }
    if (options.placements[0] && options.mode != MODE_ALLREDUCE && argc - optind == 2)
        for (int rank = 0; rank < 2; rank++)
            options.placements[rank] = parse_placement(argv[optind++]);
    if (optind < argc)
        quit(EXIT_USAGE, "unexpected argument '%s'; try --help", argv[optind]);
    if (range && list)
        quit(EXIT_USAGE, "give --message-size or --sizes, not both");
    if (list)
        parse_size_list(&options, list);
    else
        parse_size_range(&options, range ? range : "1:4M");
    return options;
}
