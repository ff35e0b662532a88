/* Runs sweeps and judges their trials: scarcity DEPTH FOLDER
 *
 * Calls are told apart by their DEPTH innermost callers. FOLDER is for address files. In a trial
 * every call must give the right result or an error, both sides must end, and neither may be left
 * with memory, a descriptor, a thread, a file or an object of UCX's. */
#include "scarcity.h"

#include "base/macros.h"
#include "base/text.h"

#include <dirent.h>
#include <execinfo.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    WORKERS = 12, /* many trials mostly wait for a timeout */
    HANG_SECONDS = 45,
    MAX_DEFECTS = 12,
    MAX_DELAYED = 10, /* trials in which nothing was made to fail, but a timeout struck */
    MIN_TRIALS = 5,
};

static const char *folder;

static void insist(bool holds, const char *what)
{
    if (holds)
        return;
    perror(what);
    _exit(2);
}

static void *allocate_shared(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    insist(memory != MAP_FAILED, "mmap");
    return memory;
}

static pid_t start_process(void)
{
    pid_t pid = fork();
    insist(pid >= 0, "fork");
    return pid;
}

static int count_entries(const char *path)
{
    DIR *entries = opendir(path);
    int count = 0;
    insist(entries, path);
    while (readdir(entries))
        count++;
    closedir(entries);
    return count;
}

/* A thread that has been joined stays listed for a moment. A hang here is a thread that leaked. */
static void await_threads(int count)
{
    while (count_entries("/proc/self/task") > count)
        usleep(500);
}

_Noreturn static void play_side(scene *play, struct sweep *sweep, struct trial *trial, int side)
{
    struct side *self = &trial->sides[side];
    alarm(HANG_SECONDS);
    int descriptors = count_entries("/proc/self/fd"), threads = count_entries("/proc/self/task");
    inject_begin(sweep, trial, side);
    play(trial, side);
    bool clean = inject_end();
    self->done = true;
    self->doing = "the wait for its threads to end";
    await_threads(threads);
    self->doing = "the count of its leaks";
    int leaked = count_entries("/proc/self/fd") - descriptors;
    if (leaked > 0)
        fprintf(stderr, "leaked: %d descriptors\n", leaked);
    /* An exit would help the other side out of a hang. */
    while (!trial->sides[!side].done)
        usleep(1000);
    _exit(!clean || leaked > 0);
}

static void report(const struct trial *trial, const int statuses[2])
{
    for (int side = 0; side < 2; side++)
        fprintf(stderr, "side %d: %s in %s; %s\n", side,
                WIFSIGNALED(statuses[side]) ? strsignal(WTERMSIG(statuses[side]))
                : statuses[side]            ? "failed"
                                            : "ended",
                trial->sides[side].doing, trial->sides[side].error);
    if (trial->injected) {
        fprintf(stderr, "the call that was made to fail: ");
        stack_print(&trial->call);
    }
}

/* Returns whether it found no defect. */
static bool run_trial(scene *play, struct sweep *sweep, struct trial *trial)
{
    char own_folder[sizeof trial->address_file - 8];
    pid_t pids[2];
    int statuses[2] = {0};
    memset(trial, 0, sizeof *trial);
    text_format(own_folder, sizeof own_folder, "%s/XXXXXX", folder);
    insist(mkdtemp(own_folder), own_folder);
    text_format(trial->address_file, sizeof trial->address_file, "%s/job", own_folder);
    insist(socketpair(AF_UNIX, SOCK_STREAM, 0, trial->launcher) == 0, "socketpair");
    for (int side = 0; side < 2; side++)
        if ((pids[side] = start_process()) == 0)
            play_side(play, sweep, trial, side);
    close(trial->launcher[0]);
    close(trial->launcher[1]);
    for (int ended = 0, status; ended < 2; ended++) {
        int side = wait(&status) == pids[1];
        statuses[side] = status;
        trial->sides[side].done = true;
    }
    unlink(trial->address_file);
    bool left_file = rmdir(own_folder) != 0;
    if (left_file)
        fprintf(stderr, "leaked: a file in %s\n", own_folder);
    if (!statuses[0] && !statuses[1] && !left_file)
        return true;
    report(trial, statuses);
    return false;
}

_Noreturn static void work(scene *play, struct sweep *sweep)
{
    struct trial *trial = allocate_shared(sizeof *trial);
    for (int delayed = 0; delayed < MAX_DELAYED && sweep->defects < MAX_DEFECTS;) {
        sweep->defects += !run_trial(play, sweep, trial);
        bool refused = trial->sides[0].status || trial->sides[1].status;
        if (!trial->injected && !refused)
            _exit(0);
        if (trial->injected)
            printf("# %s of side %d | %s | %s\n", trial->call.function, trial->victim,
                   trial->sides[0].error, trial->sides[1].error);
        sweep->trials += trial->injected;
        sweep->refusals += trial->injected && refused;
        delayed += !trial->injected;
    }
    report(trial, (int[2]){0});
    _exit(1);
}

static bool run_sweep(const char *name, scene *play, const char *path, struct sweep *sweep)
{
    bool passed = true;
    setenv("CONVOY_PATHS", path, true);
    sweep->trials = sweep->refusals = sweep->defects = 0;
    for (int i = 0; i < WORKERS; i++)
        if (start_process() == 0)
            work(play, sweep);
    for (int status; wait(&status) > 0;)
        passed &= status == 0;
    passed &= sweep->defects == 0 && sweep->trials >= MIN_TRIALS && sweep->refusals > 0;
    printf("%s %s over %s, %s\n# %d calls failed: %d gave an error, and the rest were got around\n",
           passed ? "ok" : "not ok", name, path, sweep->lasts ? "for good" : "once", sweep->trials,
           sweep->refusals);
    return passed;
}

/* What a process sets up once and keeps is no leak, and need not be paid for in every trial. */
static void warm_up(void)
{
    convoy_member *member;
    backtrace(&(void *){0}, 1);
    setenv("CONVOY_PATHS", "shm", true);
    insist(!convoy_create(NULL, &member) && !convoy_leave(member), convoy_last_error());
    /* The library's table of descriptors must grow again. */
    while (dup(STDERR_FILENO) < 256)
        continue;
}

int main(int argc, char **argv)
{
    int depth = argc == 3 ? (int)strtol(argv[1], NULL, 10) : 0;
    if (depth < 1) {
        fprintf(stderr, "usage: scarcity DEPTH FOLDER\n");
        return 2;
    }
    folder = argv[2];
    setlinebuf(stdout);
    setenv("CONVOY_PEER_TIMEOUT", "1.5s", true);
    setenv("CONVOY_TIMEOUT", "2s", true);
    setenv("CONVOY_LOG", "error", false);
    warm_up();
    bool passed = true;
    for (int lasts = 0; lasts < 2; lasts++) {
        struct sweep *sweep = allocate_shared(sizeof *sweep);
        sweep->depth = depth;
        sweep->lasts = lasts;
        passed &= run_sweep("init and transfers", scene_found, "shm", sweep);
        passed &= run_sweep("init and transfers", scene_found, "tcp", sweep);
        passed &= run_sweep("join and enter", scene_join, "shm", sweep);
    }
    return !passed;
}
