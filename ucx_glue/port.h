/* UCX's TCP interface on one address: its settings, its listener and its sockets. */
#ifndef CONVOY_UCX_GLUE_PORT_H
#define CONVOY_UCX_GLUE_PORT_H

#include "context.h"
#include "gate.h"

#include <uct/api/uct.h>

enum { UCX_ADDRESS_MAX = 64 }; /* of each part */

struct port {
    const struct settings *settings;
    uct_md_h domain;
    ucs_async_context_t *async;
    uct_worker_h worker;
    uct_iface_h interface;
    int event_fd;
    int number;
    struct ip address;
    struct gate gate;
    bool is_unscreened; /* UCX has accepted what the gate has not seen, and must not poll */
    uint8_t device_address[UCX_ADDRESS_MAX];
    size_t device_address_size, endpoint_address_size;
};

/* These are called within ucx_capture, and leave the reason for a failure as the last error. */

/* `on_failure` is given `port` and an endpoint. After a failure the port must still be closed. */
bool port_open(struct port *port, const char *interface, int family,
               const struct settings *settings, uct_error_handler_t on_failure);
void port_close(struct port *port);

/* One of the two endpoints dials. *dialled is its socket if that is this one, and otherwise -1. */
bool port_connect(struct port *port, uct_ep_h endpoint, const void *device_address,
                  const void *endpoint_address, int *dialled);

/* Has UCX accept the connections that wait, and the gate screen them. */
bool port_accept(struct port *port);

/* Returns whether anything happened. */
bool port_progress(struct port *port);

#endif
