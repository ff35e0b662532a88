/* Links whose rails are reset, die and come back, under a job in which no call may fail. */
#include "faults.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct {
    int warnings;
    const char *phrases[3];
} expected;

/* Every member sends to the next, and all reduce, until the mark "stop". */
static void work(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    convoy_id self = convoy_self(member), size = (convoy_id)convoy_size(world);
    for (uint64_t stop = 0; !stop; rig_self->progress++) {
        size_t count = rig_self->progress % 2 ? SMALL : LARGE / 2;
        if (self % 2 == 0)
            EXPECT_OK(pattern_send(member, (self + 1) % size, count, rig_self->progress));
        EXPECT_OK(pattern_receive(member, (self + size - 1) % size, count, rig_self->progress));
        if (self % 2 == 1)
            EXPECT_OK(pattern_send(member, (self + 1) % size, count, rig_self->progress));
        EXPECT_OK(checked_allreduce(world, count));
        stop = (uint64_t)rig_marks("stop");
        convoy_tensor flag = words_tensor(&stop, 1);
        EXPECT_OK(convoy_allreduce(world, &flag, &flag, CONVOY_MAX, NULL));
        expect_commit(world, true, true, 0);
        if (count_warnings() > 0 && rig_self->number == 0)
            rig_mark("warned");
    }
    if (self == 0)
        expect_phrases(expect_warnings(expected.warnings), expected.phrases);
}

static void await_steps(uint64_t count)
{
    uint64_t goal = rig_at(0)->progress + count;
    WAIT_UNTIL(rig_at(0)->progress >= goal);
}

static void start(int hosts, bool has_second_network)
{
    rig_host_count = hosts;
    if (has_second_network)
        rig_add_network();
    rig_prepare = keep_log;
    rig_found(hosts, work);
    await_steps(2);
}

static void stop(void)
{
    await_steps(2);
    rig_mark("stop");
}

static void expect_one_warning(const char *first, const char *second)
{
    expected.warnings = 1;
    expected.phrases[0] = first;
    expected.phrases[1] = second;
}

/* Returns once the interface has received far more than the control plane sends. */
static void await_traffic(const char *interface)
{
    RIG_DOING("traffic on an interface");
    rig_shell(0,
              "count() { awk '$1 == \"%s:\" { print $2 }' /proc/net/dev; }; goal=$(($(count) + "
              "8000000)); "
              "while [ $(count) -lt $goal ]; do sleep 0.02; done",
              interface);
}

static void mend(void)
{
    rig_shell(0, "nft delete table inet wall");
}

static void every_connection_is_reset_again_and_again(void)
{
    expect_one_warning("goes on over tcp on eth0 with a new connection", "reset");
    start(4, false);
    for (int i = 0; i < 5; i++) {
        rig_filter(0, "tcp flags & (syn | rst) == 0 reject with tcp reset");
        rig_sleep_ms(rig_random(100));
        mend();
        await_steps(2);
    }
    rig_await("warned", 1);
    stop();
}

static void large_transfers_use_both_cards(void)
{
    start(4, true);
    await_traffic("eth1");
    await_traffic("eth0");
    stop();
}

/* The rule applies to what host 0 receives on eth0. With none, that interface goes down. */
static void lose_a_card(const char *rule)
{
    expect_one_warning("goes on over tcp on eth1", "tcp on eth0: ");
    start(2, true);
    if (rule)
        rig_filter(0, rule);
    else
        rig_shell(0, "ip link set eth0 down");
    rig_await("warned", 1);
    await_steps(4);
    if (rule)
        mend();
    else
        rig_shell(0, "ip link set eth0 up");
    await_traffic("eth0");
    stop();
}

static void card_goes_deaf_and_comes_back(void)
{
    lose_a_card("iifname eth0 drop");
}

static void card_goes_down_and_comes_back(void)
{
    lose_a_card(NULL);
}

static void card_loses_large_packets_and_comes_back(void)
{
    lose_a_card("iifname eth0 meta length > 1200 drop");
}

static void card_is_walled_off_and_comes_back(void)
{
    lose_a_card("iifname eth0 meta l4proto tcp tcp flags & rst == 0 reject with tcp reset");
}

/* ---- A link that has sent too little to have a second rail ---- */

static void send_and_leave(convoy_member *member)
{
    convoy_id peer = 1 - convoy_self(member);
    if (peer == 1)
        EXPECT_OK(pattern_send(member, peer, SMALL, 0));
    else
        EXPECT_OK(pattern_receive(member, peer, SMALL, 0));
    rig_mark("open");
    rig_await("cut", 1);
    for (uint64_t number = 1; number <= 100; number++)
        EXPECT_OK(peer == 1 ? pattern_send(member, peer, SMALL, number)
                            : pattern_receive(member, peer, SMALL, number));
}

static void what_is_sent_into_a_dead_card_arrives_though_its_sender_leaves(void)
{
    rig_host_count = 2;
    rig_add_network();
    rig_found(2, send_and_leave);
    rig_await("open", 2);
    rig_filter(1, "iifname eth0 drop");
    rig_mark("cut");
}

static void wait_for_the_stopped(convoy_member *member)
{
    convoy_id peer = 1 - convoy_self(member);
    exchange_with(member, peer);
    rig_mark("open");
    rig_await("frozen", 1);
    exchange_with(member, peer);
    expect_warnings(0);
}

static void no_rail_is_blamed_for_a_stopped_peer(void)
{
    rig_host_count = 2;
    rig_add_network();
    rig_prepare = keep_log;
    rig_found(2, wait_for_the_stopped);
    rig_await("open", 2);
    rig_freeze(rig_at(1));
    rig_mark("frozen");
    rig_sleep_ms(1500);
    rig_thaw(rig_at(1));
}

const rig_case rail_cases[] = {
    RIG_CASE(card_goes_deaf_and_comes_back, RIG_HOSTS),
    RIG_CASE(card_goes_down_and_comes_back, RIG_HOSTS),
    RIG_CASE(card_loses_large_packets_and_comes_back, RIG_HOSTS),
    RIG_CASE(card_is_walled_off_and_comes_back, RIG_HOSTS),
    RIG_CASE(every_connection_is_reset_again_and_again, RIG_HOSTS),
    RIG_CASE(large_transfers_use_both_cards, RIG_HOSTS),
    RIG_CASE(what_is_sent_into_a_dead_card_arrives_though_its_sender_leaves, RIG_HOSTS),
    RIG_CASE(no_rail_is_blamed_for_a_stopped_peer, RIG_HOSTS),
    {0},
};
