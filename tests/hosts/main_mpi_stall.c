/* Two ranks on the mpi path, which below MPI_THREAD_MULTIPLE moves only inside calls. The argument
 * says what happens after their first allreduce: rank 1 `computes`, the path `stops` or `pauses`,
 * or rank 0 `floods` it and then waits inside MPI. */
#include <convoy_mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Longer than a path may stall, with a peer_timeout of 2 s. */
enum { COMPUTING_SECONDS = 8 };

static bool loses_messages, is_paused;

/* The library calls this in place of MPI's own. */
__attribute__((visibility("default"))) int MPI_Isend(const void *buf, int count,
                                                     MPI_Datatype datatype, int dest, int tag,
                                                     MPI_Comm comm, MPI_Request *request)
{
    return PMPI_Isend(buf, count, datatype, loses_messages ? MPI_PROC_NULL : dest, tag, comm,
                      request);
}

__attribute__((visibility("default"))) int MPI_Test(MPI_Request *request, int *flag,
                                                    MPI_Status *status)
{
    *flag = 0;
    return is_paused ? MPI_SUCCESS : PMPI_Test(request, flag, status);
}

static void expect(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "mpi_stall: %s went wrong; last error: %s\n", what, convoy_last_error());
    exit(1);
}

/* Returns once both ranks are on that path. */
static void reduce_until_on(convoy_member *member, const char *path)
{
    for (int32_t there = 0; !there; usleep(1000)) {
        convoy_tensor tensor = convoy_vector(&there, CONVOY_INT32, 1);
        there = strcmp(convoy_path_to(member, 1 - convoy_self(member)), path) == 0;
        expect(convoy_allreduce(convoy_world(member), &tensor, &tensor, CONVOY_MIN, NULL) ==
                   CONVOY_OK,
               path);
    }
}

static void flood(convoy_member *member)
{
    static char bytes[1 << 16];
    convoy_tensor tensor = convoy_vector(bytes, CONVOY_UINT8, sizeof bytes);
    bool sends = convoy_self(member) == 0;
    if (!sends)
        usleep(200000);
    for (int i = 0; i < 14; i++)
        expect((sends ? convoy_send(member, 1, 0, &tensor, NULL)
                      : convoy_recv(member, 0, 0, &tensor, NULL, NULL)) == CONVOY_OK,
               "a message");
    MPI_Barrier(MPI_COMM_WORLD);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    const char *what = argc > 1 ? argv[1] : "";
    bool stops = strcmp(what, "stops") == 0;
    convoy_member *member;
    float value = 1;
    convoy_tensor tensor = convoy_vector(&value, CONVOY_FLOAT32, 1);
    expect(convoy_init_mpi(MPI_COMM_WORLD, NULL, &member) == CONVOY_OK, "init");
    convoy_group *world = convoy_world(member);
    expect(convoy_allreduce(world, &tensor, &tensor, CONVOY_SUM, NULL) == CONVOY_OK, "the first");
    MPI_Barrier(MPI_COMM_WORLD);

    loses_messages = stops;
    if (strcmp(what, "computes") == 0 && convoy_rank(world) == 1)
        sleep(COMPUTING_SECONDS);
    if (strcmp(what, "floods") == 0)
        flood(member);
    if (strcmp(what, "pauses") == 0) {
        is_paused = true;
        reduce_until_on(member, "tcp");
        is_paused = false;
        reduce_until_on(member, "mpi");
    }
    convoy_status status = convoy_allreduce(world, &tensor, &tensor, CONVOY_SUM, NULL);
    expect(stops ? status == CONVOY_ERR_UNREACHABLE &&
                       strstr(convoy_last_error(), "mpi: it has stopped carrying data")
                 : status == CONVOY_OK && value == 4,
           "the second");
    MPI_Barrier(MPI_COMM_WORLD);
    expect(convoy_leave(member) == CONVOY_OK || stops, "leaving");
    MPI_Finalize();
    return 0;
}
