/* What `convoy doctor` has to say, one finding at a time. */
#ifndef CONVOY_CLI_FINDINGS_H
#define CONVOY_CLI_FINDINGS_H

#include "cli.h"

enum level {
    LEVEL_OK,
    LEVEL_NOTE,    /* it may matter, depending on the job */
    LEVEL_WARNING, /* jobs run, but slower than they could */
    LEVEL_ERROR,   /* jobs can fail */
    LEVELS
};

/* Plain bytes, so that it can cross a pipe or MPI. */
struct finding {
    enum level level;
    char host[CONVOY_MAX_NAME]; /* empty unless it comes from one host's checks under a launcher */
    char topic[16], text[1024], remedy[256];
};

struct findings {
    struct finding *items;
    size_t count;
};

/* `remedy` is NULL exactly at LEVEL_OK. */
void findings_add(struct findings *findings, enum level level, const char *topic,
                  const char *remedy, const char *format, ...) PRINTF_LIKE(5);

/* Takes a finding from another process, and makes it safe to print. */
void findings_adopt(struct findings *findings, const struct finding *foreign);

size_t findings_count(const struct findings *findings, enum level level);

/* What several hosts say alike is printed once. With `all`, so is what is in order. */
void findings_print(const struct findings *findings, bool all);
void findings_print_json(const struct findings *findings);

#endif
