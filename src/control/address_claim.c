/* Writes the address file, but over nothing that is somebody else's.
 *
 * Whether the job in an old file lives is asked of its members. Two locks on the file settle what
 * that cannot. Where the file system has no locks, the members' answers alone decide. */
#include "control/address_file.h"

#include "base/clock.h"
#include "base/process.h"
#include "base/text.h"
#include "control/query.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Long enough for one lost SYN. A job whose hosts are all silent for so long is taken for dead. */
#define ANSWER_PATIENCE (3 * SECOND)

/* The bytes that are locked. */
enum {
    LOCK_WRITER, /* by whoever wrote the file, for as long as it is a member */
    LOCK_CLAIM,  /* by another job, while it decides and replaces the file */
};

static int open_guarded(const char *path, int flags)
{
    process_guard_begin();
    return process_guard_end(open(path, flags | O_CLOEXEC | O_NONBLOCK));
}

/* False only if another holds it. */
static bool take_lock(int fd, int byte, short type)
{
    struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};
    return fcntl(fd, F_OFD_SETLK, &lock) == 0 || (errno != EAGAIN && errno != EACCES);
}

static bool writer_lives(int fd)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = LOCK_WRITER, .l_len = 1};
    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

static convoy_status refuse(const char *path, const char *problem)
{
    return fail(CONVOY_ERR_ARGUMENT, "setting `address_file`: %s %s, and is left as it is",
                text_quote(path).text, problem);
}

static convoy_status fail_writing(const char *path, int error)
{
    return fail(error == ENOENT || error == ENOTDIR ? CONVOY_ERR_ARGUMENT : CONVOY_ERR_RESOURCE,
                "setting `address_file`: cannot write %s: %s", text_quote(path).text,
                text_errno(error));
}

/* The writer's lock alone proves nothing, as NFS keeps that of a dead host for minutes. It speaks
 * for a job that is stopped, or that keeps to the loopback of another host or container. */
static bool shows_life(const struct query *query, bool is_locked)
{
    return query->status == CONVOY_OK || query->is_of_other_version ||
           (is_locked && (query->is_mute || net_is_loopback(&query->endpoints[0])));
}

static convoy_status check_dead(const char *path, int fd, const struct address_file *old)
{
    size_t count = (size_t)old->count;
    struct query *queries = calloc(count, sizeof *queries);
    if (!queries)
        return fail_memory();
    process_forget_shortage();
    for (size_t i = 0; i < count; i++)
        query_aim(&queries[i], old->members[i]);
    queries_run(&old->job, queries, count, ANSWER_PATIENCE, true);
    bool is_locked = writer_lives(fd), lives = false;
    for (size_t i = 0; i < count; i++)
        lives |= shows_life(&queries[i], is_locked);
    queries_free(queries, count);
    return lives ? refuse(path, "belongs to another job that is still running")
                 : process_check_shortage();
}

static bool is_still_there(const char *path, const struct stat *opened)
{
    struct stat status;
    return stat(path, &status) == 0 && status.st_ino == opened->st_ino &&
           status.st_dev == opened->st_dev;
}

/* `fd` is the file at `path`. The claim lasts until it is closed. */
static convoy_status take_claim(const char *path, int fd, const struct stat *opened,
                                const struct address_file *old)
{
    if (!take_lock(fd, LOCK_CLAIM, F_WRLCK) || !is_still_there(path, opened))
        return refuse(path, "is being taken by another job");
    return old->count > 0 ? check_dead(path, fd, old) : CONVOY_OK;
}

static convoy_status claim(const char *path, int fd, const struct job *job)
{
    struct address_file old = {0};
    struct stat opened;
    if (fstat(fd, &opened) != 0)
        return fail_writing(path, errno);
    convoy_status status = opened.st_size == 0 ? CONVOY_OK : address_file_read(path, &old);
    if (status == CONVOY_ERR_RESOURCE)
        return fail(status, "setting `address_file`: %s", convoy_last_error());
    if (status != CONVOY_OK)
        return refuse(path, "is not an address file that this Convoy can read");
    if (old.count > 0 && memcmp(old.job.id, job->id, JOB_ID_SIZE) == 0)
        return CONVOY_OK;
    return take_claim(path, fd, &opened, &old);
}

convoy_status address_file_inherit(const char *path, const char *role, bool has_key,
                                   struct job *job, int *claim)
{
    struct address_file old = {0};
    struct stat opened;
    int fd = open_guarded(path, O_RDWR);
    bool is_predecessors = fd >= 0 && fstat(fd, &opened) == 0 && S_ISREG(opened.st_mode) &&
                           address_file_read(path, &old) == CONVOY_OK;
    struct job heir = has_key ? *job : old.job;
    handshake_derive_id(&heir, role);
    is_predecessors &= memcmp(heir.id, old.job.id, JOB_ID_SIZE) == 0;
    convoy_status status = CONVOY_OK;
    old.count = 1; /* its writer; the others are meant to be alive */
    if (is_predecessors)
        status = take_claim(path, fd, &opened, &old);
    *claim = is_predecessors && status == CONVOY_OK ? fd : -1;
    if (*claim >= 0)
        memcpy(job->key, heir.key, JOB_KEY_SIZE);
    else
        process_close_guarded(fd);
    return status;
}

/* Of two jobs that find no file, only one can link it. Not every file system has links. */
static bool put_in_place(const char *temporary, const char *path, bool replaces)
{
    if (!replaces && link(temporary, path) == 0) {
        unlink(temporary);
        return true;
    }
    return (replaces || errno != EEXIST) && rename(temporary, path) == 0;
}

static convoy_status publish(const char *path, const struct address_file *file, bool replaces,
                             int *lock)
{
    char temporary[PATH_MAX + 8];
    text_format(temporary, sizeof temporary, "%s.XXXXXX", path);
    int fd = mkostemp(temporary, O_CLOEXEC);
    if (fd < 0)
        return fail_writing(path, errno);
    bool written = address_file_print(fd, file);
    /* NFS reports a failed write only on closing. */
    if (close(fd) == 0 && written)
        *lock = open_guarded(temporary, O_RDONLY);
    if (*lock >= 0 && take_lock(*lock, LOCK_WRITER, F_RDLCK) &&
        put_in_place(temporary, path, replaces))
        return CONVOY_OK;
    int error = errno;
    unlink(temporary);
    process_close_guarded(*lock);
    *lock = -1;
    return error == EEXIST ? refuse(path, "has just been made by another job, or links to nothing")
                           : fail_writing(path, error);
}

convoy_status address_file_write(const char *path, const struct address_file *file, int *lock)
{
    struct stat found;
    *lock = -1;
    if (stat(path, &found) == 0 && !S_ISREG(found.st_mode))
        return refuse(path, "is not a regular file");
    int old = open_guarded(path, O_RDWR);
    if (old < 0 && errno != ENOENT)
        return fail_writing(path, errno);
    convoy_status status = old < 0 ? CONVOY_OK : claim(path, old, &file->job);
    if (status == CONVOY_OK)
        status = publish(path, file, old >= 0, lock);
    process_close_guarded(old);
    return status;
}
