/* Sends and receives, between peers and within groups. */
#include "api/entry.h"

/* Whom a call is with, and under which name. */
struct route {
    convoy_member *member;
    convoy_group *group; /* NULL between peers */
    struct address address;
};

ALWAYS_INLINE struct route route_between_peers(convoy_member *member, convoy_tag tag)
{
    bool is_layers = tag >> 32 == CONVOY_LAYER_TAG(0) >> 32;
    return (struct route){member, .address = {NULL, is_layers ? SPACE_LAYERS : SPACE_PEERS, tag}};
}

ALWAYS_INLINE convoy_request *create_transfer(const struct route *route, enum request_kind kind,
                                              size_t tensor_count)
{
    convoy_request *request = request_create(route->member, kind, tensor_count);
    if (likely(request)) {
        request->group = route->group;
        request->errand.transfer.address = route->address;
    }
    return request;
}

static convoy_status fail_any_tag(void)
{
    return fail(CONVOY_ERR_ARGUMENT, "argument `tag` of a send cannot be CONVOY_ANY_TAG");
}

static convoy_status start_send(convoy_request *send, convoy_request **request)
{
    if (unlikely(send->errand.transfer.preamble.failed))
        return refuse(send, fail_memory());
    request_start_errand(send);
    return hand_out(send, request);
}

/* Whether a call may end without a request; if so, sets the vector. */
ALWAYS_INLINE bool needs_no_request(const convoy_tensor *tensor, convoy_request **request,
                                    struct vector *vector)
{
    if (request || !is_plain_vector(tensor) || may_be_cuda(tensor))
        return false;
    *vector = (struct vector){tensor->data, (size_t)tensor->shape[0] * dtype_size(tensor->dtype),
                              tensor->dtype, tensor->shape[0]};
    return true;
}

ALWAYS_INLINE convoy_status end_without_request(const struct route *route, enum request_kind kind)
{
    struct operation *operation = activity_note(&route->member->activity);
    operation->kind = kind;
    operation->group = route->group;
    operation->peer = container_of(route->address.mailbox, struct peer, mailbox);
    operation->tag = route->address.tag;
    if (route->group && kind == REQUEST_SEND)
        route->group->core.messages.sent++;
    else if (route->group)
        route->group->core.messages.received++;
    member_unlock_after_little(route->member);
    return CONVOY_OK;
}

OUT_OF_LINE static convoy_status request_send(struct route route, const convoy_tensor *tensor,
                                              convoy_request **request)
{
    convoy_request *send = create_transfer(&route, REQUEST_SEND, 1);
    if (unlikely(!send))
        return fail_memory();
    convoy_status status = check_tensor(send, send->tensors, tensor, LAYOUT_READ, "tensor");
    if (unlikely(status != CONVOY_OK))
        return refuse(send, status);
    if (tensor->ndim != 1)
        preamble_write(&send->errand.transfer.preamble, tensor, 1, NULL, 0);
    return start_send(send, request);
}

/* This and receive_tensor end the call. */
ALWAYS_INLINE convoy_status send_tensor(const struct route *route, const convoy_tensor *tensor,
                                        convoy_request **request)
{
    struct vector vector;
    if (unlikely(route->address.tag == CONVOY_ANY_TAG))
        return exit_member(route->member, fail_any_tag());
    return needs_no_request(tensor, request, &vector) && route->address.space != SPACE_LAYERS &&
                   send_at_once(&route->address, &vector)
               ? end_without_request(route, REQUEST_SEND)
               : exit_member(route->member, request_send(*route, tensor, request));
}

OUT_OF_LINE static convoy_status request_receive(struct route route, const convoy_tensor *tensor,
                                                 convoy_envelope *envelope,
                                                 convoy_request **request)
{
    convoy_request *receive = create_transfer(&route, REQUEST_RECEIVE, 1);
    if (unlikely(!receive))
        return fail_memory();
    convoy_status status = check_tensor(receive, receive->tensors, tensor, LAYOUT_WRITE, "tensor");
    if (unlikely(status != CONVOY_OK))
        return refuse(receive, status);
    receive->errand.envelope = envelope;
    request_start_errand(receive);
    return hand_out(receive, request);
}

ALWAYS_INLINE convoy_status receive_tensor(const struct route *route, const convoy_tensor *tensor,
                                           convoy_envelope *envelope, convoy_request **request)
{
    struct vector vector;
    struct address sender = route->address;
    if (!sender.mailbox || !needs_no_request(tensor, request, &vector) ||
        !receive_at_once(&sender, &vector, member_dwell(route->member, LOOKS_AT_A_LINK)))
        return exit_member(route->member, request_receive(*route, tensor, envelope, request));
    if (envelope)
        *envelope = envelope_of(route->group, &sender);
    return end_without_request(route, REQUEST_RECEIVE);
}

static inline convoy_status route_to(struct route *route, convoy_id id, const char *argument)
{
    struct peer *peer;
    convoy_status status = check_peer(route->member, id, argument, &peer);
    route->address.mailbox = &peer->mailbox;
    return status;
}

static inline convoy_status route_from(struct route *route, convoy_id from)
{
    return from == CONVOY_ANY_PEER ? CONVOY_OK : route_to(route, from, "from");
}

static convoy_status route_by_rank(struct route *route, int rank, bool may_be_any,
                                   const char *argument)
{
    route->address.space = route->group->message_space;
    convoy_status status = check_in_group(route->group);
    if (status != CONVOY_OK || (may_be_any && rank == CONVOY_ANY_RANK))
        return status;
    status = check_rank(route->group, rank, argument);
    if (status != CONVOY_OK)
        return status;
    struct peer *peer = peer_get(route->member, route->group->core.seats[rank].id);
    if (!peer)
        return fail_memory();
    route->address.mailbox = &peer->mailbox;
    return CONVOY_OK;
}

convoy_status convoy_send(convoy_member *member, convoy_id to, convoy_tag tag,
                          const convoy_tensor *tensor, convoy_request **request)
{
    clear_request(request);
    convoy_status status = enter_member(member);
    if (unlikely(status != CONVOY_OK))
        return status;
    struct route route = route_between_peers(member, tag);
    status = route_to(&route, to, "to");
    return status == CONVOY_OK ? send_tensor(&route, tensor, request) : exit_member(member, status);
}

convoy_status convoy_recv(convoy_member *member, convoy_id from, convoy_tag tag,
                          const convoy_tensor *tensor, convoy_envelope *envelope,
                          convoy_request **request)
{
    clear_request(request);
    convoy_status status = enter_member(member);
    if (unlikely(status != CONVOY_OK))
        return status;
    struct route route = route_between_peers(member, tag);
    status = route_from(&route, from);
    return status == CONVOY_OK ? receive_tensor(&route, tensor, envelope, request)
                               : exit_member(member, status);
}

convoy_status convoy_group_send(convoy_group *group, int to, convoy_tag tag,
                                const convoy_tensor *tensor, convoy_request **request)
{
    clear_request(request);
    convoy_status status = enter_group(group);
    if (unlikely(status != CONVOY_OK))
        return status;
    struct route route = {.member = group->member, .group = group, .address.tag = tag};
    status = route_by_rank(&route, to, false, "to");
    return status == CONVOY_OK ? send_tensor(&route, tensor, request)
                               : exit_member(route.member, status);
}

convoy_status convoy_group_recv(convoy_group *group, int from, convoy_tag tag,
                                const convoy_tensor *tensor, convoy_envelope *envelope,
                                convoy_request **request)
{
    clear_request(request);
    convoy_status status = enter_group(group);
    if (unlikely(status != CONVOY_OK))
        return status;
    struct route route = {.member = group->member, .group = group, .address.tag = tag};
    status = route_by_rank(&route, from, true, "from");
    return status == CONVOY_OK ? receive_tensor(&route, tensor, envelope, request)
                               : exit_member(route.member, status);
}

static convoy_status send_message(const struct route *route, const convoy_tensor *tensors,
                                  size_t count, const void *meta, size_t meta_size,
                                  convoy_request **request)
{
    if (route->address.tag == CONVOY_ANY_TAG)
        return fail_any_tag();
    if (meta_size > CONVOY_MAX_META)
        return fail(CONVOY_ERR_ARGUMENT, "argument `meta_size` is %zu, but the limit is %d bytes",
                    meta_size, CONVOY_MAX_META);
    if (!meta && meta_size > 0)
        return fail_null("meta");
    convoy_status status = check_tensor_count(tensors, count, "tensors");
    if (status != CONVOY_OK)
        return status;
    convoy_request *send = create_transfer(route, REQUEST_SEND, count);
    if (!send)
        return fail_memory();
    status = check_tensors(send, send->tensors, tensors, count, LAYOUT_READ, "tensors");
    if (status != CONVOY_OK)
        return refuse(send, status);
    preamble_write(&send->errand.transfer.preamble, tensors, count, meta, meta_size);
    return start_send(send, request);
}

convoy_status convoy_send_message(convoy_member *member, convoy_id to, convoy_tag tag,
                                  const convoy_tensor *tensors, size_t count, const void *meta,
                                  size_t meta_size, convoy_request **request)
{
    clear_request(request);
    convoy_status status = enter_member(member);
    if (status != CONVOY_OK)
        return status;
    struct route route = route_between_peers(member, tag);
    status = route_to(&route, to, "to");
    if (status == CONVOY_OK)
        status = send_message(&route, tensors, count, meta, meta_size, request);
    return exit_member(member, status);
}

static convoy_status probe(const struct route *route, int timeout_ms, convoy_message **message)
{
    convoy_request *request = create_transfer(route, REQUEST_PROBE, 0);
    if (!request)
        return fail_memory();
    request->errand.transfer.only_looks = false;
    request_start_errand(request);
    enum wait_result result = WAIT_TIMED_OUT;
    if (timeout_ms != 0)
        result =
            member_wait(route->member, request_has_ended, request, clock_deadline_ms(timeout_ms));
    else if (!request->done)
        member_poll_once(route->member);
    if (request->done) {
        *message = request->errand.transfer.message;
        return request_collect(request);
    }
    receive_forget(&request->errand.transfer);
    return refuse(request, result == WAIT_INTERRUPTED
                               ? fail(CONVOY_ERR_CANCELLED, "the probe was interrupted")
                               : fail(CONVOY_ERR_TIMEOUT, "no message within %d ms", timeout_ms));
}

convoy_status convoy_probe(convoy_member *member, convoy_id from, convoy_tag tag, int timeout_ms,
                           convoy_message **message)
{
    if (!message)
        return fail_null("message");
    *message = NULL;
    convoy_status status = enter_member(member);
    if (status != CONVOY_OK)
        return status;
    struct route route = route_between_peers(member, tag);
    status = route_from(&route, from);
    return exit_member(member, status == CONVOY_OK ? probe(&route, timeout_ms, message) : status);
}

convoy_status convoy_await_message(convoy_member *member, convoy_id from, convoy_tag tag,
                                   convoy_request **request)
{
    clear_request(request);
    convoy_status status = enter_member(member);
    if (status != CONVOY_OK)
        return status;
    struct route route = route_between_peers(member, tag);
    if ((status = route_from(&route, from)) != CONVOY_OK)
        return exit_member(member, status);
    convoy_request *look = create_transfer(&route, REQUEST_PROBE, 0);
    if (!look)
        return exit_member(member, fail_memory());
    look->errand.transfer.only_looks = true;
    request_start_errand(look);
    return exit_member(member, hand_out(look, request));
}

static convoy_status take_claimed(convoy_message *message, const convoy_tensor *tensors,
                                  size_t count, convoy_request **request)
{
    struct route route = {.member = peer_of(message->mailbox)->member,
                          .address = {message->mailbox, message->space, message->tag}};
    convoy_status status = check_tensor_count(tensors, count, "tensors");
    if (status != CONVOY_OK)
        return status;
    if (count != message->tensor_count)
        return fail_peer(CONVOY_ERR_MISMATCH, peer_of(message->mailbox)->id,
                         "argument `count` is %zu, but the message has %zu tensors", count,
                         message->tensor_count);
    convoy_request *receive = create_transfer(&route, REQUEST_RECEIVE, count);
    if (!receive) {
        message_discard(message);
        return fail_memory();
    }
    status = check_tensors(receive, receive->tensors, tensors, count, LAYOUT_WRITE, "tensors");
    struct fault fault;
    for (size_t i = 0; i < count && status == CONVOY_OK; i++)
        if (!message_fits(message, i, receive->tensors[i].dtype, receive->tensors[i].count, &fault))
            status = fault_raise(&fault);
    if (status != CONVOY_OK)
        return refuse(receive, status);
    request_take_claimed(receive, message);
    return hand_out(receive, request);
}

convoy_status convoy_message_recv(convoy_message *message, const convoy_tensor *tensors,
                                  size_t count, convoy_request **request)
{
    clear_request(request);
    if (!message)
        return fail_null("message");
    convoy_member *member = peer_of(message->mailbox)->member;
    convoy_status status = enter_member(member);
    if (status != CONVOY_OK)
        return status;
    return exit_member(member, take_claimed(message, tensors, count, request));
}

void convoy_message_discard(convoy_message *message)
{
    convoy_member *member = message ? peer_of(message->mailbox)->member : NULL;
    if (!member || enter_member(member) != CONVOY_OK)
        return;
    message_discard(message);
    member_unlock(member);
}

void convoy_message_unclaim(convoy_message *message)
{
    convoy_member *member = message ? peer_of(message->mailbox)->member : NULL;
    if (!member || enter_member(member) != CONVOY_OK)
        return;
    if (message_unclaim(message))
        absent_judge_message(member, message);
    requests_take_events(member);
    member_unlock(member);
}

/* A claimed message's description never changes, so these need no lock. */

convoy_envelope convoy_message_envelope(const convoy_message *message)
{
    return (convoy_envelope){.peer = message ? peer_of(message->mailbox)->id : CONVOY_ANY_PEER,
                             .tag = message ? message->tag : CONVOY_ANY_TAG,
                             .rank = CONVOY_ANY_RANK};
}

size_t convoy_message_count(const convoy_message *message)
{
    return message ? message->tensor_count : 0;
}

const void *convoy_message_meta(const convoy_message *message, size_t *size)
{
    if (size)
        *size = message ? message->meta_size : 0;
    return message ? preamble_meta(message) : NULL;
}

convoy_tensor convoy_message_tensor(const convoy_message *message, size_t index)
{
    int64_t count;
    return index < convoy_message_count(message) ? preamble_tensor(message, index, &count)
                                                 : (convoy_tensor){0};
}
