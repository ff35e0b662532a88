/* The control plane's sockets. */
#include "control/socket.h"

#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/ioctl.h>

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

int socket_dial(const union endpoint *endpoint)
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

int socket_accept(int listener, const struct settings *settings)
{
    process_guard_begin();
    int fd = process_guard_end(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    process_forget_shortage();
    if (fd < 0 || came_in_allowed(fd, settings))
        return without_delay(fd);
    errno = process_check_shortage() == CONVOY_OK ? ECONNABORTED : EMFILE;
    return close_failed(fd);
}

static int listen_on(union endpoint *endpoint, int port, int shares)
{
    endpoint_set_port(endpoint, port);
    socklen_t size = endpoint_size(endpoint);
    int fd = open_socket(endpoint);
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &shares, sizeof shares);
    setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(fd, &endpoint->any, size) != 0 || listen(fd, SOMAXCONN) != 0 ||
        getsockname(fd, &endpoint->any, &size) != 0)
        return close_failed(fd);
    return fd;
}

/* One socket serves both families, unless the kernel has no IPv6. */
static const char *wildcard(void)
{
    int fd = open_socket(&(union endpoint){.any.sa_family = AF_INET6});
    process_close_guarded(fd);
    return fd < 0 && errno == EAFNOSUPPORT ? "0.0.0.0" : "::";
}

convoy_status socket_listen(const struct settings *settings, bool beyond_host, int *fd,
                            char address[ADDRESS_SIZE])
{
    const char *host = beyond_host ? wildcard() : "127.0.0.1", *error = "";
    if (settings->listen_host[0])
        host = settings->listen_host;
    union endpoint endpoints[MAX_ENDPOINTS], *endpoint = &endpoints[0];
    if (net_resolve(host, 0, endpoints, &error) == 0)
        return fail(CONVOY_ERR_ARGUMENT, "setting `listen`: cannot resolve %s: %s", host, error);

    int low = settings->listen_port ? settings->listen_port : settings->port_low;
    int high = settings->listen_port ? settings->listen_port : settings->port_high;
    int port = low;
    do
        *fd = listen_on(endpoint, port, false);
    while (*fd < 0 && errno == EADDRINUSE && port++ < high);
    if (*fd < 0) {
        char ports[32];
        text_format(ports, sizeof ports, low == high ? "%d" : "%d-%d", low, high);
        return fail(errno == EADDRNOTAVAIL ? CONVOY_ERR_ARGUMENT : CONVOY_ERR_RESOURCE,
                    "cannot listen on %s:%s (settings `listen` and `port_range`): %s", host, ports,
                    text_errno(errno));
    }
    process_forget_shortage();
    net_advertise(settings, endpoint, address);
    return process_check_shortage();
}

/* The two listeners share the port for a moment, so that it never refuses, nor goes to another. */
convoy_status socket_keep_to_host(int *listener)
{
    union endpoint present = {0};
    union endpoint loopback = {.v4 = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}}};
    getsockname(*listener, &present.any, &(socklen_t){sizeof present});
    setsockopt(*listener, SOL_SOCKET, SO_REUSEPORT, &(int){1}, sizeof(int));
    int fd = listen_on(&loopback, ntohs(present.v4.sin_port), true);
    if (fd < 0)
        return fail(CONVOY_ERR_RESOURCE, "cannot listen on loopback: %s", text_errno(errno));
    process_close_guarded(*listener);
    setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &(int){0}, sizeof(int));
    *listener = fd;
    return CONVOY_OK;
}

bool socket_set_orderly(int fd, bool orderly)
{
    struct linger linger = {.l_onoff = !orderly};
    return setsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof linger) == 0;
}

bool socket_is_acknowledged(int fd)
{
    int bytes = 0;
    ioctl(fd, SIOCOUTQ, &bytes);
    return bytes == 0;
}

static struct end end_of(const union endpoint *endpoint)
{
    struct end end = {.port = endpoint->v4.sin_port};
    memcpy(end.address, ip_of(&endpoint->any).bytes, sizeof end.address);
    return end;
}

struct ends socket_ends(int fd, bool dialled)
{
    union endpoint own = {0}, other = {0};
    if (getsockname(fd, &own.any, &(socklen_t){sizeof own}) != 0 ||
        getpeername(fd, &other.any, &(socklen_t){sizeof other}) != 0)
        return (struct ends){0};
    return (struct ends){end_of(dialled ? &own : &other), end_of(dialled ? &other : &own)};
}
