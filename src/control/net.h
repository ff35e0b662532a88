/* Which addresses a member gives out, and which of a peer's it tries. */
#ifndef CONVOY_CONTROL_NET_H
#define CONVOY_CONTROL_NET_H

#include "base/settings.h"
#include "control/card.h"
#include "topo/interfaces.h"

enum { MAX_ENDPOINTS = 8 };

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

/* May ask the name service. Returns how many endpoints it found; with none, *error says why. */
int net_resolve(const char *host, int port, union endpoint endpoints[MAX_ENDPOINTS],
                const char **error);

bool net_is_loopback(const union endpoint *endpoint);

/* A card's addresses that are worth dialling, those on a subnet of this host first. */
int net_candidates(const struct settings *settings, const struct card *self,
                   const struct card *peer, union endpoint endpoints[MAX_ENDPOINTS]);

/* The allowed interfaces that lead to `peer`, in that order. Returns how many there are. */
int net_interfaces_toward(const struct settings *settings, const struct card *self,
                          const struct card *peer, char names[MAX_ENDPOINTS][IF_NAMESIZE]);

/* Lists the addresses at which others are to dial a socket that is bound to `listener`. */
void net_advertise(const struct settings *settings, const union endpoint *listener,
                   char address[ADDRESS_SIZE]);

#endif
