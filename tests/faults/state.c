/* Who holds a group's state, who gets it, and what happens when its holders go. */
#include "faults.h"

static uint64_t state[LARGE];

static convoy_status sync_state(convoy_group *group)
{
    convoy_tensor tensor = words_tensor(state, LARGE);
    return convoy_sync_state(group, &tensor, 1);
}

/* Every process starts with a state of its own, so that a copy shows where it came from. */
static convoy_group *take_place(convoy_member *member)
{
    pattern_fill(state, LARGE, (uint64_t)rig_self->number);
    convoy_group *world = convoy_world(member);
    if (world == NULL) {
        rig_mark("entering");
        EXPECT_OK(convoy_enter(member, "world", &world));
    }
    return world;
}

static void expect_state_from(convoy_group *group, int origin)
{
    EXPECT(convoy_sync_needed(group));
    EXPECT_OK(sync_state(group));
    pattern_check(state, LARGE, (uint64_t)origin);
}

/* Founders come out holding founder 0's state; newcomers come out just admitted, without it. */
static convoy_group *admit_newcomers(convoy_member *member, int size)
{
    bool founder = convoy_world(member) != NULL;
    convoy_group *world = take_place(member);
    if (founder) {
        EXPECT_OK(sync_state(world));
        expect_commit(world, true, true, 0);
        rig_mark("holding");
    }
    while (convoy_size(world) < size) {
        rig_sleep_ms(1);
        expect_commit(world, true, true, 0);
    }
    return world;
}

static void start_with_newcomers(int founders, int newcomers, rig_role *role)
{
    rig_found(founders, role);
    rig_await("holding", founders);
    for (int index = 0; index < newcomers; index++)
        rig_join(RIG_WHERE, role);
}

static void sync_without_founder_0(convoy_member *member)
{
    if (rig_self->number == 0)
        rig_idle();
    convoy_group *world = take_place(member);
    expect_event(member, CONVOY_EVENT_LOST, rig_at(0));
    EXPECT_LOSS(sync_state(world), rig_at(0));
    expect_commit(world, false, false, 1);
    expect_state_from(world, 1);
    expect_commit(world, true, true, 0);

    EXPECT(!convoy_sync_needed(world));
    pattern_fill(state, LARGE, 100 + (uint64_t)rig_self->number);
    EXPECT_OK(sync_state(world));
    pattern_check(state, LARGE, 100 + (uint64_t)rig_self->number);
}

static void first_sync_copies_from_the_lowest_living_founder(void)
{
    rig_found(4, sync_without_founder_0);
    rig_kill(rig_at(0));
}

/* Whichever call first finds that no holder is left, a commit must say so within two steps. */
static void lose_the_holder(convoy_member *member)
{
    convoy_group *world = admit_newcomers(member, 3);
    if (rig_marks("copy first") > 0)
        expect_state_from(world, 0);
    rig_mark("admitted");
    if (rig_self->number == 0)
        rig_idle();
    WAIT_UNTIL(count_members(member) == 2);

    convoy_verdict verdict;
    convoy_status status = convoy_commit(world, true, &verdict);
    if (status == CONVOY_OK) {
        EXPECT(!verdict.committed);
        EXPECT(sync_state(world) != CONVOY_OK);
        status = convoy_commit(world, false, &verdict);
    }
    EXPECT_STATUS(status, CONVOY_ERR_STATE_LOST);
}

static void state_is_lost_with_its_last_holder(void)
{
    start_with_newcomers(1, 2, lose_the_holder);
    rig_await("admitted", 3);
    rig_kill(rig_at(0));
}

static void copy_in_a_step_that_never_commits_makes_no_holder(void)
{
    rig_mark("copy first");
    state_is_lost_with_its_last_holder();
}

static void retire_as_last_holder(convoy_member *member)
{
    convoy_group *world = admit_newcomers(member, 2);
    if (rig_self->number == 0)
        convoy_retire(world);
    EXPECT(!expect_commit(world, true, true, 0).retired);
    expect_state_from(world, 0);
    EXPECT(!expect_commit(world, false, false, 0).retired);
    expect_state_from(world, 0);
    EXPECT_EQUAL(expect_commit(world, true, true, 1).retired, rig_self->number == 0);
    if (rig_self->number != 0)
        EXPECT(!convoy_sync_needed(world));
}

static void last_holder_retires_only_once_the_state_is_passed_on(void)
{
    start_with_newcomers(1, 1, retire_as_last_holder);
}

static void swap_a_member(convoy_member *member)
{
    bool founder = convoy_world(member) != NULL;
    convoy_group *world = admit_newcomers(member, 3);
    if (founder) {
        rig_await("entering", 1);
        rig_sleep_ms(100);
        if (rig_self->number == 0)
            convoy_retire(world);
        if (expect_commit(world, true, true, 1).retired)
            return;
        /* On a busy machine the newcomer's request can miss that commit. */
        while (convoy_size(world) < 3)
            expect_commit(world, true, true, 0);
    }
    EXPECT(convoy_id_of(world, 0) == 1 && convoy_id_of(world, 2) == rig_at(3)->id);
    expect_state_from(world, 0);
    EXPECT_OK(checked_allreduce(world, SMALL));
    expect_commit(world, true, true, 0);
}

/* The one that retires is the one that would have sent the state. */
static void retirement_and_entry_meet_in_one_step(void)
{
    start_with_newcomers(3, 1, swap_a_member);
}

const rig_case state_cases[] = {
    RIG_CASE(first_sync_copies_from_the_lowest_living_founder, RIG_ALL),
    RIG_CASE(state_is_lost_with_its_last_holder, RIG_ALL),
    RIG_CASE(copy_in_a_step_that_never_commits_makes_no_holder, RIG_SHM | RIG_HOSTS),
    RIG_CASE(last_holder_retires_only_once_the_state_is_passed_on, RIG_SHM | RIG_HOSTS),
    RIG_CASE(retirement_and_entry_meet_in_one_step, RIG_ALL),
    {0},
};
