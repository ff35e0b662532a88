/* The collectives that are timed, in NCCL, which is loaded only for that. Each call is waited for,
 * as a blocking one of the other libraries is. */
#include "library.h"

#include "../cuda_glue/nccl_abi.h"
#include "gpu.h"

#include <dlfcn.h>

#define EACH_TIMED_FUNCTION(apply) EACH_NCCL_FUNCTION(apply) apply(CommInitRank)

static struct {
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define DECLARE(name) __typeof__(nccl##name) *name;
    EACH_TIMED_FUNCTION(DECLARE)
} nccl;

static ncclComm_t world;
static int rank;

static void check(ncclResult_t result)
{
    if (result != ncclSuccess)
        quit(1, "NCCL failed: %s", nccl.GetErrorString(result));
}

void library_start_nccl(void)
{
#define FIND(name) {(void **)&nccl.name, "nccl" #name},
    const struct {
        void **function;
        const char *symbol;
    } wanted[] = {EACH_TIMED_FUNCTION(FIND)};
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++)
        if (!library || !(*wanted[i].function = dlsym(library, wanted[i].symbol)))
            quit(1, "--vs-nccl needs NCCL 2.28.7 or later: %s", dlerror());
    int size;
    ncclUniqueId id;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (rank == ROOT)
        check(nccl.GetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, ROOT, MPI_COMM_WORLD);
    check(nccl.CommInitRank(&world, size, id, rank));
}

static ncclDataType_t type_of(const struct buffer *buffer)
{
    ncclDataType_t type;
    if (!nccl_find_type(buffer->tensor.dtype, &type))
        quit(EXIT_USAGE, "--vs-nccl: NCCL has no %s", convoy_dtype_name(buffer->tensor.dtype));
    return type;
}

static void finish(ncclResult_t result)
{
    check(result);
    gpu_wait();
}

/* Of one rank's part. */
static size_t count_of(const struct buffer *buffer)
{
    return (size_t)buffer->count /
           (buffer->datatype == MPI_BYTE ? convoy_dtype_size(buffer->tensor.dtype) : 1);
}

#define BUFFERS(in, out) (in)->tensor.data, (out)->tensor.data, count_of(in), type_of(in)

static void allreduce(const struct buffer *in, const struct buffer *out)
{
    finish(nccl.AllReduce(BUFFERS(in, out), ncclSum, world, NULL));
}

static void reduce(const struct buffer *in, const struct buffer *out)
{
    finish(nccl.Reduce(BUFFERS(in, out), ncclSum, ROOT, world, NULL));
}

static void reduce_scatter(const struct buffer *in, const struct buffer *out)
{
    finish(nccl.ReduceScatter(BUFFERS(in, out), ncclSum, world, NULL));
}

static void broadcast(const struct buffer *in, const struct buffer *out)
{
    const struct buffer *buffer = rank == ROOT ? in : out;
    finish(nccl.Broadcast(BUFFERS(buffer, buffer), ROOT, world, NULL));
}

static void allgather(const struct buffer *in, const struct buffer *out)
{
    finish(nccl.AllGather(BUFFERS(in, out), world, NULL));
}

static void alltoall(const struct buffer *in, const struct buffer *out)
{
    finish(nccl.AlltoAll(BUFFERS(in, out), world, NULL));
}

static void gather(const struct buffer *in, const struct buffer *out)
{
    finish(nccl.Gather(BUFFERS(in, out), ROOT, world, NULL));
}

static void scatter(const struct buffer *in, const struct buffer *out)
{
    finish(nccl.Scatter(BUFFERS(in, out), ROOT, world, NULL));
}

/* It comes between the timed calls, and NCCL has none. */
static void barrier(const struct buffer *in, const struct buffer *out)
{
    mpi_library.collectives[BARRIER](in, out);
}

const struct library nccl_library = {
    .name = "NCCL",
    .key = "nccl",
    .collectives = {[ALLREDUCE] = allreduce,
                    [REDUCE] = reduce,
                    [REDUCE_SCATTER] = reduce_scatter,
                    [BROADCAST] = broadcast,
                    [ALLGATHER] = allgather,
                    [ALLTOALL] = alltoall,
                    [GATHER] = gather,
                    [SCATTER] = scatter,
                    [BARRIER] = barrier},
};
