/* Collectives on whole tensors: checks each call, and describes it for the group to run. */
#include "api/collective.h"

#include "base/text.h"

convoy_status check_op(convoy_dtype dtype, convoy_op op)
{
    if (likely(reduce_supports(dtype, op)))
        return CONVOY_OK;
    if (!reduce_op_name(op))
        return fail(CONVOY_ERR_ARGUMENT, "argument `op` is %d, which is no convoy_op", op);
    return fail(CONVOY_ERR_ARGUMENT, "argument `op` is %s, which has no meaning for %s",
                reduce_op_name(op), convoy_dtype_name(dtype));
}

/* `index` is empty, or such as "[3]". */
static convoy_status fail_unlike(const struct layout *in, const struct layout *out,
                                 const char *index)
{
    return fail(CONVOY_ERR_ARGUMENT, "argument `out%s` is %lld %s, but `in%s` is %lld %s", index,
                (long long)out->count, convoy_dtype_name(out->dtype), index, (long long)in->count,
                convoy_dtype_name(in->dtype));
}

static bool are_alike(const struct layout *in, const struct layout *out)
{
    return in->dtype == out->dtype && in->count == out->count;
}

static convoy_status check_output(convoy_request *request, const convoy_tensor *out)
{
    struct layout *input = &request->tensors[0], *output = &request->tensors[1];
    convoy_status status = check_tensor(request, output, out, LAYOUT_WRITE, "out");
    if (unlikely(status != CONVOY_OK))
        return status;
    if (unlikely(!are_alike(input, output)))
        return fail_unlike(input, output, "");
    if (unlikely(layout_overlap(input, output) && !layout_same(input, output)))
        return fail(CONVOY_ERR_ARGUMENT, "argument `out` %s `in` without being the same",
                    layout_overlap_verb(input, output));
    return CONVOY_OK;
}

static enum pattern pattern_of_reduction(enum collective_kind kind)
{
    return kind == COLLECTIVE_REDUCE           ? PATTERN_REDUCE
           : kind == COLLECTIVE_SCAN           ? PATTERN_SCAN
           : kind == COLLECTIVE_EXCLUSIVE_SCAN ? PATTERN_EXCLUSIVE_SCAN
                                               : PATTERN_ALLREDUCE;
}

static convoy_status describe_reduction(convoy_request *request, const struct call *call)
{
    struct collective *collective = &request->collective;
    struct layout *input = request->tensors;
    bool receives = uses_out(request->group, call);
    convoy_status status = check_rank(request->group, call->root, "root");
    if (likely(status == CONVOY_OK))
        status = check_tensor(request, input, call->in, LAYOUT_READ, "in");
    if (likely(status == CONVOY_OK) && receives)
        status = check_output(request, call->out);
    if (unlikely(status != CONVOY_OK))
        return status;
    collective_describe(collective, pattern_of_reduction(call->kind), input,
                        receives ? input + 1 : NULL, 1);
    collective->task.root = call->root;
    collective->signature = signature_make(call->kind, input->dtype, call->op,
                                           (uint64_t)input->count, (uint32_t)call->root);
    return check_op(input->dtype, call->op);
}

convoy_status convoy_allreduce(convoy_group *group, const convoy_tensor *in,
                               const convoy_tensor *out, convoy_op op, convoy_request **request)
{
    struct call call = {COLLECTIVE_ALLREDUCE, op, .in = in, .out = out};
    return make_call(__func__, group, call, describe_reduction, request);
}

convoy_status convoy_reduce(convoy_group *group, const convoy_tensor *in, const convoy_tensor *out,
                            convoy_op op, int root, convoy_request **request)
{
    struct call call = {COLLECTIVE_REDUCE, op, root, .in = in, .out = out};
    return make_call(__func__, group, call, describe_reduction, request);
}

static convoy_status describe_scan(convoy_request *request, const struct call *call)
{
    if (call->op == CONVOY_AVG)
        return fail(CONVOY_ERR_ARGUMENT, "argument `op` is avg, which a scan does not take");
    return describe_reduction(request, call);
}

convoy_status convoy_scan(convoy_group *group, const convoy_tensor *in, const convoy_tensor *out,
                          convoy_op op, bool exclusive, convoy_request **request)
{
    struct call call = {exclusive ? COLLECTIVE_EXCLUSIVE_SCAN : COLLECTIVE_SCAN, op, .in = in,
                        .out = out};
    return make_call(__func__, group, call, describe_scan, request);
}

convoy_status run_internal_collective(convoy_group *group, enum collective_kind kind,
                                      uint64_t *words, int64_t count)
{
    convoy_status status = CONVOY_OK;
    convoy_request *collective = create_collective(group, 2, &status);
    if (!collective)
        return status;
    convoy_tensor tensor = convoy_vector(words, CONVOY_UINT64, count);
    tensor.memory = CONVOY_MEMORY_HOST;
    struct call call = {kind, CONVOY_SUM, .in = &tensor, .out = &tensor};
    return run_collective(collective, describe_reduction(collective, &call), NULL);
}

static convoy_status describe_barrier(convoy_request *request, const struct call *call)
{
    collective_describe(&request->collective, PATTERN_ALLREDUCE, NULL, NULL, 0);
    request->collective.signature = signature_make(call->kind, 0, 0, 0, 0);
    return CONVOY_OK;
}

convoy_status convoy_barrier(convoy_group *group, convoy_request **request)
{
    return make_call(__func__, group, (struct call){.kind = COLLECTIVE_BARRIER}, describe_barrier,
                     request);
}

static convoy_status describe_broadcast(convoy_request *request, const struct call *call)
{
    struct collective *collective = &request->collective;
    struct layout *layout = request->tensors;
    bool sends = uses_in(request->group, call);
    convoy_status status = check_rank(request->group, call->root, "root");
    if (likely(status == CONVOY_OK))
        status =
            check_tensor(request, layout, call->in, sends ? LAYOUT_READ : LAYOUT_WRITE, "tensor");
    if (unlikely(status != CONVOY_OK))
        return status;
    collective_describe(collective, PATTERN_BROADCAST, sends ? layout : NULL, sends ? NULL : layout,
                        1);
    collective->task.root = call->root;
    collective->signature = signature_make(COLLECTIVE_BROADCAST, layout->dtype, 0,
                                           (uint64_t)layout->count, (uint32_t)call->root);
    return CONVOY_OK;
}

convoy_status convoy_broadcast(convoy_group *group, const convoy_tensor *tensor, int root,
                               convoy_request **request)
{
    struct call call = {COLLECTIVE_BROADCAST, .root = root, .in = tensor, .out = tensor};
    return make_call(__func__, group, call, describe_broadcast, request);
}

/* ---- Lists of tensors ---- */

static struct frame list_signature(enum collective_kind kind, const struct layout *tensors,
                                   size_t count, convoy_op op)
{
    uint64_t bytes = 0, hash = 0;
    for (size_t i = 0; i < count; i++) {
        bytes += tensors[i].size;
        hash = hash_mix(hash_mix(hash, tensors[i].dtype), (uint64_t)tensors[i].count);
    }
    return signature_make(kind, 0, op, bytes, (uint32_t)hash);
}

/* The request has the inputs, and then the outputs. */
static convoy_status check_lists(const convoy_request *request, size_t count, convoy_op op)
{
    const struct layout *inputs = request->tensors, *outputs = inputs + count;
    convoy_status status = check_op(count > 0 ? inputs->dtype : CONVOY_INT32, op);
    for (size_t i = 0; i < count && status == CONVOY_OK; i++) {
        if (!are_alike(&inputs[i], &outputs[i])) {
            char index[24];
            text_format(index, sizeof index, "[%zu]", i);
            return fail_unlike(&inputs[i], &outputs[i], index);
        }
        status = check_op(inputs[i].dtype, op);
    }
    size_t found[2];
    if (status != CONVOY_OK || count == 0)
        return status;
    if (!layout_find_overlap(inputs, 2 * count, count, count, found))
        return fail_memory();
    if (found[0] == 2 * count)
        return CONVOY_OK;
    return fail(CONVOY_ERR_ARGUMENT, "argument `out[%zu]` %s `%s[%zu]`", found[0] - count,
                layout_overlap_verb(&inputs[found[0]], &inputs[found[1]]),
                found[1] < count ? "in" : "out", found[1] - (found[1] < count ? 0 : count));
}

static convoy_status describe_list(convoy_request *request, const convoy_tensor *in,
                                   const convoy_tensor *out, size_t count, convoy_op op)
{
    struct layout *inputs = request->tensors, *outputs = inputs + count;
    convoy_status status = check_tensors(request, inputs, in, count, LAYOUT_READ, "in");
    if (status == CONVOY_OK)
        status = check_tensors(request, outputs, out, count, LAYOUT_WRITE, "out");
    if (status == CONVOY_OK)
        status = check_lists(request, count, op);
    if (status != CONVOY_OK)
        return status;
    collective_describe(&request->collective, PATTERN_ALLREDUCE, inputs, outputs, count);
    request->collective.signature = list_signature(COLLECTIVE_ALLREDUCE_LIST, inputs, count, op);
    return CONVOY_OK;
}

convoy_status convoy_allreduce_list(convoy_group *group, const convoy_tensor *in,
                                    const convoy_tensor *out, size_t count, convoy_op op,
                                    convoy_request **request)
{
    clear_request(request);
    convoy_status status = check_tensor_count(in, count, "in");
    if (status == CONVOY_OK)
        status = check_tensor_count(out, count, "out");
    if (status != CONVOY_OK)
        return convoy_refuse(group, status);
    if ((status = enter_group(group)) != CONVOY_OK)
        return status;
    convoy_member *member = group->member;
    convoy_request *collective = create_collective(group, 2 * count, &status);
    if (collective)
        status = run_collective(collective, describe_list(collective, in, out, count, op), request);
    return exit_member(member, status);
}

/* It sends nothing, and so has no place in the sequence that a refusal would have to take. */
static convoy_status check_idle_sync(convoy_group *group, const convoy_tensor *state, size_t count)
{
    convoy_status status = check_tensor_count(state, count, "state");
    if (status != CONVOY_OK)
        return status;
    convoy_request *sync = request_create(group->member, REQUEST_COLLECTIVE, count);
    if (!sync)
        return fail_memory();
    return refuse(sync, check_tensors(sync, sync->tensors, state, count, LAYOUT_WRITE, "state"));
}

static convoy_status describe_sync(convoy_request *sync, const convoy_tensor *state, size_t count)
{
    convoy_status status = check_tensors(sync, sync->tensors, state, count, LAYOUT_WRITE, "state");
    if (status != CONVOY_OK)
        return status;
    sync->collective.signature = list_signature(COLLECTIVE_SYNC, sync->tensors, count, 0);
    status = group_plan_sync(&sync->group->core, &sync->collective, sync->tensors, count);
    if (status == CONVOY_ERR_STATE_LOST)
        return fail(status, "no member of the group holds its state");
    return status == CONVOY_OK ? status : fail_memory();
}

static convoy_status sync_state(convoy_group *group, const convoy_tensor *state, size_t count)
{
    const struct group *core = &group->core;
    /* A group of one has nobody to copy to, but must still record that its state is the group's. */
    if (!groups_is_out(group) && core->commit.phase == COMMIT_IDLE && core->seeded &&
        !group_sync_needed(core))
        return check_idle_sync(group, state, count);
    convoy_status status = check_tensor_count(state, count, "state");
    if (status != CONVOY_OK)
        return refuse_collective(group, status);
    convoy_request *sync = create_collective(group, count, &status);
    return sync ? run_collective(sync, describe_sync(sync, state, count), NULL) : status;
}

convoy_status convoy_sync_state(convoy_group *group, const convoy_tensor *state, size_t count)
{
    convoy_status status = enter_group(group);
    if (status != CONVOY_OK)
        return status;
    convoy_member *member = group->member;
    return exit_member(member, sync_state(group, state, count));
}
