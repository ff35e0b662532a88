/* The doctor under mpirun: the ranks check their hosts and found a job, which rank 0 then examines
 * like any other.
 *
 * Between hosts that cannot reach each other MPI itself hangs, beyond any interruption. So a second
 * thread keeps a deadline, and at that deadline prints the report and ends the process. */
#include "doctor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* For MPI to start, which includes waiting for the checks of the slowest host. */
#define START_ALLOWANCE (60 * SECOND)

/* So that rank 0 has printed the report before another rank's exit ends the job. */
#define HEAD_START (5 * SECOND)

struct watchdog {
    pthread_mutex_t lock; /* the main thread holds it except while it is in MPI */
    const char *step;     /* NULL once the report is out */
    int64_t began, patience;
    int rank;
    enum exit_code code;
    struct report report;
    const struct options *options;
};

static int number_from(const char *const *variables)
{
    for (; *variables; variables++) {
        const char *value = getenv(*variables);
        if (value)
            return (int)strtol(value, NULL, 10);
    }
    return -1;
}

static int launch_rank(void)
{
    return number_from(
        (const char *const[]){"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", NULL});
}

bool is_launched(void)
{
    return launch_rank() >= 0;
}

static bool is_first_on_host(void)
{
    return number_from((const char *const[]){"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                                             "SLURM_LOCALID", NULL}) <= 0;
}

static _Noreturn void bite(struct watchdog *dog)
{
    if (dog->step) {
        findings_add(&dog->report.findings, LEVEL_ERROR, "mpi",
                     "Check routes and firewalls between the hosts. If MPI picks a wrong network, "
                     "name one: --mca btl_tcp_if_include eth0. A job that starts without MPI can "
                     "be examined with convoy doctor ADDRESS.",
                     "MPI has not managed to %s within %s, so the hosts probably cannot reach each "
                     "other, and no pair was measured",
                     dog->step, format_duration(dog->patience).text);
        dog->code = EXIT_PROBLEM;
        if (dog->rank == 0)
            report_print(&dog->report, dog->options);
        else
            fprintf(stderr, "convoy: rank %d: MPI has not managed to %s\n", dog->rank, dog->step);
    }
    fflush(stdout);
    _exit((int)dog->code);
}

static void *watch(void *argument)
{
    struct watchdog *dog = argument;
    for (;;) {
        usleep(100000);
        pthread_mutex_lock(&dog->lock);
        if (clock_now() - dog->began - (dog->rank == 0 ? 0 : HEAD_START) > dog->patience)
            bite(dog);
        pthread_mutex_unlock(&dog->lock);
    }
    return NULL;
}

static void begin_step(struct watchdog *dog, const char *step, int64_t patience)
{
    dog->step = step;
    dog->began = clock_now();
    dog->patience = patience;
    pthread_mutex_unlock(&dog->lock);
}

static void end_step(struct watchdog *dog)
{
    pthread_mutex_lock(&dog->lock);
    dog->patience = NEVER;
}

static void sign_findings(struct findings *findings)
{
    char name[HOST_SIZE] = "";
    gethostname(name, sizeof name - 1);
    for (size_t i = 0; i < findings->count; i++)
        text_escape(findings->items[i].host, CONVOY_MAX_NAME, name, strlen(name));
}

static void compare_hosts(struct findings *findings, const char *topic)
{
    struct finding first = {0};
    for (size_t i = 0; i < findings->count; i++) {
        struct finding other = findings->items[i];
        if (other.level != LEVEL_OK || strcmp(other.topic, topic) != 0)
            continue;
        if (!first.host[0])
            first = other;
        if (strcmp(first.text, other.text) != 0) {
            findings_add(findings, LEVEL_WARNING, topic, "Install the same build on every host.",
                         "%s has %s, but %s has %s", first.host, first.text, other.host,
                         other.text);
            return;
        }
    }
}

static void gather_findings(struct watchdog *dog, const struct doctor_module *mpi)
{
    struct findings *findings = &dog->report.findings;
    size_t size;
    begin_step(dog, "gather a message from each rank", dog->options->timeout);
    struct finding *all = mpi->gather(findings->items, findings->count * sizeof *all, &size);
    end_step(dog);
    for (size_t i = findings->count; all && i < size / sizeof *all; i++)
        findings_adopt(findings, &all[i]);
    free(all);
    compare_hosts(findings, "convoy");
    compare_hosts(findings, "ucx");
    compare_hosts(findings, "mpi");
}

/* Its members wait for nobody and give up on nobody: that would hide all pairs behind one. The
 * module hands this to the shared library, which is of the same release. */
static convoy_config *configure_job(const char *secret)
{
    convoy_config *config;
    if (convoy_config_create(&config) != CONVOY_OK ||
        convoy_config_set(config, "secret", secret) != CONVOY_OK ||
        convoy_config_set(config, "peer_timeout", "24h") != CONVOY_OK)
        exit((int)report_failure(&(struct options){0}, CONVOY_ERR_RESOURCE));
    settings_skip_meeting(config);
    return config;
}

static void examine_job(struct watchdog *dog, const struct doctor_module *mpi, const char *secret)
{
    const char *error;
    convoy_config *config = configure_job(secret);
    begin_step(dog, "exchange the ranks' addresses", dog->options->timeout);
    const char *address = mpi->found(config, &error);
    end_step(dog);
    convoy_config_free(config);
    if (!address)
        findings_add(&dog->report.findings, LEVEL_ERROR, "init",
                     "docs/troubleshooting.md lists each message.", "no job can be founded: %s",
                     error);
    else if (dog->rank == 0 &&
             report_add_job(&dog->report, address, secret, dog->options->timeout) != CONVOY_OK)
        findings_add(&dog->report.findings, LEVEL_ERROR, "control",
                     "Let this host reach its own addresses.", "%s", convoy_last_error());
}

static void run_steps(struct watchdog *dog, const struct doctor_module *mpi,
                      char secret[SECRET_TEXT_SIZE])
{
    int64_t timeout = dog->options->timeout;
    int rank, size;
    begin_step(dog, "start", START_ALLOWANCE + timeout);
    mpi->start(&rank, &size);
    end_step(dog);
    dog->rank = rank;
    if (is_first_on_host())
        check_started_mpi(&dog->report.findings, mpi);
    sign_findings(&dog->report.findings);
    gather_findings(dog, mpi);
    begin_step(dog, "broadcast a message", timeout);
    mpi->broadcast(secret, SECRET_TEXT_SIZE);
    end_step(dog);
    examine_job(dog, mpi, secret);
    if (rank == 0)
        dog->code = report_print(&dog->report, dog->options);
    fflush(stdout);

    /* Rank 0 is bounded by its timeouts, and its exit ends the others. */
    begin_step(dog, NULL, rank == 0 ? timeout : NEVER);
    enum exit_code code = dog->code;
    mpi->broadcast(&code, sizeof code);
    end_step(dog);
    dog->code = code;
    /* A member that cannot reach another would wait to say goodbye. */
    begin_step(dog, NULL, code == EXIT_HEALTHY ? START_ALLOWANCE : SECOND);
    mpi->finish();
    end_step(dog);
}

enum exit_code doctor_run_launched(const struct options *options)
{
    static struct watchdog dog = {.lock = PTHREAD_MUTEX_INITIALIZER, .patience = NEVER};
    char secret[SECRET_TEXT_SIZE];
    dog.options = options;
    dog.rank = launch_rank();
    if (is_first_on_host())
        check_host(&dog.report.findings, false, options->timeout);
    const struct doctor_module *mpi = load_mpi();
    convoy_status status = mpi ? prepare_own_job(secret) : CONVOY_ERR_UNSUPPORTED;
    pthread_t thread;
    pthread_mutex_lock(&dog.lock);
    if (status == CONVOY_OK)
        status = process_start_thread(&thread, "convoy-watchdog", watch, &dog);
    if (status != CONVOY_OK)
        return report_failure(options, status);
    pthread_detach(thread);
    run_steps(&dog, mpi, secret);
    report_free(&dog.report);
    return dog.code;
}
