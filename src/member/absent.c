/* Traffic for groups that are not here: not yet, or no longer.
 *
 * Others may have formed a group, or admitted this member to one, before it knows. But they can do
 * so only while it is splitting off that very group, has been invited to it, or wishes to enter
 * one. Any other group that is not here has been given up, and so needs no record. The latest to go
 * still leave a relic, which lets laggards finish what this member had finished. */
#include "member/groups.h"

#include <stdlib.h>

enum { MAX_RELICS = 1024, MAX_ORPHANS = 65536 };
#define MAX_ORPHAN_BYTES (16 * MIB)

struct relic {
    struct list node;
    struct group_relic core;
};

static bool may_come(const convoy_member *member, uint64_t id)
{
    const struct absent *absent = &member->groups.absent;
    list_each (struct expectation, expectation, &absent->expected, node)
        if (expectation->id == id)
            return true;
    return member->groups.wish.group[0] || (id == WORLD_ID && !absent->had_world) ||
           invitations_name(member, id);
}

const struct group_relic *absent_relic(const convoy_member *member, uint64_t id)
{
    const struct relic *relic = table_get(&member->groups.absent.relics, id);
    return relic ? &relic->core : NULL;
}

/* ---- Frames ---- */

/* A group that is out has no more use for its own space either. */
static bool is_behind(uint64_t space, uint64_t own, bool is_out)
{
    int64_t ahead = (int64_t)((space - own) << GROUP_ID_BITS);
    return ahead < 0 || (ahead == 0 && is_out);
}

static bool epoch_is_past(const convoy_member *member, uint64_t space)
{
    uint64_t id = space >> GROUP_ROUND_BITS;
    const convoy_group *group = table_get(&member->groups.by_id, id);
    if (likely(group))
        return is_behind(space, group->message_space, groups_is_out(group));
    const struct group_relic *relic = absent_relic(member, id);
    return (relic && is_behind(space, relic->epoch, true)) || !may_come(member, id);
}

bool groups_round_is_past(const convoy_member *member, uint64_t space, bool creates)
{
    uint64_t id = space >> GROUP_ROUND_BITS;
    const convoy_group *group = table_get(&member->groups.by_id, id);
    if (likely(group))
        return is_behind(space, group->collective_space, groups_is_out(group));
    const struct group_relic *relic = absent_relic(member, id);
    if (relic)
        return is_behind(space, relic->round, true) || !may_come(member, id);
    return !creates && !may_come(member, id);
}

bool groups_has_quit(const convoy_member *member, uint64_t space)
{
    uint64_t id = space >> GROUP_ROUND_BITS;
    const convoy_group *group = table_get(&member->groups.by_id, id);
    const struct group_relic *relic = absent_relic(member, id);
    return group ? group->core.has_quit : !relic || relic->has_quit;
}

void absent_judge_message(const convoy_member *member, convoy_message *message)
{
    if (message->space >= SPACE_GROUPS && epoch_is_past(member, message->space))
        message_decline(message, groups_has_quit(member, message->space));
}

/* ---- Notices ---- */

static struct control_event *take_orphan(struct absent *absent, struct control_event *event)
{
    list_remove(&event->node);
    absent->orphan_count--;
    absent->orphan_bytes -= event->size;
    return event;
}

static void answer(convoy_member *member, const struct group_relic *relic,
                   const struct control_event *event)
{
    struct writer message = group_answer_for(relic, member->card.id, groups_notice_of(event));
    if (message.size > 0 || message.failed)
        control_send(member->control, event->peer, TOPIC_GROUP, &message);
    writer_free(&message);
}

/* Returns whether the event should wait for its group. */
static bool consider(convoy_member *member, uint64_t id, const struct control_event *event)
{
    const struct group_relic *relic = absent_relic(member, id);
    bool was_here = relic || table_get(&member->groups.by_id, id);
    bool waits = was_here ? member->groups.wish.group[0] != '\0' : may_come(member, id);
    if (relic || (!was_here && !waits))
        answer(member, relic, event);
    return waits;
}

void absent_receive(convoy_member *member, uint64_t id, struct control_event *event)
{
    struct absent *absent = &member->groups.absent;
    if (!consider(member, id, event)) {
        free(event);
        return;
    }
    list_append(&absent->orphans, &event->node);
    absent->orphan_count++;
    absent->orphan_bytes += event->size;
    list_each_safe (struct control_event, oldest, &absent->orphans, node) {
        if (absent->orphan_count <= MAX_ORPHANS && absent->orphan_bytes <= MAX_ORPHAN_BYTES)
            break;
        free(take_orphan(absent, oldest));
    }
}

static uint64_t group_named_by(const struct control_event *event)
{
    struct group_address address;
    group_address_of(groups_notice_of(event), &address);
    return address.id;
}

/* ---- Coming and going ---- */

static void drop_relic(struct absent *absent, struct relic *relic)
{
    if (!relic)
        return;
    table_remove(&absent->relics, relic->core.id);
    list_remove(&relic->node);
    free(relic);
}

void absent_note_arrival(convoy_group *group)
{
    convoy_member *member = group->member;
    struct absent *absent = &member->groups.absent;
    absent->had_world |= group->core.id == WORLD_ID;
    drop_relic(absent, table_get(&absent->relics, group->core.id));
    list_each_safe (struct control_event, event, &absent->orphans, node) {
        if (group_named_by(event) != group->core.id)
            continue;
        const struct peer *sender = peer_find(member, event->peer);
        if (!sender || !standing_is_in_doubt(sender->standing))
            group_receive(&group->core, event->peer, groups_notice_of(event));
        free(take_orphan(absent, event));
    }
}

/* If memory runs out, the group is only forgotten sooner. */
void absent_keep_relic(convoy_member *member, struct group_relic core)
{
    struct absent *absent = &member->groups.absent;
    drop_relic(absent, table_get(&absent->relics, core.id));
    if (absent->relics.count == MAX_RELICS)
        drop_relic(absent, list_first(&absent->all_relics, struct relic, node));
    struct relic *relic = malloc(sizeof *relic);
    if (!relic || !table_put(&absent->relics, core.id, relic)) {
        free(relic);
        return;
    }
    relic->core = core;
    list_append(&absent->all_relics, &relic->node);
}

void absent_review(convoy_member *member)
{
    struct absent *absent = &member->groups.absent;
    list_each_safe (struct control_event, event, &absent->orphans, node)
        if (!consider(member, group_named_by(event), event))
            free(take_orphan(absent, event));
    each_unexpected_message (message, &member->messages)
        absent_judge_message(member, message);
    exchange_sweep(member);
}

void absent_destroy(convoy_member *member)
{
    list_each_safe (struct control_event, event, &member->groups.absent.orphans, node)
        free(event);
    list_each_safe (struct relic, relic, &member->groups.absent.all_relics, node)
        free(relic);
    table_free(&member->groups.absent.relics);
}
