/* The library as a guest in a process: its errors and log lines, forks, signals and leftovers. */
#include "faults.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* ---- The first cause ---- */

enum { CROWD = 8 };

static int log_sockets[2]; /* they keep the bounds of each write */

/* Like most programs, it gives up at its first error, so that more sockets close. */
static void stop_at_first_error(convoy_member *member)
{
    int saved = dup(STDERR_FILENO);
    EXPECT(saved >= 0 && dup2(log_sockets[1], STDERR_FILENO) >= 0);
    convoy_status status;
    do
        status = checked_allreduce(convoy_world(member), ++rig_self->progress % 2 ? SMALL : 50000);
    while (status == CONVOY_OK);
    EXPECT(dup2(saved, STDERR_FILENO) >= 0);
    EXPECT_LOSS(status, victim);
    rig_mark("stopped");
    if (rig_self->number % 2 == 0)
        _exit(0);
}

static void check_log_lines(void)
{
    char culprit[CONVOY_MAX_NAME];
    (void)snprintf(culprit, sizeof culprit, "process-%d.", victim->number);
    bool spoke[CROWD] = {false};
    int lines = 0;
    char line[4096];
    for (ssize_t size; (size = recv(log_sockets[0], line, sizeof line - 1, MSG_DONTWAIT)) > 0;) {
        line[size] = '\0';
        static const char prefix[] = "convoy[process-";
        int author = size > (ssize_t)sizeof prefix ? line[sizeof prefix - 1] - '0' : -1;
        if (strncmp(line, prefix, sizeof prefix - 1) != 0 || author < 0 || author >= CROWD ||
            strchr(line, '\n') != line + size - 1)
            rig_fail("a write that is not one whole line with its member's name: %s", line);
        if (!spoke[author] && strstr(line, culprit) == NULL)
            rig_fail("a member's first warning does not name %s: %s", culprit, line);
        spoke[author] = true;
        lines++;
    }
    EXPECT(lines > 0);
}

static void blame_in_a_crowd(void (*hurt)(rig_process *))
{
    EXPECT(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, log_sockets) == 0);
    rig_set("log", "warning");
    choose_victim(CROWD);
    rig_found(CROWD, stop_at_first_error);
    WAIT_UNTIL(victim->progress > 4);
    rig_sleep_us(rig_random(10000));
    hurt(victim);
    rig_await("stopped", CROWD - 1);
    if (!victim->ended)
        rig_kill(victim);
    rig_finish();
    check_log_lines();
}

static void all_name_the_member_that_died_first(void)
{
    blame_in_a_crowd(rig_kill);
}

static void all_name_the_member_that_froze_first(void)
{
    rig_notice_silence();
    blame_in_a_crowd(rig_freeze);
}

/* ---- Forks ---- */

static void fork_each_epoch(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    for (int epoch = 0; epoch < 3; epoch++) {
        EXPECT_OK(checked_allreduce(world, LARGE / 8));
        pid_t child = fork();
        if (child == 0) {
            convoy_event event;
            convoy_verdict verdict;
            EXPECT_STATUS(pattern_send(member, 0, SMALL, 0), CONVOY_ERR_UNSUPPORTED);
            EXPECT_STATUS(checked_allreduce(world, SMALL), CONVOY_ERR_UNSUPPORTED);
            EXPECT_STATUS(convoy_commit(world, true, &verdict), CONVOY_ERR_UNSUPPORTED);
            EXPECT_STATUS(convoy_next_event(member, -1, &event), CONVOY_ERR_UNSUPPORTED);
            EXPECT_STATUS(convoy_leave(member), CONVOY_ERR_UNSUPPORTED);
            _exit(0);
        }
        int status = -1;
        EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);
        EXPECT_OK(checked_allreduce(world, SMALL));
        expect_no_event(member);
        expect_commit(world, true, true, 0);
    }
}

static void forked_children_get_errors_and_harm_nothing(void)
{
    rig_found(3, fork_each_epoch);
}

static void outlive_parent(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    EXPECT_OK(checked_allreduce(world, LARGE / 8));
    rig_mark("ready");
    if (rig_self == victim) {
        if (fork() == 0)
            rig_mark("ready");
        rig_idle();
    }
    EXPECT_LOSS(checked_allreduce(world, LARGE / 8), victim);
    expect_commit(world, false, false, 1);
}

/* The junior of two goes on only if the senior's port refuses it, which the child could prevent. */
static void living_child_does_not_hide_its_parents_death(void)
{
    victim = rig_at(0);
    rig_found(2, outlive_parent);
    rig_await("ready", 3);
    rig_kill(victim);
}

static bool maps_shared_memory(void)
{
    char line[512];
    bool found = false;
    FILE *maps = fopen("/proc/self/maps", "re");
    while (maps && fgets(line, sizeof line, maps))
        found |= strstr(line, "/SYSV") || strstr(line, "/dev/shm/");
    EXPECT(maps && fclose(maps) == 0);
    return found;
}

static bool holds_a_network_socket(void)
{
    for (int fd = STDERR_FILENO + 1; fd < 1024; fd++) {
        int family = 0;
        getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family});
        if (family == AF_INET || family == AF_INET6)
            return true;
    }
    return false;
}

static uint64_t *allocate_pattern(convoy_member *member, size_t count)
{
    void *memory;
    EXPECT_OK(convoy_alloc(member, count * sizeof(uint64_t), &memory));
    pattern_fill(memory, count, 1);
    return memory;
}

static int await_child(pid_t child)
{
    int status = -1;
    EXPECT(child > 0 && waitpid(child, &status, 0) == child);
    return status;
}

static void fork_with_a_block(convoy_member *member)
{
    uint64_t *block = allocate_pattern(member, LARGE);
    exchange_with(member, 1 - convoy_self(member));
    pid_t child = fork();
    if (child == 0) {
        EXPECT(!maps_shared_memory() && !holds_a_network_socket());
        rig_await("parents wrote", 2);
        pattern_check(block, LARGE, 1);
        pattern_fill(block, LARGE, 3);
        _exit(0);
    }
    pattern_fill(block, LARGE, 2);
    rig_mark("parents wrote");
    EXPECT_EQUAL(await_child(child), 0);
    pattern_check(block, LARGE, 2);
}

static void child_has_its_own_copy_of_a_block_and_nothing_of_the_links(void)
{
    rig_found(2, fork_with_a_block);
}

static void fork_with_a_huge_block(convoy_member *member)
{
    const size_t count = 9 * (size_t)LARGE;
    uint64_t *block = allocate_pattern(member, count);
    pid_t child = fork();
    if (child == 0) {
        pattern_check(block, count, 1);
        EXPECT(getentropy(block, sizeof *block) != 0); /* a write that cannot crash */
        _exit(0);
    }
    EXPECT_EQUAL(await_child(child), 0);
    pattern_check(block, count, 1);
}

static void child_can_only_read_a_block_too_large_to_copy(void)
{
    rig_found(1, fork_with_a_huge_block);
}

/* ---- Signals ---- */

static void do_nothing(int signal_number)
{
    (void)signal_number;
}

static void read_dispositions(struct sigaction actions[NSIG])
{
    for (int number = 1; number < SIGSYS; number++)
        EXPECT(sigaction(number, NULL, &actions[number]) == 0);
}

static struct sigaction dispositions_before[NSIG];

static void compare_dispositions(void)
{
    struct sigaction now[NSIG];
    read_dispositions(now);
    for (int number = 1; number < SIGSYS; number++)
        if (number != SIGALRM && now[number].sa_handler != dispositions_before[number].sa_handler)
            rig_fail("the handling of signal %d has changed", number);
}

static void keep_own_handlers(convoy_member *member)
{
    exchange_with(member, 1 - convoy_self(member));
    compare_dispositions();

    /* A signal that the application blocks would end the process on any thread that does not. */
    sigset_t blocked;
    int taken = 0;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGTERM);
    EXPECT(pthread_sigmask(SIG_BLOCK, &blocked, NULL) == 0 && kill(getpid(), SIGTERM) == 0);
    rig_sleep_ms(20);
    EXPECT(sigwait(&blocked, &taken) == 0 && taken == SIGTERM);

    EXPECT_OK(rig_leave());
    compare_dispositions();
}

static void signal_handlers_stay_the_applications(void)
{
    const int handled[] = {SIGHUP, SIGPIPE, SIGSEGV, SIGINT};
    for (size_t index = 0; index < sizeof handled / sizeof *handled; index++)
        EXPECT(signal(handled[index], do_nothing) != SIG_ERR);
    read_dispositions(dispositions_before);
    rig_found(2, keep_own_handlers);
}

/* A write barrier, as some garbage collectors have. */
static uint64_t *guarded_words;

static void lift_guard(int signal_number)
{
    (void)signal_number;
    mprotect(guarded_words, LARGE * sizeof *guarded_words, PROT_READ | PROT_WRITE);
    rig_mark("lifted");
}

static void receive_into_guarded_memory(convoy_member *member)
{
    if (convoy_self(member) == 1) {
        rig_await("posted", 1);
        EXPECT_OK(pattern_send(member, 0, LARGE, 1));
        return;
    }
    guarded_words = rig_shared(LARGE * sizeof *guarded_words);
    EXPECT(mprotect(guarded_words, LARGE * sizeof *guarded_words, PROT_READ) == 0);
    EXPECT(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = lift_guard}, NULL) == 0);
    convoy_tensor tensor = words_tensor(guarded_words, LARGE);
    convoy_request *request;
    EXPECT_OK(convoy_recv(member, 1, PATTERN_TAG, &tensor, NULL, &request));
    rig_mark("posted");
    rig_await("lifted", 1);
    EXPECT_OK(convoy_wait(request));
    pattern_check(guarded_words, LARGE, 1);
}

static void fault_on_a_thread_of_the_library_reaches_the_applications_handler(void)
{
    rig_found(2, receive_into_guarded_memory);
}

static void send_until_it_fails(convoy_member *member)
{
    exchange_with(member, 1 - convoy_self(member));
    rig_mark("connected");
    if (rig_self == victim)
        rig_idle();
    convoy_status status;
    while ((status = pattern_send(member, victim->id, SMALL, 0)) == CONVOY_OK)
        rig_sleep_us(50);
    EXPECT_LOSS(status, victim);
}

static void hangup_ends_a_member_and_its_peer_gets_no_sigpipe(void)
{
    /* Undo nohup and the like, but not a handler that UCX installed as it was loaded. */
    read_dispositions(dispositions_before);
    if (dispositions_before[SIGHUP].sa_handler == SIG_IGN)
        EXPECT(signal(SIGHUP, SIG_DFL) != SIG_ERR);
    EXPECT(signal(SIGPIPE, SIG_DFL) != SIG_ERR);
    choose_victim(2);
    rig_found(2, send_until_it_fails);
    rig_await("connected", 2);
    rig_end_by_signal(victim, SIGHUP);
}

/* ---- Leftovers ---- */

static void reduce_for_ever(convoy_member *member)
{
    while (checked_allreduce(convoy_world(member), LARGE / 8) == CONVOY_OK)
        rig_self->progress++;
    rig_idle();
}

static void killed_members_leave_no_segment_or_file(void)
{
    rig_set("address_file", NULL);

    EXPECT(chdir(RIG_SCRATCH) == 0 && setenv("TMPDIR", RIG_SCRATCH, 1) == 0);
    rig_found(4, reduce_for_ever);
    for (int number = 0; number < 4; number++)
        WAIT_UNTIL(rig_at(number)->progress > 0);
    for (int number = 0; number < 4; number++)
        rig_kill(rig_at(number));
    rig_shell(RIG_NO_HOST, "! { find /dev/shm " RIG_SCRATCH " -mindepth 1; "
                           "tail -n +2 /proc/sysvipc/shm; } | grep .");
}

const rig_case process_cases[] = {
    RIG_CASE(all_name_the_member_that_froze_first, RIG_ALL),
    RIG_CASE(all_name_the_member_that_died_first, RIG_ALL),
    RIG_CASE(forked_children_get_errors_and_harm_nothing, RIG_ALL),
    RIG_CASE(living_child_does_not_hide_its_parents_death, RIG_ALL),
    RIG_CASE(child_has_its_own_copy_of_a_block_and_nothing_of_the_links, RIG_SHM | RIG_TCP),
    RIG_CASE(child_can_only_read_a_block_too_large_to_copy, RIG_SHM),
    RIG_CASE(signal_handlers_stay_the_applications, RIG_SHM | RIG_TCP),
    RIG_CASE(fault_on_a_thread_of_the_library_reaches_the_applications_handler, RIG_SHM | RIG_TCP),
    RIG_CASE(hangup_ends_a_member_and_its_peer_gets_no_sigpipe, RIG_SHM | RIG_TCP),
    RIG_CASE(killed_members_leave_no_segment_or_file, RIG_SHM | RIG_TCP),
    {0},
};
