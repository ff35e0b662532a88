/* What containers, schedulers and daemons do to the process that a member lives in. */
#include "faults.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

static void take_a_step(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    EXPECT_OK(checked_allreduce(world, SMALL));
    EXPECT_OK(checked_allreduce(world, LARGE / 8));
    expect_commit(world, true, true, 0);
}

/* A loss makes every survivor log a warning. */
static void outlive_victim(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    take_a_step(member);
    rig_mark("ready");
    if (rig_self == victim)
        rig_idle();
    EXPECT_LOSS(checked_allreduce(world, SMALL), victim);
    expect_commit(world, false, false, 1);
    take_a_step(member);
}

static void lose_one_of_three(void (*prepare)(void), rig_role *role)
{
    rig_prepare = prepare;
    choose_victim(3);
    rig_found(3, role);
    rig_await("ready", 3);
    rig_kill(victim);
}

/* ---- The standard streams ---- */

static void close_streams(void)
{
    rig_complaints = dup(STDERR_FILENO);
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        EXPECT(close(fd) == 0);
}

/* Had a socket got one of these numbers, what the program prints would go to a peer. */
static void print_in_vain(convoy_member *member)
{
    char byte;
    take_a_step(member);
    EXPECT(read(STDIN_FILENO, &byte, 1) < 0 && errno == EBADF);
    EXPECT(write(STDOUT_FILENO, "progress", 8) < 0 && errno == EBADF);
    EXPECT(write(STDERR_FILENO, "progress", 8) < 0 && errno == EBADF);
    outlive_victim(member);
}

static void standard_streams_are_closed(void)
{
    lose_one_of_three(close_streams, print_in_vain);
}

static int log_pipe[2];

static void log_into_pipe(void)
{
    rig_complaints = dup(STDERR_FILENO);
    EXPECT(pipe(log_pipe) == 0 && dup2(log_pipe[1], STDERR_FILENO) >= 0);
    rig_set("log", "info");
}

static void fill_log(void)
{
    log_into_pipe();
    int size = fcntl(STDERR_FILENO, F_GETPIPE_SZ);
    char *filling = calloc(1, (size_t)size);
    EXPECT(filling && write(STDERR_FILENO, filling, (size_t)size) == size);
    free(filling);
}

static void reader_of_the_log_has_stalled(void)
{
    lose_one_of_three(fill_log, outlive_victim);
}

static void orphan_log(void)
{
    log_into_pipe();
    EXPECT(close(log_pipe[0]) == 0 && signal(SIGPIPE, SIG_DFL) != SIG_ERR);
}

static void reader_of_the_log_is_gone(void)
{
    lose_one_of_three(orphan_log, outlive_victim);
}

/* ---- Limits and signals ---- */

static void use_up_low_descriptors(void)
{
    struct rlimit limit;
    EXPECT(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = limit.rlim_max;
    EXPECT(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    for (int fd = 0; fd < FD_SETSIZE;)
        EXPECT((fd = dup(STDERR_FILENO)) >= 0);
}

static void descriptors_are_too_high_for_select(void)
{
    lose_one_of_three(use_up_low_descriptors, outlive_victim);
}

static void shrink_stacks(void)
{
    pthread_attr_t small;
    EXPECT(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, 256 << 10) == 0);
    EXPECT(pthread_setattr_default_np(&small) == 0 && pthread_attr_destroy(&small) == 0);
}

static void *run_thread(void *member)
{
    outlive_victim(member);
    return NULL;
}

static void call_from_a_thread(convoy_member *member)
{
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, run_thread, member) == 0);
    EXPECT(pthread_join(thread, NULL) == 0);
}

static void threads_have_small_stacks(void)
{
    lose_one_of_three(shrink_stacks, call_from_a_thread);
}

static void take_sample(int signal_number)
{
    (void)signal_number;
}

/* Without SA_RESTART, each signal fails the system call that it meets. */
static void start_sampling(void)
{
    EXPECT(sigaction(SIGALRM, &(struct sigaction){.sa_handler = take_sample}, NULL) == 0);
    EXPECT(setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL) == 0);
}

static void visit_founder(convoy_member *member)
{
    exchange_with(member, 0);
    EXPECT_OK(rig_leave());
}

static void receive_visitor(convoy_member *member)
{
    convoy_event event;
    double start = rig_seconds();
    EXPECT_STATUS(convoy_next_event(member, 100, &event), CONVOY_ERR_TIMEOUT);
    EXPECT(rig_seconds() - start >= 0.1);
    rig_mark("waited");
    expect_event(member, CONVOY_EVENT_JOINED, rig_at(1));
    exchange_with(member, rig_at(1)->id);
    expect_event(member, CONVOY_EVENT_LEFT, rig_at(1));
}

static void profiler_interrupts_every_system_call(void)
{
    rig_prepare = start_sampling;
    rig_create(receive_visitor);
    rig_await("waited", 1);
    rig_join(RIG_WHERE, visit_founder);
}

/* ---- Containers ---- */

static void exchange_in_pairs(convoy_member *member)
{
    exchange_with(member, convoy_self(member) ^ 1);
    take_a_step(member);
}

static void no_directory_is_writable(void)
{
    EXPECT(mount(NULL, "/dev/shm", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL) == 0);
    EXPECT(chdir("/dev/shm") == 0 && setenv("TMPDIR", "/dev/shm", 1) == 0 && unsetenv("HOME") == 0);
    rig_set("address_file", NULL);
    rig_found(2, exchange_in_pairs);
}

static void take_the_common_name(void)
{
    EXPECT(sethostname("worker", strlen("worker")) == 0);
    rig_set("name", NULL);
}

static void meet_twin(convoy_member *member)
{
    char names[2][CONVOY_MAX_NAME];
    for (convoy_id id = 0; id < 2; id++)
        EXPECT_OK(convoy_name_of(member, id, names[id]));
    EXPECT(strcmp(names[0], names[1]) == 0);
    exchange_in_pairs(member);
}

static void containers_have_the_same_host_name_and_process_id(void)
{
    rig_prepare = take_the_common_name;
    rig_found(2, meet_twin);
}

/* Hosts booted at different times, so their monotonic clocks have nothing in common. */
static void shift_clock(void)
{
    static const int days[] = {400, 0, 30, 7};
    EXPECT(unshare(CLONE_NEWTIME) == 0);
    int offsets = open("/proc/self/timens_offsets", O_WRONLY | O_CLOEXEC);
    EXPECT(dprintf(offsets, "monotonic %d 0\n", days[rig_self->number] * 86400) > 0);
    int shifted = open("/proc/self/ns/time_for_children", O_RDONLY | O_CLOEXEC);
    EXPECT(setns(shifted, CLONE_NEWTIME) == 0 && close(shifted) == 0 && close(offsets) == 0);
}

static void outlive_victim_and_admit(convoy_member *member)
{
    outlive_victim(member);
    rig_mark("survived");
    while (convoy_size(convoy_world(member)) < 3)
        expect_commit(convoy_world(member), true, true, 0);
    take_a_step(member);
}

static void enter_and_step(convoy_member *member)
{
    convoy_group *world;
    EXPECT_OK(convoy_enter(member, "world", &world));
    take_a_step(member);
}

static void clocks_of_hosts_are_months_apart(void)
{
    lose_one_of_three(shift_clock, outlive_victim_and_admit);
    rig_await("survived", 2);
    rig_join(RIG_WHERE, enter_and_step);
}

/* ---- Neighbours ---- */

static void keep_to_own_job(convoy_member *member)
{
    take_a_step(member);
    rig_mark("running");
    rig_await("running", 4);
    take_a_step(member);
    expect_no_event(member);
    EXPECT_EQUAL(count_members(member), 2);
    rig_mark("counted");
    rig_await("counted", 4);
}

static void two_jobs_share_a_host_a_port_range_and_a_secret(void)
{
    rig_set("address_file", NULL);
    rig_set("port_range", "5000-5015");
    rig_set("secret", "the same for both");
    rig_found(2, keep_to_own_job);
    rig_found(2, keep_to_own_job);
}

static void step_until_killed(convoy_member *member)
{
    take_a_step(member);
    rig_mark("ready");
    rig_idle();
}

/* A connection in TIME_WAIT would hold its port against UCX. Either end may be the first to close.
 */
static void requeued_job_starts_at_once_in_the_same_port_range(void)
{
    rig_set("port_range", rig_current_fabric == RIG_SHM ? "5000-5001" : "5000-5003");
    for (int round = 0; round < 6; round++) {
        rig_found(2, step_until_killed);
        rig_await("ready", 2 * round + 2);
        rig_kill(rig_at(2 * round + round % 2));
        rig_kill(rig_at(2 * round + 1 - round % 2));
    }
    for (int round = 0; round < 3; round++) {
        rig_found(2, take_a_step);
        rig_finish();
    }
}

static void twelve_members_use_every_port_of_their_range(void)
{
    rig_set("port_range", "5000-5023");
    rig_found(12, take_a_step);
}

static void find_no_port(convoy_member *member)
{
    EXPECT_STATUS(pattern_send(member, 1 - convoy_self(member), LARGE, 0), CONVOY_ERR_UNREACHABLE);
    EXPECT_PHRASES(convoy_last_error(), "no port of 5000-5002 is free", "`port_range`");
    rig_mark("failed");
    rig_await("failed", 2);
}

static void port_range_is_one_port_short(void)
{
    rig_set("port_range", "5000-5002");
    rig_found(2, find_no_port);
}

const rig_case surrounding_cases[] = {
    RIG_CASE(standard_streams_are_closed, RIG_SHM | RIG_TCP),
    RIG_CASE(reader_of_the_log_has_stalled, RIG_SHM),
    RIG_CASE(reader_of_the_log_is_gone, RIG_SHM),
    RIG_CASE(descriptors_are_too_high_for_select, RIG_SHM | RIG_TCP),
    RIG_CASE(threads_have_small_stacks, RIG_SHM | RIG_TCP),
    RIG_CASE(profiler_interrupts_every_system_call, RIG_SHM | RIG_TCP),
    RIG_CASE(no_directory_is_writable, RIG_SHM | RIG_TCP),
    RIG_CASE(containers_have_the_same_host_name_and_process_id, RIG_HOSTS),
    RIG_CASE(clocks_of_hosts_are_months_apart, RIG_HOSTS),
    RIG_CASE(two_jobs_share_a_host_a_port_range_and_a_secret, RIG_SHM | RIG_TCP),
    RIG_CASE(requeued_job_starts_at_once_in_the_same_port_range, RIG_SHM | RIG_TCP),
    RIG_CASE(twelve_members_use_every_port_of_their_range, RIG_TCP),
    RIG_CASE(port_range_is_one_port_short, RIG_TCP),
    {0},
};
