/* Convoy and MPI behind one interface, so that the very same loops time both. */
#ifndef BENCH_LIBRARY_H
#define BENCH_LIBRARY_H

#include <convoy.h>
#include <mpi.h>

/* One piece of memory, described beforehand in each library's terms. */
struct buffer {
    convoy_tensor tensor;
    int count;
    MPI_Datatype datatype;
};

/* Any failure ends the program. */
struct library {
    const char *name;
    void (*send)(const struct buffer *buffer, int to);
    void (*receive)(const struct buffer *buffer, int from);
    /* These two use request number `slot`, below 2 * MAX_WINDOW. */
    void (*start_send)(const struct buffer *buffer, int to, int slot);
    void (*start_receive)(const struct buffer *buffer, int from, int slot);
    void (*wait_all)(int slots);
    void (*sum)(const struct buffer *in, const struct buffer *out);
};

extern const struct library convoy_library, mpi_library;

/* Collective over MPI_COMM_WORLD: founds and leaves the job that convoy_library uses. */
convoy_group *library_start(void);
void library_stop(void);

/* The path from this rank to the next, or NULL if none is open. */
const char *library_path(void);

/* MPI_DATATYPE_NULL if MPI has no such type. */
MPI_Datatype mpi_datatype(convoy_dtype dtype);

/* MPI's description is in bytes if it lacks the type, and means nothing beyond INT_MAX of them. */
struct buffer describe(void *data, size_t bytes, convoy_dtype dtype);

#endif
