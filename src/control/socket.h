/* The control plane's sockets. All are non-blocking, and guarded against forks. */
#ifndef CONVOY_CONTROL_SOCKET_H
#define CONVOY_CONTROL_SOCKET_H

#include "control/net.h"

/* Listens where the settings say; or else on loopback, or with `beyond_host` on all interfaces. */
convoy_status socket_listen(const struct settings *settings, bool beyond_host, int *fd,
                            char address[ADDRESS_SIZE]);

/* These return -1 and set errno on failure. A dialled socket may still be connecting. */
int socket_dial(const union endpoint *endpoint);
int socket_accept(int listener, const struct settings *settings);

#endif
