/* Peers that die, freeze or run short while a link opens. unit/test_network has each order
 * of the two ends' steps. */
#include "faults.h"

#include "support/rdma.h"

#include <fenv.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

static void expect_no_segment_left(void)
{
    rig_shell(RIG_NO_HOST, "while { find /dev/shm -mindepth 1; tail -n +2 /proc/sysvipc/shm; } | "
                           "grep -q .; do sleep 0.01; done");
}

static void await_end_of_last(int count)
{
    for (int number = rig_started() - count; number < rig_started(); number++)
        WAIT_UNTIL(rig_at(number)->ended);
}

/* ---- Losses ---- */

enum { CREW = 3 };

static int round_number;
static void (*mishap)(void);

static void open_links(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    rig_await("go", round_number);
    if (rig_self == victim) {
        uint64_t word = 0;
        convoy_tensor tensor = words_tensor(&word, 1);
        convoy_request *request;
        for (convoy_id peer = 0; peer < CREW; peer++)
            EXPECT_OK(convoy_send(member, peer, PATTERN_TAG, &tensor, &request));
        rig_idle();
    }
    EXPECT_LOSS(checked_allreduce(world, SMALL), victim);
    expect_commit(world, false, false, 1);
    EXPECT_OK(checked_allreduce(world, SMALL));
}

static void hurt_while_links_open(int rounds)
{
    rig_set("address_file", NULL);
    for (round_number = 1; round_number <= rounds; round_number++) {
        int first = rig_started();
        victim = rig_at(first + (int)rig_random(CREW));
        rig_found(CREW, open_links);
        rig_mark("go");
        rig_sleep_us(rig_random(5000));
        mishap();
        for (int number = first; number < first + CREW; number++)
            WAIT_UNTIL(rig_at(number) == victim || rig_at(number)->ended);
        if (!victim->ended)
            rig_kill(victim);
    }
    expect_no_segment_left();
}

static void kill_victim(void)
{
    rig_kill(victim);
}

static void freeze_victim(void)
{
    rig_freeze(victim);
}

static void peer_is_killed_while_links_open(void)
{
    mishap = kill_victim;
    hurt_while_links_open(40);
}

static void peer_freezes_while_links_open(void)
{
    rig_notice_silence();
    mishap = freeze_victim;
    hurt_while_links_open(2);
}

static void allocate_for_ever(convoy_member *member)
{
    for (void *memory;; rig_self->progress++) {
        EXPECT_OK(convoy_alloc(member, LARGE, &memory));
        EXPECT_OK(convoy_free(member, memory));
    }
}

static void kill_while_making_segments(void)
{
    rig_set("address_file", NULL);
    for (int round = 0; round < 60; round++) {
        rig_process *process = rig_create(allocate_for_ever);
        WAIT_UNTIL(process->progress > 0);
        rig_kill(process);
    }
    expect_no_segment_left();
}

static void member_killed_while_it_makes_a_segment_leaves_none(void)
{
    kill_while_making_segments();
    rig_shell(RIG_NO_HOST, "echo 0 >/proc/sys/kernel/shmall");
    kill_while_making_segments();
}

/* The receiver is often told of a block that has gone already. */
static void send_from_passing_blocks(convoy_member *member)
{
    enum { COUNT = 32768 };
    static uint64_t inbox[COUNT];
    convoy_id peer = 1 - convoy_self(member);
    for (uint64_t step = 0; step < 500; step++) {
        void *block;
        convoy_request *request;
        EXPECT_OK(convoy_alloc(member, sizeof inbox, &block));
        pattern_fill(block, COUNT, step);
        convoy_tensor in = words_tensor(inbox, COUNT), out = words_tensor(block, COUNT);
        EXPECT_OK(convoy_recv(member, peer, PATTERN_TAG, &in, NULL, &request));
        EXPECT_OK(convoy_send(member, peer, PATTERN_TAG, &out, NULL));
        EXPECT_OK(convoy_free(member, block));
        EXPECT_OK(convoy_wait(request));
        pattern_check(inbox, COUNT, step);
    }
}

static void blocks_are_freed_before_the_peer_maps_them(void)
{
    rig_found(2, send_from_passing_blocks);
}

/* ---- Descriptors ---- */

static int spare_descriptors;

static void leave_few_descriptors(void)
{
    enum { LIMIT = 200 };
    EXPECT(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}) == 0);
    int last[LIMIT], count = 0;
    while ((last[count] = dup(STDERR_FILENO)) >= 0)
        count++;
    for (int i = 1; i <= spare_descriptors && i <= count; i++)
        close(last[count - i]);
}

static void open_link_on_a_shoestring(convoy_member *member)
{
    if (rig_self == victim)
        leave_few_descriptors();
    rig_mark("short");
    rig_await("short", 2 * round_number);
    rig_mark(checked_allreduce(convoy_world(member), SMALL) == CONVOY_OK ? "worked" : "failed");
    WAIT_UNTIL(rig_marks("worked") + rig_marks("failed") == 2 * round_number);
    _exit(0);
}

static void run_short(int most, int stride)
{
    rig_set("address_file", NULL);
    rig_notice_silence(); /* the control plane may be the one that runs short */
    for (round_number = 1; spare_descriptors <= most; round_number++) {
        victim = rig_at(rig_started() + round_number % 2);
        rig_found(2, open_link_on_a_shoestring);
        await_end_of_last(2);
        spare_descriptors += round_number % 2 ? 0 : stride;
    }
    EXPECT(rig_marks("worked") > 0 && rig_marks("failed") > 0);
}

static void tcp_link_opens_or_fails_with_any_number_of_descriptors(void)
{
    run_short(12, 1);
}

static void rdma_link_opens_or_fails_with_any_number_of_descriptors(void)
{
    use_rdma_or("tcp");
    run_short(40, 4);
}

/* ---- UCX's settings, and the application's ---- */

enum { TRAPS = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW };

static void exchange_and_keep_traps(convoy_member *member)
{
    exchange_with(member, 1 - convoy_self(member));
    EXPECT_OK(rig_leave());
    EXPECT_EQUAL(fegetexcept(), TRAPS);
    EXPECT_EQUAL(fetestexcept(TRAPS), 0);
}

static void floating_point_traps_stay_on_and_never_fire(void)
{
    feclearexcept(TRAPS);
    if (feenableexcept(TRAPS) >= 0) /* most ARM processors have none */
        rig_found(2, exchange_and_keep_traps);
}

static void sum_and_keep_traps(convoy_member *member)
{
    EXPECT_OK(checked_allreduce(convoy_world(member), LARGE));
    expect_route(member, 1 - convoy_self(member), "rdma", NULL);
    EXPECT_EQUAL(fegetexcept(), TRAPS);
}

static void floating_point_traps_never_fire_over_rdma(void)
{
    use_rdma_or("tcp");
    feclearexcept(TRAPS);
    if (feenableexcept(TRAPS) >= 0)
        rig_found(2, sum_and_keep_traps);
}

static void set_segment_sizes(void)
{
    static const char *const variables[][2] = {{"UCX_TCP_TX_SEG_SIZE", "8k"},
                                               {"UCX_TCP_RX_SEG_SIZE", "64k"},
                                               {"UCX_MM_FIFO_SIZE", "256"},
                                               {"UCX_UNIFIED_MODE", "y"},
                                               {"UCX_IB_SEG_SIZE", "2k"}};
    for (size_t i = 0; rig_self->number == 1 && i < sizeof variables / sizeof *variables; i++)
        EXPECT(setenv(variables[i][0], variables[i][1], true) == 0);
}

static void sum_much(convoy_member *member)
{
    EXPECT_OK(checked_allreduce(convoy_world(member), LARGE));
}

static void one_host_sets_ucx_segment_sizes(void)
{
    rig_prepare = set_segment_sizes;
    rig_found(3, sum_much);
}

static void learn_of_the_variable(convoy_member *member)
{
    EXPECT_STATUS(checked_allreduce(convoy_world(member), SMALL), CONVOY_ERR_UNREACHABLE);
    EXPECT_PHRASES(convoy_last_error(), "UCX_IB_SEG_SIZE", "2k");
    rig_mark("told");
    rig_await("told", 2);
    _exit(0);
}

static void rdma_ends_that_differ_in_segment_size_are_refused(void)
{
    use_rdma_or("tcp");
    rig_prepare = set_segment_sizes;
    rig_found(2, learn_of_the_variable);
}

/* ---- Addresses ---- */

static void exchange_over_bridge(convoy_member *member)
{
    expect_route(member, 1 - convoy_self(member), "tcp", "br0");
}

static void hosts_have_their_address_on_a_bridge(void)
{
    for (int host = 0; host < 2; host++)
        rig_shell(host,
                  "ip link add name br0 up type bridge && ip addr flush dev eth0 && "
                  "ip link set eth0 master br0 && ip addr add %s/24 dev br0 && "
                  "until ip link show br0 | grep -q 'state UP'; do sleep 0.01; done",
                  rig_host_address(host));
    rig_found(2, exchange_over_bridge);
}

static void exchange_once(convoy_member *member)
{
    exchange_with(member, 1 - convoy_self(member));
}

/* The lower address dials. */
static void peer_dials_from_an_address_that_it_does_not_know(void)
{
    rig_shell(1, "ip route add 10.99.0.0/24 via %s", rig_host_address(0));
    rig_shell(0,
              "nft 'add table ip t; add chain ip t c { type nat hook postrouting priority 100; };"
              "add rule ip t c tcp dport 5009 snat to 10.99.0.1'");
    rig_set("port_range", "5000-5009");
    rig_found(2, exchange_once);
}

const rig_case opening_cases[] = {
    RIG_CASE(peer_is_killed_while_links_open, RIG_SHM | RIG_TCP),
    RIG_CASE(peer_freezes_while_links_open, RIG_SHM | RIG_TCP),
    RIG_CASE(member_killed_while_it_makes_a_segment_leaves_none, RIG_SHM),
    RIG_CASE(blocks_are_freed_before_the_peer_maps_them, RIG_SHM),
    RIG_CASE(tcp_link_opens_or_fails_with_any_number_of_descriptors, RIG_TCP),
    RIG_CASE(rdma_link_opens_or_fails_with_any_number_of_descriptors, RIG_TCP),
    RIG_CASE(floating_point_traps_stay_on_and_never_fire, RIG_SHM | RIG_TCP),
    RIG_CASE(floating_point_traps_never_fire_over_rdma, RIG_TCP),
    RIG_CASE(one_host_sets_ucx_segment_sizes, RIG_SHM | RIG_HOSTS),
    RIG_CASE(rdma_ends_that_differ_in_segment_size_are_refused, RIG_TCP),
    RIG_CASE(hosts_have_their_address_on_a_bridge, RIG_HOSTS),
    RIG_CASE(peer_dials_from_an_address_that_it_does_not_know, RIG_HOSTS),
    {0},
};
