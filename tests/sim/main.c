/* The simulator's command line, and the course of one seed's run. */
#include "sim.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    JOINERS_MAX = 8,
    LAST_STEPS = 3,            /* that must commit once faults have stopped */
    GRACE = 20 * PEER_TIMEOUT, /* ticks that this may take */
    SEED_SECONDS = 60,         /* of real time, against a loop within one call */
    SCALE_MIN = 3,
    SCALE_MAX = 16384, /* members */
};

static const char usage[] =
    "usage: sim [--first N] [--seeds N] [--coverage]   run seeds (10000 from 0)\n"
    "       sim --trace SEED                           tell the story of one\n"
    "       sim --scale MEMBERS                        count rounds and messages\n"
    "       sim --algorithms RANKS                     check collectives from 1 to RANKS ranks\n"
    "       sim --costs RANKS                          check them at RANKS, and print their costs\n"
    "       sim [--first SEED] --links SEEDS           check the life of links\n"
    "       sim [--first SEED] --rails SEEDS           check transfers over rails that fail\n"
    "       sim [--first SEED] --speeds SEEDS          check what links make of their cables\n"
    "--coverage fails unless every kind of fault has struck at every step of the protocol.\n";

/* Sizes on both sides of each choice of algorithm, but mostly small, where quorums are tight. */
static void draw_world(void)
{
    static const char *const weathers[] = {"any", "plain", "harmless", "single"};
    world =
        (struct world){.weather = one_in(2) ? WEATHER_STORM : (enum weather)random_between(0, 3)};
    world.has_seed = true;
    /* Of two members, nobody can tell which is at fault. */
    int fewest = world.weather == WEATHER_ONE_FAULT ? 3 : 1;
    world.founders = (int)(one_in(16) ? random_between(7, 13) : random_between(fewest, 6));
    world.capacity = world.founders + JOINERS_MAX;
    world.elements = one_in(200)  ? random_between(16385, 40000)
                     : one_in(50) ? random_between(4097, 6000)
                                  : random_between(1, 8);
    world.latency = world.weather == WEATHER_STORM && one_in(4) ? random_between(60, 200)
                                                                : random_between(5, 60);
    world.networks = (int)random_between(1, MAX_NETWORKS);
    world.congestion_window = one_in(2) ? 2 : 100;
    world.segment_size = one_in(2) ? 48 : 1460;
    world.socket_buffer = world.weather == WEATHER_STORM && one_in(4) ? 200 : SIZE_MAX;
    world.compute_time = random_between(HEARTBEAT / 8, HEARTBEAT);
    world.run_delay = random_between(0, 30);
    world.slow_steps = one_in(3) ? 5 : 100;
    world.window = one_in(2) ? 4 : 64;
    world.quorum = world.weather == WEATHER_ONE_FAULT || !one_in(10);
    trace(NULL, "%d founders, %" PRId64 " weights, quorum %s, %s faults", world.founders,
          world.elements, world.quorum ? "majority" : "none", weathers[world.weather]);
    wires_begin();
}

static bool anybody(enum stage first, enum stage last)
{
    each_member (member)
        if (member->alive && member->stage >= first && member->stage <= last)
            return true;
    return false;
}

static bool somebody_waits_to_enter(void)
{
    /* One that the group has cut off, or the other way round, waits in vain. */
    each_member (member) {
        if (!member->alive || member->stage != STAGE_ENTERING)
            continue;
        bool knows_any = false, is_cut = false;
        each_member (other) {
            knows_any |= is_seated(other) && member->views[other->id].known;
            is_cut |= is_seated(other) && !(listens_to(other, member) && listens_to(member, other));
        }
        if (knows_any && !is_cut)
            return true;
    }
    return false;
}

static bool somebody_is_active(void)
{
    return anybody(STAGE_READY, STAGE_LEAVING);
}

static void trace_stuck_members(void)
{
    static const char *const stages[] = {"outside",   "entering", "ready",      "syncing",
                                         "computing", "reducing", "committing", "leaving"};
    each_member (member) {
        trace(member, "is %s", stages[member->stage]);
        if (is_seated(member) && group_is_busy(&member->group))
            trace(member, "  before the end of commit %" PRIu64 ", and waits for m%" PRIu64,
                  member->instance, group_straggler(&member->group));
    }
}

static void run_a_while(void)
{
    for (int64_t pause = world.now + HEARTBEAT; world.now < pause && world_step();)
        continue;
}

static void run_while(bool (*condition)(void), const char *complaint)
{
    int64_t deadline = MAX(world.now, faults_end_time()) + GRACE;
    while (run_a_while(), condition()) {
        if (world.now < deadline)
            continue;
        trace_stuck_members();
        violation(NULL, "progress: faults have stopped, but %s", complaint);
    }
}

static void run_seed(uint64_t seed)
{
    random_seed(seed);
    draw_world();
    world_begin();
    faults_begin();
    while (world.stormy)
        world_step();
    trace(NULL, "no more faults");
    run_while(somebody_waits_to_enter, "an entrant is not admitted");
    world.last_step = oracle_steps() + LAST_STEPS;
    run_while(somebody_is_active, "members neither finish nor fail");
    world_end();
}

struct options {
    uint64_t first, seeds, scale;
    bool coverage;
};

static int run_seeds(const struct options *options, volatile uint64_t *finished)
{
    for (*finished = 0; *finished < options->seeds; ++*finished) {
        alarm(SEED_SECONDS);
        run_seed(options->first + *finished);
    }
    if (tracing)
        return 0;
    printf("%" PRIu64 " seeds from %" PRIu64 " kept every promise\n", options->seeds,
           options->first);
    oracle_print_totals();
    if (!options->coverage || faults_print_coverage())
        return 0;
    puts("but some fault never struck at some step");
    return 1;
}

/* In a child, so that the seed is known also if the code under test crashes or spins. */
static bool succeeds(const struct options *options, volatile uint64_t *finished)
{
    int status;
    fflush(stdout);
    pid_t child = fork();
    if (child == 0)
        exit(run_seeds(options, finished));
    if (child < 0 || waitpid(child, &status, 0) < 0) {
        perror("sim");
        exit(2);
    }
    if (WIFSIGNALED(status))
        printf("ended by a signal: %s\n", strsignal(WTERMSIG(status)));
    return status == 0;
}

static int supervise(const struct options *options)
{
    uint64_t *finished =
        mmap(NULL, sizeof *finished, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (finished == MAP_FAILED) {
        perror("sim");
        return 2;
    }
    if (succeeds(options, finished))
        return 0;
    if (*finished == options->seeds)
        return 1;
    struct options failed = {.first = options->first + *finished, .seeds = 1};
    if (!tracing) {
        tracing = true;
        succeeds(&failed, finished);
    }
    printf("seed %" PRIu64 " failed; to see it again: sim --trace %" PRIu64 "\n", failed.first,
           failed.first);
    return 1;
}

static uint64_t number_after(char **option, uint64_t low, uint64_t high)
{
    char *end = NULL;
    errno = 0;
    uint64_t value = option[1] && *option[1] >= '0' ? strtoull(option[1], &end, 10) : 0;
    if (end && end != option[1] && !*end && !errno && value >= low && value <= high)
        return value;
    fprintf(stderr, "sim: %s takes a number from %" PRIu64 " to %" PRIu64 "\n", *option, low, high);
    exit(2);
}

int main(int argc, char **argv)
{
    struct options options = {.seeds = 10000};
    for (char **option = argv + 1; option < argv + argc; option++) {
        if (strcmp(*option, "--coverage") == 0) {
            options.coverage = true;
        } else if (strcmp(*option, "--first") == 0) {
            options.first = number_after(option++, 0, INT64_MAX);
        } else if (strcmp(*option, "--seeds") == 0) {
            options.seeds = number_after(option++, 1, INT64_MAX);
        } else if (strcmp(*option, "--scale") == 0) {
            options.scale = number_after(option++, SCALE_MIN, SCALE_MAX);
        } else if (strcmp(*option, "--algorithms") == 0) {
            algorithms_check((int)number_after(option, 1, SCALE_MAX));
            return 0;
        } else if (strcmp(*option, "--costs") == 0) {
            algorithms_count((int)number_after(option, 1, SCALE_MAX));
            return 0;
        } else if (strcmp(*option, "--links") == 0) {
            links_check(options.first, number_after(option, 1, INT64_MAX));
            return 0;
        } else if (strcmp(*option, "--speeds") == 0) {
            speeds_check(options.first, number_after(option, 1, INT64_MAX));
            return 0;
        } else if (strcmp(*option, "--rails") == 0) {
            rails_check(options.first, number_after(option, 1, INT64_MAX));
            return 0;
        } else if (strcmp(*option, "--trace") == 0) {
            options.first = number_after(option++, 0, INT64_MAX);
            tracing = true;
        } else {
            bool asked = strcmp(*option, "--help") == 0;
            fputs(usage, asked ? stdout : stderr);
            return asked ? 0 : 2;
        }
    }
    if (options.scale) {
        scale_run((int)options.scale);
        return 0;
    }
    if (tracing)
        options.seeds = 1;
    return supervise(&options);
}
