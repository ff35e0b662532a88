/* Assertions, failure reports, and the watchdog that turns a hang into a failure. */
#include "expect.h"

#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    const char *name;
    int rank;
    uint64_t seed;
    int64_t deadline_us;
    char trial[256];
} current = {.name = "start"};

void fail_at(struct place place, const char *format, ...)
{
    char reason[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);

    pthread_mutex_lock(&lock);
    dprintf(STDERR_FILENO,
            "FAILED on rank %d: conformance --seed %" PRIu64 " %s\n  %s%s%s:%d: %s %s\n",
            current.rank, current.seed, current.name, current.trial, *current.trial ? "\n  " : "",
            place.file, place.line, place.code, reason);
    /* The launcher kills the other ranks once this one exits, and one of them may know the cause.
     */
    sleep_us(300000);
    _exit(EXIT_FAILURE);
}

void expect_equal(struct place place, int64_t actual, int64_t wanted)
{
    if (actual != wanted)
        fail_at(place, "is %" PRId64 ", not %" PRId64, actual, wanted);
}

void expect_text(struct place place, const char *actual, const char *wanted)
{
    if (!actual || strcmp(actual, wanted) != 0)
        fail_at(place, "is \"%s\", not \"%s\"", actual ? actual : "(null)", wanted);
}

void expect_status(struct place place, convoy_status actual, convoy_status wanted)
{
    const char *error = actual == CONVOY_OK ? "" : convoy_last_error();
    if (actual != wanted)
        fail_at(place, "gave %s, not %s: %s", convoy_status_name(actual),
                convoy_status_name(wanted), error);
    if (actual != CONVOY_OK && (!*error || strchr(error, '\n')))
        fail_at(place, "left an error that is not one line: \"%s\"", error);
}

void expect_mention(struct place place, const char *words)
{
    if (!strstr(convoy_last_error(), words))
        fail_at(place, "does not mention \"%s\": %s", words, convoy_last_error());
}

void expect_refused(struct place place, convoy_status actual, const char *argument)
{
    expect_status(place, actual, CONVOY_ERR_ARGUMENT);
    expect_mention(place, argument);
    /* Or the next refusal of the same argument could pass on this one's text. */
    convoy_set_error(CONVOY_ERR_ARGUMENT, "-");
}

static void *watch(void *unused)
{
    (void)unused;
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (bool late = false; !late;) {
        sleep_us(200000);
        pthread_mutex_lock(&lock);
        late = now_us() > current.deadline_us;
        pthread_mutex_unlock(&lock);
    }
    FAIL("the case hangs");
}

void begin_case(const char *name, int rank, uint64_t seed, int seconds)
{
    pthread_mutex_lock(&lock);
    bool watched = current.deadline_us != 0;
    current.name = name;
    current.rank = rank;
    current.seed = seed;
    current.deadline_us = now_us() + seconds * INT64_C(1000000);
    current.trial[0] = '\0';
    pthread_mutex_unlock(&lock);

    if (!watched) {
        pthread_t watchdog;
        EXPECT_EQUAL(pthread_create(&watchdog, NULL, watch, NULL), 0);
        pthread_detach(watchdog);
    }
}

void describe_trial(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&lock);
    vsnprintf(current.trial, sizeof current.trial, format, arguments);
    pthread_mutex_unlock(&lock);
    va_end(arguments);
}

void *allocate(size_t size)
{
    void *memory = calloc(size ? size : 1, 1);
    if (!memory)
        FAIL("cannot allocate %zu bytes", size);
    return memory;
}

int64_t now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
}

void sleep_us(int64_t microseconds)
{
    struct timespec span = {microseconds / 1000000, microseconds % 1000000 * 1000};
    nanosleep(&span, NULL);
}
