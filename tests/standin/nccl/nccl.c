/* A strict stand-in for NCCL, built as standin/libnccl.so.2 and never installed. It runs on the
 * stand-in for the driver, and is as unhelpful as NCCL's documentation allows:
 *
 * - A kernel waits for ever for a peer that is dead or frozen, and nobody reports an error.
 * - A kernel that is revoked writes garbage, and so do its peers', which then end without an error.
 * - A nonblocking call reaches its stream only after its state has been asked for twice.
 * - If two ranks share a GPU, only they fail to open, and the others wait.
 * - A call made inside the thread's own group waits for that group's end.
 * - Sums are made in another order than Convoy's.
 * - What is undefined, such as ranks that disagree, aborts.
 *
 *   STANDIN_SCRATCH=FOLDER      where the ranks meet
 *   STANDIN_NCCL_VERSION=22705  what it claims to be
 *   STANDIN_NCCL=stuck          ncclCommAbort never returns
 *   STANDIN_NCCL=failing        an asynchronous error ends every kernel, as if revoked */
#include "../../../cuda_glue/nccl_abi.h"
#include "../standin.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../../../cuda_glue/arithmetic.h"

enum { MOST_RANKS = 16, MOST_CALLS = 64 };

#define MOST_BYTES ((size_t)1 << 29)

enum kind { ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, GATHER, SCATTER, ALLGATHER, ALLTOALL };

/* What all ranks must agree on. */
struct terms {
    size_t count;
    enum kind kind;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root;
};

/* In a file that all ranks map. */
struct board {
    struct seat {
        _Atomic bool has_joined, has_quit;
        _Atomic uint64_t arrived, left; /* collectives */
        char gpu[96];
        struct terms terms;
    } seats[MOST_RANKS];
    char inputs[MOST_RANKS][MOST_BYTES];
};

struct call {
    struct terms terms;
    const void *in;
    void *out;
    ncclComm_t communicator;
    CUstream stream;
};

struct ncclComm {
    struct board *board;
    ncclUniqueId id;
    int rank, size, device;
    bool blocks, is_open, was_asked, is_revoking;
    _Atomic bool is_revoked;
    _Atomic int kernels; /* in a stream */
    ncclResult_t error;
    struct call calls[MOST_CALLS]; /* that are yet to get there */
    int call_count;
};

static _Thread_local int group_depth;
static _Thread_local ncclComm_t grouped;
static _Atomic long collectives, communicators;

long standin_nccl_collectives(void);
long standin_nccl_collectives(void)
{
    return collectives;
}

long standin_nccl_communicators(void);
long standin_nccl_communicators(void)
{
    return communicators;
}

static void require(bool holds, const char *rule)
{
    if (!holds) {
        fprintf(stderr, "NCCL stand-in: %s\n", rule);
        abort();
    }
}

static bool has_mood(const char *mood)
{
    const char *found = getenv("STANDIN_NCCL");
    return found && strcmp(found, mood) == 0;
}

/* ---- Kernels ---- */

static convoy_dtype dtype_of(ncclDataType_t type)
{
    static const convoy_dtype dtypes[] = {
        [ncclInt8] = CONVOY_INT8,       [ncclUint8] = CONVOY_UINT8,
        [ncclInt32] = CONVOY_INT32,     [ncclUint32] = CONVOY_UINT32,
        [ncclInt64] = CONVOY_INT64,     [ncclUint64] = CONVOY_UINT64,
        [ncclFloat16] = CONVOY_FLOAT16, [ncclFloat32] = CONVOY_FLOAT32,
        [ncclFloat64] = CONVOY_FLOAT64, [ncclBfloat16] = CONVOY_BFLOAT16};
    require(type <= ncclBfloat16, "there is no such type");
    return dtypes[type];
}

static size_t part_size(const struct terms *terms)
{
    return terms->count * (size_t)width_of(dtype_of(terms->type));
}

static size_t input_parts(const struct call *call)
{
    enum kind kind = call->terms.kind;
    bool is_root = call->communicator->rank == call->terms.root;
    if ((kind == BROADCAST || kind == SCATTER) && !is_root)
        return 0;
    return kind == REDUCE_SCATTER || kind == SCATTER || kind == ALLTOALL
               ? (size_t)call->communicator->size
               : 1;
}

static size_t output_parts(const struct call *call)
{
    enum kind kind = call->terms.kind;
    bool is_root = call->communicator->rank == call->terms.root;
    if (((kind == REDUCE || kind == GATHER) && !is_root) ||
        (kind == BROADCAST && is_root && call->in == call->out))
        return 0;
    return kind == GATHER || kind == ALLGATHER || kind == ALLTOALL
               ? (size_t)call->communicator->size
               : 1;
}

static void reduce(const struct call *call, size_t offset, char *out)
{
    static const convoy_op ops[] = {[ncclSum] = CONVOY_SUM,
                                    [ncclProd] = CONVOY_PROD,
                                    [ncclMax] = CONVOY_MAX,
                                    [ncclMin] = CONVOY_MIN,
                                    [ncclAvg] = CONVOY_SUM};
    const struct ncclComm *communicator = call->communicator;
    convoy_dtype dtype = dtype_of(call->terms.type);
    size_t width = (size_t)width_of(dtype);
    require(call->terms.op != ncclAvg || dtype > CONVOY_UINT64, "an average of integers overflows");
    for (size_t at = 0; at < part_size(&call->terms); at += width) {
        uint64_t result = 0;
        for (int rank = communicator->size - 1; rank >= 0; rank--) {
            uint64_t element = 0;
            memcpy(&element, communicator->board->inputs[rank] + offset + at, width);
            element = widen(dtype, element);
            result = rank == communicator->size - 1
                         ? element
                         : combine(dtype, ops[call->terms.op], result, element);
        }
        if (call->terms.op == ncclAvg)
            result = divide(dtype, result, communicator->size);
        result = narrow(dtype, result);
        memcpy(out + at, &result, width);
    }
}

static void compute(const struct call *call, char *out)
{
    const struct ncclComm *communicator = call->communicator;
    enum kind kind = call->terms.kind;
    size_t part = part_size(&call->terms);
    size_t offset = kind == REDUCE_SCATTER || kind == SCATTER || kind == ALLTOALL
                        ? (size_t)communicator->rank * part
                        : 0;
    if (kind <= REDUCE_SCATTER)
        reduce(call, offset, out);
    else if (kind == BROADCAST || kind == SCATTER)
        memcpy(out, communicator->board->inputs[call->terms.root] + offset, part);
    else
        for (int rank = 0; rank < communicator->size; rank++)
            memcpy(out + (size_t)rank * part, communicator->board->inputs[rank] + offset, part);
}

static bool is_spoilt(const struct ncclComm *communicator)
{
    for (int rank = 0; rank < communicator->size; rank++)
        if (communicator->board->seats[rank].has_quit)
            return true;
    return false;
}

static bool have_all(const struct ncclComm *communicator, bool arrived, uint64_t count)
{
    for (int rank = 0; rank < communicator->size; rank++) {
        const struct seat *seat = &communicator->board->seats[rank];
        if ((arrived ? seat->arrived : seat->left) < count)
            return false;
    }
    return true;
}

static bool run_kernel(void *data)
{
    const struct call *call = data;
    ncclComm_t communicator = call->communicator;
    struct seat *seats = communicator->board->seats, *own = &seats[communicator->rank];
    size_t in = input_parts(call) * part_size(&call->terms);
    size_t out = output_parts(call) * part_size(&call->terms);
    require(in <= MOST_BYTES, "only smaller tensors are modelled");
    if (own->arrived == own->left && have_all(communicator, false, own->left)) {
        if (in > 0)
            memcpy(communicator->board->inputs[communicator->rank],
                   standin_reach(call->in, in, communicator->device, true), in);
        own->terms = call->terms;
        own->arrived++;
    }
    bool is_whole = own->arrived > own->left && have_all(communicator, true, own->arrived);
    if (!is_spoilt(communicator) && !is_whole)
        return false;
    char *output = out > 0 ? standin_reach(call->out, out, communicator->device, true) : NULL;
    for (int rank = 0; rank < communicator->size && is_whole; rank++)
        require(memcmp(&seats[rank].terms, &call->terms, sizeof call->terms) == 0,
                "the ranks disagree");
    if (output && is_spoilt(communicator))
        memset(output, 0xba, out);
    else if (output)
        compute(call, output);
    own->left = own->arrived;
    communicator->kernels--;
    return true;
}

static void launch(ncclComm_t communicator)
{
    for (int i = 0; i < communicator->call_count; i++) {
        communicator->kernels++;
        standin_queue(communicator->calls[i].stream, run_kernel, &communicator->calls[i],
                      sizeof *communicator->calls);
    }
    communicator->call_count = 0;
}

/* ---- Communicators ---- */

ncclResult_t ncclGetVersion(int *version)
{
    const char *chosen = getenv("STANDIN_NCCL_VERSION");
    *version = chosen ? (int)strtol(chosen, NULL, 10) : NCCL_OLDEST;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclInvalidUsage ? "invalid usage" : "remote process exited";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    const char *folder = getenv("STANDIN_SCRATCH");
    snprintf(id->internal, sizeof id->internal, "%s/nccl-XXXXXX", folder ? folder : "/tmp");
    int file = mkstemp(id->internal);
    require(file >= 0 && ftruncate(file, sizeof(struct board)) == 0, "it has no scratch file");
    close(file);
    return ncclSuccess;
}

static bool shares_gpu(const struct ncclComm *communicator, int rank)
{
    const struct seat *seats = communicator->board->seats;
    for (int other = 0; other < communicator->size; other++)
        if (other != rank && strcmp(seats[rank].gpu, seats[other].gpu) == 0)
            return true;
    return false;
}

static ncclResult_t find_state(ncclComm_t communicator)
{
    if (communicator->is_open)
        return communicator->call_count > 0 ? ncclInProgress : communicator->error;
    for (int rank = 0; rank < communicator->size; rank++)
        if (!communicator->board->seats[rank].has_joined)
            return ncclInProgress;
    if (shares_gpu(communicator, communicator->rank))
        return communicator->error = ncclInvalidUsage;
    for (int rank = 0; rank < communicator->size; rank++)
        if (shares_gpu(communicator, rank))
            return ncclInProgress;
    unlink(communicator->id.internal);
    communicator->is_open = true;
    return ncclSuccess;
}

static ncclComm_t join(int size, ncclUniqueId id, int rank, bool blocks)
{
    ncclComm_t communicator = malloc(sizeof *communicator);
    int file = open(id.internal, O_RDWR | O_CLOEXEC);
    void *board = mmap(NULL, sizeof(struct board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(communicator && board != MAP_FAILED && size <= MOST_RANKS, "the id is none");
    close(file);
    *communicator =
        (struct ncclComm){.board = board, .id = id, .rank = rank, .size = size, .blocks = blocks};
    require(cuCtxGetDevice(&communicator->device) == CUDA_SUCCESS, "no GPU is current");
    struct seat *seat = &communicator->board->seats[rank];
    char host[64] = "";
    const char *chosen = getenv("NCCL_HOSTID");
    gethostname(host, sizeof host - 1);
    snprintf(seat->gpu, sizeof seat->gpu, "%s/%d", chosen ? chosen : host, communicator->device);
    seat->has_joined = true;
    communicators++;
    return communicator;
}

ncclResult_t ncclCommInitRank(ncclComm_t *opened, int size, ncclUniqueId id, int rank)
{
    *opened = join(size, id, rank, true);
    while (find_state(*opened) == ncclInProgress)
        usleep(1000);
    return (*opened)->error;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *opened, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    const struct nccl_config *fields = (const void *)config;
    require(fields->magic == NCCL_CONFIG_MAGIC && fields->blocking == 0,
            "a communicator that blocks cannot be revoked");
    *opened = join(size, id, rank, false);
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *state)
{
    if (communicator->was_asked)
        launch(communicator);
    communicator->was_asked = true;
    *state = communicator->is_revoking ? ncclInProgress : find_state(communicator);
    communicator->is_revoking = false;
    return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t communicator, int flags)
{
    require(flags == 0 && !communicator->is_revoked, "it is revoked twice, or with flags");
    require(communicator->is_open && communicator->call_count == 0,
            "it is revoked while in progress");
    communicator->is_revoked = communicator->board->seats[communicator->rank].has_quit = true;
    communicator->is_revoking = true;
    return ncclInProgress;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator)
{
    require(communicator->kernels == 0, "only aborting with no kernel under way is modelled");
    require(!communicator->is_revoking, "it is aborted before it has been revoked");
    while (has_mood("stuck"))
        pause();
    munmap(communicator->board, sizeof(struct board));
    free(communicator);
    return ncclSuccess;
}

/* ---- Calls ---- */

ncclResult_t ncclGroupStart(void)
{
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    ncclComm_t communicator = grouped;
    require(group_depth-- > 0, "a group ends that has not begun");
    if (group_depth > 0 || !communicator)
        return ncclSuccess;
    grouped = NULL;
    communicator->was_asked = false;
    if (communicator->blocks)
        launch(communicator);
    return communicator->blocks ? ncclSuccess : ncclInProgress;
}

static ncclResult_t post(struct call call)
{
    ncclComm_t communicator = call.communicator;
    require(communicator->is_open && !communicator->is_revoked && !communicator->error &&
                (grouped || communicator->call_count == 0),
            "a communicator is used that is not ready");
    require(communicator->call_count < MOST_CALLS, "only shorter groups are modelled");
    ncclGroupStart();
    grouped = communicator;
    communicator->calls[communicator->call_count++] = call;
    if (has_mood("failing")) {
        communicator->error = ncclRemoteError;
        communicator->board->seats[communicator->rank].has_quit = true;
    }
    collectives++;
    return ncclGroupEnd();
}

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define COLLECTIVE(name, kind, op, root, ...)                                                     \
    ncclResult_t name(const void *in, void *out, size_t count, ncclDataType_t type,               \
                      __VA_ARGS__ ncclComm_t communicator, cudaStream_t stream)                   \
    {                                                                                             \
        return post((struct call){{count, kind, type, op, root}, in, out, communicator, stream}); \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

COLLECTIVE(ncclAllReduce, ALLREDUCE, op, 0, ncclRedOp_t op, )
COLLECTIVE(ncclReduce, REDUCE, op, root, ncclRedOp_t op, int root, )
COLLECTIVE(ncclReduceScatter, REDUCE_SCATTER, op, 0, ncclRedOp_t op, )
COLLECTIVE(ncclBroadcast, BROADCAST, ncclSum, root, int root, )
COLLECTIVE(ncclGather, GATHER, ncclSum, root, int root, )
COLLECTIVE(ncclScatter, SCATTER, ncclSum, root, int root, )
COLLECTIVE(ncclAllGather, ALLGATHER, ncclSum, 0, )
COLLECTIVE(ncclAlltoAll, ALLTOALL, ncclSum, 0, )
