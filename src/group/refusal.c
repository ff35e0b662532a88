/* A call that this member refuses still takes its place among the group's collectives, or else its
 * next call would be taken for that one.
 *
 * The place is filled by a barrier with a signature of its own, for which nobody waits. It passes
 * if all have refused, and otherwise meets a mismatch. Memory may be what was lacking, so a group
 * has one such stand-in; further refusals are gaps in the queue's numbers, to which it moves on. */
#include "group/internal.h"

#include "base/text.h"

/* `next` is a node of the queue, or its head. */
static void insert_stand_in(struct group *group, uint64_t sequence, struct list *next)
{
    struct refusals *refusals = &group->refusals;
    struct collective *stand_in = &refusals->stand_in;
    collective_describe(stand_in, PATTERN_ALLREDUCE, NULL, NULL, 0);
    stand_in->signature = signature_make(COLLECTIVE_REFUSED, 0, 0, refusals->cause, 0);
    stand_in->signature.tag |= (uint32_t)sequence;
    stand_in->sequence = sequence;
    list_append(next, &stand_in->node);
    refusals->queued = true;
}

void group_refuse(struct group *group, convoy_status cause)
{
    struct refusals *refusals = &group->refusals;
    if (group_is_out(group))
        return;
    refusals->cause = cause;
    if (group->commit.phase != COMMIT_IDLE) {
        refusals->after_commit++;
        return;
    }
    uint64_t sequence = group->next_sequence++;
    if (refusals->queued)
        return;
    insert_stand_in(group, sequence, &group->queue);
    if (group->queue.next == &refusals->stand_in.node)
        collective_start(&refusals->stand_in, &group->exchange);
}

void refusal_ended(struct group *group, bool by_all)
{
    uint64_t sequence = group->refusals.stand_in.sequence + 1;
    struct list *next = group->queue.next;
    group->refusals.queued = false;
    while (next != &group->queue &&
           container_of(next, struct collective, node)->sequence == sequence) {
        next = next->next;
        sequence++;
    }
    if (by_all && sequence < group->next_sequence)
        insert_stand_in(group, sequence, next);
}

void refusal_follow_commit(struct group *group)
{
    for (; group->refusals.after_commit > 0; group->refusals.after_commit--)
        group_refuse(group, group->refusals.cause);
}

void group_describe_refusal(struct fault *fault, convoy_status cause, convoy_id id, const char *who,
                            const char *what)
{
    bool is_local = cause == CONVOY_ERR_RESOURCE || cause == CONVOY_ERR_DEVICE;
    fault_set(fault, is_local ? cause : CONVOY_ERR_MISMATCH, id, "%s refused %s %s", who, what,
              cause == CONVOY_ERR_RESOURCE ? "because it is out of memory"
              : cause == CONVOY_ERR_DEVICE ? "because its GPU failed"
                                           : "(its own error says why)");
}

void refusal_describe(struct group *group, convoy_id id, const struct frame *refusal,
                      struct fault *fault)
{
    char what[sizeof(struct label) + 32];
    text_format(what, sizeof what, "its call in %s", roster_title(group).text);
    group_describe_refusal(fault, (convoy_status)(uint8_t)refusal->count, id,
                           roster_label(group, id).text, what);
}

void group_announce_refusal(struct group *group)
{
    struct collective *stand_in = &group->refusals.stand_in;
    if (!group->refusals.queued)
        return;
    struct fault fault;
    refusal_describe(group, group->self, &stand_in->signature, &fault);
    queue_break_all(group, stand_in->sequence, &fault);
    list_remove(&stand_in->node);
    group->refusals.queued = false;
    group_poll(group);
}
