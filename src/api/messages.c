/* What is done with a message that a probe has claimed. */
#include "api/entry.h"

static convoy_status take_claimed(convoy_message *message, const convoy_tensor *tensors,
                                  size_t count, convoy_request **request)
{
    convoy_member *member = peer_of(message->mailbox)->member;
    convoy_group *group = groups_find_by_messages(member, message->space);
    if (message->space >= SPACE_GROUPS && !group) {
        message_decline(message, groups_has_quit(member, message->space));
        return fail(CONVOY_ERR_CANCELLED, "the message's group has changed, or was given up");
    }
    convoy_status status = check_tensor_count(tensors, count, "tensors");
    if (status != CONVOY_OK)
        return status;
    if (count != message->tensor_count)
        return fail_peer(CONVOY_ERR_MISMATCH, peer_of(message->mailbox)->id,
                         "argument `count` is %zu, but the message has %zu tensors", count,
                         message->tensor_count);
    convoy_request *receive = request_create(member, REQUEST_RECEIVE, count);
    if (!receive) {
        message_discard(message);
        return fail_memory();
    }
    receive->group = group;
    receive->errand.transfer.address =
        (struct address){message->mailbox, message->space, message->tag};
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
    convoy_group *group = groups_find_by_messages(member, message->space);
    if (group && !message->withdrawn)
        group->core.messages.received++;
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
    if (!message)
        return (convoy_envelope){CONVOY_ANY_PEER, CONVOY_ANY_TAG, .rank = CONVOY_ANY_RANK};
    return (convoy_envelope){peer_of(message->mailbox)->id, message->tag, message->rank,
                             .count = message->count};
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
