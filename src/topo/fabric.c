/* Reads RDMA ports from sysfs, and decides which paths to try.
 *
 * This only rules out what cannot work. Whether the rest does is for a probe to show. */
#include "topo/fabric.h"

#include "base/macros.h"
#include "base/process.h"
#include "base/table.h"
#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

/* The first line of a file. */
static void read_attribute(const char *folder, const char *name, char *text, size_t size)
{
    char path[PATH_MAX];
    text_format(path, sizeof path, "%s/%s", folder, name);
    process_read_file(path, text, size);
    text[strcspn(text, "\n")] = '\0';
}

/* Returns how many entries there are, in the order of their numbers. */
static int list_folder(const char *parent, const char *name, struct dirent ***entries)
{
    char path[PATH_MAX];
    text_format(path, sizeof path, "%s/%s", parent, name);
    int count = scandir(path, entries, is_visible, versionsort);
    if (count < 0) {
        process_note_failure(errno);
        *entries = NULL;
    }
    return MAX(count, 0);
}

static void free_entries(struct dirent **entries, int count)
{
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free((void *)entries);
}

static void scan_port(struct fabric_port *port, const char *device, const char *number)
{
    char folder[PATH_MAX], text[256];
    text_format(folder, sizeof folder, "%s/ports/%s", device, number);
    read_attribute(folder, "state", text, sizeof text); /* "4: ACTIVE" */
    text_copy(port->state, sizeof port->state,
              strchr(text, ' ') ? strchr(text, ' ') + 1 : "unknown");
    port->active = strcmp(port->state, "ACTIVE") == 0;
    read_attribute(folder, "rate", text, sizeof text); /* "200 Gb/sec (4X HDR)" */
    port->rate = (int)strtol(text, NULL, 10);
    read_attribute(folder, "link_layer", port->link_layer, sizeof port->link_layer);
    read_attribute(device, "device/uevent", text, sizeof text);
    port->efa = strcmp(text, "DRIVER=efa") == 0;
    read_attribute(folder, "gid_attrs/ndevs/0", port->interface, sizeof port->interface);

    struct dirent **interfaces;
    int count = list_folder(device, "device/net", &interfaces);
    if (count > 0 && !port->interface[0])
        text_copy(port->interface, sizeof port->interface, interfaces[0]->d_name);
    free_entries(interfaces, count);
}

void fabric_scan(struct fabric *fabric, const char *root)
{
    struct dirent **devices, **ports;
    int device_count = list_folder(root, ".", &devices);
    fabric->count = 0;
    for (int i = 0; i < device_count; i++) {
        char device[PATH_MAX];
        text_format(device, sizeof device, "%s/%s", root, devices[i]->d_name);
        int port_count = list_folder(device, "ports", &ports);
        for (int j = 0; j < port_count && fabric->count < MAX_PORTS; j++) {
            struct fabric_port *port = &fabric->ports[fabric->count++];
            text_format(port->name, sizeof port->name, "%s:%s", devices[i]->d_name,
                        ports[j]->d_name);
            scan_port(port, device, ports[j]->d_name);
        }
        free_entries(ports, port_count);
    }
    free_entries(devices, device_count);
}

/* A RoCE port that flaps may find its addresses at other places in its table. */
uint64_t fabric_port_mark(const char *root, const char *port)
{
    enum { GIDS = 16 };
    char folder[PATH_MAX], name[16], text[64];
    size_t length = strcspn(port, ":");
    text_format(folder, sizeof folder, "%s/%.*s/ports/%s", root, (int)length, port,
                port + length + (port[length] == ':'));
    read_attribute(folder, "state", text, sizeof text);
    if (text[0] && !strstr(text, "ACTIVE"))
        return 0;
    read_attribute(folder, "lid", text, sizeof text);
    uint64_t mark = hash_text(0, text);
    for (int index = 0; index < GIDS; index++) {
        text_format(name, sizeof name, "gids/%d", index);
        read_attribute(folder, name, text, sizeof text);
        mark = hash_text(mark, text);
    }
    return mark | 1;
}

/* An entry names a port, or all ports of a device. */
/* A port is DEVICE:NUMBER, and goes by either name. */
static bool names_port(const struct choice *choice, const struct fabric_port *port, bool exists)
{
    char device[PORT_NAME_SIZE];
    text_copy(device, MIN(strcspn(port->name, ":") + 1, sizeof device), port->name);
    return choice_matches(choice, strchr(choice->text, ':') ? port->name : device, exists);
}

/* Whether it stands for `port`, or with NULL for any. */
static bool chooses(const struct choice *choice, const struct fabric *fabric,
                    const struct fabric_port *port)
{
    bool exists = if_nametoindex(choice->text) != 0, found = false;
    for (int i = 0; i < fabric->count; i++)
        exists |= names_port(choice, &fabric->ports[i], true);
    for (int i = 0; i < fabric->count; i++)
        found |=
            (!port || port == &fabric->ports[i]) && names_port(choice, &fabric->ports[i], exists);
    return found;
}

static convoy_status fail_interfaces(const char *problem, const char *value,
                                     const struct fabric *fabric,
                                     const struct interfaces *interfaces)
{
    char known[ERROR_TEXT_SIZE] = "";
    for (int i = 0; i < interfaces->count; i++) {
        const char *name = interfaces->items[i].name;
        bool repeated = false;
        for (int j = 0; j < i; j++)
            repeated |= strcmp(interfaces->items[j].name, name) == 0;
        if (!repeated)
            text_append(known, sizeof known, "%s%s", known[0] ? ", " : "", name);
    }
    for (int i = 0; i < fabric->count; i++)
        text_append(known, sizeof known, "%s%s", known[0] ? ", " : "", fabric->ports[i].name);
    return fail(CONVOY_ERR_ARGUMENT, "setting `interfaces`: %s %s; this host has %s",
                text_quote(value).text, problem, known[0] ? known : "none");
}

/* Sets *names_ports if an entry chooses an RDMA device. Hosts differ, so an exclusion may match
 * nothing, and so may a pattern if another entry is left. */
static convoy_status check_setting(const char *setting, const struct fabric *fabric,
                                   const struct interfaces *interfaces, bool *names_ports)
{
    const char *rest = setting;
    bool chooses_any = false;
    for (struct choice choice = {0}; choice_next(&rest, &choice) && !choice.excludes;) {
        bool is_port = chooses(&choice, fabric, NULL);
        if (!is_port && !choice_is_pattern(&choice) && !interfaces_know(&choice))
            return fail_interfaces("is no interface, RDMA device or subnet", choice.text, fabric,
                                   interfaces);
        *names_ports |= is_port;
        chooses_any = true;
    }
    if (chooses_any && !*names_ports && !interfaces->chosen)
        return fail_interfaces("matches no interface or RDMA device", setting, fabric, interfaces);
    for (int i = 0; i < interfaces->count; i++)
        if (interfaces->items[i].allowed)
            return CONVOY_OK;
    return interfaces->restricted
               ? fail_interfaces("leaves no interface that is up and has an address", setting,
                                 fabric, interfaces)
               : CONVOY_OK;
}

/* Without an RDMA device in the setting, a port goes with its IP interface. */
static bool is_allowed(const struct fabric *fabric, const struct fabric_port *port,
                       const char *setting, bool names_ports, const struct interfaces *interfaces)
{
    bool allowed = !names_ports && !(interfaces->restricted &&
                                     interfaces_exclude(interfaces, setting, port->interface));
    for (struct choice choice = {0}; choice_next(&setting, &choice);)
        if (chooses(&choice, fabric, port))
            allowed = !choice.excludes;
    return allowed;
}

/* The variable may name only network interfaces, for the sake of an MPI. */
static bool ucx_allows(const char *devices, const struct fabric_port *port)
{
    if (!devices || !strchr(devices, ':'))
        return true;
    struct choice choice = {.is_exact = true};
    while (choice_next(&devices, &choice))
        if (names_port(&choice, port, true))
            return !choice.excludes;
    return choice.excludes;
}

static void add_port(struct fabric_plan *plan, const struct fabric_port *port)
{
    plan->rates[plan->port_count] = port->rate;
    text_copy(plan->ports[plan->port_count++], PORT_NAME_SIZE, port->name);
}

/* Returns whether there is an EFA port to use. */
static bool choose_ports(struct fabric_plan *plan, const struct settings *settings,
                         const struct fabric *fabric, const struct interfaces *interfaces,
                         bool names_ports, const struct fabric_software *software)
{
    char *reason = plan->reasons[PATH_RDMA];
    bool has_efa = false, any_allowed = false;
    for (int i = 0; i < fabric->count; i++) {
        const struct fabric_port *port = &fabric->ports[i];
        const char *separator = reason[0] ? ", " : "";
        if (!is_allowed(fabric, port, settings->interfaces, names_ports, interfaces))
            continue;
        any_allowed = true;
        has_efa |= port->active && port->efa;
        if (!ucx_allows(software->ucx_devices, port))
            text_append(reason, REASON_SIZE, "%s%s is not in UCX_NET_DEVICES", separator,
                        port->name);
        else if (!port->active)
            text_append(reason, REASON_SIZE, "%s%s is %s", separator, port->name, port->state);
        else if (port->efa && !software->ucx_has_srd)
            text_append(reason, REASON_SIZE, "%s%s is EFA, which needs UCX 1.20 built for it",
                        separator, port->name);
        else
            add_port(plan, port);
    }
    if (!any_allowed)
        text_copy(reason, REASON_SIZE,
                  fabric->count ? "the setting `interfaces` allows no RDMA device"
                                : "this host has no RDMA device");
    plan->rdma_is_broken = any_allowed && plan->port_count == 0 && settings->paths >> PATH_RDMA & 1;
    return has_efa;
}

static const char *judge_mpi(const struct settings *settings,
                             const struct fabric_software *software, bool has_efa)
{
    if (!software->has_mpi)
        return "this member did not come from convoy_init_mpi";
    if (settings->paths_given || (has_efa && software->mpi_has_libfabric))
        return "";
    return has_efa ? "this MPI has no libfabric, and so does not reach EFA"
                   : "MPI reaches no fabric here that UCX does not";
}

convoy_status fabric_plan(struct fabric_plan *plan, const struct settings *settings,
                          const struct fabric *fabric, const struct interfaces *interfaces,
                          const struct fabric_software *software)
{
    bool names_ports = false;
    memset(plan, 0, sizeof *plan);
    convoy_status status = check_setting(settings->interfaces, fabric, interfaces, &names_ports);
    if (status != CONVOY_OK)
        return status;
    bool has_efa = choose_ports(plan, settings, fabric, interfaces, names_ports, software);
    text_copy(plan->reasons[PATH_MPI], REASON_SIZE, judge_mpi(settings, software, has_efa));

    plan->paths = settings->paths;
    if (plan->port_count == 0)
        plan->paths &= ~(1U << PATH_RDMA);
    if (plan->reasons[PATH_MPI][0])
        plan->paths &= ~(1U << PATH_MPI);
    for (unsigned path = 0; path < PATH_COUNT; path++)
        if (!(settings->paths >> path & 1))
            text_copy(plan->reasons[path], REASON_SIZE, "it is not in the setting `paths`");
    return CONVOY_OK;
}
