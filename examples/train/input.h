/* What the user gives the trainer: options and text. */
#ifndef TRAIN_INPUT_H
#define TRAIN_INPUT_H

#include <stddef.h>
#include <stdint.h>
#include <stdnoreturn.h>

struct input {
    const char *join; /* NULL for a founder */
    int64_t steps, batch, report;
    unsigned char *text; /* all files, one after the other; the caller frees it */
    size_t text_size;
};

/* Exits after --help, or if an argument or a file is bad. */
struct input read_input(int argc, char **argv);

/* Prints one line and exits with `status`. */
__attribute__((format(printf, 2, 3))) noreturn void fail(int status, const char *format, ...);

#endif
