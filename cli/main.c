/* The `convoy` command: reads the command line, and runs a subcommand. */
#include "cli.h"
#include "json.h"

#include "base/settings.h"

#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: convoy doctor                check this host\n"
    "       mpirun ... convoy doctor     check each host, and measure each pair of hosts\n"
    "       convoy doctor ADDRESS        measure each pair of hosts in a running job\n"
    "       convoy status ADDRESS        show what a running job's members do, and who is late\n"
    "\n"
    "ADDRESS is file:PATH of the job's address file, or HOST:PORT[,HOST:PORT...] of any members,\n"
    "with the job's secret in CONVOY_SECRET. TIME is as in 500ms, 2.5s or 10min, or seconds.\n"
    "\n"
    "  --json             print one JSON document\n"
    "  --prometheus       status: print the counters in Prometheus's text format\n"
    "  --timeout TIME     wait this long for a member or a path (status: 3s, doctor: 15s)\n"
    "  --stall TIME       status: an operation that has not moved for this long is stuck (5s)\n"
    "  --strict           doctor: a warning is a problem too, and not only an error\n"
    "  --help, --version\n"
    "\n"
    "Exit status: 0 all is well, 1 a problem was found, 2 bad usage or setting, 3 no job answers,\n"
    "4 the job refuses, 5 the command itself cannot run.\n";

static convoy_status parse_duration(const char *option, const char *text, int64_t *duration)
{
    if (settings_parse_duration(text, SECOND, duration))
        return CONVOY_OK;
    return fail(CONVOY_ERR_ARGUMENT, "--%s is %s, but must be seconds, or " SETTINGS_DURATION,
                option, text_quote(text).text);
}

static convoy_status take_operands(struct options *options, char **operands, int count)
{
    if (count == 0)
        return fail(CONVOY_ERR_ARGUMENT, "no command is given; see convoy --help");
    bool is_status = strcmp(operands[0], "status") == 0;
    if (!is_status && strcmp(operands[0], "doctor") != 0)
        return fail(CONVOY_ERR_ARGUMENT, "the commands are doctor and status, not %s",
                    text_quote(operands[0]).text);
    options->command = operands[0];
    options->address = operands[1];
    if (count > 2)
        return fail(CONVOY_ERR_ARGUMENT, "%s is one argument too many",
                    text_quote(operands[2]).text);
    if (is_status && !options->address)
        return fail(CONVOY_ERR_ARGUMENT, "status needs a job's address; see convoy --help");
    if (!is_status && options->stall)
        return fail(CONVOY_ERR_ARGUMENT, "--stall is for status only");
    if (options->prometheus && (!is_status || options->json))
        return fail(CONVOY_ERR_ARGUMENT, "--prometheus is for status only, and without --json");
    if (is_status && options->strict)
        return fail(CONVOY_ERR_ARGUMENT, "--strict is for doctor only");
    if (!options->timeout)
        options->timeout = (is_status ? 3 : 15) * SECOND;
    if (!options->stall)
        options->stall = 5 * SECOND;
    return CONVOY_OK;
}

static enum exit_code print_version(const struct options *options)
{
    if (options->json) {
        json_begin("version");
        json_end();
    } else {
        puts("convoy " CONVOY_VERSION);
    }
    return EXIT_HEALTHY;
}

static enum exit_code run(int argc, char **argv)
{
    static const struct option known[] = {
        {"json", no_argument, NULL, 'j'},        {"timeout", required_argument, NULL, 't'},
        {"stall", required_argument, NULL, 's'}, {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},     {"prometheus", no_argument, NULL, 'p'},
        {"strict", no_argument, NULL, 'S'},      {0}};
    struct options options = {0};
    convoy_status status = CONVOY_OK;
    bool wants_version = false;
    /* It reads on after an error, which a later --json still shapes. */
    for (int option; (option = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (option == 'h') {
            fputs(usage, stdout);
            return EXIT_HEALTHY;
        }
        options.json |= option == 'j';
        options.prometheus |= option == 'p';
        options.strict |= option == 'S';
        wants_version |= option == 'v';
        if (status != CONVOY_OK)
            continue;
        if (option == 't')
            status = parse_duration("timeout", optarg, &options.timeout);
        else if (option == 's')
            status = parse_duration("stall", optarg, &options.stall);
        else if (option == ':')
            status = fail(CONVOY_ERR_ARGUMENT, "%s needs a value", argv[optind - 1]);
        else if (option == '?')
            status = fail(CONVOY_ERR_ARGUMENT, "%s is no option; see convoy --help",
                          text_quote(optopt && strncmp(argv[optind - 1], "--", 2) != 0
                                         ? (char[]){'-', (char)optopt, '\0'}
                                         : argv[optind - 1])
                              .text);
    }
    if (status == CONVOY_OK && wants_version)
        return print_version(&options);
    if (status == CONVOY_OK)
        status = take_operands(&options, argv + optind, argc - optind);
    if (status != CONVOY_OK)
        return report_failure(&options, status);
    return strcmp(options.command, "status") == 0 ? status_run(&options) : doctor_run(&options);
}

int main(int argc, char **argv)
{
    enum exit_code code = run(argc, argv);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return (int)code;
    fprintf(stderr, "convoy: cannot write the output: %s\n", text_errno(errno));
    return EXIT_CANNOT_RUN;
}
