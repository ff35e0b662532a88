/* What the extension needs of MPI. It lies in a module of its own, so that a joiner loads no MPI.
 * Communicators pass as Fortran handles, which are integers in every MPI. */
#ifndef CONVOY_PYTHON_MPI_CALLS_H
#define CONVOY_PYTHON_MPI_CALLS_H

#include <convoy.h>

#define MPI_CALLS_MODULE "libconvoy-python-mpi.so"
#define MPI_CALLS_SYMBOL "convoy_python_mpi"

struct mpi_calls {
    /* NULL is MPI_COMM_WORLD, and starts MPI if nobody has. */
    convoy_status (*init)(const int *comm, const convoy_config *config, convoy_member **member);
    convoy_status (*group_to_mpi)(convoy_group *group, int *comm);
};

#endif
