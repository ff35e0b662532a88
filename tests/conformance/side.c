/* The suite's own channel, on nonblocking MPI collectives. */
#include "side.h"

#include "expect.h"

#include <stdlib.h>
#include <string.h>

void side_wait(MPI_Request *request)
{
    for (int done = 0, tries = 0; !done; tries++) {
        if (tries > 4)
            sleep_us(tries < 100 ? 50 : 1000);
        MPI_Test(request, &done, MPI_STATUS_IGNORE);
    }
}

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it knows MPI_Wait, but not MPI_Test

void side_barrier(void)
{
    MPI_Request request;
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    side_wait(&request);
}

void side_broadcast(void *bytes, size_t size, int root)
{
    MPI_Request request;
    MPI_Ibcast(bytes, (int)size, MPI_BYTE, root, MPI_COMM_WORLD, &request);
    side_wait(&request);
}

void side_allgather(const void *mine, void *all, size_t size)
{
    MPI_Request request;
    MPI_Iallgather(mine, (int)size, MPI_BYTE, all, (int)size, MPI_BYTE, MPI_COMM_WORLD, &request);
    side_wait(&request);
}

// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

void side_expect_same(const void *bytes, size_t size)
{
    void *first = memcpy(allocate(size), bytes, size);
    side_broadcast(first, size, 0);
    if (memcmp(first, bytes, size) != 0)
        FAIL("this rank's bytes differ from those of rank 0");
    free(first);
}
