/* The calls that are timed, in Convoy. */
#include "library.h"

#include <convoy_mpi.h>

static convoy_member *member;
static convoy_group *world;
static convoy_request *requests[MAX_REQUESTS];
static int started;
static convoy_plan *plan;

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

static void *allocate_shared(size_t bytes)
{
    void *memory;
    require(convoy_alloc(member, bytes, &memory));
    return memory;
}

static void release(void *memory)
{
    require(convoy_free(member, memory));
}

static void send(const struct buffer *buffer, int to, int tag)
{
    require(convoy_send(member, (convoy_id)to, (convoy_tag)tag, &buffer->tensor, NULL));
}

static void receive(const struct buffer *buffer, int from, int tag)
{
    require(convoy_recv(member, (convoy_id)from, (convoy_tag)tag, &buffer->tensor, NULL, NULL));
}

static void start_send(const struct buffer *buffer, int to, int tag)
{
    require(
        convoy_send(member, (convoy_id)to, (convoy_tag)tag, &buffer->tensor, &requests[started++]));
}

static void start_receive(const struct buffer *buffer, int from, int tag)
{
    require(convoy_recv(member, (convoy_id)from, (convoy_tag)tag, &buffer->tensor, NULL,
                        &requests[started++]));
}

static void start_allreduce(const struct buffer *in, const struct buffer *out)
{
    require(convoy_allreduce(world, &in->tensor, &out->tensor, CONVOY_SUM, &requests[started++]));
}

static void wait_all(void)
{
    require(convoy_wait_all(requests, (size_t)started));
    started = 0;
}

static void allreduce(const struct buffer *in, const struct buffer *out)
{
    require(convoy_allreduce(world, &in->tensor, &out->tensor, CONVOY_SUM, NULL));
}

static void reduce(const struct buffer *in, const struct buffer *out)
{
    require(convoy_reduce(world, &in->tensor, &out->tensor, CONVOY_SUM, ROOT, NULL));
}

static void reduce_scatter(const struct buffer *in, const struct buffer *out)
{
    require(convoy_reduce_scatter(world, &in->tensor, &out->tensor, NULL, CONVOY_SUM, NULL));
}

static void broadcast(const struct buffer *in, const struct buffer *out)
{
    const struct buffer *buffer = convoy_rank(world) == ROOT ? in : out;
    require(convoy_broadcast(world, &buffer->tensor, ROOT, NULL));
}

static void allgather(const struct buffer *in, const struct buffer *out)
{
    require(convoy_allgather(world, &in->tensor, &out->tensor, NULL, NULL));
}

static void alltoall(const struct buffer *in, const struct buffer *out)
{
    require(convoy_alltoall(world, &in->tensor, NULL, &out->tensor, NULL, NULL));
}

static void alltoallv(const struct buffer *in, const struct buffer *out, const struct cuts *cuts)
{
    convoy_tensor read = in->tensor, written = out->tensor;
    read.displacements = written.displacements = cuts->wide[DISPLACEMENTS];
    require(convoy_alltoall(world, &read, cuts->wide[IN_COUNTS], &written, cuts->wide[OUT_COUNTS],
                            NULL));
}

static void gather(const struct buffer *in, const struct buffer *out)
{
    require(convoy_gather(world, &in->tensor, &out->tensor, NULL, ROOT, NULL));
}

static void scatter(const struct buffer *in, const struct buffer *out)
{
    require(convoy_scatter(world, &in->tensor, &out->tensor, NULL, ROOT, NULL));
}

static void barrier(const struct buffer *in, const struct buffer *out)
{
    (void)in, (void)out;
    require(convoy_barrier(world, NULL));
}

static void plan_create(const convoy_edge *sends, const convoy_edge *receives)
{
    require(convoy_plan_create(world, sends, MAX_EDGES, receives, MAX_EDGES, &plan));
}

static void plan_run(void)
{
    require(convoy_plan_start(plan));
    require(convoy_plan_wait(plan));
}

static void plan_free(void)
{
    convoy_plan_free(plan);
}

const struct library convoy_library = {
    .name = "Convoy",
    .key = "convoy",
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
