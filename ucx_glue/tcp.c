/* The tcp path: one connection for each link, between two endpoints of UCX's transport layer.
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
    struct list opening; /* links that lack a greeting, either way */
    struct list refused; /* links with batches that UCX had no room for */
};

struct tcp_link {
    struct network_link link;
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

static struct tcp_link *tcp_link_of(struct network_link *link)
{
    return container_of(link, struct tcp_link, link);
}

static void capture(const struct tcp *tcp)
{
    ucx_capture(&tcp->port.settings->log);
}

/* ---- Frames ---- */

static ucs_status_t send_message(struct network_link *base, const void *header, size_t header_size,
                                 const void *bytes, size_t size, struct packet *packet)
{
    struct tcp *tcp = tcp_of(&base->network->transport);
    struct tcp_link *link = tcp_link_of(base);
    ucs_status_t status = UCS_ERR_NO_RESOURCE;
    if (likely(list_empty(&link->opening_node))) {
        uct_iov_t parts[] = {{.buffer = (void *)header, .length = header_size, .count = 1},
                             {.buffer = (void *)bytes, .length = size, .count = 1}};
        capture(tcp);
        status =
            uct_ep_am_short_iov(link->endpoint, packet ? BATCH_ID : RUN_ID, parts, COUNT_OF(parts));
        ucx_capture(NULL);
    }
    if (status == UCS_ERR_NO_RESOURCE && packet && list_empty(&link->refused_node))
        list_append(&tcp->refused, &link->refused_node);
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
    const struct table *links = &container_of(port, struct tcp, port)->network.links;
    for (size_t i = 0; i < links->capacity; i++) {
        struct network_link *link = links->slots[i].value;
        if (!link || tcp_link_of(link)->endpoint != endpoint || link->link.error)
            continue;
        link->link.error = tcp_link_of(link)->heard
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
    struct network_link *link = table_get(&tcp->network.links, greeting.token);
    if (link)
        tcp_link_of(link)->heard = true;
    return UCS_OK;
}

/* The gate holds only a few connections that have yet to show the key. So what UCX writes on
 * connecting is held back for the greeting. */
static void cork(const struct tcp_link *link, int corked)
{
    if (link->dialled >= 0)
        setsockopt(link->dialled, IPPROTO_TCP, TCP_CORK, &corked, sizeof corked);
}

static void greet(struct tcp_link *link)
{
    struct greeting greeting = {link->link.their_token, link->their_key};
    uct_iov_t part = {.buffer = &greeting, .length = sizeof greeting, .count = 1};
    ucs_status_t status = uct_ep_am_short_iov(link->endpoint, GREETING_ID, &part, 1);
    link->greeted = status == UCS_OK;
    if (link->greeted)
        cork(link, false);
    else if (status != UCS_ERR_NO_RESOURCE)
        note_error(&link->link, status);
}

static void end_opening(struct tcp *tcp, struct tcp_link *link)
{
    gate_withdraw(&tcp->port.gate, &link->pass);
    list_remove(&link->opening_node);
}

/* It cannot be told whose connections they were. */
static void accept_connections(struct tcp *tcp)
{
    if (port_accept(&tcp->port))
        return;
    log_line(&tcp->port.settings->log, LOG_WARNING, "cannot accept a link: %s",
             convoy_last_error());
    tcp->network.transport.spent = tcp->port.gate.listener < 0;
    list_each (struct tcp_link, link, &tcp->opening, opening_node)
        if (link->dialled < 0 && !link->heard)
            link->link.link.error =
                "no file descriptor is left to accept the connection (ulimit -n)";
}

static bool advance_openings(struct tcp *tcp)
{
    bool moved = false;
    list_each_safe (struct tcp_link, link, &tcp->opening, opening_node) {
        if (link->connected && !link->greeted && !link->link.link.error)
            greet(link);
        if (link->greeted && link->heard) {
            end_opening(tcp, link);
            moved = true;
        } else if (link->link.link.error || link->dialled >= 0) {
            gate_withdraw(&tcp->port.gate, &link->pass);
        }
    }
    return moved;
}

static void close_link(struct link *base)
{
    struct tcp_link *link = tcp_link_of(link_of(base));
    struct tcp *tcp = tcp_of(&link->link.network->transport);
    batches_close(&link->link);
    batches_abandon(&link->link);
    list_remove(&link->refused_node);
    end_opening(tcp, link);
    capture(tcp);
    if (link->endpoint)
        uct_ep_destroy(link->endpoint);
    ucx_capture(NULL);
    free(link);
}

static bool make_offer(struct tcp *tcp, struct tcp_link *link, struct writer *offer)
{
    const struct port *port = &tcp->port;
    uint8_t address[UCX_ADDRESS_MAX] = {0};
    uct_ep_params_t parameters = {.field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = port->interface};
    capture(tcp);
    ucs_status_t status = uct_ep_create(&parameters, &link->endpoint);
    if (status == UCS_OK)
        status = uct_ep_get_address(link->endpoint, (void *)address);
    bool made = status == UCS_OK || ucx_fail("create an endpoint", status);
    ucx_capture(NULL);
    put_u64(offer, link->link.token);
    put_u64(offer, port->gate.key);
    put_block(offer, port->address.bytes, port->address.size);
    put_u32(offer, (uint32_t)port->number);
    put_block(offer, port->device_address, port->device_address_size);
    put_block(offer, address, port->endpoint_address_size);
    return made;
}

static struct link *prepare(struct transport *transport, const struct card *peer,
                            struct writer *offer)
{
    (void)peer;
    static const struct link_methods methods = {batches_reserve, batches_commit, batches_peek,
                                                batches_consume, close_link};
    struct tcp *tcp = tcp_of(transport);
    struct tcp_link *link = calloc(1, sizeof *link);
    if (!link || !batches_open(&link->link, &tcp->network)) {
        free(link);
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    struct link *base = &link->link.link;
    base->methods = &methods;
    base->send_run = batches_send_run;
    link->dialled = -1;
    list_init(&link->refused_node);
    list_append(&tcp->opening, &link->opening_node);
    if (make_offer(tcp, link, offer) && gate_admit(&tcp->port.gate, &link->pass))
        return base;
    close_link(base);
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

static bool connect_link(struct link *base, struct reader offer)
{
    struct tcp_link *link = tcp_link_of(link_of(base));
    struct tcp *tcp = tcp_of(&link->link.network->transport);
    link->link.their_token = get_u64(&offer);
    link->their_key = get_u64(&offer);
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
        port_connect(&tcp->port, link->endpoint, device.data, endpoint.data, &link->dialled);
    ucx_capture(NULL);
    cork(link, true);
    link->connected = connected;
    return connected;
}

/* ---- The transport ---- */

static void describe(struct link *link, convoy_path_info *info)
{
    (void)link;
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
    list_each_safe (struct tcp_link, link, &tcp->refused, refused_node) {
        moved |= batches_resend(&link->link);
        if (list_empty(&link->link.in_flight))
            list_remove(&link->refused_node);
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
                                                     .connect = connect_link,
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
