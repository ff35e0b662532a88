/* Keeps each thread's check for interrupts. */
#include "base/interrupt.h"

#include <convoy.h>

static _Thread_local bool (*thread_check)(void *context);
static _Thread_local void *thread_context;

void convoy_set_interrupt_check(bool (*check)(void *context), void *context)
{
    thread_check = check;
    thread_context = context;
}

bool interrupt_has_check(void)
{
    return thread_check;
}

bool interrupt_is_wanted(void)
{
    return thread_check && thread_check(thread_context);
}
