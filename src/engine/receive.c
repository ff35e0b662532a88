/* The receiving side of messages: assembles them from frames, and returns their credit. */
#include "engine/transfer.h"

#include "engine/groups.h"
#include "engine/receipts.h"
#include "engine/staging.h"
#include "reduce/reduce.h"
#include "tensor/dtype.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static inline void return_credit(struct peer *peer, size_t cost)
{
    peer->in.freed += cost;
    if (peer->in.freed < peer->in.grant / 4)
        return;
    receipts_send(peer, FRAME_CREDIT, peer->in.freed);
    peer->in.freed = 0;
}

static void charge(convoy_message *message, size_t cost)
{
    message->cost += cost;
    message->peer->in.kept += cost;
}

static void free_message(convoy_message *message)
{
    struct peer *peer = message->peer;
    if (peer->in.opening == message)
        peer->in.opening = NULL;
    message_unlist(message);
    peer->in.kept -= message->cost;
    if (unlikely(peer->in.leftover))
        leftovers_shrink(peer);
    return_credit(peer, message->cost);
    free(message->preamble);
    free(message->descriptors);
    free(message->buffer);
    free(message);
}

static void end_receive(convoy_request *request, const struct peer *peer, convoy_tag tag,
                        const struct fault *fault)
{
    if (request->group && likely(!fault))
        request->group->core.messages.received++;
    match_fill_envelope(request, peer, tag);
    receive_finish(request, fault);
}

/* Ends the message's receive, if it has one, and frees it. */
static void end_message(convoy_message *message, const struct fault *fault)
{
    if (message->receive)
        end_receive(message->receive, message->peer, message->tag, fault);
    free_message(message);
}

static void withdrawal_fault(const convoy_message *message, struct fault *fault)
{
    const struct peer *peer = message->peer;
    if (peer->fault.status != CONVOY_OK)
        *fault = peer->fault;
    else
        fault_set(fault, CONVOY_ERR_CANCELLED, peer->id,
                  "member %" PRIu64 " (%s) has withdrawn its message with tag %" PRIu64, peer->id,
                  peer->card.name, message->tag);
}

static void deliver(convoy_request *request, const void *bytes, size_t size)
{
    if (unlikely(request->staging))
        staged_receive_write(request->staging, bytes, size);
    else
        cursor_write(&request->transfer.cursor, bytes, size);
}

void receive_bind(convoy_message *message, convoy_request *request)
{
    struct peer *peer = message->peer;
    message_unlist(message);
    message->claimed = false;
    message->receive = request;
    request->transfer.message = message;
    cursor_init(&request->transfer.cursor, request);
    if (unlikely(request->staging))
        pipeline_restart(request->staging);
    if (unlikely(message->withdrawn)) {
        struct fault fault;
        withdrawal_fault(message, &fault);
        end_message(message, &fault);
    } else if (message->rendezvous) {
        list_append(&peer->in.pulled, &message->peer_item.node);
        if (unlikely(request->staging))
            staged_receive_pull(request->staging);
        else
            peer_note(peer, FRAME_PULL, 0, 0, message->number);
    } else {
        deliver(request, message->buffer, message->received);
        if (message->received == message->size)
            end_message(message, NULL);
    }
}

/* A send that still waits for an answer ends with `outcome`. */
static void decline(convoy_message *message, convoy_status outcome)
{
    struct peer *peer = message->peer;
    message_unlist(message);
    message->claimed = false;
    message->unwanted = true;
    if (peer->in.opening == message)
        return;
    if (message->rendezvous && !message->withdrawn)
        peer_note(peer, FRAME_DISCARD, 0, outcome, message->number);
    free_message(message);
}

void receive_discard(convoy_message *message)
{
    decline(message, CONVOY_OK);
}

/* Its sender may not know yet that the group has changed, and must not take this for success. */
static void decline_outdated(convoy_message *message)
{
    bool quit = groups_has_quit(message->peer->member, message->space);
    if (!message->rendezvous)
        receipts_note_discard(message->peer, quit ? "this member has given up their group"
                                                  : "their group's membership has changed");
    /* The sender hears of a change from its own commit. */
    message->peer->in.receipt.discarded += quit && !message->rendezvous;
    decline(message, quit ? CONVOY_ERR_PEER_LOST : CONVOY_ERR_CANCELLED);
}

static bool take_tensor_bytes(convoy_message *message, const void *payload, size_t length)
{
    if (length > message->size - message->received)
        return false;
    if (message->receive) {
        deliver(message->receive, payload, length);
    } else if (!message->unwanted && length > 0) {
        if (!message->buffer && !(message->buffer = malloc(message->size))) {
            member_starve(message->peer->member);
            return false;
        }
        memcpy(message->buffer + message->received, payload, length);
    }
    message->received += length;
    /* A sender that revokes goes on to abort the message, or to close the link. */
    message->revoked |= !link_confirm(message->peer->link);
    if (message->received < message->size || unlikely(message->revoked))
        return true;
    message->peer->in.receipt.arrived++;
    if (message->peer->in.opening == message)
        message->peer->in.opening = NULL;
    if (message->receive || message->unwanted)
        end_message(message, NULL);
    return true;
}

/* The description is complete. The message may be gone when this returns. */
static bool introduce(convoy_message *message)
{
    struct peer *peer = message->peer;
    if (!message->rendezvous && message->size > EAGER_MAX)
        return false;
    charge(message, message->rendezvous ? 0 : message->size);
    if (message->rendezvous || message->size == 0)
        peer->in.opening = NULL;
    peer->in.receipt.arrived += !message->rendezvous && message->size == 0;
    if (message->space && groups_epoch_is_past(peer->member, message->space))
        decline_outdated(message);
    else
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
        member_starve(message->peer->member);
    return result == PREAMBLE_GOOD && introduce(message);
}

static bool take_more(struct peer *peer, const void *payload, size_t length)
{
    convoy_message *message = peer->in.opening;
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
        match_renew_wants(peer, space, tag);
    return true;
}

/* A message that is one whole frame, and for which a receive waits, needs no record. False if the
 * frame is anything else than such a message for this tensor. */
ALWAYS_INLINE bool take_whole(struct peer *peer, const struct frame *frame, const void *payload,
                              const struct layout *tensor)
{
    if (frame->variant != 0 || tensor->dtype != frame->dtype ||
        (uint64_t)tensor->count != frame->count || tensor->size != frame->length)
        return false;
    if (likely(tensor->contiguous && tensor->size < BULK_COPY_MIN))
        reduce_copy(tensor->data, payload, tensor->size, false);
    else
        layout_write(tensor, 0, tensor->size, payload);
    peer->in.opened++;
    peer->in.receipt.arrived++;
    return_credit(peer, FRAME_OVERHEAD + frame->length);
    return true;
}

static bool deliver_whole(struct peer *peer, const struct frame *frame, const void *payload)
{
    convoy_request *request = match_posted(peer, frame->space, frame->tag);
    if (!request || request->kind != REQUEST_RECEIVE || unlikely(request->staging) ||
        !take_whole(peer, frame, payload, request->tensors))
        return false;
    end_receive(request, peer, frame->tag, NULL);
    return true;
}

/* The member has no other request, so no older receive can want the message. */
LINKER_INLINE bool receive_at_once(const struct route *route, const struct layout *tensor,
                                   convoy_envelope *envelope)
{
    struct peer *peer = route->peer;
    struct link *link = peer ? peer->link : NULL;
    if (!link || peer->in.opening || !queue_empty(&peer->in.unexpected))
        return false;
    struct frame frame;
    const void *payload;
    int looks = member_dwell(route->member, 0);
    do {
        if (looks-- == 0)
            return false;
    } while (!(payload = link->methods->peek(link, &frame)));
    if (frame.kind != FRAME_MESSAGE || frame.space != route->space || frame.tag == CONVOY_ANY_TAG ||
        (frame.tag != route->tag && route->tag != CONVOY_ANY_TAG) ||
        !take_whole(peer, &frame, payload, tensor))
        return false;
    link->methods->consume(link);
    peer->bytes_received += frame.length;
    if (route->group)
        route->group->core.messages.received++;
    if (envelope)
        *envelope = match_envelope(route->group, peer, frame.tag);
    return true;
}

static convoy_message *create_message(struct peer *peer, const struct frame *frame)
{
    size_t preamble_size = frame->variant & MESSAGE_DESCRIBED ? frame->count : 0;
    convoy_message *message = malloc(sizeof *message);
    uint8_t *preamble = preamble_size ? malloc(preamble_size) : NULL;
    if (!message || (preamble_size && !preamble)) {
        free(message);
        free(preamble);
        member_starve(peer->member);
        return NULL;
    }
    *message = (convoy_message){.peer = peer,
                                .space = frame->space,
                                .number = peer->in.opened++,
                                .tag = frame->tag,
                                .preamble = preamble,
                                .preamble_size = preamble_size,
                                .rendezvous = frame->variant & MESSAGE_RENDEZVOUS,
                                .wanted = frame->variant & MESSAGE_WANTED};
    queue_item_init(&message->peer_item);
    queue_item_init(&message->member_item);
    charge(message, FRAME_OVERHEAD + preamble_size);
    peer->in.opening = message;
    return message;
}

static bool take_vector(struct peer *peer, const struct frame *frame, const void *payload)
{
    size_t element = dtype_size(frame->dtype);
    if (element == 0 || frame->count > INT64_MAX / element)
        return false;
    convoy_message *message = create_message(peer, frame);
    if (!message)
        return false;
    message->tensor_count = 1;
    message->dtype = frame->dtype;
    message->count = (int64_t)frame->count;
    message->size = frame->count * element;
    if (!introduce(message))
        return false;
    if (frame->variant & MESSAGE_WANTED)
        match_renew_wants(peer, frame->space, frame->tag);
    return frame->length == 0 || take_more(peer, payload, frame->length);
}

static bool take_message(struct peer *peer, const struct frame *frame, const void *payload)
{
    if (unlikely(peer->in.opening || frame->tag == CONVOY_ANY_TAG))
        return false;
    if (frame->variant == 0 && deliver_whole(peer, frame, payload))
        return true;
    /* A sender opens a message only while it has credit, unless a receive has asked for it. */
    bool wanted = frame->variant & MESSAGE_WANTED;
    if (unlikely(wanted ? peer->in.wants_open == 0 : peer->in.kept >= peer->in.grant))
        return false;
    peer->in.wants_open -= wanted;
    if (!(frame->variant & MESSAGE_DESCRIBED))
        return take_vector(peer, frame, payload);
    return frame->count > 0 && frame->count <= PREAMBLE_MAX && create_message(peer, frame) &&
           take_more(peer, payload, frame->length);
}

/* The rest of this message will never come. */
static void cut_short(convoy_message *message)
{
    struct peer *peer = message->peer;
    convoy_request *request = message->receive;
    if (message->claimed) {
        message->withdrawn = true;
        if (peer->in.opening == message)
            peer->in.opening = NULL;
    } else if (request && !request->transfer.from_claim && peer->fault.status == CONVOY_OK) {
        free_message(message);
        request->transfer.message = NULL;
        if (request->staging)
            pipeline_restart(request->staging);
        if (request->transfer.cancelled)
            receive_cancel(request);
        else
            match_again(request);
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

static void take_abort(struct peer *peer, uint64_t number)
{
    convoy_message *message = find_numbered(&peer->in, number);
    if (!message)
        return;
    uint64_t space = message->space;
    convoy_tag tag = message->tag;
    bool wanted = message->wanted;
    cut_short(message);
    if (wanted)
        match_renew_wants(peer, space, tag);
}

/* The message whose tensors come next. One that was revoked may have come whole before its abort.
 */
static convoy_message *first_pulled(const struct peer *peer)
{
    list_each (convoy_message, message, &peer->in.pulled, peer_item.node)
        if (likely(!message->unpulled && !(message->revoked && message->received == message->size)))
            return message;
    return NULL;
}

bool receive_has_room(const struct peer *peer)
{
    const convoy_message *message = first_pulled(peer);
    const convoy_request *request = message ? message->receive : NULL;
    return !request || !request->staging || staged_receive_has_room(request->staging);
}

bool receive_take_frame(struct peer *peer, const struct frame *frame, const void *payload)
{
    convoy_message *pulled;
    switch (frame->kind) {
    case FRAME_MESSAGE:
        return take_message(peer, frame, payload);
    case FRAME_MORE:
        return take_more(peer, payload, frame->length);
    case FRAME_DATA:
        pulled = first_pulled(peer);
        return pulled && pulled->number == frame->count &&
               take_tensor_bytes(pulled, payload, frame->length);
    case FRAME_ABORT:
        take_abort(peer, frame->count);
        return true;
    case FRAME_STALL:
        match_set_stalled(peer, frame->count);
        return true;
    default:
        return false;
    }
}

void receive_fail(struct peer *peer)
{
    struct inbound *in = &peer->in;
    struct list *lists[] = {&in->pulled, &in->claimed, &in->unexpected.items};
    match_set_stalled(peer, false);
    if (in->opening)
        cut_short(in->opening);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_each_safe (convoy_message, message, lists[i], peer_item.node)
            if (message->rendezvous)
                cut_short(message);
    match_fail(&in->posted, NULL, &peer->fault);
}

/* Its frames keep coming until the sender too has dropped the space. */
static void detach(convoy_message *message, uint64_t space, const struct fault *fault)
{
    if (!message || message->space != space || !message->receive)
        return;
    receive_finish(message->receive, fault);
    message->receive = NULL;
    message->unwanted = true;
    if (message->unpulled)
        decline_outdated(message);
}

void receive_drop_space(struct peer *peer, uint64_t space, const struct fault *fault)
{
    struct inbound *in = &peer->in;
    detach(in->opening, space, fault);
    list_each_safe (convoy_message, message, &in->pulled, peer_item.node)
        detach(message, space, fault);
    list_each_safe (convoy_message, message, &in->unexpected.items, peer_item.node)
        if (message->space == space)
            decline_outdated(message);
    match_fail(&in->posted, &space, fault);
}

void receive_drop_outdated(convoy_member *member)
{
    list_each_safe (convoy_message, message, &member->unexpected.items, member_item.node)
        if (message->space && groups_epoch_is_past(member, message->space))
            decline_outdated(message);
}

static size_t count_whole(const struct list *messages)
{
    size_t count = 0;
    list_each (convoy_message, message, messages, peer_item.node)
        count += !message->rendezvous && message->received == message->size;
    return count;
}

size_t receive_count_unreceived(const struct peer *peer)
{
    return count_whole(&peer->in.unexpected.items) + count_whole(&peer->in.claimed);
}

size_t receive_drop_unreceived(struct peer *peer)
{
    size_t count = count_whole(&peer->in.unexpected.items);
    peer->in.receipt.discarded += count;
    list_each_safe (convoy_message, message, &peer->in.unexpected.items, peer_item.node)
        decline(message, CONVOY_ERR_CANCELLED);
    return count;
}

void receive_destroy(struct peer *peer)
{
    struct inbound *in = &peer->in;
    struct list *lists[] = {&in->pulled, &in->claimed, &in->unexpected.items};
    if (in->opening)
        free_message(in->opening);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_each_safe (convoy_message, message, lists[i], peer_item.node)
            free_message(message);
    queue_destroy(&in->posted);
}
