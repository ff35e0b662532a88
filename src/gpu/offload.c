/* The executor for GPU tensors. */
#include "gpu/offload.h"

#include "tensor/dtype.h"

#include <string.h>

/* The block is a ring of cells, and the schedule's two buffers after it. */
enum { CELLS = 62, BUFFERS = 2, CELLS_PER_STEP = STEP_MAX_PEERS + 1, STEPS_PER_CALL = 16 };

/* The step that is being begun. */
struct intake {
    struct collective *collective;
    struct offload *offload;
    struct offloaded_step *queued;
    const struct step *step;
    char *sources[STEP_MAX_PEERS];
};

static struct offload *offload_of(const struct collective *collective)
{
    return container_of(collective->executor, struct offload, executor);
}

static char *buffer_at(const struct offload *offload, int place, size_t offset)
{
    return offload->block->memory + (CELLS + (place == PLACE_PACKET)) * FRAME_MAX + offset;
}

/* Copies in the order of the GPU's other work. As if strided, since the driver would copy from host
 * to host only by waiting. */
static void copy_buffer(const struct offload *offload, int place, size_t offset, size_t size,
                        char *cell, enum layout_access access)
{
    struct layout buffer = {.data = buffer_at(offload, place, 0),
                            .dtype = CONVOY_UINT8,
                            .gpu = (uint8_t)offload->gpu,
                            .ndim = 1,
                            .shape = {FRAME_MAX},
                            .strides = {1}};
    work_copy(offload->work, &buffer, offset, size, cell, access);
}

static char *take_cell(struct intake *intake)
{
    struct offload *offload = intake->offload;
    intake->queued->cells++;
    char *cell = offload->block->memory + offload->cells_taken++ % CELLS * FRAME_MAX;
    /* Neither counter may wrap, since CELLS is no power of two. */
    if (offload->cells_freed >= CELLS) {
        offload->cells_taken -= CELLS;
        offload->cells_freed -= CELLS;
    }
    return cell;
}

static enum collective_state take_frames(struct intake *intake, struct exchange *exchange)
{
    struct collective *collective = intake->collective;
    const struct step *step = collective->step;
    const void *payloads[STEP_MAX_PEERS] = {0};
    for (int i = 0; i < step->source_count; i++) {
        if (step->sources[i] < 0)
            continue;
        struct frame expected = collective_frame(collective, step_source_size(intake->step, i));
        enum collective_state state =
            collective_peek(collective, exchange, step->sources[i], &expected, &payloads[i]);
        if (state != COLLECTIVE_MOVED)
            return state;
    }
    for (int i = 0; i < step->source_count; i++)
        if (payloads[i])
            intake->sources[i] =
                memcpy(take_cell(intake), payloads[i], step_source_size(intake->step, i));
    if (!collective_confirm(collective, exchange))
        return COLLECTIVE_BLOCKED;
    for (int i = 0; i < step->source_count; i++)
        if (payloads[i])
            exchange->methods->consume(exchange, step->sources[i],
                                       step_source_size(intake->step, i));
    return COLLECTIVE_MOVED;
}

static bool is_on_own_gpu(const struct offload *offload, const struct operand *operand)
{
    return operand->data && operand->tensors->gpu == offload->gpu;
}

/* A kernel reads its own GPU's memory and the buffers in place. All else is copied. */
static char *take_local_source(struct intake *intake, int source)
{
    const struct step *step = intake->step;
    const struct operand *input = &intake->collective->input;
    struct offload *offload = intake->offload;
    int place = step->sources[source];
    if (step->reduce && place != PLACE_INPUT)
        return buffer_at(offload, place, intake->step->bytes.from);
    if (step->reduce && is_on_own_gpu(offload, input))
        return input->data + intake->step->bytes.from;
    char *cell = take_cell(intake);
    if (place != PLACE_INPUT) {
        copy_buffer(offload, place, intake->step->bytes.from,
                    step_source_size(intake->step, source), cell, LAYOUT_READ);
        return cell;
    }
    each_slice (slice, input, intake->step->bytes.from, intake->step->bytes.size) {
        work_copy(offload->work, slice.tensor, slice.offset, slice.size, cell + slice.done,
                  LAYOUT_READ);
        if (step->reduce || step->store != PLACE_NONE)
            work_follow(offload->work, offload->gpu, slice.tensor->gpu);
    }
    return cell;
}

/* Reduces into the store if that alone wants the result and a kernel can write it, or else a cell.
 * Returns whether the result is stored. */
static bool queue_reduction(struct intake *intake, const struct exchange *exchange)
{
    const struct step *step = intake->step;
    const struct operand *output = &intake->collective->output;
    struct offloaded_step *queued = intake->queued;
    struct reduction reduction = {.dtype = intake->collective->schedule->task.dtype,
                                  .op = intake->collective->signature.op,
                                  .input_count = step->source_count,
                                  .partial_inputs = step->partial_sources,
                                  .partial_output = step->partial_result,
                                  .divisor = exchange->size,
                                  .count = (size_t)step->count};
    memcpy(reduction.inputs, intake->sources, sizeof reduction.inputs);
    bool stored = step->target_count == 0 &&
                  (step->store != PLACE_OUTPUT || is_on_own_gpu(intake->offload, output));
    if (!stored)
        queued->result = take_cell(intake);
    else if (step->store == PLACE_OUTPUT)
        queued->result = output->data + queued->to;
    else
        queued->result = buffer_at(intake->offload, step->store, queued->to);
    reduction.output = queued->result;
    work_reduce(intake->offload->work, intake->offload->gpu, &reduction);
    return stored;
}

/* Slices on the host are written when the step ends. */
static void queue_output(const struct intake *intake)
{
    const struct step *step = intake->step;
    const struct offload *offload = intake->offload;
    struct offloaded_step *queued = intake->queued;
    queued->output = intake->collective->output;
    each_slice (slice, &queued->output, queued->to, intake->step->bytes.size) {
        if (!slice.tensor->gpu)
            continue;
        if (step->reduce || step->sources[0] < 0)
            work_follow(offload->work, slice.tensor->gpu, offload->gpu);
        work_copy(offload->work, slice.tensor, slice.offset, slice.size,
                  queued->result + slice.done, LAYOUT_WRITE);
    }
}

static void queue_work(struct intake *intake, const struct exchange *exchange)
{
    const struct step *step = intake->step;
    struct offloaded_step *queued = intake->queued;
    for (int i = 0; i < step->source_count; i++)
        if (step->sources[i] < 0)
            intake->sources[i] = take_local_source(intake, i);
    queued->result = intake->sources[0];
    bool stored = step->reduce && queue_reduction(intake, exchange);
    intake->collective->wrote |= step->store == PLACE_OUTPUT;
    if (!stored && step->store == PLACE_OUTPUT)
        queue_output(intake);
    else if (!stored && step->store != PLACE_NONE)
        copy_buffer(intake->offload, step->store, queued->to, intake->step->bytes.size,
                    queued->result, LAYOUT_WRITE);
    work_fence(intake->offload->work, &queued->fence);
}

static enum collective_state begin_step(struct collective *collective, struct exchange *exchange)
{
    struct offload *offload = offload_of(collective);
    const struct step *step = collective->step;
    if (offload->all_begun || offload->steps_begun - offload->steps_ended == OFFLOAD_DEPTH ||
        offload->cells_taken - offload->cells_freed > CELLS - CELLS_PER_STEP)
        return COLLECTIVE_BLOCKED;

    struct intake intake = {.collective = collective,
                            .offload = offload,
                            .queued = &offload->steps[offload->steps_begun % OFFLOAD_DEPTH],
                            .step = step};
    *intake.queued =
        (struct offloaded_step){.frame = collective_frame(collective, step->bytes.result_size),
                                .target_count = step->target_count,
                                .to = step->bytes.to};
    enum collective_state state = take_frames(&intake, exchange);
    if (state != COLLECTIVE_MOVED)
        return state;
    memcpy(intake.queued->targets, step->targets, sizeof step->targets);
    if (step->count > 0)
        queue_work(&intake, exchange);
    offload->steps_begun++;
    offload->all_begun = !collective_next_step(collective, exchange);
    return COLLECTIVE_MOVED;
}

/* If the oldest step cannot end, it is what the collective waits for. */
static bool end_step(struct collective *collective, struct exchange *exchange)
{
    struct offload *offload = offload_of(collective);
    struct offloaded_step *step = &offload->steps[offload->steps_ended % OFFLOAD_DEPTH];
    void *payloads[STEP_MAX_PEERS];
    if (offload->steps_ended == offload->steps_begun)
        return false;
    collective->awaited = exchange->rank;
    if (!work_passed(offload->work, &step->fence) || work_failed(offload->work))
        return false;
    int target_count = step->target_count;
    for (int i = 0; i < target_count; i++) {
        collective->awaited = step->targets[i];
        payloads[i] = exchange->methods->reserve(exchange, step->targets[i], step->frame.length);
        if (!payloads[i])
            return false;
    }
    for (int i = 0; i < target_count; i++) {
        if (step->frame.length > 0)
            exchange->methods->fill(exchange, step->targets[i], payloads[i], step->result,
                                    step->frame.length);
        exchange->methods->commit(exchange, step->targets[i], &step->frame);
    }
    each_slice (slice, &step->output, step->to, step->output.tensors ? step->frame.length : 0)
        if (!slice.tensor->gpu)
            layout_write(slice.tensor, slice.offset, slice.size, step->result + slice.done);
    offload->cells_freed += step->cells;
    offload->steps_ended++;
    return true;
}

static enum collective_state advance(struct collective *collective, struct exchange *exchange)
{
    struct offload *offload = offload_of(collective);
    struct work *work = offload->work;
    if (offload->ready && !offload->block && !work_failed(work))
        offload->block =
            block_take(work->devices, offload->gpu, (CELLS + BUFFERS) * FRAME_MAX, &work->fault);
    int turns = 0;
    for (; turns < STEPS_PER_CALL && offload->block && !work_failed(work); turns++) {
        enum collective_state state = begin_step(collective, exchange);
        if (state == COLLECTIVE_MISMATCHED)
            return state;
        bool ended = end_step(collective, exchange);
        if (offload->all_begun && offload->steps_ended == offload->steps_begun)
            return COLLECTIVE_DONE;
        if (!ended && state == COLLECTIVE_BLOCKED)
            break;
    }
    if (work_failed(work))
        return COLLECTIVE_FAILED;
    return turns > 0 ? COLLECTIVE_MOVED : COLLECTIVE_BLOCKED;
}

void offload_init(struct offload *offload, struct work *work, int gpu)
{
    offload->executor = (struct executor){advance, &work->fault};
    offload->work = work;
    offload->gpu = gpu;
}

struct block *offload_abandon(struct offload *offload, struct fence *fence)
{
    for (; offload->steps_ended != offload->steps_begun; offload->steps_ended++)
        fence_merge(fence, &offload->steps[offload->steps_ended % OFFLOAD_DEPTH].fence);
    struct block *block = offload->block;
    offload->block = NULL;
    return block;
}
