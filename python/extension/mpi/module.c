/* The calls of mpi_calls.h. */
#include "../mpi_calls.h"

#include <convoy_mpi.h>

#include <stdlib.h>
#include <unistd.h>

static pid_t starter;

/* A rank that has failed skips MPI_Finalize, so that mpirun ends the job. */
static void finalize(int exit_status, void *unused)
{
    (void)unused;
    int finalized;
    if (exit_status == 0 && getpid() == starter && MPI_Finalized(&finalized) == MPI_SUCCESS &&
        !finalized)
        MPI_Finalize();
}

static convoy_status init(const int *comm, const convoy_config *config, convoy_member **member)
{
    int initialized = 0, finalized = 0, level;
    MPI_Initialized(&initialized);
    MPI_Finalized(&finalized);
    if (finalized)
        return convoy_set_error(CONVOY_ERR_ARGUMENT, "MPI has been finalised");
    if (comm && !initialized)
        return convoy_set_error(CONVOY_ERR_ARGUMENT,
                                "argument `comm` is not of the MPI that Convoy was built with, or "
                                "that MPI is not initialised");
    if (!initialized) {
        /* Otherwise Open MPI's MPI_Finalize waits for all ranks, and at times for a dead one. */
        setenv("OMPI_MCA_async_mpi_finalize", "1", 0);
        if (MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level) != MPI_SUCCESS)
            return convoy_set_error(CONVOY_ERR_RESOURCE, "MPI_Init_thread failed");
        starter = getpid();
        on_exit(finalize, NULL);
    }
    return convoy_init_mpi(comm ? MPI_Comm_f2c(*comm) : MPI_COMM_WORLD, config, member);
}

static convoy_status group_to_mpi(convoy_group *group, int *handle)
{
    MPI_Comm comm;
    convoy_status status = convoy_group_to_mpi(group, &comm);
    if (status == CONVOY_OK)
        *handle = MPI_Comm_c2f(comm);
    return status;
}

const struct mpi_calls convoy_python_mpi = {init, group_to_mpi};
