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

/* Moves a listener on all interfaces to loopback, at the same port. */
convoy_status socket_keep_to_host(int *listener);

/* Whether closing the socket, also by the death of the process, sends a FIN rather than a reset. */
bool socket_set_orderly(int fd, bool orderly);

/* Whether the other end's kernel has all that was sent. */
bool socket_is_acknowledged(int fd);

/* A connection as one end sees it. Zeros if it cannot tell. */
struct ends {
    struct end {
        uint8_t address[16];
        uint16_t port;
    } dialler, acceptor;
};
struct ends socket_ends(int fd, bool dialled);

#endif
