/* Runs or refuses a collective call, and keeps it prepared for the next. */
#include "api/collective.h"

convoy_status refuse_collective(convoy_group *group, convoy_status status)
{
    struct fault fault = last_fault(status); /* opening a link may overwrite it */
    group_refuse(&group->core, status);
    groups_run(group);
    fault_raise(&fault);
    return status;
}

convoy_status convoy_refuse(convoy_group *group, convoy_status status)
{
    if (!group || is_inherited(group->member))
        return status;
    member_lock(group->member);
    return exit_member(group->member, refuse_collective(group, status));
}

convoy_status refuse_in_commit(convoy_group *group)
{
    return refuse_collective(
        group, fail(CONVOY_ERR_ARGUMENT, "argument `group` is in another thread's commit"));
}

convoy_request *create_collective(convoy_group *group, size_t tensor_count, convoy_status *status)
{
    convoy_request *request = NULL;
    if (unlikely(groups_is_out(group))) {
        *status = fail_out_of_group(group);
    } else if (unlikely(group->core.commit.phase != COMMIT_IDLE)) {
        /* The commit may change the ranks that this collective would have been described for. */
        *status = refuse_in_commit(group);
    } else if (likely(request = request_create(group->member, REQUEST_COLLECTIVE, tensor_count))) {
        request->group = group;
        request->collective.executor = NULL;
    } else {
        *status = refuse_collective(group, fail_memory());
    }
    return request;
}

/* Runs it as far as it goes at once. */
static void start(convoy_request *collective, bool is_awaited)
{
    convoy_group *group = collective->group;
    if (unlikely(collective->staging))
        staging_serve_collective(collective->staging, &collective->collective,
                                 group->collective_space);
    group_post(&group->core, &collective->collective);
    group_poll(&group->core);
    if (is_awaited && !collective->done)
        for (int looks = member_dwell(group->member, LOOKS_FOR_A_STEP);
             looks > 0 && !collective->done; looks--)
            group_poll(&group->core);
    groups_note_work(group);
}

convoy_status run_collective(convoy_request *collective, convoy_status status,
                             convoy_request **request)
{
    convoy_group *group = collective->group;
    if (unlikely(status != CONVOY_OK))
        return refuse_collective(group, refuse(collective, status));
    start(collective, !request);
    return hand_out(collective, request);
}

/* Waits for a call that is under way. If it succeeds, it takes this place among the prepared. */
static convoy_status finish_and_keep(convoy_group *group, const struct prepared_call *call,
                                     struct prepared_call *place)
{
    convoy_request *request = call->request;
    group->holds++;
    request_await(request);
    group->holds--;
    if (request->status != CONVOY_OK ||
        !collective_can_restart(&request->collective, &group->core.exchange))
        return request_collect(request);
    request_set_aside(request);
    if (!place)
        place = &group->prepared[group->prepared_count++ % PREPARED_CALLS];
    if (place->request)
        request_free(place->request);
    *place = *call;
    return CONVOY_OK;
}

static struct vector_shape shape_of(const convoy_tensor *vector)
{
    return (struct vector_shape){vector->dtype, vector->shape[0],
                                 (size_t)vector->shape[0] * dtype_size(vector->dtype)};
}

static struct prepared_call outline(convoy_request *request, const struct call *call)
{
    bool in = uses_in(request->group, call), out = uses_out(request->group, call);
    struct prepared_call prepared = {kind_and_op(call), call->root, .request = request};
    if (in)
        prepared.in = shape_of(call->in);
    if (out)
        prepared.out = shape_of(call->out);
    if (in && out)
        prepared.distance = distance_of(call, &prepared);
    return prepared;
}

convoy_status prepare_and_run(convoy_group *group, const struct call *call, describer *describe,
                              convoy_request **request)
{
    convoy_member *member = group->member;
    convoy_status status = CONVOY_OK;
    convoy_request *collective = create_collective(group, 2, &status);
    if (unlikely(!collective))
        return exit_member(member, status);
    status = describe(collective, call);
    if (status != CONVOY_OK || request || !may_be_prepared(group, call))
        return exit_member(member, run_collective(collective, status, request));
    struct prepared_call prepared = outline(collective, call), *stale = find_prepared(group, call);
    start(collective, true);
    return exit_member(member, finish_and_keep(group, &prepared, stale));
}

/* Other threads may get the lock while it waits, so it gives up its place meanwhile. */
OUT_OF_LINE static convoy_status wait_for_prepared(convoy_group *group, struct prepared_call *place)
{
    convoy_member *member = group->member;
    struct prepared_call call = *place;
    place->kind_and_op = 0;
    place->request = NULL;
    request_begin(call.request);
    groups_note_work(group);
    return exit_member(member, finish_and_keep(group, &call, place));
}

convoy_status run_prepared(convoy_group *group, struct prepared_call *prepared, char *in, char *out)
{
    struct collective *collective = &prepared->request->collective;
    collective_restart(collective, in, out);
    if (!group_repeat(&group->core, collective, member_dwell(group->member, LOOKS_FOR_A_STEP)))
        return wait_for_prepared(group, prepared);
    convoy_member *member = group->member;
    struct operation *operation = activity_note(&member->activity);
    operation->kind = REQUEST_COLLECTIVE;
    operation->group = group;
    operation->signature = collective->signature;
    group->tally.collectives++;
    group->tally.bytes_sent += prepared->in.size;
    group->tally.bytes_received += prepared->out.size;
    member_unlock_after_little(member);
    return CONVOY_OK;
}
