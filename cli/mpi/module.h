/* The part of `convoy doctor` that needs MPI. It is loaded on demand, so that the command starts on
 * a host without MPI. Its member belongs to the installed libconvoy, as an application's does. */
#ifndef CONVOY_CLI_MPI_MODULE_H
#define CONVOY_CLI_MPI_MODULE_H

#include <convoy.h>
#include <stdbool.h>
#include <stddef.h>

#define DOCTOR_MODULE_FILE "libconvoy-doctor.so." CONVOY_VERSION
#define DOCTOR_MODULE_SYMBOL "convoy_doctor_module"

/* An error of MPI ends the process, as it does by default. */
struct doctor_module {
    void (*start)(int *rank, int *size);
    /* The first line of MPI's description of itself. */
    void (*describe)(char *text, size_t size, bool *has_cuda);
    /* Rank 0 gets everybody's bytes, end to end, to free; the others get NULL. */
    void *(*gather)(const void *mine, size_t size, size_t *total);
    /* From rank 0. The others sleep meanwhile, and so disturb no measurement. */
    void (*broadcast)(void *bytes, size_t size);
    /* Founds a job. Returns this member's address, or NULL and an error. */
    const char *(*found)(const convoy_config *config, const char **error);
    void (*finish)(void);
};

#endif
