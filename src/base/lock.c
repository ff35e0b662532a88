/* The lock's futex calls. */
#include "base/lock.h"

#include "base/clock.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

static void futex(struct lock *lock, int operation, uint32_t value)
{
    static const struct timespec longest_sleep = {.tv_nsec = MILLISECOND};
    int saved = errno;
    syscall(SYS_futex, &lock->state, operation, value, &longest_sleep, NULL, 0);
    errno = saved;
}

void lock_await(struct lock *lock)
{
    lock->wanted++;
    while (atomic_exchange(&lock->state, LOCK_SLEPT_ON) != LOCK_OPEN)
        futex(lock, FUTEX_WAIT_PRIVATE, LOCK_SLEPT_ON);
    lock->wanted--;
}

void lock_wake(struct lock *lock)
{
    futex(lock, FUTEX_WAKE_PRIVATE, 1);
}
