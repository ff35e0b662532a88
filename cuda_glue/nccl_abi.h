/* What Convoy uses of NCCL's interface, so that it builds without NCCL. The tests compile against
 * the real header too, and compare the code. */
#ifndef CONVOY_CUDA_NCCL_ABI_H
#define CONVOY_CUDA_NCCL_ABI_H

#include <convoy.h>

/* The first version that can revoke a communicator. */
enum { NCCL_OLDEST = 22807 };

/* The fields that NCCL's configuration has had since this version. It fills in the later ones. */
enum { NCCL_CONFIG_VERSION = 21400 };
#define NCCL_CONFIG_MAGIC 0xcafebeefU
struct nccl_config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

#ifndef NCCL_H_
typedef struct CUstream_st *cudaStream_t;
typedef struct ncclComm *ncclComm_t;
typedef struct ncclConfig ncclConfig_t;
typedef struct {
    char internal[128];
} ncclUniqueId;

typedef enum {
    ncclSuccess = 0,
    ncclInvalidUsage = 5,
    ncclRemoteError = 6,
    ncclInProgress = 7
} ncclResult_t;
typedef enum { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg } ncclRedOp_t;
typedef enum {
    ncclInt8,
    ncclUint8,
    ncclInt32,
    ncclUint32,
    ncclInt64,
    ncclUint64,
    ncclFloat16,
    ncclFloat32,
    ncclFloat64,
    ncclBfloat16
} ncclDataType_t;

ncclResult_t ncclGetVersion(int *version);
const char *ncclGetErrorString(ncclResult_t result);
ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *, int size, ncclUniqueId, int rank, ncclConfig_t *);
ncclResult_t ncclCommInitRank(ncclComm_t *, int size, ncclUniqueId, int rank);
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *state);
ncclResult_t ncclCommRevoke(ncclComm_t, int flags);
ncclResult_t ncclCommAbort(ncclComm_t);
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

#define NCCL_BUFFERS const void *in, void *out, size_t count, ncclDataType_t
ncclResult_t ncclAllReduce(NCCL_BUFFERS, ncclRedOp_t, ncclComm_t, cudaStream_t);
ncclResult_t ncclReduce(NCCL_BUFFERS, ncclRedOp_t, int root, ncclComm_t, cudaStream_t);
ncclResult_t ncclReduceScatter(NCCL_BUFFERS, ncclRedOp_t, ncclComm_t, cudaStream_t);
ncclResult_t ncclBroadcast(NCCL_BUFFERS, int root, ncclComm_t, cudaStream_t);
ncclResult_t ncclGather(NCCL_BUFFERS, int root, ncclComm_t, cudaStream_t);
ncclResult_t ncclScatter(NCCL_BUFFERS, int root, ncclComm_t, cudaStream_t);
ncclResult_t ncclAllGather(NCCL_BUFFERS, ncclComm_t, cudaStream_t);
ncclResult_t ncclAlltoAll(NCCL_BUFFERS, ncclComm_t, cudaStream_t);
#endif

/* False for the dtypes that NCCL lacks. Its 8-bit floats count among them, since they need a
 * Hopper. */
static inline bool nccl_find_type(convoy_dtype dtype, ncclDataType_t *type)
{
    static const struct {
        convoy_dtype dtype;
        ncclDataType_t type;
    } types[] = {{CONVOY_INT8, ncclInt8},       {CONVOY_UINT8, ncclUint8},
                 {CONVOY_INT32, ncclInt32},     {CONVOY_UINT32, ncclUint32},
                 {CONVOY_INT64, ncclInt64},     {CONVOY_UINT64, ncclUint64},
                 {CONVOY_FLOAT16, ncclFloat16}, {CONVOY_BFLOAT16, ncclBfloat16},
                 {CONVOY_FLOAT32, ncclFloat32}, {CONVOY_FLOAT64, ncclFloat64}};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        *type = types[i].type;
        if (types[i].dtype == dtype)
            return true;
    }
    return false;
}

/* clang-format off */
#define EACH_NCCL_FUNCTION(apply)                                                                 \
    apply(GetVersion) apply(GetErrorString) apply(GetUniqueId) apply(CommInitRankConfig)          \
    apply(CommGetAsyncError) apply(CommRevoke) apply(CommAbort) apply(GroupStart) apply(GroupEnd) \
    apply(AllReduce) apply(Reduce) apply(ReduceScatter) apply(Broadcast) apply(Gather)            \
    apply(Scatter) apply(AllGather) apply(AlltoAll)
/* clang-format on */

#endif
