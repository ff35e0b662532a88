/* Exchange plans: sends and receives that are checked once and started many times. Their tensors
 * travel as vectors, so a step describes nothing and allocates nothing. */
#include "api/entry.h"

#include "base/text.h"

#include <stdlib.h>

struct edge {
    enum request_kind kind;
    size_t index; /* in its argument */
    struct peer *peer;
    convoy_tag tag;
    convoy_tensor tensor;
    struct layout layout;
};

struct convoy_plan {
    convoy_group *group;
    uint64_t space;
    bool started;
    convoy_request **requests; /* by edge; NULLs unless it is under way */
    size_t count;
    struct edge edges[]; /* receives first, so that no message has to be kept */
};

struct edge_name {
    char text[48];
};

static struct edge_name name_of(const struct edge *edge, const char *field)
{
    struct edge_name name;
    text_format(name.text, sizeof name.text, "%s[%zu]%s",
                edge->kind == REQUEST_SEND ? "sends" : "receives", edge->index, field);
    return name;
}

static convoy_status check_edge(convoy_group *group, struct edge *edge, const convoy_edge *given)
{
    if (given->reserved[0] | given->reserved[1] | given->reserved[2] | given->reserved[3])
        return fail(CONVOY_ERR_ARGUMENT, "argument `%s` has reserved fields that are not zero",
                    name_of(edge, "").text);
    if (given->tag == CONVOY_ANY_TAG)
        return fail(CONVOY_ERR_ARGUMENT, "argument `%s` cannot be CONVOY_ANY_TAG",
                    name_of(edge, ".tag").text);
    convoy_status status = check_rank(group, given->rank, name_of(edge, ".rank").text);
    if (status != CONVOY_OK)
        return status;
    edge->tag = given->tag;
    edge->tensor = given->tensor;
    edge->peer = peer_get(group->member, group->core.seats[given->rank].id);
    if (!edge->peer)
        return fail_memory();
    return layout_init(&edge->layout, &given->tensor,
                       edge->kind == REQUEST_SEND ? LAYOUT_READ : LAYOUT_WRITE,
                       name_of(edge, ".tensor").text);
}

static convoy_status add_edges(convoy_plan *plan, enum request_kind kind, const convoy_edge *given,
                               size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (is_no_rank(plan->group->member, given[i].rank))
            continue;
        struct edge *edge = &plan->edges[plan->count++];
        *edge = (struct edge){.kind = kind, .index = i};
        convoy_status status = check_edge(plan->group, edge, &given[i]);
        if (status != CONVOY_OK)
            return status;
    }
    return CONVOY_OK;
}

/* The search wants those that are written last, so it gets the edges backwards. */
static convoy_status check_overlaps(const convoy_plan *plan)
{
    size_t count = plan->count, sends = 0, found[2];
    struct layout *layouts = reallocarray(NULL, count + 1, sizeof *layouts);
    for (size_t i = 0; layouts && i < count; i++) {
        layouts[count - 1 - i] = plan->edges[i].layout;
        sends += plan->edges[i].kind == REQUEST_SEND;
    }
    bool has_searched = layouts && layout_find_overlap(layouts, count, sends, 0, found);
    free(layouts);
    if (!has_searched)
        return fail_memory();
    if (found[0] == count)
        return CONVOY_OK;
    const struct edge *written = &plan->edges[count - 1 - found[0]];
    const struct edge *other = &plan->edges[count - 1 - found[1]];
    return fail(CONVOY_ERR_ARGUMENT, "argument `%s` %s `%s`, which is written",
                name_of(other, "").text, layout_overlap_verb(&written->layout, &other->layout),
                name_of(written, "").text);
}

static convoy_status check_edge_count(const convoy_edge *edges, size_t count, const char *argument)
{
    if (count > CONVOY_MAX_TENSORS)
        return fail(CONVOY_ERR_ARGUMENT, "argument `%s` has %zu edges, but the limit is %d",
                    argument, count, CONVOY_MAX_TENSORS);
    return edges || count == 0 ? CONVOY_OK : fail_null(argument);
}

convoy_status convoy_plan_create(convoy_group *group, const convoy_edge *sends, size_t send_count,
                                 const convoy_edge *receives, size_t receive_count,
                                 convoy_plan **plan)
{
    if (!plan)
        return fail_null("plan");
    *plan = NULL;
    convoy_status status = check_edge_count(sends, send_count, "sends");
    if (status == CONVOY_OK)
        status = check_edge_count(receives, receive_count, "receives");
    if (status == CONVOY_OK)
        status = enter_group(group);
    if (status != CONVOY_OK)
        return status;
    size_t count = send_count + receive_count;
    convoy_plan *made =
        calloc(1, sizeof *made + count * (sizeof *made->edges + sizeof(convoy_request *)));
    if (!made)
        return exit_member(group->member, fail_memory());
    *made = (convoy_plan){
        .group = group, .space = group->message_space, .requests = (void *)&made->edges[count]};
    status = check_in_group(group);
    if (status == CONVOY_OK)
        status = add_edges(made, REQUEST_RECEIVE, receives, receive_count);
    if (status == CONVOY_OK)
        status = add_edges(made, REQUEST_SEND, sends, send_count);
    if (status == CONVOY_OK)
        status = check_overlaps(made);
    if (status == CONVOY_OK)
        *plan = made;
    else
        free(made);
    return exit_member(group->member, status);
}

static convoy_status enter_plan(const convoy_plan *plan, const char *call)
{
    return likely(plan) ? enter_group_as(plan->group, call) : fail_null("plan");
}

static convoy_status prepare_edge(const convoy_plan *plan, struct edge *edge)
{
    convoy_request *request = plan->requests[edge - plan->edges] =
        request_create(plan->group->member, edge->kind, 1);
    if (unlikely(!request))
        return fail_memory();
    request->group = plan->group;
    request->errand.transfer.address =
        (struct address){&edge->peer->mailbox, plan->space, edge->tag};
    *request->tensors = edge->layout;
    return unlikely(may_be_cuda(&edge->tensor))
               ? request_locate(request, request->tensors, &edge->tensor, "plan")
               : CONVOY_OK;
}

static void free_requests(convoy_plan *plan)
{
    for (size_t i = 0; i < plan->count && plan->requests[i]; i++) {
        request_free(plan->requests[i]);
        plan->requests[i] = NULL;
    }
}

static convoy_status start(convoy_plan *plan)
{
    struct edge *end = plan->edges + plan->count;
    if (unlikely(plan->started))
        return fail(CONVOY_ERR_ARGUMENT, "argument `plan` is under way; wait for it first");
    convoy_status status = check_in_group(plan->group);
    if (unlikely(status == CONVOY_OK && plan->space != plan->group->message_space))
        return fail(CONVOY_ERR_CANCELLED,
                    "the group's membership has changed since the plan was made; make a new one");
    for (struct edge *edge = plan->edges; edge < end && status == CONVOY_OK; edge++)
        status = prepare_edge(plan, edge);
    if (unlikely(status != CONVOY_OK)) {
        free_requests(plan);
        return status;
    }
    plan->started = true;
    plan->group->holds++;
    for (size_t i = 0; i < plan->count; i++)
        request_start_errand(plan->requests[i]);
    return CONVOY_OK;
}

convoy_status convoy_plan_start(convoy_plan *plan)
{
    convoy_status status = enter_plan(plan, __func__);
    return status == CONVOY_OK ? exit_member(plan->group->member, start(plan)) : status;
}

static convoy_status wait_for(convoy_plan *plan)
{
    if (unlikely(!plan->started))
        return fail(CONVOY_ERR_ARGUMENT, "argument `plan` has not been started");
    convoy_status status = requests_wait_all(plan->group->member, plan->requests, plan->count);
    plan->started = false;
    plan->group->holds--;
    return status;
}

convoy_status convoy_plan_wait(convoy_plan *plan)
{
    convoy_status status = enter_plan(plan, __func__);
    return status == CONVOY_OK ? exit_member(plan->group->member, wait_for(plan)) : status;
}

void convoy_plan_free(convoy_plan *plan)
{
    if (plan && plan->started && enter_plan(plan, __func__) == CONVOY_OK) {
        for (size_t i = 0; i < plan->count; i++)
            request_cancel(plan->requests[i]);
        for (size_t i = 0; i < plan->count; i++)
            request_await(plan->requests[i]);
        free_requests(plan);
        plan->group->holds--;
        member_unlock(plan->group->member);
    }
    free(plan);
}
