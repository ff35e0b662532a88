/* Being a good guest in the application's process: threads, forks and processors. */
#include "base/process.h"

#include "base/macros.h"
#include "base/table.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

unsigned process_generation;

static pthread_mutex_t guard_lock = PTHREAD_MUTEX_INITIALIZER;
static bool *guarded; /* by descriptor */
static size_t guarded_size;

void process_guard_begin(void)
{
    pthread_mutex_lock(&guard_lock);
}

static void guard_unlock(void)
{
    pthread_mutex_unlock(&guard_lock);
}

static void enter_child(void)
{
    process_generation++;
    for (size_t fd = 0; fd < guarded_size; fd++) {
        if (guarded[fd])
            close((int)fd);
        guarded[fd] = false;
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
        bool *larger = realloc(guarded, size);
        if (!larger)
            return false;
        memset(larger + guarded_size, 0, size - guarded_size);
        guarded = larger;
        guarded_size = size;
    }
    guarded[fd] = true;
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

void process_close_guarded(int fd)
{
    if (fd < 0)
        return;
    process_guard_begin();
    guarded[fd] = false;
    close(fd);
    guard_unlock();
}

convoy_status process_start_thread(pthread_t *thread, const char *name, void *(*run)(void *),
                                   void *argument)
{
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (error)
        return fail(CONVOY_ERR_RESOURCE, "cannot start a thread: %s", text_errno(error));
    pthread_setname_np(*thread, name);
    return CONVOY_OK;
}

void process_read_file(const char *path, char *text, size_t size)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : read(fd, text, size - 1);
    text[MAX(length, 0)] = '\0';
    if (fd >= 0)
        close(fd);
}

int process_quota(void)
{
    char text[64], *rest;
    process_read_file("/sys/fs/cgroup/cpu.max", text, sizeof text);
    long quota = strtol(text, &rest, 10), period = strtol(rest, NULL, 10);
    return quota > 0 && period > 0 ? (int)CLAMP(quota / period, 1, INT_MAX) : 0;
}

uint64_t process_namespace(const char *kind)
{
    char kernel[256] = "", path[64];
    process_read_file("/proc/sys/kernel/random/boot_id", kernel, sizeof kernel);
    if (!kernel[0])
        gethostname(kernel, sizeof kernel - 1);
    if (!kind)
        return hash_text(0, kernel);
    text_format(path, sizeof path, "/proc/thread-self/ns/%s", kind);
    struct stat status;
    return hash_text(stat(path, &status) == 0 ? status.st_ino : 0, kernel);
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
