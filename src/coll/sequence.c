/* The schedules that make up one collective, in order: perhaps a barrier, one for each tensor or
 * run of fused tensors, and perhaps another barrier. */
#include "coll/collective.h"

static void plan_barrier(struct collective *collective, const struct exchange *exchange)
{
    collective->input = collective->output = operand_of(NULL, 0);
    collective->index = 0;
    collective->schedule.task = (struct task){.pattern = PATTERN_ALLREDUCE,
                                              .dtype = CONVOY_UINT8,
                                              .rank = exchange->rank,
                                              .atlas = &exchange->atlas};
    schedule_plan(&collective->schedule);
}

static void plan_tensors(struct collective *collective, const struct exchange *exchange)
{
    size_t first = collective->tensors_begun, left = collective->tensor_count - first;
    const struct layout *inputs = collective->inputs ? collective->inputs + first : NULL;
    const struct layout *outputs = collective->outputs ? collective->outputs + first : NULL;
    const struct layout *tensors = inputs ? inputs : outputs;
    size_t count = likely(left == 1) ? 1 : operand_fuse(tensors, left);

    struct task *task = &collective->schedule.task;
    *task = collective->task;
    task->rank = exchange->rank;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it has inputs or outputs */
    task->dtype = tensors->dtype;
    task->op = collective->signature.op;
    if (!task->atlas)
        task->atlas = &exchange->atlas;
    for (size_t i = 0; i < count && task->pattern < PATTERN_ALLGATHER; i++) {
        task->count += tensors[i].count;
        task->in_place |= task->pattern != PATTERN_SPREAD && inputs && outputs &&
                          inputs[i].data == outputs[i].data;
    }
    schedule_plan(&collective->schedule);

    collective->input = operand_of(inputs, count);
    collective->output = operand_of(outputs, count);
    collective->streams = outputs && outputs->size >= STREAMING_MIN_BYTES && !task->in_place;
    collective->tensors_begun += count;
    collective->closes = collective->schedule.proof == PROOF_BARRIER_LAST;
    collective->index = 0;
}

bool collective_next_step(struct collective *collective, const struct exchange *exchange)
{
    for (;;) {
        while (collective->index < collective->schedule.steps) {
            schedule_step(&collective->schedule, collective->index++, &collective->step);
            if (collective->step.source_count > 0)
                return true;
        }
        if (collective->tensors_begun < collective->tensor_count) {
            plan_tensors(collective, exchange);
        } else if (collective->closes) {
            collective->closes = false;
            plan_barrier(collective, exchange);
        } else {
            return false;
        }
    }
}

void collective_start(struct collective *collective, const struct exchange *exchange)
{
    collective->tensors_begun = 0;
    collective->closes = collective->wrote = false;
    collective->awaited = exchange->rank;
    if (collective->tensor_count > 0) {
        plan_tensors(collective, exchange);
        if (unlikely(collective->schedule.proof == PROOF_BARRIER_FIRST))
            collective->tensors_begun = 0;
        else if (likely(collective_next_step(collective, exchange)))
            return;
    }
    /* A lone rank may have nothing to do, but always has a step in a barrier. */
    plan_barrier(collective, exchange);
    collective_next_step(collective, exchange);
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
