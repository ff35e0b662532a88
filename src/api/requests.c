/* Waiting for, testing and cancelling requests. */
#include "api/entry.h"

static convoy_status enter_request(const convoy_request *request, const char *call)
{
    return likely(request) ? enter_member_as(request->member, call) : fail_null("request");
}

convoy_status convoy_wait(convoy_request *request)
{
    convoy_status status = enter_request(request, __func__);
    if (unlikely(status != CONVOY_OK))
        return status;
    convoy_member *member = request->member;
    return exit_member(member, request_wait(request));
}

convoy_status convoy_test(convoy_request *request, bool *done)
{
    if (!done)
        return fail_null("done");
    *done = false;
    convoy_status status = enter_request(request, __func__);
    if (status != CONVOY_OK)
        return status;
    convoy_member *member = request->member;
    if (!request->done)
        member_poll_once(member);
    *done = request->done;
    return exit_member(member, *done ? request_collect(request) : CONVOY_OK);
}

convoy_status convoy_cancel(convoy_request *request)
{
    convoy_status status = enter_request(request, __func__);
    if (status != CONVOY_OK)
        return status;
    request_cancel(request);
    return exit_member(request->member, CONVOY_OK);
}

convoy_status convoy_notify(convoy_request *request, int fd, uint64_t token)
{
    convoy_status status = enter_request(request, __func__);
    if (status != CONVOY_OK)
        return status;
    convoy_member *member = request->member;
    bool needs_polls = !request->done;
    status = exit_member(member, notices_ask(request, fd, token));
    if (needs_polls)
        member_summon_thread(member);
    return status;
}

/* *member is NULL if all are. */
static convoy_status find_member(convoy_request *const *requests, size_t count,
                                 convoy_member **member)
{
    *member = NULL;
    for (size_t i = 0; i < count; i++) {
        if (requests[i] && *member && requests[i]->member != *member)
            return fail(CONVOY_ERR_ARGUMENT, "argument `requests` mixes those of two members");
        *member = requests[i] ? requests[i]->member : *member;
    }
    return CONVOY_OK;
}

/* One that was listed twice would be freed twice. */
static convoy_status check_distinct(convoy_request *const *requests, size_t count)
{
    size_t marked = 0;
    for (; marked < count && !(requests[marked] && requests[marked]->is_listed); marked++)
        if (requests[marked])
            requests[marked]->is_listed = true;
    for (size_t i = 0; i < marked; i++)
        if (requests[i])
            requests[i]->is_listed = false;
    return marked == count ? CONVOY_OK
                           : fail(CONVOY_ERR_ARGUMENT,
                                  "argument `requests[%zu]` repeats an earlier one", marked);
}

convoy_status convoy_wait_all(convoy_request **requests, size_t count)
{
    convoy_member *member = NULL;
    convoy_status status =
        requests || count == 0 ? find_member(requests, count, &member) : fail_null("requests");
    if (status != CONVOY_OK || !member || (status = enter_member(member)) != CONVOY_OK)
        return status;
    status = check_distinct(requests, count);
    return exit_member(member,
                       status == CONVOY_OK ? requests_wait_all(member, requests, count) : status);
}

static size_t find_ended(const struct interest *candidates)
{
    size_t i = 0;
    while (i < candidates->count && !(candidates->requests[i] && candidates->requests[i]->done))
        i++;
    return i;
}

static bool any_ended(const void *argument)
{
    const struct interest *candidates = argument;
    return find_ended(candidates) < candidates->count;
}

/* On success the requests' member is locked. */
static convoy_status await_any(const char *call, convoy_request *const *requests, size_t count,
                               int timeout_ms, size_t *index)
{
    if (!index)
        return fail_null("index");
    *index = count;
    if (!requests)
        return fail_null("requests");
    convoy_member *member;
    convoy_status status = find_member(requests, count, &member);
    if (status == CONVOY_OK)
        status = member ? enter_member_as(member, call)
                        : fail(CONVOY_ERR_ARGUMENT, "argument `requests` holds no live request");
    if (status != CONVOY_OK)
        return status;

    struct interest candidates = {.requests = requests, .count = count};
    enum wait_result result = WAIT_TIMED_OUT;
    if (timeout_ms != 0)
        result = member_wait_with(member, &candidates, any_ended, &candidates,
                                  clock_deadline_ms(timeout_ms));
    else if (!any_ended(&candidates))
        member_poll_once(member);
    *index = find_ended(&candidates);
    if (*index < count)
        return CONVOY_OK;
    return exit_member(member,
                       result == WAIT_INTERRUPTED
                           ? fail(CONVOY_ERR_CANCELLED, "the wait was interrupted")
                           : fail(CONVOY_ERR_TIMEOUT, "no request ended within %d ms", timeout_ms));
}

convoy_status convoy_poll(convoy_request *const *requests, size_t count, int timeout_ms,
                          size_t *index)
{
    convoy_status status = await_any(__func__, requests, count, timeout_ms, index);
    return status == CONVOY_OK ? exit_member(requests[*index]->member, status) : status;
}

convoy_status convoy_wait_any(convoy_request **requests, size_t count, size_t *index)
{
    convoy_status status = await_any(__func__, requests, count, -1, index);
    if (status != CONVOY_OK)
        return status;
    convoy_request *ended = requests[*index];
    convoy_member *member = ended->member;
    requests[*index] = NULL;
    return exit_member(member, request_collect(ended));
}
