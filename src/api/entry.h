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

/* For a member that is inherited or traced. */
convoy_status enter_unusually(convoy_member *member, const char *call);

/* On success the member is locked. `call` is the public function's name. */
ALWAYS_INLINE convoy_status enter_member_as(convoy_member *member, const char *call)
{
    if (unlikely(!member))
        return fail_null("member");
    if (unlikely(member->untraced_generation != process_generation))
        return enter_unusually(member, call);
    member_lock(member);
    return CONVOY_OK;
}

ALWAYS_INLINE convoy_status enter_group_as(const convoy_group *group, const char *call)
{
    return likely(group) ? enter_member_as(group->member, call) : fail_null("group");
}

#define enter_member(member) enter_member_as(member, __func__)
#define enter_group(group) enter_group_as(group, __func__)

static inline convoy_status exit_member(convoy_member *member, convoy_status status)
{
    if (unlikely(status != CONVOY_OK) && member->trace)
        trace_mark(member->trace, convoy_status_name(status), convoy_last_error());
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

static inline bool is_any_rank(const convoy_member *member, int rank)
{
    return rank == CONVOY_ANY_RANK || rank == member->any_source;
}

static inline bool is_no_rank(const convoy_member *member, int rank)
{
    return rank == CONVOY_NO_RANK || rank == member->proc_null;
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

/* A blocking sum of `count` words, for the library's own use. */
convoy_status run_internal_collective(convoy_group *group, enum collective_kind kind,
                                      uint64_t *words, int64_t count);

#endif
