/* Being a good guest in the application's process: threads, forks and processors. */
#include "base/process.h"

#include "base/macros.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { GROUP_FILE_SIZE = 64 };

unsigned process_generation;

static pthread_mutex_t guard_lock = PTHREAD_MUTEX_INITIALIZER;
static ino_t *guarded; /* by descriptor; 0 for none. A foreign one may have been reused */
static size_t guarded_size;

void process_guard_begin(void)
{
    pthread_mutex_lock(&guard_lock);
}

static void guard_unlock(void)
{
    pthread_mutex_unlock(&guard_lock);
}

static ino_t inode_of(size_t fd)
{
    struct stat status;
    return fstat((int)fd, &status) == 0 ? status.st_ino : 0;
}

static void enter_child(void)
{
    process_generation++;
    for (size_t fd = 0; fd < guarded_size; fd++) {
        if (guarded[fd] && guarded[fd] == inode_of(fd))
            close((int)fd);
        guarded[fd] = 0;
    }
    guard_unlock();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(process_guard_begin, guard_unlock, enter_child);
}

static bool guard(size_t fd)
{
    if (fd >= guarded_size) {
        size_t size = 2 * fd + 64;
        ino_t *larger = realloc(guarded, size * sizeof *larger);
        if (!larger)
            return false;
        memset(larger + guarded_size, 0, (size - guarded_size) * sizeof *larger);
        guarded = larger;
        guarded_size = size;
    }
    guarded[fd] = inode_of(fd);
    return true;
}

int process_guard_end(int fd)
{
    if (fd >= 0 && !guard((size_t)fd)) {
        close(fd);
        fd = -1;
        errno = ENOMEM;
    }
    guard_unlock();
    return fd;
}

void process_guard_foreign(int fd)
{
    (void)guard((size_t)fd);
}

void process_close_guarded(int fd)
{
    if (fd < 0)
        return;
    process_guard_begin();
    guarded[fd] = 0;
    close(fd);
    guard_unlock();
}

/* A fault whose signal is blocked kills at once, past the crash reporter or the write barrier that
 * the application has installed. */
void process_block_signals(sigset_t *previous)
{
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    sigset_t blocked;
    sigfillset(&blocked);
    for (size_t i = 0; i < COUNT_OF(faults); i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, previous);
}

convoy_status process_start_thread(pthread_t *thread, const char *name, void *(*run)(void *),
                                   void *argument)
{
    sigset_t previous;
    process_block_signals(&previous);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (error)
        return fail(CONVOY_ERR_RESOURCE, "cannot start a thread: %s", text_errno(error));
    pthread_setname_np(*thread, name);
    return CONVOY_OK;
}

bool process_is_shortage(int error)
{
    return error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS;
}

static _Thread_local int shortage;

void process_note_failure(int error)
{
    if (process_is_shortage(error))
        shortage = error;
}

void process_forget_shortage(void)
{
    shortage = 0;
}

convoy_status process_check_shortage(void)
{
    return shortage
               ? fail(CONVOY_ERR_RESOURCE, "cannot examine this host: %s", text_errno(shortage))
               : CONVOY_OK;
}

void process_read_file(const char *path, char *text, size_t size)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, text, size - 1);
    if (length < 0)
        process_note_failure(errno);
    text[MAX(length, 0)] = '\0';
    if (fd >= 0)
        close(fd);
}

static void read_group_file(const char *hierarchy, const char *group, const char *name,
                            char text[GROUP_FILE_SIZE])
{
    char path[PATH_MAX];
    text_format(path, sizeof path, "/sys/fs/cgroup%s%s/%s", hierarchy, group, name);
    process_read_file(path, text, GROUP_FILE_SIZE);
}

/* INT_MAX for no limit. Version 2 has quota and period in one file, and version 1 in two. */
static int quota_of_group(const char *group, bool version_2)
{
    char first[GROUP_FILE_SIZE], second[GROUP_FILE_SIZE], *rest;
    read_group_file(version_2 ? "" : "/cpu", group, version_2 ? "cpu.max" : "cpu.cfs_quota_us",
                    first);
    long quota = strtol(first, &rest, 10);
    if (quota > 0 && !version_2)
        read_group_file("/cpu", group, "cpu.cfs_period_us", rest = second);
    long period = strtol(rest, NULL, 10);
    return quota > 0 && period > 0 ? (int)CLAMP(quota / period, 1, INT_MAX) : INT_MAX;
}

/* Every group above this process's limits it too. Going up also finds the group of a container that
 * is told its path on the host, but has it mounted at the top. */
int process_quota(void)
{
    char lines[4096], *rest;
    int quota = INT_MAX;
    process_read_file("/proc/self/cgroup", lines, sizeof lines);
    for (char *line = strtok_r(lines, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        char *controllers = strchr(line, ':'), *group = strchr(line, '/'), list[128];
        if (!controllers || !group || group < controllers + 2)
            continue;
        text_format(list, sizeof list, ",%.*s,", (int)(group - controllers - 2), controllers + 1);
        bool version_2 = strcmp(list, ",,") == 0;
        if (!version_2 && !strstr(list, ",cpu,"))
            continue;
        for (char *end = strchr(group, '\0'); end; end = strrchr(group, '/')) {
            *end = '\0';
            int limit = quota_of_group(group, version_2);
            quota = MIN(quota, limit);
        }
    }
    return quota == INT_MAX ? 0 : quota;
}

/* Each stand-in is open in the direction that its stream is not used in, so using it still fails.
 */
void process_reserve_streams(void)
{
    process_guard_begin();
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        if (fcntl(stream, F_GETFD) >= 0)
            continue;
        int fd = open("/dev/null", (stream == STDIN_FILENO ? O_WRONLY : O_RDONLY) | O_CLOEXEC);
        if (fd > STDERR_FILENO)
            close(fd);
    }
    guard_unlock();
}

/* The kernel is asked, since it alone knows whether a capability lifts the limit. It applies the
 * same rule to a locked mapping, and one that cannot be accessed takes no memory. */
bool process_can_pin(size_t bytes)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        return true;
    char status[4096];
    process_read_file("/proc/self/status", status, sizeof status);
    const char *pinned = strstr(status, "VmPin:");
    if (pinned)
        bytes += strtoull(pinned + strlen("VmPin:"), NULL, 10) * KIB;
    void *trial = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    if (trial != MAP_FAILED)
        munmap(trial, bytes);
    return trial != MAP_FAILED;
}
