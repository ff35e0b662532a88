/* UCX's TCP interface on one address: its settings, its listener and its sockets.
 *
 * It has no thread, so UCX accepts and dials only when told to. That leaves room to make sure of
 * descriptors before, and to set up the sockets after. */
#include "port.h"

#include "base/clock.h"
#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucs/sys/sock.h>
#include <unistd.h>

#define TCP_SEGMENT "260k"
_Static_assert(BATCH_MAX + KIB <= 260 * KIB, "a segment holds a batch");

enum { DESCRIPTORS_FOR_PORT = 6 };

enum { MOST_TRIES = 127 }; /* that Linux allows, of SYNs and of keepalive probes */

/* Linux gives a connection up after about this long without an acknowledgement. */
#define KERNEL_PATIENCE (900 * SECOND)

/* ---- Settings ---- */

static bool is_set_by_user(const char *key)
{
    char general[64], specific[64];
    text_format(general, sizeof general, "UCX_%s", key);
    text_format(specific, sizeof specific, "UCX_TCP_%s", key);
    return getenv(general) || getenv(specific);
}

/* Later versions want a prefix. */
static ucs_status_t set_option(void *config, const char *key, const char *value)
{
    char prefixed[64];
    text_format(prefixed, sizeof prefixed, "TCP_%s", key);
    ucs_status_t status = uct_config_modify(config, prefixed, value);
    return status == UCS_ERR_NO_ELEM ? uct_config_modify(config, key, value) : status;
}

/* The link judges a silent rail, and the kernel must not do so sooner. */
static int64_t patience(const struct settings *settings)
{
    return 4 * MIN(settings->peer_timeout, INT_MAX * MILLISECOND / 4);
}

static ucs_status_t configure(uct_iface_config_t *config, const struct settings *settings)
{
    char probe_interval[32];
    text_format(probe_interval, sizeof probe_interval, "%jds",
                (intmax_t)MAX(10, patience(settings) / SECOND / MOST_TRIES));
    const struct ucx_option options[] = {
        /* A batch fits one segment. Ends that differ in these abort, or deliver wrong bytes. */
        {"TX_SEG_SIZE", TCP_SEGMENT, true},
        {"RX_SEG_SIZE", TCP_SEGMENT, true},
        /* Each rail needs a buffer each way. */
        {"TX_MAX_BUFS", "-1", true},
        {"RX_MAX_BUFS", "-1", true},
        /* No call blocks, and no socket appears that port_connect has not seen. */
        {"CONN_NB", "y", true},
        {"MAX_CONN_RETRIES", "1", true},
        /* Probes only keep firewalls from forgetting an idle rail. */
        {"KEEPCNT", "127", true},
        {"KEEPINTVL", probe_interval, true},
        /* It would read the routing table, to rank an interface that has no rival. */
        {"PREFER_DEFAULT", "n", true},
    };
    ucs_status_t status = UCS_OK;
    for (size_t i = 0; i < COUNT_OF(options) && status == UCS_OK; i++)
        status = set_option(config, options[i].key, options[i].value);
    return status;
}

/* ---- Sockets ---- */

static void set_socket(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

/* UCX would leave it to children, which would then keep it open after this process's death. The
 * caller has begun the guard. Failing, it costs no more than that. */
static void keep_from_children(int fd)
{
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    process_guard_foreign(fd);
}

/* A line is such as "tfd: 9 events: 19 data: 5581f2c0 ...". */
static bool read_entry(const char *line, struct caller *entry)
{
    const char *events = strstr(line, "events:"), *data = strstr(line, "data:");
    if (strncmp(line, "tfd:", strlen("tfd:")) != 0 || !events || !data)
        return false;
    entry->fd = (int)strtol(line + strlen("tfd:"), NULL, 10);
    entry->entry.events = (uint32_t)strtoul(events + strlen("events:"), NULL, 16);
    entry->entry.data.u64 = strtoull(data + strlen("data:"), NULL, 16);
    return true;
}

/* UCX does not expose its sockets, but its event descriptor is an epoll set of them, which the
 * kernel lists. Sets up those that are new: one that it has dialled, which goes to *dialled, or
 * with NULL those that it has accepted. */
static bool adopt_connections(struct port *port, int *dialled)
{
    char line[256];
    text_format(line, sizeof line, "/proc/thread-self/fdinfo/%d", port->event_fd);
    FILE *members = fopen(line, "re");
    struct caller caller;
    while (members && fgets(line, sizeof line, members)) {
        if (!read_entry(line, &caller) || fcntl(caller.fd, F_GETFD) != 0)
            continue;
        keep_from_children(caller.fd);
        set_socket(caller.fd, IPPROTO_TCP, TCP_SYNCNT, MOST_TRIES);
        if (patience(port->settings) > KERNEL_PATIENCE)
            set_socket(caller.fd, IPPROTO_TCP, TCP_USER_TIMEOUT,
                       (int)(patience(port->settings) / MILLISECOND));
        if (dialled)
            *dialled = caller.fd;
        else
            gate_screen(&port->gate, caller);
    }
    bool has_read_all = members && !ferror(members);
    if (!has_read_all)
        error_record(CONVOY_ANY_PEER, "cannot read /proc/thread-self/fdinfo/%d: %s", port->event_fd,
                     text_errno(errno));
    if (members)
        (void)fclose(members);
    return has_read_all;
}

/* The caller has begun the guard. */
static bool screen(struct port *port)
{
    port->is_unscreened = port->is_unscreened && !adopt_connections(port, NULL);
    return !port->is_unscreened;
}

bool port_connect(struct port *port, uct_ep_h endpoint, const void *device_address,
                  const void *endpoint_address, int *dialled)
{
    *dialled = -1;
    process_guard_begin();
    bool connected = ucx_has_descriptors(2) && screen(port);
    if (connected) {
        ucs_status_t status = uct_ep_connect_to_ep(endpoint, device_address, endpoint_address);
        connected =
            status == UCS_OK ? adopt_connections(port, dialled) : ucx_fail("connect", status);
    }
    process_guard_end(-1);
    return connected;
}

/* UCX accepts until that fails, which takes one more descriptor. If it fails for want of one, UCX
 * closes the listener for good, and forgets its handler. */
bool port_accept(struct port *port)
{
    gate_tend(&port->gate);
    unsigned waiting = port->gate.listener >= 0 ? gate_waiting(&port->gate) : 0;
    if (waiting == 0)
        return true;
    process_guard_begin();
    bool accepted = ucx_has_descriptors(waiting + 1);
    if (accepted) {
        ucs_async_poll(port->async);
        port->is_unscreened = true;
        if (gate_is_gone(&port->gate)) {
            ucs_async_remove_handler(port->gate.listener, 1);
            port->gate.listener = -1;
        }
        accepted =
            screen(port) && (port->gate.listener >= 0 || ucx_fail("accept", UCS_ERR_IO_ERROR));
    }
    process_guard_end(-1);
    return accepted;
}

bool port_progress(struct port *port)
{
    if (unlikely(port->is_unscreened)) {
        process_guard_begin();
        screen(port);
        process_guard_end(-1);
        if (port->is_unscreened)
            return false;
    }
    bool moved = uct_worker_progress(port->worker) > 0;
    /* A turn closes only a few of those, and the next accepts many more. */
    for (; unlikely(port->gate.turned_away > 0); port->gate.turned_away--)
        moved |= uct_worker_progress(port->worker) > 0;
    return moved;
}

/* ---- Opening ---- */

static ucs_status_t open_domain_of(struct port *port, uct_component_h component, int family)
{
    uct_md_config_t *config;
    ucs_status_t status = uct_md_config_read(component, NULL, NULL, &config);
    if (status != UCS_OK)
        return status;
    status = set_option(config, "AF_PRIO", family == AF_INET6 ? "inet6" : "inet");
    if (status == UCS_OK)
        status = uct_md_open(component, "tcp", config, &port->domain);
    uct_config_release(config);
    return status;
}

static bool open_worker(struct port *port, int family)
{
    uct_component_h *components;
    unsigned count;
    ucx_load_modules();
    ucs_status_t status = uct_query_components(&components, &count);
    if (status != UCS_OK)
        return ucx_fail("start", status);
    status = UCS_ERR_UNSUPPORTED;
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t attributes = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        if (uct_component_query(components[i], &attributes) == UCS_OK &&
            strcmp(attributes.name, "tcp") == 0)
            status = open_domain_of(port, components[i], family);
    }
    uct_release_component_list(components);
    if (status == UCS_OK)
        status = ucs_async_context_create(UCS_ASYNC_MODE_POLL, &port->async);
    if (status == UCS_OK)
        status = uct_worker_create(port->async, UCS_THREAD_MODE_SERIALIZED, &port->worker);
    return status == UCS_OK || ucx_fail("start", status);
}

/* Given a range, UCX draws from it for ever if none is free. So it is given one port at a time,
 * from the top, since the control plane's ports come from the bottom and linger in TIME_WAIT. */
static ucs_status_t listen_in_range(struct port *port, const uct_iface_params_t *parameters,
                                    uct_iface_config_t *config)
{
    const struct settings *settings = port->settings;
    if (settings->port_low == 0 || is_set_by_user("PORT_RANGE"))
        return uct_iface_open(port->domain, port->worker, parameters, config, &port->interface);
    ucs_status_t status = UCS_ERR_BUSY;
    for (int number = settings->port_high; number >= settings->port_low && status == UCS_ERR_BUSY;
         number--) {
        char only[16];
        text_format(only, sizeof only, "%d-%d", number, number);
        ucx_forget_complaint();
        status = set_option(config, "PORT_RANGE", only);
        if (status == UCS_OK)
            status =
                uct_iface_open(port->domain, port->worker, parameters, config, &port->interface);
    }
    return status;
}

static bool open_interface(struct port *port, const char *name, uct_error_handler_t on_failure)
{
    uct_iface_params_t parameters = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE |
                      UCT_IFACE_PARAM_FIELD_ERR_HANDLER | UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {.tl_name = "tcp", .dev_name = name},
        .err_handler = on_failure,
        .err_handler_arg = port};
    uct_iface_config_t *config;
    ucs_status_t status = uct_md_iface_config_read(port->domain, "tcp", NULL, NULL, &config);
    if (status != UCS_OK)
        return ucx_fail("read its settings", status);
    status = configure(config, port->settings);
    if (status == UCS_OK)
        status = listen_in_range(port, &parameters, config);
    uct_config_release(config);
    if (status != UCS_ERR_BUSY || port->settings->port_low == 0)
        return status == UCS_OK || ucx_fail("listen", status);
    error_record(CONVOY_ANY_PEER, "no port of %d-%d is free (setting `port_range`)",
                 port->settings->port_low, port->settings->port_high);
    return false;
}

static bool read_addresses(struct port *port)
{
    union {
        uct_iface_attr_t known;
        char room[2 * sizeof(uct_iface_attr_t)]; /* the UCX that is loaded may be a later one */
    } attributes;
    in_port_t number = 0;
    ucs_status_t status = uct_iface_query(port->interface, &attributes.known);
    if (status != UCS_OK)
        return ucx_fail("examine the interface", status);
    port->device_address_size = attributes.known.device_addr_len;
    port->endpoint_address_size = attributes.known.ep_addr_len;
    if (MAX(port->device_address_size, port->endpoint_address_size) > UCX_ADDRESS_MAX ||
        attributes.known.iface_addr_len != sizeof number)
        status = UCS_ERR_UNSUPPORTED;
    if (status == UCS_OK)
        status = uct_iface_get_device_address(port->interface, (void *)port->device_address);
    if (status == UCS_OK)
        status = uct_iface_get_address(port->interface, (void *)&number);
    if (status == UCS_OK)
        status = uct_iface_event_fd_get(port->interface, &port->event_fd);
    port->number = ntohs(number);
    return status == UCS_OK || ucx_fail("examine the interface", status);
}

static bool find_address(const char *interface, int family, struct ip *ip)
{
    struct sockaddr_storage address;
    if (ucs_netif_get_addr(interface, (sa_family_t)family, (struct sockaddr *)&address, NULL) !=
        UCS_OK) {
        error_record(CONVOY_ANY_PEER, "UCX finds no IPv%d address there that it can use",
                     family == AF_INET6 ? 6 : 4);
        return false;
    }
    *ip = ip_of((struct sockaddr *)&address);
    return true;
}

bool port_open(struct port *port, const char *interface, int family,
               const struct settings *settings, uct_error_handler_t on_failure)
{
    *port = (struct port){.settings = settings};
    if (!ucx_has_descriptors(DESCRIPTORS_FOR_PORT) ||
        !find_address(interface, family, &port->address) || !open_worker(port, family))
        return false;
    process_guard_begin();
    bool opened = open_interface(port, interface, on_failure) && read_addresses(port) &&
                  gate_install(&port->gate, &port->address, port->number, port->event_fd);
    if (opened)
        keep_from_children(port->gate.listener);
    process_guard_end(-1);
    if (!opened)
        return false;
    /* UCX cannot bind a port that a connection in TIME_WAIT holds. Those that it accepts inherit
     * this, and end with a reset, so that the next job finds the range free. */
    if (settings->port_low > 0)
        setsockopt(port->gate.listener, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0},
                   sizeof(struct linger));
    fcntl(port->event_fd, F_SETFD, FD_CLOEXEC);
    uct_iface_progress_enable(port->interface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    return true;
}

void port_close(struct port *port)
{
    if (port->interface)
        uct_iface_close(port->interface);
    if (port->worker)
        uct_worker_destroy(port->worker);
    if (port->async)
        ucs_async_context_destroy(port->async);
    if (port->domain)
        uct_md_close(port->domain);
}
