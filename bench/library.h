/* Convoy and MPI behind one interface, so that the very same loops time both. */
#ifndef BENCH_LIBRARY_H
#define BENCH_LIBRARY_H

#include "bench.h"

#include <mpi.h>

enum { ROOT = 0, TAG = 0, MAX_REQUESTS = MAX_POSTED, MAX_EDGES = 6 };

_Static_assert(MAX_REQUESTS >= 2 * MAX_WINDOW, "bibw sends and receives a window at once");

/* One piece of memory, described beforehand in each library's terms. */
struct buffer {
    convoy_tensor tensor;
    int count; /* in one rank's part */
    MPI_Datatype datatype;
};

enum collective {
    ALLREDUCE,
    REDUCE,
    REDUCE_SCATTER,
    BROADCAST,
    ALLGATHER,
    ALLTOALL,
    GATHER,
    SCATTER,
    BARRIER,
    COLLECTIVE_COUNT
};

/* Of an all-to-all, by rank and in each library's terms. Both buffers have the same displacements.
 */
enum { IN_COUNTS, OUT_COUNTS, DISPLACEMENTS, CUT_LISTS };
struct cuts {
    int64_t *wide[CUT_LISTS];
    int *narrow[CUT_LISTS];
};

/* Any failure ends the program. */
struct library {
    const char *name, *key; /* for people, and in JSON */
    void *(*allocate)(size_t bytes);
    void (*release)(void *memory);

    void (*send)(const struct buffer *buffer, int to, int tag);
    void (*receive)(const struct buffer *buffer, int from, int tag);

    /* Each start takes the next of MAX_REQUESTS requests, and wait_all ends them all. */
    void (*start_send)(const struct buffer *buffer, int to, int tag);
    void (*start_receive)(const struct buffer *buffer, int from, int tag);
    void (*start_allreduce)(const struct buffer *in, const struct buffer *out);
    void (*wait_all)(void);

    /* Reductions are sums. An allreduce is in place if the two have the same memory. */
    void (*collectives[COLLECTIVE_COUNT])(const struct buffer *in, const struct buffer *out);
    void (*alltoallv)(const struct buffer *in, const struct buffer *out, const struct cuts *cuts);

    /* One exchange at a time, of MAX_EDGES two-dimensional tensors each way. */
    void (*plan_create)(const convoy_edge *sends, const convoy_edge *receives);
    void (*plan_run)(void);
    void (*plan_free)(void);
};

extern const struct library convoy_library, mpi_library,
    nccl_library; /* the last has only collectives */

/* Collective over MPI_COMM_WORLD. */
void library_start_nccl(void);

/* Collective over MPI_COMM_WORLD: founds and leaves the job that convoy_library uses. */
convoy_group *library_start(void);
void library_stop(void);

/* The path from this rank to the next, or NULL if none is open. */
const char *library_path(void);

/* MPI_DATATYPE_NULL if MPI has no such type. */
MPI_Datatype mpi_datatype(convoy_dtype dtype);

/* Describes `parts` times `bytes`. MPI's description is in bytes if it lacks the type, and means
 * nothing beyond INT_MAX of them. */
struct buffer describe(void *data, size_t bytes, int parts, convoy_dtype dtype);

#endif
