/* Monotonic time, in nanoseconds. */
#ifndef CONVOY_BASE_CLOCK_H
#define CONVOY_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)
#define NEVER INT64_MAX

static inline int64_t clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

/* A negative timeout never ends. */
static inline int64_t clock_deadline_ms(int timeout_ms)
{
    return timeout_ms < 0 ? NEVER : clock_now() + timeout_ms * MILLISECOND;
}

static inline double clock_seconds(int64_t duration)
{
    return (double)duration / SECOND;
}

static inline struct timespec clock_timespec(int64_t duration)
{
    return (struct timespec){.tv_sec = duration / SECOND, .tv_nsec = duration % SECOND};
}

#endif
