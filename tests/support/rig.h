/* A rig for tests that hurt real processes.
 *
 * A case runs as its "director": a process that never calls Convoy, and is the first process of
 * fresh namespaces, so that its traffic, files and children end with it. The director forks
 * members, which inherit its variables and settings, and then kills, freezes and cuts them off.
 * Any process fails the case by a failed expectation, a crash or a hang. */
#ifndef TESTS_RIG_H
#define TESTS_RIG_H

#include <convoy.h>
#include <stdatomic.h>
#include <sys/types.h>

/* ---- Cases (rig_runner.c) ---- */

typedef enum {
    RIG_SHM = 1,   /* one host, paths=shm */
    RIG_TCP = 2,   /* one host, paths=tcp */
    RIG_HOSTS = 4, /* members are dealt out over several hosts; default paths */
    RIG_ALL = RIG_SHM | RIG_TCP | RIG_HOSTS,
    /* Only in tests/rdma/guest, where no other runs. One host,
     * paths=rdma, and the guest's own network, since Soft-RoCE works in no other. */
    RIG_RDMA = 8,
} rig_fabric;

const char *rig_fabric_name(rig_fabric fabric);

typedef struct {
    const char *name; /* NULL ends a table */
    void (*direct)(void);
    unsigned fabrics; /* it runs once on each, as "name/shm", "name/tcp" and so on */
} rig_case;

#define RIG_CASE(function, fabrics)  \
    {                                \
#function, function, fabrics \
    }

/* Runs the cases that the command line chooses from `tables`, which ends in NULL. */
int rig_main(int argc, char **argv, const rig_case *const *tables);

/* Runs one case with its output shown. Returns whether it passed. */
bool rig_run(const rig_case *chosen, rig_fabric fabric, uint64_t seed);

/* A seed that differs from run to run. */
uint64_t rig_fresh_seed(void);

/* Parses a command line's number, or exits with a message that names `option`. */
uint64_t rig_parse_number(const char *option, const char *text);

/* ---- The director (rig.c) ---- */

#define RIG_SCRATCH "/run" /* an empty file system that only this case sees */
#define RIG_ADDRESS_FILE RIG_SCRATCH "/job"
#define RIG_WHERE "file:" RIG_ADDRESS_FILE
#define RIG_MAX_PROCESSES 65536

/* Unless a case calls rig_notice_silence, peer_timeout outlasts the case's deadline: a death that
 * only a timeout reveals is then a hang, and a loaded machine cannot pass for a frozen member. */
#define RIG_PEER_TIMEOUT_MS 1500

/* Lives in memory that all processes of the case share. */
typedef struct {
    int number; /* in order of start; a founder's is its id */
    int host;
    pid_t pid;
    bool frozen, ended;
    _Atomic bool doomed; /* by rig_die_in_us */
    _Atomic bool inside; /* it is in the job, and the next two fields are set */
    _Atomic convoy_id id;
    char address[512];
    _Atomic uint64_t progress;   /* whatever its role counts */
    _Atomic(const char *) doing; /* its latest expectation or wait, for the report of a hang */
} rig_process;

/* What a member does between coming in and leaving. */
typedef void rig_role(convoy_member *member);

extern rig_fabric rig_current_fabric;
extern rig_process *rig_self;
extern int rig_complaints; /* the descriptor that rig_fail writes to; at first stderr */

/* Makes the calling process the director. */
void rig_begin(rig_fabric fabric, uint64_t seed);

/* Gives the case its whole time again, as starting a process does: a slow machine is no hang. */
void rig_renew_deadline(void);

/* A setting for members started from now on; NULL restores the library's default. At first `paths`
 * follows the fabric, and `address_file` is RIG_ADDRESS_FILE. */
void rig_set(const char *key, const char *value);

/* If set, each new process calls this before it enters the job. */
extern void (*rig_prepare)(void);

/* Sets peer_timeout to RIG_PEER_TIMEOUT_MS. */
void rig_notice_silence(void);

/* Start processes. rig_found returns once all its founders are inside, and the others at once. */
rig_process *rig_spawn(void (*body)(void));
void rig_found(int count, rig_role *role);
rig_process *rig_create(rig_role *role);
rig_process *rig_join(const char *where, rig_role *role);

/* For the next `count` processes, each of which sets its rank. */
convoy_launcher rig_launcher(int count);

rig_process *rig_at(int number);
int rig_started(void);

/* These return once the signal has taken effect. */
void rig_end_by_signal(rig_process *process, int signal_number);
void rig_kill(rig_process *process);
void rig_freeze(rig_process *process);
void rig_thaw(rig_process *process);

/* Waits for every process to exit with success. */
void rig_finish(void);

/* ---- Any process (rig.c) ---- */

/* Leaves before the role returns, or leaves and comes back as a new member. */
convoy_status rig_leave(void);
convoy_member *rig_rejoin(void);

/* Has the kernel kill this process, which is more exact than the director can be. */
void rig_die_in_us(uint64_t microseconds);

/* Zeroed memory, shared with processes started later. */
void *rig_shared(size_t size);

/* Named counters, by which processes wait for each other behind the library's back. */
void rig_mark(const char *name);
int rig_marks(const char *name);
void rig_await(const char *name, int count);

uint64_t rig_mix(uint64_t value);
uint64_t rig_random(uint64_t bound); /* below `bound`; follows from the seed and the process */

double rig_seconds(void);
void rig_sleep_us(uint64_t microseconds);
void rig_sleep_ms(uint64_t milliseconds);
_Noreturn void rig_idle(void); /* until killed */

/* Fails the case. */
_Noreturn void rig_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

void rig_note(const char *doing);
void rig_check(bool holds, const char *what);
void rig_check_equal(uint64_t got, uint64_t wanted, const char *what);
void rig_check_status(convoy_status got, convoy_status wanted, const char *what);

/* Checks that this thread's last error is about `culprit`, by id and by name. */
void rig_check_blame(const rig_process *culprit);

#define RIG_QUOTE(text) #text
#define RIG_LINE(line) RIG_QUOTE(line)
#define RIG_PLACE(text) __FILE__ ":" RIG_LINE(__LINE__) ": " text
#define RIG_DOING(text) rig_note(RIG_PLACE(text))

#define EXPECT(condition) (RIG_DOING(#condition), rig_check((condition), RIG_PLACE(#condition)))
#define EXPECT_EQUAL(got, wanted) \
    (RIG_DOING(#got), rig_check_equal((uint64_t)(got), (uint64_t)(wanted), RIG_PLACE(#got)))
#define EXPECT_STATUS(call, wanted) \
    (RIG_DOING(#call), rig_check_status((call), (wanted), RIG_PLACE(#call)))
#define EXPECT_OK(call) EXPECT_STATUS(call, CONVOY_OK)
#define EXPECT_LOSS(call, culprit) \
    (EXPECT_STATUS(call, CONVOY_ERR_PEER_LOST), rig_check_blame(culprit))
#define WAIT_UNTIL(condition)                     \
    while (RIG_DOING(#condition), !(condition)) { \
        rig_sleep_us(1000);                       \
    }

/* ---- Hosts (rig_hosts.c) ----
 *
 * A host has its own network, host name, process ids and shared memory, and one link to a bridge.
 * Its name resolves to nothing. */

#define RIG_MAX_HOSTS 8

extern int rig_host_count; /* process N starts on host N % rig_host_count; at first 3 */

/* Forks a process on `host`, making the host if it is new. */
pid_t rig_fork_on(int host);

const char *rig_host_address(int host);

/* Joins all hosts by a second network too: eth1, on 10.78.0.0/24. */
void rig_add_network(void);

/* Runs a shell command, which must succeed, on `host` or beside the director. */
#define RIG_NO_HOST (-1)
void rig_shell(int host, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Adds a rule of nftables for what `host`, or the director's network, receives. */
void rig_filter(int host, const char *rule);

/* Silently drops all traffic between two sets of hosts, given as bit masks. */
void rig_partition(unsigned some, unsigned others);

/* The same, but only once this many more bytes have crossed, to aim at the midst of an exchange. */
void rig_partition_after(uint64_t bytes, unsigned some, unsigned others);

/* The same in one direction, or by a firewall that answers with resets. */
void rig_lose(unsigned from, unsigned to);
void rig_reject(unsigned some, unsigned others);

/* Ends any of these. */
void rig_heal(void);

/* Cuts each of these hosts off for a time that the kernel keeps, and returns after it. */
void rig_outage(unsigned hosts, uint64_t milliseconds);

#endif
