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

_Static_assert(MAX_IPV4 * sizeof "255.255.255.255:65535" +
                       MAX_IPV6 * sizeof "[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff]:65535" <=
                   ADDRESS_SIZE,
               "a card has room for its addresses");

static void append_address(char list[ADDRESS_SIZE], const struct ip *ip, int port)
{
    text_append(list, ADDRESS_SIZE, ip->size == 4 ? "%s%s:%d" : "%s[%s]:%d", list[0] ? "," : "",
                ip_format(ip).text, port);
}

union endpoint endpoint_of(const struct ip *ip)
{
    union endpoint endpoint = {.v6.sin6_family = ip->size == 4 ? AF_INET : AF_INET6};
    memcpy(ip->size == 4 ? (void *)&endpoint.v4.sin_addr : &endpoint.v6.sin6_addr, ip->bytes,
           ip->size);
    return endpoint;
}

bool net_is_loopback(const union endpoint *endpoint)
{
    struct ip ip = ip_of(&endpoint->any);
    return ip_is_loopback(&ip);
}

static bool needs_scope(const union endpoint *endpoint)
{
    return endpoint->any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&endpoint->v6.sin6_addr);
}

/* A scoped address may lie behind any interface, so it is added once for each. */
static int add_endpoint(const struct interfaces *interfaces, union endpoint endpoint,
                        union endpoint endpoints[MAX_ENDPOINTS], int count)
{
    if (!needs_scope(&endpoint) && count < MAX_ENDPOINTS)
        endpoints[count++] = endpoint;
    for (int i = 0; needs_scope(&endpoint) && i < interfaces->count && count < MAX_ENDPOINTS; i++) {
        const struct interface *item = &interfaces->items[i];
        if (item->rank == RANK_SCOPED && item->allowed) {
            endpoint.v6.sin6_scope_id = if_nametoindex(item->name);
            endpoints[count++] = endpoint;
        }
    }
    return count;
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
    if (parse_numeric(host, port, &endpoints[0])) {
        struct interfaces interfaces;
        if (!needs_scope(&endpoints[0]))
            return 1;
        interfaces_scan(&interfaces, "");
        *error = "it is link-local, and no interface here is";
        return add_endpoint(&interfaces, endpoints[0], endpoints, 0);
    }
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

/* Connecting a datagram socket sends nothing, but makes the kernel choose a route. The size is 0 if
 * there is none. */
static struct ip source_toward(const union endpoint *to)
{
    union endpoint source = {0};
    socklen_t size = sizeof source;
    int fd = socket(to->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        process_note_failure(errno);
        return (struct ip){0};
    }
    bool found =
        connect(fd, &to->any, endpoint_size(to)) == 0 && getsockname(fd, &source.any, &size) == 0;
    close(fd);
    return ip_of(found ? &source.any : NULL);
}

const struct interface *net_source(const struct interfaces *interfaces, const union endpoint *to)
{
    struct ip source = source_toward(to);
    return interfaces_find(interfaces, &source, false);
}

/* Both ends of a pair order their shared subnets alike, and so try them in step. */
static int compare_endpoints(const void *left, const void *right)
{
    struct ip a = ip_of(left), b = ip_of(right);
    return a.size != b.size ? (int)a.size - (int)b.size : memcmp(a.bytes, b.bytes, a.size);
}

static bool is_allowed(const struct interfaces *interfaces, const union endpoint *endpoint)
{
    if (!interfaces->restricted || needs_scope(endpoint))
        return true;
    const struct interface *source = net_source(interfaces, endpoint);
    return source && source->allowed;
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
            /* An address that this host has too, like a container bridge's, leads back here. */
            if (!interfaces_find(interfaces, &ip, false) &&
                (interfaces_find(interfaces, &ip, true) != NULL) == near &&
                is_allowed(interfaces, &all[i]))
                count = add_endpoint(interfaces, all[i], endpoints, count);
        }
    }
    return count;
}

/* The addresses that the peer listed may have gone since. Unless it listens on just one of them,
 * loopback then still reaches it. */
static int choose_local(const struct card *peer, union endpoint *endpoint)
{
    union endpoint all[MAX_ENDPOINTS];
    int total = parse_list(peer->address, all);
    if (total == 0)
        return 0;
    *endpoint = all[0];
    if (net_is_loopback(endpoint))
        return 1;
    struct ip source = source_toward(endpoint), listed = ip_of(&endpoint->any);
    if (total > 1 || source.size != listed.size ||
        memcmp(source.bytes, listed.bytes, listed.size) != 0)
        parse_numeric("127.0.0.1", ntohs(endpoint->v4.sin_port), endpoint);
    return 1;
}

int net_candidates(const struct settings *settings, const struct card *self,
                   const struct card *peer, union endpoint endpoints[MAX_ENDPOINTS])
{
    if (self->network == peer->network)
        return choose_local(peer, endpoints);
    struct interfaces interfaces;
    interfaces_scan(&interfaces, settings->interfaces);
    return choose_remote(&interfaces, peer, endpoints);
}

unsigned net_count_distinct(const struct card *card, const struct card *other, int family)
{
    union endpoint own[MAX_ENDPOINTS], theirs[MAX_ENDPOINTS];
    int own_count = parse_list(card->address, own),
        their_count = parse_list(other->address, theirs);
    unsigned count = 0;
    for (int i = 0; i < own_count; i++) {
        bool distinct = own[i].any.sa_family == family;
        for (int j = 0; j < their_count; j++)
            distinct &= compare_endpoints(&own[i], &theirs[j]) != 0;
        count += distinct;
    }
    return count;
}

/* A card lists its best address first. */
static bool is_link_local(const struct card *card)
{
    union endpoint all[MAX_ENDPOINTS];
    struct ip best = ip_of(parse_list(card->address, all) > 0 ? &all[0].any : NULL);
    return best.size > 0 && ip_is_link_local(&best);
}

static bool share_family(const struct card *a, const struct card *b, int family)
{
    return net_count_distinct(a, b, family) > 0 && net_count_distinct(b, a, family) > 0;
}

const char *net_obstacle(const struct card *self, const struct card *peer)
{
    if (self->network == peer->network)
        return NULL;
    if (is_link_local(self) || is_link_local(peer))
        return "a host has only link-local addresses; give it one that the other can reach";
    if (share_family(self, peer, AF_INET) || share_family(self, peer, AF_INET6))
        return NULL;
    return "the two hosts do not both have an IPv4 or both an IPv6 address of their own";
}

static bool is_wildcard(const union endpoint *endpoint)
{
    return endpoint->any.sa_family == AF_INET ? endpoint->v4.sin_addr.s_addr == INADDR_ANY
                                              : IN6_IS_ADDR_UNSPECIFIED(&endpoint->v6.sin6_addr);
}

/* Scoped addresses are a last resort, since each costs a dial on every interface. */
static void list_best(const struct interfaces *interfaces, bool has_ipv6, int port,
                      char address[ADDRESS_SIZE])
{
    int room[] = {MAX_IPV4, has_ipv6 ? MAX_IPV6 : 0};
    bool leads_here = false;
    for (enum rank rank = 0; rank < (leads_here ? RANK_SCOPED : RANK_LOOPBACK); rank++) {
        for (int i = 0; i < interfaces->count; i++) {
            const struct interface *item = &interfaces->items[i];
            if (item->rank != rank || !item->allowed || room[item->address.size == 16]-- <= 0)
                continue;
            append_address(address, &item->address, port);
            leads_here |= rank < RANK_GATEWAY;
        }
    }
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
    list_best(&interfaces, ip.size == 16, port, address);
    if (!address[0])
        text_format(address, ADDRESS_SIZE, "127.0.0.1:%d", port);
}
