/* NCCL's part of gpu/driver.h. Its communicators never block, so that they can be revoked. */
#include "base/macros.h"
#include "context.h"
#include "nccl_abi.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

_Static_assert(sizeof(ncclUniqueId) == NCCL_ID_SIZE, "it travels as it is");

struct communicator {
    CUdevice device;
    CUcontext primary; /* held apart from any member's, which it may outlive */
    CUstream stream;
    CUevent event;
    ncclComm_t handle;
    int size;
    bool is_open, is_revoked;
    bool lacks_event; /* a call has been made, and may not be in the stream yet */
};

/* ---- The library ---- */

static struct {
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define DECLARE(name) __typeof__(nccl##name) *name;
    EACH_NCCL_FUNCTION(DECLARE)
} nccl;

static int version;
static char obstacle[256];

/* By its plain name, which finds the copy that the process has loaded already. */
static void load_once(void)
{
#define FIND(name) {(void **)&nccl.name, "nccl" #name},
    const struct {
        void **function;
        const char *symbol;
    } wanted[] = {EACH_NCCL_FUNCTION(FIND)};
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    bool has_all = library;
    for (size_t i = 0; i < COUNT_OF(wanted) && library; i++)
        has_all &= (*wanted[i].function = dlsym(library, wanted[i].symbol)) != NULL;
    if (nccl.GetVersion)
        nccl.GetVersion(&version);
    if (!library)
        (void)snprintf(obstacle, sizeof obstacle, "%s", dlerror());
    else if (!has_all || version < NCCL_OLDEST)
        (void)snprintf(obstacle, sizeof obstacle, "NCCL is %d.%d.%d, and must be 2.28.7 or later",
                       version / 10000, version / 100 % 100, version % 100);
    else if (blocking && strcmp(blocking, "1") == 0)
        (void)snprintf(obstacle, sizeof obstacle, "with NCCL_COMM_BLOCKING=1 a loss would hang it");
}

static const char *load(int *found)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    *found = version;
    return obstacle[0] ? obstacle : NULL;
}

static const char *describe_nccl(ncclResult_t result)
{
    return result == ncclSuccess || result == ncclInProgress ? NULL : nccl.GetErrorString(result);
}

static const char *describe_cuda(int error)
{
    return error ? name_error(error) : NULL;
}

/* As WITHIN, for a call that returns a text. */
#define TEXT_WITHIN(communicator, call)                                  \
    __extension__({                                                      \
        const char *text = NULL;                                         \
        int error = WITHIN((communicator)->primary, (text = (call), 0)); \
        error ? describe_cuda(error) : text;                             \
    })

/* ---- Communicators ---- */

static const char *make_id(void *id)
{
    return describe_nccl(nccl.GetUniqueId(id));
}

static const char *set_up(struct communicator *communicator, const void *id, int rank)
{
    struct nccl_config config = {offsetof(struct nccl_config, blocking) + sizeof config.blocking,
                                 NCCL_CONFIG_MAGIC, NCCL_CONFIG_VERSION, .blocking = 0};
    int least, greatest = 0;
    CUresult result = cuCtxGetStreamPriorityRange(&least, &greatest);
    if (!result)
        result =
            cuStreamCreateWithPriority(&communicator->stream, CU_STREAM_NON_BLOCKING, greatest);
    if (!result)
        result = cuEventCreate(&communicator->event, CU_EVENT_DISABLE_TIMING);
    if (!result)
        result = cuEventRecord(communicator->event, communicator->stream);
    if (result)
        return describe_cuda(result);
    return describe_nccl(nccl.CommInitRankConfig(&communicator->handle, communicator->size,
                                                 *(const ncclUniqueId *)id, rank,
                                                 (ncclConfig_t *)&config));
}

static const char *open_communicator(int ordinal, const void *id, int rank, int size,
                                     struct communicator **opened)
{
    struct communicator *communicator = malloc(sizeof *communicator);
    if (!communicator)
        return "out of memory";
    *communicator = (struct communicator){.size = size};
    CUresult result = cuDeviceGet(&communicator->device, ordinal);
    if (!result)
        result = cuDevicePrimaryCtxRetain(&communicator->primary, communicator->device);
    if (result) {
        free(communicator);
        return describe_cuda(result);
    }
    *opened = communicator;
    return TEXT_WITHIN(communicator, set_up(communicator, id, rank));
}

/* NCCL's state comes last, since a kernel that has met an error ends all the same. */
static const char *look(struct communicator *communicator, bool *done)
{
    CUresult passed =
        communicator->lacks_event ? CUDA_ERROR_NOT_READY : cuEventQuery(communicator->event);
    ncclResult_t state = ncclSuccess, result = nccl.CommGetAsyncError(communicator->handle, &state);
    state = result == ncclSuccess ? state : result;
    *done = !passed && state == ncclSuccess;
    communicator->is_open |= *done;
    if (passed && passed != CUDA_ERROR_NOT_READY)
        return describe_cuda(passed);
    if (state != ncclSuccess || !communicator->lacks_event)
        return describe_nccl(state);
    communicator->lacks_event = false;
    return describe_cuda(cuEventRecord(communicator->event, communicator->stream));
}

static const char *poll_communicator(struct communicator *communicator, bool *done)
{
    return TEXT_WITHIN(communicator, look(communicator, done));
}

static bool is_in_progress(const struct communicator *communicator)
{
    ncclResult_t state;
    return nccl.CommGetAsyncError(communicator->handle, &state) == ncclSuccess &&
           state == ncclInProgress;
}

/* NCCL crashes if it revokes one that has not opened, or while a call is on its way to the stream.
 */
static CUresult quiesce(struct communicator *communicator)
{
    enum { PATIENCE_MS = 500 };
    for (int waited = 0; is_in_progress(communicator); waited++) {
        if (waited == PATIENCE_MS)
            return CUDA_ERROR_NOT_READY;
        usleep(1000);
    }
    communicator->is_revoked = true;
    nccl.CommRevoke(communicator->handle, 0);
    return cuStreamSynchronize(communicator->stream);
}

static bool revoke_communicator(struct communicator *communicator)
{
    return !communicator->is_open ||
           WITHIN(communicator->primary, quiesce(communicator)) != CUDA_ERROR_NOT_READY;
}

static CUresult tear_down(struct communicator *communicator)
{
    while (communicator->is_revoked && is_in_progress(communicator))
        usleep(1000);
    if (communicator->handle)
        nccl.CommAbort(communicator->handle);
    if (communicator->event)
        cuEventDestroy(communicator->event);
    return communicator->stream ? cuStreamDestroy(communicator->stream) : CUDA_SUCCESS;
}

static void close_communicator(struct communicator *communicator)
{
    WITHIN(communicator->primary, tear_down(communicator));
    cuDevicePrimaryCtxRelease(communicator->device);
    free(communicator);
}

/* ---- Collectives ---- */

static bool reduces(const struct nccl_call *call)
{
    enum pattern pattern = call->task->pattern;
    return pattern == PATTERN_ALLREDUCE || pattern == PATTERN_REDUCE ||
           pattern == PATTERN_REDUCE_SCATTER;
}

/* Its average of integers overflows. */
static bool translate(convoy_dtype dtype, convoy_op op, ncclDataType_t *type, ncclRedOp_t *how)
{
    static const ncclRedOp_t ops[] = {[CONVOY_SUM] = ncclSum,
                                      [CONVOY_AVG] = ncclAvg,
                                      [CONVOY_PROD] = ncclProd,
                                      [CONVOY_MIN] = ncclMin,
                                      [CONVOY_MAX] = ncclMax};
    if (op >= COUNT_OF(ops) || (op == CONVOY_AVG && dtype <= CONVOY_UINT64))
        return false;
    *how = ops[op];
    return nccl_find_type(dtype, type);
}

static bool can_run(const struct nccl_call *call)
{
    ncclDataType_t type;
    ncclRedOp_t how;
    for (size_t i = 0; i < call->tensor_count; i++)
        if ((call->inputs && !call->inputs[i].contiguous) ||
            (call->outputs && !call->outputs[i].contiguous) ||
            (call->inputs && reduces(call) &&
             !translate(call->inputs[i].dtype, call->op, &type, &how)))
            return false;
    enum pattern pattern = call->task->pattern;
    return !call->task->starts && pattern != PATTERN_SCAN && pattern != PATTERN_EXCLUSIVE_SCAN;
}

/* What is only moved goes as bytes, so any dtype will do. A buffer that this rank has no use for
 * must still be one, if NCCL is told to check. */
static ncclResult_t enqueue(const struct communicator *communicator, const struct nccl_call *call,
                            size_t index)
{
    const struct layout *any = &(call->inputs ? call->inputs : call->outputs)[index];
    const void *in = call->inputs ? call->inputs[index].data : any->data;
    void *out = call->outputs ? call->outputs[index].data : any->data;
    const struct task *task = call->task;
    size_t count =
        (size_t)(task->pattern < PATTERN_ALLGATHER ? any->count : task->count / communicator->size);
    ncclDataType_t type = ncclUint8;
    ncclRedOp_t how = ncclSum;
    if (reduces(call))
        translate(any->dtype, call->op, &type, &how);
    else
        count *= dtype_size(any->dtype);
    ncclComm_t handle = communicator->handle;
    CUstream stream = communicator->stream;
    switch (task->pattern) {
    case PATTERN_ALLREDUCE:
        return nccl.AllReduce(in, out, count, type, how, handle, stream);
    case PATTERN_REDUCE:
        return nccl.Reduce(in, out, count, type, how, task->root, handle, stream);
    case PATTERN_REDUCE_SCATTER:
        return nccl.ReduceScatter(in, out, count, type, how, handle, stream);
    case PATTERN_ALLGATHER:
        return nccl.AllGather(in, out, count, type, handle, stream);
    case PATTERN_GATHER:
        return nccl.Gather(in, out, count, type, task->root, handle, stream);
    case PATTERN_SCATTER:
        return nccl.Scatter(in, out, count, type, task->root, handle, stream);
    case PATTERN_ALLTOALL:
        return nccl.AlltoAll(in, out, count, type, handle, stream);
    default:
        return nccl.Broadcast(any->data, any->data, count, type, task->root, handle, stream);
    }
}

static const char *enqueue_all(struct communicator *communicator, const struct nccl_call *call)
{
    const char *error = describe_nccl(nccl.GroupStart());
    if (error)
        return error;
    for (size_t i = 0; i < call->tensor_count && !error; i++)
        error = describe_nccl(enqueue(communicator, call, i));
    const char *later = describe_nccl(nccl.GroupEnd());
    communicator->lacks_event = true;
    return error ? error : later;
}

static const char *start(struct communicator *communicator, const struct nccl_call *call)
{
    return TEXT_WITHIN(communicator, enqueue_all(communicator, call));
}

const struct nccl nccl_methods = {.load = load,
                                  .can_run = can_run,
                                  .make_id = make_id,
                                  .open = open_communicator,
                                  .start = start,
                                  .poll = poll_communicator,
                                  .revoke = revoke_communicator,
                                  .close = close_communicator};
