/* The tcp path: one connection for each rail, between two endpoints of UCX's transport layer.
 *
 * UCX's protocol layer would first connect each pair a second time, to exchange what the offers
 * carry anyway. 1.13 aborts if a peer dies during that, and no version can close an endpoint whose
 * socket is full.
 *
 * Each end begins with a greeting, and sends nothing more until it has the other's. */
#include "network.h"
#include "port.h"

#include "base/process.h"
#include "base/text.h"

#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>

enum { GREETING_ID, BATCH_ID, RUN_ID };

struct greeting {
    uint64_t token;
    uint64_t key; /* of the receiver's gate */
};

struct tcp {
    struct network network;
    struct port port;
    struct list opening; /* rails that lack a greeting, either way */
    struct list refused; /* rails with batches that UCX had no room for */
};

struct tcp_rail {
    struct network_rail rail;
    uct_ep_h endpoint;
    struct list opening_node, refused_node;
    uint64_t their_key;
    int dialled; /* see port_connect */
    bool pass;   /* of the gate */
    bool connected, greeted, heard;
};

static struct tcp *tcp_of(struct transport *transport)
{
    return container_of(transport, struct tcp, network.transport);
}

static struct tcp_rail *tcp_rail_of(struct network_rail *rail)
{
    return container_of(rail, struct tcp_rail, rail);
}

static void capture(const struct tcp *tcp)
{
    ucx_capture(&tcp->port.settings->log);
}

/* ---- Frames ---- */

static ucs_status_t send_message(struct network_rail *base, const void *header, size_t header_size,
                                 const void *bytes, size_t size, struct packet *packet)
{
    struct tcp *tcp = tcp_of(&base->network->transport);
    struct tcp_rail *rail = tcp_rail_of(base);
    ucs_status_t status = UCS_ERR_NO_RESOURCE;
    if (likely(list_empty(&rail->opening_node))) {
        uct_iov_t parts[] = {{.buffer = (void *)header, .length = header_size, .count = 1},
                             {.buffer = (void *)bytes, .length = size, .count = 1}};
        capture(tcp);
        status =
            uct_ep_am_short_iov(rail->endpoint, packet ? BATCH_ID : RUN_ID, parts, COUNT_OF(parts));
        ucx_capture(NULL);
    }
    if (status == UCS_ERR_NO_RESOURCE && packet && list_empty(&rail->refused_node))
        list_append(&tcp->refused, &rail->refused_node);
    return status;
}

static ucs_status_t arrive(struct tcp *tcp, size_t header_size, const char *bytes, size_t size)
{
    if (size >= header_size)
        batches_arrive(&tcp->network, bytes, header_size, bytes + header_size, size - header_size);
    return UCS_OK;
}

static ucs_status_t take_batch(void *tcp, void *bytes, size_t size, unsigned flags)
{
    (void)flags;
    return arrive(tcp, sizeof(struct header), bytes, size);
}

static ucs_status_t take_run(void *tcp, void *bytes, size_t size, unsigned flags)
{
    (void)flags;
    return arrive(tcp, sizeof(struct run_header), bytes, size);
}

static ucs_status_t endpoint_failed(void *port, uct_ep_h endpoint, ucs_status_t status)
{
    (void)status; /* 1.13 calls every failure a timeout */
    const struct table *rails = &container_of(port, struct tcp, port)->network.rails;
    for (size_t i = 0; i < rails->capacity; i++) {
        struct network_rail *rail = rails->slots[i].value;
        if (!rail || tcp_rail_of(rail)->endpoint != endpoint || rail->rail.error)
            continue;
        rail->rail.error = tcp_rail_of(rail)->heard
                               ? "the connection was closed or reset"
                               : "the connection was refused, or no route leads there";
    }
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
    struct network_rail *rail = table_get(&tcp->network.rails, greeting.token);
    if (rail)
        tcp_rail_of(rail)->heard = true;
    return UCS_OK;
}

/* The gate holds only a few connections that have yet to show the key. So what UCX writes on
 * connecting is held back for the greeting. */
static void cork(const struct tcp_rail *rail, int corked)
{
    if (rail->dialled >= 0)
        setsockopt(rail->dialled, IPPROTO_TCP, TCP_CORK, &corked, sizeof corked);
}

static void greet(struct tcp_rail *rail)
{
    struct greeting greeting = {rail->rail.their_token, rail->their_key};
    uct_iov_t part = {.buffer = &greeting, .length = sizeof greeting, .count = 1};
    ucs_status_t status = uct_ep_am_short_iov(rail->endpoint, GREETING_ID, &part, 1);
    rail->greeted = status == UCS_OK;
    if (rail->greeted)
        cork(rail, false);
    else if (status != UCS_ERR_NO_RESOURCE)
        note_error(&rail->rail, status);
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
    tcp->network.transport.spent = tcp->port.gate.listener < 0;
    list_each (struct tcp_rail, rail, &tcp->opening, opening_node)
        if (rail->dialled < 0 && !rail->heard)
            rail->rail.rail.error =
                "no file descriptor is left to accept the connection (ulimit -n)";
}

static bool advance_openings(struct tcp *tcp)
{
    bool moved = false;
    list_each_safe (struct tcp_rail, rail, &tcp->opening, opening_node) {
        if (rail->connected && !rail->greeted && !rail->rail.rail.error)
            greet(rail);
        if (rail->greeted && rail->heard) {
            end_opening(tcp, rail);
            moved = true;
        } else if (rail->rail.rail.error || rail->dialled >= 0) {
            gate_withdraw(&tcp->port.gate, &rail->pass);
        }
    }
    return moved;
}

static void close_rail(struct rail *base)
{
    struct tcp_rail *rail = tcp_rail_of(rail_of(base));
    struct tcp *tcp = tcp_of(&rail->rail.network->transport);
    batches_close(&rail->rail);
    batches_abandon(&rail->rail);
    list_remove(&rail->refused_node);
    end_opening(tcp, rail);
    capture(tcp);
    if (rail->endpoint)
        uct_ep_destroy(rail->endpoint);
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
    put_u64(offer, rail->rail.token);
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
    static const struct rail_methods methods = {batches_reserve, batches_commit, batches_peek,
                                                batches_consume, close_rail};
    struct tcp *tcp = tcp_of(transport);
    struct tcp_rail *rail = calloc(1, sizeof *rail);
    if (!rail || !batches_open(&rail->rail, &tcp->network)) {
        free(rail);
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    struct rail *base = &rail->rail.rail;
    base->methods = &methods;
    base->send_run = batches_send_run;
    rail->dialled = -1;
    list_init(&rail->refused_node);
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
    struct tcp_rail *rail = tcp_rail_of(rail_of(base));
    struct tcp *tcp = tcp_of(&rail->rail.network->transport);
    rail->rail.their_token = get_u64(&offer);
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
    bool connected =
        port_connect(&tcp->port, rail->endpoint, device.data, endpoint.data, &rail->dialled);
    ucx_capture(NULL);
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
    batches_flush(transport);
    capture(tcp);
    if (unlikely(tcp->port.gate.passes > 0))
        accept_connections(tcp);
    bool moved = port_progress(&tcp->port);
    if (unlikely(!list_empty(&tcp->opening)))
        moved |= advance_openings(tcp);
    ucx_capture(NULL);
    list_each_safe (struct tcp_rail, rail, &tcp->refused, refused_node) {
        moved |= batches_resend(&rail->rail);
        if (list_empty(&rail->rail.in_flight))
            list_remove(&rail->refused_node);
    }
    return moved;
}

/* The event descriptor does not cover the listener. */
static int arm(struct transport *transport)
{
    struct tcp *tcp = tcp_of(transport);
    batches_settle(&tcp->network);
    return tcp->port.gate.passes > 0 || tcp->port.is_unscreened ? ARM_BLIND : tcp->port.event_fd;
}

static void destroy(struct transport *transport)
{
    struct tcp *tcp = tcp_of(transport);
    capture(tcp);
    port_close(&tcp->port);
    ucx_capture(NULL);
    batches_destroy(&tcp->network);
    free(tcp);
}

static bool set_handlers(struct tcp *tcp)
{
    static const uct_am_callback_t handlers[] = {
        [GREETING_ID] = take_greeting, [BATCH_ID] = take_batch, [RUN_ID] = take_run};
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
                                                     .flush = batches_flush,
                                                     .arm = arm,
                                                     .destroy = destroy};
    struct tcp *tcp = calloc(1, sizeof *tcp);
    if (!tcp) {
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    tcp->network.transport.methods = &methods;
    tcp->network.is_tcp = true;
    tcp->network.send = send_message;
    list_init(&tcp->opening);
    list_init(&tcp->refused);
    batches_init(&tcp->network);
    /* Loading its modules may start a thread, which must not take the application's signals. */
    sigset_t previous;
    process_block_signals(&previous);
    ucx_capture(&settings->log);
    bool opened =
        port_open(&tcp->port, interface, family, settings, endpoint_failed) && set_handlers(tcp);
    ucx_capture(NULL);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (opened)
        return &tcp->network.transport;
    destroy(&tcp->network.transport);
    return NULL;
}
