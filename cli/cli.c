/* Failures, memory and units, for all subcommands. */
#include "cli.h"

#include "json.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum exit_code report_failure(const struct options *options, convoy_status status)
{
    fprintf(stderr, "convoy: %s\n", convoy_last_error());
    if (options->json) {
        json_begin(options->command);
        json_text("error", convoy_last_error());
        json_end();
    }
    return status == CONVOY_ERR_ARGUMENT  ? EXIT_USAGE
           : status == CONVOY_ERR_TIMEOUT ? EXIT_NO_JOB
           : status == CONVOY_ERR_DENIED  ? EXIT_DENIED
                                          : EXIT_CANNOT_RUN;
}

static void *insist(void *memory)
{
    if (memory)
        return memory;
    fputs("convoy: out of memory\n", stderr);
    exit(EXIT_CANNOT_RUN);
}

void *allocate(size_t count, size_t size)
{
    return insist(calloc(MAX(count, 1), size));
}

void *grow(void *items, size_t count, size_t size)
{
    bool is_full = (count & (count - 1)) == 0;
    if (is_full)
        items = insist(reallocarray(items, MAX(2 * count, 1), size));
    memset((char *)items + count * size, 0, size);
    return items;
}

/* Three significant digits. */
static struct words format_number(double value, const char *unit)
{
    struct words words;
    text_format(words.text, sizeof words.text, value < 999.5 ? "%.3g %s" : "%.0f %s", value, unit);
    return words;
}

struct words format_bytes(double bytes)
{
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB"};
    size_t unit = 0;
    for (; bytes >= 999.5 && unit + 1 < COUNT_OF(units); unit++)
        bytes /= 1000;
    return format_number(bytes, units[unit]);
}

struct words format_duration(int64_t duration)
{
    static const struct {
        int64_t from, length;
        const char *name;
    } units[] = {{7200 * SECOND, 3600 * SECOND, "h"},
                 {120 * SECOND, 60 * SECOND, "min"},
                 {SECOND, SECOND, "s"},
                 {MILLISECOND, MILLISECOND, "ms"},
                 {INT64_MIN, MICROSECOND, "us"}};
    size_t unit = 0;
    while (duration < units[unit].from)
        unit++;
    return format_number((double)duration / (double)units[unit].length, units[unit].name);
}

struct words format_count(size_t count, const char *noun)
{
    struct words words;
    text_format(words.text, sizeof words.text, "%zu %s%s", count, noun, count == 1 ? "" : "s");
    return words;
}
