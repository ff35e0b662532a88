/* Addresses, interfaces and sockets. All sockets are non-blocking and guarded against forks. */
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

/* Listens where the settings say; or else on loopback, or with `beyond_host` on all interfaces. */
convoy_status net_listen(const struct settings *settings, bool beyond_host, int *fd,
                         char address[ADDRESS_SIZE]);

/* These return -1 and set errno on failure. A dialled socket may still be connecting. */
int net_dial(const union endpoint *endpoint);
int net_accept(int listener, const struct settings *settings);

#endif
