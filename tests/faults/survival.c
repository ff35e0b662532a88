/* A training job is hurt at a random moment. The right members must go on, with one history. */
#include "faults.h"

#include "support/training.h"

static void start_training(int count)
{
    training_found(count);
    choose_victim(count);
    rig_sleep_us(rig_random(20000));
}

static rig_process *random_active(void)
{
    for (;;) {
        rig_process *process = rig_at((int)rig_random((uint64_t)rig_started()));
        if (training_is_active(process))
            return process;
    }
}

static void freeze_for_good(rig_process *process)
{
    rig_freeze(process);
    training_orders_of(process)->expelled = true;
}

/* ---- Deaths ---- */

/* Members known to have exited leave the count, so even the last one goes on. */
static void members_are_killed_one_by_one(void)
{
    start_training(5);
    for (int left = 5; left > 1; left--) {
        rig_kill(random_active());
        training_settle();
        rig_sleep_us(rig_random(5000));
    }
    training_stop();
}

static void members_are_killed_during_recovery(void)
{
    start_training(6);
    rig_kill(rig_at(0));
    for (int more = 0; more < 3; more++) {
        rig_sleep_us(rig_random(1500));
        rig_kill(rig_random(2) == 0 && !rig_at(1)->ended ? rig_at(1) : random_active());
    }
    training_stop();
}

static void every_founder_is_replaced(void)
{
    start_training(3);
    for (int founder = 0; founder < 3; founder++) {
        rig_kill(rig_at(founder));
        training_join();
        training_settle();
    }
    training_stop();
}

static void newcomers_are_killed_on_their_way_in(void)
{
    start_training(2);
    for (int round = 0; round < 4; round++) {
        rig_process *newcomer = training_join();
        if (round > 0)
            WAIT_UNTIL(newcomer->inside);
        rig_sleep_us(rig_random(round > 0 ? 8000 : 50000));
        rig_kill(newcomer);
        training_settle();
    }
    training_join();
    training_stop();
}

static void source_of_the_state_is_killed_as_a_newcomer_enters(void)
{
    start_training(3);
    rig_process *newcomer = training_join();
    WAIT_UNTIL(newcomer->inside);
    rig_sleep_us(rig_random(8000));
    rig_kill(rig_at(0));
    training_stop();
}

static void votes_of_no_come_at_random(void)
{
    start_training(4);
    for (int round = 0; round < 20; round++) {
        training_orders *orders = training_orders_of(random_active());
        training_orders_of(random_active())->vote_no = true;
        orders->vote_no = true;
        WAIT_UNTIL(!orders->vote_no);
    }
    training_stop();
}

/* ---- Silence ---- */

static void short_freezes_expel_nobody(void)
{
    start_training(4);
    for (int round = 0; round < 10; round++) {
        rig_process *sleeper = random_active();
        rig_freeze(sleeper);
        rig_sleep_ms(rig_random(30));
        rig_thaw(sleeper);
    }
    training_stop();
}

static void frozen_member_wakes_expelled_and_joins_again(void)
{
    rig_notice_silence();
    start_training(4);
    freeze_for_good(victim);
    training_settle();
    training_orders_of(victim)->rejoin = true;
    rig_thaw(victim);
    WAIT_UNTIL(training_is_active(victim));
    training_stop();
}

/* It finds the others' ports closed, which must not let it think itself the last survivor. */
static void frozen_member_wakes_after_the_others_left(void)
{
    rig_notice_silence();
    start_training(3);
    freeze_for_good(victim);
    training_stop();
    rig_thaw(victim);
}

static void frozen_member_wakes_after_the_others_were_killed(void)
{
    rig_notice_silence();
    start_training(3);
    freeze_for_good(victim);
    training_settle();
    rig_kill(random_active());
    rig_kill(random_active());
    rig_thaw(victim);
}

static void member_is_killed_while_another_is_frozen(void)
{
    rig_notice_silence();
    start_training(4);
    freeze_for_good(victim);
    rig_sleep_ms(rig_random(RIG_PEER_TIMEOUT_MS));
    rig_kill(random_active());
    training_settle();
    rig_thaw(victim);
    WAIT_UNTIL(victim->ended);
    training_join(); /* the woken member must not have spoilt the address file */
    training_stop();
}

/* The keeper loses touch with as many as it has left, but a commit shows that it is not cut off. */
static void address_file_follows_one_expulsion_after_another(void)
{
    rig_notice_silence();
    start_training(3);
    for (int number = 1; number <= 2; number++) {
        freeze_for_good(rig_at(number));
        training_settle();
        WAIT_UNTIL(!file_lists(rig_at(number)));
        rig_kill(rig_at(number));
        training_join();
        training_settle();
    }
    training_stop();
}

static void sleep_about_a_peer_timeout(void)
{
    rig_sleep_ms(RIG_PEER_TIMEOUT_MS * (90 + rig_random(20)) / 100);
}

/* Findings may still be on their way, so the outcome needs time to show. */
static void stop_after_a_close_call(void)
{
    rig_sleep_ms(RIG_PEER_TIMEOUT_MS);
    training_stop();
}

/* It may stay or go, but it must not take another with it. */
static void frozen_member_wakes_just_as_the_others_give_up(void)
{
    rig_notice_silence();
    start_training(4);
    training_orders_of(victim)->rejoin = true;
    rig_freeze(victim);
    sleep_about_a_peer_timeout();
    rig_thaw(victim);
    stop_after_a_close_call();
}

/* Being declared lost by a member that cannot go on is no reason to turn joiners away. */
static void wake_accused_and_admit_the_accuser(int size)
{
    rig_notice_silence();
    start_training(size);
    training_orders_of(rig_at(size - 1))->rejoin = true;
    for (int number = 0; number < size - 1; number++)
        rig_freeze(rig_at(number));
    rig_sleep_ms(RIG_PEER_TIMEOUT_MS * 3 / 2);
    for (int number = 0; number < size - 1; number++)
        rig_thaw(rig_at(number));
    stop_after_a_close_call();
}

static void majority_admits_the_member_that_gave_it_up(void)
{
    wake_accused_and_admit_the_accuser(3);
}

static void senior_of_two_admits_the_junior_that_gave_it_up(void)
{
    wake_accused_and_admit_the_accuser(2);
}

/* As when a scheduler suspends a job. */
static void freezing_everybody_expels_nobody(void)
{
    rig_notice_silence();
    start_training(3);
    for (int number = 0; number < 3; number++)
        rig_freeze(rig_at(number));
    rig_sleep_ms(RIG_PEER_TIMEOUT_MS * 3 / 2);
    for (int number = 0; number < 3; number++) {
        rig_thaw(rig_at(number));
        rig_sleep_ms(rig_random(20));
    }
    training_stop();
}

/* ---- Partitions, with one member a host ---- */

static void cut_off(int count, unsigned losers)
{
    rig_notice_silence();
    rig_host_count = count;
    start_training(count);
    for (int number = 0; number < count; number++)
        training_orders_of(rig_at(number))->expelled = (losers >> number & 1) != 0;
    rig_partition(losers, ~losers & ((1U << count) - 1));
    training_settle();
}

static void await_losers(void)
{
    for (int number = 0; number < rig_started(); number++)
        WAIT_UNTIL(training_is_active(rig_at(number)) || rig_at(number)->ended);
}

static void majority_goes_on_without_the_senior(void)
{
    cut_off(5, 1U | 2U << rig_random(4));
    await_losers();
    rig_heal();
    training_join();
    training_stop();
}

static void tie_goes_to_the_half_with_the_senior(void)
{
    cut_off(4, 0xeU & ~(2U << rig_random(3)));
    await_losers();
    training_stop();
}

static void minority_is_expelled_though_the_partition_heals(void)
{
    cut_off(3, 1U << rig_random(3));
    rig_heal();
    await_losers();
    training_stop();
}

static void partition_heals_just_as_both_sides_give_up(void)
{
    rig_notice_silence();
    start_training(3);
    training_orders_of(victim)->rejoin = true;
    rig_partition(1U << victim->host, 7 & ~(1U << victim->host));
    sleep_about_a_peer_timeout();
    rig_heal();
    stop_after_a_close_call();
}

/* In a job of this size, nobody watches every member of the lost host. */
static void twelve_members_lose_a_host_of_four(void)
{
    rig_notice_silence();
    start_training(12);
    for (int number = victim->host; number < 12; number += rig_host_count)
        training_orders_of(rig_at(number))->expelled = true;
    rig_partition(1U << victim->host, 7 & ~(1U << victim->host));
    await_losers();
    training_stop();
}

static void junior_of_two_members_with_no_link_is_removed(void)
{
    rig_notice_silence();
    rig_host_count = 3;
    start_training(3);
    int senior = (int)rig_random(2);
    training_orders_of(rig_at(2))->expelled = true;
    rig_partition(1U << senior, 1U << 2);
    await_losers();
    training_stop();
}

static void open_links_into_a_partition(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    convoy_status status = CONVOY_OK;
    rig_await("armed", 1);
    while (status == CONVOY_OK && convoy_size(world) > 3) {
        convoy_verdict verdict;
        RIG_DOING("allreduce and commit");
        bool ok =
            checked_allreduce(world, rig_self->progress++ % 2 ? SMALL : LARGE / 8) == CONVOY_OK;
        status = convoy_commit(world, ok, &verdict);
    }
    EXPECT_STATUS(status, rig_self->host == 1 ? CONVOY_ERR_EXPELLED : CONVOY_OK);
    if (status == CONVOY_OK)
        EXPECT_OK(checked_allreduce(world, LARGE));
}

static void partition_new_links_after(uint64_t bytes)
{
    rig_notice_silence();
    rig_found(5, open_links_into_a_partition);
    rig_partition_after(bytes, 2, 5);
    rig_mark("armed");
}

/* It may fall into the talk about a path, UCX's handshake, the probes or the first transfer. */
static void partition_strikes_as_links_open(void)
{
    partition_new_links_after(rig_random(4096U << rig_random(11)));
}

/* At this point the first allreduce fills a socket, and UCX would spin if asked to close it. */
static void partition_leaves_a_socket_full(void)
{
    partition_new_links_after(1950000);
}

/* ---- Two members, of which one falls silent ---- */

static void junior_of_two_stops_when_the_senior_is_silent(void)
{
    rig_notice_silence();
    start_training(2);
    training_orders_of(rig_at(1))->expelled = true;
    rig_freeze(rig_at(0));
    WAIT_UNTIL(rig_at(1)->ended);
    rig_kill(rig_at(0));
}

static void junior_of_two_goes_on_without_a_quorum(void)
{
    rig_notice_silence();
    rig_set("quorum", "none");
    start_training(2);
    freeze_for_good(rig_at(0));
    training_stop();
    rig_kill(rig_at(0));
}

static void go_on_in_a_half(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    bool alone = rig_self->number == 0;
    EXPECT_OK(checked_allreduce(world, SMALL));
    rig_mark("ready");
    rig_await("cut", 1);
    while (convoy_size(world) > (alone ? 1 : 2)) {
        convoy_verdict verdict;
        EXPECT_STATUS(checked_allreduce(world, SMALL), CONVOY_ERR_PEER_LOST);
        EXPECT_OK(convoy_commit(world, false, &verdict));
    }
    EXPECT_EQUAL(convoy_id_of(world, 0), alone ? 0 : 1);
    EXPECT_OK(checked_allreduce(world, LARGE));
    expect_commit(world, true, true, 0);
}

static void both_sides_of_a_partition_go_on_without_a_quorum(void)
{
    rig_notice_silence();
    rig_set("quorum", "none");
    rig_found(3, go_on_in_a_half);
    rig_await("ready", 3);
    rig_partition(1, 6);
    rig_mark("cut");
}

const rig_case survival_cases[] = {
    RIG_CASE(majority_goes_on_without_the_senior, RIG_HOSTS),
    RIG_CASE(tie_goes_to_the_half_with_the_senior, RIG_HOSTS),
    RIG_CASE(minority_is_expelled_though_the_partition_heals, RIG_HOSTS),
    RIG_CASE(partition_strikes_as_links_open, RIG_HOSTS),
    RIG_CASE(partition_leaves_a_socket_full, RIG_HOSTS),
    RIG_CASE(partition_heals_just_as_both_sides_give_up, RIG_HOSTS),
    RIG_CASE(twelve_members_lose_a_host_of_four, RIG_HOSTS),
    RIG_CASE(frozen_member_wakes_just_as_the_others_give_up, RIG_SHM | RIG_HOSTS),
    RIG_CASE(majority_admits_the_member_that_gave_it_up, RIG_SHM),
    RIG_CASE(senior_of_two_admits_the_junior_that_gave_it_up, RIG_SHM),
    RIG_CASE(address_file_follows_one_expulsion_after_another, RIG_SHM),
    RIG_CASE(freezing_everybody_expels_nobody, RIG_SHM),
    RIG_CASE(junior_of_two_members_with_no_link_is_removed, RIG_HOSTS),
    RIG_CASE(both_sides_of_a_partition_go_on_without_a_quorum, RIG_HOSTS),
    RIG_CASE(junior_of_two_stops_when_the_senior_is_silent, RIG_SHM | RIG_HOSTS),
    RIG_CASE(junior_of_two_goes_on_without_a_quorum, RIG_SHM | RIG_HOSTS),
    RIG_CASE(frozen_member_wakes_expelled_and_joins_again, RIG_ALL),
    RIG_CASE(frozen_member_wakes_after_the_others_left, RIG_ALL),
    RIG_CASE(frozen_member_wakes_after_the_others_were_killed, RIG_ALL),
    RIG_CASE(member_is_killed_while_another_is_frozen, RIG_ALL),
    RIG_CASE(short_freezes_expel_nobody, RIG_ALL),
    RIG_CASE(members_are_killed_one_by_one, RIG_ALL),
    RIG_CASE(members_are_killed_during_recovery, RIG_ALL),
    RIG_CASE(every_founder_is_replaced, RIG_ALL),
    RIG_CASE(newcomers_are_killed_on_their_way_in, RIG_ALL),
    RIG_CASE(source_of_the_state_is_killed_as_a_newcomer_enters, RIG_ALL),
    RIG_CASE(votes_of_no_come_at_random, RIG_ALL),
    {0},
};
