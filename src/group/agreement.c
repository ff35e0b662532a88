/* Agreement on one commit: single-decree Paxos (Lamport, "Paxos Made Simple"), with the rotating
 * coordinator of Chandra and Toueg.
 *
 * The leader is the lowest rank that is not gone, and its ballot follows from its rank. Since a
 * member that is gone never returns and is never listened to, sending a report is Paxos's promise:
 * the sender has already stopped hearing every lower ballot.
 *
 *   REPORT   each to the leader: vote, wishes, and the proposal it last accepted
 *   PROPOSE  the highest accepted proposal or else a new one, and whom the leader holds gone
 *   ACCEPT   after condemning those
 *   DECIDE   once all who are not gone have accepted, and they are a quorum
 *
 * Waiting for all instead of a bare majority gives an invariant that the rest leans on: whoever a
 * member still listens to has accepted the chosen value. So DECIDE carries no value, and no member
 * keeps old decisions. */
#include "group/internal.h"

#include "base/text.h"

#include <string.h>

enum { GONE_ENTRY_SIZE = 6 };

static int find_leader(const struct group *group)
{
    int rank = 0;
    while (seat_is_gone(&group->seats[rank]))
        rank++; /* stops at this member's own seat */
    return rank;
}

/* A majority of those who have not exited; or half of them, with the senior one. */
static bool has_quorum(const struct group *group, int *present, int *counted)
{
    bool has_senior = false;
    *present = *counted = 0;
    for (int rank = 0; rank < group->exchange.size; rank++) {
        const struct seat *seat = &group->seats[rank];
        if (seat_is_final(seat))
            continue;
        has_senior |= *counted == 0 && !seat_is_gone(seat);
        *present += !seat_is_gone(seat);
        ++*counted;
    }
    return !group->quorum || 2 * *present > *counted || (2 * *present == *counted && has_senior);
}

static bool quit_without_quorum(struct group *group)
{
    int present, counted, rank = 0;
    if (has_quorum(group, &present, &counted))
        return false;
    while (!seat_is_gone(&group->seats[rank]) || seat_is_final(&group->seats[rank]))
        rank++;
    const struct seat *missing = &group->seats[rank];
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_EXPELLED, missing->id,
              "%s has no quorum here, with %d of %d members in touch: %s %s. Leave, and join again",
              roster_title(group).text, present, counted, roster_label(group, missing->id).text,
              standing_text(missing->standing));
    group_quit(group, &fault);
    return true;
}

static void proposal_set(struct proposal *proposal, uint32_t ballot, struct reader decision)
{
    writer_free(&proposal->decision);
    put_bytes(&proposal->decision, decision.data, decision.left);
    proposal->ballot = ballot;
}

static bool lists(struct reader entrants, const struct entrant *entrant)
{
    for (const void *other; (other = get_span(&entrants, sizeof *entrant));)
        if (memcmp(other, entrant, sizeof *entrant) == 0)
            return true;
    return false;
}

/* Only a member that all know can be admitted. */
static void intersect_entrants(struct commit *commit, struct reader listed)
{
    if (!commit->any_report) {
        put_bytes(&commit->entrants, listed.data, listed.left);
        return;
    }
    struct entrant *entrants = (void *)commit->entrants.data;
    size_t kept = 0;
    for (size_t i = 0; i < commit->entrants.size / sizeof *entrants; i++)
        if (lists(listed, &entrants[i]))
            entrants[kept++] = entrants[i];
    commit->entrants.size = kept * sizeof *entrants;
}

/* If all ranks only sent, and a vote of no then ends the step, nobody reads another's signature. */
static void compare_debt(struct group *group, convoy_id debtor, const struct debt *debt)
{
    struct commit *commit = &group->commit;
    if (!debt->signature.variant || debt->sequence < commit->debt.sequence || commit->mismatch[0])
        return;
    if (debt_contradicts(&commit->debt, debt->sequence, &debt->signature)) {
        struct fault fault;
        queue_describe_mismatch(group, debtor, &debt->signature, commit->debtor,
                                &commit->debt.signature, &fault);
        text_copy(commit->mismatch, sizeof commit->mismatch, fault.text);
    }
    commit->debt = *debt;
    commit->debtor = debtor;
}

static void take_report(struct group *group, int rank, struct reader body)
{
    struct commit *commit = &group->commit;
    char mismatch[ERROR_TEXT_SIZE];
    unsigned flags = get_u8(&body);
    convoy_id unreachable = get_u64(&body);
    get_text(&body, mismatch, sizeof mismatch);
    struct debt debt = {.sequence = get_u64(&body)};
    debt.signature = signature_get(&body);
    uint64_t unreceived = get_u64(&body);
    struct reader entrants = get_block(&body);
    uint32_t ballot = get_u32(&body);
    struct reader decision = get_block(&body);
    if (body.failed || entrants.left % sizeof(struct entrant) || group->seats[rank].report)
        return;

    group->seats[rank].report = (uint8_t)(flags | REPORT_GIVEN);
    int other = unreachable == CONVOY_ANY_PEER ? -1 : group_rank_of(group, unreachable);
    if (other >= 0 && !seat_is_gone(&group->seats[other]))
        group->seats[MAX(rank, other)].cut_off = true;
    if (!commit->mismatch[0])
        text_copy(commit->mismatch, sizeof commit->mismatch, mismatch);
    compare_debt(group, group->seats[rank].id, &debt);
    commit->unreceived += unreceived;
    intersect_entrants(commit, entrants);
    if (ballot > commit->highest.ballot)
        proposal_set(&commit->highest, ballot, decision);
    commit->any_report = true;
}

static void put_report(struct group *group, struct writer *message)
{
    const struct commit *commit = &group->commit;
    struct writer entrants = {0};
    decision_entrants(group, &entrants);
    put_u8(message, (commit->vote && !group->step_failed ? REPORT_OK : 0) |
                        (group->retiring ? REPORT_RETIRING : 0) |
                        (group->uses_state ? REPORT_USES_STATE : 0) |
                        (group->synced ? REPORT_SYNCED : 0) | (group->torn ? REPORT_TORN : 0));
    put_u64(message, group->unreachable);
    put_text(message, group->mismatch);
    put_u64(message, group->debt.sequence);
    signature_put(message, &group->debt.signature);
    put_u64(message, group->messages.sent - group->messages.received); /* wraps; the sum does not */
    group->messages.reported = group->messages.sent;
    put_block(message, entrants.data, entrants.size);
    put_u32(message, commit->accepted.ballot);
    put_block(message, commit->accepted.decision.data, commit->accepted.decision.size);
    message->failed |= entrants.failed;
    writer_free(&entrants);
}

static void ask_for_reports(struct group *group)
{
    for (int rank = 0; rank < group->exchange.size; rank++) {
        const struct seat *seat = &group->seats[rank];
        if (seat_is_gone(seat) || (group->commit.attempt ? seat->accepted : seat->report))
            continue;
        struct writer message = notice_begin(group, NOTICE_ASK);
        notice_send(group, seat->id, &message);
    }
}

static void report(struct group *group, int leader)
{
    group->commit.leader = leader;
    if (leader != group->exchange.rank) {
        struct writer message = notice_begin(group, NOTICE_REPORT);
        put_report(group, &message);
        notice_send(group, group->seats[leader].id, &message);
        return;
    }
    struct writer body = {0};
    put_report(group, &body);
    take_report(group, leader, reader_of(body.data, body.size));
    group->commit.entrants.failed |= body.failed;
    writer_free(&body);
    /* Others may have seen this value chosen, and gone on without reporting. */
    if (group->commit.accepted.ballot > 0)
        ask_for_reports(group);
}

/* The first rank that the leader still waits for, or -1. */
static int find_missing(const struct group *group)
{
    for (int rank = 0; rank < group->exchange.size; rank++) {
        const struct seat *seat = &group->seats[rank];
        if (!seat_is_gone(seat) && !(group->commit.attempt ? seat->accepted : seat->report))
            return rank;
    }
    return -1;
}

static void send_proposal(struct group *group)
{
    struct commit *commit = &group->commit;
    struct writer message = notice_begin(group, NOTICE_PROPOSE), gone = {0};
    for (int rank = 0; rank < group->exchange.size; rank++) {
        struct seat *seat = &group->seats[rank];
        seat->accepted = rank == group->exchange.rank;
        if (!seat_is_gone(seat))
            continue;
        put_u32(&gone, (uint32_t)rank);
        put_u8(&gone, seat->standing);
        put_u8(&gone, seat->quit);
    }
    put_u32(&message, ++commit->attempt);
    put_block(&message, gone.data, gone.size);
    put_block(&message, commit->accepted.decision.data, commit->accepted.decision.size);
    message.failed |= gone.failed;
    writer_free(&gone);
    notice_send_all(group, &message);
}

static bool propose(struct group *group)
{
    struct commit *commit = &group->commit;
    if (commit->highest.ballot == 0)
        decision_make(group, &commit->highest.decision);
    proposal_set(&commit->accepted, BALLOT_FAST + 1 + (uint32_t)group->exchange.rank,
                 reader_of(commit->highest.decision.data, commit->highest.decision.size));
    if (roster_quit_without_memory(group))
        return false;
    send_proposal(group);
    return true;
}

void agreement_advance(struct group *group)
{
    struct commit *commit = &group->commit;
    if (commit->phase != COMMIT_AGREE || !list_empty(&group->queue) || quit_without_quorum(group))
        return;
    int leader = find_leader(group);
    if (leader != commit->leader)
        report(group, leader);
    if (roster_quit_without_memory(group) || leader != group->exchange.rank ||
        find_missing(group) >= 0)
        return;
    if (commit->attempt == 0 && (!propose(group) || find_missing(group) >= 0))
        return;
    struct writer message = notice_begin(group, NOTICE_DECIDE);
    notice_send_all(group, &message);
    commit_conclude(group, true);
}

void agreement_seat_lost(struct group *group, int rank)
{
    const struct seat *seat = &group->seats[rank];
    roster_send_welcomes(group, false);
    /* It may live on without having accepted, so the others must condemn it first. */
    if (group->commit.phase == COMMIT_AGREE && group->commit.attempt > 0 && !seat->accepted &&
        !seat_is_final(seat))
        send_proposal(group);
    agreement_advance(group);
}

/* A member that has quit or gone on answers these at once, and any other when it goes on. */
void agreement_nudge(struct group *group)
{
    int leader = group->commit.leader;
    if (leader == group->exchange.rank) {
        ask_for_reports(group);
    } else if (leader >= 0) {
        struct writer message = notice_begin(group, NOTICE_ASK);
        notice_send(group, group->seats[leader].id, &message);
    }
}

convoy_id agreement_straggler(const struct group *group)
{
    int rank = find_leader(group);
    if (rank == group->exchange.rank)
        rank = MAX(find_missing(group), 0);
    return group->seats[rank].id;
}

static bool adopt_losses(struct group *group, struct reader gone)
{
    while (gone.left >= GONE_ENTRY_SIZE) {
        uint32_t rank = get_u32(&gone);
        enum standing standing = (enum standing)get_enum(&gone, STANDING_COUNT);
        bool quit = get_u8(&gone);
        if (gone.failed || rank >= (uint32_t)group->exchange.size ||
            (int)rank == group->exchange.rank)
            return false;
        struct seat *seat = &group->seats[rank];
        /* One that left must not be cut off here before what it sent has been read. */
        seat->quit |= quit || standing == STANDING_LEFT;
        if (standing == STANDING_LIVE || standing == STANDING_LEFT)
            continue;
        group->port->condemn(group, seat->id,
                             standing == STANDING_CUT ? STANDING_SILENT : standing);
        roster_refresh_seat(group, (int)rank);
    }
    return true;
}

static void receive_proposal(struct group *group, int leader, struct reader body)
{
    uint32_t attempt = get_u32(&body);
    struct reader gone = get_block(&body), decision = get_block(&body);
    if (body.failed || leader != group->commit.leader || !adopt_losses(group, gone))
        return;
    proposal_set(&group->commit.accepted, BALLOT_FAST + 1 + (uint32_t)leader, decision);
    if (roster_quit_without_memory(group))
        return;
    struct writer message = notice_begin(group, NOTICE_ACCEPT);
    put_u32(&message, attempt);
    notice_send(group, group->seats[leader].id, &message);
}

void agreement_receive(struct group *group, struct notice *notice)
{
    struct commit *commit = &group->commit;
    int rank = group_rank_of(group, notice->from);
    bool agreeing = commit->phase == COMMIT_AGREE;
    if (rank < 0)
        return;
    if (notice->type == NOTICE_DECIDE) {
        if (agreeing && commit->accepted.ballot > 0)
            commit_conclude(group, false);
        return;
    }
    if (seat_is_gone(&group->seats[rank]))
        return;
    if (notice->type == NOTICE_ASK || notice->type == NOTICE_REPORT)
        group->seats[rank].waits = commit->any_waits = true;
    if (notice->type == NOTICE_REPORT)
        take_report(group, rank, notice->body);
    else if (notice->type == NOTICE_PROPOSE && agreeing)
        receive_proposal(group, rank, notice->body);
    else if (notice->type == NOTICE_ACCEPT && agreeing)
        group->seats[rank].accepted |= get_u32(&notice->body) == commit->attempt;
    agreement_advance(group);
}
