/* Convoy for programs that MPI starts. Build with pkg-config's `convoy-mpi`. */
#ifndef CONVOY_MPI_H
#define CONVOY_MPI_H

#include <convoy.h>
#include <mpi.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Founds a job of the processes in `comm`, any intracommunicator; all of them call this. A member's
 * id is its rank in `comm`.
 *
 * MPI must be initialised, at any thread level, and stays the caller's to finalise. Convoy works on
 * a duplicate of `comm`. It calls MPI here, in convoy_group_to_mpi and in convoy_leave, on the
 * calling thread; and to move tensors where the path is "mpi". Below MPI_THREAD_MULTIPLE that path
 * advances only inside calls from the thread that called this. Leave before MPI_Finalize.
 *
 * While a call blocks, it also lets the program's own MPI operations advance: on any thread under
 * MPI_THREAD_MULTIPLE, on the main thread under MPI_THREAD_SINGLE and MPI_THREAD_FUNNELED, and not
 * under MPI_THREAD_SERIALIZED, where only the program knows whose turn it is. Without ULFM it does
 * not in a job that is to outlive its ranks, since Open MPI would abort at a death.
 *
 * CONVOY_ERR_UNSUPPORTED if the program runs on another MPI than Convoy was built for. */
convoy_status convoy_init_mpi(MPI_Comm comm, const convoy_config *config, convoy_member **member);

/* The same, and says which ranks the caller writes for CONVOY_ANY_RANK and CONVOY_NO_RANK. */
convoy_status convoy_init_mpi_as(MPI_Comm comm, int any_source, int proc_null,
                                 const convoy_config *config, convoy_member **member);
#define convoy_init_mpi(comm, config, member) \
    convoy_init_mpi_as(comm, MPI_ANY_SOURCE, MPI_PROC_NULL, config, member)

/* Collective over `group` alone. Makes a communicator with the group's present members and ranks,
 * which the caller frees. CONVOY_ERR_UNSUPPORTED if a member did not come from convoy_init_mpi.
 * MPI builds the communicator, so a member that dies during this call is beyond Convoy's help. */
convoy_status convoy_group_to_mpi(convoy_group *group, MPI_Comm *comm);

#ifdef __cplusplus
}
#endif

#endif
