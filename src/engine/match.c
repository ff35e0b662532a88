/* Pairs receives with messages, oldest first on both sides. */
#include "engine/transfer.h"

#include "engine/groups.h"

#include <inttypes.h>

static bool accepts(const struct transfer *receive, uint64_t space, convoy_tag tag)
{
    return receive->space == space && (receive->tag == tag || receive->tag == CONVOY_ANY_TAG);
}

static convoy_request *older(convoy_request *one, convoy_request *other)
{
    return !other || (one && one->transfer.number < other->transfer.number) ? one : other;
}

static convoy_request *first_accepting(struct queue *posted, uint64_t space, convoy_tag tag)
{
    convoy_request *first = list_first(&posted->items, convoy_request, transfer.item.node);
    if (likely(!first || accepts(&first->transfer, space, tag)))
        return first;
    return older(request_of(queue_find(posted, match_key(space, tag))),
                 request_of(queue_find(posted, match_key(space, CONVOY_ANY_TAG))));
}

convoy_request *match_posted(struct peer *peer, uint64_t space, convoy_tag tag)
{
    return older(first_accepting(&peer->in.posted, space, tag),
                 first_accepting(&peer->member->posted, space, tag));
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

static convoy_message *find_unexpected(const convoy_request *request)
{
    const struct transfer *receive = &request->transfer;
    struct queue *queue =
        receive->peer ? &receive->peer->in.unexpected : &request->member->unexpected;
    struct queue_item *item =
        queue_empty(queue) ? NULL : match_find(queue, receive->space, receive->tag);
    if (!item)
        return NULL;
    return receive->peer ? container_of(item, convoy_message, peer_item)
                         : container_of(item, convoy_message, member_item);
}

void receive_finish(convoy_request *request, const struct fault *fault)
{
    queue_remove(&request->transfer.item);
    request_finish(request, fault);
}

convoy_envelope match_envelope(const convoy_group *group, const struct peer *peer, convoy_tag tag)
{
    return (convoy_envelope){.peer = peer->id,
                             .tag = tag,
                             .rank =
                                 group ? group_rank_of(&group->core, peer->id) : CONVOY_ANY_RANK};
}

bool match_tensor(const convoy_message *message, size_t index, const struct layout *tensor,
                  struct fault *fault)
{
    int64_t count = message->count;
    convoy_dtype dtype =
        index == 0 ? message->dtype : preamble_tensor(message, index, &count).dtype;
    if (likely(dtype == tensor->dtype && count == tensor->count))
        return true;
    fault_set(fault, CONVOY_ERR_MISMATCH, message->peer->id,
              "tensor %zu of the message from member %" PRIu64 " (%s) with tag %" PRIu64
              " is %" PRId64 " %s, but the receive is for %" PRId64 " %s",
              index, message->peer->id, message->peer->card.name, message->tag, count,
              convoy_dtype_name(dtype), tensor->count, convoy_dtype_name(tensor->dtype));
    return false;
}

static bool fits(const convoy_message *message, const convoy_request *request, struct fault *fault)
{
    if (message->tensor_count == 1 && message->meta_size == 0)
        return match_tensor(message, 0, request->tensors, fault);
    fault_set(fault, CONVOY_ERR_MISMATCH, message->peer->id,
              "the message from member %" PRIu64 " (%s) with tag %" PRIu64
              " has %zu tensors and %zu bytes of metadata; take it with convoy_probe",
              message->peer->id, message->peer->card.name, message->tag, message->tensor_count,
              message->meta_size);
    return false;
}

/* The request leaves its list in any case. False if it refused the message. */
static bool offer(convoy_message *message, convoy_request *request)
{
    struct fault fault;
    if (request->kind == REQUEST_RECEIVE && !fits(message, request, &fault)) {
        match_fill_envelope(request, message->peer, message->tag);
        receive_finish(request, &fault);
        return false;
    }
    queue_remove(&request->transfer.item);
    if (request->kind == REQUEST_RECEIVE) {
        receive_bind(message, request);
        return true;
    }
    message_unlist(message);
    list_append(&message->peer->in.claimed, &message->peer_item.node);
    message->claimed = true;
    request->transfer.message = message;
    request_finish(request, NULL);
    return true;
}

void match_message(convoy_message *message)
{
    struct peer *peer = message->peer;
    for (convoy_request *request; (request = match_posted(peer, message->space, message->tag));)
        if (offer(message, request))
            return;
    struct queue_key key = match_key(message->space, message->tag);
    queue_append(&peer->in.unexpected, &message->peer_item, key);
    queue_append(&peer->member->unexpected, &message->member_item, key);
}

static void send_want(struct peer *peer, const struct transfer *receive)
{
    peer->in.wants_open++;
    peer_note(peer, FRAME_WANT, receive->space, receive->tag, 0);
}

/* A program may probe without end while the peer reads nothing. */
static bool put_off_wants(struct peer *peer)
{
    enum { BACKLOG = 4096 };
    peer->in.wants_owed |= peer->notes.size >= BACKLOG * sizeof(struct frame);
    return peer->in.wants_owed;
}

static void announce(convoy_member *member, const struct transfer *receive)
{
    list_each (struct peer, peer, &member->stalled, in.stalled_node)
        if ((!receive->peer || receive->peer == peer) && !put_off_wants(peer))
            send_want(peer, receive);
}

/* Posts a request in the order of its number, unless it can end at once. */
void match_again(convoy_request *request)
{
    struct transfer *receive = &request->transfer;
    convoy_message *message = find_unexpected(request);
    if (message) {
        offer(message, request);
        return;
    }
    if (unlikely(receive->peer && receive->peer->negotiation.ended &&
                 receive->peer->fault.status != CONVOY_OK)) {
        request_finish(request, &receive->peer->fault);
        return;
    }
    if (unlikely(request->member->abandoned)) {
        request_finish(request, &request->member->self->fault);
        return;
    }
    struct queue *posted = receive->peer ? &receive->peer->in.posted : &request->member->posted;
    struct list *next = &posted->items;
    while (next->previous != &posted->items &&
           container_of(next->previous, struct transfer, item.node)->number > receive->number)
        next = next->previous;
    queue_insert(posted, next, &receive->item, match_key(receive->space, receive->tag));
    announce(request->member, receive);
}

void receive_start(convoy_request *request)
{
    request->transfer.number = request->member->posts++;
    match_again(request);
}

void receive_cancel(convoy_request *request)
{
    request->transfer.cancelled = true;
    if (request->transfer.message)
        return;
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER, "the receive was cancelled");
    receive_finish(request, &fault);
}

void match_fail(struct queue *posted, const uint64_t *space, const struct fault *fault)
{
    list_each_safe (convoy_request, request, &posted->items, transfer.item.node)
        if (!space || request->transfer.space == *space)
            receive_finish(request, fault);
}

void match_name_wants(struct peer *peer)
{
    const struct queue *queues[] = {&peer->in.posted, &peer->member->posted};
    peer->in.wants_owed = false;
    if (list_empty(&peer->in.stalled_node) || put_off_wants(peer))
        return;
    peer->in.wants_named = 0;
    for (size_t i = 0; i < COUNT_OF(queues); i++) {
        list_each (convoy_request, request, &queues[i]->items, transfer.item.node) {
            peer->in.wants_named++;
            send_want(peer, &request->transfer);
        }
    }
}

void match_set_stalled(struct peer *peer, bool stalled)
{
    list_remove(&peer->in.stalled_node);
    if (stalled)
        list_append(&peer->member->stalled, &peer->in.stalled_node);
    match_name_wants(peer);
}

void match_renew_wants(struct peer *peer, uint64_t space, convoy_tag tag)
{
    const struct queue_key keys[] = {match_key(space, tag), match_key(space, CONVOY_ANY_TAG)};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        convoy_request *request = request_of(queue_find(&peer->in.posted, keys[i]));
        if (request || (request = request_of(queue_find(&peer->member->posted, keys[i]))))
            send_want(peer, &request->transfer);
    }
}
