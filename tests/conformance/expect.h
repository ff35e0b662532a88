/* Assertions. The first that fails ends the job and prints what is needed to repeat it. */
#ifndef CONFORMANCE_EXPECT_H
#define CONFORMANCE_EXPECT_H

#include <convoy.h>

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

struct place {
    const char *file;
    int line;
    const char *code;
};

#define PLACE(code) ((struct place){__FILE__, __LINE__, code})

#define FAIL(...) fail_at(PLACE(""), __VA_ARGS__)
#define EXPECT(condition) ((condition) ? (void)0 : fail_at(PLACE(#condition), "is false"))
#define EXPECT_EQUAL(actual, wanted) \
    expect_equal(PLACE(#actual), (int64_t)(actual), (int64_t)(wanted))
#define EXPECT_TEXT(actual, wanted) expect_text(PLACE(#actual), actual, wanted)
#define EXPECT_OK(call) expect_status(PLACE(#call), call, CONVOY_OK)

/* A failure must also leave one line in convoy_last_error(). */
#define EXPECT_STATUS(call, wanted) expect_status(PLACE(#call), call, wanted)

/* This thread's last error contains `words`. */
#define EXPECT_MENTION(words) expect_mention(PLACE("the error"), words)

/* The call fails with CONVOY_ERR_ARGUMENT and names `argument`. */
#define EXPECT_REFUSED(call, argument) expect_refused(PLACE(#call), call, argument)

_Noreturn void fail_at(struct place place, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void expect_equal(struct place place, int64_t actual, int64_t wanted);
void expect_text(struct place place, const char *actual, const char *wanted);
void expect_status(struct place place, convoy_status actual, convoy_status wanted);
void expect_mention(struct place place, const char *words);
void expect_refused(struct place place, convoy_status actual, const char *argument);

/* Names the case for failure reports, and fails it unless the next begins within `seconds`. */
void begin_case(const char *name, int rank, uint64_t seed, int seconds);

/* Describes the part of the case that is under way, for failure reports. */
void describe_trial(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Zeroed memory, never NULL. */
void *allocate(size_t size);

int64_t now_us(void);
void sleep_us(int64_t microseconds);

#endif
