/* Which addresses a member gives out, and which of a peer's it tries. Host names are resolved only
 * where a user gave one: members tell each other numbers, because a host's own name so often
 * resolves to loopback or to nothing. */
#include "control/net.h"

#include "base/macros.h"
#include "base/process.h"
#include "base/text.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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
    struct ip ip = ip_of(&endpoint->any);
    return ip.size == 4 ? ip.bytes[0] == 127 : IN6_IS_ADDR_LOOPBACK(&endpoint->v6.sin6_addr);
}

static bool parse_numeric(const char *host, int port, union endpoint *endpoint)
{
    memset(endpoint, 0, sizeof *endpoint);
    if (inet_pton(AF_INET, host, &endpoint->v4.sin_addr) == 1)
        endpoint->any.sa_family = AF_INET;
    else if (inet_pton(AF_INET6, host, &endpoint->v6.sin6_addr) == 1)
        endpoint->any.sa_family = AF_INET6;
    endpoint_set_port(endpoint, port);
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
            endpoint_set_port(&endpoints[count++], port);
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

static bool is_wildcard(const union endpoint *endpoint)
{
    return endpoint->any.sa_family == AF_INET ? endpoint->v4.sin_addr.s_addr == INADDR_ANY
                                              : IN6_IS_ADDR_UNSPECIFIED(&endpoint->v6.sin6_addr);
}

void net_advertise(const struct settings *settings, const union endpoint *listener,
                   char address[ADDRESS_SIZE])
{
    struct ip ip = ip_of(&listener->any);
    int port = ntohs(listener->v4.sin_port);
    address[0] = '\0';
    if (!is_wildcard(listener)) {
        append_address(address, &ip, port);
        return;
    }
    struct interfaces interfaces;
    interfaces_scan(&interfaces, settings->interfaces);
    for (size_t size = 4, listed = 0; size <= ip.size; size *= 4) {
        for (int i = 0; i < interfaces.count && listed < MAX_ENDPOINTS; i++) {
            const struct interface *item = &interfaces.items[i];
            if (item->allowed && !item->loopback && item->address.size == size) {
                append_address(address, &item->address, port);
                listed++;
            }
        }
    }
    if (!address[0])
        text_format(address, ADDRESS_SIZE, "127.0.0.1:%d", port);
}
