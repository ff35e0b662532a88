/* The tcp path: one connection for each rail, between two endpoints of UCX's transport layer.
 *
 * UCX's protocol layer would first connect each pair a second time, to exchange what the offers
 * carry anyway. 1.13 aborts if a peer dies during that, and no version can close an endpoint whose
 * socket is full.
 *
 * Each end begins with a greeting, and sends nothing more until it has the other's. */
#include "port.h"
#include "rails.h"

#include "base/process.h"
#include "base/text.h"

#include <linux/tcp.h>
#include <stdlib.h>
#include <string.h>

enum { GREETING_ID, BATCH_ID };

/* Up to here a copy costs less than having the kernel gather the parts. */
#define GATHER_MIN (8 * KIB)

enum { BATCHES_PER_TUNING = 64 };

struct greeting {
    uint64_t token;
    uint64_t key; /* of the receiver's gate */
};

/* With the 5 bytes that UCX puts before it, this leaves a batch aligned in UCX's buffer. */
struct __attribute__((packed)) prefix {
    char unused[3];
    uint64_t token;
};

struct tcp {
    struct transport transport;
    struct port port;
    struct rails rails;
    struct list opening; /* rails that lack a greeting, either way */
};

struct tcp_rail {
    struct rail rail;
    struct tcp *tcp;
    uct_ep_h endpoint;
    uct_pending_req_t drained;
    struct list opening_node;
    uint64_t token, their_token, their_key;
    int socket; /* -1 until it is known */
    int window; /* see leave_slack */
    unsigned batches;
    bool pass; /* of the gate */
    bool has_dialled, connected, greeted, heard;
    bool is_full; /* UCX holds the end of a batch, which needs progress to leave */
};

static struct tcp *tcp_of(struct transport *transport)
{
    return container_of(transport, struct tcp, transport);
}

static struct tcp_rail *rail_of(struct rail *rail)
{
    return container_of(rail, struct tcp_rail, rail);
}

static void capture(const struct tcp *tcp)
{
    ucx_capture(&tcp->port.settings->log);
}

static void note_failure(struct tcp_rail *rail)
{
    rail_fail(&rail->rail, rail->heard ? "the connection was closed or reset"
                                       : "the connection was refused, or no route leads there");
}

/* ---- Batches ---- */

static void set_full(struct tcp_rail *rail, bool is_full)
{
    rail->tcp->transport.unfinished += (size_t)is_full - rail->is_full;
    rail->is_full = is_full;
}

static ucs_status_t note_drained(uct_pending_req_t *request)
{
    set_full(container_of(request, struct tcp_rail, drained), false);
    return UCS_OK;
}

static void forget_request(uct_pending_req_t *request, void *argument)
{
    (void)request, (void)argument;
}

/* Linux acknowledges a packet as it comes in only if that leaves the window as wide as it was, and
 * otherwise inside the call that reads it, which delays the answer. So the window is kept a little
 * short of the buffer. The kernel still grows both as it sees fit. */
static void leave_slack(struct tcp_rail *rail)
{
    int window = 0;
    getsockopt(rail->socket, IPPROTO_TCP, TCP_WINDOW_CLAMP, &window, &(socklen_t){sizeof window});
    if (window == rail->window || window < (int)(2 * FRAME_MAX))
        return;
    rail->window = window - MIN(window / 8, (int)FRAME_MAX);
    setsockopt(rail->socket, IPPROTO_TCP, TCP_WINDOW_CLAMP, &rail->window, sizeof rail->window);
}

static size_t pack(void *to, void *argument)
{
    const uct_iov_t *parts = argument;
    memcpy(to, parts[0].buffer, parts[0].length);
    if (parts[1].length > 0)
        memcpy((char *)to + parts[0].length, parts[1].buffer, parts[1].length);
    return parts[0].length + parts[1].length;
}

static ucs_status_t send_copy(uct_ep_h endpoint, uct_iov_t parts[2])
{
    ssize_t size = uct_ep_am_bcopy(endpoint, BATCH_ID, pack, parts, 0);
    return size < 0 ? (ucs_status_t)size : UCS_OK;
}

/* UCX writes from the caller's memory to the socket, and copies only what that does not take. */
static bool send_batch(struct rail *base, const void *head, size_t head_size, const void *body,
                       size_t size)
{
    struct tcp_rail *rail = rail_of(base);
    if (rail->is_full || !list_empty(&rail->opening_node))
        return false;
    char start[sizeof(struct prefix) + sizeof(struct run_header)];
    memcpy(start, &(struct prefix){.token = rail->their_token}, sizeof(struct prefix));
    memcpy(start + sizeof(struct prefix), head, head_size);
    uct_iov_t parts[] = {{.buffer = start, .length = sizeof(struct prefix) + head_size, .count = 1},
                         {.buffer = (void *)body, .length = size, .count = 1}};
    capture(rail->tcp);
    ucs_status_t status =
        size > GATHER_MIN ? uct_ep_am_short_iov(rail->endpoint, BATCH_ID, parts, COUNT_OF(parts))
                          : send_copy(rail->endpoint, parts);
    if (status != UCS_OK && status != UCS_ERR_NO_RESOURCE)
        note_failure(rail);
    else if (!base->error)
        set_full(rail, uct_ep_pending_add(rail->endpoint, &rail->drained, 0) == UCS_OK);
    ucx_capture(NULL);
    if (++rail->batches % BATCHES_PER_TUNING == 0 && !base->error)
        leave_slack(rail);
    return status == UCS_OK;
}

static uint64_t count_traffic(struct rail *rail)
{
    struct tcp_info info = {0};
    getsockopt(rail_of(rail)->socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_bytes_acked + info.tcpi_bytes_received;
}

static ucs_status_t take_batch(void *argument, void *bytes, size_t size, unsigned flags)
{
    (void)flags;
    const struct tcp *tcp = argument;
    struct prefix prefix;
    if (size < sizeof prefix)
        return UCS_OK;
    memcpy(&prefix, bytes, sizeof prefix);
    rails_deliver(&tcp->rails, prefix.token, (char *)bytes + sizeof prefix, size - sizeof prefix);
    return UCS_OK;
}

static ucs_status_t endpoint_failed(void *port, uct_ep_h endpoint, ucs_status_t status)
{
    (void)status; /* 1.13 calls every failure a timeout */
    const struct table *rails = &container_of(port, struct tcp, port)->rails.by_token;
    for (size_t i = 0; i < rails->capacity; i++)
        if (rails->slots[i].value && rail_of(rails->slots[i].value)->endpoint == endpoint)
            note_failure(rail_of(rails->slots[i].value));
    return UCS_OK;
}

/* ---- Opening ---- */

static ucs_status_t take_greeting(void *argument, void *bytes, size_t size, unsigned flags)
{
    (void)flags;
    struct tcp *tcp = argument;
    struct greeting greeting;
    if (size != sizeof greeting)
        return UCS_OK;
    memcpy(&greeting, bytes, size);
    struct rail *rail = table_get(&tcp->rails.by_token, greeting.token);
    if (rail)
        rail_of(rail)->heard = true;
    return UCS_OK;
}

static void note_admission(struct gate *gate, int socket, uint64_t token)
{
    struct rail *rail =
        table_get(&container_of(gate, struct tcp, port.gate)->rails.by_token, token);
    if (rail && !rail_of(rail)->has_dialled)
        rail_of(rail)->socket = socket;
}

/* The gate holds only a few connections that have yet to show the key. So what UCX writes on
 * connecting is held back for the greeting. */
static void cork(const struct tcp_rail *rail, int corked)
{
    if (rail->has_dialled)
        setsockopt(rail->socket, IPPROTO_TCP, TCP_CORK, &corked, sizeof corked);
}

static void greet(struct tcp_rail *rail)
{
    struct greeting greeting = {rail->their_token, rail->their_key};
    uct_iov_t part = {.buffer = &greeting, .length = sizeof greeting, .count = 1};
    ucs_status_t status = uct_ep_am_short_iov(rail->endpoint, GREETING_ID, &part, 1);
    rail->greeted = status == UCS_OK;
    if (rail->greeted)
        cork(rail, false);
    else if (status != UCS_ERR_NO_RESOURCE)
        note_failure(rail);
}

static void end_opening(struct tcp *tcp, struct tcp_rail *rail)
{
    gate_withdraw(&tcp->port.gate, &rail->pass);
    list_remove(&rail->opening_node);
}

/* It cannot be told whose connections they were. */
static void accept_connections(struct tcp *tcp)
{
    if (port_accept(&tcp->port))
        return;
    log_line(&tcp->port.settings->log, LOG_WARNING, "cannot accept a link: %s",
             convoy_last_error());
    tcp->transport.spent = tcp->port.gate.listener < 0;
    list_each (struct tcp_rail, rail, &tcp->opening, opening_node)
        if (!rail->has_dialled && !rail->heard)
            rail_fail(&rail->rail,
                      "no file descriptor is left to accept the connection (ulimit -n)");
}

static bool advance_openings(struct tcp *tcp)
{
    bool moved = false;
    list_each_safe (struct tcp_rail, rail, &tcp->opening, opening_node) {
        if (rail->connected && !rail->greeted && !rail->rail.error)
            greet(rail);
        if (rail->greeted && rail->heard) {
            end_opening(tcp, rail);
            moved = true;
        } else if (rail->rail.error || rail->has_dialled) {
            gate_withdraw(&tcp->port.gate, &rail->pass);
        }
    }
    return moved;
}

static void close_rail(struct rail *base)
{
    struct tcp_rail *rail = rail_of(base);
    struct tcp *tcp = rail->tcp;
    table_remove(&tcp->rails.by_token, rail->token);
    set_full(rail, false);
    end_opening(tcp, rail);
    capture(tcp);
    if (rail->endpoint) {
        uct_ep_pending_purge(rail->endpoint, forget_request, NULL);
        uct_ep_destroy(rail->endpoint);
    }
    ucx_capture(NULL);
    free(rail);
}

static bool make_offer(struct tcp *tcp, struct tcp_rail *rail, struct writer *offer)
{
    const struct port *port = &tcp->port;
    uint8_t address[UCX_ADDRESS_MAX] = {0};
    uct_ep_params_t parameters = {.field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = port->interface};
    capture(tcp);
    ucs_status_t status = uct_ep_create(&parameters, &rail->endpoint);
    if (status == UCS_OK)
        status = uct_ep_get_address(rail->endpoint, (void *)address);
    bool made = status == UCS_OK || ucx_fail("create an endpoint", status);
    ucx_capture(NULL);
    put_u64(offer, rail->token);
    put_u64(offer, port->gate.key);
    put_block(offer, port->address.bytes, port->address.size);
    put_u32(offer, (uint32_t)port->number);
    put_block(offer, port->device_address, port->device_address_size);
    put_block(offer, address, port->endpoint_address_size);
    return made;
}

static struct rail *prepare(struct transport *transport, convoy_id peer, struct writer *offer)
{
    (void)peer;
    static const struct rail_methods methods = {.close = close_rail};
    static const struct network_methods network = {.send = send_batch,
                                                   .count_traffic = count_traffic};
    struct tcp *tcp = tcp_of(transport);
    struct tcp_rail *rail = calloc(1, sizeof *rail);
    if (!rail || !(rail->token = rails_add(&tcp->rails, &rail->rail))) {
        free(rail);
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    struct rail *base = &rail->rail;
    base->methods = &methods;
    base->network = &network;
    rail->tcp = tcp;
    rail->drained.func = note_drained;
    rail->socket = -1;
    list_append(&tcp->opening, &rail->opening_node);
    if (make_offer(tcp, rail, offer) && gate_admit(&tcp->port.gate, &rail->pass))
        return base;
    close_rail(base);
    return NULL;
}

/* UCX takes the other end's address for one of its own kind, and for another than its own. */
static const char *check_address(const struct port *port, struct reader ip, int number,
                                 struct reader device, struct reader endpoint)
{
    if (ip.left != port->address.size)
        return "one end uses IPv4 and the other IPv6";
    if (device.left != port->device_address_size || endpoint.left != port->endpoint_address_size)
        return "only one end uses loopback, or their versions of UCX do not match";
    if (number == port->number && memcmp(ip.data, port->address.bytes, ip.left) == 0)
        return "both ends have the same address";
    return NULL;
}

static bool connect_rail(struct rail *base, struct reader offer)
{
    struct tcp_rail *rail = rail_of(base);
    struct tcp *tcp = rail->tcp;
    rail->their_token = get_u64(&offer);
    rail->their_key = get_u64(&offer);
    struct reader ip = get_block(&offer);
    int number = (int)get_u32(&offer);
    struct reader device = get_block(&offer), endpoint = get_block(&offer);
    const char *obstacle =
        base->error ? base->error : check_address(&tcp->port, ip, number, device, endpoint);
    if (obstacle) {
        error_record(CONVOY_ANY_PEER, "%s", obstacle);
        return false;
    }
    capture(tcp);
    int dialled;
    bool connected = port_connect(&tcp->port, rail->endpoint, device.data, endpoint.data, &dialled);
    ucx_capture(NULL);
    rail->has_dialled = dialled >= 0;
    rail->socket = rail->has_dialled ? dialled : rail->socket;
    cork(rail, true);
    rail->connected = connected;
    return connected;
}

/* ---- The transport ---- */

static void describe(struct rail *rail, convoy_path_info *info)
{
    (void)rail;
    text_copy(info->transport, sizeof info->transport, "tcp");
}

static bool progress(struct transport *transport)
{
    struct tcp *tcp = tcp_of(transport);
    capture(tcp);
    if (unlikely(tcp->port.gate.passes > 0))
        accept_connections(tcp);
    bool moved = port_progress(&tcp->port);
    if (unlikely(!list_empty(&tcp->opening)))
        moved |= advance_openings(tcp);
    ucx_capture(NULL);
    return moved;
}

/* The event descriptor does not cover the listener. */
static int arm(struct transport *transport)
{
    struct tcp *tcp = tcp_of(transport);
    return tcp->port.gate.passes > 0 || tcp->port.is_unscreened ? ARM_BLIND : tcp->port.event_fd;
}

static void destroy(struct transport *transport)
{
    struct tcp *tcp = tcp_of(transport);
    capture(tcp);
    port_close(&tcp->port);
    ucx_capture(NULL);
    table_free(&tcp->rails.by_token);
    free(tcp);
}

static bool set_handlers(struct tcp *tcp)
{
    static const uct_am_callback_t handlers[] = {
        [GREETING_ID] = take_greeting, [BATCH_ID] = take_batch};
    ucs_status_t status = UCS_OK;
    for (size_t id = 0; id < COUNT_OF(handlers) && status == UCS_OK; id++)
        status = uct_iface_set_am_handler(tcp->port.interface, (uint8_t)id, handlers[id], tcp, 0);
    return status == UCS_OK || ucx_fail("receive active messages", status);
}

struct transport *ucx_open_tcp(const char *interface, int family, const struct settings *settings)
{
    static const struct transport_methods methods = {.prepare = prepare,
                                                     .connect = connect_rail,
                                                     .describe = describe,
                                                     .progress = progress,
                                                     .arm = arm,
                                                     .destroy = destroy};
    struct tcp *tcp = calloc(1, sizeof *tcp);
    if (!tcp) {
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    tcp->transport.methods = &methods;
    list_init(&tcp->opening);
    /* Loading its modules may start a thread, which must not take the application's signals. */
    sigset_t previous;
    process_block_signals(&previous);
    ucx_capture(&settings->log);
    bool opened =
        port_open(&tcp->port, interface, family, settings, endpoint_failed) && set_handlers(tcp);
    ucx_capture(NULL);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    tcp->port.gate.note_admission = note_admission;
    if (opened)
        return &tcp->transport;
    destroy(&tcp->transport);
    return NULL;
}
