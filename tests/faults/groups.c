/* Commits, step by step: votes, retirements, entries and subgroups, with their exact verdicts. */
#include "faults.h"

/* ---- Breaking and mending ---- */

static void vote_no(convoy_member *member)
{
    static uint64_t words[LARGE];
    convoy_group *world = convoy_world(member);
    const size_t counts[] = {SMALL, LARGE};
    for (size_t round = 0; round < 2; round++) {
        EXPECT_OK(checked_allreduce(world, counts[round]));
        rig_mark("first collective done");
        rig_await("first collective done", 4 * ((int)round + 1));
        if (rig_self == victim) {
            rig_sleep_ms(rig_random(20));
            expect_commit(world, false, false, 0);
        } else if (rig_self->number % 2 == 0) {
            EXPECT_STATUS(checked_allreduce(world, counts[round]), CONVOY_ERR_CANCELLED);
            expect_commit(world, false, false, 0);
        } else {
            convoy_tensor tensor = words_tensor(words, counts[round]);
            convoy_request *request = NULL;
            convoy_status status = convoy_allreduce(world, &tensor, &tensor, CONVOY_SUM, &request);
            expect_commit(world, true, false, 0);
            EXPECT_STATUS(request != NULL ? convoy_wait(request) : status, CONVOY_ERR_CANCELLED);
        }
        EXPECT_OK(checked_allreduce(world, counts[round]));
        expect_commit(world, true, true, 0);
    }
}

static void vote_of_no_cancels_the_step_everywhere(void)
{
    choose_victim(4);
    rig_found(4, vote_no);
}

static void mend_after_loss(convoy_member *member)
{
    static uint64_t in[LARGE], out[LARGE];
    convoy_group *world = convoy_world(member);
    uint64_t epoch = expect_commit(world, true, true, 0).epoch;
    convoy_tensor input = words_tensor(in, LARGE);
    convoy_tensor output = words_tensor(out, LARGE);
    pattern_fill(in, LARGE, 1);
    convoy_status status;
    while ((status = convoy_allreduce(world, &input, &output, CONVOY_SUM, NULL)) == CONVOY_OK)
        rig_self->progress++;
    EXPECT_LOSS(status, victim);
    pattern_fill(out, LARGE, 2);

    EXPECT_LOSS(convoy_barrier(world, NULL), victim);
    EXPECT_EQUAL(convoy_size(world), 4);
    EXPECT(expect_commit(world, true, false, 1).epoch > epoch);
    for (int rank = 0; rank < 3; rank++)
        EXPECT_EQUAL(convoy_id_of(world, rank), rank + (rank >= victim->number));
    EXPECT_OK(checked_allreduce(world, LARGE));
    expect_commit(world, true, true, 0);
    pattern_check(in, LARGE, 1);
    pattern_check(out, LARGE, 2);
}

static void loss_breaks_a_group_until_it_commits(void)
{
    choose_victim(4);
    rig_found(4, mend_after_loss);
    WAIT_UNTIL(victim->progress > 0);
    rig_sleep_us(rig_random(20000));
    rig_kill(victim);
}

static void disagree(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    convoy_verdict verdict;
    EXPECT_STATUS(checked_allreduce(world, rig_self == victim ? LARGE : SMALL),
                  CONVOY_ERR_MISMATCH);
    EXPECT_STATUS(convoy_commit(world, false, &verdict), CONVOY_ERR_MISMATCH);
}

/* Were it only a failed step, the loop would repeat it for ever. */
static void mismatch_is_the_error_of_every_commit(void)
{
    choose_victim(3);
    rig_found(3, disagree);
}

static void abandon_group(convoy_member *member)
{
    convoy_group *group;
    EXPECT_OK(convoy_group_split(convoy_world(member), "all", 0, 0, &group));
    EXPECT_OK(checked_allreduce(group, SMALL));
    EXPECT_OK(convoy_barrier(convoy_world(member), NULL));
    if (rig_self == victim) {
        convoy_group_free(group);
    } else {
        EXPECT_LOSS(checked_allreduce(group, SMALL), victim);
        expect_commit(group, false, false, 1);
        EXPECT_OK(checked_allreduce(group, SMALL));
    }
    expect_no_event(member);
    expect_commit(convoy_world(member), true, true, 0);
}

static void member_that_frees_a_group_is_lost_to_it_alone(void)
{
    choose_victim(3);
    rig_found(3, abandon_group);
}

/* ---- Retiring ---- */

static void retire_in_turn(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    for (int turn = 0; turn < 3; turn++) {
        bool mine = rig_self->number == (victim->number + turn) % 4;
        if (mine)
            convoy_retire(world);
        EXPECT_OK(checked_allreduce(world, turn == 1 ? LARGE : SMALL));
        EXPECT_EQUAL(expect_commit(world, true, true, 1).retired, mine);
        if (mine) {
            EXPECT(convoy_barrier(world, NULL) != CONVOY_OK);
            return;
        }
    }
    EXPECT_OK(checked_allreduce(world, SMALL));
    expect_commit(world, true, true, 0);
}

static void retirement_costs_the_others_no_step(void)
{
    choose_victim(4);
    rig_found(4, retire_in_turn);
}

static void retire_together(convoy_member *member)
{
    convoy_retire(convoy_world(member));
    EXPECT(expect_commit(convoy_world(member), true, true, 3).retired);
}

static void all_members_retire_at_once(void)
{
    rig_found(3, retire_together);
}

/* ---- Subgroups ---- */

static void work_in_subgroups(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    convoy_group *half;
    int color = rig_self->number % 2;
    EXPECT_OK(
        convoy_group_split(world, color == 0 ? "even" : "odd", color, -rig_self->number, &half));
    EXPECT_EQUAL(convoy_rank(half), 2 - rig_self->number / 2);

    /* Two members of different halves, listed against the order of their ids. */
    convoy_id ids[] = {(convoy_id)(victim->number + 2) % 6, (convoy_id)(victim->number + 1) % 6};
    convoy_group *pair = NULL;
    if (convoy_self(member) == ids[0] || convoy_self(member) == ids[1]) {
        EXPECT_OK(convoy_group_create(member, "pair", ids, 2, &pair));
        EXPECT_EQUAL(convoy_id_of(pair, 0), ids[0]);
    }
    EXPECT_OK(checked_allreduce(half, SMALL));
    rig_mark("formed");
    if (rig_self == victim)
        rig_idle();

    EXPECT_LOSS(convoy_barrier(world, NULL), victim);
    if (color == victim->number % 2) {
        EXPECT_LOSS(checked_allreduce(half, SMALL), victim);
        expect_commit(half, false, false, 1);
    }
    EXPECT_OK(checked_allreduce(half, LARGE));
    expect_commit(half, true, true, 0);
    if (pair != NULL) {
        EXPECT_OK(checked_allreduce(pair, LARGE));
        expect_commit(pair, true, true, 0);
    }
    expect_commit(world, false, false, 1);
    EXPECT_OK(checked_allreduce(world, SMALL));
}

static void subgroups_without_the_lost_member_keep_working(void)
{
    choose_victim(6);
    rig_found(6, work_in_subgroups);
    rig_await("formed", 6);
    rig_kill(victim);
}

static void host_a_subgroup(convoy_member *member)
{
    convoy_group *crew;
    int color = rig_self->number == 0 ? CONVOY_NO_COLOR : 0;
    EXPECT_OK(convoy_group_split(convoy_world(member), "crew", color, 0, &crew));
    rig_mark("formed");
    if (color == CONVOY_NO_COLOR) {
        EXPECT(crew == NULL);
    } else {
        while (expect_commit(crew, true, true, 0).entered == 0)
            rig_sleep_ms(1);
        EXPECT_OK(checked_allreduce(crew, SMALL));
    }
    EXPECT_EQUAL(expect_commit(convoy_world(member), true, true, 0).entered, 0);
}

static void enter_the_subgroup(convoy_member *member)
{
    convoy_group *crew;
    EXPECT_OK(convoy_enter(member, "crew", &crew));
    EXPECT(convoy_rank(crew) == 2 && convoy_size(crew) == 3 && convoy_world(member) == NULL);
    EXPECT_OK(checked_allreduce(crew, SMALL));
}

static void newcomer_enters_a_subgroup_by_name(void)
{
    rig_found(3, host_a_subgroup);
    rig_await("formed", 3);
    rig_join(RIG_WHERE, enter_the_subgroup);
}

static void form_without_victim(convoy_member *member)
{
    if (rig_self == victim)
        rig_idle();
    const convoy_id ids[] = {0, 1, 2};
    convoy_group *group;
    EXPECT_LOSS(convoy_group_create(member, "trio", ids, 3, &group), victim);
    EXPECT_LOSS(convoy_group_split(convoy_world(member), "rest", 0, 0, &group), victim);
}

static void forming_a_group_fails_when_a_member_dies(void)
{
    choose_victim(3);
    rig_found(3, form_without_victim);
    rig_sleep_us(rig_random(20000));
    rig_kill(victim);
}

static void knock_in_vain(convoy_member *member)
{
    convoy_group *group;
    EXPECT_STATUS(convoy_enter(member, "nowhere", &group), CONVOY_ERR_TIMEOUT);
    EXPECT_STATUS(convoy_enter(member, "world", &group), CONVOY_ERR_TIMEOUT);
    rig_mark("gave up");
    rig_await("done", 2);
}

static void commit_late(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    rig_await("gave up", 1);
    /* The withdrawal may still be on its way, so the newcomer may get in for one failed step. */
    convoy_verdict verdict;
    do
        EXPECT_OK(convoy_commit(world, checked_allreduce(world, SMALL) == CONVOY_OK, &verdict));
    while (convoy_size(world) > 2);
    EXPECT_OK(checked_allreduce(world, SMALL));
    rig_mark("done");
}

static void newcomer_that_gave_up_holds_up_nobody(void)
{
    rig_found(2, commit_late);
    rig_set("timeout", "2s");
    rig_join(RIG_WHERE, knock_in_vain);
}

static void knock_until_deserted(convoy_member *member)
{
    convoy_group *group;
    rig_mark("entering");
    EXPECT_LOSS(convoy_enter(member, "world", &group), rig_at(0));
}

static void newcomer_stops_waiting_when_the_job_dies(void)
{
    rig_found(1, stay_until_killed);
    rig_join(RIG_WHERE, knock_until_deserted);
    rig_await("entering", 1);
    rig_sleep_us(rig_random(5000));
    rig_kill(rig_at(0));
}

/* ---- Messages that a change of membership discards ---- */

static convoy_status send_in_group(convoy_group *group, int to, size_t count,
                                   convoy_request **request)
{
    static uint64_t words[LARGE];
    convoy_tensor tensor = words_tensor(words, count);
    return convoy_group_send(group, to, 0, &tensor, request);
}

static convoy_status receive_in_group(convoy_group *group, int from, size_t count)
{
    static uint64_t words[LARGE];
    convoy_tensor tensor = words_tensor(words, count);
    return convoy_group_recv(group, from, 0, &tensor, NULL, NULL);
}

/* Returns whether this member is still in the group. */
static bool retire_last(convoy_group *group, bool committed)
{
    EXPECT_OK(convoy_barrier(group, NULL));
    if (convoy_rank(group) == convoy_size(group) - 1)
        convoy_retire(group);
    return !expect_commit(group, true, committed, 1).retired;
}

static void retire_amid_messages(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    convoy_request *request = NULL;
    int rank = convoy_rank(world);

    /* Received, also after a commit that changes nothing, or withdrawn. */
    if (rank == 0) {
        EXPECT_OK(send_in_group(world, 1, SMALL, NULL));
        EXPECT_OK(send_in_group(world, 2, LARGE, &request));
        EXPECT_OK(convoy_cancel(request));
        EXPECT_STATUS(convoy_wait(request), CONVOY_ERR_CANCELLED);
        EXPECT_OK(send_in_group(world, 1, LARGE, &request));
    }
    expect_commit(world, false, false, 0);
    expect_commit(world, true, true, 0);
    if (rank == 0)
        EXPECT_OK(convoy_wait(request));
    for (int i = 0; i < 2 && rank == 1; i++)
        EXPECT_OK(receive_in_group(world, 0, i ? LARGE : SMALL));
    if (!retire_last(world, true))
        return;

    if (rank == 0)
        EXPECT_OK(send_in_group(world, 1, SMALL, NULL));
    if (!retire_last(world, false))
        return;
    if (rank == 1) {
        WAIT_UNTIL(count_warnings() > 0);
        EXPECT_PHRASES(expect_warnings(1), "discarded 1 unreceived message from member 0",
                       "membership has changed");
    }

    if (rank == 0)
        EXPECT_OK(send_in_group(world, 1, LARGE, &request));
    if (!retire_last(world, false))
        return;
    if (rank == 0)
        EXPECT_STATUS(convoy_wait(request), CONVOY_ERR_CANCELLED);
    if (retire_last(world, true))
        EXPECT_OK(rig_leave());
}

static void step_whose_retirement_discards_a_message_does_not_commit(void)
{
    rig_prepare = keep_log;
    rig_found(5, retire_amid_messages);
}

static void admit_amid_message(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    convoy_verdict verdict;
    if (convoy_rank(world) == 0)
        EXPECT_OK(send_in_group(world, 1, SMALL, NULL));
    rig_mark("sent");
    do {
        EXPECT_OK(convoy_commit(world, true, &verdict));
        EXPECT_EQUAL(verdict.committed, verdict.entered == 0);
    } while (verdict.entered == 0);
    expect_commit(world, true, true, 0);
}

static void enter_and_commit(convoy_member *member)
{
    convoy_group *world;
    EXPECT_OK(convoy_enter(member, "world", &world));
    expect_commit(world, true, true, 0);
}

static void step_whose_newcomer_discards_a_message_does_not_commit(void)
{
    rig_found(2, admit_amid_message);
    rig_await("sent", 2);
    rig_join(RIG_WHERE, enter_and_commit);
}

static void hand_over_state_amid_message(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    if (convoy_rank(world) == 0) {
        EXPECT_OK(send_in_group(world, 1, SMALL, NULL));
        convoy_retire(world);
    }
    /* The first sync copies from rank 0, so that it cannot go unless that commits. */
    convoy_tensor state = words_tensor((uint64_t[1]){0}, 1);
    EXPECT_OK(convoy_sync_state(world, &state, 1));
    expect_commit(world, true, true, 0);
    expect_commit(world, true, false, 1);
}

static void unreceived_message_does_not_hold_a_retirement_up_for_ever(void)
{
    rig_found(2, hand_over_state_amid_message);
}

const rig_case group_cases[] = {
    RIG_CASE(newcomer_stops_waiting_when_the_job_dies, RIG_SHM | RIG_HOSTS),
    RIG_CASE(newcomer_that_gave_up_holds_up_nobody, RIG_SHM),
    RIG_CASE(vote_of_no_cancels_the_step_everywhere, RIG_ALL),
    RIG_CASE(loss_breaks_a_group_until_it_commits, RIG_ALL),
    RIG_CASE(mismatch_is_the_error_of_every_commit, RIG_SHM | RIG_HOSTS),
    RIG_CASE(member_that_frees_a_group_is_lost_to_it_alone, RIG_SHM | RIG_HOSTS),
    RIG_CASE(retirement_costs_the_others_no_step, RIG_ALL),
    RIG_CASE(all_members_retire_at_once, RIG_SHM | RIG_HOSTS),
    RIG_CASE(subgroups_without_the_lost_member_keep_working, RIG_ALL),
    RIG_CASE(newcomer_enters_a_subgroup_by_name, RIG_SHM | RIG_HOSTS),
    RIG_CASE(forming_a_group_fails_when_a_member_dies, RIG_SHM | RIG_HOSTS),
    RIG_CASE(step_whose_retirement_discards_a_message_does_not_commit, RIG_SHM | RIG_TCP),
    RIG_CASE(step_whose_newcomer_discards_a_message_does_not_commit, RIG_SHM),
    RIG_CASE(unreceived_message_does_not_hold_a_retirement_up_for_ever, RIG_SHM),
    {0},
};
