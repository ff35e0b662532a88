/* A send completes before its message has arrived, so a later loss has no call to fail. Each member
 * therefore tells its senders, in a receipt, how many of their messages have arrived whole and how
 * many of those it has discarded. convoy_leave reports what is missing.
 *
 * Receipts ride on returned credit, or else go at the next tick. */
#include "engine/receipts.h"

#include "base/text.h"
#include "engine/transfer.h"

#include <inttypes.h>

static struct receipt write_receipt(struct peer *peer)
{
    struct receipt receipt = peer->in.receipted = peer->in.receipt;
    if (peer->member->leaving)
        receipt.discarded += receive_count_unreceived(peer);
    return receipt;
}

static void take_receipt(struct peer *peer, struct receipt receipt)
{
    struct outbound *out = &peer->out;
    out->receipt.arrived = MAX(out->receipt.arrived, receipt.arrived);
    out->receipt.discarded = MAX(out->receipt.discarded, receipt.discarded);
    if (out->receipt.arrived <= out->excused.arrived)
        out->excused.discarded = out->receipt.discarded;
}

void receipts_send(struct peer *peer, enum frame_kind kind, uint64_t count)
{
    struct receipt receipt = write_receipt(peer);
    peer_note(peer, kind, receipt.discarded, receipt.arrived, count);
}

void receipts_take_frame(struct peer *peer, const struct frame *frame)
{
    take_receipt(peer, (struct receipt){.arrived = frame->tag, .discarded = frame->space});
}

void receipts_send_farewell(struct peer *peer)
{
    struct receipt receipt = write_receipt(peer);
    struct writer message = {0};
    put_u64(&message, receipt.arrived);
    put_u64(&message, receipt.discarded);
    put_u8(&message, peer->in.had_no_room);
    control_send(peer->member->control, peer->id, TOPIC_FAREWELL, &message);
    writer_free(&message);
}

void receipts_take_farewell(struct peer *peer, struct reader message)
{
    struct receipt receipt = {.arrived = get_u64(&message)};
    receipt.discarded = get_u64(&message);
    peer->out.found_no_room = get_u8(&message);
    peer->farewell_heard = true;
    take_receipt(peer, receipt);
}

void receipts_note_discard(struct peer *peer, const char *why)
{
    struct losses *discards = &peer->member->discards;
    if (discards->count++ == 0)
        fault_set(&discards->first, CONVOY_ERR_CANCELLED, peer->id,
                  "from member %" PRIu64 " (%s), because %s", peer->id, peer->card.name, why);
}

static void warn_of_discards(convoy_member *member)
{
    struct losses *discards = &member->discards;
    if (discards->count == 0)
        return;
    log_line(&member->settings.log, LOG_WARNING, "discarded %" PRIu64 " unreceived message%s %s",
             discards->count, discards->count > 1 ? "s, the first" : "", discards->first.text);
    discards->count = 0;
}

void receipts_tend(convoy_member *member)
{
    list_each (struct peer, peer, &member->linked, linked_node) {
        const struct inbound *in = &peer->in;
        bool is_news = in->receipt.arrived != in->receipted.arrived ||
                       in->receipt.discarded != in->receipted.discarded;
        /* Over a confined path the note would wait, and keep this thread busy, until a call. */
        if (is_news && peer->transport && !peer->transport->confined)
            receipts_send(peer, FRAME_CREDIT, 0);
    }
    warn_of_discards(member);
}

void receipts_excuse(convoy_member *member, convoy_id id)
{
    struct peer *peer = table_get(&member->peers, id);
    if (peer)
        peer->out.excused = (struct receipt){peer->out.completed, peer->out.receipt.discarded};
}

static void describe_loss(const struct peer *peer, uint64_t lost, bool for_certain,
                          struct fault *fault)
{
    bool has_fault = peer->fault.status != CONVOY_OK;
    const char *why = peer->out.found_no_room
                          ? "it holds too much that former members sent, and does not receive it"
                      : has_fault           ? peer->fault.text
                      : peer->goodbye_heard ? "it is leaving"
                      : for_certain         ? "it has given up the group"
                      : peer->link          ? "it does not answer"
                                            : "its link has broken";
    convoy_status status = peer->out.found_no_room ? CONVOY_ERR_RESOURCE
                           : has_fault             ? peer->fault.status
                                                   : CONVOY_ERR_PEER_LOST;
    fault_set(fault, status, peer->id,
              "member %" PRIu64 " (%s) %s %" PRIu64 " message%s whose send had completed: %s",
              peer->id, peer->card.name, for_certain ? "did not receive" : "may not have got", lost,
              lost > 1 ? "s" : "", why);
}

void receipts_close(struct peer *peer)
{
    const struct outbound *out = &peer->out;
    struct losses *losses = &peer->member->undelivered;
    uint64_t settled = MIN(MAX(out->receipt.arrived, out->excused.arrived), out->completed);
    uint64_t lost =
        out->completed - settled + MIN(out->receipt.discarded - out->excused.discarded, settled);
    if (lost > 0 && losses->count == 0) {
        describe_loss(peer, lost, settled == out->completed || peer->goodbye_heard, &losses->first);
        losses->of_first = lost;
    }
    losses->count += lost;
}

convoy_status receipts_conclude(convoy_member *member)
{
    struct losses *losses = &member->undelivered;
    list_each (struct peer, peer, &member->all_peers, node) {
        for (size_t left = receive_count_unreceived(peer); left > 0; left--)
            receipts_note_discard(peer, "this member is leaving");
        if (peer != member->self)
            receipts_close(peer);
    }
    warn_of_discards(member);
    if (losses->count > losses->of_first)
        text_append(losses->first.text, sizeof losses->first.text,
                    "; other members lack %" PRIu64 " more", losses->count - losses->of_first);
    return losses->count > 0 ? fault_raise(&losses->first) : CONVOY_OK;
}
