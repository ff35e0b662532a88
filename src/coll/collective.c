/* The host's executor. A step runs only once all its sources have arrived and all its targets have
 * room; it then reads frames where they lie and writes frames where they leave. Where it can,
 * it lends a part of a tensor instead of writing a frame.
 *
 * It is compiled several times. With `plain`, for a collective that `is_plain`, all that concerns
 * strides, loans, streaming and scratch buffers falls away. For the commonest forms of step, so do
 * the loops and all choices. */
#include "coll/collective.h"

#include "reduce/reduce.h"
#include "tensor/dtype.h"

#include <stdlib.h>
#include <string.h>

enum { STEPS_PER_CALL = 16 };

/* Chunks of the workspace: the schedule's two, and the two ends of a strided tensor's detour. */
enum { WORK_SCRATCH, WORK_PACKET, WORK_PACKED, WORK_RESULT, WORK_CHUNKS };

/* One step, and where its data lies. */
struct run {
    struct collective *collective;
    struct exchange *exchange;
    const struct step *step;
    bool plain;
    enum step_form form;            /* FORM_OTHER unless it is a constant */
    int source_count, target_count; /* the step's */
    struct reduction *reduction;    /* its inputs are the sources, also if they are only copied */
    void **targets;                 /* NULL for one that is lent to */
    char *lent;                     /* NULL if none is */
};

_Static_assert((int)STEP_MAX_PEERS <= REDUCE_MAX_INPUTS, "a step reduces all its sources at once");

/* These are the step's fields, or constants where its form settles them. */

ALWAYS_INLINE bool is_remote(const struct run *run, int source)
{
    return run->form == FORM_OTHER ? run->step->sources[source] >= 0
           : source == 0           ? run->form == FORM_RECEIVE || run->form == FORM_REDUCE_ITS
                                   : run->form == FORM_REDUCE_MINE;
}

ALWAYS_INLINE size_t source_size(const struct run *run, int source)
{
    return run->form == FORM_OTHER ? step_source_size(run->step, source) : run->step->bytes.size;
}

ALWAYS_INLINE size_t result_size(const struct run *run)
{
    return run->form == FORM_OTHER ? run->step->bytes.result_size : run->step->bytes.size;
}

ALWAYS_INLINE bool reduces(const struct run *run)
{
    return run->form == FORM_OTHER ? run->step->reduce : run->form >= FORM_REDUCE_MINE;
}

ALWAYS_INLINE bool stores(const struct run *run)
{
    return run->form == FORM_OTHER ? run->step->store != PLACE_NONE : run->form != FORM_SEND;
}

static char *work_chunk(const struct exchange *exchange, size_t chunk)
{
    return exchange->workspace + chunk * FRAME_MAX;
}

static char *buffer_at(const struct exchange *exchange, int place, size_t offset)
{
    return work_chunk(exchange, place == PLACE_SCRATCH ? WORK_SCRATCH : WORK_PACKET) + offset;
}

static const struct operand *lending_operand(const struct collective *collective)
{
    const struct step *step = collective->step;
    return !step->reduce && step->sources[0] == PLACE_INPUT ? &collective->input
                                                            : &collective->output;
}

/* Where in a tensor the step's result lies or will lie, if it may be lent from there. */
static char *find_lendable(const struct collective *collective)
{
    const struct step *step = collective->step;
    const struct operand *operand = lending_operand(collective);
    if (!operand->tensors || !operand->data || operand->tensors->size < LENDING_MIN_BYTES ||
        !step->lendable)
        return NULL;
    if (operand == &collective->input)
        return operand->data + step->bytes.from;
    return step->store == PLACE_OUTPUT && !step->partial_result ? operand->data + step->bytes.to
                                                                : NULL;
}

/* It takes no `struct run`, whose constants fold away only while its address stays inline. */
static void lend(const struct collective *collective, struct exchange *exchange, const char *bytes,
                 int rank, struct frame *frame)
{
    const struct operand *operand = lending_operand(collective);
    struct loan loan = {
        .bytes = bytes,
        .region = &(struct region){.base = operand->data, .size = operand->tensors->size}};
    if (collective->step->lands_at >= 0)
        loan.place =
            (struct place){collective->key, (uint64_t)collective->step->lands_at *
                                                dtype_size(collective->schedule->task.dtype)};
    exchange->lending->lend(exchange, rank, frame, loan);
}

ALWAYS_INLINE enum collective_state acquire_sources(struct run *run)
{
    struct collective *collective = run->collective;
    const struct step *step = run->step;
    const void **sources = run->reduction->inputs;
#pragma GCC unroll 2
    for (int i = 0; i < run->source_count; i++) {
        if (is_remote(run, i)) {
            struct frame expected = collective_frame(collective, source_size(run, i));
            enum collective_state state = collective_peek(collective, run->exchange,
                                                          step->sources[i], &expected, &sources[i]);
            if (state != COLLECTIVE_MOVED)
                return state;
        }
    }
    return COLLECTIVE_MOVED;
}

ALWAYS_INLINE bool acquire_targets(struct run *run)
{
    struct exchange *exchange = run->exchange;
    const struct step *step = run->step;
    char *lendable = !run->plain && exchange->lending ? find_lendable(run->collective) : NULL;
    for (int i = 0; i < run->target_count; i++) {
        int rank = step->targets[i];
        size_t size = result_size(run);
        bool lends = lendable && exchange->lending->can_lend(exchange, rank, lendable, size);
        void *room = exchange->methods->reserve(exchange, rank, lends ? 0 : size);
        if (unlikely(!room)) {
            run->collective->awaited = rank;
            return false;
        }
        run->targets[i] = lends ? NULL : room;
        run->lent = lends ? lendable : run->lent;
    }
    return true;
}

ALWAYS_INLINE void release(const struct run *run)
{
    struct exchange *exchange = run->exchange;
    const struct step *step = run->step;
    for (int i = 0; i < run->target_count; i++) {
        struct frame frame = collective_frame(run->collective, result_size(run));
        if (!run->plain && !run->targets[i]) {
            lend(run->collective, exchange, run->lent, step->targets[i], &frame);
            continue;
        }
        if (!run->plain && exchange->lending &&
            exchange->lending->escort(exchange, step->targets[i], frame.length))
            exchange->has_lent = true;
        exchange->methods->commit(exchange, step->targets[i], &frame);
    }
    if (run->lent)
        exchange->has_lent = true;
#pragma GCC unroll 2
    for (int i = 0; i < run->source_count; i++)
        if (is_remote(run, i))
            exchange->methods->consume(exchange, step->sources[i], source_size(run, i));
}

ALWAYS_INLINE void find_plain_sources(const struct run *run)
{
#pragma GCC unroll 2
    for (int i = 0; i < run->source_count; i++)
        if (!is_remote(run, i))
            run->reduction->inputs[i] = run->collective->input.data + run->step->bytes.from;
}

/* A strided or fused input is packed, into the frame that will carry it if it is only copied. */
static void find_local_sources(const struct run *run)
{
    const struct operand *input = &run->collective->input;
    const struct step *step = run->step;
    const void **sources = run->reduction->inputs;
    for (int i = 0; i < run->source_count; i++) {
        int place = step->sources[i];
        if (place >= 0)
            continue;
        if (place != PLACE_INPUT) {
            sources[i] = buffer_at(run->exchange, place, step->bytes.from);
        } else if (input->data) {
            sources[i] = input->data + step->bytes.from;
        } else {
            char *packed = !step->reduce && run->target_count > 0
                               ? run->targets[0]
                               : work_chunk(run->exchange, WORK_PACKED);
            each_slice (slice, input, step->bytes.from, step->bytes.size)
                layout_read(slice.tensor, slice.offset, slice.size, packed + slice.done);
            sources[i] = packed;
        }
    }
}

/* Reduces into the store, or without one into the only frame, and returns that place. */
ALWAYS_INLINE const void *reduce_sources(const struct run *run)
{
    const struct collective *collective = run->collective;
    const struct step *step = run->step;
    struct reduction *reduction = run->reduction;
    reduction->dtype = collective->schedule->task.dtype;
    reduction->op = collective->schedule->task.op;
    reduction->input_count = run->source_count;
    reduction->partial_inputs = run->form == FORM_OTHER ? step->partial_sources : 0;
    reduction->partial_output = run->form == FORM_OTHER && step->partial_result;
    reduction->streaming = false;
    reduction->divisor = run->exchange->size;
    reduction->count = (size_t)step->count;

    bool is_read_again = run->target_count > 0;
    if (run->lent) {
        reduction->output = run->lent;
    } else if (is_read_again && step->store == PLACE_NONE) {
        reduction->output = run->targets[0];
    } else if (!run->plain && step->store != PLACE_OUTPUT) {
        reduction->output = buffer_at(run->exchange, step->store, step->bytes.to);
    } else if (run->plain || (collective->output.data && !(is_read_again && collective->streams))) {
        reduction->output = collective->output.data + step->bytes.to;
        reduction->streaming = !run->plain && collective->streams;
    } else {
        reduction->output = work_chunk(run->exchange, WORK_RESULT);
    }
    reduce_run(reduction);
    return reduction->output;
}

ALWAYS_INLINE void store(const struct run *run, const char *result)
{
    const struct step *step = run->step;
    const struct operand *output = &run->collective->output;
    size_t to = step->bytes.to, size = step->bytes.size;
    if (!run->plain && step->store != PLACE_OUTPUT) {
        if (result != buffer_at(run->exchange, step->store, to))
            memcpy(buffer_at(run->exchange, step->store, to), result, size);
        return;
    }
    run->collective->wrote = true;
    if (!run->plain && !output->data) {
        each_slice (slice, output, to, size)
            layout_write(slice.tensor, slice.offset, slice.size, result + slice.done);
    } else if (!(run->plain && reduces(run)) && result != output->data + to) {
        reduce_copy(output->data + to, result, size,
                    !run->plain && run->collective->streams && !run->lent);
    }
}

ALWAYS_INLINE void compute(const struct run *run)
{
    struct exchange *exchange = run->exchange;
    const struct step *step = run->step;
    if (run->plain)
        find_plain_sources(run);
    else
        find_local_sources(run);
    const void *result = reduces(run) ? reduce_sources(run) : run->reduction->inputs[0];
    for (int i = 0; i < run->target_count; i++) {
        void *room = run->targets[i];
        if ((!run->plain && !room) || room == result)
            continue;
        if (result_size(run) < BULK_COPY_MIN)
            reduce_copy(room, result, result_size(run), false);
        else
            exchange->methods->fill(exchange, step->targets[i], room, result, result_size(run));
    }
    if (stores(run))
        store(run, result);
}

static bool needs_workspace(const struct collective *collective)
{
    return collective->schedule->needs_scratch || collective->streams ||
           (collective->input.tensors && !collective->input.data) ||
           (collective->output.tensors && !collective->output.data);
}

ALWAYS_INLINE enum collective_state
run_step(struct collective *collective, struct exchange *exchange, bool plain, enum step_form form)
{
    const struct step *step = collective->step;
    int source_count = form == FORM_OTHER ? step->source_count : 1 + (form >= FORM_REDUCE_MINE);
    int target_count = form == FORM_OTHER ? step->target_count : form == FORM_SEND;
    struct reduction reduction;
    reduction.inputs[0] = ""; /* every step has a source, but compilers cannot tell */
    void *targets[STEP_MAX_PEERS];
    struct run run = {collective,   exchange,     step,       plain,   form,
                      source_count, target_count, &reduction, targets, NULL};
    if (!plain && !exchange->workspace && run.step->bytes.size > 0 && needs_workspace(collective)) {
        exchange->workspace = aligned_alloc(CACHE_LINE, WORK_CHUNKS * FRAME_MAX);
        if (!exchange->workspace)
            return COLLECTIVE_NO_MEMORY;
    }
    enum collective_state state = acquire_sources(&run);
    if (state != COLLECTIVE_MOVED)
        return state;
    if (!acquire_targets(&run))
        return COLLECTIVE_BLOCKED;
    if (run.step->bytes.size > 0) {
        compute(&run);
        if (unlikely(!collective_confirm(collective, exchange)))
            return COLLECTIVE_BLOCKED;
    }
    release(&run);
    return COLLECTIVE_MOVED;
}

OUT_OF_LINE static enum collective_state run_any_step(struct collective *collective,
                                                      struct exchange *exchange)
{
    return run_step(collective, exchange, false, FORM_OTHER);
}

OUT_OF_LINE static enum collective_state run_plain_step(struct collective *collective,
                                                        struct exchange *exchange)
{
    return run_step(collective, exchange, true, FORM_OTHER);
}

ALWAYS_INLINE enum collective_state run_next(struct collective *collective,
                                             struct exchange *exchange)
{
    enum step_form form = collective->step->form;
    if (unlikely(!collective->is_plain))
        return run_any_step(collective, exchange);
    if (form == FORM_SEND)
        return run_step(collective, exchange, true, FORM_SEND);
    if (form == FORM_REDUCE_MINE)
        return run_step(collective, exchange, true, FORM_REDUCE_MINE);
    if (form == FORM_REDUCE_ITS)
        return run_step(collective, exchange, true, FORM_REDUCE_ITS);
    if (form == FORM_RECEIVE)
        return run_step(collective, exchange, true, FORM_RECEIVE);
    if (form == FORM_COPY)
        return run_step(collective, exchange, true, FORM_COPY);
    return run_plain_step(collective, exchange);
}

static bool loans_are_back(struct collective *collective, struct exchange *exchange)
{
    if (likely(!exchange->has_lent))
        return true;
    collective_end_landing(collective, exchange);
    int rank = exchange->lending->find_borrower(exchange);
    exchange->has_lent = rank >= 0;
    if (rank >= 0)
        collective->awaited = rank;
    return rank < 0;
}

/* A vote is the host's work in any case. */
OUT_OF_LINE static enum collective_state offload(struct collective *collective,
                                                 struct exchange *exchange)
{
    for (bool moved = false; collective->is_agreeing; moved = true) {
        enum collective_state state = run_any_step(collective, exchange);
        if (state != COLLECTIVE_MOVED)
            return state == COLLECTIVE_BLOCKED && moved ? COLLECTIVE_MOVED : state;
        if (!collective_next_step(collective, exchange)) {
            collective->step = NULL;
            break;
        }
    }
    return collective->executor->advance(collective, exchange);
}

LINKER_INLINE enum collective_state collective_advance(struct collective *collective,
                                                       struct exchange *exchange)
{
    if (unlikely(collective->executor))
        return offload(collective, exchange);
    if (unlikely(!collective->step))
        return loans_are_back(collective, exchange) ? COLLECTIVE_DONE : COLLECTIVE_BLOCKED;
    for (int done = 0; done < STEPS_PER_CALL; done++) {
        enum collective_state state = run_next(collective, exchange);
        if (state != COLLECTIVE_MOVED)
            return state == COLLECTIVE_BLOCKED && done > 0 ? COLLECTIVE_MOVED : state;
        if (!collective_next_step(collective, exchange)) {
            collective->step = NULL;
            return loans_are_back(collective, exchange) ? COLLECTIVE_DONE : COLLECTIVE_MOVED;
        }
    }
    return COLLECTIVE_MOVED;
}
