/* The life of a request's GPU side, from finding its tensors to waiting out its work. */
#include "engine/staging.h"

#include "base/text.h"
#include "device/locate.h"
#include "engine/transfer.h"

#include <stdlib.h>
#include <string.h>

static convoy_status attach(convoy_request *request, const char *argument)
{
    convoy_member *member = request->member;
    struct fault fault;
    if (!member->devices && !(member->devices = devices_create(&fault)))
        return fail(fault.status, "argument `%s` is in CUDA memory, but %s", argument, fault.text);
    struct staging *staging = list_first(&member->spare_stagings, struct staging, node);
    if (staging)
        list_remove(&staging->node);
    else if (!(staging = malloc(sizeof *staging)))
        return fail_memory();
    memset(staging, 0, sizeof *staging);
    staging->request = request;
    staging->work.devices = member->devices;
    staging->work.lane = request->kind == REQUEST_SEND ? LANE_OUT : LANE_IN;
    list_append(&member->stagings, &staging->node);
    request->staging = staging;
    if (request->kind == REQUEST_COLLECTIVE) {
        staging->offload.work = &staging->work;
        request->collective.offload = &staging->offload;
    }
    return CONVOY_OK;
}

static convoy_status refuse_pageable(const convoy_tensor *tensor, const char *argument)
{
    if (!cuda_is_loaded())
        return fail(CONVOY_ERR_UNSUPPORTED,
                    "argument `%s` claims to be in CUDA memory, but this process has loaded no "
                    "CUDA driver",
                    argument);
    return fail(CONVOY_ERR_ARGUMENT,
                "argument `%s` claims to be in CUDA memory, but CUDA does not know %p", argument,
                tensor->data);
}

convoy_status staging_add(convoy_request *request, struct layout *layout,
                          const convoy_tensor *tensor, const char *argument)
{
    int ordinal = 0;
    if (layout->size == 0)
        return CONVOY_OK;
    enum memory_kind kind = locate(layout->data, &ordinal);
    if (kind == MEMORY_PAGEABLE)
        return tensor->memory == CONVOY_MEMORY_CUDA ? refuse_pageable(tensor, argument) : CONVOY_OK;
    convoy_status status = request->staging ? CONVOY_OK : attach(request, argument);
    if (!request->staging) /* pinned memory works without the module, if not its stream */
        return status == CONVOY_ERR_UNSUPPORTED && kind == MEMORY_PINNED ? CONVOY_OK : status;

    struct staging *staging = request->staging;
    struct work *work = &staging->work;
    int gpu = ordinal + 1;
    if (kind == MEMORY_DEVICE && devices_open(work->devices, gpu, &work->fault)) {
        layout->gpu = (uint8_t)gpu;
        staging->gpu = gpu;
    }
    if (!work_failed(work))
        work_fence_stream(work, &staging->streams, gpu, tensor->stream);
    if (work_failed(work))
        return fail(work->fault.status, "argument `%s`: %s", argument, work->fault.text);
    return CONVOY_OK;
}

void staging_wake(struct staging *staging)
{
    if (list_empty(&staging->node))
        list_append(&staging->request->member->stagings, &staging->node);
}

void pipeline_restart(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    for (struct piece *piece = pipeline->pieces; piece < pipeline->pieces + PIECES; piece++) {
        fence_merge(&staging->leftover, &piece->fence);
    }
    pipeline->begun = pipeline->ready = pipeline->ended = pipeline->used = 0;
    cursor_init(&pipeline->cursor, staging->request);
    cursor_init(&staging->request->transfer.cursor, staging->request);
}

char *pipeline_memory(struct staging *staging, size_t number)
{
    struct work *work = &staging->work;
    if (!staging->pinned && !work_failed(work)) {
        struct cursor whole;
        cursor_init(&whole, staging->request);
        int gpu = 1;
        while (!work->devices->gpus[gpu].context)
            gpu++;
        staging->pinned =
            block_take(work->devices, gpu, MIN(whole.left, PIECES * PINNED_PIECE), &work->fault);
    }
    return staging->pinned ? staging->pinned->memory + number % PIECES * PINNED_PIECE : NULL;
}

void pipeline_copy(struct staging *staging, struct piece *piece, char *packed,
                   enum layout_access access)
{
    struct cursor *cursor = &staging->pipeline.cursor;
    for (size_t done = 0, part, offset; done < piece->size; done += part) {
        part = cursor_step(cursor, piece->size - done, &offset);
        work_copy(&staging->work, cursor->tensor, offset, part, packed + done, access);
    }
    work_fence(&staging->work, &piece->fence);
    staging_wake(staging);
}

const char *staging_way(void)
{
    return devices_have_module() ? "through pinned host memory"
                                 : "not at all: this build has no CUDA support";
}

static void abandon_work(struct staging *staging)
{
    work_forget(&staging->work, &staging->streams);
    if (staging->request->kind != REQUEST_COLLECTIVE)
        pipeline_restart(staging);
    else if (staging->offload.block)
        staging->pinned = offload_abandon(&staging->offload, &staging->leftover);
}

void staging_free(struct staging *staging)
{
    convoy_request *request = staging->request;
    abandon_work(staging);
    work_forget(&staging->work, &staging->leftover);
    block_give_back(staging->work.devices, staging->pinned);
    list_remove(&staging->node);
    list_append(&request->member->spare_stagings, &staging->node);
    request->staging = NULL;
    if (request->kind == REQUEST_COLLECTIVE)
        request->collective.offload = NULL;
}

static bool is_unpacking(const struct staging *staging)
{
    return staging->request->kind == REQUEST_RECEIVE &&
           staging->pipeline.ended < staging->pipeline.begun && !work_failed(&staging->work);
}

static bool try_to_end(struct staging *staging)
{
    convoy_request *request = staging->request;
    if (is_unpacking(staging))
        return false;
    abandon_work(staging);
    if (!work_passed(&staging->work, &staging->leftover))
        return false;
    struct fault fault = staging->work.fault;
    staging_free(staging);
    request_finish(request, fault.status == CONVOY_OK ? NULL : &fault);
    return true;
}

void staging_finish(struct staging *staging, const struct fault *fault)
{
    if (staging->ending)
        return;
    staging->ending = true;
    if (fault)
        staging->work.fault = *fault;
    staging_wake(staging);
    try_to_end(staging);
}

/* Returns whether it did anything. The staging may be gone then. */
static bool advance(struct staging *staging)
{
    convoy_request *request = staging->request;
    bool passed = !staging->streams_passed && work_passed(&staging->work, &staging->streams);
    staging->streams_passed |= passed;
    if (staging->ending) {
        bool moved = is_unpacking(staging) && staged_receive_advance(staging);
        return try_to_end(staging) || moved;
    }
    if (!staging->streams_passed)
        return false;
    if (passed && request->kind == REQUEST_RECEIVE && request->transfer.message &&
        request->transfer.message->unpulled)
        staged_receive_pull(staging);
    /* Once their streams are through with them, pinned tensors are like any on the host. */
    if (!staging->gpu && !staging->pinned && !work_failed(&staging->work)) {
        staging_free(staging);
        return true;
    }

    list_remove(&staging->node);
    if (request->kind == REQUEST_SEND)
        return staged_send_advance(staging) || passed;
    if (request->kind == REQUEST_RECEIVE)
        return staged_receive_advance(staging) || passed;
    staging->offload.gpu = staging->gpu;
    staging->offload.ready = true;
    return passed;
}

bool staging_poll(convoy_member *member)
{
    struct list due;
    bool moved = false;
    list_init(&due);
    list_splice(&due, &member->stagings);
    for (struct staging *staging; (staging = list_first(&due, struct staging, node));) {
        list_remove(&staging->node);
        staging_wake(staging);
        moved |= advance(staging);
    }
    return moved;
}

void staging_destroy(convoy_member *member)
{
    list_each_safe (struct staging, staging, &member->spare_stagings, node)
        free(staging);
    if (member->devices)
        devices_destroy(member->devices);
}
