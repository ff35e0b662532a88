/* The suite's own channel between all processes. It is MPI, so it works while Convoy is blocked or
 * broken, and waiting in it advances nothing in Convoy. For the main thread only. */
#ifndef CONFORMANCE_SIDE_H
#define CONFORMANCE_SIDE_H

#include <mpi.h>
#include <stddef.h>

/* MPI_Wait that sleeps: MPI's own spinning would starve the ranks under test of cores. */
void side_wait(MPI_Request *request);

void side_barrier(void);
void side_broadcast(void *bytes, size_t size, int root);
void side_allgather(const void *mine, void *all, size_t size);

/* Fails unless every process passes the same bytes. */
void side_expect_same(const void *bytes, size_t size);

#endif
