/* The way of every collective call: *prepare* checks and describes it, and the group runs it.
 *
 * Programs repeat their calls. So a group keeps its latest blocking ones prepared, and one that
 * differs from such a call only in where its tensors lie goes straight to the executor.
 *
 * Whatever fails here has taken its place in the group's order, as a refusal. */
#ifndef CONVOY_API_COLLECTIVE_H
#define CONVOY_API_COLLECTIVE_H

#include "api/entry.h"
#include "reduce/reduce.h"

/* A call's arguments. */
struct call {
    enum collective_kind kind;
    convoy_op op;
    int root;
    const convoy_tensor *in, *out;
    const int64_t *in_counts, *out_counts;
};

/* Checks the call into a request with room for two layouts, and describes its collective. */
typedef convoy_status describer(convoy_request *request, const struct call *call);

#define APART ((uintptr_t)INTPTR_MAX)

/* ---- calls.c: the member is locked ---- */

/* NULL, with *status set, if it fails. */
convoy_request *create_collective(convoy_group *group, size_t tensor_count, convoy_status *status);

/* If `status` is CONVOY_OK, the collective has been described, and is posted. */
convoy_status run_collective(convoy_request *collective, convoy_status status,
                             convoy_request **request);

/* These two end the public call. */
convoy_status prepare_and_run(convoy_group *group, const struct call *call, describer *describe,
                              convoy_request **request);
convoy_status run_prepared(convoy_group *group, struct prepared_call *prepared, char *in,
                           char *out);

/* ---- collectives.c ---- */

convoy_status check_op(convoy_dtype dtype, convoy_op op);

/* ---- displacements.c ---- */

/* Makes one of the request's two layouts that of its parts, whose `starts` outlive it. */
convoy_status displace(convoy_request *request, struct layout *layout, const int64_t *starts,
                       const int64_t *displacements, enum layout_access access,
                       const char *argument);

/* `part` may overlap no part of `whole` but number `own`, which may be -1. */
convoy_status check_displaced_part(const struct layout *whole, const struct layout *part, int own);

/* For an alltoall, either of whose tensors may be displaced. */
convoy_status check_displaced_apart(const struct layout *in, const struct layout *out);

/* ---- Finding a prepared call ---- */

/* A rank does not so much as look at a tensor for which it has no use. */
ALWAYS_INLINE bool uses_in(const convoy_group *group, const struct call *call)
{
    bool leaves_root = call->kind == COLLECTIVE_BROADCAST || call->kind == COLLECTIVE_SCATTER;
    return leaves_root ? call->root == group->core.exchange.rank : call->kind != COLLECTIVE_BARRIER;
}

ALWAYS_INLINE bool uses_out(const convoy_group *group, const struct call *call)
{
    bool is_root = call->root == group->core.exchange.rank;
    return call->kind == COLLECTIVE_REDUCE || call->kind == COLLECTIVE_GATHER ? is_root
           : call->kind == COLLECTIVE_BROADCAST                               ? !is_root
                                                : call->kind != COLLECTIVE_BARRIER;
}

/* Whether all but its dtype and count is that of a contiguous vector in host memory. */
ALWAYS_INLINE bool is_host_vector(const convoy_tensor *tensor)
{
    return tensor && tensor->ndim == 1 && tensor->strides[0] == 1 && (intptr_t)tensor->data > 0 &&
           has_no_extras(tensor) && is_surely_on_host(tensor);
}

ALWAYS_INLINE bool may_be_prepared(const convoy_group *group, const struct call *call)
{
    return !call->in_counts && !call->out_counts &&
           (!uses_in(group, call) || is_host_vector(call->in)) &&
           (!uses_out(group, call) || is_host_vector(call->out));
}

ALWAYS_INLINE uint64_t kind_and_op(const struct call *call)
{
    return (uint64_t)(uint32_t)call->op << 32 | call->kind;
}

ALWAYS_INLINE bool has_shape(const convoy_tensor *tensor, const struct vector_shape *shape)
{
    return tensor->shape[0] == shape->count && tensor->dtype == shape->dtype;
}

/* For tensors of the prepared call's sizes. */
ALWAYS_INLINE uintptr_t distance_of(const struct call *call, const struct prepared_call *prepared)
{
    uintptr_t distance = (uintptr_t)call->out->data - (uintptr_t)call->in->data;
    return distance >= prepared->in.size && -distance >= prepared->out.size ? APART : distance;
}

/* For a call that may be prepared. NULL if there is none. */
ALWAYS_INLINE struct prepared_call *find_prepared(convoy_group *group, const struct call *call)
{
    bool in = uses_in(group, call), out = uses_out(group, call);
    for (struct prepared_call *prepared = group->prepared;
         prepared < group->prepared + PREPARED_CALLS; prepared++)
        if (prepared->kind_and_op == kind_and_op(call) && prepared->root == call->root &&
            (!in || has_shape(call->in, &prepared->in)) &&
            (!out || has_shape(call->out, &prepared->out)) &&
            (!in || !out || distance_of(call, prepared) == prepared->distance))
            return prepared;
    return NULL;
}

/* All of a public call. */
ALWAYS_INLINE convoy_status make_call(const char *name, convoy_group *group, struct call call,
                                      describer *describe, convoy_request **request)
{
    clear_request(request);
    convoy_status status = enter_group_as(group, name);
    if (unlikely(status != CONVOY_OK))
        return status;
    struct prepared_call *prepared =
        !request && group_is_ready(&group->core) && may_be_prepared(group, &call)
            ? find_prepared(group, &call)
            : NULL;
    if (prepared && collective_can_restart(&prepared->request->collective, &group->core.exchange))
        return run_prepared(group, prepared, uses_in(group, &call) ? call.in->data : NULL,
                            uses_out(group, &call) ? call.out->data : NULL);
    struct call copy = call; /* so that the other can stay in registers */
    return prepare_and_run(group, &copy, describe, request);
}

#endif
