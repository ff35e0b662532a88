/* The Trace Event format: a JSON array of one event a line, whose closing bracket may be missing.
 *
 * Members append whole pages, padded with blanks, and no event crosses one. The kernel cuts short
 * the write of a killed process only between pages, so the file is well formed at any moment. */
#include "base/trace.h"

#include "base/clock.h"
#include "base/process.h"
#include "base/table.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define HEADER "[{\"ph\":\"M\",\"pid\":0,\"name\":\"convoy_trace\",\"args\":{}},\n"
#define FLUSH_INTERVAL (50 * MILLISECOND)

enum { PAGE = 4096, BUFFER_SIZE = 1024 * PAGE, MOST_TEXT = 1600 };

struct trace {
    pthread_mutex_t mutex;
    pthread_cond_t filled;
    char *buffer; /* one of the two; the thread writes the other */
    size_t used;
    uint64_t dropped;
    bool is_closing;

    pthread_t thread;
    int fd, pid;
    int64_t epoch; /* the calendar's time at the monotonic clock's zero */
    char buffers[2][BUFFER_SIZE];
};

/* ---- Events ---- */

struct event {
    char text[PAGE];
    size_t length;
};

static void put(struct event *event, const char *text)
{
    event->length = (size_t)(stpcpy(event->text + event->length, text) - event->text);
}

static void put_string(struct event *event, const char *before, const char *text)
{
    put(event, before);
    for (size_t limit = event->length + MOST_TEXT; *text && event->length < limit; text++)
        put(event, text_json_byte(*text).text);
    put(event, "\"");
}

static void compose(struct event *event, const struct trace *trace, const char *phase,
                    const char *name, const char *key, const char *value)
{
    static _Thread_local int thread;
    int64_t now = trace->epoch + clock_now();
    thread = thread ? thread : gettid();
    text_format(event->text, sizeof event->text,
                "{\"ph\":%s,\"pid\":%d,\"tid\":%d,\"ts\":%" PRId64 ".%03d", phase, trace->pid,
                thread, now / MICROSECOND, (int)(now % MICROSECOND));
    event->length = strlen(event->text);
    if (name)
        put_string(event, ",\"name\":\"", name);
    if (value && value[0]) {
        put(event, ",\"args\":{\"");
        put(event, key);
        put_string(event, "\":\"", value);
        put(event, "}");
    }
    put(event, "},\n");
}

static void pad(struct trace *trace)
{
    size_t blanks = -trace->used % PAGE;
    memset(trace->buffer + trace->used, ' ', blanks);
    trace->used += blanks;
    if (blanks > 0)
        trace->buffer[trace->used - 1] = '\n';
}

/* With the mutex held. */
static void keep(struct trace *trace, const struct event *event)
{
    size_t before = trace->used;
    if (trace->used % PAGE + event->length > PAGE)
        pad(trace);
    if (trace->used == BUFFER_SIZE) {
        trace->dropped++;
        return;
    }
    memcpy(trace->buffer + trace->used, event->text, event->length);
    trace->used += event->length;
    if (before < BUFFER_SIZE / 4 && trace->used >= BUFFER_SIZE / 4)
        pthread_cond_signal(&trace->filled);
}

static void add(struct trace *trace, const char *phase, const char *name, const char *key,
                const char *value)
{
    struct event event;
    compose(&event, trace, phase, name, key, value);
    pthread_mutex_lock(&trace->mutex);
    keep(trace, &event);
    pthread_mutex_unlock(&trace->mutex);
}

void trace_name(struct trace *trace, convoy_id id, const char *name)
{
    char label[CONVOY_MAX_NAME + 32];
    text_format(label, sizeof label, "member %" PRIu64 " (%s)", id, name);
    add(trace, "\"M\"", "process_name", "name", label);
}

void trace_begin(struct trace *trace, const char *name, const char *detail)
{
    add(trace, "\"B\"", name, "in", detail);
}

void trace_end(struct trace *trace, const char *detail)
{
    add(trace, "\"E\"", NULL, "ended", detail);
}

#define INSTANT "\"i\",\"s\":\"p\""

void trace_mark(struct trace *trace, const char *name, const char *detail)
{
    add(trace, INSTANT, name, "detail", detail);
}

/* ---- The file ---- */

/* NFS appends in the right place only under a lock. Its holder may be frozen, and the file system
 * may have no locks; a local one needs none. */
static void set_lock(int fd, short type)
{
    enum { TRIES = 200 };
    struct flock lock = {.l_type = type};
    for (int i = 0; fcntl(fd, F_OFD_SETLK, &lock) != 0 && errno == EAGAIN && i < TRIES; i++)
        usleep(1000);
}

/* After a short write, for a full disk say, the file ends with half an event, which is taken off.
 */
static bool append(int fd, const char *pages, size_t size)
{
    struct stat file;
    ssize_t written = write(fd, pages, size);
    if (written > 0 && written % PAGE != 0 && fstat(fd, &file) == 0 &&
        ftruncate(fd, file.st_size / PAGE * PAGE) == 0)
        errno = ENOSPC;
    return written == (ssize_t)size;
}

static void note_drops(struct trace *trace, const char *why)
{
    struct event event;
    char name[64];
    text_format(name, sizeof name, "%" PRIu64 " events were dropped", trace->dropped);
    compose(&event, trace, INSTANT, trace->dropped ? name : "events were dropped", "detail", why);
    trace->dropped = 0;
    keep(trace, &event);
}

static void *write_events(void *argument)
{
    struct trace *trace = argument;
    pthread_mutex_lock(&trace->mutex);
    for (int last_turns = 2; last_turns > 0; last_turns -= trace->is_closing) {
        struct timespec due = clock_timespec(clock_now() + FLUSH_INTERVAL);
        if (!trace->is_closing && trace->used < BUFFER_SIZE / 4)
            pthread_cond_clockwait(&trace->filled, &trace->mutex, CLOCK_MONOTONIC, &due);
        if (trace->used == 0)
            continue;
        pad(trace);
        const char *pages = trace->buffer;
        size_t size = trace->used;
        trace->buffer = trace->buffers[pages == trace->buffers[0]];
        trace->used = 0;
        if (trace->dropped)
            note_drops(trace, "the file was written too slowly");
        pthread_mutex_unlock(&trace->mutex);
        set_lock(trace->fd, F_WRLCK);
        int error = append(trace->fd, pages, size) ? 0 : errno;
        set_lock(trace->fd, F_UNLCK);
        pthread_mutex_lock(&trace->mutex);
        if (error)
            note_drops(trace, text_errno(error));
    }
    pthread_mutex_unlock(&trace->mutex);
    return NULL;
}

/* Returns what is wrong, or NULL. */
static const char *begin_file(struct trace *trace)
{
    struct stat file;
    char head[sizeof HEADER] = "";
    if (fstat(trace->fd, &file) != 0 || !S_ISREG(file.st_mode))
        return "it is no regular file";
    if (file.st_size > 0)
        return pread(trace->fd, head, sizeof head - 1, 0) > 0 && strcmp(head, HEADER) == 0
                   ? NULL
                   : "it exists, and is no trace of Convoy's";
    trace->used = (size_t)(stpcpy(trace->buffer, HEADER) - trace->buffer);
    pad(trace);
    trace->used = 0;
    return append(trace->fd, trace->buffer, PAGE) ? NULL : text_errno(errno);
}

static convoy_status open_file(struct trace *trace, const char *path)
{
    process_guard_begin();
    trace->fd =
        process_guard_end(open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0666));
    convoy_status status =
        trace->fd < 0 && process_is_shortage(errno) ? CONVOY_ERR_RESOURCE : CONVOY_ERR_ARGUMENT;
    const char *obstacle = trace->fd < 0 ? text_errno(errno) : NULL;
    if (!obstacle) {
        set_lock(trace->fd, F_WRLCK);
        obstacle = begin_file(trace);
        set_lock(trace->fd, F_UNLCK);
    }
    return obstacle ? fail(status, "setting `trace` is %s, which cannot be written: %s",
                           text_quote(path).text, obstacle)
                    : CONVOY_OK;
}

static void destroy(struct trace *trace)
{
    if (trace->fd >= 0)
        process_close_guarded(trace->fd);
    pthread_cond_destroy(&trace->filled);
    pthread_mutex_destroy(&trace->mutex);
    free(trace);
}

convoy_status trace_open(const char *path, struct trace **opened)
{
    struct timespec calendar;
    struct trace *trace = calloc(1, sizeof *trace);
    if (!trace)
        return fail_memory();
    pthread_mutex_init(&trace->mutex, NULL);
    pthread_cond_init(&trace->filled, NULL);
    trace->buffer = trace->buffers[0];
    clock_gettime(CLOCK_REALTIME, &calendar);
    trace->epoch = calendar.tv_sec * SECOND + calendar.tv_nsec - clock_now();
    /* Real process ids repeat from host to host, and in containers all may be 1. */
    trace->pid = 1 + (int)(hash_mix((uint64_t)clock_now(), (uint64_t)getpid()) >> 34);
    convoy_status status = open_file(trace, path);
    if (status == CONVOY_OK)
        status = process_start_thread(&trace->thread, "convoy-trace", write_events, trace);
    if (status == CONVOY_OK)
        *opened = trace;
    else
        destroy(trace);
    return status;
}

void trace_close(struct trace *trace)
{
    pthread_mutex_lock(&trace->mutex);
    trace->is_closing = true;
    pthread_cond_signal(&trace->filled);
    pthread_mutex_unlock(&trace->mutex);
    pthread_join(trace->thread, NULL);
    destroy(trace);
}
