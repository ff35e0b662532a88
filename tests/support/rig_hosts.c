/* Makes hosts out of namespaces, joins them by a bridge, and cuts the links between them. */
#include "rig.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

/* ARP passes, or else senders would get errors instead of silence. */
#define IP "ether type != arp"

int rig_host_count = 3;

/* A host's first process, which only keeps its namespaces alive. */
static pid_t keepers[RIG_MAX_HOSTS];
static unsigned rejecting;

const char *rig_host_address(int host)
{
    static char addresses[RIG_MAX_HOSTS][24];
    (void)snprintf(addresses[host], sizeof addresses[host], "10.77.0.%d", host + 1);
    return addresses[host];
}

static void enter_namespace(pid_t owner, const char *kind)
{
    char path[64];
    (void)snprintf(path, sizeof path, "/proc/%d/ns/%s", (int)owner, kind);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    EXPECT(descriptor >= 0 && setns(descriptor, 0) == 0);
    close(descriptor);
}

/* A namespace of process ids applies to later children, so the parent goes back to its own. */
static pid_t fork_and_restore(void)
{
    pid_t pid = fork();
    EXPECT(pid >= 0);
    if (pid > 0)
        enter_namespace(getpid(), "pid");
    return pid;
}

static _Noreturn void keep_host(const char *name)
{
    EXPECT(unshare(CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWNS) == 0);
    EXPECT(sethostname(name, strlen(name)) == 0);
    EXPECT(mount("proc", "/proc", "proc", 0, NULL) == 0);
    EXPECT(mount("sysfs", "/sys", "sysfs", 0, NULL) == 0); /* UCX finds its devices here */
    EXPECT(mount("tmpfs", "/dev/shm", "tmpfs", 0, NULL) == 0);
    rig_mark(name);
    for (;;)
        pause();
}

/* Network N is bridgeN, each host's ethN, and the subnet 10.(77 + N).0.0/24. */
static void plug_in(int host, int network)
{
    static bool bridge_made[2];
    if (!bridge_made[network])
        rig_shell(RIG_NO_HOST, "ip link add bridge%d up type bridge", network);
    bridge_made[network] = true;

    int port = network * RIG_MAX_HOSTS + host;
    rig_shell(RIG_NO_HOST,
              "ip link add port%d up master bridge%d type veth peer name eth%d netns %d", port,
              network, network, (int)keepers[host]);
    /* A link runs, and its bridge port forwards, only a moment after it is set up. */
    rig_shell(host,
              "link=eth%d && ip link set lo up && ip address add 10.%d.0.%d/24 dev $link && "
              "ip link set $link up && "
              "until ip link show $link | grep -q 'state UP'; do sleep 0.01; done",
              network, 77 + network, host + 1);
    rig_shell(RIG_NO_HOST,
              "until bridge link show dev port%d | grep -q forwarding; do sleep 0.01; done", port);
}

static void make_host(int host)
{
    static char names[RIG_MAX_HOSTS][24];
    (void)snprintf(names[host], sizeof names[host], "host%d", host);
    EXPECT(unshare(CLONE_NEWPID) == 0);
    keepers[host] = fork_and_restore();
    if (keepers[host] == 0)
        keep_host(names[host]);
    rig_await(names[host], 1);
    plug_in(host, 0);
}

void rig_add_network(void)
{
    for (int host = 0; host < rig_host_count; host++) {
        if (keepers[host] == 0)
            make_host(host);
        plug_in(host, 1);
    }
}

pid_t rig_fork_on(int host)
{
    if (host == RIG_NO_HOST)
        return fork_and_restore();
    EXPECT(host < RIG_MAX_HOSTS);
    if (keepers[host] == 0)
        make_host(host);
    enter_namespace(keepers[host], "pid");
    pid_t pid = fork_and_restore();
    if (pid == 0) {
        enter_namespace(keepers[host], "net");
        enter_namespace(keepers[host], "uts");
        enter_namespace(keepers[host], "ipc");
        enter_namespace(keepers[host], "mnt"); /* last, because it replaces /proc */
    }
    return pid;
}

void rig_shell(int host, const char *format, ...)
{
    char command[1024];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    EXPECT(length < (int)sizeof command);

    pid_t pid = rig_fork_on(host);
    if (pid == 0) {
        execl("/bin/sh", "sh", "-c", command, (char *)NULL);
        _exit(127);
    }
    int status = 0;
    EXPECT(waitpid(pid, &status, 0) == pid);
    if (status != 0)
        rig_fail("command failed: %s", command);
}

void rig_filter(int host, const char *rule)
{
    rig_shell(host,
              "nft 'add table inet wall; "
              "add chain inet wall in { type filter hook input priority 0; }; "
              "add rule inet wall in %s'",
              rule);
}

/* As the elements of a set of nftables. */
typedef struct {
    char text[RIG_MAX_HOSTS * 32];
} elements;

static elements list_hosts(unsigned hosts, bool by_address)
{
    elements list = {""};
    for (int host = 0; host < RIG_MAX_HOSTS; host++) {
        size_t used = strlen(list.text);
        if (hosts >> host & 1 && by_address)
            (void)snprintf(list.text + used, sizeof list - used, "%s, ", rig_host_address(host));
        else if (hosts >> host & 1)
            (void)snprintf(list.text + used, sizeof list - used, "port%d, ", host);
    }
    return list;
}

#define CUT                       \
    "nft 'add table bridge cut; " \
    "add chain bridge cut links { type filter hook forward priority 0; }; "

void rig_partition_after(uint64_t bytes, unsigned some, unsigned others)
{
    elements left = list_hosts(some, false), right = list_hosts(others, false);
    rig_shell(RIG_NO_HOST,
              CUT
              "add quota bridge cut spent { over %" PRIu64 " bytes }; "
              "add rule bridge cut links iifname { %s} oifname { %s} " IP " quota name spent drop; "
              "add rule bridge cut links iifname { %s} oifname { %s} " IP " quota name spent drop'",
              bytes, left.text, right.text, right.text, left.text);
}

void rig_partition(unsigned some, unsigned others)
{
    rig_partition_after(0, some, others);
}

void rig_lose(unsigned from, unsigned to)
{
    rig_shell(RIG_NO_HOST, CUT "add rule bridge cut links iifname { %s} oifname { %s} " IP " drop'",
              list_hosts(from, false).text, list_hosts(to, false).text);
}

/* The hosts get their rules one by one, behind a cut. Otherwise two would for a moment have only
 * their own link reset, and a third could help to remove the junior. */
void rig_reject(unsigned some, unsigned others)
{
    rig_partition(some, others);
    rejecting = some | others;
    for (int host = 0; host < RIG_MAX_HOSTS; host++) {
        char rule[sizeof(elements) + 64];
        (void)snprintf(rule, sizeof rule,
                       "ip saddr { %s} tcp flags & rst == 0 reject with tcp reset",
                       list_hosts(some >> host & 1 ? others : some, true).text);
        if (rejecting >> host & 1)
            rig_filter(host, rule);
    }
    rig_shell(RIG_NO_HOST, "nft delete table bridge cut");
}

void rig_heal(void)
{
    if (!rejecting)
        rig_shell(RIG_NO_HOST, "nft delete table bridge cut");
    for (int host = 0; host < RIG_MAX_HOSTS; host++)
        if (rejecting >> host & 1)
            rig_shell(host, "nft delete table inet wall");
    rejecting = 0;
}

void rig_outage(unsigned hosts, uint64_t milliseconds)
{
    rig_shell(RIG_NO_HOST,
              CUT "add set bridge cut down { type ifname; timeout %" PRIu64 "ms; }; "
                  "add element bridge cut down { %s}; "
                  "add rule bridge cut links iifname @down " IP " drop; "
                  "add rule bridge cut links oifname @down " IP " drop'",
              milliseconds, list_hosts(hosts, false).text);
    rig_sleep_ms(milliseconds);
    rig_heal();
}
