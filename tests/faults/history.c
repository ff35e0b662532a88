/* Networks that reject, lose and pause, and the one history that must come of it. */
#include "faults.h"

#include "support/founding.h"
#include "support/training.h"

#include <string.h>

static void start_on_hosts(int count)
{
    rig_notice_silence();
    rig_host_count = count;
    training_found(count);
    rig_sleep_us(rig_random(20000));
}

static void expect_expulsion(unsigned hosts)
{
    for (int number = 0; number < rig_started(); number++)
        training_orders_of(rig_at(number))->expelled = (hosts >> rig_at(number)->host & 1) != 0;
}

static void finish_without_the_expelled(void)
{
    for (int number = 0; number < rig_started(); number++)
        WAIT_UNTIL(training_is_active(rig_at(number)) || rig_at(number)->ended);
    training_stop();
}

/* ---- Firewalls that answer ---- */

static void firewall_that_rejects_leaves_one_half(void)
{
    start_on_hosts(4);
    expect_expulsion(0xc);
    rig_reject(0x3, 0xc);
    finish_without_the_expelled();
}

static void firewall_that_rejects_the_senior_leaves_the_majority(void)
{
    start_on_hosts(3);
    expect_expulsion(1);
    rig_reject(1, 6);
    finish_without_the_expelled();
}

static void work_with_the_other(convoy_member *member)
{
    EXPECT_OK(checked_allreduce(convoy_world(member), LARGE));
    expect_commit(convoy_world(member), true, true, 0);
}

static void one_address_refuses_and_the_other_loses_a_syn(void)
{
    rig_host_count = 2;
    rig_add_network();
    for (int host = 0; host < 2; host++) {
        rig_filter(host, "iifname eth0 tcp flags & rst == 0 reject with tcp reset");
        rig_filter(host,
                   "iifname eth1 tcp flags & (syn | ack) == syn numgen inc mod 9999 < 1 drop");
    }
    rig_found(2, work_with_the_other);
}

static void keep_asking_for_changes(convoy_member *member)
{
    for (bool last = false; !last; rig_self->progress++) {
        int64_t done = rig_marks("done");
        convoy_tensor tensor = convoy_vector(&done, CONVOY_INT64, 1);
        EXPECT_OK(convoy_allreduce(convoy_world(member), &tensor, &tensor, CONVOY_MAX, NULL));
        expect_commit(convoy_world(member), true, true, 0);
        expect_commit(convoy_world(member), false, false, 0);
        last = done > 0;
    }
}

/* A vote of no is settled over the control connections, and the tensors go by shared memory. */
static void control_connections_are_reset_again_and_again(void)
{
    rig_set("peer_timeout", NULL);
    rig_found(3, keep_asking_for_changes);
    for (int round = 0; round < 10; round++) {
        rig_filter(RIG_NO_HOST,
                   "tcp flags & rst == 0 numgen random mod 8 < 1 reject with tcp reset");
        rig_sleep_ms(20);
        rig_shell(RIG_NO_HOST, "nft flush ruleset");
        uint64_t progress = rig_at(0)->progress;
        WAIT_UNTIL(rig_at(0)->progress > progress + 1);
    }
    rig_mark("done");
}

static void leave_or_see_the_other_leave(convoy_member *member)
{
    convoy_event event;
    rig_await("leave", 1);
    if (convoy_self(member) == 1)
        return;
    EXPECT_OK(convoy_next_event(member, -1, &event));
    EXPECT(event.kind == CONVOY_EVENT_LEFT);
}

static void leaver_waits_for_a_firewall_that_rejects_briefly(void)
{
    rig_set("peer_timeout", "5s");
    rig_host_count = 2;
    rig_found(2, leave_or_see_the_other_leave);
    rig_reject(1, 2);
    rig_sleep_ms(300);
    rig_mark("leave");
    rig_sleep_ms(500);
    rig_heal();
}

/* ---- Loss ---- */

static void lose_one_direction(bool deaf)
{
    start_on_hosts(3);
    unsigned faulty = 1U << rig_random(3);
    expect_expulsion(faulty);
    rig_lose(deaf ? 7 & ~faulty : faulty, deaf ? faulty : 7 & ~faulty);
    finish_without_the_expelled();
}

static void member_that_cannot_receive_goes(void)
{
    lose_one_direction(true);
}

static void member_that_cannot_send_goes(void)
{
    lose_one_direction(false);
}

/* TCP's last retransmission before the end of this outage comes at 3 s, and its next at 6.2 s. */
static void outage_just_short_of_peer_timeout_fails_no_call(void)
{
    rig_set("peer_timeout", "4s");
    rig_found(3, keep_asking_for_changes);
    WAIT_UNTIL(rig_at(0)->progress > 2);
    rig_outage(7, 3600);
    rig_mark("done");
}

/* ---- Coming in ---- */

static void founder_dies_inside_init(void)
{
    rig_notice_silence();
    founding_lose_one(4, 0);
    for (int round = 0; round < 3; round++)
        founding_lose_one(3, rig_random(5000));
}

static void found_a_group_with_the_dead(convoy_member *member)
{
    convoy_event event;
    convoy_group *group;
    if (convoy_self(member) != 0)
        rig_idle();
    for (int losses = 0; losses < 2; losses++) {
        EXPECT_OK(convoy_next_event(member, -1, &event));
        rig_mark("heard");
    }
    EXPECT_STATUS(convoy_group_create(member, NULL, (convoy_id[]){0, 1, 2}, 3, &group),
                  CONVOY_ERR_PEER_LOST);
    EXPECT_EQUAL(convoy_last_error_peer(), 2);
}

static void new_group_names_the_first_of_earlier_losses(void)
{
    rig_found(3, found_a_group_with_the_dead);
    rig_kill(rig_at(2));
    rig_await("heard", 1);
    rig_kill(rig_at(1));
}

static void one_founder_has_more_addresses_than_a_gather_holds(void)
{
    rig_host_count = 2;
    rig_shell(1,
              "for n in 1 2 3 4; do ip link add idle$n up type veth peer name other$n && "
              "ip link set other$n up && ip address add 192.168.10$n.200/24 dev idle$n && "
              "ip address add fd7$n:1111:2222:3333:4444:5555:6666:7777/64 dev idle$n nodad; done");
    rig_found(2, work_with_the_other);
    EXPECT(strlen(rig_at(1)->address) > 250);
}

static void fail_to_join(void)
{
    convoy_member *member;
    rig_set("address_file", NULL);
    EXPECT_STATUS(convoy_join(RIG_WHERE, NULL, &member), CONVOY_ERR_UNREACHABLE);
    EXPECT(strstr(convoy_last_error(), "NAT") != NULL);
}

static void joiner_that_cannot_be_dialled_is_told_why(void)
{
    rig_notice_silence();
    rig_host_count = 4;
    training_found(3);
    rig_filter(3, "tcp flags & (syn | ack) == syn drop");
    rig_process *joiner = rig_spawn(fail_to_join);
    WAIT_UNTIL(joiner->ended);
    training_stop();
}

/* Each join moves the founder's neighbours on. Of 24 members it has 8, and two lines for each. */
static void joins_leave_no_connections_behind(void)
{
    rig_found(1, stay_until_done);
    for (int number = 1; number < 24; number++) {
        rig_process *joiner = rig_join(RIG_WHERE, stay_until_done);
        WAIT_UNTIL(joiner->inside);
    }
    rig_shell(RIG_NO_HOST, "until [ $(ss -Htp | grep -c pid=%d,) = 16 ]; do sleep 0.2; done",
              (int)rig_at(0)->pid);
    rig_mark("done");
}

const rig_case history_cases[] = {
    RIG_CASE(outage_just_short_of_peer_timeout_fails_no_call, RIG_HOSTS),
    RIG_CASE(new_group_names_the_first_of_earlier_losses, RIG_SHM),
    RIG_CASE(founder_dies_inside_init, RIG_ALL),
    RIG_CASE(firewall_that_rejects_leaves_one_half, RIG_HOSTS),
    RIG_CASE(firewall_that_rejects_the_senior_leaves_the_majority, RIG_HOSTS),
    RIG_CASE(leaver_waits_for_a_firewall_that_rejects_briefly, RIG_HOSTS),
    RIG_CASE(one_address_refuses_and_the_other_loses_a_syn, RIG_HOSTS),
    RIG_CASE(control_connections_are_reset_again_and_again, RIG_SHM),
    RIG_CASE(member_that_cannot_receive_goes, RIG_HOSTS),
    RIG_CASE(member_that_cannot_send_goes, RIG_HOSTS),
    RIG_CASE(one_founder_has_more_addresses_than_a_gather_holds, RIG_HOSTS),
    RIG_CASE(joins_leave_no_connections_behind, RIG_SHM),
    RIG_CASE(joiner_that_cannot_be_dialled_is_told_why, RIG_HOSTS),
    {0},
};
