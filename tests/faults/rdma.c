/* RDMA devices that are down, unconnected, firewalled or unwilling. These cases run in the guest of
 * `make check-rdma`, on the devices of tests/rdma/devices.sh. */
#include "faults.h"

#include "support/rdma.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

/* The two members of a case. */
static struct side {
    const char *interfaces;
    const char *refused_verb;
    rlim_t locked_memory; /* 0 for no limit */

    const char *device;     /* where it must end up */
    const char *phrases[4]; /* of its one warning, if there are any */
} sides[2];

static const char *expected_path;
static bool victim_sends;

/* ---- A verbs library that refuses ----
 *
 * This program exports these functions, so UCX calls them in place of libibverbs'. */

void *ibv_create_qp(void *domain, void *attributes);
void *ibv_create_srq(void *domain, void *attributes);

static void *create(const char *verb, void *domain, void *attributes)
{
    const char *refused = sides[rig_self->number % 2].refused_verb;
    if (refused && strcmp(verb, refused) == 0) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    void *(*real)(void *, void *) = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), verb);
    return real(domain, attributes);
}

void *ibv_create_qp(void *domain, void *attributes)
{
    return create(__func__, domain, attributes);
}

void *ibv_create_srq(void *domain, void *attributes)
{
    return create(__func__, domain, attributes);
}

/* ---- The job ---- */

static void take_side(void)
{
    const struct side *side = &sides[rig_self->number];
    rig_set("interfaces", side->interfaces);
    if (side->locked_memory)
        limit_locked_memory(side->locked_memory);
    keep_log();
}

static void meet(convoy_member *member)
{
    const struct side *side = &sides[rig_self->number];
    convoy_id peer = 1 - convoy_self(member);
    convoy_path_info info;
    double start = rig_seconds();
    EXPECT_OK(convoy_path_report(member, peer, &info));
    (void)fprintf(stderr, "%s opened in %.1f s\n", info.path, rig_seconds() - start);
    expect_route(member, peer, expected_path, side->device);
    EXPECT_PHRASES(info.transport, strcmp(expected_path, "rdma") == 0 ? "_verbs" : "tcp");
    expect_phrases(info.passed_over, side->phrases);
    expect_phrases(expect_warnings(side->phrases[0] != NULL), side->phrases);
}

static void run_pair(const char *path, struct side first, struct side second)
{
    sides[0] = first;
    sides[1] = second;
    expected_path = path;
    rig_prepare = take_side;
    rig_set("paths", "rdma,tcp");
    rig_found(2, meet);
    rig_finish();
}

/* ---- Choosing a path ---- */

static void interfaces_names_rdma_devices(void)
{
    run_pair("rdma", (struct side){"rxe2", .device = "rxe2:1"},
             (struct side){"rxe3:1", .device = "rxe3:1"});
}

static void rdma_device_goes_with_its_ip_interface(void)
{
    run_pair("rdma", (struct side){"roce2", .device = "rxe2:1"},
             (struct side){"10.78.2.2/32", .device = "rxe3:1"});
}

static void name_unknown_device(void)
{
    convoy_member *member;
    rig_set("interfaces", "mlx5_1");
    EXPECT_STATUS(convoy_create(NULL, &member), CONVOY_ERR_ARGUMENT);
    EXPECT_PHRASES(convoy_last_error(), "mlx5_1", "roce2", "rxe0:1, rxe1:1, rxe2:1, rxe3:1");
}

static void unknown_device_is_refused_with_those_that_exist(void)
{
    rig_spawn(name_unknown_device);
}

static void first_device_is_down(void)
{
    run_pair("rdma", (struct side){"rxe0,rxe2", .device = "rxe2:1"},
             (struct side){"rxe0,rxe3", .device = "rxe3:1"});
}

static void only_device_is_down(void)
{
    run_pair("tcp", (struct side){"rxe0", .phrases = {"rdma: rxe0:1 is DOWN"}},
             (struct side){.interfaces = "rxe3"});
}

static void first_device_leads_nowhere(void)
{
    run_pair("rdma", (struct side){"rxe1,rxe2", .device = "rxe2:1", .phrases = {"rxe1:1"}},
             (struct side){"rxe3", .device = "rxe3:1", .phrases = {"rdma on rxe"}});
}

static void fabrics_are_not_connected(void)
{
    run_pair("tcp", (struct side){"rxe1", .phrases = {"rdma on rxe"}},
             (struct side){"rxe3", .phrases = {"rdma on rxe"}});
}

static void behind_firewall(const char *match, const char *reason)
{
    rig_shell(RIG_NO_HOST,
              "nft 'flush ruleset; add table ip wall; "
              "add chain ip wall in { type filter hook input priority 0; }; "
              "add rule ip wall in udp dport 4791 %s counter drop'",
              match);
    run_pair("tcp", (struct side){"rxe2", .phrases = {"rdma on rxe", reason}},
             (struct side){"rxe3", .phrases = {"rdma on rxe", reason}});
    rig_shell(RIG_NO_HOST, "nft list ruleset | grep -q 'packets [1-9]' && nft flush ruleset");
}

static void roce_is_dropped_while_tcp_passes(void)
{
    behind_firewall("", "firewall or security group");
}

static void large_roce_packets_vanish(void)
{
    behind_firewall("meta length > 1500", "MTU");
}

static void card_refuses_queue_pairs(void)
{
    const char *verb = "ibv_create_qp", *reason = "Operation not supported";
    run_pair("tcp", (struct side){"rxe2", verb, .phrases = {"rdma on rxe2:1", reason}},
             (struct side){"rxe3", .phrases = {"at the peer, rdma on rxe2:1", reason}});
}

static void cards_refuse_shared_receive_queues(void)
{
    const char *verb = "ibv_create_srq", *reason = "Operation not supported";
    run_pair("tcp", (struct side){"rxe2", verb, .phrases = {"rdma on rxe2:1", reason}},
             (struct side){"rxe3", verb, .phrases = {"rdma on rxe3:1", reason}});
}

static void run_with_limit(rlim_t bytes, const char *limit)
{
    run_pair("tcp", (struct side){"rxe2", NULL, bytes, .phrases = {"ulimit -l", limit}},
             (struct side){"rxe3", NULL, bytes, .phrases = {"ulimit -l", limit}});
}

/* The defaults of older and of newer Linux. */
static void locked_memory_is_64_kib(void)
{
    run_with_limit(64 << 10, "64 KiB");
}

static void locked_memory_is_8_mib(void)
{
    run_with_limit(8 << 20, "8192 KiB");
}

static void locked_memory_is_just_enough(void)
{
    run_pair("rdma", (struct side){"rxe2", .locked_memory = 129 << 20},
             (struct side){"rxe3", .locked_memory = 129 << 20});
}

/* ---- A killed peer ---- */

/* Member 1 streams with 0 until it is killed. Member 2 looks on, and then takes its place. */
static void stream_past_a_death(convoy_member *member)
{
    convoy_id self = convoy_self(member);
    convoy_status status = CONVOY_OK;
    for (; self < 2 && status == CONVOY_OK; rig_self->progress++)
        status = (self == 1) == victim_sends
                     ? pattern_send(member, 1 - self, LARGE / 8, rig_self->progress)
                     : pattern_receive(member, 1 - self, LARGE / 8, rig_self->progress);
    if (self == 0)
        EXPECT_LOSS(status, rig_at(1));
    expect_event(member, CONVOY_EVENT_LOST, rig_at(1));
    expect_route(member, 2 - self, "rdma", NULL);
    expect_commit(convoy_world(member), false, false, 1);
    EXPECT_OK(checked_allreduce(convoy_world(member), LARGE / 64));
}

static void kill_in_mid_stream(bool sender)
{
    victim_sends = sender;
    use_rdma_or("tcp");
    rig_found(3, stream_past_a_death);
    WAIT_UNTIL(rig_at(0)->progress >= 2);
    rig_sleep_us(rig_random(50000));
    rig_kill(rig_at(1));
}

static void peer_is_killed_as_it_sends(void)
{
    kill_in_mid_stream(true);
}

static void peer_is_killed_as_it_receives(void)
{
    kill_in_mid_stream(false);
}

const rig_case rdma_cases[] = {
    RIG_CASE(peer_is_killed_as_it_sends, RIG_RDMA),
    RIG_CASE(peer_is_killed_as_it_receives, RIG_RDMA),
    RIG_CASE(interfaces_names_rdma_devices, RIG_RDMA),
    RIG_CASE(rdma_device_goes_with_its_ip_interface, RIG_RDMA),
    RIG_CASE(unknown_device_is_refused_with_those_that_exist, RIG_RDMA),
    RIG_CASE(first_device_is_down, RIG_RDMA),
    RIG_CASE(only_device_is_down, RIG_RDMA),
    RIG_CASE(first_device_leads_nowhere, RIG_RDMA),
    RIG_CASE(fabrics_are_not_connected, RIG_RDMA),
    RIG_CASE(roce_is_dropped_while_tcp_passes, RIG_RDMA),
    RIG_CASE(large_roce_packets_vanish, RIG_RDMA),
    RIG_CASE(card_refuses_queue_pairs, RIG_RDMA),
    RIG_CASE(cards_refuse_shared_receive_queues, RIG_RDMA),
    RIG_CASE(locked_memory_is_64_kib, RIG_RDMA),
    RIG_CASE(locked_memory_is_8_mib, RIG_RDMA),
    RIG_CASE(locked_memory_is_just_enough, RIG_RDMA),
    {0},
};
