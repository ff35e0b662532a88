/* Checks of arguments that several calls share. */
#include "api/entry.h"

#include "base/text.h"

#include <inttypes.h>

convoy_status enter_unusually(convoy_member *member, const char *call)
{
    if (is_inherited(member))
        return fail_inherited();
    member_lock(member);
    activity_begin_call(member, call);
    return CONVOY_OK;
}

/* An id can reach the application, in a message say, before the news of its joining gets here. */
static bool may_have_just_joined(const convoy_member *member, convoy_id id)
{
    int64_t age = (clock_now() - member->job.born) / MILLISECOND;
    int64_t joined = (int64_t)(id >> JOINER_RANDOM_BITS);
    int64_t slack = (member->settings.peer_timeout + SECOND) / MILLISECOND;
    return joined > 0 && joined < age + slack && joined > age - slack;
}

/* On success it is the one last used. */
convoy_status check_other_peer(convoy_member *member, convoy_id id, const char *argument)
{
    struct peer *peer = table_get(&member->peers.by_id, id);
    if (unlikely(!peer)) {
        if (member->alarm.raised)
            member_take_events(member);
        peer = peer_find(member, id);
    }
    if (!peer && !may_have_just_joined(member, id))
        return fail(CONVOY_ERR_ARGUMENT,
                    "argument `%s` is %" PRIu64 ", but this job has had no such member", argument,
                    id);
    if (!peer) {
        peer = peer_get(member, id);
        control_watch(member->control, id);
    }
    if (!peer)
        return fail_memory();
    member->peers.last_used = peer;
    return CONVOY_OK;
}

convoy_status fail_out_of_group(const convoy_group *group)
{
    return fail(CONVOY_ERR_EXPELLED, "this member is out of the group: %s", group->core.fault.text);
}

convoy_status fail_rank(const convoy_group *group, int rank, const char *argument)
{
    return fail(CONVOY_ERR_ARGUMENT, "argument `%s` is %d, but the group's ranks are 0 to %d",
                argument, rank, group->core.exchange.size - 1);
}

convoy_status check_tensor_count(const convoy_tensor *tensors, size_t count, const char *argument)
{
    if (count > CONVOY_MAX_TENSORS)
        return fail(CONVOY_ERR_ARGUMENT, "argument `count` is %zu, but the limit is %d tensors",
                    count, CONVOY_MAX_TENSORS);
    return tensors || count == 0 ? CONVOY_OK : fail_null(argument);
}

convoy_status check_tensors(convoy_request *request, struct layout *layouts,
                            const convoy_tensor *tensors, size_t count, enum layout_access access,
                            const char *argument)
{
    int64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        convoy_status status = check_tensor(request, &layouts[i], &tensors[i], access, argument);
        if (status != CONVOY_OK && status != CONVOY_ERR_ARGUMENT)
            return status;
        if (status != CONVOY_OK) {
            char indexed[64];
            text_format(indexed, sizeof indexed, "%s[%zu]", argument, i);
            return check_tensor(request, &layouts[i], &tensors[i], access, indexed);
        }
        if (__builtin_add_overflow(total, layouts[i].size, &total))
            return fail(CONVOY_ERR_ARGUMENT, "argument `%s` holds more than 2^63 bytes", argument);
    }
    return CONVOY_OK;
}
