/* Two ranks on the mpi path, which below MPI_THREAD_MULTIPLE moves only inside calls. The argument
 * says what holds up their second allreduce: that rank 1 `computes`, or that the path `stops`. */
#include <convoy_mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Longer than a path may stall, with a peer_timeout of 2 s. */
enum { COMPUTING_SECONDS = 8 };

static bool loses_messages;

/* The library calls this in place of MPI's own. */
__attribute__((visibility("default"))) int MPI_Isend(const void *buf, int count,
                                                     MPI_Datatype datatype, int dest, int tag,
                                                     MPI_Comm comm, MPI_Request *request)
{
    return PMPI_Isend(buf, count, datatype, loses_messages ? MPI_PROC_NULL : dest, tag, comm,
                      request);
}

static void expect(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "mpi_stall: %s went wrong; last error: %s\n", what, convoy_last_error());
    exit(1);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    bool stops = argc > 1 && strcmp(argv[1], "stops") == 0;
    convoy_member *member;
    float value = 1;
    convoy_tensor tensor = convoy_vector(&value, CONVOY_FLOAT32, 1);
    expect(convoy_init_mpi(MPI_COMM_WORLD, NULL, &member) == CONVOY_OK, "init");
    convoy_group *world = convoy_world(member);
    expect(convoy_allreduce(world, &tensor, &tensor, CONVOY_SUM, NULL) == CONVOY_OK, "the first");
    MPI_Barrier(MPI_COMM_WORLD);

    loses_messages = stops;
    if (!stops && convoy_rank(world) == 1)
        sleep(COMPUTING_SECONDS);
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
