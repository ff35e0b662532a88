/* Collectives: checks each call, and describes it for the group to run. */
#include "api/entry.h"

#include "reduce/reduce.h"

#include <stdlib.h>

static convoy_request *create_collective(convoy_group *group, size_t tensor_count)
{
    convoy_request *request = request_create(group->member, REQUEST_COLLECTIVE, tensor_count);
    if (likely(request)) {
        request->group = group;
        request->collective.input = NULL;
        request->collective.offload = NULL;
        request->collective.spread.count = 0;
    }
    return request;
}

static convoy_status post(convoy_request *collective, struct frame signature,
                          convoy_request **request)
{
    convoy_status status = check_in_group(collective->group);
    if (unlikely(status != CONVOY_OK))
        return refuse(collective, status);
    collective->collective.signature = signature;
    group_post(&collective->group->core, &collective->collective);
    groups_run(collective->group);
    return hand_out(collective, request);
}

static convoy_status check_reduction(const struct layout *in, const struct layout *out,
                                     convoy_op op)
{
    if (unlikely(in->dtype != out->dtype || in->count != out->count))
        return fail(CONVOY_ERR_ARGUMENT, "argument `out` is %lld %s, but `in` is %lld %s",
                    (long long)out->count, convoy_dtype_name(out->dtype), (long long)in->count,
                    convoy_dtype_name(in->dtype));
    if (unlikely(!reduce_supports(in->dtype, op)))
        return reduce_op_name(op)
                   ? fail(CONVOY_ERR_ARGUMENT, "argument `op` is %s, which has no meaning for %s",
                          reduce_op_name(op), convoy_dtype_name(in->dtype))
                   : fail(CONVOY_ERR_ARGUMENT, "argument `op` is %d, which is no convoy_op", op);
    if (unlikely(!layout_same(in, out) && layout_overlap(in, out)))
        return fail(CONVOY_ERR_ARGUMENT, "argument `out` overlaps `in` without being the same");
    return CONVOY_OK;
}

static convoy_status allreduce(convoy_group *group, enum collective_kind kind,
                               const convoy_tensor *in, const convoy_tensor *out, convoy_op op,
                               convoy_request **request)
{
    convoy_request *collective = create_collective(group, 2);
    if (unlikely(!collective))
        return fail_memory();
    struct layout *input = &collective->tensors[0], *output = &collective->tensors[1];
    convoy_status status = check_tensor(collective, input, in, LAYOUT_READ, "in");
    if (likely(status == CONVOY_OK))
        status = check_tensor(collective, output, out, LAYOUT_WRITE, "out");
    if (likely(status == CONVOY_OK))
        status = check_reduction(input, output, op);
    if (unlikely(status != CONVOY_OK))
        return refuse(collective, status);
    collective->collective.input = input;
    collective->collective.output = output;
    return post(collective, signature_make(kind, input->dtype, op, (uint64_t)input->count, 0),
                request);
}

convoy_status convoy_allreduce(convoy_group *group, const convoy_tensor *in,
                               const convoy_tensor *out, convoy_op op, convoy_request **request)
{
    clear_request(request);
    convoy_status status = enter_group(group);
    if (unlikely(status != CONVOY_OK))
        return status;
    return exit_member(group->member, allreduce(group, COLLECTIVE_ALLREDUCE, in, out, op, request));
}

static convoy_status barrier(convoy_group *group, enum collective_kind kind,
                             convoy_request **request)
{
    convoy_request *collective = create_collective(group, 0);
    return likely(collective) ? post(collective, signature_make(kind, 0, 0, 0, 0), request)
                              : fail_memory();
}

convoy_status convoy_barrier(convoy_group *group, convoy_request **request)
{
    clear_request(request);
    convoy_status status = enter_group(group);
    if (unlikely(status != CONVOY_OK))
        return status;
    return exit_member(group->member, barrier(group, COLLECTIVE_BARRIER, request));
}

convoy_status run_internal_collective(convoy_group *group, enum collective_kind kind,
                                      uint64_t *words, int64_t count)
{
    convoy_tensor tensor = convoy_vector(words, CONVOY_UINT64, count);
    return count ? allreduce(group, kind, &tensor, &tensor, CONVOY_OR, NULL)
                 : barrier(group, kind, NULL);
}

static convoy_status broadcast(convoy_group *group, const convoy_tensor *tensor, int root,
                               convoy_request **request)
{
    const struct exchange *exchange = &group->core.exchange;
    convoy_status status = check_in_group(group);
    if (status == CONVOY_OK)
        status = check_rank(group, root, "root");
    if (status != CONVOY_OK)
        return status;
    convoy_request *collective = create_collective(group, 1);
    if (!collective)
        return fail_memory();
    struct layout *layout = collective->tensors;
    status = check_tensor(collective, layout, tensor,
                          root == exchange->rank ? LAYOUT_READ : LAYOUT_WRITE, "tensor");
    if (status != CONVOY_OK)
        return refuse(collective, status);
    collective->collective.spread = (struct spread){.tensors = layout,
                                                    .count = 1,
                                                    .position = exchange->rank,
                                                    .size = exchange->size,
                                                    .root = root};
    return post(collective,
                signature_make(COLLECTIVE_BROADCAST, layout->dtype, 0, (uint64_t)layout->count,
                               (uint32_t)root),
                request);
}

convoy_status convoy_broadcast(convoy_group *group, const convoy_tensor *tensor, int root,
                               convoy_request **request)
{
    clear_request(request);
    convoy_status status = enter_group(group);
    if (status != CONVOY_OK)
        return status;
    return exit_member(group->member, broadcast(group, tensor, root, request));
}

static struct frame sync_signature(const convoy_request *sync)
{
    uint64_t bytes = 0, hash = 0;
    for (size_t i = 0; i < sync->tensor_count; i++) {
        bytes += sync->tensors[i].size;
        hash = hash_mix(hash_mix(hash, sync->tensors[i].dtype), (uint64_t)sync->tensors[i].count);
    }
    return signature_make(COLLECTIVE_SYNC, 0, 0, bytes, (uint32_t)hash);
}

static convoy_status sync_state(convoy_group *group, const convoy_tensor *state, size_t count)
{
    convoy_status status = check_tensor_count(state, count, "state");
    if (status == CONVOY_OK)
        status = check_in_group(group);
    if (status != CONVOY_OK)
        return status;
    convoy_request *sync = create_collective(group, count);
    if (!sync)
        return fail_memory();
    status = check_tensors(sync, state, LAYOUT_WRITE, "state");
    /* A group of one has nobody to copy to, but must still record that its state is the group's. */
    if (status != CONVOY_OK || (group->core.seeded && !group_sync_needed(&group->core)))
        return refuse(sync, status);

    struct spread *spread = &sync->collective.spread;
    sync->ranks = calloc((size_t)group->core.exchange.size, sizeof *sync->ranks);
    if (!sync->ranks)
        return refuse(sync, fail_memory());
    if (!group_plan_sync(&group->core, spread, sync->ranks))
        return refuse(sync, fail(CONVOY_ERR_STATE_LOST, "no member of the group holds its state"));
    spread->tensors = sync->tensors;
    spread->count = spread->position >= 0 ? count : 0;
    return post(sync, sync_signature(sync), NULL);
}

convoy_status convoy_sync_state(convoy_group *group, const convoy_tensor *state, size_t count)
{
    convoy_status status = enter_group(group);
    if (status != CONVOY_OK)
        return status;
    return exit_member(group->member, sync_state(group, state, count));
}
