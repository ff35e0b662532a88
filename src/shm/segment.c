/* Memory that one process makes, and others of its user on its host map.
 *
 * System V comes first: its segments are not bounded by the size of /dev/shm, and reach into other
 * containers. Failing that, a segment is a file of /dev/shm that never has a name, and peers open
 * it through /proc. */
#include "shm/segment.h"

#include "base/clock.h"
#include "base/process.h"
#include "base/table.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* A fork copies this much at most, which takes some tens of milliseconds. */
#define COPIED_AT_FORK (64 * MIB)

#define HUGE_PAGE (2 * MIB)
#define HUGE_PAGE_FLAGS (SHM_HUGETLB | 21 << MAP_HUGE_SHIFT)

/* A segment begins with a stamp, so that a peer can tell that it has mapped the right one. */
enum { STAMP_SIZE = 2 * CACHE_LINE };

struct stamp {
    uint64_t nonce, size;
};

/* ---- Forks ---- */

/* Held across a fork, and from the making of a mapping until it is kept from children. */
static pthread_mutex_t fork_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list bequests = {&bequests, &bequests};

/* Shared memory cannot be copied on write, and the parent may change it as soon as it runs again.
 * So it is copied before the fork. */
static void copy_bequests(void)
{
    pthread_mutex_lock(&fork_lock);
    size_t room = COPIED_AT_FORK;
    list_each (struct segment, segment, &bequests, bequest_node) {
        size_t size = ((const struct stamp *)segment->start)->size;
        segment->copy = size > room ? MAP_FAILED
                                    : mmap(NULL, segment->length, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        if (segment->copy == MAP_FAILED)
            continue;
        memcpy(segment->copy, segment->start, STAMP_SIZE + size);
        room -= size;
    }
}

static void drop_copies(void)
{
    list_each (struct segment, segment, &bequests, bequest_node)
        if (segment->copy != MAP_FAILED)
            munmap(segment->copy, segment->length);
    pthread_mutex_unlock(&fork_lock);
}

/* What was not copied stays readable. Zeros in its place would be a wrong answer that nobody sees.
 The C library's mremap may be hooked by UCX, which drops its last argument. */
static void inherit_copies(void)
{
    list_each (struct segment, segment, &bequests, bequest_node)
        if (segment->copy == MAP_FAILED ||
            syscall(SYS_mremap, segment->copy, segment->length, segment->length,
                    MREMAP_MAYMOVE | MREMAP_FIXED, segment->start) == -1)
            mprotect(segment->start, segment->length, PROT_READ);
    list_init(&bequests);
    pthread_mutex_unlock(&fork_lock);
}

/* Later than those of process.c, so that a fork takes the two locks in the order that is used here.
 */
static void watch_forks(void)
{
    pthread_atfork(copy_bequests, drop_copies, inherit_copies);
}

static void hold_forks(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&fork_lock);
}

static void allow_forks(struct segment *segment)
{
    if (segment->start) {
        madvise(segment->start, segment->length, MADV_DONTFORK);
        segment->contents = segment->start + STAMP_SIZE;
        list_init(&segment->bequest_node);
    }
    pthread_mutex_unlock(&fork_lock);
}

void segment_bequeath(struct segment *segment)
{
    hold_forks();
    madvise(segment->start, segment->length, MADV_DOFORK);
    list_append(&bequests, &segment->bequest_node);
    pthread_mutex_unlock(&fork_lock);
}

/* ---- System V ---- */

struct order {
    struct segment *segment;
    bool tried;
    int error;
};

/* It takes no lock, since the holder might die meanwhile. So it avoids the C library's shmat too,
 * which UCX hooks. */
__attribute__((no_sanitize_address)) static int fill_order(void *argument)
{
    struct order *order = argument;
    struct segment *segment = order->segment;
    size_t huge = ROUND_UP(segment->length, HUGE_PAGE);
    long id = huge < 2 * segment->length
                  ? syscall(SYS_shmget, IPC_PRIVATE, huge, 0600 | HUGE_PAGE_FLAGS)
                  : -1;
    size_t length = id < 0 ? segment->length : huge;
    if (id < 0)
        id = syscall(SYS_shmget, IPC_PRIVATE, length, 0600);
    long start = id < 0 ? -1 : syscall(SYS_shmat, id, NULL, 0);
    order->error = errno;
    order->tried = true;
    if (id >= 0)
        syscall(SYS_shmctl, id, IPC_RMID, NULL);
    if (start != -1) {
        segment->start = (char *)start; /* NOLINT(performance-no-int-to-ptr) */
        segment->length = length;
        segment->id = (int)id;
    }
    return 0;
}

/* A segment can be marked for removal only once it is attached, and stays for ever if its maker is
 * killed before that. So the maker is a process of its own, which shares this one's memory for
 * three system calls, and which the application neither hears of nor can wait for. */
static void delegate(struct order *order)
{
#ifdef __SANITIZE_THREAD__ /* it takes every clone for a fork */
    (void)order;
#else
    _Alignas(16) char stack[32 * KIB];
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    /* Valgrind ends a process that shares any other set of these. */
    pid_t maker = clone(fill_order, stack + sizeof stack, CLONE_VM | CLONE_FS | CLONE_FILES, order);
    /* Unlike waitpid, this is no point at which the thread could be cancelled. */
    while (maker > 0 && syscall(SYS_wait4, maker, NULL, __WCLONE, NULL) < 0 && errno != ECHILD)
        continue;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
#endif
}

/* These four return an errno value. */
static int make_system_v(struct segment *segment)
{
    struct order order = {.segment = segment};
    delegate(&order);
    if (!order.tried)
        fill_order(&order);
    return segment->start ? 0 : order.error;
}

static int map_system_v(struct segment *segment, int id)
{
    struct shmid_ds status;
    void *start = shmat(id, NULL, 0);
    if (start == MAP_FAILED)
        return errno;
    if (shmctl(id, IPC_STAT, &status) != 0 || status.shm_segsz < segment->length) {
        shmdt(start);
        return ESTALE;
    }
    segment->start = start;
    segment->length = status.shm_segsz;
    return 0;
}

/* ---- Files ---- */

static int open_file(const char *path, int flags)
{
    process_guard_begin();
    return process_guard_end(open(path, flags | O_RDWR | O_CLOEXEC, 0600));
}

static int map_descriptor(struct segment *segment, int fd)
{
    void *start = mmap(NULL, segment->length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (start == MAP_FAILED)
        return errno;
    segment->start = start;
    segment->is_file = true;
    return 0;
}

/* Its room is claimed now, or a full /dev/shm would be a SIGBUS later. A signal would undo that. */
static int make_file(struct segment *segment)
{
    struct stat status;
    sigset_t previous;
    int fd = open_file("/dev/shm", O_TMPFILE);
    if (fd < 0)
        return errno;
    process_block_signals(&previous);
    int error = posix_fallocate(fd, 0, (off_t)segment->length);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (!error)
        error = fstat(fd, &status) != 0 ? errno : map_descriptor(segment, fd);
    if (error) {
        process_close_guarded(fd);
        return error;
    }
    segment->id = fd;
    segment->inode = status.st_ino; /* NOLINT(clang-analyzer-core.uninitialized.Assign) */
    return 0;
}

static bool is_that_file(const struct segment *segment, const struct stat *status)
{
    return S_ISREG(status->st_mode) && status->st_ino == segment->inode &&
           (size_t)status->st_size == segment->length;
}

/* The numbers may be another's by now, and merely opening a device can have effects. */
static int map_file(struct segment *segment, int process, int their_fd)
{
    char path[64];
    struct stat status;
    text_format(path, sizeof path, "/proc/%d/fd/%d", process, their_fd);
    if (stat(path, &status) != 0)
        return errno;
    if (!is_that_file(segment, &status))
        return ESTALE;
    int fd = open_file(path, O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return errno;
    int error = fstat(fd, &status) == 0 && is_that_file(segment, &status)
                    ? map_descriptor(segment, fd)
                    : ESTALE;
    process_close_guarded(fd);
    return error;
}

/* ---- Both ---- */

static struct segment blank(size_t size)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return (struct segment){.length = ROUND_UP(STAMP_SIZE + size, page), .id = -1};
}

bool segment_make(struct segment *segment, size_t size)
{
    *segment = blank(size);
    hold_forks();
    int first = make_system_v(segment), second = first ? make_file(segment) : 0;
    allow_forks(segment);
    if (!segment->start) {
        char reason[128];
        text_copy(reason, sizeof reason, text_errno(first));
        error_record(CONVOY_ANY_PEER,
                     "cannot allocate shared memory: System V: %s; /dev/shm: %s (check "
                     "kernel.shmall and /dev/shm)",
                     reason, text_errno(second));
        return false;
    }
    *(struct stamp *)segment->start =
        (struct stamp){hash_mix((uint64_t)clock_now(), (uint64_t)getpid()), size};
    return true;
}

void segment_put_key(const struct segment *segment, struct writer *key)
{
    put_u8(key, segment->is_file);
    put_u32(key, (uint32_t)segment->id);
    put_u32(key, (uint32_t)getpid());
    put_u64(key, segment->inode);
    put_u64(key, ((const struct stamp *)segment->start)->nonce);
}

bool segment_map(struct segment *segment, size_t size, struct reader *key)
{
    *segment = blank(size);
    bool is_file = get_u8(key);
    int id = (int)get_u32(key), process = (int)get_u32(key);
    segment->inode = get_u64(key);
    struct stamp stamp = {get_u64(key), size};
    hold_forks();
    int error = key->failed || size > PTRDIFF_MAX / 2 ? EBADMSG
                : is_file                             ? map_file(segment, process, id)
                                                      : map_system_v(segment, id);
    allow_forks(segment);
    if (segment->start && memcmp(segment->start, &stamp, sizeof stamp) == 0)
        return true;
    segment_release(segment);
    error_record(CONVOY_ANY_PEER, "cannot map the peer's memory: %s",
                 error == EINVAL || error == EIDRM || error == ESTALE || error == 0
                     ? "it is gone"
                     : text_errno(error));
    return false;
}

void segment_release(struct segment *segment)
{
    if (!segment->start)
        return;
    hold_forks();
    list_remove(&segment->bequest_node);
    /* Not shmdt: UCX's hook would read all of /proc/self/maps for the length, in the middle of a
     * recovery. */
    munmap(segment->start, segment->length);
    if (segment->is_file)
        process_close_guarded(segment->id);
    *segment = (struct segment){0};
    allow_forks(segment);
}
