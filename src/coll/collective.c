/* The one executor. A step runs only once all its sources have arrived and all its targets have
 * room; it then reads frames where they lie and writes frames where they leave. */
#include "coll/collective.h"

#include "coll/offload.h"
#include "reduce/reduce.h"
#include "tensor/dtype.h"

#include <stdlib.h>
#include <string.h>

enum { STEPS_PER_CALL = 16 };

/* Chunks of the workspace: partial results, and the two ends of a strided tensor's detour. */
enum { WORK_SCRATCH, WORK_PACKED, WORK_RESULT, WORK_CHUNKS };

/* What one step works on. */
struct operands {
    const struct layout *input, *output;
    size_t offset, size; /* the step's range, in bytes of the tensors */
    size_t partial_size;
    const void *sources[STEP_MAX_PEERS];
    void *targets[STEP_MAX_PEERS];
};

static const struct layout nothing = {.dtype = CONVOY_UINT8, .contiguous = true};

static char *work_chunk(const struct exchange *exchange, size_t chunk)
{
    return exchange->workspace + chunk * FRAME_MAX;
}

static size_t source_size(const struct step *step, const struct operands *operands, int source)
{
    return step->partial_sources >> source & 1 ? operands->partial_size : operands->size;
}

static size_t result_size(const struct step *step, const struct operands *operands)
{
    return step->partial_result ? operands->partial_size : operands->size;
}

static enum collective_state acquire(struct collective *collective, struct exchange *exchange,
                                     struct operands *operands)
{
    const struct step *step = &collective->step;
    for (int i = 0; i < step->source_count; i++) {
        if (step->sources[i] < 0)
            continue;
        enum collective_state state =
            collective_peek(collective, exchange, step->sources[i], source_size(step, operands, i),
                            &operands->sources[i]);
        if (state != COLLECTIVE_MOVED)
            return state;
    }
    for (int i = 0; i < step->target_count; i++) {
        collective->awaited = collective_rank_of(collective, step->targets[i]);
        operands->targets[i] =
            exchange->methods->reserve(exchange, collective->awaited, result_size(step, operands));
        if (!operands->targets[i])
            return COLLECTIVE_BLOCKED;
    }
    return COLLECTIVE_MOVED;
}

static void release(struct collective *collective, struct exchange *exchange,
                    const struct operands *operands)
{
    const struct step *step = &collective->step;
    collective->signature.length = (uint32_t)result_size(step, operands);
    for (int i = 0; i < step->target_count; i++)
        exchange->methods->commit(exchange, collective_rank_of(collective, step->targets[i]),
                                  &collective->signature);
    for (int i = 0; i < step->source_count; i++)
        if (step->sources[i] >= 0)
            exchange->methods->consume(exchange, collective_rank_of(collective, step->sources[i]),
                                       source_size(step, operands, i));
}

/* A strided source is packed, into the frame that will carry it if it is only copied. */
static void find_local_sources(const struct step *step, const struct exchange *exchange,
                               struct operands *operands)
{
    for (int i = 0; i < step->source_count; i++) {
        int place = step->sources[i];
        const struct layout *layout = place == PLACE_INPUT ? operands->input : operands->output;
        if (place >= 0)
            continue;
        if (place == PLACE_SCRATCH) {
            operands->sources[i] = work_chunk(exchange, WORK_SCRATCH);
        } else if (likely(layout->contiguous)) {
            operands->sources[i] = layout->data + operands->offset;
        } else {
            void *packed = !step->reduce && step->target_count > 0
                               ? operands->targets[0]
                               : work_chunk(exchange, WORK_PACKED);
            layout_read(layout, operands->offset, operands->size, packed);
            operands->sources[i] = packed;
        }
    }
}

static bool streams(const struct operands *operands)
{
    return operands->output->size >= STREAMING_MIN_BYTES &&
           operands->output->data != operands->input->data;
}

/* Reduces into the first place that wants the result, and returns that place. */
static const void *reduce_sources(const struct collective *collective,
                                  const struct exchange *exchange, const struct operands *operands)
{
    const struct step *step = &collective->step;
    struct reduction reduction;
    reduction.dtype = operands->output->dtype;
    reduction.op = collective->signature.op;
    reduction.input_count = step->source_count;
    reduction.partial_inputs = step->partial_sources;
    reduction.partial_output = step->partial_result;
    reduction.streaming = false;
    reduction.divisor = exchange->size;
    reduction.count = (size_t)step->count;
    for (int i = 0; i < step->source_count; i++)
        reduction.inputs[i] = operands->sources[i];

    if (step->store == PLACE_SCRATCH) {
        reduction.output = work_chunk(exchange, WORK_SCRATCH);
    } else if (step->target_count > 0) {
        reduction.output = operands->targets[0];
    } else if (likely(operands->output->contiguous)) {
        reduction.output = operands->output->data + operands->offset;
        reduction.streaming = streams(operands);
    } else {
        reduction.output = work_chunk(exchange, WORK_RESULT);
    }
    reduce_run(&reduction);
    return reduction.output;
}

static void compute(struct collective *collective, const struct exchange *exchange,
                    struct operands *operands)
{
    const struct step *step = &collective->step;
    find_local_sources(step, exchange, operands);
    const void *result =
        step->reduce ? reduce_sources(collective, exchange, operands) : operands->sources[0];
    for (int i = 0; i < step->target_count; i++)
        if (operands->targets[i] != result)
            memcpy(operands->targets[i], result, result_size(step, operands));
    if (step->store != PLACE_OUTPUT)
        return;

    const struct layout *output = operands->output;
    collective->wrote = true;
    if (!output->contiguous)
        layout_write(output, operands->offset, operands->size, result);
    else if (result == output->data + operands->offset)
        return;
    else if (streams(operands))
        reduce_copy_streaming(output->data + operands->offset, result, operands->size);
    else
        memcpy(output->data + operands->offset, result, operands->size);
}

static enum collective_state run_step(struct collective *collective, struct exchange *exchange)
{
    const struct step *step = &collective->step;
    struct operands operands;
    operands.input = collective->input;
    operands.output = collective_output(collective);
    convoy_dtype dtype = operands.output->dtype;
    operands.offset = (size_t)step->offset * dtype_size(dtype);
    operands.size = (size_t)step->count * dtype_size(dtype);
    operands.partial_size = (size_t)step->count * dtype_size(dtype_accumulator(dtype));

    bool needs_workspace = collective->schedule.needs_scratch || !operands.input->contiguous ||
                           !operands.output->contiguous;
    if (unlikely(needs_workspace && operands.size > 0 && !exchange->workspace)) {
        exchange->workspace = aligned_alloc(CACHE_LINE, WORK_CHUNKS * FRAME_MAX);
        if (!exchange->workspace)
            return COLLECTIVE_NO_MEMORY;
    }
    enum collective_state state = acquire(collective, exchange, &operands);
    if (state != COLLECTIVE_MOVED)
        return state;
    if (operands.size > 0)
        compute(collective, exchange, &operands);
    release(collective, exchange, &operands);
    return COLLECTIVE_MOVED;
}

bool collective_next_step(struct collective *collective)
{
    const struct spread *spread = &collective->spread;
    for (;;) {
        while (collective->index < collective->schedule.steps) {
            schedule_step(&collective->schedule, collective->index++, &collective->step);
            if (collective->step.source_count > 0)
                return true;
        }
        if (collective->phase == spread->count)
            return false;
        const struct layout *tensor = &spread->tensors[collective->phase++];
        schedule_spread(&collective->schedule, spread->position, spread->size, spread->root,
                        tensor->count, tensor->dtype);
        collective->index = 0;
    }
}

void collective_start(struct collective *collective, const struct exchange *exchange)
{
    if (!collective->input)
        collective->input = collective->output = &nothing;
    collective->phase = 0;
    collective->index = 0;
    collective->wrote = false;
    collective->awaited = exchange->rank;
    schedule_allreduce(&collective->schedule, exchange->rank, exchange->size,
                       collective->input->count, collective->input->dtype);
    collective_next_step(collective); /* every rank has a part in an allreduce */
}

enum collective_state collective_advance(struct collective *collective, struct exchange *exchange)
{
    if (unlikely(collective->offload))
        return offload_advance(collective, exchange);
    for (int done = 0; done < STEPS_PER_CALL; done++) {
        enum collective_state state = run_step(collective, exchange);
        if (state != COLLECTIVE_MOVED)
            return state == COLLECTIVE_BLOCKED && done > 0 ? COLLECTIVE_MOVED : state;
        if (!collective_next_step(collective))
            return COLLECTIVE_DONE;
    }
    return COLLECTIVE_MOVED;
}
