/* Streams, events and copies. */
#include "standin.h"

#include <stdatomic.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

struct operation {
    struct operation *next;
    bool (*run)(void *data); /* false if it must wait */
    max_align_t data[];
};

struct CUevent_st {
    CUcontext context;
    CUstream stream;
    uint64_t position;
    bool asked;
};

static CUstream resolve(CUstream stream)
{
    return (uintptr_t)stream <= 2 ? &current_context()->legacy : stream;
}

static bool run_until(CUstream stream, uint64_t position)
{
    for (struct operation *operation; stream->done < position && (operation = stream->first);) {
        if (!operation->run(operation->data))
            return false;
        if (!(stream->first = operation->next))
            stream->last = &stream->first;
        stream->done++;
        free(operation);
    }
    return true;
}

static void finish(CUstream stream)
{
    for (uint64_t end = stream->queued; !run_until(stream, end);)
        call_pause();
}

void context_finish(CUcontext context)
{
    for (CUstream stream = &context->legacy; stream; stream = stream->next)
        finish(stream);
}

static void *queue(CUstream stream, bool (*run)(void *data), size_t size)
{
    stream = resolve(stream);
    if (stream->context != current_context())
        violation("work is queued on a stream of another context");
    struct operation *operation = malloc(sizeof *operation + size);
    if (!operation)
        violation("out of memory");
    operation->next = NULL;
    operation->run = run;
    *stream->last = operation;
    stream->last = &operation->next;
    stream->queued++;
    return operation->data;
}

CUresult stream_queue(CUstream stream, bool (*run)(void *data), const void *data, size_t size)
{
    memcpy(queue(stream, run, size), data, size);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags)
{
    CALL(true);
    (void)Flags; /* none waits for the default stream, which lets work run later still */
    CUstream stream = *phStream = malloc(sizeof *stream), legacy = &current_context()->legacy;
    if (!stream)
        violation("out of memory");
    *stream = (struct CUstream_st){legacy->context, .last = &stream->first, .next = legacy->next};
    legacy->next = stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *phStream, unsigned flags, int priority)
{
    (void)priority;
    if (flags != CU_STREAM_NON_BLOCKING)
        violation("a stream of Convoy's would wait for the default stream");
    return cuStreamCreate(phStream, flags);
}

/* It stays in its list, for the events that point into it. */
CUresult cuStreamDestroy(CUstream hStream)
{
    CALL(false);
    if (hStream->first)
        violation("a stream is destroyed with work in it");
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream hStream, CUcontext *pctx)
{
    CALL((uintptr_t)hStream <= 2);
    *pctx = resolve(hStream)->context;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus)
{
    CALL(true);
    (void)hStream;
    *captureStatus = CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream)
{
    CALL(true);
    finish(resolve(hStream));
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags)
{
    CALL(true);
    (void)Flags;
    if (!(*phEvent = calloc(1, sizeof **phEvent)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    (*phEvent)->context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent)
{
    CALL(false);
    free(hEvent);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
    CALL(true);
    CUstream stream = resolve(hStream);
    if (stream->context != hEvent->context)
        return CUDA_ERROR_INVALID_HANDLE;
    *hEvent = (struct CUevent_st){stream->context, stream, stream->queued, false};
    return CUDA_SUCCESS;
}

static bool reach_event(void *data)
{
    const struct CUevent_st *event = data;
    return run_until(event->stream, event->position);
}

CUresult cuEventQuery(CUevent hEvent)
{
    CALL(true);
    bool asked = hEvent->asked;
    hEvent->asked = true;
    return asked && reach_event(hEvent) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags)
{
    CALL(true);
    (void)Flags;
    return stream_queue(hStream, reach_event, hEvent, sizeof *hEvent);
}

struct gate {
    const void *word;
    uint32_t least;
};

static bool pass_gate(void *data)
{
    const struct gate *gate = data;
    return *(_Atomic uint32_t *)memory_reach(gate->word, sizeof(uint32_t), -1) >= gate->least;
}

/* CUDA 11 has both this and an older one. */
CUresult cuStreamWaitValue32_v2(CUstream stream, CUdeviceptr addr, cuuint32_t value, unsigned flags)
{
    CALL(true);
    (void)flags;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return stream_queue(stream, pass_gate, &(struct gate){(void *)addr, value},
                        sizeof(struct gate));
}

struct copy {
    char *to;
    const char *from; /* NULL if it was pageable, and is in `bytes` */
    size_t size;
    char bytes[];
};

static bool run_copy(void *data)
{
    const struct copy *copy = data;
    memcpy(is_pageable(copy->to) ? copy->to : memory_reach(copy->to, copy->size, -1),
           copy->from ? memory_reach(copy->from, copy->size, -1) : copy->bytes, copy->size);
    return true;
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream)
{
    CALL(true);
    char *to = (char *)dst, *from = (char *)src; /* NOLINT(performance-no-int-to-ptr) */
    size_t kept = is_pageable(from) ? ByteCount : 0;
    if (ByteCount == 0)
        return CUDA_SUCCESS;
    struct copy *copy = queue(hStream, run_copy, sizeof *copy + kept);
    *copy = (struct copy){to, kept ? NULL : from, ByteCount};
    memcpy(copy->bytes, from, kept);
    if (is_pageable(to) || (is_on_host(to) && is_on_host(from)))
        finish(resolve(hStream));
    return CUDA_SUCCESS;
}
