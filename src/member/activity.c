/* Puts what a member is doing into words. */
#include "member/activity.h"

#include "base/text.h"
#include "member/groups.h"
#include "member/request.h"

#include <inttypes.h>

void activity_tend(struct activity *activity, int64_t now)
{
    if (activity->seen != activity->ended)
        activity->seen_at = now;
    activity->seen = activity->ended;
}

static void append_transfer(char *text, size_t size, const struct operation *transfer)
{
    static const char *const calls[] = {[REQUEST_SEND] = "send(to",
                                        [REQUEST_RECEIVE] = "recv(from",
                                        [REQUEST_PROBE] = "probe(from"};
    text_append(text, size, "%s ", calls[transfer->kind]);
    if (transfer->peer)
        text_append(text, size, "member %" PRIu64, transfer->peer->id);
    else
        text_append(text, size, "any member");
    if (transfer->tag != CONVOY_ANY_TAG)
        text_append(text, size, ", tag %" PRIu64 ")", transfer->tag);
    else
        text_append(text, size, ", any tag)");
}

static void append_operation(char *text, size_t size, struct operation operation)
{
    if (operation.kind == REQUEST_COLLECTIVE)
        text_append(text, size, "%s", signature_describe(&operation.signature).text);
    else if (operation.kind == REQUEST_FIND)
        text_append(text, size, "find");
    else
        append_transfer(text, size, &operation);
    if (operation.group)
        text_append(text, size, " in %s", roster_title(&operation.group->core).text);
}

void operation_describe(const struct operation *operation, char *text, size_t size)
{
    text[0] = '\0';
    append_operation(text, size, *operation);
}

/* Calls nest where one that is blocked runs the thread's interrupt check. */
static _Thread_local unsigned open_calls;
static _Thread_local uint64_t ended_before_call;

void activity_begin_call(convoy_member *member, const char *call)
{
    open_calls++;
    ended_before_call = member->activity.ended;
    trace_begin(member->trace, call, NULL);
}

void activity_end_call(convoy_member *member)
{
    char ended[TRACE_TEXT_SIZE] = "";
    if (open_calls == 0)
        return;
    open_calls--;
    if (member->activity.ended != ended_before_call)
        operation_describe(&member->activity.last, ended, sizeof ended);
    trace_end(member->trace, ended);
}

/* The oldest operation under way. Returns how many there are. */
static size_t find_current(const convoy_member *member, struct operation *current)
{
    size_t count = 0;
    list_each (convoy_group, group, &member->groups.busy, busy_node)
        if (group->core.commit.phase != COMMIT_IDLE && count++ == 0)
            *current = operation_of_commit(group);
    list_each (convoy_request, request, &member->requests.all, node)
        if (!request->done && !request_is_layers(request) && count++ == 0)
            describe_operation(current, request);
    return count;
}

void activity_describe(const convoy_member *member, char *text, size_t size)
{
    const struct activity *activity = &member->activity;
    struct operation current;
    size_t count = find_current(member, &current);
    bool waits = member->waiting.waiters > 0;
    if (member->groups.wish.group[0]) {
        text_format(text, size, "waits to enter group \"%s\"", member->groups.wish.group);
    } else if (count > 0) {
        text_copy(text, size, waits ? "waits in " : "runs its own code, having started ");
        append_operation(text, size, current);
        if (count > 1)
            text_append(text, size, " and %zu more", count - 1);
    } else {
        text_copy(text, size,
                  member->leaving ? "is leaving"
                  : waits         ? "waits for an event"
                                  : "runs its own code");
    }
    if (activity->ended == 0) {
        text_append(text, size, ", and has done nothing before");
        return;
    }
    text_append(text, size, ", and last did ");
    append_operation(text, size, activity->last);
    double ago =
        activity->seen == activity->ended ? clock_seconds(clock_now() - activity->seen_at) : 0;
    text_append(text, size, " %.*f s ago", ago < 10, ago);
}
