/* The clock of a group that waits: nudges, then a warning, then the timeout. */
#include "member/groups.h"

#include "base/text.h"
#include "member/request.h"

#include <inttypes.h>

/* A member that quits a group says so over the control plane, which may overtake its messages. */
#define QUIT_GRACE SECOND

static int64_t timeout_of(const convoy_group *group)
{
    return group->core.timeout ? group->core.timeout : group->member->settings.timeout;
}

/* A warning or timeout that is due at `due` waits for the answers to a roll call. */
static bool roll_is_taken(convoy_group *group, int64_t now, int64_t due)
{
    int64_t allowance = MIN(timeout_of(group) / 4, SECOND);
    if (group->roll_number != group->core.roll.call)
        group->roll_heard = now;
    if (!group->roll_called && now >= due - allowance) {
        group_call_roll(&group->core, now - group->roll_heard < allowance / 2);
        group->roll_called = now;
    }
    group->roll_number = group->core.roll.call;
    if (!group->roll_called || now < group->roll_called + allowance)
        return false;
    group->roll_called = 0;
    return true;
}

static void warn_of_stall(convoy_group *group, int64_t waited)
{
    char how_long[32], text[ERROR_TEXT_SIZE];
    text_format(how_long, sizeof how_long, "after %.3g s", clock_seconds(waited));
    group_explain_stall(&group->core, how_long, text);
    log_line(&group->member->settings.log, LOG_WARNING, "still waiting: %s", text);
    group->warned = true;
}

static void tend_group(convoy_group *group, int64_t now)
{
    if (group->moved) {
        group->moved = group->warned = false;
        group->stalled_since = group->next_nudge = now;
        group->roll_called = group->roll_heard = 0;
        group->roll_number = group->core.roll.call;
        return;
    }
    int64_t waited = now - group->stalled_since, timeout = timeout_of(group);
    int64_t limit = group->warned ? timeout : MIN(WARN_AFTER, timeout / 2);
    if (roll_is_taken(group, now, group->stalled_since + limit)) {
        if (waited >= timeout) {
            group_time_out(&group->core, timeout);
            return;
        }
        warn_of_stall(group, limit);
    }
    if (now >= group->next_nudge) {
        group_nudge(&group->core);
        group->next_nudge = now + MIN(waited / 4, SECOND);
    }
}

static void tend_receive(convoy_request *request, int64_t now)
{
    struct errand *receive = &request->errand;
    const struct peer *peer = peer_of(receive->transfer.address.mailbox);
    const struct group *core = &request->group->core;
    int rank = group_rank_of(core, peer->id);
    if (rank < 0 || !core->seats[rank].quit)
        return;
    if (!receive->doomed)
        receive->doomed = now;
    if (now - receive->doomed < QUIT_GRACE)
        return;
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_PEER_LOST, peer->id,
              "rank %d (member %" PRIu64 ", %s) has left the group", rank, peer->id,
              peer->card.name);
    receive_withdraw(&receive->transfer, &fault);
}

void groups_tend(convoy_member *member, int64_t now)
{
    if (member->groups.sweep_is_due)
        exchange_sweep(member);
    list_each (convoy_group, group, &member->groups.busy, busy_node)
        if (group_is_busy(&group->core))
            tend_group(group, now);
    list_each (convoy_request, request, &member->requests.all, node)
        if ((request->kind == REQUEST_RECEIVE || request->kind == REQUEST_PROBE) &&
            request->group && !request->done && request->errand.transfer.address.mailbox &&
            !request->errand.transfer.message &&
            !(request->staging && staging_is_finishing(request->staging)))
            tend_receive(request, now);
}
