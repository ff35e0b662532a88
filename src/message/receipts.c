/* A send completes before its message has arrived, so a later loss has no call to fail. Each member
 * therefore tells its senders, in a receipt, how many of their messages have arrived whole and how
 * many of those it has discarded. convoy_leave reports what is missing.
 *
 * Receipts ride on returned credit, or else go at the next tick. */

#include "base/text.h"
#include "message/internal.h"

#include <inttypes.h>

static struct receipt write_receipt(struct mailbox *mailbox)
{
    struct receipt receipt = mailbox->in.receipted = mailbox->in.receipt;
    if (mailbox->messages->leaving)
        receipt.discarded += receive_count_unreceived(mailbox);
    return receipt;
}

static void take_receipt(struct mailbox *mailbox, struct receipt receipt)
{
    struct outbound *out = &mailbox->out;
    out->receipt.arrived = MAX(out->receipt.arrived, receipt.arrived);
    out->receipt.discarded = MAX(out->receipt.discarded, receipt.discarded);
    if (out->receipt.arrived <= out->excused.arrived)
        out->excused.discarded = out->receipt.discarded;
}

void receipts_send(struct mailbox *mailbox, enum frame_kind kind, uint64_t count)
{
    struct receipt receipt = write_receipt(mailbox);
    link_note(mailbox->link, kind, receipt.discarded, receipt.arrived, count);
}

void receipts_take_frame(struct mailbox *mailbox, const struct frame *frame)
{
    take_receipt(mailbox, (struct receipt){.arrived = frame->tag, .discarded = frame->space});
}

void receipts_send_farewell(struct mailbox *mailbox)
{
    struct receipt receipt = write_receipt(mailbox);
    struct writer message = {0};
    put_u64(&message, receipt.arrived);
    put_u64(&message, receipt.discarded);
    put_u8(&message, mailbox->in.had_no_room);
    link_tell(mailbox->link, TOPIC_FAREWELL, &message);
    writer_free(&message);
}

void receipts_take_farewell(struct mailbox *mailbox, struct reader message)
{
    struct receipt receipt = {.arrived = get_u64(&message)};
    receipt.discarded = get_u64(&message);
    mailbox->out.found_no_room = get_u8(&message);
    mailbox->farewell_heard = true;
    take_receipt(mailbox, receipt);
}

void receipts_note_discard(struct mailbox *mailbox, const char *why)
{
    struct losses *discards = &mailbox->messages->discards;
    if (discards->count++ == 0)
        fault_set(&discards->first, CONVOY_ERR_CANCELLED, mailbox->id,
                  "from member %" PRIu64 " (%s), because %s", mailbox->id, mailbox->name, why);
}

void receipts_warn_of_discards(struct messages *messages)
{
    struct losses *discards = &messages->discards;
    if (discards->count == 0)
        return;
    log_line(&messages->settings->log, LOG_WARNING, "discarded %" PRIu64 " unreceived message%s %s",
             discards->count, discards->count > 1 ? "s, the first" : "", discards->first.text);
    discards->count = 0;
}

/* Over a confined path the note would wait, and keep this thread busy, until a call. */
void receipts_tend(struct mailbox *mailbox)
{
    const struct inbound *in = &mailbox->in;
    bool is_news = in->receipt.arrived != in->receipted.arrived ||
                   in->receipt.discarded != in->receipted.discarded;
    if (is_news && link_is_unconfined(mailbox->link))
        receipts_send(mailbox, FRAME_CREDIT, 0);
}

void receipts_excuse(struct mailbox *mailbox)
{
    mailbox->out.excused = (struct receipt){mailbox->out.completed, mailbox->out.receipt.discarded};
}

static void describe_loss(const struct mailbox *mailbox, uint64_t lost, bool for_certain,
                          struct fault *fault)
{
    const char *why = mailbox->out.found_no_room
                          ? "it holds too much that former members sent, and does not receive it"
                      : has_fault(mailbox)          ? mailbox->fault->text
                      : mailbox->goodbye_heard      ? "it is leaving"
                      : for_certain                 ? "it has given up the group"
                      : link_is_open(mailbox->link) ? "it does not answer"
                                                    : "its link has broken";
    convoy_status status = mailbox->out.found_no_room ? CONVOY_ERR_RESOURCE
                           : has_fault(mailbox)       ? mailbox->fault->status
                                                      : CONVOY_ERR_PEER_LOST;
    fault_set(fault, status, mailbox->id,
              "member %" PRIu64 " (%s) %s %" PRIu64 " message%s whose send had completed: %s",
              mailbox->id, mailbox->name, for_certain ? "did not receive" : "may not have got",
              lost, lost > 1 ? "s" : "", why);
}

void receipts_close(struct mailbox *mailbox)
{
    const struct outbound *out = &mailbox->out;
    struct losses *losses = &mailbox->messages->undelivered;
    uint64_t settled = MIN(MAX(out->receipt.arrived, out->excused.arrived), out->completed);
    uint64_t lost =
        out->completed - settled + MIN(out->receipt.discarded - out->excused.discarded, settled);
    if (lost > 0 && losses->count == 0) {
        describe_loss(mailbox, lost, settled == out->completed || mailbox->goodbye_heard,
                      &losses->first);
        losses->of_first = lost;
    }
    losses->count += lost;
}

convoy_status receipts_conclude(struct messages *messages)
{
    struct losses *losses = &messages->undelivered;
    list_each (struct mailbox, mailbox, &messages->mailboxes, node) {
        for (size_t left = receive_count_unreceived(mailbox); left > 0; left--)
            receipts_note_discard(mailbox, "this member is leaving");
        if (!link_is_loop(mailbox->link))
            receipts_close(mailbox);
    }
    receipts_warn_of_discards(messages);
    if (losses->count > losses->of_first)
        text_append(losses->first.text, sizeof losses->first.text,
                    "; other members lack %" PRIu64 " more", losses->count - losses->of_first);
    return losses->count > 0 ? fault_raise(&losses->first) : CONVOY_OK;
}
