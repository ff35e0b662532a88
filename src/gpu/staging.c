/* The life of a staging, from finding its tensors to waiting out its work. */
#include "gpu/internal.h"

#include "base/text.h"
#include "gpu/locate.h"

#include <stdlib.h>
#include <string.h>

void gpus_init(struct gpus *gpus, const struct settings *settings, const convoy_id *self)
{
    gpus->settings = settings;
    gpus->self = self;
    list_init(&gpus->busy);
    list_init(&gpus->ended);
    list_init(&gpus->spares);
}

void gpus_tend(struct gpus *gpus, bool (*is_live)(struct gpus *gpus, convoy_id id), int64_t now)
{
    if (gpus->devices)
        list_each_safe (struct view, view, &gpus->devices->views, node)
            view_tend(view, is_live(gpus, view->key.owner), now);
}

void gpus_end_space(struct gpus *gpus, uint64_t space)
{
    if (gpus->devices)
        delegates_end_space(gpus->devices, space);
}

void gpus_drain(struct gpus *gpus)
{
    if (gpus->devices)
        devices_drain(gpus->devices);
}

void gpus_destroy(struct gpus *gpus)
{
    list_each_safe (struct staging, staging, &gpus->spares, node)
        free(staging);
    if (!gpus->devices)
        return;
    delegates_destroy(gpus->devices);
    directs_destroy(gpus->devices);
    views_destroy(gpus->devices);
    windows_destroy(gpus->devices);
    devices_destroy(gpus->devices);
}

bool gpus_are_awaited(const struct gpus *gpus)
{
    return gpus->devices && gpus->devices->silent_waits > 0;
}

void gpus_describe_way(const struct gpus *gpus, convoy_id peer, bool is_near, char *text,
                       size_t size)
{
    static const char staged[] = "through pinned host memory";
    const struct devices *devices = gpus->devices;
    if (!devices_have_module())
        text_copy(text, size, "not at all: this build has no CUDA support");
    else if (!is_near || gpus->settings->gpu_mode == GPU_STAGING)
        text_copy(text, size, staged);
    else if (devices && devices->obstacle.status != CONVOY_OK &&
             (devices->obstacle.peer == CONVOY_ANY_PEER || !views_reach(devices, peer)))
        text_format(text, size, "through the host: %s", devices->obstacle.text);
    else
        text_copy(text, size, "through device windows");
    if (devices && !is_near && direct_is_used(devices))
        text_append(text, size, "; large collectives by GPUDirect");
    if (devices && delegates_serve(devices))
        text_append(text, size, "; large collectives by NCCL");
}

/* NULL, with *status set, if it fails. */
static struct staging *create(struct gpus *gpus, const char *argument, convoy_status *status)
{
    struct fault fault;
    if (!gpus->devices && !(gpus->devices = devices_create(gpus->settings, *gpus->self, &fault))) {
        *status =
            fail(fault.status, "argument `%s` is in CUDA memory, but %s", argument, fault.text);
        return NULL;
    }
    struct staging *staging = list_first(&gpus->spares, struct staging, node);
    if (staging) {
        list_remove(&staging->node);
    } else if (!(staging = malloc(sizeof *staging))) {
        *status = fail_memory();
        return NULL;
    }
    memset(staging, 0, sizeof *staging);
    list_init(&staging->node);
    list_init(&staging->work.blocks);
    staging->gpus = gpus;
    staging->work.devices = gpus->devices;
    return staging;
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

convoy_status staging_add(struct gpus *gpus, struct staging **to, void *owner, bool sends,
                          struct layout *layout, const convoy_tensor *tensor, const char *argument)
{
    int ordinal = 0;
    if (layout->size == 0)
        return CONVOY_OK;
    enum memory_kind kind = locate(layout->data, &ordinal);
    if (kind == MEMORY_PAGEABLE)
        return tensor->memory == CONVOY_MEMORY_CUDA ? refuse_pageable(tensor, argument) : CONVOY_OK;
    convoy_status status = CONVOY_OK;
    struct staging *staging = *to = *to ? *to : create(gpus, argument, &status);
    if (!staging) /* pinned memory works without the module, if not its stream */
        return status == CONVOY_ERR_UNSUPPORTED && kind == MEMORY_PINNED ? CONVOY_OK : status;

    struct work *work = &staging->work;
    int gpu = ordinal + 1;
    staging->owner = owner;
    work->lane = sends ? LANE_OUT : LANE_IN;
    int stream_gpu =
        work_fence_stream(work, &staging->streams, gpu, kind != MEMORY_DEVICE, tensor->stream);
    gpu = kind == MEMORY_DEVICE ? gpu : stream_gpu;
    if (kind != MEMORY_PINNED && !work_failed(work) &&
        devices_open(work->devices, gpu, &work->fault))
        work->gpu = layout->gpu = (uint8_t)gpu;
    if (work_failed(work))
        return fail(work->fault.status, "argument `%s`: %s", argument, work->fault.text);
    return CONVOY_OK;
}

static bool is_source(const struct staging *staging)
{
    return staging->work.lane == LANE_OUT;
}

static bool are_on(int gpu, const struct layout *tensors, size_t count)
{
    for (size_t i = 0; tensors && i < count; i++)
        if (tensors[i].size > 0 && tensors[i].gpu != gpu)
            return false;
    return gpu;
}

void staging_serve_transfer(struct staging *staging, struct transfer *transfer,
                            const struct layout *tensors, size_t count)
{
    struct pipeline *pipeline = &staging->pipeline;
    staging->work.is_on_one = are_on(staging->work.gpu, tensors, count);
    staging->transfer = transfer;
    pipeline->tensors = tensors;
    pipeline->payload = *transfer->payload;
    pipeline->payload.methods = is_source(staging) ? &source_methods : &sink_methods;
    transfer->payload = &pipeline->payload;
    pipeline_rewind(transfer->payload);
    staging_wake(staging);
}

void staging_serve_collective(struct staging *staging, struct collective *collective,
                              uint64_t space)
{
    struct work *work = &staging->work;
    work->is_on_one = are_on(work->gpu, collective->inputs, collective->tensor_count) &&
                      are_on(work->gpu, collective->outputs, collective->tensor_count);
    offload_init(&staging->offload, work, space);
    collective->executor = &staging->offload.executor;
    staging_wake(staging);
}

void staging_wake(struct staging *staging)
{
    if (list_empty(&staging->node))
        list_append(&staging->gpus->busy, &staging->node);
}

void pipeline_rewind(struct payload *payload)
{
    struct staging *staging = staging_of(payload);
    struct pipeline *pipeline = &staging->pipeline;
    for (struct piece *piece = pipeline->pieces; piece < pipeline->pieces + PIECES; piece++)
        fence_merge(&staging->leftover, &piece->fence);
    pipeline->begun = pipeline->ready = pipeline->ended = pipeline->returned = pipeline->used = 0;
    pipeline->view = NULL;
    pipeline->was_revoked = false;
    pipeline->cursor = (struct cursor){pipeline->tensors, 0};
    pipeline->left = payload->size;
}

char *pipeline_memory(struct staging *staging, size_t number)
{
    struct pipeline *pipeline = &staging->pipeline;
    /* A sink that has shrunk may yet get a larger message, if this one is withdrawn. */
    size_t most = MAX(pipeline->payload.size, pipeline->tensors->size);
    if (!pipeline->pinned.memory)
        pipeline->pinned = work_pin(&staging->work, MIN(most, PIECES * PINNED_PIECE));
    return pipeline->pinned.memory ? pipeline->pinned.memory + number % PIECES * PINNED_PIECE
                                   : NULL;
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

static void abandon_work(struct staging *staging)
{
    work_forget(&staging->work, &staging->streams);
    pipeline_rewind(&staging->pipeline.payload);
    if (staging->offload.work)
        offload_abandon(&staging->offload, &staging->leftover);
}

void staging_free(struct staging *staging)
{
    abandon_work(staging);
    delegation_await_end(&staging->offload.delegation);
    work_forget(&staging->work, &staging->leftover);
    work_release(&staging->work);
    list_move(&staging->gpus->spares, &staging->node);
}

bool gpus_next_event(struct gpus *gpus, struct staging_event *event)
{
    struct staging *staging = list_first(&gpus->ended, struct staging, node);
    if (!staging)
        return false;
    list_remove(&staging->node);
    event->owner = staging->owner;
    event->is_final = staging->finishing;
    event->fault.status = CONVOY_OK;
    if (work_failed(&staging->work))
        event->fault = staging->work.fault;
    return true;
}

static bool is_unpacking(const struct staging *staging)
{
    return !is_source(staging) && staging->pipeline.ended < staging->pipeline.begun &&
           !work_failed(&staging->work);
}

static bool try_to_end(struct staging *staging)
{
    if (is_unpacking(staging))
        return false;
    abandon_work(staging);
    if (!work_passed(&staging->work, &staging->leftover) ||
        !delegation_has_ended(&staging->offload.delegation))
        return false;
    list_move(&staging->gpus->ended, &staging->node);
    return true;
}

void staging_finish(struct staging *staging, const struct fault *fault)
{
    if (staging->finishing)
        return;
    staging->finishing = true;
    if (fault)
        staging->work.fault = *fault;
    list_move(&staging->gpus->busy, &staging->node);
    try_to_end(staging);
}

bool staging_is_finishing(const struct staging *staging)
{
    return staging->finishing;
}

/* Returns whether it did anything. */
static bool advance(struct staging *staging)
{
    bool passed = !staging->streams_passed && work_passed(&staging->work, &staging->streams);
    staging->streams_passed |= passed;
    if (staging->finishing) {
        bool moved = is_unpacking(staging) && sink_unpack(staging);
        return try_to_end(staging) || moved;
    }
    if (!staging->streams_passed)
        return false;
    if (!staging->work.gpu && !staging->pipeline.pinned.memory && !work_failed(&staging->work)) {
        if (staging->transfer && !is_source(staging))
            receive_resume(staging->transfer);
        list_move(&staging->gpus->ended, &staging->node);
        return true;
    }

    list_remove(&staging->node);
    if (staging->transfer)
        return (is_source(staging) ? source_advance(staging) : sink_advance(staging)) || passed;
    staging->offload.ready = true;
    return passed;
}

bool gpus_poll(struct gpus *gpus)
{
    struct list due;
    bool moved = false;
    list_init(&due);
    list_splice(&due, &gpus->busy);
    for (struct staging *staging; (staging = list_first(&due, struct staging, node));) {
        list_move(&gpus->busy, &staging->node);
        moved |= advance(staging);
    }
    return moved;
}
