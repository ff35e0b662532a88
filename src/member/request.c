/* The life of a request. */
#include "member/request.h"

#include <stdlib.h>
#include <string.h>

convoy_request *request_allocate(size_t tensor_count)
{
    convoy_request *request = malloc(sizeof *request);
    if (!request)
        return NULL;
    request->error = NULL;
    request->staging = NULL;
    request->notice = NULL;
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
    request->staging = NULL;
    request->tensors = request->few;
    request->error = NULL;
    request->starts = NULL;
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
