/* Hurts the two networks under a training job again and again. No call may fail, and the weights
 * must equal, bit for bit, those of a second job that runs as many steps in peace.
 *
 * They are floats, and each gradient depends on them, so any change in the order of a sum shows. */
#include "paths.h"

#include "support/rig.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define CONTROL_PORT "4000"
#define DATA "tcp sport > " CONTROL_PORT " tcp dport > " CONTROL_PORT

/* With more than four, large tensors go round a ring. */
enum { HOSTS = 5, WEIGHTS = 700000, MESSAGE = 100000 };

static struct {
    _Atomic uint64_t steps; /* at which to stop, or 0 to go on */
    _Atomic bool stop;
    float results[2][HOSTS][WEIGHTS];
} * shared;

/* ---- The job ---- */

static float weights[WEIGHTS], gradient[WEIGHTS], average[WEIGHTS], neighbours[MESSAGE];

static void take_step(convoy_group *world, uint64_t step)
{
    static const int64_t lengths[] = {1, 100, 3000, 20000, 20000, 150000, 150000, WEIGHTS};
    int rank = convoy_rank(world);
    int64_t length = lengths[rig_mix(step) % 8],
            shared_length = length < MESSAGE ? length : MESSAGE;
    for (int64_t i = 0; i < length; i++)
        gradient[i] = (weights[i] - (float)((uint64_t)(i * (rank + 3)) % 1009 + step % 7)) /
                      (float)(rank + 3);

    convoy_request *request;
    convoy_tensor mine = convoy_vector(gradient, CONVOY_FLOAT32, shared_length);
    convoy_tensor theirs = convoy_vector(neighbours, CONVOY_FLOAT32, shared_length);
    EXPECT_OK(convoy_group_recv(world, (rank + HOSTS - 2) % HOSTS, step, &theirs, NULL, &request));
    EXPECT_OK(convoy_group_send(world, (rank + 2) % HOSTS, step, &mine, NULL));
    EXPECT_OK(convoy_wait(request));
    for (int64_t i = 0; i < shared_length; i++)
        gradient[i] += neighbours[i] / 7;

    float *result = step % 2 ? gradient : average;
    convoy_tensor in = convoy_vector(gradient, CONVOY_FLOAT32, length);
    convoy_tensor out = convoy_vector(result, CONVOY_FLOAT32, length);
    EXPECT_OK(convoy_allreduce(world, &in, &out, CONVOY_AVG, NULL));
    /* So small a rate forgets no error. */
    for (int64_t i = 0; i < length; i++)
        weights[i] -= result[i] / 1048576;
}

static void train(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    for (bool stop = false; !stop;) {
        convoy_verdict verdict;
        take_step(world, rig_self->progress);
        stop = shared->steps ? rig_self->progress + 1 == shared->steps : shared->stop;
        convoy_tensor flag = convoy_vector(&stop, CONVOY_UINT8, 1);
        EXPECT_OK(convoy_allreduce(world, &flag, &flag, CONVOY_MAX, NULL));
        EXPECT_OK(convoy_commit(world, true, &verdict));
        EXPECT(verdict.committed && verdict.removed == 0);
        rig_self->progress++;
    }
    memcpy(shared->results[rig_self->number / HOSTS][convoy_rank(world)], weights, sizeof weights);
}

/* ---- Faults: each strikes one host, and mostly one of its cards ---- */

static const struct fault {
    const char *name;
    uint64_t weight, longest_ms;
    const char *rule; /* after "iifname ethN"; NULL for one of the commands */
    bool hits_both;
    const char *begin, *end; /* these find the card in $card */
} faults[] = {
    {"resets of data connections", 30, 20, DATA " reject with tcp reset", .hits_both = true},
    {"resets of data on one card", 15, 20, .rule = DATA " reject with tcp reset"},
    {"resets of all connections", 15, 50, "tcp flags & (syn | rst) == 0 reject with tcp reset",
     .hits_both = true},
    {"short losses on one card", 12, 30, .rule = "drop"},
    {"random losses", 8, 100, "numgen random mod 10 == 0 drop", .hits_both = true},
    {"a card slowed down", 8, 200,
     .begin = "tc qdisc add dev $card root tbf rate 20mbit burst 100k latency 50ms",
     .end = "tc qdisc del dev $card root"},
    {"a card deaf for up to 2 s", 3, 2000, .rule = "drop"},
    {"a card without large packets for up to 2 s", 2, 2000, .rule = "meta length > 1200 drop"},
    {"a card down for up to 2 s", 3, 2000, .begin = "ip link set $card down",
     .end = "ip link set $card up"},
    {"both cards deaf for up to 3 s", 1, 3000, "drop", .hits_both = true},
};

enum { KINDS = sizeof faults / sizeof *faults };

static int choose_fault(void)
{
    uint64_t total = 0;
    for (int kind = 0; kind < KINDS; kind++)
        total += faults[kind].weight;
    int kind = 0;
    for (uint64_t ticket = rig_random(total); ticket >= faults[kind].weight; kind++)
        ticket -= faults[kind].weight;
    return kind;
}

static void inflict(const struct fault *fault, int host, int card)
{
    char rule[256];
    if (fault->rule) {
        (void)snprintf(rule, sizeof rule, "iifname { eth%d, eth%d } %s", card,
                       card ^ fault->hits_both, fault->rule);
        rig_filter(host, rule);
    } else {
        rig_shell(host, "card=eth%d; %s", card, fault->begin);
    }
    rig_sleep_ms(rig_random(fault->longest_ms));
    rig_shell(host, "card=eth%d; %s", card, fault->rule ? "nft flush ruleset" : fault->end);
}

/* Returns how long that took. */
static double await_step(const rig_process *process)
{
    double start = rig_seconds();
    uint64_t goal = process->progress + 1;
    rig_renew_deadline();
    WAIT_UNTIL(process->progress >= goal || process->ended);
    return rig_seconds() - start;
}

void soak_paths(uint64_t fault_count, bool verbose)
{
    uint64_t tally[KINDS] = {0};
    double start = rig_seconds(), longest = 0;
    shared = rig_shared(sizeof *shared);
    rig_host_count = HOSTS;
    rig_add_network();
    rig_set("listen", "0.0.0.0:" CONTROL_PORT);
    rig_set("address_file", NULL);
    rig_set("peer_timeout", NULL);
    rig_found(HOSTS, train);
    for (uint64_t done = 0; done < fault_count; done++) {
        int kind = choose_fault(), host = (int)rig_random(HOSTS), card = (int)rig_random(2);
        double wait = await_step(rig_at(0));
        longest = done > 0 && wait > longest ? wait : longest;
        if (verbose)
            (void)fprintf(stderr, "after %.2f s, fault %" PRIu64 " on eth%d of host %d: %s\n", wait,
                          done + 1, card, host, faults[kind].name);
        inflict(&faults[kind], host, card);
        tally[kind]++;
    }
    shared->stop = true;
    rig_finish();

    shared->steps = rig_at(0)->progress;
    rig_found(HOSTS, train);
    while (!rig_at(HOSTS)->ended)
        await_step(rig_at(HOSTS));
    rig_finish();
    for (int rank = 0; rank < HOSTS; rank++)
        for (int run = 0; run < 2; run++)
            EXPECT(memcmp((void *)shared->results[run][rank], (void *)shared->results[1][0],
                          sizeof weights) == 0);
    EXPECT(shared->results[0][0][1] != 0);

    for (int kind = 0; kind < KINDS; kind++)
        printf("%7" PRIu64 " %s\n", tally[kind], faults[kind].name);
    printf("%" PRIu64 " faults, %" PRIu64
           " steps, %.0f s; a step ended at most %.1f s after a fault\n",
           fault_count, shared->steps, rig_seconds() - start, longest);
}
