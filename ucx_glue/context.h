/* A UCX context and worker, set up to leave the application alone. */
#ifndef CONVOY_UCX_GLUE_CONTEXT_H
#define CONVOY_UCX_GLUE_CONTEXT_H

#include "engine/transport.h"

#include <ucp/api/ucp.h>

/* UCX's default pools for sending and receiving, with room to grow. */
#define PINNED_FOR_PORT (128 * MIB)

/* `transport` is the prefix of a key that belongs to one, such as "TCP"; otherwise NULL. */
struct ucx_option {
    const char *transport, *key, *value;
    bool required; /* it defines the path, so the user's UCX_ variable does not override it */
};

struct ucx {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t address_size;
    const struct log *log;
};

/* All of these leave the reason for a failure as the thread's last error. */
bool ucx_open(struct ucx *ucx, uint64_t features, const struct ucx_option *options, size_t count,
              const struct log *log);
void ucx_close(struct ucx *ucx);

/* As ucx_open, with the TCP listener within `port_range`. The last option is room for its port. */
bool ucx_open_in_range(struct ucx *ucx, uint64_t features, struct ucx_option *options, size_t count,
                       const struct settings *settings);

/* An endpoint in peer-error mode, or NULL. */
ucp_ep_h ucx_connect(const struct ucx *ucx, struct reader address, ucp_err_handler_t on_failure);

/* Whether the limit on locked memory leaves room for a context on these RDMA ports. */
bool ucx_can_pin_buffers(const char *ports);

bool ucx_has_cuda_memory(const struct ucx *ucx);

/* Whether this build of UCX has a module of transports, such as "cuda". It loads nothing. */
bool ucx_has_module(const char *name);

/* Records that `action` failed, with what UCX logged about it, and returns false. */
bool ucx_fail(const char *action, ucs_status_t status);

/* UCX's log lines on this thread go to `log` from now on; with NULL, back to UCX's own handler. */
void ucx_capture(const struct log *log);

/* Shuts down the TCP connections behind a worker's event descriptor, so that no write can block. */
void ucx_cut_connections(int event_fd);

void ucx_describe(ucp_ep_h endpoint, convoy_path_info *info);

struct transport *ucx_open_network(enum path path, const char *device, int family,
                                   const struct settings *settings);

#endif
