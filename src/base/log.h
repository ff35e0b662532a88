/* A member's log on stderr. Each line is one write, so lines of many processes do not mix. */
#ifndef CONVOY_BASE_LOG_H
#define CONVOY_BASE_LOG_H

#include "base/error.h"

enum log_level { LOG_ERROR, LOG_WARNING, LOG_INFO, LOG_DEBUG, LOG_LEVELS };

extern const char *const log_level_names[LOG_LEVELS];

struct log {
    enum log_level level;
    char name[CONVOY_MAX_NAME];
    struct trace *trace; /* that gets all but debug lines, whatever the level; or NULL */
};

void log_line(const struct log *log, enum log_level level, const char *format, ...) PRINTF_LIKE(3);

#endif
