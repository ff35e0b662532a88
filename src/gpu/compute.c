/* Queues the copies and the reduction of one step. The result is made where it is needed first: in
 * the window, in pinned memory or in its store. It is copied from there to the rest. */
#include "gpu/offload.h"

struct job {
    struct offload *offload;
    struct work *work;
    const struct collective *collective;
    const struct step *step;
    struct offloaded_step *queued;
    bool needs_pinned;
    char *store; /* where the result is to be kept, if the GPU can write it there in one go */
};

/* NULL unless it is contiguous on the work's GPU. */
static char *reach(const struct job *job, const struct operand *operand, size_t offset)
{
    return operand->data && operand->tensors->gpu == job->work->gpu ? operand->data + offset : NULL;
}

static char *buffer_at(const struct job *job, int place, size_t offset)
{
    struct room *buffers = &job->offload->buffers;
    if (!buffers->memory)
        *buffers = work_pin(job->work, 2 * FRAME_MAX);
    return buffers->memory ? buffers->memory + (place == PLACE_PACKET) * FRAME_MAX + offset : NULL;
}

/* For bytes that stay with this step. */
static struct room take_spare(const struct job *job, size_t size)
{
    struct room room = {0};
    if (job->work->is_on_one)
        room = work_take_slots(job->work, size, CONVOY_ANY_PEER);
    return room.memory ? room : work_pin(job->work, size);
}

static void pack(const struct job *job, char *to)
{
    const struct step_bytes *bytes = &job->step->bytes;
    each_slice (slice, &job->collective->input, bytes->from, bytes->size) {
        work_copy(job->work, slice.tensor, slice.offset, slice.size, to + slice.done, LAYOUT_READ);
        work_follow(job->work, job->work->gpu, slice.tensor->gpu);
    }
}

/* Slices on the host are written when the step ends. */
static void unpack(const struct job *job, const char *from)
{
    const struct step_bytes *bytes = &job->step->bytes;
    each_slice (slice, &job->collective->output, bytes->to, bytes->size) {
        if (!slice.tensor->gpu)
            continue;
        work_follow(job->work, slice.tensor->gpu, job->work->gpu);
        work_copy(job->work, slice.tensor, slice.offset, slice.size, (char *)from + slice.done,
                  LAYOUT_WRITE);
    }
}

/* Where to make a result. The processor packs what lies on the host, and at once. */
static char *choose_place(const struct job *job)
{
    struct offloaded_step *queued = job->queued;
    if (queued->slots.memory)
        return queued->slots.memory;
    if (job->store && !job->needs_pinned && (job->step->reduce || job->work->is_on_one))
        return job->store;
    struct room room =
        job->needs_pinned ? work_pin(job->work, queued->size) : take_spare(job, queued->size);
    *(room.block ? &queued->pinned : &queued->slots) = room;
    return room.memory;
}

static const char *find_source(const struct job *job, int index)
{
    const struct step *step = job->step;
    struct origin *origin = &job->queued->origins[index];
    if (step->sources[index] >= 0)
        return origin->bytes;
    if (step->sources[index] != PLACE_INPUT)
        return buffer_at(job, step->sources[index], step->bytes.from);
    char *bytes = reach(job, &job->collective->input, step->bytes.from);
    if (bytes)
        return bytes;
    if (step->reduce)
        origin->room = take_spare(job, step->bytes.size);
    bytes = step->reduce ? origin->room.memory : choose_place(job);
    if (bytes)
        pack(job, bytes);
    return bytes;
}

static const char *reduce(const struct job *job, int ranks)
{
    const struct step *step = job->step;
    const struct task *task = &job->collective->schedule->task;
    struct reduction reduction = {.dtype = task->dtype,
                                  .op = task->op,
                                  .input_count = step->source_count,
                                  .partial_inputs = step->partial_sources,
                                  .partial_output = step->partial_result,
                                  .divisor = ranks,
                                  .count = (size_t)step->count};
    for (int i = 0; i < step->source_count; i++)
        reduction.inputs[i] = find_source(job, i);
    reduction.output = choose_place(job);
    work_reduce(job->work, &reduction);
    return reduction.output;
}

static bool is_pinned(const struct job *job, const char *bytes)
{
    const struct room *buffers = &job->offload->buffers;
    return bytes == job->queued->pinned.memory ||
           (uintptr_t)bytes - (uintptr_t)buffers->memory < buffers->size;
}

static void spread(const struct job *job, const char *result)
{
    struct offloaded_step *queued = job->queued;
    struct room *gathered = &queued->origins->room;
    if (result == gathered->memory) {
        queued->pinned = *gathered;
        *gathered = (struct room){0};
    }
    const char *first = result;
    if (queued->slots.memory) {
        work_move(job->work, queued->slots.memory, result, queued->size, false);
        result = queued->slots.memory; /* the nearest copy */
    }
    if (job->needs_pinned && first != queued->pinned.memory) {
        queued->pinned = work_pin(job->work, queued->size);
        work_move(job->work, queued->pinned.memory, result, queued->size, is_pinned(job, result));
    }
    if (job->store && first != job->store)
        work_move(job->work, job->store, result, queued->size,
                  is_pinned(job, result) && is_pinned(job, job->store));
    else if (!job->store && job->step->store == PLACE_OUTPUT)
        unpack(job, job->work->is_on_one ? result : queued->pinned.memory);
}

/* Returns whether any target is left that needs pinned memory. */
static bool find_slots(struct work *work, struct offloaded_step *queued)
{
    bool lends = false, sends = false;
    for (int i = 0; i < queued->target_count; i++)
        lends |= queued->deliveries[i].by_ticket || queued->deliveries[i].way.from_window;
    if (lends)
        queued->slots = work_take_slots(work, queued->size, CONVOY_ANY_PEER);
    for (int i = 0; i < queued->target_count; i++) {
        struct delivery *delivery = &queued->deliveries[i];
        delivery->by_ticket &= queued->slots.memory != NULL;
        delivery->way.from_window &= queued->slots.memory != NULL;
        sends |= !delivery->by_ticket && !delivery->way.from_window;
    }
    return sends;
}

void compute_step(struct offload *offload, struct collective *collective, int ranks,
                  struct offloaded_step *queued)
{
    const struct step *step = collective->step;
    struct work *work = offload->work;
    struct job job = {offload, work, collective, step, queued, find_slots(work, queued), NULL};
    if (step->store == PLACE_OUTPUT)
        job.store = reach(&job, &collective->output, step->bytes.to);
    else if (step->store != PLACE_NONE)
        job.store = buffer_at(&job, step->store, step->bytes.to);
    if (step->store == PLACE_OUTPUT && !job.store && !work->is_on_one) {
        job.needs_pinned = true;
        queued->output = collective->output;
        queued->to = step->bytes.to;
    }
    collective->wrote |= step->store == PLACE_OUTPUT;
    const char *result = step->reduce ? reduce(&job, ranks) : find_source(&job, 0);
    if (!work_failed(work))
        spread(&job, result);
    work_fence(work, &queued->fence);
}
