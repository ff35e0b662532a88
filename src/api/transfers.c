/* Sends, receives and probes, between peers and within groups. */
#include "api/entry.h"

/* Whom a call is with, and under which name. */
struct route {
    convoy_member *member;
    convoy_group *group; /* NULL between peers */
    struct address address;
    bool leads_nowhere;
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

OUT_OF_LINE static convoy_status end_with_nobody(convoy_member *member, convoy_envelope *envelope,
                                                 convoy_request **request)
{
    if (envelope)
        *envelope = (convoy_envelope){CONVOY_NO_PEER, CONVOY_ANY_TAG, .rank = CONVOY_NO_RANK};
    if (!request)
        return CONVOY_OK;
    *request = create_transfer(&(struct route){.member = member}, REQUEST_RECEIVE, 0);
    if (!*request)
        return fail_memory();
    request_end_idly(*request);
    return CONVOY_OK;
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

ALWAYS_INLINE convoy_status end_without_request(const struct route *route, enum request_kind kind,
                                                size_t size)
{
    struct operation *operation = activity_note(&route->member->activity);
    operation->kind = kind;
    operation->group = route->group;
    operation->peer = container_of(route->address.mailbox, struct peer, mailbox);
    operation->tag = route->address.tag;
    if (route->group && kind == REQUEST_SEND) {
        route->group->core.messages.sent++;
        route->group->tally.bytes_sent += size;
    } else if (route->group) {
        route->group->core.messages.received++;
        route->group->tally.bytes_received += size;
    }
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
    if (unlikely(route->leads_nowhere))
        return exit_member(route->member, end_with_nobody(route->member, NULL, request));
    if (unlikely(route->address.tag == CONVOY_ANY_TAG))
        return exit_member(route->member, fail_any_tag());
    return needs_no_request(tensor, request, &vector) && route->address.space != SPACE_LAYERS &&
                   send_at_once(&route->address, &vector)
               ? end_without_request(route, REQUEST_SEND, vector.size)
               : exit_member(route->member, request_send(*route, tensor, request));
}

OUT_OF_LINE static convoy_status request_receive(struct route route, const convoy_tensor *tensor,
                                                 convoy_envelope *envelope,
                                                 convoy_request **request)
{
    convoy_request *receive = create_transfer(&route, REQUEST_RECEIVE, 1);
    if (unlikely(!receive))
        return fail_memory();
    convoy_tensor plain;
    if (unlikely(tensor && tensor->at_most)) {
        plain = *tensor;
        plain.at_most = false;
        tensor = &plain;
        receive->errand.transfer.at_most = true;
    }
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
    if (unlikely(route->leads_nowhere))
        return exit_member(route->member, end_with_nobody(route->member, envelope, request));
    if (!sender.mailbox || !needs_no_request(tensor, request, &vector) ||
        !receive_at_once(&sender, &vector, member_dwell(route->member, LOOKS_AT_A_LINK)))
        return exit_member(route->member, request_receive(*route, tensor, envelope, request));
    if (envelope)
        *envelope = envelope_of(route->group, &sender, vector.count);
    return end_without_request(route, REQUEST_RECEIVE, vector.size);
}

static inline convoy_status route_to(struct route *route, convoy_id id, const char *argument)
{
    struct peer *peer;
    if (unlikely(id != route->member->peers.last_used->id && id == CONVOY_NO_PEER)) {
        route->leads_nowhere = true;
        return CONVOY_OK;
    }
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
    route->leads_nowhere = unlikely(rank < 0) && is_no_rank(route->member, rank);
    if (status != CONVOY_OK || route->leads_nowhere ||
        (may_be_any && is_any_rank(route->member, rank)))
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
    if (route->leads_nowhere)
        return end_with_nobody(route->member, NULL, request);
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
    if (route->leads_nowhere)
        return CONVOY_OK;
    convoy_request *request = create_transfer(route, REQUEST_PROBE, 0);
    if (!request)
        return fail_memory();
    request->errand.transfer.only_looks = false;
    request_start_errand(request);
    enum wait_result result = WAIT_TIMED_OUT;
    if (timeout_ms != 0)
        result = request_await_until(request, clock_deadline_ms(timeout_ms));
    else if (!request->done)
        member_poll_once(route->member);
    if (request->done) {
        *message = request->errand.transfer.message;
        if (*message)
            (*message)->rank =
                route->group ? group_rank_of(&route->group->core, peer_of((*message)->mailbox)->id)
                             : CONVOY_ANY_RANK;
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

convoy_status convoy_group_probe(convoy_group *group, int from, convoy_tag tag, int timeout_ms,
                                 convoy_message **message)
{
    if (!message)
        return fail_null("message");
    *message = NULL;
    convoy_status status = enter_group(group);
    if (status != CONVOY_OK)
        return status;
    struct route route = {.member = group->member, .group = group, .address.tag = tag};
    status = route_by_rank(&route, from, true, "from");
    return exit_member(route.member,
                       status == CONVOY_OK ? probe(&route, timeout_ms, message) : status);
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
    if (route.leads_nowhere)
        return exit_member(member, end_with_nobody(member, NULL, request));
    convoy_request *look = create_transfer(&route, REQUEST_PROBE, 0);
    if (!look)
        return exit_member(member, fail_memory());
    look->errand.transfer.only_looks = true;
    request_start_errand(look);
    return exit_member(member, hand_out(look, request));
}
