/* A member is killed or frozen in each kind of collective. Every survivor names it, gets its
 * buffers back, and gets right results again after the commit. */
#include "faults.h"

#include <stdlib.h>
#include <string.h>

enum kind { REDUCE, BROADCAST, ALLGATHER, REDUCE_SCATTER, GATHER, SCATTER, ALLTOALL, LIST, KINDS };

enum { MOST_RANKS = 11, SPOILED = 0x5a };

/* One collective that is run again and again. Each tensor has room for a part for every rank. */
struct run {
    convoy_group *group;
    enum kind kind;
    int root;
    size_t part; /* words */
    uint64_t *in, *out;
    uint64_t round;
};

static size_t capacity(const struct run *run)
{
    return MOST_RANKS * run->part;
}

static struct run make_run(convoy_group *group, enum kind kind, int root, size_t part)
{
    struct run run = {group, kind, root, .part = part};
    run.in = calloc(capacity(&run), sizeof *run.in);
    run.out = calloc(capacity(&run), sizeof *run.out);
    EXPECT(run.in && run.out);
    return run;
}

static size_t whole_count(const struct run *run)
{
    return (size_t)convoy_size(run->group) * run->part;
}

static uint64_t number_of(const struct run *run, int rank)
{
    return run->round * MOST_RANKS + (uint64_t)rank;
}

static convoy_status start(struct run *run, convoy_request **request)
{
    convoy_group *group = run->group;
    size_t all = whole_count(run);
    run->round++;
    pattern_fill(run->in, all, number_of(run, convoy_rank(group)));
    convoy_tensor in = words_tensor(run->in, all), in_part = words_tensor(run->in, run->part);
    convoy_tensor out = words_tensor(run->out, all), out_part = words_tensor(run->out, run->part);
    const convoy_tensor ins[] = {in_part, words_tensor(run->in + run->part, all - run->part)};
    const convoy_tensor outs[] = {out_part, words_tensor(run->out + run->part, all - run->part)};
    switch (run->kind) {
    case REDUCE:
        return convoy_reduce(group, &in, &out, CONVOY_SUM, run->root, request);
    case BROADCAST:
        return convoy_broadcast(group, convoy_rank(group) == run->root ? &in : &out, run->root,
                                request);
    case ALLGATHER:
        return convoy_allgather(group, &in_part, &out, NULL, request);
    case REDUCE_SCATTER:
        return convoy_reduce_scatter(group, &in, &out_part, NULL, CONVOY_SUM, request);
    case GATHER:
        return convoy_gather(group, &in_part, &out, NULL, run->root, request);
    case SCATTER:
        return convoy_scatter(group, &in, &out_part, NULL, run->root, request);
    case ALLTOALL:
        return convoy_alltoall(group, &in, NULL, &out, NULL, request);
    default:
        return convoy_allreduce_list(group, ins, outs, 2, CONVOY_SUM, request);
    }
}

static uint64_t sum_at(const struct run *run, size_t index)
{
    uint64_t sum = 0;
    for (int rank = 0; rank < convoy_size(run->group); rank++)
        sum += pattern_word(number_of(run, rank), index);
    return sum;
}

static uint64_t wanted_word(const struct run *run, size_t index)
{
    size_t own = (size_t)convoy_rank(run->group) * run->part;
    uint64_t sender = number_of(run, (int)(index / run->part));
    switch (run->kind) {
    case BROADCAST:
        return pattern_word(number_of(run, run->root), index);
    case ALLGATHER:
    case GATHER:
        return pattern_word(sender, index % run->part);
    case REDUCE_SCATTER:
        return sum_at(run, own + index);
    case SCATTER:
        return pattern_word(number_of(run, run->root), own + index);
    case ALLTOALL:
        return pattern_word(sender, own + index % run->part);
    default:
        return sum_at(run, index);
    }
}

static void check_output(const struct run *run)
{
    bool root = convoy_rank(run->group) == run->root;
    if (root ? run->kind == BROADCAST : run->kind == REDUCE || run->kind == GATHER)
        return;
    size_t count =
        run->kind == REDUCE_SCATTER || run->kind == SCATTER ? run->part : whole_count(run);
    for (size_t index = 0; index < count; index++)
        if (run->out[index] != wanted_word(run, index))
            rig_fail("a collective of kind %d succeeded, but word %zu is wrong", run->kind, index);
}

/* The input must be as it was. The output is spoiled, to show any later write. */
static void take_back(const struct run *run, convoy_status status, const rig_process *lost)
{
    EXPECT_LOSS(status, lost);
    pattern_check(run->in, whole_count(run), number_of(run, convoy_rank(run->group)));
    memset(run->out, SPOILED, capacity(run) * sizeof *run->out);
}

static void mend_and_finish(struct run *run)
{
    expect_commit(run->group, true, false, 1);
    const unsigned char *bytes = (const unsigned char *)run->out;
    EXPECT(bytes[0] == SPOILED &&
           memcmp(bytes, bytes + 1, capacity(run) * sizeof *run->out - 1) == 0);
    run->root %= convoy_size(run->group);
    run->round = 0;
    EXPECT_OK(start(run, NULL));
    check_output(run);
    expect_commit(run->group, true, true, 0);
    free(run->in);
    free(run->out);
}

/* ---- Blocking: one member after another, each in another kind ---- */

static int first_victim;

/* The victims are spread over the ranks and hosts. */
static rig_process *victim_in(enum kind kind)
{
    return rig_at((first_victim + 4 * (int)kind) % MOST_RANKS);
}

static void block_in_each_kind(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    for (enum kind kind = 0; kind < KINDS; kind++) {
        int draw = (int)(rig_mix((uint64_t)first_victim * KINDS + kind) % 1000);
        struct run run =
            make_run(world, kind, draw / 2 % convoy_size(world), draw % 2 ? SMALL : LARGE / 128);
        convoy_status status;
        while ((status = start(&run, NULL)) == CONVOY_OK) {
            check_output(&run);
            rig_self->progress = kind + 1;
        }
        take_back(&run, status, victim_in(kind));
        mend_and_finish(&run);
        rig_mark("mended");
    }
}

static void member_is_killed_in_each_blocking_collective(void)
{
    first_victim = (int)rig_random(MOST_RANKS);
    rig_found(MOST_RANKS, block_in_each_kind);
    int mended = 0;
    for (enum kind kind = 0; kind < KINDS; kind++) {
        rig_await("mended", mended);
        WAIT_UNTIL(victim_in(kind)->progress > kind);
        rig_sleep_us(rig_random(3000));
        rig_kill(victim_in(kind));
        rig_renew_deadline();
        mended += MOST_RANKS - 1 - (int)kind;
    }
}

/* ---- All kinds at once, each in two groups: the victim is the root of one ---- */

enum { RUNS = 2 * KINDS, RANKS = 4 };

static size_t part_words;

static void keep_all_under_way(struct run *runs)
{
    convoy_request *requests[RUNS] = {0};
    for (size_t started = 0, failed = 0, index; failed < RUNS;) {
        convoy_status status = CONVOY_OK;
        if (started < RUNS) {
            index = started++;
        } else if ((status = convoy_wait_any(requests, RUNS, &index)) == CONVOY_OK) {
            check_output(&runs[index]);
            rig_self->progress++;
        }
        if (status == CONVOY_OK)
            status = start(&runs[index], &requests[index]);
        if (status == CONVOY_OK)
            continue;
        if (rig_self == victim) { /* thawed, and finding itself alone */
            rig_mark("victim gave up");
            rig_idle();
        }
        take_back(&runs[index], status, victim);
        failed++;
    }
}

static void run_every_kind(convoy_member *member)
{
    struct run runs[RUNS];
    for (int i = 0; i < RUNS; i++) {
        convoy_group *group;
        EXPECT_OK(convoy_group_split(convoy_world(member), NULL, 0, 0, &group));
        runs[i] = make_run(group, (enum kind)(i / 2), (victim->number + i % 2) % RANKS, part_words);
    }
    rig_mark("split");
    keep_all_under_way(runs);
    rig_mark("taken back");
    rig_await("victim is gone", 1);
    for (int i = 0; i < RUNS; i++)
        mend_and_finish(&runs[i]);
}

static void start_every_kind(size_t words)
{
    part_words = words;
    choose_victim(RANKS);
    rig_found(RANKS, run_every_kind);
    rig_await("split", RANKS);
    WAIT_UNTIL(victim->progress > RUNS);
    rig_sleep_us(rig_random(20000));
}

static void member_is_killed_with_every_collective_under_way(void)
{
    start_every_kind(rig_random(2) ? SMALL : LARGE / 32);
    rig_kill(victim);
    rig_mark("victim is gone");
}

/* It is thawed once the others have their buffers back, and must not reach them. */
static void member_is_frozen_with_every_collective_under_way(void)
{
    rig_notice_silence();
    start_every_kind(rig_random(4) ? LARGE / 32 : SMALL);
    rig_freeze(victim);
    rig_await("taken back", RANKS - 1);
    rig_thaw(victim);
    rig_await("victim gave up", 1);
    rig_kill(victim);
    rig_mark("victim is gone");
}

const rig_case collective_cases[] = {
    RIG_CASE(member_is_frozen_with_every_collective_under_way, RIG_ALL),
    RIG_CASE(member_is_killed_with_every_collective_under_way, RIG_ALL),
    RIG_CASE(member_is_killed_in_each_blocking_collective, RIG_SHM | RIG_HOSTS),
    {0},
};
