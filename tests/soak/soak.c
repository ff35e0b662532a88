/* Hurts one training job again and again, across three hosts, and then checks its survivors' state
 * against a replay. Faults come in bursts, so that they meet each other's recovery. */
#include "paths.h"

#include "support/founding.h"
#include "support/training.h"

#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { HOSTS = 3, FOUNDERS = 5, FEWEST = 4, MOST = 7, MAX_BURST = 3 };
enum { ALL_HOSTS = (1 << HOSTS) - 1, MAX_FAULTS = (RIG_MAX_PROCESSES - FOUNDERS) / (HOSTS + 1) };

typedef enum {
    JOIN,
    KILL,
    KILL_NEWCOMER,
    KILL_FOUNDER,
    RETIRE,
    VOTE_NO,
    PAUSE,
    OUTAGE,
    FREEZE,
    PARTITION,
    REJECT,
    ONE_WAY,
    KINDS
} fault;

static const struct {
    const char *name;
    uint64_t weight; /* those that cost a whole peer_timeout are rarer */
} faults[KINDS] = {
    [JOIN] = {"joins", 30},
    [KILL] = {"kills", 24},
    [KILL_NEWCOMER] = {"kills of a newcomer as it joins or its links open", 12},
    [KILL_FOUNDER] = {"kills of another job's founder as init ends or its links open", 3},
    [RETIRE] = {"retirements", 8},
    [VOTE_NO] = {"votes of no", 10},
    [PAUSE] = {"freezes shorter than peer_timeout", 10},
    [OUTAGE] = {"outages shorter than peer_timeout", 3},
    [FREEZE] = {"freezes until expelled", 5},
    [PARTITION] = {"partitions by loss", 4},
    [REJECT] = {"partitions by a firewall that rejects", 6},
    [ONE_WAY] = {"losses in one direction", 6},
};

static uint64_t wanted = 1000, done, tally[KINDS];
static bool verbose, hurts_paths;

/* Those who were in the group when the burst began and have not been hurt since. */
static rig_process *sound[MOST + MAX_BURST];
static int sound_count;
static int spare; /* how many more may go, so that the rest are a majority whatever else happens */
static int newcomers;
static bool partitioned;

static fault random_fault(void)
{
    uint64_t total = 0;
    for (int kind = 0; kind < KINDS; kind++)
        total += faults[kind].weight;
    uint64_t ticket = rig_random(total);
    int kind = 0;
    for (; ticket >= faults[kind].weight; kind++)
        ticket -= faults[kind].weight;
    return (fault)kind;
}

static rig_process *take_sound(int index)
{
    rig_process *process = sound[index];
    sound[index] = sound[--sound_count];
    spare--;
    return process;
}

static bool cut_off_host(int host, fault kind)
{
    int residents = 0;
    for (int index = 0; index < sound_count; index++)
        residents += sound[index]->host == host;
    if (residents == 0 || residents > spare)
        return false;
    for (int index = sound_count - 1; index >= 0; index--)
        if (sound[index]->host == host)
            training_orders_of(take_sound(index))->expelled = true;
    unsigned near = 1U << host, far = ALL_HOSTS & ~near;
    if (kind == PARTITION)
        rig_partition(near, far);
    else if (kind == REJECT)
        rig_reject(near, far);
    else if (rig_random(2) == 0)
        rig_lose(near, far);
    else
        rig_lose(far, near);
    partitioned = true;
    return true;
}

static void kill_newcomer(void)
{
    rig_process *newcomer = training_join();
    if (rig_random(4) > 0)
        WAIT_UNTIL(newcomer->inside);
    rig_sleep_us(rig_random(500U << rig_random(8)));
    rig_kill(newcomer);
}

/* Returns false if the job cannot take this fault now. */
static bool inflict(fault kind, bool first_of_burst)
{
    int index = (int)rig_random((uint64_t)sound_count);
    rig_process *target = sound[index];
    bool removes = kind == KILL || kind == RETIRE || kind >= FREEZE;
    if (removes && (spare == 0 || sound_count + newcomers < FEWEST))
        return false;

    switch (kind) {
    case JOIN:
        if (sound_count + newcomers >= MOST)
            return false;
        newcomers++;
        training_join();
        return true;
    case KILL:
        rig_kill(take_sound(index));
        return true;
    case KILL_NEWCOMER:
        /* It may get in, and then counts against the majority until its exit is known. */
        if (spare == 0)
            return false;
        spare--;
        kill_newcomer();
        return true;
    case KILL_FOUNDER:
        founding_lose_one(HOSTS + 1, rig_random(100U << rig_random(10)));
        return true;
    case OUTAGE:
        /* After a kill, it could hide the proof of that exit. */
        if (first_of_burst)
            rig_outage(1 + (unsigned)rig_random(ALL_HOSTS),
                       10 + rig_random(RIG_PEER_TIMEOUT_MS * 9 / 10));
        return first_of_burst;
    case RETIRE:
        training_orders_of(take_sound(index))->retire = true;
        return true;
    case VOTE_NO:
        training_orders_of(target)->vote_no = true;
        return true;
    case PAUSE:
        rig_freeze(target);
        rig_sleep_ms(rig_random(50));
        rig_thaw(target);
        return true;
    case FREEZE:
        rig_freeze(take_sound(index));
        training_orders_of(target)->expelled = true;
        return true;
    default:
        /* A newcomer might otherwise find itself on the wrong side. */
        return first_of_burst && cut_off_host(target->host, kind);
    }
}

static void burst(void)
{
    sound_count = 0;
    for (int number = 0; number < rig_started(); number++)
        if (training_is_active(rig_at(number)))
            sound[sound_count++] = rig_at(number);
    spare = (sound_count - 1) / 2;
    newcomers = 0;

    uint64_t first = done;
    uint64_t last = done + 1 + rig_random(MAX_BURST);
    while (done < last && done < wanted && !partitioned) {
        fault kind = random_fault();
        rig_sleep_us(rig_random(3000));
        if (!inflict(kind, done == first))
            continue;
        tally[kind]++;
        done++;
        if (verbose)
            (void)fprintf(stderr, "fault %" PRIu64 ": %s\n", done, faults[kind].name);
    }
}

/* Those who were put out must find that out, and go. */
static void release_outcasts(void)
{
    if (partitioned)
        rig_heal();
    partitioned = false;
    for (int number = 0; number < rig_started(); number++) {
        rig_process *process = rig_at(number);
        if (process->ended || training_is_active(process))
            continue;
        if (process->frozen)
            rig_thaw(process);
        WAIT_UNTIL(process->ended);
    }
}

static void soak(void)
{
    double start = rig_seconds();
    rig_notice_silence();
    rig_set("timeout", "30s"); /* so that a call which is stuck says why */
    rig_host_count = HOSTS;
    training_found(FOUNDERS);
    while (done < wanted) {
        rig_renew_deadline();
        burst();
        training_settle();
        release_outcasts();
    }
    uint64_t steps = training_stop();
    for (int host = 0; host < HOSTS; host++)
        rig_shell(host,
                  "left() { { sed 1d /proc/sysvipc/shm; ls -A /dev/shm; } | grep .; }; "
                  "for try in $(seq 100); do left >/dev/null || exit 0; sleep 0.1; done; ! left");

    for (int kind = 0; kind < KINDS; kind++)
        printf("%7" PRIu64 " %s\n", tally[kind], faults[kind].name);
    printf("%" PRIu64 " faults and joins, %d processes, %" PRIu64 " committed steps, %.0f s\n",
           done, rig_started(), steps, rig_seconds() - start);
}

static void soak_networks(void)
{
    soak_paths(wanted, verbose);
}

int main(int argc, char **argv)
{
    static const struct option options[] = {{"faults", required_argument, NULL, 'f'},
                                            {"paths", no_argument, NULL, 'p'},
                                            {"seed", required_argument, NULL, 's'},
                                            {"verbose", no_argument, NULL, 'v'},
                                            {0}};
    uint64_t seed = rig_fresh_seed();
    bool understood = true;
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (option == 'f')
            wanted = rig_parse_number("--faults", optarg);
        else if (option == 's')
            seed = rig_parse_number("--seed", optarg);
        else if (option == 'p')
            hurts_paths = true;
        else if (option == 'v')
            verbose = true;
        else
            understood = false;
    }
    if (!understood || optind < argc || wanted > MAX_FAULTS) {
        (void)fprintf(
            stderr,
            "usage: %s [--paths] [--faults N] [--seed N] [--verbose]\nN faults: at most %d\n",
            argv[0], MAX_FAULTS);
        return 2;
    }
    if (!verbose)
        setenv("CONVOY_LOG", "error", 0);

    printf("soak with seed %" PRIu64 "\n", seed);
    if (!rig_run(&(rig_case){"soak", hurts_paths ? soak_networks : soak, RIG_HOSTS}, RIG_HOSTS,
                 seed)) {
        printf("FAILED; to run it again: %s%s --faults %" PRIu64 " --seed %" PRIu64 " --verbose\n",
               argv[0], hurts_paths ? " --paths" : "", wanted, seed);
        return 1;
    }
    puts(hurts_paths
             ? "no call failed, and the weights equal an undisturbed run's"
             : "no hang, no crash, no segment left, and every survivor's state equals the replay");
    return 0;
}
