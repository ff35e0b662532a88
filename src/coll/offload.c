/* The executor for GPU tensors. */
#include "coll/offload.h"

#include "tensor/dtype.h"

#include <string.h>

/* The block is a ring of cells, and the scratch buffer after it. */
enum { CELLS = 63, CELLS_PER_STEP = STEP_MAX_PEERS + 1, STEPS_PER_CALL = 16 };

/* The step that is being begun. */
struct intake {
    struct collective *collective;
    struct offload *offload;
    struct offloaded_step *queued;
    const struct layout *output;
    int gpu; /* that does its work; 0 if no tensor of it is on one */
    size_t size, partial_size;
    void *sources[STEP_MAX_PEERS];
};

static char *scratch_of(const struct offload *offload)
{
    return offload->block->memory + CELLS * FRAME_MAX;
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

static size_t source_size(const struct intake *intake, int source)
{
    return intake->collective->step.partial_sources >> source & 1 ? intake->partial_size
                                                                  : intake->size;
}

static enum collective_state take_frames(struct intake *intake, struct exchange *exchange)
{
    struct collective *collective = intake->collective;
    const struct step *step = &collective->step;
    const void *payloads[STEP_MAX_PEERS] = {0};
    for (int i = 0; i < step->source_count; i++) {
        if (step->sources[i] < 0)
            continue;
        enum collective_state state = collective_peek(collective, exchange, step->sources[i],
                                                      source_size(intake, i), &payloads[i]);
        if (state != COLLECTIVE_MOVED)
            return state;
    }
    for (int i = 0; i < step->source_count; i++) {
        if (!payloads[i])
            continue;
        intake->sources[i] = memcpy(take_cell(intake), payloads[i], source_size(intake, i));
        exchange->methods->consume(exchange, collective_rank_of(collective, step->sources[i]),
                                   source_size(intake, i));
    }
    return COLLECTIVE_MOVED;
}

/* A kernel reads its own GPU's memory and the scratch buffer in place. All else is copied. */
static void *take_local_source(struct intake *intake, int source)
{
    const struct step *step = &intake->collective->step;
    struct work *work = intake->offload->work;
    size_t offset = intake->queued->offset;
    struct layout scratch;
    const struct layout *layout =
        step->sources[source] == PLACE_INPUT ? intake->collective->input : intake->output;
    if (step->sources[source] == PLACE_SCRATCH) {
        if (step->reduce)
            return scratch_of(intake->offload);
        /* As if strided, since the driver would copy from host to host only by waiting. */
        scratch = (struct layout){.data = scratch_of(intake->offload),
                                  .dtype = CONVOY_UINT8,
                                  .gpu = (uint8_t)intake->gpu,
                                  .ndim = 1,
                                  .shape = {FRAME_MAX},
                                  .strides = {1}};
        layout = &scratch;
        offset = 0;
    }
    if (step->reduce && layout->contiguous && layout->gpu == intake->gpu)
        return layout->data + offset;
    char *cell = take_cell(intake);
    work_copy(work, layout, offset, source_size(intake, source), cell, LAYOUT_READ);
    if (step->reduce)
        work_follow(work, intake->gpu, layout->gpu);
    return cell;
}

static void *queue_reduction(struct intake *intake, const struct exchange *exchange)
{
    const struct step *step = &intake->collective->step;
    const struct layout *output = intake->output;
    struct reduction reduction = {.dtype = output->dtype,
                                  .op = intake->collective->signature.op,
                                  .input_count = step->source_count,
                                  .partial_inputs = step->partial_sources,
                                  .partial_output = step->partial_result,
                                  .divisor = exchange->size,
                                  .count = (size_t)step->count};
    memcpy(reduction.inputs, intake->sources, sizeof reduction.inputs);
    if (step->store == PLACE_SCRATCH)
        reduction.output = scratch_of(intake->offload);
    else if (step->target_count == 0 && output->contiguous && output->gpu)
        reduction.output = output->data + intake->queued->offset;
    else
        reduction.output = take_cell(intake);
    work_reduce(intake->offload->work, intake->gpu, &reduction);
    return reduction.output;
}

static void queue_work(struct intake *intake, const struct exchange *exchange)
{
    const struct step *step = &intake->collective->step;
    const struct layout *output = intake->output;
    struct offloaded_step *queued = intake->queued;
    for (int i = 0; i < step->source_count; i++)
        if (step->sources[i] < 0)
            intake->sources[i] = take_local_source(intake, i);
    void *result = step->reduce ? queue_reduction(intake, exchange) : intake->sources[0];
    queued->result = result;
    if (step->store == PLACE_OUTPUT) {
        intake->collective->wrote = true;
        if (!output->gpu)
            queued->host_output = output;
        else if (!output->contiguous || result != output->data + queued->offset)
            work_copy(intake->offload->work, output, queued->offset, intake->size, result,
                      LAYOUT_WRITE);
    }
    work_fence(intake->offload->work, &queued->fence);
}

static enum collective_state begin_step(struct collective *collective, struct exchange *exchange)
{
    struct offload *offload = collective->offload;
    const struct step *step = &collective->step;
    if (offload->all_begun || offload->steps_begun - offload->steps_ended == OFFLOAD_DEPTH ||
        offload->cells_taken - offload->cells_freed > CELLS - CELLS_PER_STEP)
        return COLLECTIVE_BLOCKED;

    const struct layout *output = collective_output(collective);
    size_t count = (size_t)step->count;
    struct intake intake = {.collective = collective,
                            .offload = offload,
                            .queued = &offload->steps[offload->steps_begun % OFFLOAD_DEPTH],
                            .output = output,
                            .gpu = output->gpu ? output->gpu : collective->input->gpu,
                            .size = count * dtype_size(output->dtype),
                            .partial_size = count * dtype_size(dtype_accumulator(output->dtype))};
    *intake.queued = (struct offloaded_step){
        .result_size = step->partial_result ? intake.partial_size : intake.size,
        .target_count = step->target_count,
        .offset = (size_t)step->offset * dtype_size(output->dtype)};
    enum collective_state state = take_frames(&intake, exchange);
    if (state != COLLECTIVE_MOVED)
        return state;
    for (int i = 0; i < step->target_count; i++)
        intake.queued->targets[i] = collective_rank_of(collective, step->targets[i]);
    if (count > 0)
        queue_work(&intake, exchange);
    offload->steps_begun++;
    offload->all_begun = !collective_next_step(collective);
    return COLLECTIVE_MOVED;
}

/* If the oldest step cannot end, it is what the collective waits for. */
static bool end_step(struct collective *collective, struct exchange *exchange)
{
    struct offload *offload = collective->offload;
    struct offloaded_step *step = &offload->steps[offload->steps_ended % OFFLOAD_DEPTH];
    void *payloads[STEP_MAX_PEERS];
    if (offload->steps_ended == offload->steps_begun)
        return false;
    collective->awaited = exchange->rank;
    if (!work_passed(offload->work, &step->fence) || work_failed(offload->work))
        return false;
    for (int i = 0; i < step->target_count; i++) {
        collective->awaited = step->targets[i];
        payloads[i] = exchange->methods->reserve(exchange, step->targets[i], step->result_size);
        if (!payloads[i])
            return false;
    }
    collective->signature.length = (uint32_t)step->result_size;
    for (int i = 0; i < step->target_count; i++) {
        if (step->result_size > 0)
            memcpy(payloads[i], step->result, step->result_size);
        exchange->methods->commit(exchange, step->targets[i], &collective->signature);
    }
    if (step->host_output)
        layout_write(step->host_output, step->offset, step->result_size, step->result);
    offload->cells_freed += step->cells;
    offload->steps_ended++;
    return true;
}

enum collective_state offload_advance(struct collective *collective, struct exchange *exchange)
{
    struct offload *offload = collective->offload;
    struct work *work = offload->work;
    if (offload->ready && !offload->block && !work_failed(work))
        offload->block =
            block_take(work->devices, offload->gpu, true, (CELLS + 1) * FRAME_MAX, &work->fault);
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
        return COLLECTIVE_DEVICE_FAILED;
    return turns > 0 ? COLLECTIVE_MOVED : COLLECTIVE_BLOCKED;
}

struct block *offload_abandon(struct offload *offload, struct fence *fence)
{
    for (; offload->steps_ended != offload->steps_begun; offload->steps_ended++)
        fence_merge(fence, &offload->steps[offload->steps_ended % OFFLOAD_DEPTH].fence);
    struct block *block = offload->block;
    offload->block = NULL;
    return block;
}
