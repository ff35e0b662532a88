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

/* ---- Memory ---- */

struct room work_pin(struct work *work, size_t size)
{
    struct block *block = work_failed(work) ? NULL : block_take(work->devices, size, &work->fault);
    if (!block)
        return (struct room){0};
    list_append(&work->blocks, &block->node);
    return (struct room){block->memory, size, block, 0};
}

struct room work_take_slots(struct work *work, size_t size, convoy_id reader)
{
    struct window *window = work_window(work);
    uint64_t slots = window ? window_take(window, size, reader) : 0;
    if (!slots)
        return (struct room){0};
    work->devices->silent_waits += !work->slots;
    work->slots |= slots;
    return (struct room){window_address(window, slots),
                         MIN(size, (size_t)__builtin_popcountll(slots) * SLOT_SIZE), NULL, slots};
}

void work_free(struct work *work, struct room *room)
{
    if (room->block)
        block_give_back(work->devices, room->block);
    if (room->slots) {
        window_free(work_window(work), room->slots);
        work->slots &= ~room->slots;
        work->devices->silent_waits -= !work->slots;
    }
    *room = (struct room){0};
}

struct view *work_view(struct work *work, const struct window_key *key)
{
    struct view *view = view_open(work->devices, work->gpu, key);
    if (!view)
        return NULL;
    put_bytes(&work->views, &view, sizeof(struct view *));
    if (!work->views.failed)
        return view;
    view_release(view);
    return NULL;
}

void work_release(struct work *work)
{
    list_each_safe (struct block, block, &work->blocks, node)
        block_give_back(work->devices, block);
    work_free(work, &(struct room){.slots = work->slots});
    for (size_t i = 0; i < work->views.size / sizeof(struct view *); i++)
        view_release(((struct view **)work->views.data)[i]);
    writer_free(&work->views);
}

/* ---- Work ---- */

static void note_queued(struct work *work, int error, int gpu, const char *action)
{
    if (check(work, error, gpu, action))
        work->unfenced |= UINT64_C(1) << gpu;
}

void work_copy(struct work *work, const struct layout *layout, size_t offset, size_t size,
               void *packed, enum layout_access access)
{
    int gpu = layout->gpu;
    bool is_in_place = layout->contiguous && (char *)layout->data + offset == packed;
    if (work_failed(work) || size == 0 || is_in_place)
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

/* The driver would copy from host to host only by waiting, so that takes the kernel for strides. */
void work_move(struct work *work, void *to, const void *from, size_t size, bool both_pinned)
{
    struct layout bytes = {.data = to,
                           .dtype = CONVOY_UINT8,
                           .gpu = (uint8_t)work->gpu,
                           .contiguous = !both_pinned,
                           .ndim = 1,
                           .shape = {(int64_t)ROUND_UP(size, CACHE_LINE)},
                           .strides = {1}};
    if (to != from)
        work_copy(work, &bytes, 0, size, (void *)from, LAYOUT_WRITE);
}

void work_reduce(struct work *work, const struct reduction *reduction)
{
    int gpu = work->gpu;
    if (!work_failed(work))
        note_queued(work,
                    work->devices->driver->reduce(context_of(work, gpu), work->lane, reduction),
                    gpu, "start a reduction");
}

static void put_aside(struct devices *devices, struct mark *mark)
{
    mark->next = devices->gpus[mark->gpu].spare_marks;
    devices->gpus[mark->gpu].spare_marks = mark;
    devices->silent_waits--;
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
    devices->silent_waits++;
    mark->gpu = gpu;
    mark->stream = stream;
    mark->is_own = stream == devices->driver->lane_stream(context_of(work, gpu), work->lane);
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

int work_fence_stream(struct work *work, struct fence *fence, int gpu, bool is_shared, void *stream)
{
    int ordinal = gpu - 1;
    if (!check(work, work->devices->driver->stream_ordinal(stream, is_shared, &ordinal), gpu,
               "take the tensor's stream"))
        return gpu;
    gpu = ordinal + 1;
    for (const struct mark *mark = fence->marks; mark; mark = mark->next)
        if (mark->gpu == gpu && mark->stream == stream)
            return gpu;
    if (devices_open(work->devices, gpu, &work->fault))
        add_mark(work, fence, gpu, stream);
    return gpu;
}

/* A query that fails says nothing of the work. The operation fails, and so starts no more; what it
 * has queued is waited for. */
bool work_passed(struct work *work, struct fence *fence)
{
    const struct driver *driver = work->devices->driver;
    for (struct mark *mark; (mark = fence->marks);) {
        struct context *context = context_of(work, mark->gpu);
        bool done = false;
        if (check(work, driver->query(context, mark->event, &done), mark->gpu,
                  "finish queued work")) {
            if (!done)
                return false;
        } else if (mark->is_own) {
            driver->drain(context, work->lane);
        }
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
