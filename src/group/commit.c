/* A commit's course, and its fast path.
 *
 * The fast path is two collectives. The first asks whether anybody wants a change. If nobody does,
 * a member accepts "committed, and nothing changes" in the lowest ballot, and enters the second, a
 * barrier. Whoever leaves that barrier knows that all have accepted, so the value is chosen. Any
 * other outcome leads into agreement.c, which honours that ballot like any other. */
#include "group/internal.h"

static void post_exchange(struct group *group, enum commit_phase phase)
{
    struct commit *commit = &group->commit;
    bool poll = phase == COMMIT_POLL;
    commit->phase = phase;
    commit->collective.signature =
        signature_make(COLLECTIVE_COMMIT, CONVOY_UINT8, CONVOY_OR, poll, 0);
    collective_describe(&commit->collective, PATTERN_ALLREDUCE, &commit->changes_layout,
                        &commit->changes_layout, poll);
    group_post(group, &commit->collective);
}

static void fall_back(struct group *group)
{
    group->commit.phase = COMMIT_AGREE;
    agreement_advance(group);
}

static bool wants_change(struct group *group)
{
    struct writer entrants = {0};
    decision_entrants(group, &entrants);
    bool any = entrants.size > 0;
    writer_free(&entrants);
    return any || group->retiring || group->synced || group->step_failed;
}

void group_commit(struct group *group, bool vote)
{
    struct commit *commit = &group->commit;
    if (group_is_out(group) && group->fault.status == CONVOY_ERR_RESOURCE) {
        commit->result = group->fault;
        return;
    }
    if (group_is_out(group)) {
        fault_set(&commit->result, CONVOY_ERR_EXPELLED, CONVOY_ANY_PEER,
                  "this member is no longer in %s", roster_title(group).text);
        return;
    }
    commit->vote = vote;
    if (vote) {
        commit->changes = wants_change(group);
        commit->changes_layout.data = (char *)&commit->changes;
        commit->changes_layout.count = 1;
        commit->changes_layout.size = 1;
        commit->changes_layout.dtype = CONVOY_UINT8;
        commit->changes_layout.contiguous = true;
        post_exchange(group, COMMIT_POLL);
        return;
    }
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_CANCELLED, group->self, "%s voted no on this step of %s",
              roster_label(group, group->self).text, roster_title(group).text);
    queue_break_all(group, queue_front(group), &fault);
    group_poll(group);
    fall_back(group);
}

void commit_collective_ended(struct group *group, bool succeeded)
{
    struct commit *commit = &group->commit;
    if (commit->phase == COMMIT_IDLE)
        return; /* this member is quitting */
    if (!succeeded || commit->changes) {
        fall_back(group);
    } else if (commit->phase == COMMIT_POLL) {
        commit->accepted.ballot = BALLOT_FAST;
        post_exchange(group, COMMIT_CONFIRM);
    } else {
        commit_conclude(group, false);
    }
}

void commit_reset(struct commit *commit)
{
    writer_free(&commit->accepted.decision);
    writer_free(&commit->highest.decision);
    writer_free(&commit->entrants);
    commit->accepted.ballot = commit->highest.ballot = commit->attempt = 0;
    commit->leader = -1;
    commit->any_report = false;
    commit->mismatch[0] = '\0';
    commit->debt = (struct debt){0};
    commit->unreceived = 0;
}

static void clear_notes(struct group *group)
{
    for (int rank = 0; rank < group->exchange.size; rank++) {
        struct seat *seat = &group->seats[rank];
        seat->report = 0;
        seat->accepted = seat->cut_off = false;
    }
}

/* A leader that decides has told everybody. */
static void tell_those_waiting(struct group *group, bool decided_here)
{
    group->commit.any_waits = false;
    for (int rank = 0; rank < group->exchange.size; rank++) {
        struct seat *seat = &group->seats[rank];
        if (seat->waits && !decided_here && !seat_is_gone(seat)) {
            struct writer message = notice_begin(group, NOTICE_DECIDE);
            notice_send(group, seat->id, &message);
        }
        seat->waits = false;
    }
}

/* The verdict cannot cover what another thread sent after this member had reported. That belongs to
 * the next step, and may be lost. */
static void begin_epoch(struct group *group)
{
    group->step_failed =
        group->commit.verdict.committed && group->messages.sent > group->messages.reported;
    group->messages = (struct message_counts){0};
}

void commit_conclude(struct group *group, bool decided_here)
{
    struct commit *commit = &group->commit;
    const struct writer *decision = &commit->accepted.decision;
    bool changes = decision->size > 0;
    uint64_t epoch = group->epoch;
    if (unlikely(commit->any_waits))
        tell_those_waiting(group, decided_here);
    commit->result.status = CONVOY_OK;
    commit->verdict = (convoy_verdict){.committed = true, .epoch = group->epoch};
    if (group->newcomers.data)
        writer_free(&group->newcomers);
    if (changes && !decision_apply(group, reader_of(decision->data, decision->size))) {
        struct fault fault;
        fault_set(&fault, CONVOY_ERR_RESOURCE, CONVOY_ANY_PEER,
                  "cannot apply the commit of %s: it is malformed, or memory ran out",
                  roster_title(group).text);
        group_quit(group, &fault);
        return;
    }
    if (commit->any_report)
        clear_notes(group);
    if (commit->any_report || commit->leader >= 0)
        commit_reset(commit);
    commit->accepted.ballot = 0;
    commit->phase = COMMIT_IDLE;
    group->step_failed = group->synced = group->torn = false;
    group->instance++;
    if (changes) {
        group->round++;
        if (group->epoch != epoch)
            begin_epoch(group);
        if (!group_is_out(group))
            roster_begin_round(group);
        group->port->renewed(group);
        roster_send_welcomes(group, decided_here);
    }
    if (unlikely(group->refusals.after_commit > 0))
        refusal_follow_commit(group);
    if (group->deferred.size > 0)
        notice_replay(group);
}
