/* Pairs receives with messages, oldest first on both sides. */
#include "engine/transfer.h"

#include "engine/groups.h"

#include <inttypes.h>

static bool accepts(const struct transfer *receive, uint64_t space, convoy_tag tag)
{
    return receive->space == space && (receive->tag == tag || receive->tag == CONVOY_ANY_TAG);
}

static convoy_request *first_accepting(const struct list *posted, uint64_t space, convoy_tag tag)
{
    list_each (convoy_request, request, posted, transfer.node)
        if (accepts(&request->transfer, space, tag))
            return request;
    return NULL;
}

convoy_request *match_posted(struct peer *peer, uint64_t space, convoy_tag tag)
{
    convoy_request *named = first_accepting(&peer->in.posted, space, tag);
    convoy_request *any = first_accepting(&peer->member->posted, space, tag);
    return !any || (named && named->transfer.number < any->transfer.number) ? named : any;
}

static convoy_message *find_unexpected(const convoy_request *request)
{
    const struct transfer *receive = &request->transfer;
    if (receive->peer) {
        list_each (convoy_message, message, &receive->peer->in.unexpected, peer_node)
            if (accepts(receive, message->space, message->tag))
                return message;
        return NULL;
    }
    list_each (convoy_message, message, &request->member->unexpected, member_node)
        if (accepts(receive, message->space, message->tag))
            return message;
    return NULL;
}

void receive_finish(convoy_request *request, const struct fault *fault)
{
    list_remove(&request->transfer.node);
    request_finish(request, fault);
}

void match_fill_envelope(const convoy_request *request, const struct peer *peer, convoy_tag tag)
{
    if (request->transfer.envelope)
        *request->transfer.envelope = (convoy_envelope){
            .peer = peer->id,
            .tag = tag,
            .rank =
                request->group ? group_rank_of(&request->group->core, peer->id) : CONVOY_ANY_RANK};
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
    list_remove(&request->transfer.node);
    if (request->kind == REQUEST_RECEIVE) {
        receive_bind(message, request);
        return true;
    }
    list_remove(&message->member_node);
    list_remove(&message->peer_node);
    list_append(&message->peer->in.claimed, &message->peer_node);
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
    list_append(&peer->in.unexpected, &message->peer_node);
    list_append(&peer->member->unexpected, &message->member_node);
}

static void send_want(struct peer *peer, const struct transfer *receive)
{
    peer_note(peer, FRAME_WANT, receive->space, receive->tag, 0);
}

static void announce(convoy_member *member, const struct transfer *receive)
{
    list_each (struct peer, peer, &member->stalled, in.stalled_node)
        if (!receive->peer || receive->peer == peer)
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
    struct list *posted = receive->peer ? &receive->peer->in.posted : &request->member->posted;
    struct list *next = posted;
    while (next->previous != posted &&
           container_of(next->previous, struct transfer, node)->number > receive->number)
        next = next->previous;
    list_append(next, &receive->node);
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

void match_set_stalled(struct peer *peer, bool stalled)
{
    list_remove(&peer->in.stalled_node);
    if (!stalled)
        return;
    list_append(&peer->member->stalled, &peer->in.stalled_node);
    list_each (convoy_request, request, &peer->in.posted, transfer.node)
        send_want(peer, &request->transfer);
    list_each (convoy_request, request, &peer->member->posted, transfer.node)
        send_want(peer, &request->transfer);
}

void match_renew_wants(struct peer *peer, uint64_t space, convoy_tag tag)
{
    const struct list *lists[] = {&peer->in.posted, &peer->member->posted};
    bool renewed[2] = {false, false}; /* for this tag, and for any */
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        list_each (convoy_request, request, lists[i], transfer.node) {
            const struct transfer *receive = &request->transfer;
            bool *done = &renewed[receive->tag == CONVOY_ANY_TAG];
            if (*done || !accepts(receive, space, tag))
                continue;
            send_want(peer, receive);
            *done = true;
        }
    }
}
