/* Hosts whose networks are not what they seem: firewalls, dead interfaces, bridges that share an
 * address, too little shared memory. Each case checks the path taken, and what is said about it. */
#include "faults.h"

#include <string.h>

/* With control on a low port, a firewall can tell it from data. */
#define CONTROL_PORT "4000"
#define DATA "tcp sport > " CONTROL_PORT " tcp dport > " CONTROL_PORT

/* What the roles below expect. */
static struct {
    const char *path, *device;
    const char *phrases[4]; /* of the one warning, if there are any, or of the error */
} expected;

static void use_hosts(int count)
{
    rig_host_count = count;
    rig_set("listen", "0.0.0.0:" CONTROL_PORT);
}

static void drop_on(int host, const char *match)
{
    rig_shell(host,
              "nft 'add table ip wall; "
              "add chain ip wall in { type filter hook input priority 0; }; "
              "add rule ip wall in %s counter drop'",
              match);
}

static void drop_everywhere(const char *match)
{
    for (int host = 0; host < rig_host_count; host++)
        drop_on(host, match);
}

static void meet_every_peer(convoy_member *member)
{
    convoy_id self = convoy_self(member);
    int size = convoy_size(convoy_world(member));
    for (convoy_id peer = 0; peer < (convoy_id)size; peer++) {
        if (peer == self)
            continue;
        convoy_path_info info = expect_route(member, peer, expected.path, expected.device);
        expect_phrases(info.passed_over, expected.phrases);
    }
    expect_phrases(expect_warnings(expected.phrases[0] != NULL), expected.phrases);
}

static void run_job(int size, const char *path, const char *device)
{
    expected.path = path;
    expected.device = device;
    rig_prepare = keep_log;
    rig_found(size, meet_every_peer);
    rig_finish();
}

static void leave_together(int count)
{
    rig_mark("finished");
    rig_await("finished", count);
}

/* ---- No path at all ---- */

static void find_peer_unreachable(convoy_member *member)
{
    convoy_id peer = 1 - convoy_self(member);
    convoy_path_info info;
    EXPECT_STATUS(pattern_send(member, peer, LARGE, 0), CONVOY_ERR_UNREACHABLE);
    rig_check_blame(rig_at((int)peer));
    EXPECT_PHRASES(convoy_last_error(), "process-0.", "process-1.", "is alive");
    expect_phrases(convoy_last_error(), expected.phrases);
    EXPECT_STATUS(convoy_path_report(member, peer, &info), CONVOY_ERR_UNREACHABLE);
    EXPECT_STATUS(checked_allreduce(convoy_world(member), SMALL), CONVOY_ERR_UNREACHABLE);
    expect_phrases(convoy_last_error(), expected.phrases);
    expect_no_event(member);
    leave_together(2);
}

static void fail_to_meet(const char *dropped)
{
    drop_everywhere(dropped);
    rig_set("peer_timeout", "6s");
    rig_found(2, find_peer_unreachable);
}

static void firewall_drops_data_on_every_interface(void)
{
    use_hosts(2);
    rig_add_network();
    expected.phrases[0] = "tcp on eth0";
    expected.phrases[1] = "tcp on eth1";
    expected.phrases[2] = "firewall or security group";
    fail_to_meet(DATA);
}

static void large_packets_vanish(void)
{
    use_hosts(2);
    expected.phrases[0] = "tcp on eth0";
    expected.phrases[1] = "MTU";
    fail_to_meet(DATA " meta length > 1200");
}

/* ---- A second interface ---- */

static void fall_back_to_eth1(int size, const char *dropped, const char *reason)
{
    use_hosts(size);
    rig_add_network();
    drop_everywhere(dropped);
    expected.phrases[0] = "tcp on eth0";
    expected.phrases[1] = reason;
    run_job(size, "tcp", "eth1");
}

/* With two peers each, to see that the warning still comes only once. */
static void firewall_drops_data_on_the_first_interface(void)
{
    fall_back_to_eth1(3, "iifname eth0 " DATA, "firewall");
}

static void large_packets_vanish_on_the_first_interface(void)
{
    fall_back_to_eth1(2, "iifname eth0 meta length > 1200 " DATA, "MTU");
}

static void first_interface_is_dead(void)
{
    fall_back_to_eth1(2, "iifname eth0", "nothing arrives");
}

static void first_interface_is_down_on_one_host(void)
{
    use_hosts(2);
    rig_add_network();
    rig_shell(1, "ip link set eth0 down");
    run_job(2, "tcp", "eth1");
}

/* ---- Addresses that mislead ---- */

static void add_bridge(int host, const char *address)
{
    rig_shell(host,
              "ip link add docker0 up type bridge && ip address add %s dev docker0 && "
              "ip link add inner up master docker0 type veth peer name outer && "
              "ip link set outer up",
              address);
}

static void every_host_has_the_same_bridge(void)
{
    use_hosts(3);
    for (int host = 0; host < rig_host_count; host++)
        add_bridge(host, "172.17.0.1/16");
    run_job(3, "tcp", "eth0");
}

static void meet_past_a_stranger(convoy_member *member)
{
    convoy_id self = convoy_self(member);
    if (self < 2)
        expect_route(member, 1 - self, "tcp", NULL);
    leave_together(3);
    expect_no_event(member);
    rig_mark("checked");
    rig_await("checked", 3);
}

/* Seen from host 0, the first address of host 1 is host 2's, which listens on the same port. */
static void another_member_answers_at_a_peers_address(void)
{
    use_hosts(3);
    add_bridge(1, "10.1.0.1/24");
    rig_shell(1, "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore");
    rig_shell(0, "ip address add 10.1.0.2/24 dev eth0");
    rig_shell(2, "ip address add 10.1.0.1/24 dev eth0");
    rig_found(3, meet_past_a_stranger);
}

static void firewall_admits_only_a_range_of_ports(void)
{
    rig_host_count = 3;
    drop_everywhere("tcp flags & (syn | ack) == syn tcp dport != 7100-7109");
    rig_set("port_range", "7100-7109");
    run_job(3, "tcp", "eth0");
}

static void hosts_have_only_ipv6(void)
{
    rig_host_count = 2;
    rig_set("port_range", "7100-7103");
    for (int host = 0; host < rig_host_count; host++)
        rig_shell(host, "ip -4 address flush eth0 && ip address add fd77::%d/64 dev eth0 nodad",
                  host + 1);
    run_job(2, "tcp", "eth0");
}

/* ---- The setting `interfaces` ---- */

static void keep_to_eth1(const char *setting)
{
    use_hosts(2);
    rig_add_network();
    drop_everywhere("iifname eth0");
    rig_set("interfaces", setting);
    run_job(2, "tcp", "eth1");
    for (int host = 0; host < rig_host_count; host++)
        rig_shell(host, "nft list table ip wall | grep -q 'packets 0 '");
}

static void interfaces_are_chosen_by_name(void)
{
    keep_to_eth1("eth1");
}

static void interfaces_are_chosen_by_subnet(void)
{
    keep_to_eth1("192.0.2.0/24,10.78.0.0/16");
}

static void try_bad_interfaces(void)
{
    static const char *const settings[][2] = {{"eth0,eth7", "eth7"},
                                              {"mlx5_99", "mlx5_99"},
                                              {"10.78.0.0/33", "10.78.0.0/33"},
                                              {"192.0.2.0/24", "leaves no interface"}};
    for (size_t index = 0; index < sizeof settings / sizeof *settings; index++) {
        convoy_member *member;
        rig_set("interfaces", settings[index][0]);
        EXPECT_STATUS(convoy_create(NULL, &member), CONVOY_ERR_ARGUMENT);
        EXPECT_PHRASES(convoy_last_error(), "`interfaces`", settings[index][1], "lo, eth0, eth1");
    }
}

static void unknown_interface_is_refused_with_those_that_exist(void)
{
    use_hosts(1);
    rig_add_network();
    rig_spawn(try_bad_interfaces);
}

/* ---- A path that stops ---- */

static void lose_the_path_between_1_and_2(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    convoy_id self = convoy_self(member);
    EXPECT_OK(checked_allreduce(world, SMALL));
    expect_commit(world, true, true, 0);
    rig_mark("running");
    rig_await("cut", 1);

    /* Member 0 hears from both, and so may succeed. */
    convoy_status status = checked_allreduce(world, SMALL);
    if (self > 0) {
        EXPECT_STATUS(status, CONVOY_ERR_UNREACHABLE);
        EXPECT_PHRASES(convoy_last_error(), "process-1.", "process-2.", "stopped carrying data");
    }
    if (self == 2) {
        convoy_verdict verdict;
        EXPECT_STATUS(convoy_commit(world, false, &verdict), CONVOY_ERR_EXPELLED);
    } else {
        expect_commit(world, status == CONVOY_OK, false, 1);
        EXPECT_EQUAL(convoy_id_of(world, 1), 1);
        EXPECT_OK(checked_allreduce(world, LARGE / 8));
    }
    leave_together(3);
}

static void data_stops_while_control_lives(void)
{
    use_hosts(3);
    rig_notice_silence();
    rig_found(3, lose_the_path_between_1_and_2);
    rig_await("running", 3);
    drop_on(1, "ip saddr 10.77.0.3 " DATA);
    drop_on(2, "ip saddr 10.77.0.2 " DATA);
    rig_mark("cut");
}

/* ---- Outages that pass ---- */

static void send_in_the_outage(convoy_member *member)
{
    convoy_id peer = 1 - convoy_self(member);
    rig_await("out", 1);
    expect_route(member, peer, "tcp", "eth0");
    expect_no_event(member);
    leave_together(2);
}

/* Longer than any one attempt lasts. */
static void data_is_out_while_the_link_opens(void)
{
    use_hosts(2);
    rig_set("peer_timeout", "8s");
    rig_found(2, send_in_the_outage);
    drop_everywhere(DATA);
    rig_mark("out");
    rig_sleep_ms(5000);
    for (int host = 0; host < rig_host_count; host++)
        rig_shell(host, "nft delete table ip wall");
}

/* Host 0 has no route for the moment, so its attempts fail at once. */
static void cable_is_out_while_the_link_opens(void)
{
    use_hosts(2);
    rig_found(2, send_in_the_outage);
    rig_shell(0, "ip link set eth0 down");
    rig_mark("out");
    rig_sleep_ms(500);
    rig_shell(0, "ip link set eth0 up");
}

/* The link's first packet cuts off its host, control included. TCP then tries again after 7 s, and
 * next some seconds after the outage has ended. That is no reason to settle for eth1. */
static void network_goes_out_while_the_link_opens(void)
{
    use_hosts(2);
    rig_add_network();
    rig_set("peer_timeout", "20s");
    rig_found(2, send_in_the_outage);
    for (int host = 0; host < rig_host_count; host++)
        rig_shell(host, "nft 'add table ip wall; "
                        "add set ip wall out { type inet_proto; flags dynamic; }; "
                        "add chain ip wall in { type filter hook input priority 0; }; "
                        "add rule ip wall in " DATA " add @out { meta l4proto }; "
                        "add rule ip wall in meta l4proto @out drop'");
    rig_mark("out");
    rig_sleep_ms(7700);
    for (int host = 0; host < rig_host_count; host++)
        rig_shell(host, "nft delete table ip wall");
}

/* ---- Shared memory ---- */

static void limit_shared_memory(int system_v_pages, const char *mount_options)
{
    rig_set("paths", NULL);
    rig_shell(RIG_NO_HOST, "echo %d >/proc/sys/kernel/shmall && mount -o remount,%s /dev/shm",
              system_v_pages, mount_options);
}

static void fall_back_from_shared_memory(void)
{
    expected.phrases[0] = "shm: ";
    expected.phrases[1] = "/dev/shm";
    run_job(3, "tcp", "lo");
}

static void shared_memory_is_forbidden(void)
{
    limit_shared_memory(0, "ro");
    fall_back_from_shared_memory();
}

static void shared_memory_is_tiny(void)
{
    limit_shared_memory(16, "size=64k");
    fall_back_from_shared_memory();
}

/* As in a container with the default limits. */
static void tiny_dev_shm_alone_costs_nothing(void)
{
    limit_shared_memory(1 << 20, "size=4k");
    run_job(3, "shm", NULL);
}

static void dev_shm_serves_where_system_v_is_forbidden(void)
{
    limit_shared_memory(0, "size=64m");
    run_job(3, "shm", NULL);
}

/* A link that is granted must not fault when it is used. */
static void use_any_path(convoy_member *member)
{
    for (int round = 0; round < 3; round++)
        EXPECT_OK(checked_allreduce(convoy_world(member), LARGE));
    for (convoy_id peer = 0; peer < 4; peer++) {
        const char *path = convoy_path_to(member, peer);
        rig_mark(path ? path : "none");
    }
    leave_together(4);
}

/* Room for four of the six links. */
static void shared_memory_runs_out(void)
{
    limit_shared_memory(0, "size=4500k");
    rig_found(4, use_any_path);
    rig_finish();
    EXPECT(rig_marks("shm") > 0 && rig_marks("tcp") > 0);
}

/* ---- Reports ---- */

static void talk_in_pairs(convoy_member *member)
{
    convoy_id self = convoy_self(member), size = (convoy_id)convoy_size(convoy_world(member));
    for (convoy_id peer = 0; peer < size; peer++)
        EXPECT(peer == self || convoy_path_to(member, peer) == NULL);
    rig_mark("looked");
    rig_await("looked", (int)size);
    exchange_with(member, self ^ 1);
    leave_together((int)size);
    for (convoy_id peer = 0; peer < size; peer++)
        EXPECT(peer / 2 == self / 2 || convoy_path_to(member, peer) == NULL);
}

static void paths_open_on_demand(void)
{
    rig_found(6, talk_in_pairs);
}

/* Members 0 and 2 share a host. */
static void report_paths(convoy_member *member)
{
    convoy_path_info info;
    if (convoy_self(member) == 0) {
        EXPECT_OK(convoy_path_report(member, 0, &info));
        EXPECT(strcmp(info.path, "self") == 0 && !info.passed_over[0]);
        EXPECT_OK(convoy_path_report(member, 2, &info));
        EXPECT(strcmp(info.path, "shm") == 0 && !info.passed_over[0]);
        EXPECT(strcmp(info.transport, "sysv") == 0 || strcmp(info.transport, "posix") == 0);
        EXPECT_OK(convoy_path_report(member, 1, &info));
        EXPECT(strcmp(info.path, "tcp") == 0 && strcmp(info.transport, "tcp") == 0);
        EXPECT(strcmp(info.device, "eth0") == 0);
        EXPECT_PHRASES(info.passed_over, "shm: the peer is on another host",
                       "rdma: it is not in the setting `paths`", "convoy_init_mpi");
        EXPECT(strcmp(convoy_path_to(member, 1), "tcp") == 0);
        EXPECT_STATUS(convoy_path_report(member, 1, NULL), CONVOY_ERR_ARGUMENT);
    }
    leave_together(3);
}

static void report_tells_path_transport_device_and_reasons(void)
{
    rig_host_count = 2;
    rig_set("paths", "shm,mpi,tcp");
    rig_found(3, report_paths);
}

const rig_case network_cases[] = {
    RIG_CASE(data_stops_while_control_lives, RIG_HOSTS),
    RIG_CASE(data_is_out_while_the_link_opens, RIG_HOSTS),
    RIG_CASE(cable_is_out_while_the_link_opens, RIG_HOSTS),
    RIG_CASE(network_goes_out_while_the_link_opens, RIG_HOSTS),
    RIG_CASE(firewall_drops_data_on_every_interface, RIG_HOSTS),
    RIG_CASE(large_packets_vanish, RIG_HOSTS),
    RIG_CASE(firewall_drops_data_on_the_first_interface, RIG_HOSTS),
    RIG_CASE(large_packets_vanish_on_the_first_interface, RIG_HOSTS),
    RIG_CASE(first_interface_is_dead, RIG_HOSTS),
    RIG_CASE(first_interface_is_down_on_one_host, RIG_HOSTS),
    RIG_CASE(every_host_has_the_same_bridge, RIG_HOSTS),
    RIG_CASE(another_member_answers_at_a_peers_address, RIG_HOSTS),
    RIG_CASE(firewall_admits_only_a_range_of_ports, RIG_HOSTS),
    RIG_CASE(hosts_have_only_ipv6, RIG_HOSTS),
    RIG_CASE(interfaces_are_chosen_by_name, RIG_HOSTS),
    RIG_CASE(interfaces_are_chosen_by_subnet, RIG_HOSTS),
    RIG_CASE(unknown_interface_is_refused_with_those_that_exist, RIG_HOSTS),
    RIG_CASE(shared_memory_is_forbidden, RIG_SHM),
    RIG_CASE(shared_memory_is_tiny, RIG_SHM),
    RIG_CASE(tiny_dev_shm_alone_costs_nothing, RIG_SHM),
    RIG_CASE(dev_shm_serves_where_system_v_is_forbidden, RIG_SHM),
    RIG_CASE(shared_memory_runs_out, RIG_SHM),
    RIG_CASE(paths_open_on_demand, RIG_SHM | RIG_HOSTS),
    RIG_CASE(report_tells_path_transport_device_and_reasons, RIG_HOSTS),
    {0},
};
