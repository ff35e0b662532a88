/* MPI as a launcher. This is a library of its own, and calls only what libconvoy exports. */
#include "carrier.h"

#include "api/private.h"

#include <convoy_mpi.h>

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct context {
    MPI_Comm comm; /* a duplicate, so that the application's traffic is never touched */
    struct transport *carrier;
};

static convoy_status fail_mpi(const char *call, int error)
{
    char reason[MPI_MAX_ERROR_STRING] = "", text[MPI_MAX_ERROR_STRING + 64];
    int length;
    MPI_Error_string(error, reason, &length);
    (void)snprintf(text, sizeof text, "%s failed: %s", call, reason);
    return convoy_set_error(CONVOY_ERR_RESOURCE, text);
}

static convoy_status fail_not_running(void)
{
    return convoy_set_error(CONVOY_ERR_ARGUMENT,
                            "argument `comm` needs MPI, between MPI_Init and MPI_Finalize");
}

static int allgather(void *argument, const void *mine, void *all, size_t size)
{
    const struct context *context = argument;
    return size > INT_MAX || MPI_Allgather(mine, (int)size, MPI_BYTE, all, (int)size, MPI_BYTE,
                                           context->comm) != MPI_SUCCESS;
}

/* MPI calls freeing collective, but Open MPI does it locally, so dead ranks do not hold it up.
 * A communicator that has carried frames is left to MPI_Finalize: a late frame would be taken for
 * a message on the next communicator that gets its number. */
static void release(void *argument)
{
    struct context *context = argument;
    if (mpi_is_running() && !(context->carrier && carrier_was_used(context->carrier)))
        MPI_Comm_free(&context->comm);
    if (context->carrier)
        carrier_free(context->carrier);
    free(context);
}

/* Longer than any MPI's MPI_MAX_LIBRARY_VERSION_STRING. */
enum { VERSION_SIZE = 16384 };

static void ask_version(int (*ask)(char *, int *), char version[VERSION_SIZE])
{
    int length;
    ask(version, &length);
    version[strcspn(version, ",\r\n")] = '\0';
    for (char *tab = version; (tab = strchr(tab, '\t'));)
        *tab = ' ';
}

/* The loader binds this library's MPI calls to the program's MPI, which would crash on handles of
 * another. The one that it was linked with is found among its own dependencies. */
convoy_status convoy_private_check_mpi(void)
{
    Dl_info self;
    int (*linked)(char *, int *) = NULL;
    void *library =
        dladdr((void *)allgather, &self) ? dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (library) {
        *(void **)&linked = dlsym(library, "PMPI_Get_library_version");
        dlclose(library);
    }
    if (!linked || linked == PMPI_Get_library_version)
        return CONVOY_OK;
    char own[VERSION_SIZE] = "", programs[VERSION_SIZE] = "", text[512];
    ask_version(linked, own);
    ask_version(PMPI_Get_library_version, programs);
    if (strcmp(own, programs) == 0)
        return CONVOY_OK;
    (void)snprintf(text, sizeof text,
                   "the program is linked with another MPI (%.128s) than Convoy was built for "
                   "(%.128s); build both with the same mpicc (configure --with-mpi=PREFIX)",
                   programs, own);
    return convoy_set_error(CONVOY_ERR_UNSUPPORTED, text);
}

convoy_status convoy_init_mpi_as(MPI_Comm comm, int any_source, int proc_null,
                                 const convoy_config *config, convoy_member **member)
{
    if (member)
        *member = NULL;
    if (convoy_private_check_mpi() != CONVOY_OK)
        return CONVOY_ERR_UNSUPPORTED;
    if (any_source >= 0 || proc_null >= 0 || any_source == proc_null)
        return convoy_set_error(
            CONVOY_ERR_ARGUMENT,
            "arguments `any_source` and `proc_null` must be negative, and differ");
    if (!mpi_is_running())
        return fail_not_running();
    int is_inter = 0;
    if (comm == MPI_COMM_NULL || MPI_Comm_test_inter(comm, &is_inter) != MPI_SUCCESS || is_inter)
        return convoy_set_error(CONVOY_ERR_ARGUMENT, "argument `comm` is no intracommunicator");

    struct context *context = malloc(sizeof *context);
    if (!context)
        return convoy_set_error(CONVOY_ERR_RESOURCE, "out of memory");
    int error = MPI_Comm_dup(comm, &context->comm);
    if (error != MPI_SUCCESS) {
        free(context);
        return fail_mpi("MPI_Comm_dup", error);
    }
    MPI_Comm_set_errhandler(context->comm, MPI_ERRORS_RETURN);
    context->carrier = carrier_create(context->comm, any_source, proc_null);
    if (!context->carrier) {
        release(context);
        return convoy_set_error(CONVOY_ERR_RESOURCE, "out of memory");
    }
    convoy_launcher launcher = {.allgather = allgather,
                                .release = release,
                                .context = context,
                                .internal = context->carrier};
    MPI_Comm_rank(context->comm, &launcher.rank);
    MPI_Comm_size(context->comm, &launcher.size);
    return convoy_init(&launcher, config, member);
}

/* For callers without the header's macro. */
convoy_status(convoy_init_mpi)(MPI_Comm comm, const convoy_config *config, convoy_member **member)
{
    return convoy_init_mpi_as(comm, -1, -2, config, member);
}

/* Unlike MPI_Comm_split, MPI_Comm_create_group needs no ranks but the group's own. */
static convoy_status create_comm(MPI_Comm founders, const int *ranks, int size, MPI_Comm *comm)
{
    MPI_Group all, chosen;
    int error = MPI_Comm_group(founders, &all);
    if (error != MPI_SUCCESS)
        return fail_mpi("MPI_Comm_group", error);
    error = MPI_Group_incl(all, size, ranks, &chosen);
    MPI_Group_free(&all);
    if (error != MPI_SUCCESS)
        return fail_mpi("MPI_Group_incl", error);
    error = MPI_Comm_create_group(founders, chosen, 0, comm);
    MPI_Group_free(&chosen);
    if (error != MPI_SUCCESS)
        return fail_mpi("MPI_Comm_create_group", error);
    MPI_Comm_set_errhandler(*comm, MPI_ERRORS_ARE_FATAL); /* MPI's default, not the duplicate's */
    return CONVOY_OK;
}

convoy_status convoy_group_to_mpi(convoy_group *group, MPI_Comm *comm)
{
    if (!comm)
        return convoy_refuse(group,
                             convoy_set_error(CONVOY_ERR_ARGUMENT, "argument `comm` is NULL"));
    *comm = MPI_COMM_NULL;
    if (!group)
        return convoy_set_error(CONVOY_ERR_ARGUMENT, "argument `group` is NULL");
    const convoy_launcher *launcher = convoy_private_launcher_of(group);
    if (!launcher || launcher->allgather != allgather)
        return convoy_set_error(CONVOY_ERR_UNSUPPORTED,
                                "the group has a member that did not come from convoy_init_mpi, "
                                "and so has no MPI rank");
    if (!mpi_is_running())
        return convoy_refuse(group, fail_not_running());
    int size = convoy_size(group);
    int *ranks = calloc((size_t)size, sizeof *ranks);
    if (!ranks)
        return convoy_refuse(group, convoy_set_error(CONVOY_ERR_RESOURCE, "out of memory"));
    for (int rank = 0; rank < size; rank++)
        ranks[rank] = (int)convoy_id_of(group, rank);

    /* MPI would wait forever for a member that is already lost. */
    convoy_status status = convoy_barrier(group, NULL);
    if (status == CONVOY_OK)
        status = create_comm(((const struct context *)launcher->context)->comm, ranks, size, comm);
    free(ranks);
    return status;
}
