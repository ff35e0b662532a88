/* The life of a request. */
#include "member/request.h"

#include <stdlib.h>
#include <string.h>

convoy_request *request_allocate(size_t tensor_count)
{
    convoy_request *request = malloc(sizeof *request);
    if (!request)
        return NULL;
    request->is_listed = false;
    request->error = NULL;
    request->staging = NULL;
    request->notice = NULL;
    request->starts = NULL;
    request->parts = NULL;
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
        requests_take_gpu_events(request->member);
        return;
    }
    request_end(request, fault->status);
    request->member->requests.failures++;
    request->error_peer = fault->peer;
    request->error = strdup(fault->text);
}

void requests_take_gpu_events(convoy_member *member)
{
    for (struct staging_event event; gpus_next_event(&member->gpus, &event);) {
        convoy_request *request = event.owner;
        staging_free(request->staging);
        request->staging = NULL;
        if (request->kind == REQUEST_COLLECTIVE)
            request->collective.executor = NULL;
        else
            request->errand.transfer.payload = &request->errand.payload;
        if (event.is_final)
            request_finish(request, event.fault.status == CONVOY_OK ? NULL : &event.fault);
    }
}

void request_free_extras(convoy_request *request)
{
    if (request->staging)
        staging_free(request->staging);
    if (request->kind == REQUEST_SEND)
        writer_free(&request->errand.transfer.preamble);
    if (request->tensors != request->few)
        free(request->tensors);
    free(request->error);
    free(request->starts);
    free(request->parts);
    request->staging = NULL;
    request->tensors = request->few;
    request->error = NULL;
    request->starts = NULL;
    request->parts = NULL;
}

void request_free_all(convoy_member *member)
{
    list_each_safe (convoy_request, request, &member->requests.all, node) {
        if (request->notice)
            notices_give(request);
        request_free(request);
    }
    notices_destroy(member);
    for (convoy_request *request; (request = member->requests.spare); free(request))
        member->requests.spare = request->next_spare;
}

void request_raise(const convoy_request *request)
{
    error_record(request->error_peer, "%s", request->error ? request->error : UNTOLD_FAULT);
    if ((request->status == CONVOY_ERR_PEER_LOST || request->status == CONVOY_ERR_UNREACHABLE) &&
        !request_is_layers(request))
        peer_excuse(request->member, request->error_peer);
}

static bool request_has_ended(const void *request)
{
    return ((const convoy_request *)request)->done;
}

enum wait_result request_await_until(convoy_request *request, int64_t deadline)
{
    struct interest interest = {.requests = &request, .count = 1};
    return member_wait_with(request->member, &interest, request_has_ended, request, deadline);
}

void request_await(convoy_request *request)
{
    while (!request->done)
        if (request_await_until(request, NEVER) == WAIT_INTERRUPTED)
            request_cancel(request);
}

/* Its conditions are asked after every poll, so they do not go over all requests each time. */
struct batch {
    struct interest left; /* from the first that is not known to have ended */
    convoy_request *const *requests;
    size_t count;
    const convoy_member *member;
    unsigned failures; /* the member's count, when none was this batch's */
    convoy_request *failed;
};

static bool all_have_ended(const void *argument)
{
    struct interest *left = &((struct batch *)argument)->left;
    for (; left->count > 0 && (!*left->requests || (*left->requests)->done); left->count--)
        left->requests++;
    return left->count == 0;
}

static bool find_failure(struct batch *batch)
{
    if (likely(batch->failures == batch->member->requests.failures))
        return batch->failed;
    batch->failures = batch->member->requests.failures;
    for (size_t i = 0; i < batch->count && !batch->failed; i++) {
        convoy_request *request = batch->requests[i];
        if (request && request->done && request->status != CONVOY_OK)
            batch->failed = request;
    }
    return batch->failed;
}

static bool is_decided(const void *batch)
{
    return find_failure((struct batch *)batch) || all_have_ended(batch);
}

convoy_status requests_wait_all(convoy_member *member, convoy_request **requests, size_t count)
{
    /* Some may have failed before, unless nothing ever has. */
    struct batch batch = {{requests, count, .needs_all = true}, requests, count, member, 0, NULL};
    member_wait_with(member, &batch.left, is_decided, &batch, NEVER);
    for (size_t i = 0; !all_have_ended(&batch) && i < count; i++)
        if (requests[i])
            request_cancel(requests[i]);
    while (!all_have_ended(&batch))
        member_wait_with(member, &batch.left, all_have_ended, &batch, NEVER);
    convoy_status status = find_failure(&batch) ? batch.failed->status : CONVOY_OK;
    if (batch.failed)
        request_raise(batch.failed);
    for (size_t i = 0; i < count; i++) {
        if (requests[i])
            request_free(requests[i]);
        requests[i] = NULL;
    }
    return status;
}

void request_cancel(convoy_request *request)
{
    if (request->done || (request->staging && staging_is_finishing(request->staging)))
        return;
    if (request->kind == REQUEST_COLLECTIVE)
        group_cancel(&request->group->core, &request->collective);
    else if (request->kind == REQUEST_SEND)
        send_cancel(&request->errand.transfer);
    else if (request->kind == REQUEST_FIND)
        roles_cancel(request);
    else
        receive_cancel(&request->errand.transfer);
    requests_take_events(request->member);
}
