/* A mailbox's life, and the way of each frame to the part of it that the frame is for. */
#include "message/channel.h"
#include "message/internal.h"

#include <stdlib.h>

/* For unreceived messages: what all peers share, and the bounds for each. */
#define CREDIT_BUDGET (16 * MIB)
#define CREDIT_MIN (128 * KIB)
#define CREDIT_MAX MIB

/* Beyond those that this member's own operations account for. */
enum { MAX_NOTES = 65536 };

void messages_init(struct messages *messages, const struct settings *settings, struct alarm *alarm)
{
    *messages = (struct messages){.settings = settings, .alarm = alarm};
    list_init(&messages->ended);
    list_init(&messages->stalled);
    list_init(&messages->mailboxes);
    queue_init(&messages->posted);
    queue_init(&messages->unexpected);
}

void messages_destroy(struct messages *messages)
{
    queue_destroy(&messages->posted);
    spares_free(&messages->spares);
}

size_t messages_allowance(size_t members)
{
    return CLAMP(CREDIT_BUDGET / MAX(members, 1), CREDIT_MIN, CREDIT_MAX);
}

void transfer_note_fault(struct transfer *transfer, const struct fault *fault)
{
    transfer->status = fault->status;
    if ((transfer->fault = malloc(sizeof *fault)))
        *transfer->fault = *fault;
}

void messages_tend(struct messages *messages, int64_t now)
{
    list_each (struct mailbox, mailbox, &messages->mailboxes, node) {
        if (!link_is_open(mailbox->link))
            continue;
        send_tend(mailbox);
        parting_tend(mailbox, now);
        receipts_tend(mailbox);
    }
    receipts_warn_of_discards(messages);
    spares_free(&messages->spares);
}

void messages_end_space(struct messages *messages, uint64_t space, const struct fault *fault,
                        bool quit)
{
    match_fail(&messages->posted, &space, fault);
    list_each (struct mailbox, mailbox, &messages->mailboxes, node) {
        send_fail(mailbox, &space, fault);
        receive_end_space(mailbox, space, fault, quit);
    }
}

void messages_abandon(struct messages *messages, const struct fault *fault)
{
    messages->fault = fault;
    match_fail(&messages->posted, NULL, fault);
}

void mailbox_init(struct mailbox *mailbox, struct messages *messages, struct link *link,
                  convoy_id id, const char *name, const struct fault *fault)
{
    *mailbox = (struct mailbox){
        .link = link, .messages = messages, .id = id, .name = name, .fault = fault};
    struct outbound *out = &mailbox->out;
    struct inbound *in = &mailbox->in;
    struct list *lists[] = {&out->wanted, &out->pulled,      &out->lent,        &in->claimed,
                            &in->pulled,  &in->stalled_node, &mailbox->channels};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    struct queue *queues[] = {&out->held, &out->offered, &out->wants, &in->posted, &in->unexpected};
    for (size_t i = 0; i < COUNT_OF(queues); i++)
        queue_init(queues[i]);
    list_append(&messages->mailboxes, &mailbox->node);
}

void mailbox_destroy(struct mailbox *mailbox)
{
    mailbox_note_link(mailbox);
    receive_destroy(mailbox);
    send_destroy(mailbox);
    each_channel (channel, mailbox)
        channel_free(channel);
    table_free(&mailbox->channels_by_space);
    list_remove(&mailbox->node);
}

void mailbox_note_link(struct mailbox *mailbox)
{
    struct link *link = mailbox->link;
    struct allowances credit =
        link_is_loop(link) ? (struct allowances){CREDIT_MAX, CREDIT_MAX} : link_allowances(link);
    bool is_open = link_is_open(link);
    if (is_open && !mailbox->is_open) {
        mailbox->in.grant = credit.given;
        mailbox->out.credit = (int64_t)credit.got;
        link_begin_backlog(link);
        each_channel (channel, mailbox)
            channel_deepen(channel, 0);
    }
    if (!is_open)
        parting_expect_goodbye(mailbox, false);
    mailbox->is_open = is_open;
    mailbox->out.eager_limit =
        is_open && link_is_needed(link) ? CLAMP(credit.got / 2, 1, EAGER_MAX) : 0;
}

bool mailbox_take_frame(struct mailbox *mailbox, const struct frame *frame, const void *payload,
                        convoy_message **kept)
{
    bool makes_sense = true;
    mailbox->in.kept_last = NULL;
    switch (frame->kind) {
    case FRAME_WINDOW:
        channel_take_window(mailbox, frame);
        break;
    case FRAME_PULL:
    case FRAME_DISCARD:
    case FRAME_CREDIT:
    case FRAME_WANT:
        send_take_frame(mailbox, frame);
        break;
    case FRAME_GOODBYE:
        parting_take_goodbye(mailbox, frame);
        break;
    default:
        makes_sense = receive_take_frame(mailbox, frame, payload);
    }
    *kept = mailbox->in.kept_last;
    return makes_sense;
}

void mailbox_settle(struct mailbox *mailbox)
{
    send_settle(mailbox);
    each_channel (channel, mailbox)
        channel_has_all_back(channel);
}

void mailbox_end(struct mailbox *mailbox)
{
    mailbox->has_ended = true;
    mailbox_note_link(mailbox);
    send_fail(mailbox, NULL, mailbox->fault);
    receive_fail(mailbox);
}

bool mailbox_is_awaited(const struct mailbox *mailbox)
{
    const struct outbound *out = &mailbox->out;
    const struct inbound *in = &mailbox->in;
    return link_is_backlogged(mailbox->link) || !queue_empty(&out->held) ||
           !queue_empty(&out->offered) || !queue_empty(&in->posted) || !list_empty(&in->pulled) ||
           in->opening;
}

bool mailbox_is_flooded(const struct mailbox *mailbox, size_t running)
{
    return link_count_notes(mailbox->link) >= MAX_NOTES + 2 * running + mailbox->in.wants_named;
}
