/* A UCX context and worker, set up to leave the application alone. */
#ifndef CONVOY_UCX_GLUE_CONTEXT_H
#define CONVOY_UCX_GLUE_CONTEXT_H

#include "base/table.h"
#include "wire/transport.h"

/* Some headers of newer UCX use this keyword, which strict C11 lacks. */
#define asm __asm__
#include <ucp/api/ucp.h>

struct ucx_option {
    const char *key, *value;
    bool required; /* the path depends on it, so the user's UCX_ variable does not override it */
};

struct ucx {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t address_size;
    const struct log *log;
};

/* All of these leave the reason for a failure as the thread's last error. */
bool ucx_open(struct ucx *ucx, const struct ucx_option *options, size_t count,
              const struct log *log);
bool ucx_open_port(struct ucx *ucx, const char *port, const struct settings *settings, int peers);
void ucx_close(struct ucx *ucx);

void ucx_put_address(const struct ucx *ucx, struct writer *offer);

/* An endpoint in peer-error mode to the worker whose address comes next in `offer`, or NULL. */
ucp_ep_h ucx_connect(const struct ucx *ucx, struct reader offer, ucp_err_handler_t on_failure);

/* UCX asserts, or gives up for good, where it runs out of descriptors. Ask before calling it. */
bool ucx_has_descriptors(unsigned count);

/* Call before anything that makes UCX look for its transports. */
void ucx_load_modules(void);

/* Records that `action` failed, with what UCX logged about it, and returns false. */
bool ucx_fail(const char *action, ucs_status_t status);

/* Goes round each call of UCX: first with a log, for UCX's lines on this thread, and then with
 * NULL. In between no floating-point exception traps, since UCX raises some. Pairs may nest. */
void ucx_capture(const struct log *log);

/* Of what UCX has logged so far, ucx_fail will say nothing. */
void ucx_forget_complaint(void);

void ucx_describe(const struct ucx *ucx, ucp_ep_h endpoint, convoy_path_info *info);

struct transport *ucx_open_rdma(const char *port, const struct settings *settings, int peers);
struct transport *ucx_open_tcp(const char *interface, int family, const struct settings *settings);

#endif
