/* The receiving side of messages: assembles them from frames, and returns their credit. */
#include "message/internal.h"

#include "reduce/reduce.h"
#include "tensor/dtype.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static inline void return_credit(struct mailbox *mailbox, size_t cost)
{
    mailbox->in.freed += cost;
    if (mailbox->in.freed < mailbox->in.grant / 4)
        return;
    receipts_send(mailbox, FRAME_CREDIT, mailbox->in.freed);
    mailbox->in.freed = 0;
}

static void charge(convoy_message *message, size_t cost)
{
    message->cost += cost;
    message->mailbox->in.kept += cost;
}

/* A network may put the bytes of a contiguous tensor in place by itself. */
static void open_landing(convoy_message *message)
{
    struct payload *sink = message->receive->payload;
    struct link *link = message->mailbox->link;
    size_t size = message->size;
    const char *bytes = link_crosses_network(link) && size > 0 && sink->methods->look
                            ? sink->methods->look(sink, &size)
                            : NULL;
    if (!bytes)
        return;
    message->has_landing = true;
    links_expect(links_of(link), message_key(message->mailbox->id, message->number),
                 &(struct region){.base = (char *)bytes, .size = size});
}

static void close_landing(convoy_message *message)
{
    if (unlikely(message->has_landing))
        links_withdraw(links_of(message->mailbox->link),
                       message_key(message->mailbox->id, message->number));
    message->has_landing = false;
}

static void free_message(convoy_message *message)
{
    struct mailbox *mailbox = message->mailbox;
    close_landing(message);
    if (mailbox->in.opening == message)
        mailbox->in.opening = NULL;
    if (mailbox->in.kept_last == message)
        mailbox->in.kept_last = NULL;
    message_unlist(message);
    mailbox->in.kept -= message->cost;
    if (unlikely(mailbox->in.leftover))
        parting_shrink_leftovers(mailbox);
    return_credit(mailbox, message->cost);
    free(message->key);
    free(message->preamble);
    free(message->descriptors);
    spares_give(&mailbox->messages->spares, message->buffer, message->size);
    free(message);
}

static void end_receive(struct transfer *receive, struct address sender, int64_t count,
                        const struct fault *fault)
{
    receive->sender = sender;
    receive->count = count;
    receive->message = NULL;
    transfer_end(receive->messages, receive, fault);
}

/* Ends the message's receive, if it has one, and frees it. */
static void end_message(convoy_message *message, const struct fault *fault)
{
    if (message->receive)
        end_receive(message->receive,
                    (struct address){message->mailbox, message->space, message->tag},
                    message->count, fault);
    free_message(message);
}

static void withdrawal_fault(const convoy_message *message, struct fault *fault)
{
    const struct mailbox *mailbox = message->mailbox;
    if (has_fault(mailbox))
        *fault = *mailbox->fault;
    else
        fault_set(fault, CONVOY_ERR_CANCELLED, mailbox->id,
                  "member %" PRIu64 " (%s) has withdrawn its message with tag %" PRIu64,
                  mailbox->id, mailbox->name, message->tag);
}

static void deliver(const struct transfer *receive, const void *bytes, size_t size)
{
    if (size > 0)
        receive->payload->methods->write(receive->payload, bytes, size);
}

/* Its bytes come after those of all that were pulled before. */
static void pull(convoy_message *message)
{
    struct payload *sink = message->receive->payload;
    struct mailbox *mailbox = message->mailbox;
    enum payload_answer answer = message->key && sink->methods->tickets
                                     ? sink->methods->tickets->consider(sink, message->key)
                                     : PAYLOAD_DECLINES;
    list_move(&mailbox->in.pulled, &message->peer_item.node);
    message->unpulled =
        answer == PAYLOAD_UNDECIDED || (sink->methods->is_ready && !sink->methods->is_ready(sink));
    if (message->unpulled)
        return;
    message->takes_tickets = answer == PAYLOAD_ACCEPTS;
    open_landing(message);
    link_note(mailbox->link, FRAME_PULL, 0, message->takes_tickets, message->number);
}

/* Ends a message that has come whole. If it never will, its sender aborts it or closes the link. */
static void conclude(convoy_message *message)
{
    const struct payload *sink = message->receive ? message->receive->payload : NULL;
    if (message->received < message->size || unlikely(message->revoked) ||
        (unlikely(message->takes_tickets) && sink &&
         !sink->methods->tickets->has_fetched_all(sink)))
        return;
    message->mailbox->in.receipt.arrived +=
        (sink || !message->takes_tickets) && message->space != SPACE_LAYERS;
    if (message->mailbox->in.opening == message)
        message->mailbox->in.opening = NULL;
    if (message->receive || message->unwanted)
        end_message(message, NULL);
}

void receive_resume(struct transfer *receive)
{
    if (receive->message && receive->message->unpulled)
        pull(receive->message);
    else if (receive->message && receive->message->takes_tickets)
        conclude(receive->message);
}

void receive_bind(convoy_message *message, struct transfer *receive)
{
    message_unlist(message);
    message->claimed = false;
    message->receive = receive;
    receive->message = message;
    if (unlikely(receive->at_most)) {
        receive->payload->size = message->size;
        receive->payload->methods->rewind(receive->payload);
    }
    if (unlikely(message->withdrawn)) {
        struct fault fault;
        withdrawal_fault(message, &fault);
        end_message(message, &fault);
    } else if (message->rendezvous) {
        pull(message);
    } else {
        deliver(receive, message->buffer, message->received);
        if (message->received == message->size)
            end_message(message, NULL);
    }
}

/* A send that still waits for an answer ends with `outcome`. */
static void decline(convoy_message *message, convoy_status outcome)
{
    struct mailbox *mailbox = message->mailbox;
    message_unlist(message);
    message->claimed = false;
    message->unwanted = true;
    if (mailbox->in.opening == message)
        return;
    if (message->rendezvous && !message->withdrawn)
        link_note(mailbox->link, FRAME_DISCARD, 0, outcome, message->number);
    free_message(message);
}

void message_discard(convoy_message *message)
{
    decline(message, CONVOY_OK);
}

/* Its sender may not know yet that the group has changed, and must not take this for success. */
void message_decline(convoy_message *message, bool quit)
{
    if (!message->rendezvous)
        receipts_note_discard(message->mailbox, quit ? "this member has given up their group"
                                                     : "their group's membership has changed");
    /* The sender hears of a change from its own commit. */
    message->mailbox->in.receipt.discarded += quit && !message->rendezvous;
    decline(message, quit ? CONVOY_ERR_PEER_LOST : CONVOY_ERR_CANCELLED);
}

static bool take_tensor_bytes(convoy_message *message, const void *payload, size_t length)
{
    if (length > message->size - message->received)
        return false;
    if (message->receive) {
        deliver(message->receive, payload, length);
    } else if (!message->unwanted && length > 0) {
        if (!message->buffer &&
            !(message->buffer = spares_take(&message->mailbox->messages->spares, message->size))) {
            alarm_starve(message->mailbox->messages->alarm);
            return false;
        }
        memcpy(message->buffer + message->received, payload, length);
    }
    message->received += length;
    /* A sender that revokes goes on to abort the message, or to close the link. A network loses
     * only what lay in the landing of a receive that has been given up, and no abort follows that.
     */
    struct link *link = message->mailbox->link;
    message->revoked |= !link_confirm(link) && !link_crosses_network(link);
    conclude(message);
    return true;
}

static bool take_ticket(convoy_message *message, const struct frame *frame, const void *ticket)
{
    struct payload *sink = message->receive ? message->receive->payload : NULL;
    if (!message->takes_tickets || frame->length != PAYLOAD_TICKET_SIZE || frame->tag == 0 ||
        frame->tag > message->size - message->received ||
        (sink && !sink->methods->tickets->fetch(sink, ticket, frame->tag)))
        return false;
    message->received += frame->tag;
    conclude(message);
    return true;
}

/* The description is complete. The message may be gone when this returns. */
static bool introduce(convoy_message *message)
{
    struct mailbox *mailbox = message->mailbox;
    if (!message->rendezvous && message->size > EAGER_MAX)
        return false;
    charge(message, message->rendezvous ? 0 : message->size);
    if (message->rendezvous || message->size == 0)
        mailbox->in.opening = NULL;
    mailbox->in.receipt.arrived += !message->rendezvous && message->size == 0;
    match_message(message);
    return true;
}

static bool take_preamble_bytes(convoy_message *message, const void *payload, size_t length)
{
    if (length > message->preamble_size - message->preamble_received)
        return false;
    memcpy(message->preamble + message->preamble_received, payload, length);
    message->preamble_received += length;
    if (message->preamble_received < message->preamble_size)
        return true;
    enum preamble_result result = preamble_parse(message);
    if (result == PREAMBLE_NO_MEMORY)
        alarm_starve(message->mailbox->messages->alarm);
    return result == PREAMBLE_GOOD && introduce(message);
}

static bool take_more(struct mailbox *mailbox, const void *payload, size_t length)
{
    convoy_message *message = mailbox->in.opening;
    if (!message)
        return false;
    if (message->preamble_received == message->preamble_size)
        return take_tensor_bytes(message, payload, length);
    uint64_t space = message->space;
    convoy_tag tag = message->tag;
    bool wanted = message->wanted,
         last = length == message->preamble_size - message->preamble_received;
    if (!take_preamble_bytes(message, payload, length))
        return false;
    if (wanted && last)
        match_renew_wants(mailbox, space, tag);
    return true;
}

/* A message that is one whole frame, and for which a receive waits, needs no record. */
ALWAYS_INLINE bool is_whole(const struct frame *frame, size_t size, convoy_dtype dtype,
                            int64_t count)
{
    return frame->variant == 0 && frame->dtype == dtype && frame->count == (uint64_t)count &&
           frame->length == size;
}

ALWAYS_INLINE void count_whole_message(struct mailbox *mailbox, size_t size)
{
    mailbox->in.opened++;
    mailbox->in.receipt.arrived++;
    return_credit(mailbox, FRAME_OVERHEAD + size);
}

static bool deliver_whole(struct mailbox *mailbox, const struct frame *frame, const void *payload)
{
    struct transfer *receive = match_posted(mailbox, frame->space, frame->tag);
    const struct payload *sink = receive ? receive->payload : NULL;
    if (!sink || receive->at_most || !is_whole(frame, sink->size, sink->dtype, sink->count))
        return false;
    deliver(receive, payload, frame->length);
    count_whole_message(mailbox, frame->length);
    end_receive(receive, (struct address){mailbox, frame->space, frame->tag}, sink->count, NULL);
    return true;
}

/* Whether a receive that is posted might take a message for this one. */
ALWAYS_INLINE bool has_rival(const struct address *address)
{
    struct mailbox *mailbox = address->mailbox;
    if (likely(queue_empty(&mailbox->in.posted) && queue_empty(&mailbox->messages->posted)))
        return false;
    return address->tag == CONVOY_ANY_TAG || match_posted(mailbox, address->space, address->tag);
}

LINKER_INLINE bool receive_at_once(struct address *address, const struct vector *vector, int looks)
{
    struct mailbox *mailbox = address->mailbox;
    struct link *link = mailbox->link;
    if (!link_is_open(link) || mailbox->in.opening || !queue_empty(&mailbox->in.unexpected) ||
        has_rival(address))
        return false;
    struct frame frame;
    const void *payload;
    do {
        if (looks-- == 0)
            return false;
    } while (!(payload = link_peek(link, &frame)));
    if (frame.kind != FRAME_MESSAGE || frame.space != address->space ||
        frame.tag == CONVOY_ANY_TAG ||
        (frame.tag != address->tag && address->tag != CONVOY_ANY_TAG) ||
        !is_whole(&frame, vector->size, vector->dtype, vector->count))
        return false;
    reduce_copy(vector->data, payload, vector->size, false);
    link_consume(link, vector->size);
    count_whole_message(mailbox, vector->size);
    address->tag = frame.tag;
    return true;
}

static size_t key_size_of(const struct frame *frame)
{
    return frame->variant & MESSAGE_KEYED ? PAYLOAD_KEY_SIZE : 0;
}

static convoy_message *create_message(struct mailbox *mailbox, const struct frame *frame,
                                      const char *payload)
{
    size_t preamble_size = frame->variant & MESSAGE_DESCRIBED ? frame->count : 0;
    convoy_message *message = malloc(sizeof *message);
    uint8_t *preamble = preamble_size ? malloc(preamble_size) : NULL;
    if (!message || (preamble_size && !preamble)) {
        free(message);
        free(preamble);
        alarm_starve(mailbox->messages->alarm);
        return NULL;
    }
    *message = (convoy_message){.mailbox = mailbox,
                                .space = frame->space,
                                .number = mailbox->in.opened++,
                                .tag = frame->tag,
                                .preamble = preamble,
                                .preamble_size = preamble_size,
                                .rendezvous = frame->variant & MESSAGE_RENDEZVOUS,
                                .wanted = frame->variant & MESSAGE_WANTED};
    queue_item_init(&message->peer_item);
    queue_item_init(&message->member_item);
    if (key_size_of(frame) && (message->key = malloc(PAYLOAD_KEY_SIZE))) /* it only adds speed */
        memcpy(message->key, payload, PAYLOAD_KEY_SIZE);
    charge(message, FRAME_OVERHEAD + preamble_size);
    mailbox->in.opening = message;
    return message;
}

static bool take_vector(struct mailbox *mailbox, const struct frame *frame, const char *payload)
{
    size_t element = dtype_size(frame->dtype);
    if (element == 0 || frame->count > INT64_MAX / element)
        return false;
    convoy_message *message = create_message(mailbox, frame, payload);
    if (!message)
        return false;
    message->tensor_count = 1;
    message->dtype = frame->dtype;
    message->count = (int64_t)frame->count;
    message->size = frame->count * element;
    if (!introduce(message))
        return false;
    if (frame->variant & MESSAGE_WANTED)
        match_renew_wants(mailbox, frame->space, frame->tag);
    size_t skipped = key_size_of(frame);
    return frame->length == skipped ||
           take_more(mailbox, payload + skipped, frame->length - skipped);
}

static bool take_message(struct mailbox *mailbox, const struct frame *frame, const char *payload)
{
    size_t skipped = key_size_of(frame);
    if (unlikely(mailbox->in.opening || frame->tag == CONVOY_ANY_TAG || frame->length < skipped))
        return false;
    if (frame->variant == 0 && deliver_whole(mailbox, frame, payload))
        return true;
    /* A sender opens a message only while it has credit, unless a receive has asked for it. */
    bool wanted = frame->variant & MESSAGE_WANTED;
    if (unlikely(wanted ? mailbox->in.wants_open == 0 : mailbox->in.kept >= mailbox->in.grant))
        return false;
    mailbox->in.wants_open -= wanted;
    if (!(frame->variant & MESSAGE_DESCRIBED))
        return take_vector(mailbox, frame, payload);
    return frame->count > 0 && frame->count <= PREAMBLE_MAX &&
           create_message(mailbox, frame, payload) &&
           take_more(mailbox, payload + skipped, frame->length - skipped);
}

/* The rest of this message will never come. */
static void cut_short(convoy_message *message)
{
    struct mailbox *mailbox = message->mailbox;
    struct transfer *receive = message->receive;
    if (message->claimed) {
        message->withdrawn = true;
        if (mailbox->in.opening == message)
            mailbox->in.opening = NULL;
    } else if (receive && !receive->from_claim && !has_fault(mailbox)) {
        free_message(message);
        receive->message = NULL;
        receive->payload->methods->rewind(receive->payload);
        if (receive->cancelled)
            receive_cancel(receive);
        else
            match_again(receive);
    } else {
        struct fault fault;
        withdrawal_fault(message, &fault);
        end_message(message, &fault);
    }
}

static convoy_message *find_numbered(struct inbound *in, uint64_t number)
{
    const struct list *lists[] = {&in->pulled, &in->claimed, &in->unexpected.items};
    if (in->opening && in->opening->number == number)
        return in->opening;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_each (convoy_message, message, lists[i], peer_item.node)
            if (message->number == number)
                return message;
    return NULL;
}

static void take_abort(struct mailbox *mailbox, uint64_t number)
{
    convoy_message *message = find_numbered(&mailbox->in, number);
    if (!message)
        return;
    uint64_t space = message->space;
    convoy_tag tag = message->tag;
    bool wanted = message->wanted;
    cut_short(message);
    if (wanted)
        match_renew_wants(mailbox, space, tag);
}

/* The message whose tensors come next. One may have all its frames, and wait for its sink or for
 * its abort. */
static convoy_message *first_pulled(const struct mailbox *mailbox)
{
    list_each (convoy_message, message, &mailbox->in.pulled, peer_item.node)
        if (likely(!message->unpulled && !((message->revoked || message->takes_tickets) &&
                                           message->received == message->size)))
            return message;
    return NULL;
}

bool mailbox_has_room(const struct mailbox *mailbox)
{
    const convoy_message *message = first_pulled(mailbox);
    const struct payload *sink = message && message->receive ? message->receive->payload : NULL;
    return !sink || !sink->methods->has_room || sink->methods->has_room(sink);
}

bool receive_take_frame(struct mailbox *mailbox, const struct frame *frame, const void *payload)
{
    convoy_message *pulled;
    switch (frame->kind) {
    case FRAME_MESSAGE:
        return take_message(mailbox, frame, payload);
    case FRAME_MORE:
        return take_more(mailbox, payload, frame->length);
    case FRAME_DATA:
        pulled = first_pulled(mailbox);
        return pulled && pulled->number == frame->count &&
               (frame->variant == DATA_TICKET ? take_ticket(pulled, frame, payload)
                                              : take_tensor_bytes(pulled, payload, frame->length));
    case FRAME_ABORT:
        take_abort(mailbox, frame->count);
        return true;
    case FRAME_STALL:
        match_set_stalled(mailbox, frame->count);
        return true;
    default:
        return false;
    }
}

void receive_fail(struct mailbox *mailbox)
{
    struct inbound *in = &mailbox->in;
    struct list *lists[] = {&in->pulled, &in->claimed, &in->unexpected.items};
    match_set_stalled(mailbox, false);
    if (in->opening)
        cut_short(in->opening);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_each_safe (convoy_message, message, lists[i], peer_item.node)
            if (message->rendezvous)
                cut_short(message);
    match_fail(&in->posted, NULL, mailbox->fault);
}

/* Its frames keep coming until the sender too has dropped the space. */
static void detach(convoy_message *message, uint64_t space, const struct fault *fault, bool quit)
{
    if (!message || message->space != space || !message->receive)
        return;
    close_landing(message);
    message->receive->message = NULL;
    receive_withdraw(message->receive, fault);
    message->receive = NULL;
    message->unwanted = true;
    if (message->unpulled) {
        message_decline(message, quit);
    } else if (message->takes_tickets) {
        link_note(message->mailbox->link, FRAME_DISCARD, 0,
                  quit ? CONVOY_ERR_PEER_LOST : CONVOY_ERR_CANCELLED, message->number);
        conclude(message);
    }
}

void receive_give_up(struct transfer *receive, const struct fault *fault)
{
    detach(receive->message, receive->message->space, fault, false);
}

void receive_end_space(struct mailbox *mailbox, uint64_t space, const struct fault *fault,
                       bool quit)
{
    struct inbound *in = &mailbox->in;
    detach(in->opening, space, fault, quit);
    list_each_safe (convoy_message, message, &in->pulled, peer_item.node)
        detach(message, space, fault, quit);
    list_each_safe (convoy_message, message, &in->unexpected.items, peer_item.node)
        if (message->space == space)
            message_decline(message, quit);
    match_fail(&in->posted, &space, fault);
}

static size_t count_whole(const struct list *list)
{
    size_t count = 0;
    list_each (convoy_message, message, list, peer_item.node)
        count += !message->rendezvous && message->received == message->size;
    return count;
}

size_t receive_count_unreceived(const struct mailbox *mailbox)
{
    return count_whole(&mailbox->in.unexpected.items) + count_whole(&mailbox->in.claimed);
}

size_t receive_drop_unreceived(struct mailbox *mailbox)
{
    size_t count = count_whole(&mailbox->in.unexpected.items);
    mailbox->in.receipt.discarded += count;
    list_each_safe (convoy_message, message, &mailbox->in.unexpected.items, peer_item.node)
        decline(message, CONVOY_ERR_CANCELLED);
    return count;
}

void receive_destroy(struct mailbox *mailbox)
{
    struct inbound *in = &mailbox->in;
    struct list *lists[] = {&in->pulled, &in->claimed, &in->unexpected.items};
    if (in->opening)
        free_message(in->opening);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_each_safe (convoy_message, message, lists[i], peer_item.node)
            free_message(message);
    queue_destroy(&in->posted);
}
