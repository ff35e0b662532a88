/* Starts, hurts and watches the processes of one case. */
#include "rig.h"

#include <ctype.h>
#include <errno.h>
#include <execinfo.h>
#include <inttypes.h>
#include <linux/capability.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { DIRECTOR = -1, DEADLINE_SECONDS = 120, MAX_MARKS = 256, GATHER_BYTES = 1 << 22 };

/* Shared by all processes. There are no locks, because any process may die or freeze anywhere. */
static struct {
    struct {
        _Atomic uint64_t key;
        _Atomic int count;
    } marks[MAX_MARKS];
    int started;
    rig_process director;
    rig_process processes[RIG_MAX_PROCESSES];
} * board;

typedef struct {
    int first, size;
    _Atomic int arrivals;
    char bytes[GATHER_BYTES];
} launch;

rig_fabric rig_current_fabric;
rig_process *rig_self;
int rig_complaints = STDERR_FILENO;
void (*rig_prepare)(void);

static uint64_t random_state;
static int members_stdout;

/* What the next forked process is to do. */
static rig_role *next_role;
static const char *next_where;
static convoy_launcher next_launcher;
static int next_first;

static convoy_member *own_member;

static bool is_director(void)
{
    return rig_self->number == DIRECTOR;
}

/* An emulated processor is many times slower. */
static unsigned deadline_seconds(void)
{
    return DEADLINE_SECONDS * (rig_current_fabric == RIG_RDMA ? 5 : 1);
}

static void name_process(const rig_process *process, char name[CONVOY_MAX_NAME])
{
    (void)snprintf(name, CONVOY_MAX_NAME, "process-%d.", process->number);
}

/* ---- Failing ---- */

void rig_fail(const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (rig_self == NULL || is_director())
        dprintf(STDERR_FILENO, "director: %s\n", text);
    else
        dprintf(rig_complaints, "process %d: %s\n", rig_self->number, text);
    _exit(1);
}

void rig_note(const char *doing)
{
    rig_self->doing = doing;
}

void rig_check(bool holds, const char *what)
{
    if (!holds)
        rig_fail("%s is false (errno %d; last error: %s)", what, errno, convoy_last_error());
}

void rig_check_equal(uint64_t got, uint64_t wanted, const char *what)
{
    if (got != wanted)
        rig_fail("%s is %" PRIu64 ", not %" PRIu64, what, got, wanted);
}

void rig_check_status(convoy_status got, convoy_status wanted, const char *what)
{
    if (got != wanted)
        rig_fail("%s gave %s, not %s (last error: %s)", what, convoy_status_name(got),
                 convoy_status_name(wanted), convoy_last_error());
}

void rig_check_blame(const rig_process *culprit)
{
    char name[CONVOY_MAX_NAME];
    name_process(culprit, name);
    if (convoy_last_error_peer() != culprit->id || strstr(convoy_last_error(), name) == NULL)
        rig_fail("%s should blame %s but blames id %" PRIu64 ": %s", rig_self->doing, name,
                 convoy_last_error_peer(), convoy_last_error());
}

/* The director only sleeps and makes system calls, so it is safe to print from here. */
static void report_hang(int signal_number)
{
    (void)signal_number;
    for (int number = 0; number < board->started; number++) {
        const rig_process *process = rig_at(number);
        if (!process->ended)
            dprintf(STDERR_FILENO, "process %d%s: progress %" PRIu64 ", at %s\n", number,
                    process->frozen ? " (frozen)" : "", process->progress, process->doing);
    }
    rig_fail("hang: no further after %u s, at %s", deadline_seconds(), rig_self->doing);
}

/* A rare crash may never be seen again. `addr2line -f -e FILE OFFSET` turns its report to names. */
static void report_crash(int signal_number)
{
    void *stack[64];
    backtrace_symbols_fd(stack, backtrace(stack, sizeof stack / sizeof *stack), rig_complaints);
    (void)raise(signal_number);
}

static void report_crashes(void)
{
    void *frame;
    backtrace(&frame, 1); /* the first call loads a library, which a handler must not */
    const int crashes[] = {SIGSEGV, SIGBUS, SIGABRT};
    const struct sigaction report = {.sa_handler = report_crash, .sa_flags = SA_RESETHAND};
    for (size_t index = 0; index < sizeof crashes / sizeof *crashes; index++) {
        struct sigaction present; /* a sanitizer's handler says more */
        if (sigaction(crashes[index], NULL, &present) == 0 && present.sa_handler == SIG_DFL)
            EXPECT(sigaction(crashes[index], &report, NULL) == 0);
    }
}

/* ---- Time, chance and marks ---- */

static void record_end(rig_process *process, int status)
{
    process->ended = true;
    if (process->doomed && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)
        return;
    if (WIFSIGNALED(status))
        rig_fail("process %d died of signal %d at %s", process->number, WTERMSIG(status),
                 process->doing);
    if (WEXITSTATUS(status) != 0)
        rig_fail("process %d exited with status %d", process->number, WEXITSTATUS(status));
}

static void reap(void)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        for (int number = 0; number < board->started; number++)
            if (rig_at(number)->pid == pid && !rig_at(number)->ended)
                record_end(rig_at(number), status);
}

double rig_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void rig_sleep_us(uint64_t microseconds)
{
    struct timespec rest = {(time_t)(microseconds / 1000000),
                            (long)(microseconds % 1000000) * 1000};
    while (nanosleep(&rest, &rest) != 0)
        continue;
    if (is_director())
        reap();
}

void rig_sleep_ms(uint64_t milliseconds)
{
    rig_sleep_us(milliseconds * 1000);
}

void rig_die_in_us(uint64_t microseconds)
{
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    struct itimerspec time = {
        .it_value = {(time_t)(microseconds / 1000000), (long)(microseconds % 1000000) * 1000 + 1}};
    rig_self->doomed = true;
    EXPECT(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0 &&
           timer_settime(timer, 0, &time, NULL) == 0);
}

void rig_idle(void)
{
    RIG_DOING("idle");
    for (;;)
        pause();
}

/* The output function of SplitMix64. */
uint64_t rig_mix(uint64_t value)
{
    value += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

uint64_t rig_random(uint64_t bound)
{
    random_state = rig_mix(random_state);
    return random_state % bound;
}

void *rig_shared(size_t size)
{
    void *memory =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        rig_fail("cannot map %zu bytes: errno %d", size, errno);
    return memory;
}

static _Atomic int *find_mark(const char *name)
{
    uint64_t key = 0;
    for (const char *letter = name; *letter != '\0'; letter++)
        key = rig_mix(key ^ (unsigned char)*letter);
    for (int slot = 0; slot < MAX_MARKS; slot++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&board->marks[slot].key, &found, key) || found == key)
            return &board->marks[slot].count;
    }
    rig_fail("too many marks");
}

void rig_mark(const char *name)
{
    ++*find_mark(name);
}

int rig_marks(const char *name)
{
    return *find_mark(name);
}

void rig_await(const char *name, int count)
{
    while (rig_note(name), rig_marks(name) < count)
        rig_sleep_us(1000);
}

/* ---- Setting a case up ---- */

void rig_set(const char *key, const char *value)
{
    char variable[64];
    (void)snprintf(variable, sizeof variable, "CONVOY_%s", key);
    for (char *letter = variable; *letter != '\0'; letter++)
        *letter = (char)toupper((unsigned char)*letter);
    EXPECT((value != NULL ? setenv(variable, value, 1) : unsetenv(variable)) == 0);
}

void rig_notice_silence(void)
{
    rig_set("peer_timeout", RIG_LINE(RIG_PEER_TIMEOUT_MS) "ms");
}

void rig_renew_deadline(void)
{
    alarm(deadline_seconds());
}

void rig_begin(rig_fabric fabric, uint64_t seed)
{
    board = rig_shared(sizeof *board);
    rig_self = &board->director;
    rig_self->number = DIRECTOR;
    rig_current_fabric = fabric;
    random_state = seed;
    members_stdout = memfd_create("stdout", MFD_CLOEXEC);
    EXPECT(members_stdout >= 0);
    EXPECT(sigaction(SIGALRM, &(struct sigaction){.sa_handler = report_hang}, NULL) == 0);
    report_crashes();
    rig_renew_deadline();

    rig_set("paths", fabric == RIG_HOSTS ? NULL : rig_fabric_name(fabric));
    rig_set("address_file", RIG_ADDRESS_FILE);
    rig_set("peer_timeout", "10min");
    const char *const defaults[] = {"quorum", "listen", "port_range", "secret", "timeout"};
    for (size_t index = 0; index < sizeof defaults / sizeof *defaults; index++)
        rig_set(defaults[index], NULL);
}

/* Users are not root, and much that root may do is refused to them. */
static void drop_privileges(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    EXPECT(syscall(SYS_capset, &header, none) == 0);
}

/* ---- Starting processes ---- */

rig_process *rig_at(int number)
{
    /* A case may choose a process before it is started. */
    board->processes[number].number = number;
    return &board->processes[number];
}

int rig_started(void)
{
    return board->started;
}

rig_process *rig_spawn(void (*body)(void))
{
    EXPECT(board->started < RIG_MAX_PROCESSES);
    rig_process *process = rig_at(board->started++);
    process->host =
        rig_current_fabric == RIG_HOSTS ? process->number % rig_host_count : RIG_NO_HOST;
    process->doing = "its start";
    rig_renew_deadline();
    (void)fflush(NULL);
    pid_t pid = rig_fork_on(process->host);
    if (pid > 0) {
        process->pid = pid;
        return process;
    }

    rig_self = process;
    random_state ^= rig_mix((uint64_t)process->number);
    EXPECT(signal(SIGALRM, SIG_DFL) != SIG_ERR);
    EXPECT(dup2(members_stdout, STDOUT_FILENO) >= 0);
    char name[CONVOY_MAX_NAME];
    name_process(process, name);
    rig_set("name", name);
    if (rig_prepare)
        rig_prepare();
    drop_privileges();
    body();
    RIG_DOING("exit");
    exit(0);
}

static void publish_member(void)
{
    rig_self->id = convoy_self(own_member);
    (void)snprintf(rig_self->address, sizeof rig_self->address, "%s", convoy_address(own_member));
    rig_self->inside = true;
}

convoy_status rig_leave(void)
{
    RIG_DOING("convoy_leave");
    convoy_status status = convoy_leave(own_member);
    own_member = NULL;
    return status;
}

convoy_member *rig_rejoin(void)
{
    (void)rig_leave();
    EXPECT_OK(convoy_join(RIG_WHERE, NULL, &own_member));
    publish_member();
    return own_member;
}

static void play_role(void)
{
    publish_member();
    next_role(own_member);
    if (own_member != NULL)
        (void)rig_leave(); /* may rightly report what it owed to a victim */
}

static void meet_founders(launch *founders)
{
    int target = (founders->arrivals++ / founders->size + 1) * founders->size;
    WAIT_UNTIL(founders->arrivals >= target);
}

static int gather(void *context, const void *mine, void *all, size_t size)
{
    launch *founders = context;
    EXPECT(size * (size_t)founders->size <= GATHER_BYTES);
    memcpy(founders->bytes + size * (size_t)(rig_self->number - founders->first), mine, size);
    meet_founders(founders);
    memcpy(all, founders->bytes, size * (size_t)founders->size);
    meet_founders(founders);
    return 0;
}

/* A job that begins on one host would keep to loopback. */
static void open_to_other_hosts(void)
{
    if (rig_self->host != RIG_NO_HOST)
        rig_set("listen", rig_host_address(rig_self->host));
}

convoy_launcher rig_launcher(int count)
{
    launch *founders = rig_shared(sizeof *founders);
    founders->first = board->started;
    founders->size = count;
    return (convoy_launcher){.size = count, .allgather = gather, .context = founders};
}

static void run_founder(void)
{
    if (next_launcher.size == 1)
        open_to_other_hosts();
    next_launcher.rank = rig_self->number - next_first;
    EXPECT_OK(convoy_init(&next_launcher, NULL, &own_member));
    play_role();
}

void rig_found(int count, rig_role *role)
{
    next_role = role;
    next_first = board->started;
    next_launcher = rig_launcher(count);
    for (int rank = 0; rank < count; rank++)
        rig_spawn(run_founder);
    for (int rank = 0; rank < count; rank++)
        WAIT_UNTIL(rig_at(next_first + rank)->inside);
}

static void run_creator(void)
{
    open_to_other_hosts();
    EXPECT_OK(convoy_create(NULL, &own_member));
    play_role();
}

rig_process *rig_create(rig_role *role)
{
    next_role = role;
    return rig_spawn(run_creator);
}

static void run_joiner(void)
{
    rig_set("address_file", NULL);
    EXPECT_OK(convoy_join(next_where, NULL, &own_member));
    play_role();
}

rig_process *rig_join(const char *where, rig_role *role)
{
    next_role = role;
    next_where = where;
    return rig_spawn(run_joiner);
}

/* ---- Hurting them ---- */

static int signal_and_wait(rig_process *process, int signal_number, int options)
{
    int status = 0;
    EXPECT(!process->ended);
    EXPECT(kill(process->pid, signal_number) == 0);
    EXPECT(waitpid(process->pid, &status, options) == process->pid);
    return status;
}

void rig_end_by_signal(rig_process *process, int signal_number)
{
    int status = signal_and_wait(process, signal_number, 0);
    if (!WIFSIGNALED(status) || WTERMSIG(status) != signal_number) {
        record_end(process, status);
        rig_fail("process %d exited before signal %d could end it", process->number, signal_number);
    }
    process->ended = true;
}

void rig_kill(rig_process *process)
{
    rig_end_by_signal(process, SIGKILL);
}

void rig_freeze(rig_process *process)
{
    int status = signal_and_wait(process, SIGSTOP, WUNTRACED);
    if (!WIFSTOPPED(status)) {
        record_end(process, status);
        rig_fail("process %d exited before it could be frozen", process->number);
    }
    process->frozen = true;
}

void rig_thaw(rig_process *process)
{
    EXPECT(kill(process->pid, SIGCONT) == 0);
    process->frozen = false;
}

void rig_finish(void)
{
    for (int number = 0; number < board->started; number++)
        WAIT_UNTIL(rig_at(number)->ended);

    char text[512] = "";
    if (pread(members_stdout, text, sizeof text - 1, 0) != 0)
        rig_fail("a member printed to stdout: %s", text);
}
