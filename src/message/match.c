/* Pairs receives with messages, oldest first on both sides. */
#include "message/internal.h"

#include <inttypes.h>

static bool accepts(const struct transfer *receive, uint64_t space, convoy_tag tag)
{
    return receive->address.space == space &&
           (receive->address.tag == tag || receive->address.tag == CONVOY_ANY_TAG);
}

static struct transfer *older(struct transfer *one, struct transfer *other)
{
    return !other || (one && one->number < other->number) ? one : other;
}

static struct transfer *first_accepting(struct queue *posted, uint64_t space, convoy_tag tag)
{
    struct transfer *first = list_first(&posted->items, struct transfer, item.node);
    if (likely(!first || accepts(first, space, tag)))
        return first;
    return older(transfer_of(queue_find(posted, match_key(space, tag))),
                 transfer_of(queue_find(posted, match_key(space, CONVOY_ANY_TAG))));
}

struct transfer *match_posted(struct mailbox *mailbox, uint64_t space, convoy_tag tag)
{
    return older(first_accepting(&mailbox->in.posted, space, tag),
                 first_accepting(&mailbox->messages->posted, space, tag));
}

struct queue_item *match_find(struct queue *queue, uint64_t space, convoy_tag tag)
{
    if (tag != CONVOY_ANY_TAG)
        return queue_find(queue, match_key(space, tag));
    list_each (struct queue_item, item, &queue->items, node)
        if (item->key.major == space)
            return item;
    return NULL;
}

static convoy_message *find_unexpected(const struct transfer *receive)
{
    struct queue *queue = receive->address.mailbox ? &receive->address.mailbox->in.unexpected
                                                   : &receive->messages->unexpected;
    struct queue_item *item =
        queue_empty(queue) ? NULL : match_find(queue, receive->address.space, receive->address.tag);
    if (!item)
        return NULL;
    return receive->address.mailbox ? container_of(item, convoy_message, peer_item)
                                    : container_of(item, convoy_message, member_item);
}

void receive_withdraw(struct transfer *receive, const struct fault *fault)
{
    transfer_end(receive->messages, receive, fault);
}

bool message_fits(const convoy_message *message, size_t index, convoy_dtype dtype, int64_t count,
                  struct fault *fault)
{
    int64_t sent_count = message->count;
    convoy_dtype sent_dtype =
        index == 0 ? message->dtype : preamble_tensor(message, index, &sent_count).dtype;
    if (likely(sent_dtype == dtype && sent_count == count))
        return true;
    fault_set(fault, CONVOY_ERR_MISMATCH, message->mailbox->id,
              "tensor %zu of the message from member %" PRIu64 " (%s) with tag %" PRIu64
              " is %" PRId64 " %s, but the receive is for %" PRId64 " %s",
              index, message->mailbox->id, message->mailbox->name, message->tag, sent_count,
              convoy_dtype_name(sent_dtype), count, convoy_dtype_name(dtype));
    return false;
}

static bool fits(const convoy_message *message, const struct transfer *receive, struct fault *fault)
{
    const struct payload *sink = receive->payload;
    if (message->tensor_count == 1 && message->meta_size == 0)
        return (receive->at_most && message->dtype == sink->dtype &&
                message->count < sink->count) ||
               message_fits(message, 0, sink->dtype, sink->count, fault);
    fault_set(fault, CONVOY_ERR_MISMATCH, message->mailbox->id,
              "the message from member %" PRIu64 " (%s) with tag %" PRIu64
              " has %zu tensors and %zu bytes of metadata; take it with convoy_probe",
              message->mailbox->id, message->mailbox->name, message->tag, message->tensor_count,
              message->meta_size);
    return false;
}

/* The receive leaves its list in any case. False if it has not taken the message. */
static bool offer(convoy_message *message, struct transfer *receive)
{
    struct fault fault;
    if (receive->payload && !fits(message, receive, &fault)) {
        receive->sender = (struct address){message->mailbox, message->space, message->tag};
        receive->count = message->count;
        receive_withdraw(receive, &fault);
        return false;
    }
    if (!receive->payload && receive->only_looks) {
        transfer_end(receive->messages, receive, NULL);
        return false;
    }
    queue_remove(&receive->item);
    if (receive->payload) {
        receive_bind(message, receive);
        return true;
    }
    message_unlist(message);
    list_append(&message->mailbox->in.claimed, &message->peer_item.node);
    message->claimed = true;
    receive->message = message;
    transfer_end(receive->messages, receive, NULL);
    return true;
}

/* If no receive takes it, it is kept before `later`, or with NULL last. Returns whether it was. */
static bool match_or_keep(convoy_message *message, convoy_message *later)
{
    struct mailbox *mailbox = message->mailbox;
    for (struct transfer *receive; (receive = match_posted(mailbox, message->space, message->tag));)
        if (offer(message, receive))
            return false;
    struct queue_key key = match_key(message->space, message->tag);
    struct queue *own = &mailbox->in.unexpected, *all = &mailbox->messages->unexpected;
    queue_insert(own, later ? &later->peer_item.node : &own->items, &message->peer_item, key);
    queue_insert(all, later ? &later->member_item.node : &all->items, &message->member_item, key);
    return true;
}

void match_message(convoy_message *message)
{
    if (match_or_keep(message, NULL))
        message->mailbox->in.kept_last = message;
}

static convoy_message *find_later(const convoy_message *message)
{
    list_each (convoy_message, other, &message->mailbox->in.unexpected.items, peer_item.node)
        if (other->number > message->number)
            return other;
    return NULL;
}

convoy_message *message_unclaim(convoy_message *message)
{
    if (message->withdrawn) {
        message_discard(message);
        return NULL;
    }
    message_unlist(message);
    message->claimed = false;
    return match_or_keep(message, find_later(message)) ? message : NULL;
}

static void send_want(struct mailbox *mailbox, const struct transfer *receive)
{
    mailbox->in.wants_open++;
    link_note(mailbox->link, FRAME_WANT, receive->address.space, receive->address.tag, 0);
}

/* A program may probe without end while the peer reads nothing. */
static bool put_off_wants(struct mailbox *mailbox)
{
    enum { BACKLOG = 4096 };
    mailbox->in.wants_owed |= link_count_notes(mailbox->link) >= BACKLOG;
    return mailbox->in.wants_owed;
}

static void announce(struct messages *messages, const struct transfer *receive)
{
    list_each (struct mailbox, mailbox, &messages->stalled, in.stalled_node)
        if ((!receive->address.mailbox || receive->address.mailbox == mailbox) &&
            !put_off_wants(mailbox))
            send_want(mailbox, receive);
}

/* Posts a receive in the order of its number, unless it can end at once. */
void match_again(struct transfer *receive)
{
    convoy_message *message = find_unexpected(receive);
    if (message) {
        offer(message, receive);
        return;
    }
    const struct mailbox *from = receive->address.mailbox;
    const struct fault *fault = from && from->has_ended ? from->fault : receive->messages->fault;
    if (unlikely(fault)) {
        receive_withdraw(receive, fault);
        return;
    }
    struct queue *posted = receive->address.mailbox ? &receive->address.mailbox->in.posted
                                                    : &receive->messages->posted;
    struct list *next = &posted->items;
    while (next->previous != &posted->items &&
           container_of(next->previous, struct transfer, item.node)->number > receive->number)
        next = next->previous;
    queue_insert(posted, next, &receive->item,
                 match_key(receive->address.space, receive->address.tag));
    announce(receive->messages, receive);
}

void receive_start(struct messages *messages, struct transfer *receive)
{
    receive->messages = messages;
    receive->number = messages->posts++;
    receive->from_claim = receive->cancelled = false;
    match_again(receive);
}

void receive_claimed(struct transfer *receive, convoy_message *message)
{
    receive->messages = message->mailbox->messages;
    receive->from_claim = true;
    receive_bind(message, receive);
}

void receive_cancel(struct transfer *receive)
{
    receive->cancelled = true;
    if (receive->message && (receive->address.space != SPACE_LAYERS || receive->from_claim))
        return;
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER, "the receive was cancelled");
    if (receive->message)
        receive_give_up(receive, &fault);
    else
        receive_withdraw(receive, &fault);
}

void match_fail(struct queue *posted, const uint64_t *space, const struct fault *fault)
{
    list_each_safe (struct transfer, receive, &posted->items, item.node)
        if (!space || receive->address.space == *space)
            receive_withdraw(receive, fault);
}

void match_name_wants(struct mailbox *mailbox)
{
    const struct queue *queues[] = {&mailbox->in.posted, &mailbox->messages->posted};
    mailbox->in.wants_owed = false;
    if (list_empty(&mailbox->in.stalled_node) || put_off_wants(mailbox))
        return;
    mailbox->in.wants_named = 0;
    for (size_t i = 0; i < COUNT_OF(queues); i++) {
        list_each (struct transfer, receive, &queues[i]->items, item.node) {
            mailbox->in.wants_named++;
            send_want(mailbox, receive);
        }
    }
}

void match_set_stalled(struct mailbox *mailbox, bool stalled)
{
    list_remove(&mailbox->in.stalled_node);
    if (stalled)
        list_append(&mailbox->messages->stalled, &mailbox->in.stalled_node);
    match_name_wants(mailbox);
}

void match_renew_wants(struct mailbox *mailbox, uint64_t space, convoy_tag tag)
{
    const struct queue_key keys[] = {match_key(space, tag), match_key(space, CONVOY_ANY_TAG)};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        struct transfer *receive = transfer_of(queue_find(&mailbox->in.posted, keys[i]));
        if (receive || (receive = transfer_of(queue_find(&mailbox->messages->posted, keys[i]))))
            send_want(mailbox, receive);
    }
}
