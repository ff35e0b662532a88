/* Streams, their capture, events and copies. */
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

static _Atomic long pending;
static bool is_capturing, is_spoilt;
static _Thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

long standin_pending(void)
{
    return pending;
}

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
        pending--;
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
    pending++;
    return operation->data;
}

CUresult standin_queue(CUstream stream, bool (*run)(void *data), const void *data, size_t size)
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
    *captureStatus = resolve(hStream)->is_captured ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                   : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode)
{
    CALL(true);
    if (mode != CU_STREAM_CAPTURE_MODE_GLOBAL || is_capturing)
        violation("only one capture at a time is modelled, in the default mode");
    is_capturing = resolve(hStream)->is_captured = true;
    is_spoilt = false;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph)
{
    CALL(true);
    is_capturing = resolve(hStream)->is_captured = false;
    *phGraph = NULL;
    return is_spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

/* CUDA does not list the calls that are unsafe. These are all that wait, ask or allocate. */
bool capture_allows(const char *function)
{
    static const char *const unsafe[] = {"cuEventQuery", "cuStreamSynchronize", "cuMem",
                                         "cuModule"};
    if (!is_capturing || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
        strcmp(function, "cuMemcpyAsync") == 0)
        return true;
    for (size_t i = 0; i < sizeof unsafe / sizeof *unsafe; i++) {
        if (strncmp(function, unsafe[i], strlen(unsafe[i])) == 0) {
            is_spoilt = true;
            return false;
        }
    }
    return true;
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
    return standin_queue(hStream, reach_event, hEvent, sizeof *hEvent);
}

struct gate {
    const void *word;
    uint32_t least;
};

static bool pass_gate(void *data)
{
    const struct gate *gate = data;
    return *(_Atomic uint32_t *)standin_reach(gate->word, sizeof(uint32_t), 0, false) >=
           gate->least;
}

/* CUDA 11 has both this and an older one. */
CUresult cuStreamWaitValue32_v2(CUstream stream, CUdeviceptr addr, cuuint32_t value, unsigned flags)
{
    CALL(true);
    (void)flags;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return standin_queue(stream, pass_gate, &(struct gate){(void *)addr, value},
                         sizeof(struct gate));
}

struct copy {
    char *to;
    const char *from; /* NULL if it was pageable, and is in `bytes` */
    size_t size;
    int device;
    char bytes[];
};

static bool run_copy(void *data)
{
    const struct copy *copy = data;
    bool is_staged = is_pageable(copy->to) || !copy->from;
    char *to =
        is_pageable(copy->to) ? copy->to : standin_reach(copy->to, copy->size, copy->device, false);
    const char *from =
        copy->from ? standin_reach(copy->from, copy->size, copy->device, false) : copy->bytes;
    if (to < from + copy->size && from < to + copy->size)
        violation("a copy overlaps itself");
    memcpy(to, from, copy->size);
    count_host_bytes(is_staged ? copy->size : 0);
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
    *copy = (struct copy){to, kept ? NULL : from, ByteCount, current_context()->device};
    memcpy(copy->bytes, from, kept);
    if (is_pageable(to) || (is_on_host(to) && is_on_host(from)))
        finish(resolve(hStream));
    return CUDA_SUCCESS;
}
