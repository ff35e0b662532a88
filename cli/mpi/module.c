/* MPI for the doctor. */
#include "module.h"

#include <convoy_mpi.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int own_rank, job_size;
static convoy_member *member;

/* At a lower level the mpi path would not advance while this thread waits. */
static void start(int *rank, int *size)
{
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &own_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &job_size);
    *rank = own_rank;
    *size = job_size;
}

static void describe(char *text, size_t size, bool *has_cuda)
{
    char version[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    int length;
    MPI_Get_library_version(version, &length);
    (void)snprintf(text, size, "%.*s", (int)strcspn(version, ",\n"), version);
    int (*query)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "MPIX_Query_cuda_support");
    *has_cuda = query && query();
}

static _Noreturn void run_out_of_memory(void)
{
    fputs("convoy: out of memory\n", stderr);
    abort();
}

static void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (!memory)
        run_out_of_memory();
    return memory;
}

static void *gather(const void *mine, size_t size, size_t *total)
{
    int own = (int)size, *sizes = allocate(2 * (size_t)job_size, sizeof *sizes);
    int *offsets = sizes + job_size;
    MPI_Gather(&own, 1, MPI_INT, sizes, 1, MPI_INT, 0, MPI_COMM_WORLD);
    for (int rank = 0; rank < job_size; rank++)
        offsets[rank + 1] = offsets[rank] + sizes[rank];
    *total = (size_t)offsets[job_size];
    void *all = own_rank == 0 ? allocate(*total, 1) : NULL;
    MPI_Gatherv(mine, own, MPI_BYTE, all, sizes, offsets, MPI_BYTE, 0, MPI_COMM_WORLD);
    free(sizes);
    return all;
}

static void broadcast(void *bytes, size_t size)
{
    MPI_Request request;
    MPI_Ibcast(bytes, (int)size, MPI_BYTE, 0, MPI_COMM_WORLD, &request);
    for (int done = 0; MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE), !done;)
        usleep(10000);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static const char *found(const convoy_config *config, const char **error)
{
    convoy_init_mpi(MPI_COMM_WORLD, config, &member);
    *error = convoy_last_error();
    return convoy_address(member);
}

static void finish(void)
{
    if (member)
        convoy_leave(member);
    MPI_Finalize();
}

const struct doctor_module convoy_doctor_module = {start,     describe, gather,
                                                   broadcast, found,    finish};
