/* Cases for what the library leaves alone in the process: signals, descriptors, threads and forks.
 * That stdout stays empty is checked after every case. */
#include "exercise.h"

#include <dirent.h>
#include <dlfcn.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static void work(struct job *job)
{
    run_exercise(plan_allreduce(job->world, &job->common, CONVOY_INT32, CONVOY_SUM, MIB / 4, true),
                 job->world);
    expect_commit(job->world, true, true);
}

struct signal_state {
    struct sigaction actions[NSIG];
    sigset_t blocked;
};

static void read_signal_state(struct signal_state *state)
{
    memset(state, 0, sizeof *state);
    for (int signal = 1; signal < NSIG; signal++)
        sigaction(signal, NULL, &state->actions[signal]);
    pthread_sigmask(SIG_BLOCK, NULL, &state->blocked);
}

static void expect_signal_state(const struct signal_state *wanted)
{
    struct signal_state now;
    read_signal_state(&now);
    for (int signal = 1; signal < NSIG; signal++)
        if (now.actions[signal].sa_handler != wanted->actions[signal].sa_handler ||
            sigismember(&now.blocked, signal) != sigismember(&wanted->blocked, signal))
            FAIL("the handling of signal %d has changed", signal);
}

static void ignore(int signal)
{
    (void)signal;
}

static void signal_handlers(struct job *parent)
{
    static const int handled[] = {SIGHUP,  SIGINT, SIGPIPE, SIGTERM,
                                  SIGSEGV, SIGBUS, SIGFPE,  SIGILL};
    struct signal_state original, own;
    read_signal_state(&original);

    /* UCX installs its handlers when it is loaded, which is before any case can look. */
    for (int signal = 1; signal < NSIG; signal++) {
        Dl_info owner;
        void *code;
        memcpy(&code, &original.actions[signal].sa_handler, sizeof code);
        if (dladdr(code, &owner) &&
            (strstr(owner.dli_fname, "libucs") || strstr(owner.dli_fname, "libconvoy")))
            FAIL("%s handles signal %d", owner.dli_fname, signal);
    }

    for (size_t i = 0; i < LENGTH(handled); i++)
        sigaction(handled[i], &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESETHAND},
                  NULL);
    read_signal_state(&own);
    struct job job = job_found(parent, NULL, NULL);
    work(&job);
    expect_signal_state(&own);
    job_leave(&job);
    expect_signal_state(&own);
    for (size_t i = 0; i < LENGTH(handled); i++)
        sigaction(handled[i], &original.actions[handled[i]], NULL);
}

static int count_entries(const char *path)
{
    DIR *directory = opendir(path);
    int count = 0;
    EXPECT(directory);
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

/* The first round may start what UCX keeps for the life of the process. */
static void leave_frees(struct job *parent)
{
    int descriptors = 0, threads = 0;
    for (int round = 0; round < 3; round++) {
        struct job job = job_found(parent, NULL, NULL);
        work(&job);
        job_leave(&job);
        if (round == 0) {
            descriptors = count_entries("/proc/self/fd");
            threads = count_entries("/proc/self/task");
        }
    }
    EXPECT(count_entries("/proc/self/fd") <= descriptors);
    /* A joined thread stays listed for a moment. One that lives on ends this case as a hang. */
    describe_trial("waiting for threads to end");
    while (count_entries("/proc/self/task") > threads)
        sleep_us(1000);
}

static void expect_refusals_in_child(struct job *job, convoy_request *request)
{
    convoy_tensor nothing = convoy_vector(NULL, CONVOY_UINT8, 0);
    convoy_status statuses[] = {
        convoy_send(job->member, job->next, 0, &nothing, NULL),
        convoy_recv(job->member, job->previous, 0, &nothing, NULL, NULL),
        convoy_probe(job->member, job->previous, 0, -1, &(convoy_message *){0}),
        convoy_next_event(job->member, -1, &(convoy_event){0}),
        convoy_allreduce(job->world, &nothing, &nothing, CONVOY_SUM, NULL),
        convoy_barrier(job->world, NULL),
        convoy_commit(job->world, true, &(convoy_verdict){0}),
        convoy_cancel(request),
        convoy_wait(request),
        convoy_leave(job->member),
    };
    for (size_t i = 0; i < LENGTH(statuses); i++)
        if (statuses[i] != CONVOY_ERR_UNSUPPORTED)
            _exit(1 + (int)i);
    _exit(0);
}

static void forked_child(struct job *job)
{
    struct transfer recv = start_recv(job, job->previous, 0, MIB);
    work(job);
    pid_t child = fork();
    EXPECT(child >= 0);
    if (child == 0) {
        signal(SIGALRM, SIG_DFL);
        alarm(30); /* the watchdog did not come along */
        expect_refusals_in_child(job, recv.request);
    }
    int status;
    EXPECT_EQUAL(waitpid(child, &status, 0), child);
    EXPECT(WIFEXITED(status));
    EXPECT_EQUAL(WEXITSTATUS(status), 0);
    send_bytes(job, job->next, 0, MIB, 1);
    finish_transfer(&recv, 1);
    work(job);
}

const struct test_case process_cases[] = {
    {"process.signal_handlers", signal_handlers, 2, 2},
    {"process.leave_frees", leave_frees, 2, 2},
    {"process.forked_child", forked_child, 1, 2},
    {0},
};
