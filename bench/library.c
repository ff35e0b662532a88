/* The calls that are timed, once in Convoy and once in MPI. MPI aborts on errors by itself. */
#include "library.h"

#include "bench.h"

#include <convoy_mpi.h>

enum { TAG = 1 };

static convoy_member *member;
static convoy_group *world;
static convoy_request *convoy_requests[2 * MAX_WINDOW];
static MPI_Request mpi_requests[2 * MAX_WINDOW];

convoy_group *library_start(void)
{
    require(convoy_init_mpi(MPI_COMM_WORLD, NULL, &member));
    world = convoy_world(member);
    return world;
}

void library_stop(void)
{
    require(convoy_leave(member));
}

const char *library_path(void)
{
    int next = (convoy_rank(world) + 1) % convoy_size(world);
    return convoy_path_to(member, convoy_id_of(world, next));
}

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

struct buffer describe(void *data, size_t bytes, convoy_dtype dtype)
{
    size_t count = bytes / convoy_dtype_size(dtype);
    convoy_tensor tensor = convoy_vector(data, dtype, (int64_t)count);
    MPI_Datatype datatype = mpi_datatype(dtype);
    if (datatype == MPI_DATATYPE_NULL)
        return (struct buffer){tensor, (int)bytes, MPI_BYTE};
    return (struct buffer){tensor, (int)count, datatype};
}

static void send_by_convoy(const struct buffer *buffer, int to)
{
    require(convoy_send(member, (convoy_id)to, TAG, &buffer->tensor, NULL));
}

static void receive_by_convoy(const struct buffer *buffer, int from)
{
    require(convoy_recv(member, (convoy_id)from, TAG, &buffer->tensor, NULL, NULL));
}

static void start_send_by_convoy(const struct buffer *buffer, int to, int slot)
{
    require(convoy_send(member, (convoy_id)to, TAG, &buffer->tensor, &convoy_requests[slot]));
}

static void start_receive_by_convoy(const struct buffer *buffer, int from, int slot)
{
    require(
        convoy_recv(member, (convoy_id)from, TAG, &buffer->tensor, NULL, &convoy_requests[slot]));
}

static void wait_all_by_convoy(int slots)
{
    for (int slot = 0; slot < slots; slot++)
        require(convoy_wait(convoy_requests[slot]));
}

static void sum_by_convoy(const struct buffer *in, const struct buffer *out)
{
    require(convoy_allreduce(world, &in->tensor, &out->tensor, CONVOY_SUM, NULL));
}

const struct library convoy_library = {
    .name = "Convoy",
    .send = send_by_convoy,
    .receive = receive_by_convoy,
    .start_send = start_send_by_convoy,
    .start_receive = start_receive_by_convoy,
    .wait_all = wait_all_by_convoy,
    .sum = sum_by_convoy,
};

static void send_by_mpi(const struct buffer *buffer, int to)
{
    MPI_Send(buffer->tensor.data, buffer->count, buffer->datatype, to, TAG, MPI_COMM_WORLD);
}

static void receive_by_mpi(const struct buffer *buffer, int from)
{
    MPI_Recv(buffer->tensor.data, buffer->count, buffer->datatype, from, TAG, MPI_COMM_WORLD,
             MPI_STATUS_IGNORE);
}

static void start_send_by_mpi(const struct buffer *buffer, int to, int slot)
{
    MPI_Isend(buffer->tensor.data, buffer->count, buffer->datatype, to, TAG, MPI_COMM_WORLD,
              &mpi_requests[slot]);
}

static void start_receive_by_mpi(const struct buffer *buffer, int from, int slot)
{
    MPI_Irecv(buffer->tensor.data, buffer->count, buffer->datatype, from, TAG, MPI_COMM_WORLD,
              &mpi_requests[slot]);
}

static void wait_all_by_mpi(int slots)
{
    /* NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): other functions started them */
    MPI_Waitall(slots, mpi_requests, MPI_STATUSES_IGNORE);
}

static void sum_by_mpi(const struct buffer *in, const struct buffer *out)
{
    MPI_Op sum = in->tensor.dtype == CONVOY_BOOL ? MPI_LOR : MPI_SUM;
    MPI_Allreduce(in->tensor.data, out->tensor.data, in->count, in->datatype, sum, MPI_COMM_WORLD);
}

const struct library mpi_library = {
    .name = "MPI",
    .send = send_by_mpi,
    .receive = receive_by_mpi,
    .start_send = start_send_by_mpi,
    .start_receive = start_receive_by_mpi,
    .wait_all = wait_all_by_mpi,
    .sum = sum_by_mpi,
};
