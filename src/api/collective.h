/* What every collective call does before and after it describes its tensors. Whatever fails here
 * has taken its place in the group's order, as a refusal. */
#ifndef CONVOY_API_COLLECTIVE_H
#define CONVOY_API_COLLECTIVE_H

#include "api/entry.h"
#include "reduce/reduce.h"

convoy_status fail_op(convoy_dtype dtype, convoy_op op);

static inline convoy_status check_op(convoy_dtype dtype, convoy_op op)
{
    return likely(reduce_supports(dtype, op)) ? CONVOY_OK : fail_op(dtype, op);
}

/* With the member locked. NULL, with *status set, if it fails. */
ALWAYS_INLINE convoy_request *create_collective(convoy_group *group, size_t tensor_count,
                                                convoy_status *status)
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

/* Starts a public call. Unless it returns NULL, the member is locked. */
ALWAYS_INLINE convoy_request *open_collective(convoy_group *group, size_t tensor_count,
                                              convoy_request **request, convoy_status *status)
{
    clear_request(request);
    *status = enter_group(group);
    if (unlikely(*status != CONVOY_OK))
        return NULL;
    convoy_request *created = create_collective(group, tensor_count, status);
    if (unlikely(!created))
        member_unlock(group->member);
    return created;
}

/* Ends it. If `status` is CONVOY_OK, the collective has been described, and is posted. */
convoy_status close_collective(convoy_request *collective, convoy_status status,
                               convoy_request **request);

#endif
