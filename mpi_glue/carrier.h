/* The mpi path: frames as MPI messages. */
#ifndef CONVOY_MPI_GLUE_CARRIER_H
#define CONVOY_MPI_GLUE_CARRIER_H

#include "wire/transport.h"

#include <mpi.h>

/* Over `comm`, whose ranks are members' ids. Below MPI_THREAD_MULTIPLE it moves only on the calling
 * thread. NULL if memory ran out. */
struct transport *carrier_create(MPI_Comm comm, int any_source, int proc_null);

/* Whether a peer may ever have sent a frame. */
bool carrier_was_used(const struct transport *transport);

void carrier_free(struct transport *transport);

bool mpi_is_running(void);

#endif
