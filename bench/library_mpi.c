/* The calls that are timed, in MPI, which aborts on errors by itself. */
#include "library.h"

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): requests start and end in different calls. */

static MPI_Request requests[MAX_REQUESTS], plan[2 * MAX_EDGES];
static MPI_Datatype plan_types[2 * MAX_EDGES];
static int started;

MPI_Datatype mpi_datatype(convoy_dtype dtype)
{
    const struct {
        convoy_dtype dtype;
        MPI_Datatype datatype;
    } pairs[] = {
        {CONVOY_BOOL, MPI_C_BOOL},
        {CONVOY_INT8, MPI_INT8_T},
        {CONVOY_INT16, MPI_INT16_T},
        {CONVOY_INT32, MPI_INT32_T},
        {CONVOY_INT64, MPI_INT64_T},
        {CONVOY_UINT8, MPI_UINT8_T},
        {CONVOY_UINT16, MPI_UINT16_T},
        {CONVOY_UINT32, MPI_UINT32_T},
        {CONVOY_UINT64, MPI_UINT64_T},
        {CONVOY_FLOAT32, MPI_FLOAT},
        {CONVOY_FLOAT64, MPI_DOUBLE},
        {CONVOY_COMPLEX64, MPI_C_FLOAT_COMPLEX},
        {CONVOY_COMPLEX128, MPI_C_DOUBLE_COMPLEX},
    };
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++)
        if (pairs[i].dtype == dtype)
            return pairs[i].datatype;
    return MPI_DATATYPE_NULL;
}

struct buffer describe(void *data, size_t bytes, int parts, convoy_dtype dtype)
{
    size_t count = bytes / convoy_dtype_size(dtype);
    convoy_tensor tensor = convoy_vector(data, dtype, (int64_t)count * parts);
    MPI_Datatype datatype = mpi_datatype(dtype);
    if (datatype == MPI_DATATYPE_NULL)
        return (struct buffer){tensor, (int)bytes, MPI_BYTE};
    return (struct buffer){tensor, (int)count, datatype};
}

static void *allocate_shared(size_t bytes)
{
    void *memory;
    MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, &memory);
    return memory;
}

static void release(void *memory)
{
    MPI_Free_mem(memory);
}

static void send(const struct buffer *buffer, int to, int tag)
{
    MPI_Send(buffer->tensor.data, buffer->count, buffer->datatype, to, tag, MPI_COMM_WORLD);
}

static void receive(const struct buffer *buffer, int from, int tag)
{
    MPI_Recv(buffer->tensor.data, buffer->count, buffer->datatype, from, tag, MPI_COMM_WORLD,
             MPI_STATUS_IGNORE);
}

static void start_send(const struct buffer *buffer, int to, int tag)
{
    MPI_Isend(buffer->tensor.data, buffer->count, buffer->datatype, to, tag, MPI_COMM_WORLD,
              &requests[started++]);
}

static void start_receive(const struct buffer *buffer, int from, int tag)
{
    MPI_Irecv(buffer->tensor.data, buffer->count, buffer->datatype, from, tag, MPI_COMM_WORLD,
              &requests[started++]);
}

static MPI_Op sum_for(const struct buffer *buffer)
{
    return buffer->tensor.dtype == CONVOY_BOOL ? MPI_LOR : MPI_SUM;
}

static void start_allreduce(const struct buffer *in, const struct buffer *out)
{
    MPI_Iallreduce(in->tensor.data, out->tensor.data, in->count, in->datatype, sum_for(in),
                   MPI_COMM_WORLD, &requests[started++]);
}

/* GCC takes MPICH's MPI_STATUSES_IGNORE for an array that is too short, unless it is hidden. */
static MPI_Status *volatile no_statuses = MPI_STATUSES_IGNORE;

static void wait_all(void)
{
    MPI_Waitall(started, requests, no_statuses);
    started = 0;
}

static void allreduce(const struct buffer *in, const struct buffer *out)
{
    const void *input = in->tensor.data == out->tensor.data ? MPI_IN_PLACE : in->tensor.data;
    MPI_Allreduce(input, out->tensor.data, in->count, in->datatype, sum_for(in), MPI_COMM_WORLD);
}

static void reduce(const struct buffer *in, const struct buffer *out)
{
    MPI_Reduce(in->tensor.data, out->tensor.data, in->count, in->datatype, sum_for(in), ROOT,
               MPI_COMM_WORLD);
}

static void reduce_scatter(const struct buffer *in, const struct buffer *out)
{
    MPI_Reduce_scatter_block(in->tensor.data, out->tensor.data, out->count, in->datatype,
                             sum_for(in), MPI_COMM_WORLD);
}

static void broadcast(const struct buffer *in, const struct buffer *out)
{
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Bcast((rank == ROOT ? in : out)->tensor.data, in->count, in->datatype, ROOT,
              MPI_COMM_WORLD);
}

static void allgather(const struct buffer *in, const struct buffer *out)
{
    MPI_Allgather(in->tensor.data, in->count, in->datatype, out->tensor.data, out->count,
                  out->datatype, MPI_COMM_WORLD);
}

static void alltoall(const struct buffer *in, const struct buffer *out)
{
    MPI_Alltoall(in->tensor.data, in->count, in->datatype, out->tensor.data, out->count,
                 out->datatype, MPI_COMM_WORLD);
}

static void alltoallv(const struct buffer *in, const struct buffer *out, const struct cuts *cuts)
{
    int *const *lists = cuts->narrow;
    MPI_Alltoallv(in->tensor.data, lists[IN_COUNTS], lists[DISPLACEMENTS], in->datatype,
                  out->tensor.data, lists[OUT_COUNTS], lists[DISPLACEMENTS], out->datatype,
                  MPI_COMM_WORLD);
}

static void gather(const struct buffer *in, const struct buffer *out)
{
    MPI_Gather(in->tensor.data, in->count, in->datatype, out->tensor.data, out->count,
               out->datatype, ROOT, MPI_COMM_WORLD);
}

static void scatter(const struct buffer *in, const struct buffer *out)
{
    MPI_Scatter(in->tensor.data, in->count, in->datatype, out->tensor.data, out->count,
                out->datatype, ROOT, MPI_COMM_WORLD);
}

static void barrier(const struct buffer *in, const struct buffer *out)
{
    (void)in, (void)out;
    MPI_Barrier(MPI_COMM_WORLD);
}

/* A vector of rows, each contiguous or itself a vector, as a stencil code would declare it. */
static MPI_Datatype derived_type(const convoy_tensor *tensor)
{
    MPI_Datatype element = mpi_datatype(tensor->dtype), row, type;
    if (tensor->strides[1] == 1)
        MPI_Type_contiguous((int)tensor->shape[1], element, &row);
    else
        MPI_Type_vector((int)tensor->shape[1], 1, (int)tensor->strides[1], element, &row);
    MPI_Aint pitch = (MPI_Aint)(tensor->strides[0] * (int64_t)convoy_dtype_size(tensor->dtype));
    MPI_Type_create_hvector((int)tensor->shape[0], 1, pitch, row, &type);
    MPI_Type_free(&row);
    MPI_Type_commit(&type);
    return type;
}

/* Persistent requests are MPI's counterpart of a plan. */
static void plan_create(const convoy_edge *sends, const convoy_edge *receives)
{
    for (int i = 0; i < MAX_EDGES; i++) {
        const convoy_edge *in = &receives[i], *out = &sends[i];
        plan_types[i] = derived_type(&in->tensor);
        MPI_Recv_init(in->tensor.data, 1, plan_types[i], in->rank, (int)in->tag, MPI_COMM_WORLD,
                      &plan[i]);
        plan_types[MAX_EDGES + i] = derived_type(&out->tensor);
        MPI_Send_init(out->tensor.data, 1, plan_types[MAX_EDGES + i], out->rank, (int)out->tag,
                      MPI_COMM_WORLD, &plan[MAX_EDGES + i]);
    }
}

static void plan_run(void)
{
    MPI_Startall(2 * MAX_EDGES, plan);
    MPI_Waitall(2 * MAX_EDGES, plan, no_statuses);
}

static void plan_free(void)
{
    for (int i = 0; i < 2 * MAX_EDGES; i++) {
        MPI_Request_free(&plan[i]);
        MPI_Type_free(&plan_types[i]);
    }
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

const struct library mpi_library = {
    .name = "MPI",
    .key = "mpi",
    .allocate = allocate_shared,
    .release = release,
    .send = send,
    .receive = receive,
    .start_send = start_send,
    .start_receive = start_receive,
    .start_allreduce = start_allreduce,
    .wait_all = wait_all,
    .collectives = {[ALLREDUCE] = allreduce,
                    [REDUCE] = reduce,
                    [REDUCE_SCATTER] = reduce_scatter,
                    [BROADCAST] = broadcast,
                    [ALLGATHER] = allgather,
                    [ALLTOALL] = alltoall,
                    [GATHER] = gather,
                    [SCATTER] = scatter,
                    [BARRIER] = barrier},
    .alltoallv = alltoallv,
    .plan_create = plan_create,
    .plan_run = plan_run,
    .plan_free = plan_free,
};
