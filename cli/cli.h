/* What the subcommands of `convoy` share: options, exit codes, and ways to give up. */
#ifndef CONVOY_CLI_CLI_H
#define CONVOY_CLI_CLI_H

#include "base/clock.h"
#include "base/macros.h"
#include "base/text.h"

/* Grows when a field of the JSON output is removed or changes its meaning. */
enum { FORMAT_VERSION = 1 };

enum exit_code {
    EXIT_HEALTHY = 0,
    EXIT_PROBLEM = 1, /* it looked, and found something wrong */
    EXIT_USAGE = 2,
    EXIT_NO_JOB = 3, /* nothing answers at the address */
    EXIT_DENIED = 4,
    EXIT_CANNOT_RUN = 5,
};

struct options {
    const char *command;
    const char *address; /* NULL if none is given */
    bool json, prometheus, strict;
    int64_t timeout, stall;
};

enum exit_code status_run(const struct options *options);
enum exit_code doctor_run(const struct options *options);

/* Reports the thread's last error, and returns the code that goes with `status`. */
enum exit_code report_failure(const struct options *options, convoy_status status);

/* Zeroed. These end the program if memory runs out. */
void *allocate(size_t count, size_t size);
void *grow(void *items, size_t count, size_t size); /* room for one more than `count` */

/* For one use within an expression. Bytes are decimal, as network speeds are. */
struct words {
    char text[32];
};
struct words format_bytes(double bytes);
struct words format_duration(int64_t duration);
struct words format_count(size_t count, const char *noun); /* "1 host", "2 hosts" */

#endif
