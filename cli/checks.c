/* The doctor's checks of this host.
 *
 * Each runs in a child process under a deadline. A broken driver or name server may crash or hang
 * whoever asks it, and that too is a finding. */
#include "doctor.h"

#include "topo/topo.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

/* Enough for a host's 16 members to have a window towards each other. */
#define SHARED_MEMORY_WANTED (256 * MIB)
#define LOCKED_MEMORY_WANTED (256 * MIB)

enum { DESCRIPTORS_WANTED = 4096 };

static void check_version(struct findings *findings)
{
    findings_add(findings, LEVEL_OK, "convoy", NULL, "Convoy %s, protocol %d", CONVOY_VERSION,
                 PROTOCOL_VERSION);
}

/* The library cannot warn of a misspelt variable, since it never looks for one. */
static void check_variable(struct findings *findings, convoy_config *config, const char *entry)
{
    char key[64] = "";
    const char *name = entry + strlen("CONVOY_");
    size_t length = strcspn(name, "=");
    for (size_t i = 0; i < length && i + 1 < sizeof key; i++)
        key[i] = (char)tolower((unsigned char)name[i]);
    if (!name[length] || !name[length + 1] ||
        convoy_config_set(config, key, name + length + 1) == CONVOY_OK)
        return;
    if (strstr(convoy_last_error(), "argument `key`") == convoy_last_error())
        findings_add(findings, LEVEL_NOTE, "settings", "Check its spelling.",
                     "CONVOY_%.*s is no setting, and has no effect", (int)length, name);
}

static void check_settings(struct findings *findings)
{
    struct settings settings;
    convoy_config *config;
    char ucx[512] = "";
    if (settings_load(&settings, NULL) != CONVOY_OK)
        findings_add(findings, LEVEL_ERROR, "settings", "Correct the variable, or unset it.", "%s",
                     convoy_last_error());
    if (convoy_config_create(&config) != CONVOY_OK)
        return;
    for (char **entry = environ; *entry; entry++) {
        if (strncmp(*entry, "CONVOY_", strlen("CONVOY_")) == 0)
            check_variable(findings, config, *entry);
        else if (strncmp(*entry, "UCX_", strlen("UCX_")) == 0)
            text_append(ucx, sizeof ucx, "%s%s", ucx[0] ? ", " : "", *entry);
    }
    convoy_config_free(config);
    if (ucx[0])
        findings_add(findings, LEVEL_NOTE, "settings",
                     "If a path fails or is slow, try without them.",
                     "UCX's variables win over Convoy's tuning: %s", ucx);
}

static void check_interfaces(struct findings *findings, const struct interfaces *interfaces)
{
    char list[768] = "";
    for (int i = 0; i < interfaces->count; i++) {
        const struct interface *one = &interfaces->items[i];
        if (one->rank >= RANK_SCOPED || !one->allowed)
            continue;
        text_append(list, sizeof list, "%s%s %s/%d", list[0] ? ", " : "", one->name,
                    ip_format(&one->address).text, one->prefix);
    }
    if (list[0])
        findings_add(findings, LEVEL_OK, "interfaces", NULL, "%s", list);
    else
        findings_add(findings, LEVEL_NOTE, "interfaces",
                     "For a job on several hosts, bring up an interface; see also "
                     "CONVOY_INTERFACES.",
                     "only loopback is there to use");
}

static void check_port(struct findings *findings, const struct fabric_port *port)
{
    const char *remedy =
        strcmp(port->state, "INIT") == 0
            ? "The link is up, but no subnet manager has configured it: start one (opensm)."
            : "Check its cable and switch port. If it is unused on purpose, ignore this; Convoy "
              "passes it over.";
    if (!port->active)
        findings_add(findings, LEVEL_WARNING, "rdma", remedy, "port %s (%s) is %s", port->name,
                     port->link_layer, port->state);
    else if (port->efa && !transport_has_srd())
        findings_add(findings, LEVEL_WARNING, "rdma",
                     "Use UCX 1.20 or later built with EFA, or an Open MPI with libfabric and "
                     "convoy_init_mpi.",
                     "port %s is EFA, which this UCX cannot drive", port->name);
    else
        findings_add(findings, LEVEL_OK, "rdma", NULL, "port %s (%s%s%s) is ACTIVE", port->name,
                     port->efa ? "EFA" : port->link_layer, port->interface[0] ? ", " : "",
                     port->interface);
}

/* With a bad setting, no path is worth trying. `findings` may be NULL. */
static struct fabric_plan plan_paths(struct fabric *fabric, struct interfaces *interfaces,
                                     struct findings *findings)
{
    struct settings settings;
    struct fabric_plan plan;
    bool loaded = settings_load(&settings, NULL) == CONVOY_OK;
    fabric_scan(fabric, FABRIC_SYSFS);
    interfaces_scan(interfaces, settings.interfaces);
    if (fabric_plan(&plan, &settings, fabric, interfaces,
                    &(struct fabric_software){.ucx_has_srd = transport_has_srd()}) == CONVOY_OK)
        return loaded ? plan : (struct fabric_plan){0};
    if (findings)
        findings_add(findings, LEVEL_ERROR, "settings", "Correct CONVOY_INTERFACES, or unset it.",
                     "%s", convoy_last_error());
    return (struct fabric_plan){0};
}

static void check_devices(struct findings *findings)
{
    struct fabric fabric;
    struct interfaces interfaces;
    plan_paths(&fabric, &interfaces, findings);
    check_interfaces(findings, &interfaces);
    for (int i = 0; i < fabric.count; i++)
        check_port(findings, &fabric.ports[i]);
    if (fabric.count == 0)
        findings_add(findings, LEVEL_OK, "rdma", NULL, "no device; hosts will use TCP");
    else if (access("/dev/infiniband", X_OK) != 0)
        findings_add(findings, LEVEL_WARNING, "rdma",
                     "Load the module ib_uverbs. Give a container the devices under "
                     "/dev/infiniband.",
                     "there are RDMA ports, but /dev/infiniband: %s", text_errno(errno));
}

static void check_limits(struct findings *findings)
{
    struct fabric fabric;
    struct rlimit locked = {0}, files = {0};
    size_t before = findings->count;
    fabric_scan(&fabric, FABRIC_SYSFS);
    getrlimit(RLIMIT_MEMLOCK, &locked);
    getrlimit(RLIMIT_NOFILE, &files);
    struct words memory = locked.rlim_cur == RLIM_INFINITY ? (struct words){"unlimited"}
                                                           : format_bytes((double)locked.rlim_cur);
    if (fabric.count > 0 && locked.rlim_cur < LOCKED_MEMORY_WANTED)
        findings_add(findings, LEVEL_WARNING, "limits",
                     "Set `ulimit -l unlimited` where ranks start: in limits.conf, in the "
                     "scheduler's daemon, or with docker's --ulimit memlock=-1.",
                     "locked memory is limited to %s, too little for RDMA", memory.text);
    if (files.rlim_cur < DESCRIPTORS_WANTED)
        findings_add(findings, LEVEL_NOTE, "limits",
                     "For a job of hundreds of members, raise `ulimit -n`.",
                     "open files are limited to %ju, and each peer over TCP takes a few",
                     (uintmax_t)files.rlim_cur);
    if (findings->count == before)
        findings_add(findings, LEVEL_OK, "limits", NULL, "locked memory %s, open files %ju",
                     memory.text, (uintmax_t)files.rlim_cur);
}

static void check_placement(struct findings *findings)
{
    cpu_set_t processors = {0};
    struct fabric fabric;
    struct interfaces interfaces;
    convoy_placement placement = {0};
    char text[256];
    sched_getaffinity(0, sizeof processors, &processors);
    text_format(text, sizeof text, "this process may run on %s",
                format_count((size_t)CPU_COUNT(&processors), "processor").text);
    if (process_quota() > 0)
        text_append(text, sizeof text, ", with a quota of %d", process_quota());
    struct fabric_plan plan = plan_paths(&fabric, &interfaces, NULL);
    if (topo_place(NULL, &(struct locals){&processors, 1, 0}, &plan, &placement) != CONVOY_OK) {
        findings_add(findings, LEVEL_NOTE, "placement", "See what lstopo says.", "%s",
                     convoy_last_error());
        return;
    }
    if (placement.gpu >= 0)
        text_append(text, sizeof text, "; the nearest GPU is %d (%s)", placement.gpu,
                    placement.gpu_bus_id);
    if (placement.nic[0])
        text_append(text, sizeof text, "; the nearest RDMA port is %s", placement.nic);
    findings_add(findings, LEVEL_OK, "placement", NULL, "%s", text);
}

static void check_shared_memory(struct findings *findings)
{
    static const char remedy[] = "If the path shm fails, or MPI does: mount a larger one (docker's "
                                 "--shm-size; in Kubernetes, an emptyDir of medium Memory).";
    struct statvfs space;
    if (access("/dev/shm", W_OK) != 0 || statvfs("/dev/shm", &space) != 0) {
        findings_add(findings, LEVEL_NOTE, "shm", remedy, "/dev/shm: %s", text_errno(errno));
        return;
    }
    double available = (double)space.f_bavail * (double)space.f_frsize;
    bool small = space.f_blocks > 0 && available < (double)SHARED_MEMORY_WANTED;
    findings_add(findings, small ? LEVEL_NOTE : LEVEL_OK, "shm", small ? remedy : NULL,
                 "/dev/shm has %s%s free", small ? "only " : "", format_bytes(available).text);
}

static void check_host_name(struct findings *findings)
{
    static const char remedy[] = "Convoy's members exchange numbers, and do not mind. Use a number "
                                 "in CONVOY_LISTEN and in addresses, or mend /etc/hosts.";
    char name[HOST_SIZE] = "";
    const char *error = "";
    union endpoint endpoints[MAX_ENDPOINTS];
    gethostname(name, sizeof name - 1);
    if (net_resolve(name, 0, endpoints, &error) == 0)
        findings_add(findings, LEVEL_NOTE, "name", remedy, "this host's name does not resolve: %s",
                     error);
    else if (net_is_loopback(&endpoints[0]))
        findings_add(findings, LEVEL_NOTE, "name", remedy, "this host's name resolves to loopback");
    else
        findings_add(findings, LEVEL_OK, "name", NULL, "%s resolves", name);
}

/* Two members in this process. Its end disposes of them. */
static convoy_status try_path(enum path path, convoy_path_info *info)
{
    char secret[SECRET_TEXT_SIZE];
    convoy_member *first, *second;
    struct settings own;
    (void)settings_load(&own, NULL);
    convoy_status status = prepare_own_job(secret);
    setenv("CONVOY_SECRET", secret, true);
    setenv("CONVOY_PATHS", path_names[path], true);
    unsetenv("CONVOY_PEER_TIMEOUT");
    unsetenv("CONVOY_LISTEN");
    if (status == CONVOY_OK)
        status = convoy_create(NULL, &first);
    if (status == CONVOY_OK)
        status = convoy_join(convoy_address(first), NULL, &second);
    if (status != CONVOY_OK)
        return status;
    /* Naming a path also accepts its risks, which the user's jobs would not. */
    first->settings.paths_given = second->settings.paths_given = own.paths_given;
    return convoy_path_report(second, convoy_self(first), info);
}

static void check_path(struct findings *findings, enum path path, enum level gravity,
                       const char *remedy)
{
    struct fabric fabric;
    struct interfaces interfaces;
    convoy_path_info info;
    if (!(plan_paths(&fabric, &interfaces, NULL).paths >> path & 1))
        return;
    if (try_path(path, &info) == CONVOY_OK) {
        findings_add(findings, LEVEL_OK, "path", NULL, "%s carries data within this host (%s%s%s)",
                     path_names[path], info.transport, info.device[0] ? " on " : "", info.device);
        return;
    }
    /* The members' names would keep the same finding of several hosts apart. */
    const char *error = convoy_last_error(), *cause = strstr(error, "): ");
    findings_add(findings, gravity, "path", remedy, "%s fails within this host: %s",
                 path_names[path], cause ? cause + 3 : error);
}

static void check_shm_path(struct findings *findings)
{
    check_path(findings, PATH_SHM, LEVEL_WARNING,
               "Allow System V or POSIX shared memory: see kernel.shmmax, kernel.shmall and the "
               "size of /dev/shm. Until then, members of this host use a network path.");
}

static void check_rdma_path(struct findings *findings)
{
    check_path(findings, PATH_RDMA, LEVEL_WARNING,
               "Check that ibv_devinfo and ucx_info -d show the device, and the locked-memory "
               "limit. Until then, jobs fall back to a slower path.");
}

static void check_tcp_path(struct findings *findings)
{
    check_path(findings, PATH_TCP, LEVEL_ERROR,
               "Bring up loopback, and let its traffic through the firewall. Check "
               "CONVOY_PORT_RANGE and UCX's variables.");
}

struct check {
    const char *topic;
    void (*run)(struct findings *findings);
};

static _Noreturn void run_in_child(const struct check *check, int out)
{
    struct findings findings = {0};
    int nowhere = open("/dev/null", O_WRONLY);
    dup2(nowhere, STDOUT_FILENO);
    dup2(nowhere, STDERR_FILENO);
    check->run(&findings);
    size_t size = findings.count * sizeof *findings.items;
    _exit(size > 0 && write(out, findings.items, size) != (ssize_t)size);
}

/* False if the deadline comes before the pipe's end. */
static bool read_findings(struct findings *findings, int in, int64_t deadline)
{
    struct finding finding;
    for (size_t size = 0;;) {
        int64_t left = deadline - clock_now();
        struct pollfd wanted = {.fd = in, .events = POLLIN};
        if (left <= 0 || poll(&wanted, 1, (int)DIVIDE_UP(left, MILLISECOND)) == 0)
            return false;
        ssize_t part = read(in, (char *)&finding + size, sizeof finding - size);
        if (part <= 0)
            return true;
        size = (size + (size_t)part) % sizeof finding;
        if (size == 0)
            findings_adopt(findings, &finding);
    }
}

static void run_check(struct findings *findings, const struct check *check, int64_t timeout)
{
    int ends[2] = {-1, -1}, status = 0;
    pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child == 0)
        run_in_child(check, ends[1]);
    if (child < 0)
        findings_add(findings, LEVEL_ERROR, check->topic, "Raise `ulimit -u` and `ulimit -n`.",
                     "cannot start the check: %s", text_errno(errno));
    close(ends[1]);
    if (child > 0 && !read_findings(findings, ends[0], clock_now() + timeout)) {
        /* It is not waited for: a process stuck in a driver may never end. */
        kill(child, SIGKILL);
        findings_add(findings, LEVEL_ERROR, check->topic,
                     "Look in dmesg for a driver that is stuck, or for the name, at the servers in "
                     "/etc/resolv.conf. On a busy host, raise --timeout.",
                     "the check did not end within %s", format_duration(timeout).text);
    } else if (child > 0 && waitpid(child, &status, 0) == child && status != 0) {
        findings_add(findings, LEVEL_ERROR, check->topic,
                     "A job may end in the same way. Look in dmesg, and for libraries of different "
                     "installations in LD_LIBRARY_PATH.",
                     "the check crashed: %s",
                     WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited with an error");
    }
    close(ends[0]);
}

void check_host(struct findings *findings, bool with_mpi, int64_t timeout)
{
    static const struct check checks[] = {{"convoy", check_version},      {"ucx", check_ucx},
                                          {"mpi", check_mpi_alone},       {"gpu", check_gpus},
                                          {"settings", check_settings},   {"rdma", check_devices},
                                          {"placement", check_placement}, {"limits", check_limits},
                                          {"shm", check_shared_memory},   {"name", check_host_name},
                                          {"path", check_shm_path},       {"path", check_rdma_path},
                                          {"path", check_tcp_path}};
    for (size_t i = 0; i < COUNT_OF(checks); i++)
        if (with_mpi || checks[i].run != check_mpi_alone)
            run_check(findings, &checks[i], MAX(timeout, 10 * SECOND));
}
