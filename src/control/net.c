/* Addresses, interfaces and sockets. Host names are resolved only where a user gave one: members
 * tell each other numbers, because a host's own name so often resolves to loopback or to nothing.
 */
#include "control/net.h"

#include "base/macros.h"
#include "base/process.h"
#include "base/text.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/tcp.h>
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

/* The address proper, of *size bytes. NULL for other families. */
static const uint8_t *address_bytes(const struct sockaddr *address, size_t *size)
{
    const union endpoint *endpoint = (const void *)address;
    if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
        return NULL;
    *size = address->sa_family == AF_INET ? 4 : 16;
    return *size == 4 ? (const uint8_t *)&endpoint->v4.sin_addr : endpoint->v6.sin6_addr.s6_addr;
}

static void append_address(char list[ADDRESS_SIZE], const struct sockaddr *address, int port)
{
    char host[INET6_ADDRSTRLEN] = "", entry[INET6_ADDRSTRLEN + 16];
    size_t size = 0;
    inet_ntop(address->sa_family, address_bytes(address, &size), host, sizeof host);
    text_format(entry, sizeof entry, size == 4 ? "%s%s:%d" : "%s[%s]:%d", list[0] ? "," : "", host,
                port);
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

/* The interface that has this very address, or with `by_subnet` one on its subnet. */
static const struct ifaddrs *find_interface(const struct ifaddrs *interfaces,
                                            const union endpoint *endpoint, bool by_subnet)
{
    size_t size = 0, own_size = 0, mask_size = 0;
    const uint8_t *wanted = address_bytes(&endpoint->any, &size);
    for (const struct ifaddrs *one = interfaces; wanted && one; one = one->ifa_next) {
        const uint8_t *own = address_bytes(one->ifa_addr, &own_size);
        const uint8_t *mask = address_bytes(one->ifa_netmask, &mask_size);
        if (!own || !mask || own_size != size || mask_size != size || !(one->ifa_flags & IFF_UP))
            continue;
        unsigned difference = 0;
        for (size_t i = 0; i < size; i++)
            difference |= (own[i] ^ wanted[i]) & (by_subnet ? mask[i] : UINT8_MAX);
        if (difference == 0)
            return one;
    }
    return NULL;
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

int net_candidates(const struct card *self, const struct card *peer,
                   union endpoint endpoints[MAX_ENDPOINTS])
{
    union endpoint all[MAX_ENDPOINTS];
    struct ifaddrs *interfaces;
    int total = parse_list(peer->address, all), count = 0;
    memcpy(endpoints, all, (size_t)total * sizeof *all);
    if (self->network == peer->network)
        return MIN(total, 1);
    if (total <= 1 || getifaddrs(&interfaces) != 0)
        return total;
    /* An address that this host has too, like that of a container bridge, leads back here. */
    for (int near = 1; near >= 0; near--)
        for (int i = 0; i < total; i++)
            if (!find_interface(interfaces, &all[i], false) &&
                (find_interface(interfaces, &all[i], true) != NULL) == near)
                endpoints[count++] = all[i];
    freeifaddrs(interfaces);
    return count ? count : total;
}

/* Connecting a datagram socket sends nothing, but makes the kernel choose a route. */
static bool find_source(const union endpoint *to, union endpoint *source)
{
    socklen_t size = sizeof *source;
    int fd = socket(to->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    bool found =
        connect(fd, &to->any, endpoint_size(to)) == 0 && getsockname(fd, &source->any, &size) == 0;
    close(fd);
    return found;
}

bool net_interface_toward(const struct card *self, const struct card *peer, char name[IF_NAMESIZE])
{
    text_copy(name, IF_NAMESIZE, "lo");
    if (self->network == peer->network)
        return true;
    union endpoint endpoints[MAX_ENDPOINTS], source = {0};
    struct ifaddrs *interfaces;
    int count = net_candidates(self, peer, endpoints);
    if (getifaddrs(&interfaces) != 0)
        return false;
    const struct ifaddrs *found = NULL;
    for (int i = 0; i < count && !found; i++)
        if (find_source(&endpoints[i], &source))
            found = find_interface(interfaces, &source, false);
    if (found)
        text_copy(name, IF_NAMESIZE, found->ifa_name);
    freeifaddrs(interfaces);
    return found != NULL;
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

int net_accept(int listener)
{
    process_guard_begin();
    return without_delay(
        process_guard_end(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)));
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

static void list_interfaces(char address[ADDRESS_SIZE], int port)
{
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) == 0) {
        for (const struct ifaddrs *one = interfaces; one; one = one->ifa_next)
            if (one->ifa_addr && one->ifa_addr->sa_family == AF_INET &&
                (one->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP)
                append_address(address, one->ifa_addr, port);
        freeifaddrs(interfaces);
    }
    if (!address[0])
        text_format(address, ADDRESS_SIZE, "127.0.0.1:%d", port);
}

convoy_status net_listen(const struct settings *settings, bool beyond_host, int *fd,
                         char address[ADDRESS_SIZE])
{
    const char *host = beyond_host ? "0.0.0.0" : "127.0.0.1", *error = "";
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
    address[0] = '\0';
    if (is_wildcard(endpoint))
        list_interfaces(address, ntohs(endpoint->v4.sin_port));
    else
        append_address(address, &endpoint->any, ntohs(endpoint->v4.sin_port));
    return CONVOY_OK;
}
