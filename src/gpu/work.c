/* Queues copies and reductions, and polls the events behind them. */
#include "gpu/work.h"

#include <stdlib.h>

static struct context *context_of(const struct work *work, int gpu)
{
    return work->devices->gpus[gpu].context;
}

static bool check(struct work *work, int error, int gpu, const char *action)
{
    return devices_check(work->devices, error, gpu, action, &work->fault);
}

static void note_queued(struct work *work, int error, int gpu, const char *action)
{
    if (check(work, error, gpu, action))
        work->unfenced |= UINT64_C(1) << gpu;
}

void work_copy(struct work *work, const struct layout *layout, size_t offset, size_t size,
               void *packed, enum layout_access access)
{
    int gpu = layout->gpu;
    if (work_failed(work) || size == 0)
        return;
    if (gpu)
        note_queued(work,
                    work->devices->driver->copy(context_of(work, gpu), work->lane, layout, offset,
                                                size, packed, access),
                    gpu, "copy a tensor");
    else if (access == LAYOUT_READ)
        layout_read(layout, offset, size, packed);
    else
        layout_write(layout, offset, size, packed);
}

void work_reduce(struct work *work, int gpu, const struct reduction *reduction)
{
    if (!work_failed(work))
        note_queued(work,
                    work->devices->driver->reduce(context_of(work, gpu), work->lane, reduction),
                    gpu, "start a reduction");
}

static void put_aside(struct devices *devices, struct mark *mark)
{
    mark->next = devices->gpus[mark->gpu].spare_marks;
    devices->gpus[mark->gpu].spare_marks = mark;
    devices->marks_pending--;
}

static bool add_mark(struct work *work, struct fence *fence, int gpu, void *stream)
{
    struct devices *devices = work->devices;
    struct mark *mark = devices->gpus[gpu].spare_marks;
    if (mark) {
        devices->gpus[gpu].spare_marks = mark->next;
    } else if (!(mark = calloc(1, sizeof *mark))) {
        fault_set(&work->fault, CONVOY_ERR_RESOURCE, CONVOY_ANY_PEER, "out of memory");
        return false;
    }
    devices->marks_pending++;
    mark->gpu = gpu;
    mark->stream = stream;
    if (!check(work, devices->driver->record(context_of(work, gpu), stream, &mark->event), gpu,
               "record an event in a stream")) {
        put_aside(devices, mark);
        return false;
    }
    mark->next = fence->marks;
    fence->marks = mark;
    return true;
}

/* Without a mark, only waiting can tell that a tensor is no longer in use. */
static bool mark_lane(struct work *work, struct fence *fence, int gpu)
{
    const struct driver *driver = work->devices->driver;
    if (add_mark(work, fence, gpu, driver->lane_stream(context_of(work, gpu), work->lane)))
        return true;
    driver->drain(context_of(work, gpu), work->lane);
    return false;
}

void work_follow(struct work *work, int gpu, int other)
{
    struct fence fence = {0};
    if (!other || other == gpu || !mark_lane(work, &fence, other))
        return;
    check(work,
          work->devices->driver->follow(context_of(work, gpu), work->lane, fence.marks->event), gpu,
          "wait for another GPU");
    work_forget(work, &fence);
}

void work_fence(struct work *work, struct fence *fence)
{
    for (; work->unfenced; work->unfenced &= work->unfenced - 1)
        mark_lane(work, fence, __builtin_ctzll(work->unfenced));
}

void work_fence_stream(struct work *work, struct fence *fence, int gpu, void *stream)
{
    int ordinal = gpu - 1;
    if (!check(work, work->devices->driver->stream_ordinal(stream, &ordinal), gpu,
               "take the tensor's stream"))
        return;
    gpu = ordinal + 1;
    for (const struct mark *mark = fence->marks; mark; mark = mark->next)
        if (mark->gpu == gpu && mark->stream == stream)
            return;
    if (devices_open(work->devices, gpu, &work->fault))
        add_mark(work, fence, gpu, stream);
}

/* An error here has ended all work of its context, so the mark counts as passed. */
bool work_passed(struct work *work, struct fence *fence)
{
    for (struct mark *mark; (mark = fence->marks);) {
        bool done = false;
        int error = work->devices->driver->query(context_of(work, mark->gpu), mark->event, &done);
        if (check(work, error, mark->gpu, "finish queued work") && !done)
            return false;
        fence->marks = mark->next;
        put_aside(work->devices, mark);
    }
    return true;
}

void work_forget(struct work *work, struct fence *fence)
{
    for (struct mark *mark; (mark = fence->marks); put_aside(work->devices, mark))
        fence->marks = mark->next;
}

void fence_merge(struct fence *to, struct fence *from)
{
    for (struct mark *mark; (mark = from->marks); to->marks = mark) {
        from->marks = mark->next;
        mark->next = to->marks;
    }
}
