/* The life of a request, and the walk through its tensors. */
#include "engine/request.h"

#include "engine/groups.h"
#include "engine/receipts.h"
#include "engine/staging.h"
#include "engine/transfer.h"
#include "reduce/reduce.h"

#include <stdlib.h>
#include <string.h>

convoy_request *request_allocate(size_t tensor_count)
{
    convoy_request *request = malloc(sizeof *request);
    if (!request)
        return NULL;
    request->error = NULL;
    request->staging = NULL;
    request->starts = NULL;
    request->tensors = tensor_count > COUNT_OF(request->few)
                           ? reallocarray(NULL, tensor_count, sizeof *request->tensors)
                           : request->few;
    if (request->tensors)
        return request;
    free(request);
    return NULL;
}

void request_finish_unusually(convoy_request *request, const struct fault *fault)
{
    if (request->staging) {
        staging_finish(request->staging, fault);
        return;
    }
    request_end(request, fault->status);
    request->member->failures++;
    request->error_peer = fault->peer;
    request->error = strdup(fault->text);
}

void request_free_extras(convoy_request *request)
{
    if (request->staging)
        staging_free(request->staging);
    if (request->kind == REQUEST_SEND)
        writer_free(&request->transfer.preamble);
    if (request->tensors != request->few)
        free(request->tensors);
    free(request->error);
    free(request->starts);
    request->staging = NULL;
    request->tensors = request->few;
    request->error = NULL;
    request->starts = NULL;
}

void request_free_all(convoy_member *member)
{
    list_each_safe (convoy_request, request, &member->requests, node)
        request_free(request);
    for (convoy_request *request; (request = member->spare_request); free(request))
        member->spare_request = request->next_spare;
}

void request_raise(const convoy_request *request)
{
    error_record(request->error_peer, "%s",
                 request->error ? request->error
                                : "the operation failed, and no memory was left to say why");
    if (request->status == CONVOY_ERR_PEER_LOST || request->status == CONVOY_ERR_UNREACHABLE)
        receipts_excuse(request->member, request->error_peer);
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
