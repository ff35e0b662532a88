/* What must hold. The oracle keeps the one true history: the first member to reach a point writes
 * it down, and every other is compared with that. */
#include "sim.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A step, and the commit that ends it. */
struct record {
    convoy_id *roster; /* NULL until a member has seen it */
    int size;
    uint32_t shares; /* of all on the roster */
    const struct member *witness;

    uint32_t *weights; /* that the step must start from; NULL if that is still open */
    uint64_t step;

    int yes_votes;
    bool mismatch;

    const struct member *judge; /* the first to end the commit */
    convoy_status status;
    convoy_verdict verdict;
};

enum { RECORDS_MAX = 4096 };

static struct record records[RECORDS_MAX];

static struct {
    size_t records;
    uint64_t steps;
    int disturbances;
    const struct member *culprit;
    bool any_mismatch;
    const struct member *victim;
    bool victim_exits;
} run;

static struct {
    uint64_t committed, uncommitted, entered, removed, expelled, mismatches, states_lost;
} totals;

static struct record *record_of(uint64_t instance)
{
    require(instance < RECORDS_MAX, NULL, "progress: the loop spins");
    run.records = MAX(run.records, instance + 1);
    return &records[instance];
}

void oracle_end(void)
{
    for (size_t i = 0; i < run.records; i++) {
        free(records[i].roster);
        free(records[i].weights);
        records[i] = (struct record){0};
    }
    memset(&run, 0, sizeof run);
}

void oracle_disturb(const struct member *culprit)
{
    run.disturbances++;
    run.culprit = culprit;
}

void oracle_note_victim(const struct member *victim, bool exits)
{
    run.victim = victim;
    run.victim_exits = exits;
}

void oracle_check_finding(const struct member *member, struct member *peer, enum standing standing)
{
    require(standing != STANDING_EXITED || !peer->alive, member,
            "one history: m%" PRIu64 " is said to have died, but lives", peer->id);
    if (standing_is_final(standing))
        return;
    require(world.weather != WEATHER_HARMLESS, member,
            "a link outlives its path: it gives up on m%" PRIu64, peer->id);
    require(!run.victim_exits, member, "no hang: an exit is noticed only as silence");
    require(world.weather != WEATHER_ONE_FAULT || member == run.victim || peer == run.victim,
            member, "the faulty one goes: it gives up on m%" PRIu64 ", which is sound", peer->id);
    if (!peer->doubted && peer->alive)
        oracle_disturb(peer);
    if (!peer->doubted && peer->alive && !is_frozen(peer))
        oracle_disturb(member); /* either end of a cut link may be named */
    peer->doubted = true;
}

bool oracle_allow_mismatch(const struct member *member)
{
    struct record *record = record_of(member->instance);
    if (record->mismatch || record->size == 1)
        return false;
    record->mismatch = run.any_mismatch = true;
    return true;
}

void oracle_note_yes(const struct member *member)
{
    record_of(member->instance)->yes_votes++;
}

uint64_t oracle_steps(void)
{
    return run.steps;
}

void oracle_check_roster(const struct member *member)
{
    const struct group *group = &member->group;
    struct record *record = record_of(group->instance);
    if (!record->roster) {
        record->witness = member;
        record->size = group->exchange.size;
        record->roster = allocate((size_t)record->size + 1, sizeof *record->roster);
        for (int rank = 0; rank < record->size; rank++) {
            record->roster[rank] = group->seats[rank].id;
            record->shares += model_share(group->seats[rank].id, group->instance);
        }
    }
    bool same = record->size == group->exchange.size;
    for (int rank = 0; same && rank < record->size; rank++)
        same = record->roster[rank] == group->seats[rank].id;
    require(same, member, "one history: its roster for commit %" PRIu64 " is not that of m%" PRIu64,
            group->instance, record->witness->id);
    require(group_is_out(group) || record->roster[group->exchange.rank] == member->id, member,
            "one history: its rank is another's");
}

static bool is_initial(const struct member *member, convoy_id founder)
{
    for (int64_t i = 0; i < world.elements; i++)
        if (member->weights[i] != model_initial(founder, i))
            return false;
    return member->step == 0;
}

static uint32_t *copy_weights(const uint32_t *weights)
{
    uint32_t *copy = allocate((size_t)world.elements, sizeof *copy);
    return memcpy(copy, weights, (size_t)world.elements * sizeof *copy);
}

static void compare_state(const struct member *member, const struct record *record)
{
    require(member->step == record->step &&
                memcmp(member->weights, record->weights, member->state[1].size) == 0,
            member, "state never invented: its own differs from a replay of %" PRIu64 " steps",
            record->step);
}

void oracle_check_state(const struct member *member)
{
    struct record *record = record_of(member->instance);
    if (!record->weights) {
        /* Nothing is committed yet. While the first founder has a seat, only its state will do. */
        convoy_id founder = 0, candidates = record->roster[0] == 0 ? 1 : (convoy_id)world.founders;
        while (founder < candidates && !is_initial(member, founder))
            founder++;
        require(founder < candidates, member,
                "state never invented: its own is not the lowest founder's");
        record->weights = copy_weights(member->weights);
    }
    compare_state(member, record);
}

void oracle_check_sum(const struct member *member)
{
    const struct record *record = record_of(member->instance);
    require(!record->mismatch, member, "right results: an allreduce succeeds despite a mismatch");
    for (int64_t i = 0; i < world.elements; i++)
        require(member->sum[i] == model_gradient(record->weights[i], i, record->shares), member,
                "right results: element %" PRId64 " of the allreduce is wrong", i);
}

void oracle_check_failure(const struct member *member, const struct fault *fault)
{
    const struct record *record = record_of(member->instance);
    if (fault->status == CONVOY_ERR_MISMATCH) {
        require(record->mismatch, member, "the first cause: a mismatch where there is none");
        return;
    }
    require(run.disturbances > 0, member, "the first cause: nothing of the kind has happened");
    bool is_clear = run.disturbances == 1 && !run.any_mismatch && !member->doubted;
    require(!is_clear || fault->peer == run.culprit->id ||
                member->views[fault->peer].standing == STANDING_SILENT,
            member, "the first cause: the error does not name m%" PRIu64, run.culprit->id);
}

/* Those that stay keep their order, newcomers follow, and nobody goes without a reason. */
static void check_succession(const struct member *member, const struct record *before,
                             const struct record *after)
{
    int staying = after->size - before->verdict.entered, kept = 0;
    for (int rank = 0; rank < before->size; rank++) {
        const struct member *seated = &world.members[before->roster[rank]];
        if (kept < staying && after->roster[kept] == seated->id)
            kept++;
        else
            require(seated->doubted || seated->departed, member,
                    "one history: m%" PRIu64 " is removed for no reason", seated->id);
    }
    require(kept == staying && before->size - kept == before->verdict.removed, member,
            "one history: the verdict does not account for the new roster");
}

static void replay_step(const struct record *before, struct record *after)
{
    bool advances = before->verdict.committed && !world.commit_only;
    if (!before->weights || (before->step == 0 && !before->verdict.committed))
        return;
    after->weights = copy_weights(before->weights);
    after->step = before->step + advances;
    run.steps += advances;
    for (int64_t i = 0; advances && i < world.elements; i++)
        after->weights[i] =
            model_update(before->weights[i], model_gradient(before->weights[i], i, before->shares));
}

static void record_verdict(const struct member *member, struct record *record, convoy_status status)
{
    struct record *next = record_of(member->instance + 1);
    bool committed = member->group.commit.verdict.committed;
    record->judge = member;
    record->status = status;
    record->verdict = member->group.commit.verdict;
    require(!committed || (record->yes_votes == record->size && !record->mismatch), member,
            "one verdict: a step is committed that not all have voted for");
    require(committed || record->mismatch || run.disturbances > 0, member,
            "progress: a step is not committed although nothing went wrong");
    require(status == CONVOY_ERR_MISMATCH ? record->mismatch
                                          : !record->mismatch || run.disturbances > 0,
            member, "the first cause: the commit is wrong about a mismatch");
    check_succession(member, record, next);
    replay_step(record, next);
}

static void count_verdict(const struct record *record)
{
    totals.committed += record->verdict.committed;
    totals.uncommitted += !record->verdict.committed;
    totals.entered += (uint64_t)record->verdict.entered;
    totals.removed += (uint64_t)record->verdict.removed;
    totals.mismatches += record->status == CONVOY_ERR_MISMATCH;
    totals.states_lost += record->status == CONVOY_ERR_STATE_LOST;
}

/* A member that nobody doubts may lack a quorum only if the doubted are no minority. */
static void check_expulsion(const struct member *member, const struct record *record)
{
    int margin = 0;
    for (int rank = 0; rank < record->size; rank++) {
        const struct member *seated = &world.members[record->roster[rank]];
        margin += seated->doubted ? -1 : !seated->departed;
    }
    require(member->doubted || (world.quorum && margin <= 0), member,
            "progress: it is expelled although a majority is sound");
    totals.expelled++;
}

static void check_holders(struct member *member, const struct record *record)
{
    const struct group *group = &member->group;
    const struct record *next = record_of(group->instance);
    member->holds_state |= record->verdict.committed;
    if (record->status == CONVOY_ERR_STATE_LOST) {
        require(!member->holds_state, member, "progress: the state is lost although it holds it");
        return;
    }
    bool any_holder = group->exchange.size == 0;
    for (int rank = 0; !any_holder && rank < group->exchange.size; rank++)
        any_holder = group->seats[rank].holder;
    require(any_holder || record->status != CONVOY_OK, member,
            "state never invented: the group goes on without a holder");
    if (group_is_out(group) || !group->seats[group->exchange.rank].holder)
        return;
    require(member->holds_state, member, "state never invented: it is taken for a holder");
    if (next->weights)
        compare_state(member, next);
}

void oracle_check_commit(struct member *member)
{
    const struct commit *commit = &member->group.commit;
    struct record *record = record_of(member->instance);
    convoy_status status = commit->result.status;
    if (status == CONVOY_ERR_EXPELLED)
        check_expulsion(member, record);
    if (status != CONVOY_OK && status != CONVOY_ERR_MISMATCH && status != CONVOY_ERR_STATE_LOST) {
        require(group_is_out(&member->group), member, "one history: it stays on without a verdict");
        return;
    }
    require(member->group.instance == member->instance + 1, member,
            "one history: it has skipped a commit");
    const convoy_verdict *mine = &commit->verdict, *first = &record->verdict;
    require(!record->judge || (status == record->status && mine->committed == first->committed &&
                               mine->epoch == first->epoch && mine->entered == first->entered &&
                               mine->removed == first->removed),
            member, "one verdict: m%" PRIu64 " got another for commit %" PRIu64, record->judge->id,
            member->instance);
    oracle_check_roster(member);
    if (!record->judge) {
        record_verdict(member, record, status);
        count_verdict(record);
    }
    check_holders(member, record);
}

void oracle_print_totals(void)
{
    printf("steps: %" PRIu64 " committed, %" PRIu64 " not (%" PRIu64 " mismatches, %" PRIu64
           " losses of the state)\nmembers: %" PRIu64 " entered, %" PRIu64 " removed, %" PRIu64
           " expelled\n",
           totals.committed, totals.uncommitted, totals.mismatches, totals.states_lost,
           totals.entered, totals.removed, totals.expelled);
}
