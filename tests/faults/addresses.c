/* Addresses as sites really have them: each works, or both ends say why UCX cannot use it. */
#include "faults.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>

/* What the roles below expect. */
static const char *device, *cause;

static void on_both_hosts(const char *commands)
{
    rig_host_count = 2;
    for (int host = 0; host < rig_host_count; host++)
        rig_shell(host, "set -e; n=%d; %s", host + 1, commands);
}

static void meet(convoy_member *member)
{
    expect_route(member, 1 - convoy_self(member), "tcp", device);
    expect_warnings(0);
}

static void expect_to_meet_on(const char *interface)
{
    device = interface;
    rig_prepare = keep_log;
    rig_found(2, meet);
    rig_finish();
}

static void be_told(convoy_member *member)
{
    EXPECT_STATUS(checked_allreduce(convoy_world(member), SMALL), CONVOY_ERR_UNREACHABLE);
    EXPECT_PHRASES(convoy_last_error(), "is alive", "tcp on ", cause);
    EXPECT_PHRASES(expect_warnings(1), "is alive", cause);
    expect_no_event(member);
    rig_mark("told");
    rig_await("told", 2);
}

static void expect_both_to_be_told(const char *words)
{
    cause = words;
    rig_prepare = rig_prepare ? rig_prepare : keep_log;
    rig_found(2, be_told);
    rig_finish();
}

/* ---- Families ---- */

static void only_one_host_has_ipv4_too(void)
{
    on_both_hosts("ip address add fd77::$n/64 dev eth0 nodad");
    rig_shell(1, "ip -4 address flush eth0");
    expect_to_meet_on("eth0");
}

/* Each host has a bridge for containers, of which the other has no subnet. */
static void hosts_have_ipv4_only_for_containers(void)
{
    on_both_hosts("ip -4 address flush eth0; ip address add fd77::$n/64 dev eth0 nodad; "
                  "ip link add docker0 up type bridge; ip address add 172.1$n.0.1/16 dev docker0");
    expect_to_meet_on("eth0");
}

static void meet_over_ipv6(convoy_member *member)
{
    EXPECT_PHRASES(expect_route(member, 1 - convoy_self(member), "tcp", "eth0").passed_over,
                   "nothing arrives");
}

static void ipv6_serves_where_ipv4_is_dropped(void)
{
    on_both_hosts("ip address add fd77::$n/64 dev eth0 nodad; nft 'add table ip wall; "
                  "add chain ip wall in { type filter hook input priority 0; }; "
                  "add rule ip wall in iifname eth0 drop'");
    rig_found(2, meet_over_ipv6);
}

/* ---- Many interfaces ---- */

/* More than the library keeps track of. The kernel lists them before the card, which is younger. */
static void bridges_and_idle_interfaces_come_before_the_card(void)
{
    on_both_hosts(
        "for b in $(seq 17 30); do echo \"link add br$b up type bridge\n"
        "link add in$b up master br$b type veth peer name out$b\nlink set out$b up\n"
        "address add 172.$b.0.1/16 dev br$b\n"
        "link add idle$b up type veth peer name off$b\naddress add 10.$b.$n.9/24 dev idle$b\"; "
        "done | ip -batch -; "
        "for a in $(seq 1 250); do echo address add 172.31.$a.1/24 dev br30; done | ip -batch -");
    rig_add_network();
    on_both_hosts("ip link set eth0 down");
    expect_to_meet_on("eth1");
}

static void card_has_many_addresses_before_the_next_card(void)
{
    on_both_hosts("ip -4 address flush eth0; "
                  "for a in $(seq 1 20); do ip address add 10.9$n.$a.1/24 dev eth0; done");
    rig_add_network();
    expect_to_meet_on("eth1");
}

/* ---- Addresses that UCX does not listen on ---- */

#define PUT_ANOTHER_FIRST                                               \
    "ip -4 address flush eth0; ip address add 10.9$n.0.1/24 dev eth0; " \
    "ip address add 10.77.0.$n/24 dev eth0"

static void only_second_addresses_reach_each_other(void)
{
    on_both_hosts(PUT_ANOTHER_FIRST);
    rig_set("peer_timeout", "3s");
    expect_both_to_be_told("first address");
}

static void one_host_has_only_an_alias(void)
{
    rig_host_count = 2;
    rig_shell(1, "ip -4 address flush eth0 && ip address add 10.77.0.2/24 dev eth0 label eth0:1");
    expect_both_to_be_told("first address");
}

static void addresses_are_routed_to_loopback(void)
{
    on_both_hosts("ip -4 address flush eth0; ip address add 10.77.0.$n/32 dev lo; "
                  "ip route add 10.77.0.0/24 dev eth0 src 10.77.0.$n");
    expect_both_to_be_told("first address");
}

static void cards_serve_beside_routed_addresses(void)
{
    on_both_hosts("ip address add 10.50.0.$n/32 dev lo; "
                  "ip route add 10.50.0.0/24 dev eth0 src 10.50.0.$n; "
                  "ip route replace 10.77.0.0/24 dev eth0 src 10.50.0.$n");
    expect_to_meet_on("eth0");
}

/* ---- Subnets ---- */

static void subnet_holds_only_second_addresses(void)
{
    on_both_hosts("ip address add 10.78.0.$n/24 dev eth0; nft 'add table ip wall; "
                  "add chain ip wall in { type filter hook input priority 0; }; "
                  "add rule ip wall in ip daddr 10.77.0.0/24 counter'");
    rig_set("interfaces", "10.78.0.0/24");
    expect_both_to_be_told("first address");
    on_both_hosts("nft list table ip wall | grep -q 'packets 0 '");
}

static void lift_the_setting_on_host_1(void)
{
    if (rig_self->host == 1)
        rig_set("interfaces", NULL);
    keep_log();
}

static void peer_without_the_setting_listens_outside_the_subnet(void)
{
    rig_host_count = 2;
    rig_shell(0, "ip -4 address flush eth0 && ip address add 10.78.0.1/24 dev eth0 && "
                 "ip address add 10.77.0.1/24 dev eth0");
    rig_shell(1, "ip address add 10.78.0.2/24 dev eth0");
    rig_prepare = lift_the_setting_on_host_1;
    rig_set("interfaces", "10.78.0.0/24");
    expect_both_to_be_told("first address");
}

/* ---- Link-local addresses ---- */

static void hosts_have_only_scoped_ipv6(void)
{
    on_both_hosts("ip address flush eth0; ip address add fe80::$n/64 dev eth0 nodad");
    expect_both_to_be_told("link-local");
}

/* Which of the two depends on UCX's version. */
static void meet_or_be_told(convoy_member *member)
{
    convoy_path_info info;
    if (convoy_path_report(member, 1 - convoy_self(member), &info) == CONVOY_OK)
        meet(member);
    else
        be_told(member);
}

static void hosts_have_only_link_local_ipv4(void)
{
    on_both_hosts("ip -4 address flush eth0; ip address add 169.254.7.$n/16 dev eth0");
    cause = "link-local";
    rig_prepare = keep_log;
    rig_found(2, meet_or_be_told);
}

/* ---- What makes a host ---- */

static bool hosts_are_clones;

/* Hosts share this kernel's boot id anyway. The library calls this in place of the C library's. */
__attribute__((visibility("default"))) int fstat(int fd, struct stat *buf)
{
    struct statfs system;
    int result = fstatat(fd, "", buf, AT_EMPTY_PATH);
    if (result == 0 && hosts_are_clones && fstatfs(fd, &system) == 0 &&
        system.f_type == NSFS_MAGIC) {
        buf->st_ino = 1;
        rig_mark("cloned");
    }
    return result;
}

static void exchange_with_all(convoy_member *member)
{
    convoy_id self = convoy_self(member);
    for (convoy_id peer = 0; peer < 4; peer++)
        if (peer != self)
            exchange_with(member, peer);
    EXPECT_OK(checked_allreduce(convoy_world(member), LARGE));
    expect_warnings(0);
}

static void hosts_come_from_one_snapshot(void)
{
    rig_host_count = 2;
    hosts_are_clones = true;
    rig_prepare = keep_log;
    rig_found(4, exchange_with_all);
    EXPECT(rig_marks("cloned") > 0);
}

static void greet_the_other(convoy_member *member)
{
    WAIT_UNTIL(rig_started() == 2 && rig_at(1 - rig_self->number)->inside);
    convoy_id other = rig_at(1 - rig_self->number)->id;
    char name[CONVOY_MAX_NAME];
    WAIT_UNTIL(convoy_name_of(member, other, name) == CONVOY_OK);
    exchange_with(member, other);
}

/* The rig's own founder would listen on just one address. */
static void create_and_greet(void)
{
    convoy_member *member;
    EXPECT_OK(convoy_create(NULL, &member));
    rig_self->id = convoy_self(member);
    rig_self->inside = true;
    greet_the_other(member);
    EXPECT_OK(convoy_leave(member));
}

static void start_two_around(const char *change)
{
    rig_host_count = 1;
    rig_set("listen", "0.0.0.0:7100");
    rig_set("secret", "shared");
    const rig_process *first = rig_spawn(create_and_greet);
    WAIT_UNTIL(first->inside);
    rig_shell(0, "%s", change);
    rig_set("listen", "0.0.0.0");
    rig_join("127.0.0.1:7100", greet_the_other);
}

static void address_comes_between_two_starts(void)
{
    start_two_around("ip address add 10.50.0.1/24 dev eth0");
}

static void address_goes_between_two_starts(void)
{
    start_two_around("ip address flush eth0");
}

const rig_case address_cases[] = {
    RIG_CASE(only_second_addresses_reach_each_other, RIG_HOSTS),
    RIG_CASE(only_one_host_has_ipv4_too, RIG_HOSTS),
    RIG_CASE(hosts_have_ipv4_only_for_containers, RIG_HOSTS),
    RIG_CASE(ipv6_serves_where_ipv4_is_dropped, RIG_HOSTS),
    RIG_CASE(bridges_and_idle_interfaces_come_before_the_card, RIG_HOSTS),
    RIG_CASE(card_has_many_addresses_before_the_next_card, RIG_HOSTS),
    RIG_CASE(one_host_has_only_an_alias, RIG_HOSTS),
    RIG_CASE(addresses_are_routed_to_loopback, RIG_HOSTS),
    RIG_CASE(cards_serve_beside_routed_addresses, RIG_HOSTS),
    RIG_CASE(subnet_holds_only_second_addresses, RIG_HOSTS),
    RIG_CASE(peer_without_the_setting_listens_outside_the_subnet, RIG_HOSTS),
    RIG_CASE(hosts_have_only_scoped_ipv6, RIG_HOSTS),
    RIG_CASE(hosts_have_only_link_local_ipv4, RIG_HOSTS),
    RIG_CASE(hosts_come_from_one_snapshot, RIG_HOSTS),
    RIG_CASE(address_comes_between_two_starts, RIG_HOSTS),
    RIG_CASE(address_goes_between_two_starts, RIG_HOSTS),
    {0},
};
