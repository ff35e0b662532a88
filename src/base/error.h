/* Failures: the calling thread's last one, and ones kept to be reported later. */
#ifndef CONVOY_BASE_ERROR_H
#define CONVOY_BASE_ERROR_H

#include <convoy.h>

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

enum { ERROR_TEXT_SIZE = 768 };

/* A failure that is found on one thread, or one member, and reported on another. */
struct fault {
    convoy_status status; /* CONVOY_OK if there is none */
    convoy_id peer;
    char text[ERROR_TEXT_SIZE];
};

/* These record the thread's last failure. Use the macros, which also yield `status`. */
void error_record(convoy_id peer, const char *format, ...) PRINTF_LIKE(2) __attribute__((cold));
#define fail(status, ...) (error_record(CONVOY_ANY_PEER, __VA_ARGS__), (status))
#define fail_peer(status, peer, ...) (error_record(peer, __VA_ARGS__), (status))
#define fail_null(argument) fail(CONVOY_ERR_ARGUMENT, "argument `%s` is NULL", argument)
#define fail_memory() fail(CONVOY_ERR_RESOURCE, "out of memory")

void fault_set(struct fault *fault, convoy_status status, convoy_id peer, const char *format, ...)
    PRINTF_LIKE(4) __attribute__((cold));

/* The thread's last failure, which had this status. */
struct fault last_fault(convoy_status status);

/* Makes `fault` the thread's last failure, and returns its status. */
convoy_status fault_raise(const struct fault *fault);

#endif
