/* Sends, receives and probes: gives each its tensors as a payload, and takes its outcome. */
#include "member/request.h"

#include "reduce/reduce.h"
#include "shm/stores.h"

static struct cursor *cursor_of(struct payload *payload)
{
    return &container_of(payload, struct errand, payload)->cursor;
}

static void read_tensors(struct payload *payload, void *to, size_t size, struct stores *stores)
{
    struct cursor *cursor = cursor_of(payload);
    for (size_t done = 0, part, offset; done < size; done += part) {
        part = cursor_step(cursor, size - done, &offset);
        stores_read(stores, cursor->tensor, offset, part, (char *)to + done);
    }
}

static const char *look(struct payload *payload, size_t *size)
{
    struct cursor *cursor = cursor_of(payload);
    *size = cursor_settle(cursor, *size);
    return cursor->tensor->contiguous ? cursor->tensor->data + cursor->offset : NULL;
}

static void skip(struct payload *payload, size_t size)
{
    cursor_of(payload)->offset += size;
}

static void write_tensors(struct payload *payload, const void *from, size_t size)
{
    struct cursor *cursor = cursor_of(payload);
    for (size_t done = 0, part, offset; done < size; done += part) {
        part = cursor_step(cursor, size - done, &offset);
        const struct layout *tensor = cursor->tensor;
        if (tensor->contiguous && tensor->data + offset == (const char *)from + done)
            continue; /* it has landed there */
        if (tensor->contiguous)
            reduce_copy(tensor->data + offset, (const char *)from + done, part,
                        payload->size >= STREAMING_MIN_BYTES);
        else
            layout_write(tensor, offset, part, (const char *)from + done);
    }
}

static void rewind_tensors(struct payload *payload)
{
    *cursor_of(payload) =
        (struct cursor){container_of(payload, convoy_request, errand.payload)->tensors, 0};
}

static void give_payload(convoy_request *request)
{
    static const struct payload_methods methods = {.read = read_tensors,
                                                   .look = look,
                                                   .skip = skip,
                                                   .write = write_tensors,
                                                   .rewind = rewind_tensors};
    struct errand *errand = &request->errand;
    const struct layout *tensors = request->tensors;
    errand->payload =
        likely(request->tensor_count > 0)
            ? (struct payload){&methods, tensors->size, tensors->dtype, tensors->count}
            : (struct payload){.methods = &methods};
    for (size_t i = 1; i < request->tensor_count; i++)
        errand->payload.size += tensors[i].size;
    errand->cursor = (struct cursor){tensors, 0};
    errand->transfer.payload = request->kind == REQUEST_PROBE ? NULL : &errand->payload;
    if (unlikely(request->staging))
        staging_serve_transfer(request->staging, &errand->transfer, tensors, request->tensor_count);
}

void request_start_errand(convoy_request *request)
{
    convoy_member *member = request->member;
    give_payload(request);
    if (request->kind != REQUEST_SEND) {
        receive_start(&member->messages, &request->errand.transfer);
    } else {
        if (request->group)
            request->group->core.messages.sent++;
        send_start(&request->errand.transfer);
    }
    requests_take_events(member);
}

void request_take_claimed(convoy_request *request, convoy_message *message)
{
    give_payload(request);
    receive_claimed(&request->errand.transfer, message);
    requests_take_events(request->member);
}

OUT_OF_LINE static void take_failure(convoy_request *request)
{
    struct transfer *transfer = &request->errand.transfer;
    convoy_group *group = request->group;
    if (request->kind == REQUEST_SEND && group && transfer->address.space == group->message_space)
        group->core.messages.sent--;
    struct fault untold = {transfer->status, CONVOY_ANY_PEER, UNTOLD_FAULT};
    request_finish(request, transfer->fault ? transfer->fault : &untold);
    free(transfer->fault);
    transfer->fault = NULL;
}

static void count_transfer(const convoy_request *request)
{
    const struct transfer *transfer = &request->errand.transfer;
    convoy_group *group = request->group;
    if (request->kind == REQUEST_SEND) {
        group->tally.bytes_sent += request->errand.payload.size;
    } else if (request->kind == REQUEST_RECEIVE) {
        group->core.messages.received++;
        group->tally.bytes_received +=
            (size_t)transfer->count * dtype_size(transfer->payload->dtype);
    }
}

void requests_take_ended_transfers(convoy_member *member)
{
    for (struct transfer *transfer; (transfer = messages_next_ended(&member->messages));) {
        convoy_request *request = container_of(transfer, convoy_request, errand.transfer);
        if (request->errand.envelope && transfer->sender.mailbox)
            *request->errand.envelope =
                envelope_of(request->group, &transfer->sender, transfer->count);
        if (unlikely(transfer->status != CONVOY_OK)) {
            take_failure(request);
            continue;
        }
        if (request->group)
            count_transfer(request);
        request_finish(request, NULL);
    }
}
