/* Devices and contexts, and the bookkeeping of every call. */
#include "standin.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { STACK_DEPTH = 8, FUNCTIONS = 96 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool initialised;
static struct CUctx_st contexts[DEVICES];
static _Thread_local CUcontext stack[STACK_DEPTH];
static _Thread_local int depth;

static struct tally {
    const char *function;
    long calls, fails_at;
    CUresult error;
} tallies[FUNCTIONS];

void violation(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("CUDA stand-in: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    abort();
}

bool is_set(const char *variable, const char *value)
{
    const char *found = getenv(variable);
    return found && strcmp(found, value) == 0;
}

static struct tally *tally_of(const char *function)
{
    struct tally *tally = tallies;
    while (tally->function && strcmp(tally->function, function) != 0)
        tally++;
    tally->function = function;
    return tally;
}

long standin_calls(const char *function)
{
    pthread_mutex_lock(&lock);
    long calls = tally_of(function)->calls;
    pthread_mutex_unlock(&lock);
    return calls;
}

void standin_fail(const char *function, int after_calls, int error)
{
    pthread_mutex_lock(&lock);
    struct tally *tally = tally_of(function);
    tally->fails_at = tally->calls + after_calls + 1;
    tally->error = (CUresult)error;
    pthread_mutex_unlock(&lock);
}

CUcontext current_context(void)
{
    return depth > 0 ? stack[depth - 1] : NULL;
}

CUresult call_begin(const char *function, bool needs_context)
{
    pthread_mutex_lock(&lock);
    struct tally *tally = tally_of(function);
    if (++tally->calls == tally->fails_at)
        return tally->error;
    if (!initialised)
        return CUDA_ERROR_NOT_INITIALIZED;
    if (!capture_allows(function))
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (needs_context && (!current_context() || current_context()->holders == 0))
        violation("%s without a current context", function);
    return CUDA_SUCCESS;
}

void call_end(const CUresult *refusal)
{
    (void)refusal;
    pthread_mutex_unlock(&lock);
}

void call_pause(void)
{
    pthread_mutex_unlock(&lock);
    usleep(100);
    pthread_mutex_lock(&lock);
}

CUresult cuInit(unsigned Flags)
{
    pthread_mutex_lock(&lock);
    for (int device = 0; device < DEVICES && !initialised; device++) {
        CUcontext context = &contexts[device];
        context->device = device;
        context->legacy = (struct CUstream_st){context, .last = &context->legacy.first};
    }
    initialised = true;
    tally_of(__func__)->calls++;
    pthread_mutex_unlock(&lock);
    return Flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **pStr)
{
#define NAME_IF(code)    \
    if (error == (code)) \
    *pStr = #code
    *pStr = NULL;
    NAME_IF(CUDA_ERROR_INVALID_VALUE);
    NAME_IF(CUDA_ERROR_OUT_OF_MEMORY);
    NAME_IF(CUDA_ERROR_INVALID_HANDLE);
    NAME_IF(CUDA_ERROR_INVALID_CONTEXT);
    NAME_IF(CUDA_ERROR_INVALID_DEVICE);
    NAME_IF(CUDA_ERROR_INVALID_IMAGE);
    NAME_IF(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    NAME_IF(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    NAME_IF(CUDA_ERROR_LAUNCH_FAILED);
    return *pStr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int *driverVersion)
{
    const char *chosen = getenv("STANDIN_DRIVER");
    *driverVersion = chosen ? (int)strtol(chosen, NULL, 10) : CUDA_VERSION;
    return CUDA_SUCCESS;
}

/* Of the lists that CUDA_VISIBLE_DEVICES may hold, only "0" is modelled. */
CUresult cuDeviceGetCount(int *count)
{
    CALL(false);
    *count = is_set("CUDA_VISIBLE_DEVICES", "0") ? 1 : DEVICES;
    return CUDA_SUCCESS;
}

CUcontext context_of(CUdevice device)
{
    if (device < 0 || device >= DEVICES)
        violation("there is no device %d", device);
    return &contexts[device];
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    CALL(false);
    *device = context_of(ordinal)->device;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
    CALL(false);
    *pctx = context_of(dev);
    (*pctx)->holders++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev)
{
    CALL(false);
    if (context_of(dev)->holders-- == 0)
        violation("device %d is released once too often", dev);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned *flags, int *active)
{
    CALL(false);
    *flags = 0;
    *active = context_of(dev)->holders > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx)
{
    if (depth == STACK_DEPTH || !ctx)
        violation("a context is pushed that is none, or those before it were never popped");
    stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx)
{
    if (depth == 0)
        violation("there is no context to pop");
    depth--;
    if (pctx)
        *pctx = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx)
{
    depth -= depth > 0;
    return ctx ? cuCtxPushCurrent(ctx) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *pctx)
{
    *pctx = current_context();
    return CUDA_SUCCESS;
}

/* UCX asks this to learn whether there is a context. */
CUresult cuCtxGetDevice(CUdevice *device)
{
    CALL(false);
    if (!current_context())
        return CUDA_ERROR_INVALID_CONTEXT;
    *device = current_context()->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    CALL(true);
    *leastPriority = 0;
    *greatestPriority = -5;
    return CUDA_SUCCESS;
}
