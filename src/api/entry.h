/* What every public call does first and last. */
#ifndef CONVOY_API_ENTRY_H
#define CONVOY_API_ENTRY_H

#include "base/text.h"
#include "gpu/locate.h"
#include "member/request.h"

static inline bool is_inherited(const convoy_member *member)
{
    return member->generation != process_generation;
}

static inline convoy_status fail_inherited(void)
{
    return fail(CONVOY_ERR_UNSUPPORTED,
                "this member belongs to the parent process; a forked child must join by itself");
}

/* On success the member is locked. */
ALWAYS_INLINE convoy_status enter_member(convoy_member *member)
{
    if (unlikely(!member))
        return fail_null("member");
    if (unlikely(is_inherited(member)))
        return fail_inherited();
    member_lock(member);
    return CONVOY_OK;
}

ALWAYS_INLINE convoy_status enter_group(const convoy_group *group)
{
    return likely(group) ? enter_member(group->member) : fail_null("group");
}

static inline convoy_status exit_member(convoy_member *member, convoy_status status)
{
    member_unlock(member);
    return status;
}

static inline void clear_request(convoy_request **request)
{
    if (request)
        *request = NULL;
}

/* Gives a started request to the caller, or waits for it if the caller wants none. */
ALWAYS_INLINE convoy_status hand_out(convoy_request *request, convoy_request **to)
{
    if (!to)
        return request_wait(request);
    *to = request;
    return CONVOY_OK;
}

static inline convoy_status refuse(convoy_request *request, convoy_status status)
{
    request_free(request);
    return status;
}

/* Checks a tensor into one of the request's layouts, and finds out whether it is on a GPU. */
ALWAYS_INLINE convoy_status check_tensor(convoy_request *request, struct layout *layout,
                                         const convoy_tensor *tensor, enum layout_access access,
                                         const char *argument)
{
    convoy_status status = layout_init(layout, tensor, access, argument);
    return unlikely(status == CONVOY_OK && may_be_cuda(tensor))
               ? request_locate(request, layout, tensor, argument)
               : status;
}

/* ---- checks.c ---- */

convoy_status check_other_peer(convoy_member *member, convoy_id id, const char *argument);
convoy_status fail_out_of_group(const convoy_group *group);
convoy_status fail_rank(const convoy_group *group, int rank, const char *argument);

/* Finds the member that an argument names. */
static inline convoy_status check_peer(convoy_member *member, convoy_id id, const char *argument,
                                       struct peer **peer)
{
    convoy_status status = likely(member->peers.last_used->id == id)
                               ? CONVOY_OK
                               : check_other_peer(member, id, argument);
    *peer = member->peers.last_used;
    return status;
}

static inline convoy_status check_in_group(const convoy_group *group)
{
    return likely(!groups_is_out(group)) ? CONVOY_OK : fail_out_of_group(group);
}

static inline convoy_status check_rank(const convoy_group *group, int rank, const char *argument)
{
    return likely((unsigned)rank < (unsigned)group->core.exchange.size)
               ? CONVOY_OK
               : fail_rank(group, rank, argument);
}

/* As check_tensor, for a list. The caller has checked its count. */
convoy_status check_tensors(convoy_request *request, struct layout *layouts,
                            const convoy_tensor *tensors, size_t count, enum layout_access access,
                            const char *argument);
convoy_status check_tensor_count(const convoy_tensor *tensors, size_t count, const char *argument);

/* ---- calls.c and collectives.c ---- */

/* As convoy_refuse, with the member locked. */
convoy_status refuse_collective(convoy_group *group, convoy_status status);
convoy_status refuse_in_commit(convoy_group *group);

/* A blocking allreduce with OR of `count` words, for the library's own use. */
convoy_status run_internal_collective(convoy_group *group, enum collective_kind kind,
                                      uint64_t *words, int64_t count);

#endif
