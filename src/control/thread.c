/* The control plane's thread. */
#include "control/internal.h"

#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

enum { EVENTS_PER_TURN = 64 };

void control_wake(struct control *control)
{
    if (!control->woken && control->wake_fd >= 0)
        eventfd_write(control->wake_fd, 1);
    control->woken = true;
}

bool control_poll(struct control *control, int operation, int fd, uint32_t events, void *source)
{
    struct epoll_event event = {.events = events, .data.ptr = source};
    return epoll_ctl(control->epoll_fd, operation, fd, &event) == 0;
}

static void handle(struct control *control, const struct epoll_event *event)
{
    eventfd_t ignored;
    if (event->data.ptr == &control->wake_fd) {
        eventfd_read(control->wake_fd, &ignored);
    } else if (event->data.ptr == &control->listen_fd) {
        callers_accept(control);
    } else if (event->data.ptr == &control->listener) {
        control->listener->descriptor_ready(control->listener);
    } else {
        if (event->events != EPOLLOUT)
            connection_read(control, event->data.ptr);
        connection_flush(control, event->data.ptr);
    }
}

/* While this process was stopped or starved it could hear nobody, which is no fault of theirs. */
static void excuse_silence(struct control *control)
{
    int64_t late = control->now - control->planned_wake;
    if (late < ping_interval(control))
        return;
    control->stopped_time += late;
    list_each (struct contact, contact, &control->active, active_node)
        contact->silent_since = MIN(contact->silent_since + late, control->now);
}

void control_turn(struct control *control)
{
    struct epoll_event events[EVENTS_PER_TURN];
    int64_t pause_ms = DIVIDE_UP(MAX(control->planned_wake - clock_now(), 0), MILLISECOND);
    int count = epoll_wait(control->epoll_fd, events, EVENTS_PER_TURN, (int)MIN(pause_ms, 60000));
    control_lock(control);
    control->woken = true;
    excuse_silence(control);
    callers_resume(control);
    for (int i = 0; i < count; i++)
        handle(control, &events[i]);
    int64_t wake = control->now + ping_interval(control);
    int64_t due = watch_tick(control);
    wake = MIN(wake, due);
    due = parting_tick(control);
    wake = MIN(wake, due);
    due = callers_drop(control, control->now);
    wake = MIN(wake, due);
    connection_free_closed(control);
    directory_forget(control);
    control->planned_wake = MAX(wake, control->now);
    control->woken = false;
    pthread_cond_broadcast(&control->turned);
    control_unlock(control);
}

static bool is_stopped(struct control *control)
{
    pthread_mutex_lock(&control->lock);
    bool stopped = control->phase == PHASE_STOPPED;
    control_unlock(control);
    return stopped;
}

static void *run(void *control)
{
    while (!is_stopped(control))
        control_turn(control);
    return NULL;
}

void control_await_turn(struct control *control, int64_t deadline)
{
    struct timespec time = clock_timespec(deadline);
    pthread_cond_clockwait(&control->turned, &control->lock, CLOCK_MONOTONIC, &time);
    control->now = clock_now();
}

convoy_status control_start(struct control *control)
{
    control->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    control->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (control->epoll_fd < 0 || control->wake_fd < 0 ||
        !control_poll(control, EPOLL_CTL_ADD, control->wake_fd, EPOLLIN, &control->wake_fd) ||
        !control_poll(control, EPOLL_CTL_ADD, control->listen_fd, EPOLLIN, &control->listen_fd))
        return fail(CONVOY_ERR_RESOURCE, "cannot poll sockets: %s", text_errno(errno));
    if (!control->self || control->starved)
        return fail_memory();
    control->now = control->planned_wake = clock_now();
    control->phase = PHASE_RUNNING;
    meeting_begin(control);
    convoy_status status = process_start_thread(&control->thread, "convoy-control", run, control);
    if (status != CONVOY_OK)
        control->phase = PHASE_NEW;
    return status;
}
