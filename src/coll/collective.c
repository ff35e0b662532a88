/* The one executor. A step runs only once all its sources have arrived and all its targets have
 * room; it then reads frames where they lie and writes frames where they leave. Where it can,
 * it lends a part of a tensor instead of writing a frame. */
#include "coll/collective.h"

#include "coll/offload.h"
#include "reduce/reduce.h"
#include "tensor/dtype.h"

#include <stdlib.h>
#include <string.h>

enum { STEPS_PER_CALL = 16 };

/* For a smaller tensor, waiting for the loans to come back costs more than the copy. */
#define LENDING_MIN_BYTES (128 * KIB)

/* Chunks of the workspace: the schedule's two, and the two ends of a strided tensor's detour. */
enum { WORK_SCRATCH, WORK_PACKET, WORK_PACKED, WORK_RESULT, WORK_CHUNKS };

/* Where one step's data lies. */
struct places {
    size_t from, to, size, partial_size; /* the step's, in bytes */
    const void *sources[STEP_MAX_PEERS];
    void *targets[STEP_MAX_PEERS]; /* NULL for one that is lent to */
    char *lent;                    /* NULL if none is */
};

static char *work_chunk(const struct exchange *exchange, size_t chunk)
{
    return exchange->workspace + chunk * FRAME_MAX;
}

static char *buffer_at(const struct exchange *exchange, int place, size_t offset)
{
    return work_chunk(exchange, place == PLACE_SCRATCH ? WORK_SCRATCH : WORK_PACKET) + offset;
}

static size_t source_size(const struct step *step, const struct places *places, int source)
{
    return step->partial_sources >> source & 1 ? places->partial_size : places->size;
}

static size_t result_size(const struct step *step, const struct places *places)
{
    return step->partial_result ? places->partial_size : places->size;
}

/* Where in a tensor the step's result lies or will lie, if it may be lent from there. */
static char *find_lendable(const struct collective *collective, const struct places *places)
{
    const struct step *step = &collective->step;
    const struct operand *operand = step->reduce ? &collective->output : &collective->input;
    if (!operand->data || likely(operand->tensors->size < LENDING_MIN_BYTES) || !step->lendable)
        return NULL;
    if (!step->reduce)
        return step->sources[0] == PLACE_INPUT ? operand->data + places->from : NULL;
    return step->store == PLACE_OUTPUT && !step->partial_result ? operand->data + places->to : NULL;
}

static enum collective_state acquire(struct collective *collective, struct exchange *exchange,
                                     struct places *places)
{
    const struct step *step = &collective->step;
    for (int i = 0; i < step->source_count; i++) {
        if (step->sources[i] < 0)
            continue;
        struct frame expected = collective_frame(collective, source_size(step, places, i));
        enum collective_state state =
            collective_peek(collective, exchange, step->sources[i], &expected, &places->sources[i]);
        if (state != COLLECTIVE_MOVED)
            return state;
    }
    char *lendable = exchange->lending ? find_lendable(collective, places) : NULL;
    places->lent = NULL;
    for (int i = 0; i < step->target_count; i++) {
        int rank = collective->awaited = step->targets[i];
        size_t size = result_size(step, places);
        bool lends = lendable && exchange->lending->can_lend(exchange, rank, lendable, size);
        void *room = exchange->methods->reserve(exchange, rank, lends ? 0 : size);
        if (!room)
            return COLLECTIVE_BLOCKED;
        places->targets[i] = lends ? NULL : room;
        places->lent = lends ? lendable : places->lent;
    }
    return COLLECTIVE_MOVED;
}

static void release(const struct collective *collective, struct exchange *exchange,
                    const struct places *places)
{
    const struct step *step = &collective->step;
    struct frame frame = collective_frame(collective, result_size(step, places));
    for (int i = 0; i < step->target_count; i++) {
        if (likely(places->targets[i]))
            exchange->methods->commit(exchange, step->targets[i], &frame);
        else
            exchange->lending->lend(exchange, step->targets[i], &frame, places->lent);
    }
    exchange->has_lent |= places->lent != NULL;
    for (int i = 0; i < step->source_count; i++)
        if (step->sources[i] >= 0)
            exchange->methods->consume(exchange, step->sources[i], source_size(step, places, i));
}

/* A strided or fused input is packed, into the frame that will carry it if it is only copied. */
static void find_local_sources(const struct collective *collective, const struct exchange *exchange,
                               struct places *places)
{
    const struct step *step = &collective->step;
    for (int i = 0; i < step->source_count; i++) {
        int place = step->sources[i];
        if (place >= 0)
            continue;
        if (place != PLACE_INPUT) {
            places->sources[i] = buffer_at(exchange, place, places->from);
        } else if (likely(collective->input.data)) {
            places->sources[i] = collective->input.data + places->from;
        } else {
            char *packed = !step->reduce && step->target_count > 0
                               ? places->targets[0]
                               : work_chunk(exchange, WORK_PACKED);
            each_slice (slice, &collective->input, places->from, places->size)
                layout_read(slice.tensor, slice.offset, slice.size, packed + slice.done);
            places->sources[i] = packed;
        }
    }
}

/* Reduces into the store, or without one into the only frame, and returns that place. */
static const void *reduce_sources(const struct collective *collective,
                                  const struct exchange *exchange, const struct places *places)
{
    const struct step *step = &collective->step;
    struct reduction reduction;
    reduction.dtype = collective->schedule.task.dtype;
    reduction.op = collective->signature.op;
    reduction.input_count = step->source_count;
    reduction.partial_inputs = step->partial_sources;
    reduction.partial_output = step->partial_result;
    reduction.streaming = false;
    reduction.divisor = exchange->size;
    reduction.count = (size_t)step->count;
    for (int i = 0; i < step->source_count; i++)
        reduction.inputs[i] = places->sources[i];

    bool is_read_again = step->target_count > 0;
    if (places->lent) {
        reduction.output = places->lent;
    } else if (step->store == PLACE_NONE) {
        /* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): then it has a target */
        reduction.output = places->targets[0];
    } else if (step->store != PLACE_OUTPUT) {
        reduction.output = buffer_at(exchange, step->store, places->to);
    } else if (likely(collective->output.data) && !(is_read_again && collective->streams)) {
        reduction.output = collective->output.data + places->to;
        reduction.streaming = collective->streams;
    } else {
        reduction.output = work_chunk(exchange, WORK_RESULT);
    }
    reduce_run(&reduction);
    return reduction.output;
}

static void store_output(struct collective *collective, const struct places *places,
                         const char *result)
{
    const struct operand *output = &collective->output;
    collective->wrote = true;
    if (unlikely(!output->data)) {
        each_slice (slice, output, places->to, places->size)
            layout_write(slice.tensor, slice.offset, slice.size, result + slice.done);
    } else if (result != output->data + places->to) {
        reduce_copy(output->data + places->to, result, places->size, collective->streams);
    }
}

static void compute(struct collective *collective, struct exchange *exchange, struct places *places)
{
    const struct step *step = &collective->step;
    find_local_sources(collective, exchange, places);
    /* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): every step has a source */
    const void *result =
        step->reduce ? reduce_sources(collective, exchange, places) : places->sources[0];
    for (int i = 0; i < step->target_count; i++)
        if (places->targets[i] && places->targets[i] != result)
            exchange->methods->fill(exchange, step->targets[i], places->targets[i], result,
                                    result_size(step, places));
    if (step->store == PLACE_OUTPUT)
        store_output(collective, places, result);
    else if (step->store != PLACE_NONE && result != buffer_at(exchange, step->store, places->to))
        memcpy(buffer_at(exchange, step->store, places->to), result, places->size);
}

static bool needs_workspace(const struct collective *collective)
{
    return collective->schedule.needs_scratch || collective->streams ||
           (collective->input.tensors && !collective->input.data) ||
           (collective->output.tensors && !collective->output.data);
}

static enum collective_state run_step(struct collective *collective, struct exchange *exchange)
{
    const struct step *step = &collective->step;
    convoy_dtype dtype = collective->schedule.task.dtype;
    struct places places;
    places.from = (size_t)step->from * dtype_size(dtype);
    places.to = (size_t)step->to * dtype_size(dtype);
    places.size = (size_t)step->count * dtype_size(dtype);
    places.partial_size =
        (size_t)step->count * dtype_partial_size(dtype, collective->schedule.task.op);

    if (unlikely(!exchange->workspace && places.size > 0 && needs_workspace(collective))) {
        exchange->workspace = aligned_alloc(CACHE_LINE, WORK_CHUNKS * FRAME_MAX);
        if (!exchange->workspace)
            return COLLECTIVE_NO_MEMORY;
    }
    enum collective_state state = acquire(collective, exchange, &places);
    if (state != COLLECTIVE_MOVED)
        return state;
    if (places.size > 0) {
        compute(collective, exchange, &places);
        if (unlikely(!collective_confirm(collective, exchange)))
            return COLLECTIVE_BLOCKED;
    }
    release(collective, exchange, &places);
    return COLLECTIVE_MOVED;
}

static bool loans_are_back(struct collective *collective, struct exchange *exchange)
{
    int rank = unlikely(exchange->has_lent) ? exchange->lending->find_borrower(exchange) : -1;
    exchange->has_lent = rank >= 0;
    if (rank >= 0)
        collective->awaited = rank;
    return rank < 0;
}

enum collective_state collective_advance(struct collective *collective, struct exchange *exchange)
{
    if (unlikely(collective->offload))
        return offload_advance(collective, exchange);
    if (unlikely(collective->step.source_count == 0))
        return loans_are_back(collective, exchange) ? COLLECTIVE_DONE : COLLECTIVE_BLOCKED;
    for (int done = 0; done < STEPS_PER_CALL; done++) {
        enum collective_state state = run_step(collective, exchange);
        if (state != COLLECTIVE_MOVED)
            return state == COLLECTIVE_BLOCKED && done > 0 ? COLLECTIVE_MOVED : state;
        if (!collective_next_step(collective, exchange)) {
            collective->step.source_count = 0; /* only the loans are left */
            return loans_are_back(collective, exchange) ? COLLECTIVE_DONE : COLLECTIVE_MOVED;
        }
    }
    return COLLECTIVE_MOVED;
}
