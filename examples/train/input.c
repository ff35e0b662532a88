/* Parses the command line and reads the text files. */
#include "input.h"

#include "model.h"

#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2 };

static const char usage[] =
    "usage: mpirun -n RANKS train [OPTION...] TEXT-FILE...\n"
    "       train --join WHERE [OPTION...] TEXT-FILE...\n"
    "\n"
    "  --steps N     steps to train (1000)\n"
    "  --batch N     examples in a step, over all ranks together (128)\n"
    "  --report N    steps between progress lines (100)\n"
    "  --join WHERE  enter a running job, and take over its steps and batch. WHERE is\n"
    "                file:PATH if the founders have CONVOY_ADDRESS_FILE=PATH.\n"
    "\n"
    "SIGTERM retires a process at the end of a step.\n";

void fail(int status, const char *format, ...)
{
    char *line;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&line, format, arguments) >= 0) {
        fprintf(stderr, "train: %s\n", line);
        free(line);
    }
    va_end(arguments);
    exit(status);
}

static int64_t parse_count(const char *flag)
{
    char *end;
    long long value = strtoll(optarg, &end, 10);
    if (*end || value < 1 || value > INT32_MAX)
        fail(EXIT_USAGE, "%s takes a number from 1 to %d, not '%s'", flag, INT32_MAX, optarg);
    return value;
}

static void append_file(FILE *text, const char *path)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        fail(EXIT_USAGE, "cannot open %s: %s", path, strerror(errno));
    char block[1 << 16];
    for (size_t size; (size = fread(block, 1, sizeof block, file)) > 0;)
        if (fwrite(block, 1, size, text) != size)
            fail(1, "%s does not fit in memory", path);
    if (ferror(file))
        fail(EXIT_USAGE, "cannot read %s: %s", path, strerror(errno));
    fclose(file);
}

static void read_text(struct input *input, char **paths)
{
    char *bytes;
    FILE *text = open_memstream(&bytes, &input->text_size);
    for (; text && *paths; paths++)
        append_file(text, *paths);
    if (!text || fclose(text) != 0)
        fail(1, "out of memory");
    input->text = (unsigned char *)bytes;
    if (input->text_size <= CONTEXT)
        fail(EXIT_USAGE, "the text has %zu bytes, and training needs at least %d", input->text_size,
             CONTEXT + 1);
}

struct input read_input(int argc, char **argv)
{
    static const struct option flags[] = {
        {"steps", required_argument, NULL, 's'},  {"batch", required_argument, NULL, 'b'},
        {"report", required_argument, NULL, 'r'}, {"join", required_argument, NULL, 'j'},
        {"help", no_argument, NULL, 'h'},         {0},
    };
    struct input input = {.steps = 1000, .batch = 128, .report = 100};
    for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
        switch (flag) {
        case 's':
            input.steps = parse_count("--steps");
            break;
        case 'b':
            input.batch = parse_count("--batch");
            break;
        case 'r':
            input.report = parse_count("--report");
            break;
        case 'j':
            input.join = optarg;
            break;
        case 'h':
            fputs(usage, stdout);
            exit(0);
        default:
            fail(EXIT_USAGE, "try --help");
        }
    }
    if (optind == argc)
        fail(EXIT_USAGE, "name a text file to train on; try --help");
    read_text(&input, argv + optind);
    return input;
}
