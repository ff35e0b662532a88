/* What tells this host from all others, its own clones included.
 *
 * Machines that are restored from one snapshot share their boot id and the numbers of their
 * namespaces, and addresses come and go. So the first process to ask draws a number, and all later
 * ones adopt it. The number is the offset of a shared lock on an *anchor*: an inode that just those
 * processes have in common. That needs no file and no privilege, and ends with its last holder. */
#include "base/host.h"

#include "base/clock.h"
#include "base/process.h"
#include "base/table.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

enum { TURN_PATIENCE_MS = 1000 };

/* All of a kernel's eventfds have one inode, whatever containers they are in. */
static int open_anchor(enum host_part part)
{
    const char *path =
        part == HOST_NETWORK ? "/proc/thread-self/ns/net" : "/proc/thread-self/ns/ipc";
    process_guard_begin();
    int fd = process_guard_end(part == HOST_KERNEL ? eventfd(0, EFD_CLOEXEC)
                                                   : open(path, O_RDONLY | O_CLOEXEC));
    if (fd < 0)
        process_note_failure(errno);
    return fd;
}

/* Of any holder but `anchor` itself; 0 if there is none. */
static off_t find_number(int anchor)
{
    struct flock lock = {.l_type = F_WRLCK};
    return fcntl(anchor, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK ? lock.l_start : 0;
}

/* The clock stands in where the kernel has no random numbers yet. */
static off_t draw_number(void)
{
    uint64_t random;
    if (getrandom(&random, sizeof random, GRND_NONBLOCK) != sizeof random)
        random = 0;
    return (off_t)(hash_mix(random, (uint64_t)clock_now()) >> 2) + 1;
}

/* Processes that start together take turns. One that is stopped in its turn is not waited for. */
static void hold_number(int anchor)
{
    for (int waited = 0;
         flock(anchor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK && waited < TURN_PATIENCE_MS;
         waited++)
        nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
    off_t number = find_number(anchor);
    fcntl(
        anchor, F_OFD_SETLK,
        &(struct flock){.l_type = F_RDLCK, .l_start = number ? number : draw_number(), .l_len = 1});
    flock(anchor, LOCK_UN);
}

/* Through a descriptor of its own, so that it is 0 for all in a sandbox that shares no locks. */
static uint64_t read_number(enum host_part part)
{
    int anchor = open_anchor(part);
    off_t number = find_number(anchor);
    process_close_guarded(anchor);
    return (uint64_t)number;
}

void host_open_marks(struct host_marks *marks)
{
    char boot[256] = "";
    process_read_file("/proc/sys/kernel/random/boot_id", boot, sizeof boot);
    if (!boot[0])
        gethostname(boot, sizeof boot - 1);
    for (enum host_part part = 0; part < HOST_PARTS; part++) {
        struct stat status = {0};
        int anchor = marks->anchors[marks->anchor_count++] = open_anchor(part);
        if (part != HOST_KERNEL && anchor >= 0 && fstat(anchor, &status) != 0)
            process_note_failure(errno);
        hold_number(anchor);
        marks->of[part] = hash_mix(hash_text(status.st_ino, boot), read_number(part));
    }
}

void host_close_marks(struct host_marks *marks)
{
    while (marks->anchor_count > 0)
        process_close_guarded(marks->anchors[--marks->anchor_count]);
}
