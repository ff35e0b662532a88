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
    int64_t end =
        world.now + (one_in(4) ? random_between(PEER_TIMEOUT, PEER_TIMEOUT + 2L * HEARTBEAT)
                               : random_between(1, 4L * PEER_TIMEOUT));
    storm.end_time = MAX(storm.end_time, end);
    return end;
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
    control_crash(victim, true);
}

static void lose_power(struct member *victim)
{
    control_crash(victim, false);
}

static void freeze(struct member *victim)
{
    int64_t end = draw_end();
    victim->frozen_until = MAX(victim->frozen_until, end);
    trace(victim, "  until %" PRId64, victim->frozen_until);
}

static void hold_all_lanes(struct member *from, struct member *to, int64_t end)
{
    if (from->alive && to->alive)
        trace(from, "  reaches m%" PRIu64 " only at %" PRId64, to->id, end);
    for (enum lane_kind lane = 0; lane < LANES; lane++)
        network_hold(from, to, lane, end);
}

/* The victim's side is itself or about half of the job, against the rest or against one other. */
static void separate(struct member *victim, bool outward, bool inward)
{
    uint64_t side = (one_in(2) ? (uint64_t)random_between(0, INT32_MAX) : 0) | 1U << victim->id;
    const struct member *only = one_in(4) ? draw_member(victim, false) : NULL;
    int64_t end = draw_end();
    each_member (near) {
        each_member (far) {
            if (!(side >> near->id & 1) || side >> far->id & 1 || (only && far != only))
                continue;
            if (outward)
                hold_all_lanes(near, far, end);
            if (inward)
                hold_all_lanes(far, near, end);
        }
    }
}

static void partition(struct member *victim)
{
    separate(victim, true, true);
}

static void partition_one_way(struct member *victim)
{
    bool outward = one_in(2);
    separate(victim, outward, !outward);
}

static void delay(struct member *victim)
{
    each_member (other) {
        for (enum lane_kind lane = 0; lane < LANES && other != victim; lane++) {
            if (one_in(3))
                network_hold(victim, other, lane, world.now + random_between(1, PEER_TIMEOUT / 2));
            if (one_in(3))
                network_hold(other, victim, lane, world.now + random_between(1, PEER_TIMEOUT / 2));
        }
    }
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

void faults_join(void)
{
    const struct member *sponsor = draw_member(NULL, true);
    if (sponsor && world.count < world.capacity)
        host_start(sponsor);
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
    control_wish(victim, false);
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

/* A group must get over the first few without the help of a timer. */
enum { PLAIN_KINDS = 5 };

static const struct {
    const char *name;
    void (*strike)(struct member *victim);
    int weight;
} kinds[] = {
    {"crash", crash, 5},        {"delay", delay, 3},     {"join", join, 4},
    {"retire", retire, 2},      {"vote-no", vote_no, 2}, {"power", lose_power, 1},
    {"freeze", freeze, 3},      {"split", partition, 3}, {"one-way", partition_one_way, 3},
    {"no-path", break_path, 1}, {"differ", mismatch, 1}, {"give-up", interrupt_soon, 4},
};

static uint64_t coverage[MOMENTS][COUNT_OF(kinds)];

static void strike_if_overdue(void *unused);

/* Only a commit that changes something takes the steps of agreement. */
static void provoke_agreement(void *unused)
{
    (void)unused;
    struct member *member = draw_member(NULL, true);
    if (!member || !world.stormy || storm.moment >= MOMENT_SYNC)
        return;
    if (storm.moment == (enum moment)NOTICE_WELCOME || one_in(4))
        faults_join();
    else if (one_in(4))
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
    storm.deadline = world.now + (storm.moment == MOMENT_ANY ? random_between(0, PEER_TIMEOUT)
                                                             : 2L * PEER_TIMEOUT);
    world_schedule(storm.deadline, strike_if_overdue, NULL);
    if (storm.provokes)
        world_schedule(world.now + random_between(0, HEARTBEAT), provoke_agreement, NULL);
}

static void strike(struct member *victim, enum moment moment)
{
    size_t kind = 0;
    int weights = 0;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (storm.kinds >> i & 1 &&
            random_between(1, weights += kinds[i].weight) <= kinds[i].weight)
            kind = i;
    arm(); /* first, because a fault may send */
    if (!victim)
        return;
    trace(victim, "FAULT %s, at %s", kinds[kind].name, moment_names[moment]);
    coverage[moment][kind]++;
    kinds[kind].strike(victim);
}

static void strike_if_overdue(void *unused)
{
    (void)unused;
    if (world.stormy && world.now >= storm.deadline)
        strike(draw_member(NULL, one_in(2)), MOMENT_ANY);
}

void faults_consider(struct member *member, enum moment moment)
{
    if (world.stormy && moment == storm.moment && member->alive && storm.sends_to_skip-- == 0)
        strike(member, moment);
}

/* A run has only some kinds of fault, since rare combinations drown in a mix of all. */
void faults_begin(void)
{
    storm.kinds = (unsigned)random_between(1, (1 << COUNT_OF(kinds)) - 1);
    if (!world.nudges)
        storm.kinds = (storm.kinds & ((1 << PLAIN_KINDS) - 1)) | 1;
    storm.left = (int)random_between(1, 20);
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
