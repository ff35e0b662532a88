/* Failures: the calling thread's last one, and ones kept to be reported later. */
#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local struct fault last = {.peer = CONVOY_ANY_PEER};

/* Formats through a copy, so that the old text may be one of the arguments. */
static void fault_format(struct fault *fault, convoy_id peer, const char *format, va_list arguments)
{
    char text[ERROR_TEXT_SIZE] = "";
    (void)vsnprintf(text, sizeof text, format, arguments);
    memcpy(fault->text, text, sizeof text);
    fault->peer = peer;
}

void error_record(convoy_id peer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fault_format(&last, peer, format, arguments);
    va_end(arguments);
}

void fault_set(struct fault *fault, convoy_status status, convoy_id peer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fault_format(fault, peer, format, arguments);
    va_end(arguments);
    fault->status = status;
}

convoy_status fault_raise(const struct fault *fault)
{
    last = *fault;
    return fault->status;
}

const char *convoy_last_error(void)
{
    return last.text;
}

convoy_id convoy_last_error_peer(void)
{
    return last.peer;
}

convoy_status convoy_set_error(convoy_status status, const char *text)
{
    return fail(status, "%s", text ? text : convoy_status_name(status));
}

const char *convoy_status_name(convoy_status status)
{
#define NAMED(enumerator) [enumerator] = #enumerator
    static const char *const names[] = {
        NAMED(CONVOY_OK),
        NAMED(CONVOY_ERR_ARGUMENT),
        NAMED(CONVOY_ERR_MISMATCH),
        NAMED(CONVOY_ERR_PEER_LOST),
        NAMED(CONVOY_ERR_TIMEOUT),
        NAMED(CONVOY_ERR_UNREACHABLE),
        NAMED(CONVOY_ERR_DENIED),
        NAMED(CONVOY_ERR_EXPELLED),
        NAMED(CONVOY_ERR_STATE_LOST),
        NAMED(CONVOY_ERR_RESOURCE),
        NAMED(CONVOY_ERR_UNSUPPORTED),
        NAMED(CONVOY_ERR_CANCELLED),
        NAMED(CONVOY_ERR_DEVICE),
    };
#undef NAMED
    return (unsigned)status < sizeof names / sizeof *names ? names[status] : "unknown status";
}

struct fault last_fault(convoy_status status)
{
    struct fault fault;
    fault_set(&fault, status, convoy_last_error_peer(), "%s", convoy_last_error());
    return fault;
}
