/* A member's log on stderr. */
#include "base/log.h"

#include "base/text.h"
#include "base/trace.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

const char *const log_level_names[LOG_LEVELS] = {"error", "warning", "info", "debug"};

/* Lines are written with locks held, so a reader that has stalled must not stop the member. It is
 * waited for once, and then loses lines until it reads again. */
static bool reader_keeps_up(void)
{
    enum { PATIENCE_MS = 200 };
    static atomic_bool stalled;
    struct pollfd output = {.fd = STDERR_FILENO, .events = POLLOUT};
    int ready = poll(&output, 1, stalled ? 0 : PATIENCE_MS);
    if (ready < 0)
        ready = poll(&output, 1, 0);
    stalled = ready == 0;
    return ready != 0;
}

/* Whoever reads stderr may be gone, and a log line must not be what ends the process. */
static void write_without_sigpipe(const char *line, size_t length)
{
    sigset_t sigpipe, previous;
    sigemptyset(&sigpipe);
    sigaddset(&sigpipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe, &previous);
    if (write(STDERR_FILENO, line, length) < 0 && errno == EPIPE)
        sigtimedwait(&sigpipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

void log_line(const struct log *log, enum log_level level, const char *format, ...)
{
    bool is_traced = log->trace && level < LOG_DEBUG;
    if (level > log->level && !is_traced)
        return;
    char text[ERROR_TEXT_SIZE + 256], line[sizeof text + 128];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (is_traced)
        trace_mark(log->trace, text, log_level_names[level]);
    if (level > log->level || !reader_keeps_up())
        return;

    text_format(line, sizeof line, "convoy[%s]: %s: ", log->name, log_level_names[level]);
    size_t length = strlen(line);
    text_escape(line + length, sizeof line - length, text, strlen(text));
    length = strlen(line);
    line[length] = '\n';
    write_without_sigpipe(line, length + 1);
}
