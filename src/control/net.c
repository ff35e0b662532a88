/* Addresses, interfaces and sockets. Host names are resolved only where a user gave one: members
 * tell each other numbers, because a host's own name so often resolves to loopback or to nothing.
 */
#include "control/net.h"

#include "base/macros.h"
#include "base/process.h"
#include "base/text.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static socklen_t endpoint_size(const union endpoint *endpoint)
{
    return endpoint->any.sa_family == AF_INET ? sizeof endpoint->v4 : sizeof endpoint->v6;
}

static void set_port(union endpoint *endpoint, int port)
{
    endpoint->v4.sin_port = htons((uint16_t)port); /* at the same place in both families */
}

static void append_address(char list[ADDRESS_SIZE], const struct ip *ip, int port)
{
    char host[INET6_ADDRSTRLEN] = "", entry[INET6_ADDRSTRLEN + 16];
    inet_ntop(ip->size == 4 ? AF_INET : AF_INET6, ip->bytes, host, sizeof host);
    text_format(entry, sizeof entry, ip->size == 4 ? "%s%s:%d" : "%s[%s]:%d", list[0] ? "," : "",
                host, port);
    if (strlen(list) + strlen(entry) < ADDRESS_SIZE)
        text_append(list, ADDRESS_SIZE, "%s", entry);
}

bool net_is_loopback(const union endpoint *endpoint)
{
    return endpoint->any.sa_family == AF_INET ? ntohl(endpoint->v4.sin_addr.s_addr) >> 24 == 127
                                              : IN6_IS_ADDR_LOOPBACK(&endpoint->v6.sin6_addr);
}

static bool is_wildcard(const union endpoint *endpoint)
{
    return endpoint->any.sa_family == AF_INET ? endpoint->v4.sin_addr.s_addr == INADDR_ANY
                                              : IN6_IS_ADDR_UNSPECIFIED(&endpoint->v6.sin6_addr);
}

static bool parse_numeric(const char *host, int port, union endpoint *endpoint)
{
    memset(endpoint, 0, sizeof *endpoint);
    if (inet_pton(AF_INET, host, &endpoint->v4.sin_addr) == 1)
        endpoint->any.sa_family = AF_INET;
    else if (inet_pton(AF_INET6, host, &endpoint->v6.sin6_addr) == 1)
        endpoint->any.sa_family = AF_INET6;
    set_port(endpoint, port);
    return endpoint->any.sa_family != 0;
}

int net_resolve(const char *host, int port, union endpoint endpoints[MAX_ENDPOINTS],
                const char **error)
{
    if (parse_numeric(host, port, &endpoints[0]))
        return 1;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    int status = getaddrinfo(host, NULL, &hints, &found), count = 0;
    *error = gai_strerror(status ? status : EAI_FAMILY);
    if (status)
        return 0;
    static const int families[] = {AF_INET, AF_INET6};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        for (struct addrinfo *one = found; one && count < MAX_ENDPOINTS; one = one->ai_next) {
            if (one->ai_family != families[i])
                continue;
            memcpy(&endpoints[count], one->ai_addr, MIN(one->ai_addrlen, sizeof *endpoints));
            set_port(&endpoints[count++], port);
        }
    }
    freeaddrinfo(found);
    return count;
}

static int parse_list(const char *list, union endpoint endpoints[MAX_ENDPOINTS])
{
    int count = 0, port;
    char host[HOST_SIZE];
    do {
        size_t length = strcspn(list, ",");
        count += settings_split_address(list, length, host, &port) &&
                 parse_numeric(host, port, &endpoints[count]);
        list += length;
    } while (*list++ && count < MAX_ENDPOINTS);
    return count;
}

/* Connecting a datagram socket sends nothing, but makes the kernel choose a route. */
static const struct interface *route_to(const struct interfaces *interfaces,
                                        const union endpoint *to)
{
    union endpoint source = {0};
    socklen_t size = sizeof source;
    int fd = socket(to->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return NULL;
    bool found =
        connect(fd, &to->any, endpoint_size(to)) == 0 && getsockname(fd, &source.any, &size) == 0;
    close(fd);
    struct ip ip = ip_of(&source.any);
    return found ? interfaces_find(interfaces, &ip, false) : NULL;
}

/* Both ends of a pair order their shared subnets alike, and so try them in step. */
static int compare_endpoints(const void *left, const void *right)
{
    struct ip a = ip_of(left), b = ip_of(right);
    return a.size != b.size ? (int)a.size - (int)b.size : memcmp(a.bytes, b.bytes, a.size);
}

static int choose_remote(const struct interfaces *interfaces, const struct card *peer,
                         union endpoint endpoints[MAX_ENDPOINTS])
{
    union endpoint all[MAX_ENDPOINTS];
    int total = parse_list(peer->address, all), count = 0;
    qsort(all, (size_t)total, sizeof *all, compare_endpoints);
    for (int near = 1; near >= 0; near--) {
        for (int i = 0; i < total; i++) {
            struct ip ip = ip_of(&all[i].any);
            const struct interface *way =
                interfaces->restricted ? route_to(interfaces, &all[i]) : NULL;
            /* An address that this host has too, like a container bridge's, leads back here. */
            if (!interfaces_find(interfaces, &ip, false) &&
                (interfaces_find(interfaces, &ip, true) != NULL) == near &&
                (!interfaces->restricted || (way && way->allowed)))
                endpoints[count++] = all[i];
        }
    }
    return count;
}

int net_candidates(const struct settings *settings, const struct card *self,
                   const struct card *peer, union endpoint endpoints[MAX_ENDPOINTS])
{
    if (self->network == peer->network) {
        int count = parse_list(peer->address, endpoints);
        return MIN(count, 1);
    }
    struct interfaces interfaces;
    interfaces_scan(&interfaces, settings->interfaces);
    return choose_remote(&interfaces, peer, endpoints);
}

int net_interfaces_toward(const struct settings *settings, const struct card *self,
                          const struct card *peer, char names[MAX_ENDPOINTS][IF_NAMESIZE])
{
    text_copy(names[0], IF_NAMESIZE, "lo");
    if (self->network == peer->network)
        return 1;
    union endpoint endpoints[MAX_ENDPOINTS];
    struct interfaces interfaces;
    interfaces_scan(&interfaces, settings->interfaces);
    int total = choose_remote(&interfaces, peer, endpoints), count = 0;
    for (int i = 0; i < total; i++) {
        const struct interface *way = route_to(&interfaces, &endpoints[i]);
        int known = 0;
        while (way && known < count && strcmp(names[known], way->name) != 0)
            known++;
        if (way && known == count)
            text_copy(names[count++], IF_NAMESIZE, way->name);
    }
    return count;
}

static int open_socket(const union endpoint *endpoint)
{
    process_guard_begin();
    return process_guard_end(
        socket(endpoint->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

static int close_failed(int fd)
{
    int error = errno;
    process_close_guarded(fd);
    errno = error;
    return -1;
}

static int without_delay(int fd)
{
    if (fd >= 0)
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return fd;
}

int net_dial(const union endpoint *endpoint)
{
    int fd = without_delay(open_socket(endpoint));
    if (fd >= 0 && connect(fd, &endpoint->any, endpoint_size(endpoint)) != 0 &&
        errno != EINPROGRESS)
        return close_failed(fd);
    return fd;
}

static bool came_in_allowed(int fd, const struct settings *settings)
{
    union endpoint local = {0};
    socklen_t size = sizeof local;
    if (!settings->interfaces[0] || settings->listen_host[0] ||
        getsockname(fd, &local.any, &size) != 0 || net_is_loopback(&local))
        return true;
    struct interfaces interfaces;
    struct ip ip = ip_of(&local.any);
    interfaces_scan(&interfaces, settings->interfaces);
    const struct interface *way = interfaces_find(&interfaces, &ip, false);
    return way && way->allowed;
}

int net_accept(int listener, const struct settings *settings)
{
    process_guard_begin();
    int fd = process_guard_end(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (fd < 0 || came_in_allowed(fd, settings))
        return without_delay(fd);
    errno = ECONNABORTED;
    return close_failed(fd);
}

static int listen_on(union endpoint *endpoint, int port)
{
    set_port(endpoint, port);
    socklen_t size = endpoint_size(endpoint);
    int fd = open_socket(endpoint);
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(fd, &endpoint->any, size) != 0 || listen(fd, SOMAXCONN) != 0 ||
        getsockname(fd, &endpoint->any, &size) != 0)
        return close_failed(fd);
    return fd;
}

/* Returns whether there are any. `size` is that of the family's addresses. */
static bool list_interfaces(const struct settings *settings, size_t size,
                            char address[ADDRESS_SIZE], int port)
{
    struct interfaces interfaces;
    interfaces_scan(&interfaces, settings->interfaces);
    address[0] = '\0';
    for (int i = 0, listed = 0; i < interfaces.count && listed < MAX_ENDPOINTS; i++) {
        const struct interface *item = &interfaces.items[i];
        if (item->allowed && !item->loopback && item->address.size == size) {
            append_address(address, &item->address, port);
            listed++;
        }
    }
    return address[0];
}

/* IPv6 is for hosts that have nothing else. */
static const char *choose_wildcard(const struct settings *settings)
{
    char unused[ADDRESS_SIZE];
    return !list_interfaces(settings, 4, unused, 0) && list_interfaces(settings, 16, unused, 0)
               ? "::"
               : "0.0.0.0";
}

convoy_status net_listen(const struct settings *settings, bool beyond_host, int *fd,
                         char address[ADDRESS_SIZE])
{
    const char *host = beyond_host ? choose_wildcard(settings) : "127.0.0.1", *error = "";
    if (settings->listen_host[0])
        host = settings->listen_host;
    union endpoint endpoints[MAX_ENDPOINTS], *endpoint = &endpoints[0];
    if (net_resolve(host, 0, endpoints, &error) == 0)
        return fail(CONVOY_ERR_ARGUMENT, "setting `listen`: cannot resolve %s: %s", host, error);

    int low = settings->listen_port ? settings->listen_port : settings->port_low;
    int high = settings->listen_port ? settings->listen_port : settings->port_high;
    int port = low;
    do
        *fd = listen_on(endpoint, port);
    while (*fd < 0 && errno == EADDRINUSE && port++ < high);
    if (*fd < 0) {
        char ports[32];
        text_format(ports, sizeof ports, low == high ? "%d" : "%d-%d", low, high);
        return fail(errno == EADDRNOTAVAIL ? CONVOY_ERR_ARGUMENT : CONVOY_ERR_RESOURCE,
                    "cannot listen on %s:%s (settings `listen` and `port_range`): %s", host, ports,
                    text_errno(errno));
    }
    process_forget_shortage();
    address[0] = '\0';
    struct ip ip = ip_of(&endpoint->any);
    port = ntohs(endpoint->v4.sin_port);
    if (!is_wildcard(endpoint))
        append_address(address, &ip, port);
    else if (!list_interfaces(settings, 4, address, port) &&
             !list_interfaces(settings, ip.size, address, port))
        text_format(address, ADDRESS_SIZE, "127.0.0.1:%d", port);
    return process_check_shortage();
}
