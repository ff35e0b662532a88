/* The bell's futex calls. */
#include "base/bell.h"

#include "base/clock.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void bell_wake(struct bell *bell)
{
    uint32_t word = atomic_load(&bell->word);
    if (!(word & 1) || !atomic_compare_exchange_strong(&bell->word, &word, word + 1))
        return;
    int saved = errno;
    syscall(SYS_futex, &bell->word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    errno = saved;
}

void bell_wait(struct bell *bell, uint32_t ticket, int64_t timeout)
{
    struct timespec duration = clock_timespec(MAX(timeout, 0));
    syscall(SYS_futex, &bell->word, FUTEX_WAIT, ticket, &duration, NULL, 0);
}
