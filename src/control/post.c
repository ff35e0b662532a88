/* Numbered messages. Each is kept until a ping confirms it, and every new line begins with those
 * that are kept. So they arrive once and in order, whatever becomes of connections. */
#include "control/internal.h"

#include <string.h>

enum { MESSAGES_PER_PING = 64 };

void post_send(struct control *control, struct contact *contact, unsigned channel,
               const struct writer *message)
{
    struct writer *outbox = &contact->outbox;
    size_t start = outbox->size;
    put_u32(outbox, (uint32_t)(message->size + 2 + sizeof contact->sent));
    put_u8(outbox, PACKET_MESSAGE);
    put_u64(outbox, contact->sent++);
    put_u8(outbox, channel);
    put_bytes(outbox, message->data, message->size);
    outbox->failed |= message->failed;
    if (outbox->failed) {
        control_starve(control);
    } else if (contact->line) {
        put_bytes(&contact->line->stream.out, outbox->data + start, outbox->size - start);
        connection_flush(control, contact->line);
    }
}

void post_take(struct control *control, struct contact *contact, struct reader packet)
{
    if (get_u64(&packet) != contact->received || packet.failed || packet.left == 0)
        return;
    contact->received++;
    struct control_event *event =
        control_emit(control, CONTROL_MESSAGE, contact->card.id, packet.left);
    if (event)
        memcpy(event->data, packet.data, packet.left);
    if (contact->received % MESSAGES_PER_PING == 0)
        watch_ping(control, contact, false);
}

void post_confirm(struct contact *contact, uint64_t count)
{
    struct reader kept = reader_of(contact->outbox.data, contact->outbox.size);
    if (contact->outbox.failed)
        return;
    for (; contact->delivered < count && kept.left > 0; contact->delivered++)
        get_block(&kept);
    if (kept.left == 0)
        writer_free(&contact->outbox);
    else
        writer_drop(&contact->outbox, contact->outbox.size - kept.left);
}
