/* What the parts of `convoy doctor` share. */
#ifndef CONVOY_CLI_DOCTOR_H
#define CONVOY_CLI_DOCTOR_H

#include "mpi/module.h"
#include "pairs.h"

struct report {
    struct findings findings;
    bool has_job; /* the next two are set */
    struct survey survey;
    struct pairs pairs;
};

/* ---- doctor.c ---- */

enum { SECRET_TEXT_SIZE = 2 * JOB_KEY_SIZE + 1 };

/* Keeps a job that the doctor founds from touching a real one's address file, and from logging.
 * Draws a secret for it. */
convoy_status prepare_own_job(char secret[SECRET_TEXT_SIZE]);

/* `secret` is as for survey_take. */
convoy_status report_add_job(struct report *report, const char *address, const char *secret,
                             int64_t timeout);
enum exit_code report_print(const struct report *report, const struct options *options);
void report_free(struct report *report);

/* ---- checks.c ---- */

/* The process has no other thread yet. Unless `with_mpi`, the caller looks at MPI by itself. */
void check_host(struct findings *findings, bool with_mpi, int64_t timeout);

/* ---- software.c ---- */

void check_ucx(struct findings *findings);
void check_gpus(struct findings *findings);
void check_mpi_alone(struct findings *findings);
void check_started_mpi(struct findings *findings, const struct doctor_module *mpi);

/* NULL, with the reason as the last error. */
const struct doctor_module *load_mpi(void);

/* ---- launched.c ---- */

/* Whether mpirun or its like has started this process. */
bool is_launched(void);
enum exit_code doctor_run_launched(const struct options *options);

#endif
