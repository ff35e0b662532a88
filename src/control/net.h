/* Which addresses a member gives out, and which of a peer's it tries. */
#ifndef CONVOY_CONTROL_NET_H
#define CONVOY_CONTROL_NET_H

#include "base/settings.h"
#include "control/card.h"
#include "topo/interfaces.h"

/* What a card lists of each family. */
enum { MAX_IPV4 = 8, MAX_IPV6 = 4, MAX_ENDPOINTS = MAX_IPV4 + MAX_IPV6 };

union endpoint {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static inline socklen_t endpoint_size(const union endpoint *endpoint)
{
    return endpoint->any.sa_family == AF_INET ? sizeof endpoint->v4 : sizeof endpoint->v6;
}

static inline void endpoint_set_port(union endpoint *endpoint, int port)
{
    endpoint->v4.sin_port = htons((uint16_t)port); /* at the same place in both families */
}

/* With port 0, and no scope. */
union endpoint endpoint_of(const struct ip *ip);

/* May ask the name service. Returns how many endpoints it found; with none, *error says why. */
int net_resolve(const char *host, int port, union endpoint endpoints[MAX_ENDPOINTS],
                const char **error);

bool net_is_loopback(const union endpoint *endpoint);

/* A card's addresses that are worth dialling, those on a subnet of this host first. */
int net_candidates(const struct settings *settings, const struct card *self,
                   const struct card *peer, union endpoint endpoints[MAX_ENDPOINTS]);

/* How many addresses of a family `card` lists that `other` does not. */
unsigned net_count_distinct(const struct card *card, const struct card *other, int family);

/* What the two cards themselves show to part their members, with the remedy; or NULL. */
const char *net_obstacle(const struct card *self, const struct card *peer);

/* This host's address from which traffic to `to` would leave. NULL if there is no route. */
const struct interface *net_source(const struct interfaces *interfaces, const union endpoint *to);

/* Lists the addresses at which others are to dial a socket that is bound to `listener`. */
void net_advertise(const struct settings *settings, const union endpoint *listener,
                   char address[ADDRESS_SIZE]);

#endif
