/* The schedules that make up one collective, in order: perhaps a barrier or a vote, one
 * for each tensor or run of fused tensors, and perhaps another barrier.
 *
 * A schedule depends only on its task, and programs repeat their calls. So the exchange keeps the
 * steps of its latest short ones, ready to run. */
#include "coll/collective.h"

#include "base/table.h"
#include "tensor/dtype.h"

#include <stdlib.h>

enum { MOST_KEPT_STEPS = 32 };

/* For each rank. With less, an agreement on the depth would cost more than it gains. */
#define AGREEING_MIN_BYTES (8 * FRAME_MAX)

/* From here on a vote costs nothing that shows. */
#define VOTING_MIN_BYTES (4 * MIB)

struct program {
    struct schedule schedule;
    const struct step *end;
    struct step steps[]; /* none is idle */
};

static enum step_form form_of(const struct step *step)
{
    const int *sources = step->sources;
    bool is_empty = step->count == 0;
    if (step->partial_sources || step->partial_result)
        return FORM_OTHER;
    if (step->target_count == 1 && step->source_count == 1 && sources[0] == PLACE_INPUT)
        return is_empty || (!step->reduce && step->store == PLACE_NONE) ? FORM_SEND : FORM_OTHER;
    if (step->target_count > 0 || (!is_empty && step->store != PLACE_OUTPUT))
        return FORM_OTHER;
    if (step->source_count == 1 && (is_empty || !step->reduce))
        return sources[0] >= 0 ? FORM_RECEIVE : sources[0] == PLACE_INPUT ? FORM_COPY : FORM_OTHER;
    if (step->source_count != 2)
        return FORM_OTHER;
    return sources[0] == PLACE_INPUT && sources[1] >= 0   ? FORM_REDUCE_MINE
           : sources[1] == PLACE_INPUT && sources[0] >= 0 ? FORM_REDUCE_ITS
                                                          : FORM_OTHER;
}

/* False if the step is idle. */
static bool prepare_step(const struct schedule *schedule, int64_t index, struct step *step)
{
    schedule_step(schedule, index, step);
    if (step->source_count == 0)
        return false;
    size_t element = dtype_size(schedule->task.dtype), count = (size_t)step->count;
    struct step_bytes *bytes = &step->bytes;
    bytes->from = (size_t)step->from * element;
    bytes->to = (size_t)step->to * element;
    bytes->size = count * element;
    bytes->partial_size = count * dtype_partial_size(schedule->task.dtype, schedule->task.op);
    bytes->result_size = step->partial_result ? bytes->partial_size : bytes->size;
    step->form = form_of(step);
    return true;
}

/* NULL if there is no memory, which then only costs time. */
static const struct program *keep(struct exchange *exchange, struct program_key key,
                                  const struct schedule *schedule)
{
    struct kept_program *slot = &exchange->kept[exchange->kept_count++ % KEPT_PROGRAMS];
    struct program *program =
        realloc(slot->program, sizeof *program + (size_t)schedule->steps * sizeof(struct step));
    if (!program)
        return NULL;
    exchange->programs_dropped += slot->key.shape != 0;
    *slot = (struct kept_program){key, program};
    program->schedule = *schedule;
    struct step *step = program->steps;
    for (int64_t index = 0; index < schedule->steps; index++)
        step += prepare_step(schedule, index, step);
    program->end = step;
    return program;
}

void exchange_forget_programs(struct exchange *exchange)
{
    for (int i = 0; i < KEPT_PROGRAMS; i++)
        exchange->kept[i].key = (struct program_key){0};
    exchange->kept_count = 0;
    exchange->programs_dropped++;
}

void exchange_destroy(struct exchange *exchange)
{
    for (int i = 0; i < KEPT_PROGRAMS; i++) {
        free(exchange->kept[i].program);
        exchange->kept[i] = (struct kept_program){0};
    }
    atlas_free(&exchange->atlas);
    free(exchange->workspace);
    exchange->workspace = NULL;
}

static void follow(struct collective *collective, const struct program *program)
{
    collective->schedule = &program->schedule;
    collective->next = program->steps;
    collective->end = program->end;
    collective->unprepared = 0;
}

/* Lists of parts, and the atlas of a sync, are no part of a key. */
static bool is_repeatable(const struct task *outline)
{
    return !outline->starts && !outline->atlas;
}

/* What the executor adds to the outline of a task. */
struct load {
    int64_t count;
    uint8_t dtype, op;
    bool in_place;
    uint8_t depth; /* as a power of two */
    bool allows_pieces;
};

static struct program_key key_of(const struct task *outline, struct load load)
{
    return (struct program_key){(uint64_t)outline->root << 32 | outline->pattern << 24 |
                                    load.dtype << 16 | load.op << 8 | load.depth << 2 |
                                    load.allows_pieces << 1 | load.in_place,
                                load.count};
}

OUT_OF_LINE static void plan_anew(struct collective *collective, struct exchange *exchange,
                                  const struct task *outline, struct load load)
{
    struct schedule *schedule = &collective->own_schedule;
    struct task *task = &schedule->task;
    *task = *outline;
    task->rank = exchange->rank;
    task->count = load.count;
    task->dtype = load.dtype;
    task->op = load.op;
    task->in_place = load.in_place;
    task->depth = 1 << load.depth;
    task->allows_pieces |= load.allows_pieces;
    if (!task->atlas)
        task->atlas = &exchange->atlas;
    schedule_plan(schedule);
    const struct program *program = is_repeatable(outline) && schedule->steps <= MOST_KEPT_STEPS
                                        ? keep(exchange, key_of(outline, load), schedule)
                                        : NULL;
    if (program) {
        follow(collective, program);
    } else {
        collective->schedule = schedule;
        collective->next = collective->end = NULL;
        collective->unprepared = schedule->steps;
    }
}

ALWAYS_INLINE void plan(struct collective *collective, struct exchange *exchange,
                        const struct task *outline, struct load load)
{
    struct program_key key = key_of(outline, load);
    const struct kept_program *slot = exchange->kept, *end = slot + KEPT_PROGRAMS;
    while (slot < end && (slot->key.shape != key.shape || slot->key.count != key.count))
        slot++;
    if (likely(slot < end && is_repeatable(outline)))
        follow(collective, slot->program);
    else
        plan_anew(collective, exchange, outline, load);
}

static void plan_barrier(struct collective *collective, struct exchange *exchange)
{
    static const struct task barrier = {.pattern = PATTERN_ALLREDUCE};
    plan(collective, exchange, &barrier, (struct load){.dtype = CONVOY_UINT8});
    collective->input = collective->output = operand_of(NULL, 0);
    collective->is_plain = true;
}

/* ---- Large tensors ---- */

static uint8_t find_wish(struct exchange *exchange)
{
    int depth = exchange->lending ? exchange->lending->find_depth(exchange) : exchange->depth;
    return (uint8_t)(31 - __builtin_clz((unsigned)MAX(depth, 1)));
}

uint64_t collective_fingerprint(const struct collective *collective)
{
    uint64_t words[sizeof(struct frame) / sizeof(uint64_t)], fingerprint = 0;
    struct frame signature = collective->signature;
    signature.dtype &= ~ALL_MARKS;
    memcpy(words, &signature, sizeof words);
    for (size_t i = 0; i < COUNT_OF(words); i++)
        fingerprint = hash_mix(fingerprint, words[i]);
    return fingerprint;
}

/* Returns its key. It may be open already, since a vote or a first barrier, with frames in it. */
static uint64_t open_landing(struct collective *collective, struct exchange *exchange,
                             struct operand output, size_t tensors_left)
{
    const struct exchange_lending *lending = exchange->lending;
    uint64_t key =
        lending->name_landing(exchange, hash_mix(collective_fingerprint(collective), tensors_left));
    if (output.tensors && output.data && !collective->executor && exchange->landing != key) {
        collective_end_landing(collective, exchange);
        exchange->landing = key;
        exchange->has_lent = true;
        lending->expect(exchange, key,
                        &(struct region){.base = output.data, .size = output.tensors->size});
    }
    return key;
}

/* Returns the depth. */
OUT_OF_LINE static uint8_t prepare_large(struct collective *collective, struct exchange *exchange)
{
    const struct exchange_lending *lending = exchange->lending;
    const struct operand *output = &collective->output;
    const struct layout *inputs = collective->input.tensors, *outputs = output->tensors;
    if (MAX(inputs ? inputs->size : 0, outputs ? outputs->size : 0) < LENDING_MIN_BYTES)
        return 0; /* as on a rank where it is not strided */
    if (!lending)
        return find_wish(exchange);
    uint8_t depth = task_shares_depth(collective->task.pattern, exchange->size)
                        ? __builtin_popcount(collective->votes & VOTE_DEPTHS)
                        : find_wish(exchange);
    lending->deepen(exchange, 1 << depth);
    collective->key = open_landing(collective, exchange, *output, collective->tensors_left);
    return depth;
}

static bool is_small_and_contiguous(struct operand operand)
{
    return !operand.tensors || (operand.data && operand.tensors->size < LENDING_MIN_BYTES);
}

/* Plans for `count` tensors that travel as one. */
ALWAYS_INLINE void plan_run(struct collective *collective, struct exchange *exchange,
                            const struct layout *inputs, const struct layout *outputs, size_t count)
{
    const struct task *outline = &collective->task;
    const struct layout *tensors = inputs ? inputs : outputs;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it has inputs or outputs */
    struct load load = {outline->count, (uint8_t)tensors->dtype, collective->signature.op,
                        .allows_pieces = !(collective->votes & VOTE_NO_PIECES)};
    for (size_t i = 0; i < count && outline->pattern < PATTERN_ALLGATHER; i++) {
        load.count += tensors[i].count;
        load.in_place |= inputs && outputs && inputs[i].data == outputs[i].data &&
                         outline->pattern != PATTERN_SPREAD;
    }
    collective->input = operand_of(inputs, count);
    collective->output = operand_of(outputs, count);
    collective->streams = outputs && outputs->size >= STREAMING_MIN_BYTES && !load.in_place;
    bool is_small =
        is_small_and_contiguous(collective->input) && is_small_and_contiguous(collective->output);
    if (unlikely(!is_small))
        load.depth = prepare_large(collective, exchange);
    plan(collective, exchange, outline, load);
    collective->is_plain = is_small && !collective->schedule->needs_scratch;
    collective->closes = collective->schedule->proof == PROOF_BARRIER_LAST;
}

static void plan_tensors(struct collective *collective, struct exchange *exchange)
{
    size_t first = collective->tensor_count - collective->tensors_left;
    const struct layout *inputs = collective->inputs ? collective->inputs + first : NULL;
    const struct layout *outputs = collective->outputs ? collective->outputs + first : NULL;
    size_t count = operand_fuse(inputs ? inputs : outputs, collective->tensors_left);
    collective->is_agreeing = false;
    collective->tensors_left -= count;
    plan_run(collective, exchange, inputs, outputs, count);
}

bool collective_prepare_step(struct collective *collective, struct exchange *exchange)
{
    for (;;) {
        if (collective->next != collective->end) {
            collective->step = collective->next++;
            return true;
        }
        while (collective->unprepared > 0) {
            int64_t index = collective->schedule->steps - collective->unprepared--;
            collective->step = &collective->own_step;
            if (prepare_step(collective->schedule, index, &collective->own_step))
                return true;
        }
        if (collective->tensors_left > 0) {
            plan_tensors(collective, exchange);
        } else if (collective->closes) {
            collective->closes = false;
            plan_barrier(collective, exchange);
        } else {
            return false;
        }
    }
}

/* ---- Votes ----
 *
 * A rank cannot know how deep the others' links are, nor where their tensors lie. So a large
 * collective begins with a vote. A small one does only if the group has had GPU tensors in this
 * round, which a mark on their frames has told everybody. */

size_t collective_size(const struct collective *collective)
{
    const struct layout *tensors = collective->inputs ? collective->inputs : collective->outputs;
    if (collective->task.pattern >= PATTERN_ALLGATHER)
        return (size_t)collective->task.count * dtype_size(tensors->dtype);
    size_t size = 0;
    for (size_t i = 0; i < collective->tensor_count; i++)
        size += tensors[i].size;
    return size;
}

void collective_agree(struct collective *collective, struct exchange *exchange, void *bytes,
                      size_t size)
{
    static const struct task allreduce = {.pattern = PATTERN_ALLREDUCE};
    plan(collective, exchange, &allreduce,
         (struct load){(int64_t)size, CONVOY_UINT8, CONVOY_OR, .in_place = true});
    collective->input = collective->output = (struct operand){.data = bytes};
    collective->is_plain = collective->streams = collective->closes = false;
    collective->is_agreeing = true;
    collective->tensors_left = collective->tensor_count;
    collective_next_step(collective, exchange);
}

/* The kinds between are the library's own, or leave out some ranks. */
static bool may_vote(const struct collective *collective)
{
    unsigned kind = collective->signature.variant;
    return collective->tensor_count > 0 && (kind < COLLECTIVE_BARRIER || kind > COLLECTIVE_COMMIT);
}

static bool needs_vote(const struct collective *collective, const struct exchange *exchange)
{
    if (!exchange->lending || !may_vote(collective))
        return false;
    size_t size = collective_size(collective);
    return size >= VOTING_MIN_BYTES ||
           (exchange->votes_from && collective->sequence >= exchange->votes_from) ||
           (exchange->atlas.host_count > 1 && size >= (size_t)exchange->size * AGREEING_MIN_BYTES &&
            task_shares_depth(collective->task.pattern, exchange->size));
}

static bool is_on_gpu(const struct collective *collective)
{
    return collective->executor && collective->executor->vote;
}

OUT_OF_LINE static void begin_vote(struct collective *collective, struct exchange *exchange)
{
    struct executor *executor = collective->executor;
    unsigned depths = ((1U << find_wish(exchange)) - 1) & VOTE_DEPTHS;
    collective->votes =
        (uint16_t)(depths |
                   (is_on_gpu(collective) ? executor->vote(collective, exchange) : VOTE_OF_HOST));
    /* A peer that learns the result first sends at once. */
    const struct layout *inputs = collective->inputs, *outputs = collective->outputs;
    if (outputs && outputs->size >= LENDING_MIN_BYTES) {
        size_t count = operand_fuse(inputs ? inputs : outputs, collective->tensor_count);
        open_landing(collective, exchange, operand_of(outputs, count),
                     collective->tensor_count - count);
    }
    collective_agree(collective, exchange, &collective->votes, sizeof collective->votes);
}

/* No rank ends a collective before it has heard from all, so all get the mark. One that only sent
 * gets it while its next collective, which has been planned by then, collects the debt. */
static void note_gpu(struct collective *collective, struct exchange *exchange,
                     const struct frame *marked)
{
    unsigned kind = marked->variant & ~COLLECTIVE_UNEVEN;
    bool may_leave_debt = kind == COLLECTIVE_BROADCAST || kind == COLLECTIVE_REDUCE ||
                          kind == COLLECTIVE_GATHER || kind == COLLECTIVE_SCATTER;
    uint64_t sequence = collective->sequence - (uint32_t)(collective->sequence - marked->tag);
    uint64_t from = sequence + 1 + may_leave_debt;
    if (sequence == collective->sequence)
        collective->signature.dtype |= MARK_GPU;
    if (exchange->votes_from && exchange->votes_from <= from)
        return;
    exchange->votes_from = from;
    exchange->programs_dropped++; /* so that no call stays prepared */
}

OUT_OF_LINE bool collective_accepts(struct collective *collective, struct exchange *exchange,
                                    const struct frame *frame, const struct frame *expected)
{
    if (!signature_equal(frame, expected) || frame->length != expected->length)
        return false;
    if (frame->dtype & MARK_GPU)
        note_gpu(collective, exchange, frame);
    return true;
}

/* ---- The whole ---- */

static void find_first_step(struct collective *collective, struct exchange *exchange)
{
    collective->closes = collective->wrote = collective->is_agreeing = false;
    collective->votes = VOTE_OF_HOST;
    collective->awaited = exchange->rank;
    collective->tensors_left = collective->tensor_count;
    if (unlikely(is_on_gpu(collective)))
        note_gpu(collective, exchange, &collective->signature);
    if (unlikely(needs_vote(collective, exchange))) {
        begin_vote(collective, exchange);
        return;
    }
    if (likely(collective->tensor_count == 1)) {
        collective->tensors_left = 0;
        plan_run(collective, exchange, collective->inputs, collective->outputs, 1);
    } else if (collective->tensor_count > 0) {
        plan_tensors(collective, exchange);
    }
    if (collective->tensor_count > 0) {
        if (unlikely(collective->schedule->proof == PROOF_BARRIER_FIRST))
            collective->tensors_left = collective->tensor_count;
        else if (likely(collective_next_step(collective, exchange)))
            return;
    }
    /* A lone rank may have nothing to do, but always has a step in a barrier. */
    plan_barrier(collective, exchange);
    collective_next_step(collective, exchange);
}

void collective_start(struct collective *collective, struct exchange *exchange)
{
    find_first_step(collective, exchange);
    bool is_one_program = collective->end && !collective->tensors_left && !collective->closes;
    bool will_vote = exchange->votes_from && may_vote(collective);
    collective->first =
        is_one_program && collective->is_plain && !will_vote ? collective->step : NULL;
    collective->programs_dropped = exchange->programs_dropped;
}

enum collective_state collective_collect_debt(struct collective *next, struct exchange *exchange,
                                              struct debt *debt)
{
    for (; debt->ranks_left > 0; debt->ranks_left--) {
        const void *payload;
        int rank = debt->ranks_left - (debt->ranks_left <= exchange->rank);
        enum collective_state state =
            collective_peek(next, exchange, rank, &debt->signature, &payload);
        if (state != COLLECTIVE_MOVED)
            return state;
        exchange->methods->consume(exchange, rank, 0);
    }
    return COLLECTIVE_MOVED;
}
