/* Tells an observer this member's state. That reads, and changes nothing. */
#include "observe/observe.h"

#include "base/text.h"
#include "control/handshake.h"

#include <stdlib.h>

struct desk {
    struct observer observer;
    convoy_member *member;
    struct list inquiries;
};

static struct desk *desk_of(struct observer *observer)
{
    return container_of(observer, struct desk, observer);
}

static void put_and_free(struct writer *answer, struct writer *block)
{
    put_block(answer, block->data, block->size);
    answer->failed |= block->failed;
    writer_free(block);
}

static void put_links(const convoy_member *member, struct writer *answer)
{
    struct writer links = {0};
    list_each (struct peer, peer, &member->peers.all, node) {
        struct link_traffic traffic = link_traffic(&peer->link);
        const char *path = link_path_name(&peer->link);
        if (peer == member->peers.self || !(path || traffic.sent || traffic.received))
            continue;
        struct writer rails = {0};
        struct rail_report report;
        for (const struct track *cursor = NULL;
             link_crosses_network(&peer->link) && link_report_rail(&peer->link, &cursor, &report);)
            rail_record_put(&rails, &report);
        struct link_record record = {.peer = peer->id,
                                     .sent = traffic.sent,
                                     .received = traffic.received,
                                     .rails = reader_of(rails.data, rails.size)};
        text_copy(record.path, sizeof record.path, path ? path : "");
        link_record_put(&links, &record);
        links.failed |= rails.failed;
        writer_free(&rails);
    }
    put_and_free(answer, &links);
}

static void put_group(const convoy_group *group, struct writer *groups)
{
    const struct group *core = &group->core;
    struct writer roster = {0};
    for (int rank = 0; rank < core->exchange.size; rank++)
        put_u64(&roster, core->seats[rank].id);
    struct group_record record = {.id = core->id,
                                  .epoch = core->epoch,
                                  .round = core->round,
                                  .reach = group_reach(core),
                                  .roster = reader_of(roster.data, roster.size)};
    text_copy(record.name, sizeof record.name, core->name);
    if (core->broken_from != UINT64_MAX)
        text_copy(record.fault, sizeof record.fault, core->fault.text);
    if (group_is_busy(core)) {
        record.position = group_position(core);
        record.operation = group_operation(core);
        record.stalled = group->moved ? 0 : clock_now() - group->stalled_since;
    }
    group_record_put(groups, &record);
    groups->failed |= roster.failed;
    writer_free(&roster);
}

static void answer_state(convoy_member *member, uint64_t ticket)
{
    char activity[ERROR_TEXT_SIZE];
    struct writer answer = {0}, groups = {0};
    activity_describe(member, activity, sizeof activity);
    put_u64(&answer, member->card.id);
    put_text(&answer, activity);
    put_u64(&answer, member->activity.ended);
    put_u8(&answer, member->waiting.crowded);
    put_links(member, &answer);
    list_each (convoy_group, group, &member->groups.all, node)
        if (group->core.exchange.rank >= 0)
            put_group(group, &groups);
    put_and_free(&answer, &groups);
    control_answer(member->control, ticket, &answer);
}

static void ask(struct observer *observer, uint64_t ticket, struct reader question)
{
    convoy_member *member = desk_of(observer)->member;
    unsigned kind = get_u8(&question);
    if (kind == QUESTION_STATE)
        answer_state(member, ticket);
    else if (kind == QUESTION_PATH)
        paths_ask(&desk_of(observer)->inquiries, member, ticket, question);
    else
        control_answer(member->control, ticket, &(struct writer){0});
}

static void review(struct observer *observer)
{
    paths_review(&desk_of(observer)->inquiries);
}

static void destroy(struct observer *observer)
{
    paths_destroy(&desk_of(observer)->inquiries);
    free(desk_of(observer));
}

bool observe_member(convoy_member *member)
{
    struct desk *desk = malloc(sizeof *desk);
    if (!desk)
        return false;
    *desk = (struct desk){.observer = {ask, review, destroy}, .member = member};
    list_init(&desk->inquiries);
    member->observer = &desk->observer;
    return true;
}
