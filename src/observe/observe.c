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
        convoy_counters counters = counters_of_peer(peer);
        const char *path = link_path_name(&peer->link);
        if (peer == member->peers.self ||
            !(path || counters.bytes_sent || counters.bytes_received || counters.waited_ns))
            continue;
        struct writer rails = {0};
        struct rail_report report;
        for (const struct track *cursor = NULL;
             link_crosses_network(&peer->link) && link_report_rail(&peer->link, &cursor, &report);)
            rail_record_put(&rails, &report);
        struct link_record record = {
            .peer = peer->id, .counters = counters, .rails = reader_of(rails.data, rails.size)};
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
    const int64_t *waited_for = group->tally.waited_for;
    for (int rank = 0; rank < core->exchange.size; rank++)
        put_u64(&roster, core->seats[rank].id);
    struct group_record record = {.id = core->id,
                                  .epoch = core->epoch,
                                  .round = core->round,
                                  .reach = group_reach(core),
                                  .roster = reader_of(roster.data, roster.size),
                                  .counters = counters_of_group(group),
                                  .waited_for =
                                      reader_of(waited_for, waited_for ? roster.size : 0)};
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

/* Leaves `waits` empty if the call may end though nobody else makes one. */
static void list_waits(const struct interest *interest, struct writer *waits)
{
    enum { MOST_WAITS = 64 };
    struct hindrance hindrance;
    int count = 0;
    for (size_t cursor = 0; interest_next(interest, &cursor, &hindrance);) {
        const struct operation *operation = &hindrance.operation;
        if (!hindrance.needs_call || ++count > MOST_WAITS) {
            if (interest->needs_all)
                continue;
            writer_free(waits);
            *waits = (struct writer){0};
            return;
        }
        struct wait_record record = {hindrance.peer,
                                     operation->group ? operation->group->core.id : 0,
                                     .is_transfer = operation->kind != REQUEST_COLLECTIVE};
        operation_describe(operation, record.operation, sizeof record.operation);
        wait_record_put(waits, &record);
    }
}

static void put_waits(const convoy_member *member, struct writer *answer)
{
    struct writer waits = {0};
    const struct delay *oldest = NULL;
    list_each (struct delay, delay, &member->waiting.delays, node) {
        list_waits(delay->interest, &waits);
        if (waits.size > 0) {
            oldest = delay;
            break;
        }
    }
    put_u64(answer, oldest ? (uint64_t)(clock_now() - oldest->since) : 0);
    put_u8(answer, oldest && oldest->interest->needs_all);
    put_and_free(answer, &waits);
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
    put_waits(member, &answer);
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
