/* What a commit decides: made by the leader from all reports, and applied by every member.
 *
 * A decision lists only what changes, so its size does not grow with the group. */
#include "group/internal.h"

#include "base/text.h"

#include <stdlib.h>

enum fate {
    FATE_STAYS,
    FATE_TORN, /* it stays, but its own state is half overwritten */
    FATE_RETIRES,
    FATE_REMOVED,
    FATES
};

enum { FATE_ENTRY_SIZE = 5 };

/* What the reports add up to. */
struct tally {
    bool committed, seeds, uses_state;
    int keeper; /* a rank whose retirement is put off, or -1 */
};

void decision_entrants(struct group *group, struct writer *entrants)
{
    if (!group->name[0])
        return;
    group->port->entrants(group, entrants);
    struct entrant *all = (void *)entrants->data;
    size_t kept = 0;
    for (size_t i = 0; i < entrants->size / sizeof *all; i++)
        if (group_rank_of(group, all[i].id) < 0)
            all[kept++] = all[i];
    entrants->size = kept * sizeof *all;
}

static enum fate fate_of(const struct group *group, const struct tally *tally, int rank)
{
    const struct seat *seat = &group->seats[rank];
    if (seat_is_gone(seat) || seat->cut_off)
        return FATE_REMOVED;
    if (seat->report & REPORT_RETIRING && rank != tally->keeper && !group->commit.mismatch[0])
        return FATE_RETIRES;
    return seat->report & REPORT_TORN && !group->seeded ? FATE_TORN : FATE_STAYS;
}

static struct tally count_reports(const struct group *group)
{
    unsigned all = UINT8_MAX, any = 0;
    bool any_cut_off = false;
    for (int rank = 0; rank < group->exchange.size; rank++) {
        all &= group->seats[rank].report;
        any |= group->seats[rank].report;
        any_cut_off |= group->seats[rank].cut_off;
    }
    bool committed = all & REPORT_OK && !any_cut_off && !group->commit.mismatch[0];
    return (struct tally){.committed = committed,
                          .seeds = committed && all & REPORT_SYNCED,
                          .uses_state = group->seeded || any & REPORT_USES_STATE,
                          .keeper = -1};
}

/* Puts off a retirement if the state would leave with it. False if the state is lost. */
static bool keep_state(const struct group *group, struct tally *tally)
{
    bool needed = group->commit.entrants.size > 0, held = false;
    int retiring_holder = -1;
    for (int rank = 0; rank < group->exchange.size; rank++) {
        const struct seat *seat = &group->seats[rank];
        enum fate fate = fate_of(group, tally, rank);
        bool holds =
            tally->seeds || (seat->holder && (group->seeded || !(seat->report & REPORT_TORN)));
        needed |= fate <= FATE_TORN;
        /* Until the first sync commits, only the lowest founder has the real thing. */
        if (fate == FATE_STAYS && holds)
            held |= retiring_holder < 0 || group->seeded || tally->seeds;
        if (fate == FATE_RETIRES && holds && retiring_holder < 0)
            retiring_holder = rank;
    }
    if (!tally->uses_state || !needed || held)
        return true;
    tally->keeper = retiring_holder;
    return retiring_holder >= 0;
}

/* A change of membership discards the messages that are unreceived, so that step does not commit.
 * Failing it may put off the very retirement that was the change, though. Then it commits after
 * all, and the retirement waits for the next. */
static void allow_for_messages(const struct group *group, struct tally *tally)
{
    struct tally failed = {.uses_state = tally->uses_state, .keeper = -1};
    keep_state(group, &failed);
    bool changes = group->commit.entrants.size > 0;
    for (int rank = 0; rank < group->exchange.size; rank++)
        changes |= fate_of(group, &failed, rank) >= FATE_RETIRES;
    if (changes)
        tally->committed = tally->seeds = false;
    else
        tally->keeper = failed.keeper;
}

void decision_make(struct group *group, struct writer *decision)
{
    struct commit *commit = &group->commit;
    struct tally tally = count_reports(group);
    struct fault error = {.status = CONVOY_OK};
    if (tally.committed && commit->unreceived != 0)
        allow_for_messages(group, &tally);
    if (commit->mismatch[0])
        fault_set(&error, CONVOY_ERR_MISMATCH, CONVOY_ANY_PEER, "%s", commit->mismatch);
    else if (!keep_state(group, &tally))
        fault_set(&error, CONVOY_ERR_STATE_LOST, CONVOY_ANY_PEER,
                  "every member that held the state of %s is lost; start again from a checkpoint",
                  roster_title(group).text);

    struct writer fates = {0};
    for (int rank = 0; rank < group->exchange.size; rank++) {
        enum fate fate = fate_of(group, &tally, rank);
        if (fate == FATE_STAYS)
            continue;
        put_u32(&fates, (uint32_t)rank);
        put_u8(&fates, fate);
    }
    put_u8(decision, error.status);
    put_text(decision, error.text);
    put_u8(decision, tally.committed && error.status == CONVOY_OK);
    put_u8(decision, tally.seeds);
    put_block(decision, fates.data, fates.size);
    put_block(decision, commit->entrants.data, error.status ? 0 : commit->entrants.size);
    decision->failed |= fates.failed;
    writer_free(&fates);
}

/* Copies the seats that stay to `seats`, and returns their number, or -1 if `fates` is bad. */
static int apply_fates(struct group *group, struct reader fates, bool seeds, struct seat *seats,
                       enum fate *own_fate)
{
    int size = 0;
    for (int rank = 0; rank < group->exchange.size; rank++) {
        enum fate fate = FATE_STAYS;
        struct reader entry = fates;
        if (fates.left >= FATE_ENTRY_SIZE && get_u32(&entry) == (uint32_t)rank) {
            fate = (enum fate)get_enum(&entry, FATES);
            fates = entry;
        }
        if (rank == group->exchange.rank)
            *own_fate = fate;
        if (fate == FATE_REMOVED && group->port->removed)
            group->port->removed(group, group->seats[rank].id);
        if (fate >= FATE_RETIRES)
            continue;
        seats[size] = group->seats[rank];
        seats[size].holder = seeds || (seats[size].holder && fate != FATE_TORN);
        size++;
    }
    return fates.failed || fates.left > 0 ? -1 : size;
}

static void step_out(struct group *group, enum fate fate)
{
    struct commit *commit = &group->commit;
    commit->verdict.retired = fate == FATE_RETIRES;
    if (fate == FATE_RETIRES) {
        fault_set(&group->fault, CONVOY_ERR_EXPELLED, CONVOY_ANY_PEER,
                  "this member has retired from %s", roster_title(group).text);
        return;
    }
    fault_set(&group->fault, CONVOY_ERR_EXPELLED, group->unreachable,
              "%s went on without this member, because no path joins it to a senior one",
              roster_title(group).text);
    commit->result = group->fault;
}

bool decision_apply(struct group *group, struct reader decision)
{
    struct commit *commit = &group->commit;
    commit->result.status = (convoy_status)get_enum(&decision, CONVOY_ERR_CANCELLED + 1);
    commit->result.peer = CONVOY_ANY_PEER;
    get_text(&decision, commit->result.text, sizeof commit->result.text);
    bool committed = get_u8(&decision), seeds = get_u8(&decision);
    struct reader fates = get_block(&decision), entrants = get_block(&decision);
    size_t entered = entrants.left / sizeof(struct entrant);
    put_bytes(&group->newcomers, entrants.data, entered * sizeof(struct entrant));

    struct seat *seats = calloc((size_t)group->exchange.size + entered, sizeof *seats);
    enum fate own_fate = FATE_STAYS;
    int size = seats ? apply_fates(group, fates, seeds, seats, &own_fate) : -1;
    if (size < 0 || decision.failed || group->newcomers.failed) {
        free(seats);
        return false;
    }
    int removed = group->exchange.size - size;
    const struct entrant *newcomers = (const void *)group->newcomers.data;
    for (size_t i = 0; i < entered; i++)
        seats[size++] = (struct seat){
            .id = newcomers[i].id, .host = newcomers[i].host, .since = group->instance + 1};

    free(group->seats);
    group->seats = seats;
    group->exchange.size = size;
    group->exchange.rank = own_fate >= FATE_RETIRES ? -1 : group_rank_of(group, group->self);
    group->seeded |= seeds;
    group->epoch += removed > 0 || entered > 0;
    commit->verdict = (convoy_verdict){
        .committed = committed, .epoch = group->epoch, .entered = (int)entered, .removed = removed};
    if (own_fate >= FATE_RETIRES)
        step_out(group, own_fate);
    return group_is_out(group) || roster_draw_atlas(group);
}
