/* What goes wrong, and when. Faults come in a chain: each lies in wait for a certain kind of send,
 * strikes the sender just before it, and arms the next, which thus tends to fall into the recovery
 * from the last. */
#include "sim.h"

#include <stdio.h>

const char *const moment_names[MOMENTS] = {
    [NOTICE_BREAK] = "break",
    [NOTICE_QUIT] = "quit",
    [NOTICE_CHECK] = "check",
    [NOTICE_WAITING] = "waiting",
    [NOTICE_ASK] = "ask",
    [NOTICE_REPORT] = "report",
    [NOTICE_PROPOSE] = "propose",
    [NOTICE_ACCEPT] = "accept",
    [NOTICE_DECIDE] = "decide",
    [NOTICE_WELCOME] = "welcome",
    [MOMENT_SYNC] = "sync",
    [MOMENT_ALLREDUCE] = "allreduce",
    [MOMENT_POLL] = "poll",
    [MOMENT_CONFIRM] = "confirm",
    [MOMENT_GOSSIP] = "gossip",
    [MOMENT_ANY] = "idle",
    [NOTICE_ROLL_CALL] = "roll call",
    [NOTICE_ABSENT] = "absent",
};

static struct {
    unsigned kinds; /* bit i: kinds[i] occurs in this run */
    int left;
    bool provokes;
    int64_t end_time;

    /* The fault that lies in wait. */
    enum moment moment;
    int64_t sends_to_skip, deadline;
} storm;

/* Some end before anybody notices, some just as one does, and some long after. */
static int64_t draw_end(void)
{
    int64_t length = world.weather == WEATHER_HARMLESS
                         ? random_between(one_in(2) ? PEER_TIMEOUT - HEARTBEAT : 1, PEER_TIMEOUT)
                     : one_in(3) ? random_between(PEER_TIMEOUT, PEER_TIMEOUT + 2L * HEARTBEAT)
                                 : random_between(1, 3L * PEER_TIMEOUT);
    storm.end_time = MAX(storm.end_time, world.now + length);
    return world.now + length;
}

/* NULL if there is none. */
static struct member *draw_member(const struct member *except, bool seated)
{
    struct member *drawn = NULL;
    int candidates = 0;
    each_member (member)
        if (member != except && (seated ? is_seated(member) : member->alive) &&
            one_in(++candidates))
            drawn = member;
    return drawn;
}

static void crash(struct member *victim)
{
    plane_crash(victim, true);
}

static void lose_power(struct member *victim)
{
    plane_crash(victim, false);
}

static void freeze(struct member *victim)
{
    int64_t end = draw_end();
    victim->frozen_until = MAX(victim->frozen_until, end);
    trace(victim, "  until %" PRId64, victim->frozen_until);
}

/* The victim's side is itself or about half of the job, against the rest or against one other. */
static void separate(struct member *victim, struct block block, bool both_ways)
{
    bool alone = world.weather == WEATHER_ONE_FAULT;
    const struct member *only = !alone && one_in(4) ? draw_member(victim, false) : NULL;
    uint32_t near = (alone || one_in(2) ? 0 : draw_members()) | 1U << victim->id;
    uint32_t far = ~near & (only ? 1U << only->id : UINT32_MAX);
    block.networks = one_in(4) ? (uint32_t)random_between(1, (1 << MAX_NETWORKS) - 1) : UINT32_MAX;
    block.end = draw_end();
    for (int way = one_in(2), ways = 1 + both_ways; ways > 0; ways--, way = !way) {
        block.from = way ? near : far;
        block.to = way ? far : near;
        wires_block(block);
    }
}

static void partition(struct member *victim)
{
    separate(victim, (struct block){.fate = DROPPED}, true);
}

static void partition_one_way(struct member *victim)
{
    separate(victim, (struct block){.fate = DROPPED}, false);
}

static void reject(struct member *victim)
{
    separate(victim, (struct block){.fate = REJECTED}, one_in(2));
}

static void black_out(struct member *victim)
{
    (void)victim;
    wires_block((struct block){UINT32_MAX, UINT32_MAX, UINT32_MAX, one_in(2) ? DROPPED : REJECTED,
                               false, draw_end()});
}

/* Dials to mend the connections may be lost or refused for a while. */
static void reset(struct member *victim)
{
    kernel_cut_connections(victim);
    if (!one_in(4))
        separate(victim, (struct block){.fate = one_in(2) ? DROPPED : REJECTED, .only_syns = true},
                 one_in(2));
}

static void delay(struct member *victim)
{
    each_member (other) {
        if (other != victim && one_in(3))
            network_hold(victim, other, world.now + random_between(1, PEER_TIMEOUT / 2));
        if (other != victim && one_in(3))
            network_hold(other, victim, world.now + random_between(1, PEER_TIMEOUT / 2));
    }
    if (one_in(2))
        victim->slow_until = world.now + random_between(1, PEER_TIMEOUT / 8);
}

static void break_path(struct member *victim)
{
    struct member *ends[] = {victim, draw_member(victim, true)};
    for (int end = 0; end < 2 && ends[1]; end++) {
        struct member *member = ends[end], *other = ends[1 - end];
        trace(member, "  has no path to m%" PRIu64, other->id);
        oracle_disturb(member);
        member->doubted = member->views[other->id].no_path = true;
        network_break_path(member, other);
        member->has_news = true;
        host_wake(member);
    }
}

static void start_joiner(void *unused)
{
    (void)unused;
    const struct member *sponsor = draw_member(NULL, true);
    if (sponsor && !is_frozen(sponsor) && world.count < world.capacity)
        host_start(sponsor);
}

void faults_join(void)
{
    if (world.weather == WEATHER_STORM || world.weather == WEATHER_PLAIN)
        world_schedule(world.now, start_joiner, NULL);
}

static void join(struct member *victim)
{
    (void)victim;
    for (int64_t count = random_between(1, 3); count > 0; count--)
        faults_join();
}

static void retire(struct member *victim)
{
    victim->departed = true;
    victim->group.retiring = true;
}

static void vote_no(struct member *victim)
{
    victim->quirk = one_in(2) ? QUIRK_NO_AT_ONCE : QUIRK_NO_AT_END;
}

static void mismatch(struct member *victim)
{
    victim->quirk = (enum quirk)random_between(QUIRK_OTHER_OP, QUIRK_NO_ALLREDUCE);
}

static void give_up_entering(struct member *victim)
{
    trace(victim, "withdraws its wish");
    oracle_disturb(victim); /* a commit may be admitting it */
    plane_wish(victim, false);
    trainer_step_out(victim);
}

/* The application's own acts come between calls into the group, never within one. */
static void interrupt(void *subject)
{
    struct member *victim = subject;
    if (!victim->alive || is_frozen(victim))
        return;
    host_run(victim);
    if (victim->alive && victim->stage == STAGE_ENTERING)
        give_up_entering(victim);
    if (!is_seated(victim) || is_frozen(victim))
        return;
    oracle_disturb(victim);
    struct request *pending = victim->sync.pending        ? &victim->sync
                              : victim->allreduce.pending ? &victim->allreduce
                                                          : NULL;
    if (group_is_busy(&victim->group) && one_in(4)) {
        trace(victim, "times out");
        oracle_disturb(victim); /* and names another */
        group_time_out(&victim->group, 0);
    } else if (pending && one_in(2)) {
        trace(victim, "cancels its request");
        group_cancel(&victim->group, &pending->collective);
    } else if (one_in(3)) {
        trainer_leave(victim);
    } else {
        trace(victim, "quits");
        host_quit(victim);
        trainer_step_out(victim);
    }
    host_wake(victim);
}

static void interrupt_soon(struct member *victim)
{
    world_schedule(world.now, interrupt, victim);
}

enum {
    PLAIN = 1 << WEATHER_PLAIN,
    HARMLESS = 1 << WEATHER_HARMLESS,
    SINGLE = 1 << WEATHER_ONE_FAULT,
};

static const struct {
    const char *name;
    void (*strike)(struct member *victim);
    int weight;
    unsigned weathers; /* besides the storm */
} kinds[] = {
    {"crash", crash, 5, PLAIN | SINGLE},
    {"delay", delay, 3, PLAIN},
    {"join", join, 4, PLAIN},
    {"retire", retire, 2, PLAIN},
    {"vote-no", vote_no, 2, PLAIN},
    {"power", lose_power, 1, SINGLE},
    {"freeze", freeze, 3, HARMLESS | SINGLE},
    {"split", partition, 3, HARMLESS | SINGLE},
    {"one-way", partition_one_way, 3, HARMLESS | SINGLE},
    {"reject", reject, 3, HARMLESS | SINGLE},
    {"reset", reset, 2, HARMLESS},
    {"outage", black_out, 1, HARMLESS},
    {"no-path", break_path, 1, 0},
    {"differ", mismatch, 1, 0},
    {"give-up", interrupt_soon, 4, 0},
};

static uint64_t coverage[MOMENTS][COUNT_OF(kinds)];

static void strike_if_overdue(void *unused);

/* Such a fault must come by itself: after the members have met, and have got over the last. */
static bool needs_calm(void)
{
    return world.weather == WEATHER_HARMLESS || world.weather == WEATHER_ONE_FAULT;
}

static bool is_ripe(void)
{
    return world.stormy && (!needs_calm() || world.now > storm.end_time + 2L * HEARTBEAT);
}

/* Only a commit that changes something takes the steps of agreement. */
static void provoke_agreement(void *unused)
{
    (void)unused;
    struct member *member = draw_member(NULL, true);
    if (!member || !world.stormy || storm.moment >= MOMENT_SYNC)
        return;
    bool may_change = !needs_calm();
    if (may_change && (storm.moment == (enum moment)NOTICE_WELCOME || one_in(4)))
        faults_join();
    else if (may_change && one_in(4))
        retire(member);
    else
        vote_no(member);
}

static void arm(void)
{
    static const int crucial[] = {NOTICE_PROPOSE, NOTICE_ACCEPT, NOTICE_DECIDE, MOMENT_CONFIRM};
    world.stormy = storm.left-- > 0;
    if (one_in(3))
        storm.moment = (enum moment)crucial[random_between(0, COUNT_OF(crucial) - 1)];
    else if (one_in(4) && storm.moment < MOMENT_ANY)
        storm.moment += one_in(2); /* the same step again, or the next */
    else
        storm.moment = (enum moment)random_between(0, MOMENT_ANY);
    storm.sends_to_skip = random_between(0, one_in(4) ? 2L * world.founders : world.founders / 2);
    int64_t start = needs_calm() ? MAX(world.now, storm.end_time) + 2L * HEARTBEAT + 1 : world.now;
    storm.deadline = start + (storm.moment == MOMENT_ANY ? random_between(0, PEER_TIMEOUT / 2)
                                                         : PEER_TIMEOUT / 2);
    world_schedule(storm.deadline, strike_if_overdue, NULL);
    if (storm.provokes)
        world_schedule(start + random_between(0, HEARTBEAT), provoke_agreement, NULL);
}

static void strike(struct member *victim, enum moment moment)
{
    size_t kind = 0;
    int weights = 0;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (storm.kinds >> i & 1 &&
            random_between(1, weights += kinds[i].weight) <= kinds[i].weight)
            kind = i;
    world.stormy = false; /* a fault may send */
    if (victim) {
        trace(victim, "FAULT %s, at %s", kinds[kind].name, moment_names[moment]);
        coverage[moment][kind]++;
        if (world.weather == WEATHER_ONE_FAULT)
            oracle_note_victim(victim, kinds[kind].strike == crash);
        kinds[kind].strike(victim);
    }
    arm();
}

static void strike_if_overdue(void *unused)
{
    (void)unused;
    if (world.stormy && world.now >= storm.deadline)
        strike(draw_member(NULL, one_in(2)), MOMENT_ANY);
}

void faults_consider(struct member *member, enum moment moment)
{
    if (moment == storm.moment && is_ripe() && member->alive && storm.sends_to_skip-- == 0)
        strike(member, moment);
}

/* A run has only some kinds of fault, since rare combinations drown in a mix of all. */
void faults_begin(void)
{
    unsigned allowed = 0;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (world.weather == WEATHER_STORM || kinds[i].weathers >> world.weather & 1)
            allowed |= 1U << i;
    do
        storm.kinds = (unsigned)random_between(1, INT32_MAX) & allowed;
    while (!storm.kinds);
    storm.left = (int)random_between(1, world.weather == WEATHER_ONE_FAULT  ? 1
                                        : world.weather == WEATHER_HARMLESS ? 3
                                                                            : 16);
    storm.provokes = !one_in(4);
    storm.moment = MOMENT_ANY;
    storm.end_time = 0;
    arm();
}

int64_t faults_end_time(void)
{
    return storm.end_time;
}

bool faults_print_coverage(void)
{
    bool complete = true;
    printf("%-10s", "struck at");
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++)
        printf("%8s", kinds[kind].name);
    for (int moment = 0; moment < MOMENTS; moment++) {
        printf("\n%-10s", moment_names[moment]);
        for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
            printf("%8" PRIu64, coverage[moment][kind]);
            complete &= coverage[moment][kind] > 0;
        }
    }
    putchar('\n');
    return complete;
}
