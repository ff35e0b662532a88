/* Tells an observer of the path to a peer, once the link has found it and measured itself. */
#include "observe/observe.h"

#include "base/text.h"

#include <stdlib.h>

struct inquiry {
    struct list node;
    uint64_t ticket;
    struct peer *peer;
    int64_t deadline;
    bool wants_speed, has_asked_for_it;
};

static void answer(convoy_member *member, uint64_t ticket, const struct path_record *record)
{
    struct writer writer = {0};
    path_record_put(&writer, record);
    control_answer(member->control, ticket, &writer);
}

static void describe_link(const struct link *link, struct path_record *record)
{
    convoy_path_info info = {0};
    link_describe(link, &info);
    text_copy(record->path, sizeof record->path, info.path);
    text_copy(record->transport, sizeof record->transport, info.transport);
    text_copy(record->device, sizeof record->device, info.device);
    text_copy(record->remark, sizeof record->remark, info.passed_over);
    record->fell_back = link_fell_back(link);
}

static void finish(struct inquiry *inquiry, enum path_outcome outcome)
{
    struct peer *peer = inquiry->peer;
    struct speed speed = inquiry->has_asked_for_it ? link_speed(&peer->link) : (struct speed){0};
    struct path_record record = {
        .outcome = outcome, .latency = speed.latency, .bandwidth = speed.bandwidth};
    if (outcome == OUTCOME_PEER_GONE)
        text_copy(record.remark, sizeof record.remark, peer->fault.text);
    else if (link_is_open(&peer->link))
        describe_link(&peer->link, &record);
    else if (outcome == OUTCOME_NO_PATH)
        link_describe_search(&peer->link, record.remark, sizeof record.remark);
    answer(peer->member, inquiry->ticket, &record);
    peer->holds--;
    list_remove(&inquiry->node);
    free(inquiry);
}

static void review(struct inquiry *inquiry)
{
    struct peer *peer = inquiry->peer;
    enum link_state state = link_state(&peer->link);
    if (state == LINK_OPEN && inquiry->wants_speed && !inquiry->has_asked_for_it) {
        link_measure(&peer->link, inquiry->deadline);
        inquiry->has_asked_for_it = true;
    }
    if (peer->fault.status != CONVOY_OK)
        finish(inquiry, peer->standing == STANDING_LIVE ? OUTCOME_NO_PATH : OUTCOME_PEER_GONE);
    else if (state == LINK_FAILED)
        finish(inquiry, OUTCOME_NO_PATH);
    else if (state == LINK_OPEN && (!inquiry->wants_speed || link_speed(&peer->link).bandwidth))
        finish(inquiry, OUTCOME_WORKS);
    else if (clock_now() >= inquiry->deadline) /* the search may be more patient */
        finish(inquiry, state == LINK_OPEN        ? OUTCOME_STALLED
                        : state == LINK_SEARCHING ? OUTCOME_NO_PATH
                                                  : OUTCOME_NO_CONTROL);
}

/* Lack of memory is no reason to drop out of the job here: the observer gets no answer. */
void paths_ask(struct list *inquiries, convoy_member *member, uint64_t ticket,
               struct reader question)
{
    struct peer *peer = table_get(&member->peers.by_id, get_u64(&question));
    uint64_t patience = get_u64(&question);
    bool wants_speed = get_u8(&question);
    if (!peer || question.failed) {
        answer(member, ticket,
               &(struct path_record){.outcome = OUTCOME_PEER_GONE, .remark = "it is not known"});
        return;
    }
    struct inquiry *inquiry = malloc(sizeof *inquiry);
    if (!inquiry)
        return;
    *inquiry = (struct inquiry){.ticket = ticket,
                                .peer = peer,
                                .deadline = clock_now() + (int64_t)MIN(patience, 3600 * SECOND),
                                .wants_speed = wants_speed};
    list_append(inquiries, &inquiry->node);
    peer->holds++;
    link_explore(&peer->link, inquiry->deadline);
    review(inquiry);
}

void paths_review(struct list *inquiries)
{
    list_each_safe (struct inquiry, inquiry, inquiries, node)
        review(inquiry);
}

void paths_destroy(struct list *inquiries)
{
    list_each_safe (struct inquiry, inquiry, inquiries, node)
        free(inquiry);
}
