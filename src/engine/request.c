/* The life of a request, and the walk through its tensors. */
#include "engine/request.h"

#include "engine/groups.h"
#include "engine/receipts.h"
#include "engine/staging.h"
#include "engine/transfer.h"
#include "reduce/reduce.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_SPARE_REQUESTS = 256 };

convoy_request *request_create(convoy_member *member, enum request_kind kind, size_t tensor_count)
{
    convoy_request *request = list_first(&member->spare_requests, convoy_request, node);
    if (likely(request)) {
        list_remove(&request->node);
        member->spare_count--;
    } else if (!(request = malloc(sizeof *request))) {
        return NULL;
    }
    request->tensors = request->few;
    if (unlikely(tensor_count > COUNT_OF(request->few)) &&
        !(request->tensors = reallocarray(NULL, tensor_count, sizeof *request->tensors))) {
        free(request);
        return NULL;
    }
    request->member = member;
    request->kind = kind;
    request->done = false;
    request->error = NULL;
    request->group = NULL;
    request->staging = NULL;
    request->tensor_count = tensor_count;
    request->starts = NULL;
    if (kind != REQUEST_COLLECTIVE) {
        struct transfer *transfer = &request->transfer;
        queue_item_init(&transfer->item);
        transfer->preamble = (struct writer){0};
        transfer->lender.mark = 0;
        transfer->message = NULL;
        transfer->envelope = NULL;
        transfer->from_claim = false;
        transfer->cancelled = false;
        transfer->doomed = 0;
    }
    list_append(&member->requests, &request->node);
    member->running++;
    return request;
}

void request_finish(convoy_request *request, const struct fault *fault)
{
    if (unlikely(request->staging)) {
        staging_finish(request->staging, fault);
        return;
    }
    request->done = true;
    request->member->running--;
    activity_note(&request->member->activity, operation_of(request));
    request->status = fault ? fault->status : CONVOY_OK;
    if (unlikely(fault)) {
        request->error_peer = fault->peer;
        request->error = strdup(fault->text);
    }
}

void request_free(convoy_request *request)
{
    convoy_member *member = request->member;
    member->running -= !request->done;
    if (unlikely(request->staging))
        staging_free(request->staging);
    if (unlikely(request->kind == REQUEST_SEND && request->transfer.preamble.data))
        writer_free(&request->transfer.preamble);
    if (unlikely(request->tensors != request->few))
        free(request->tensors);
    if (unlikely(request->error || request->starts)) {
        free(request->error);
        free(request->starts);
    }
    list_remove(&request->node);
    if (unlikely(member->spare_count == MAX_SPARE_REQUESTS)) {
        free(request);
        return;
    }
    list_append(member->spare_requests.next, &request->node); /* first: it is still in the cache */
    member->spare_count++;
}

void request_free_all(convoy_member *member)
{
    list_each_safe (convoy_request, request, &member->requests, node)
        request_free(request);
    list_each_safe (convoy_request, request, &member->spare_requests, node)
        free(request);
}

static void record_failure(const convoy_request *request)
{
    error_record(request->error_peer, "%s",
                 request->error ? request->error
                                : "the operation failed, and no memory was left to say why");
    if (request->status == CONVOY_ERR_PEER_LOST || request->status == CONVOY_ERR_UNREACHABLE)
        receipts_excuse(request->member, request->error_peer);
}

convoy_status request_collect(convoy_request *request)
{
    convoy_status status = request->status;
    if (unlikely(status != CONVOY_OK))
        record_failure(request);
    request_free(request);
    return status;
}

bool request_has_ended(const void *request)
{
    return ((const convoy_request *)request)->done;
}

void request_await(convoy_request *request)
{
    while (!request->done)
        if (member_wait(request->member, request_has_ended, request, NEVER) == WAIT_INTERRUPTED)
            request_cancel(request);
}

convoy_status request_wait(convoy_request *request)
{
    request_await(request);
    return request_collect(request);
}

void request_cancel(convoy_request *request)
{
    if (request->done || (request->staging && request->staging->ending))
        return;
    if (request->kind == REQUEST_COLLECTIVE)
        group_cancel(&request->group->core, &request->collective);
    else if (request->kind == REQUEST_SEND)
        send_cancel(request);
    else
        receive_cancel(request);
}

void cursor_init(struct cursor *cursor, const convoy_request *request)
{
    *cursor = (struct cursor){.tensor = request->tensors};
    for (size_t i = 0; i < request->tensor_count; i++)
        cursor->left += request->tensors[i].size;
}

/* Moves on to a tensor that has bytes left, and returns how many of `size` it has. */
static size_t cursor_settle(struct cursor *cursor, size_t size)
{
    while (cursor->offset == cursor->tensor->size) {
        cursor->tensor++;
        cursor->offset = 0;
    }
    return MIN(size, cursor->tensor->size - cursor->offset);
}

const char *cursor_look(struct cursor *cursor, size_t *size)
{
    *size = cursor_settle(cursor, *size);
    return cursor->tensor->contiguous ? cursor->tensor->data + cursor->offset : NULL;
}

size_t cursor_step(struct cursor *cursor, size_t size, size_t *offset)
{
    size = cursor_settle(cursor, size);
    *offset = cursor->offset;
    cursor->offset += size;
    cursor->left -= size;
    return size;
}

void cursor_read(struct cursor *cursor, void *to, size_t size, struct stores *stores)
{
    for (size_t done = 0, part, offset; done < size; done += part) {
        part = cursor_step(cursor, size - done, &offset);
        stores_read(stores, cursor->tensor, offset, part, (char *)to + done);
    }
}

void cursor_write(struct cursor *cursor, const void *from, size_t size)
{
    for (size_t done = 0, part, offset; done < size; done += part) {
        part = cursor_step(cursor, size - done, &offset);
        const struct layout *tensor = cursor->tensor;
        if (tensor->contiguous)
            reduce_copy(tensor->data + offset, (const char *)from + done, part,
                        tensor->size >= STREAMING_MIN_BYTES);
        else
            layout_write(tensor, offset, part, (const char *)from + done);
    }
}
