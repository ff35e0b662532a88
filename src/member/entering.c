/* Entering a group: the wish that its members see, and the welcome that their commit sends. */
#include "member/groups.h"

#include "base/text.h"

#include <string.h>

static void set_wish(convoy_member *member, const char *name)
{
    member->groups.wish.number++;
    text_copy(member->groups.wish.group, sizeof member->groups.wish.group, name);
    control_wish(member->control, &member->groups.wish);
}

void groups_take_welcome(convoy_member *member, const convoy_group *former,
                         const struct group_address *address, struct reader welcome)
{
    const struct group_relic *relic = absent_relic(member, address->id);
    if ((former && (!groups_is_out(former) || former->core.instance >= address->instance)) ||
        (relic && relic->instance >= address->instance))
        return;
    convoy_group *group = groups_welcomed(member, welcome);
    if (!group) {
        alarm_starve(&member->alarm);
    } else if (address->wish == member->groups.wish.number && member->groups.wish.group[0] &&
               !member->groups.entered) {
        member->groups.entered = group;
    } else {
        groups_release(group, "the wish to enter was withdrawn");
    }
}

/* Nobody is left who could admit it. One that never had company may still get some. */
static bool is_deserted(const convoy_member *member)
{
    return member->peers.live_count == 1 && member->peers.last_gone;
}

static bool has_entered(const void *argument)
{
    const convoy_member *member = argument;
    return member->groups.entered || member->abandoned || is_deserted(member);
}

convoy_status groups_enter(convoy_member *member, const char *name, convoy_group **group)
{
    if (member->groups.wish.group[0])
        return fail(CONVOY_ERR_ARGUMENT, "argument `member` is already entering a group");
    list_each (convoy_group, own, &member->groups.all, node)
        if (!groups_is_out(own) && strcmp(own->core.name, name) == 0)
            return fail(CONVOY_ERR_ARGUMENT, "argument `name`: this member is already in \"%s\"%s",
                        name, own == member->groups.world ? ", which convoy_world gives" : "");
    set_wish(member, name);
    int64_t began = clock_now(), timeout = member->settings.timeout;
    enum wait_result result =
        member_wait(member, has_entered, member, began + MIN(timeout, WARN_AFTER));
    if (result == WAIT_TIMED_OUT && timeout > WARN_AFTER) {
        log_line(&member->settings.log, LOG_WARNING,
                 "no commit of a group \"%s\" has admitted this member yet", name);
        result = member_wait(member, has_entered, member, began + timeout);
    }
    set_wish(member, "");
    absent_review(member);
    *group = member->groups.entered;
    member->groups.entered = NULL;
    if (*group && (*group)->core.id == WORLD_ID)
        member->groups.world = *group;
    if (*group)
        return CONVOY_OK;
    if (member->abandoned)
        return fail_memory();
    if (result == WAIT_DONE)
        return fail_peer(CONVOY_ERR_PEER_LOST, member->peers.last_gone->id,
                         "cannot enter \"%s\": no other member is left; the last, %s", name,
                         member->peers.last_gone->fault.text);
    if (result == WAIT_INTERRUPTED)
        return fail(CONVOY_ERR_CANCELLED, "entering \"%s\" was interrupted", name);
    return fail(CONVOY_ERR_TIMEOUT,
                "no commit of a group \"%s\" admitted this member within %.3g s (setting "
                "`timeout`); does the group exist, and do its members call convoy_commit?",
                name, clock_seconds(timeout));
}
