/* The tcp and rdma paths: each frame is one eager active message of UCX.
 *
 * UCX only ever sees the link's own buffers. It cannot take back a send or a receive under way, so
 * that is what lets a request end, and free its tensor, while a peer is frozen. */
#include "context.h"

#include "base/clock.h"
#include "base/process.h"
#include "base/table.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { ACTIVE_MESSAGE_ID = 1, SMALL_PAYLOAD = 1024, MAX_SPARES = 32 };

/* Its default pools for sending and receiving, with room to grow. */
#define PINNED_FOR_PORT (128 * MIB)

struct header {
    uint64_t token;  /* names the link at the receiver */
    uint64_t number; /* UCX delivers eager messages in order, but does not promise to */
    struct frame frame;
};

/* A frame on its way out, or waiting to be consumed. */
struct packet {
    struct list node;
    struct network_link *link;
    bool large;
    struct header header;
    _Alignas(CACHE_LINE) char payload[];
};

struct network {
    struct transport transport;
    struct ucx ucx;
    int event_fd;
    bool closes_safely; /* see close_link */
    struct table links; /* by token; a closed one maps to the network itself */
    uint64_t tokens;
    struct list closed; /* links that UCX has not let go of */
    struct list spares[2];
    size_t spare_counts[2];
};

struct network_link {
    struct link link;
    struct network *network;
    struct list node;
    ucp_ep_h endpoint;
    bool endpoint_failed, closed;
    void *closing; /* UCX's request */
    uint64_t token, their_token, sent, received;
    struct packet *reserved;
    struct list arrived, in_flight;
    size_t in_flight_bytes;
};

static struct network_link *link_of(struct link *link)
{
    return container_of(link, struct network_link, link);
}

static size_t packet_size(bool large)
{
    return sizeof(struct packet) + (large ? FRAME_MAX : SMALL_PAYLOAD);
}

static struct packet *take_packet(struct network_link *link, size_t length)
{
    struct network *network = link->network;
    bool large = length > SMALL_PAYLOAD;
    struct packet *packet = list_first(&network->spares[large], struct packet, node);
    if (packet) {
        list_remove(&packet->node);
        network->spare_counts[large]--;
    } else if (!(packet = aligned_alloc(CACHE_LINE, packet_size(large)))) {
        link->link.error = "out of memory";
        return NULL;
    }
    list_init(&packet->node);
    packet->link = link;
    packet->large = large;
    return packet;
}

static void drop_packet(struct network *network, struct packet *packet)
{
    list_remove(&packet->node);
    if (network->spare_counts[packet->large] == MAX_SPARES) {
        free(packet);
        return;
    }
    list_append(network->spares[packet->large].next, &packet->node);
    network->spare_counts[packet->large]++;
}

static void *reserve(struct link *base, size_t length)
{
    struct network_link *link = link_of(base);
    if (base->error || link->in_flight_bytes >= LINK_CAPACITY)
        return NULL;
    if (link->reserved && link->reserved->large != (length > SMALL_PAYLOAD)) {
        drop_packet(link->network, link->reserved);
        link->reserved = NULL;
    }
    if (!link->reserved)
        link->reserved = take_packet(link, length);
    return link->reserved ? link->reserved->payload : NULL;
}

static void note_error(struct network_link *link, ucs_status_t status)
{
    if (status != UCS_OK && !link->link.error)
        link->link.error = ucs_status_string(status);
}

static void sent(void *request, ucs_status_t status, void *argument)
{
    struct packet *packet = argument;
    struct network_link *link = packet->link;
    note_error(link, status);
    link->in_flight_bytes -= packet_size(packet->large);
    link->network->transport.unfinished -= !link->closed;
    drop_packet(link->network, packet);
    ucp_request_free(request);
}

static void commit(struct link *base, const struct frame *frame)
{
    struct network_link *link = link_of(base);
    struct packet *packet = link->reserved;
    link->reserved = NULL;
    packet->header = (struct header){link->their_token, link->sent++, *frame};
    ucp_request_param_t parameters = {.op_attr_mask =
                                          UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                          UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                      .flags = UCP_AM_SEND_FLAG_EAGER,
                                      .cb.send = sent,
                                      .user_data = packet,
                                      .memory_type = UCS_MEMORY_TYPE_HOST};
    ucx_capture(link->network->ucx.log);
    void *request =
        ucp_am_send_nbx(link->endpoint, ACTIVE_MESSAGE_ID, &packet->header, sizeof packet->header,
                        packet->payload, frame->length, &parameters);
    ucx_capture(NULL);
    if (UCS_PTR_IS_PTR(request)) {
        list_append(&link->in_flight, &packet->node);
        link->in_flight_bytes += packet_size(packet->large);
        link->network->transport.unfinished++;
    } else {
        note_error(link, UCS_PTR_STATUS(request));
        drop_packet(link->network, packet);
    }
}

static ucs_status_t arrive(void *argument, const void *raw_header, size_t header_size, void *data,
                           size_t length, const ucp_am_recv_param_t *parameters)
{
    struct network *network = argument;
    struct header header;
    if (header_size != sizeof header || parameters->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)
        return UCS_OK;
    memcpy(&header, raw_header, sizeof header);
    struct network_link *link = table_get(&network->links, header.token);
    if (!link || (void *)link == network)
        return UCS_OK;
    if (length != header.frame.length || length > FRAME_MAX || header.number != link->received) {
        link->link.error = "a frame arrived out of order, or with a wrong length";
        return UCS_OK;
    }
    struct packet *packet = take_packet(link, length);
    if (!packet)
        return UCS_OK;
    packet->header = header;
    if (length > 0)
        memcpy(packet->payload, data, length);
    list_append(&link->arrived, &packet->node);
    link->received++;
    return UCS_OK;
}

static const void *peek(struct link *base, struct frame *frame)
{
    const struct packet *packet = list_first(&link_of(base)->arrived, struct packet, node);
    if (!packet)
        return NULL;
    *frame = packet->header.frame;
    return packet->payload;
}

static void consume(struct link *base)
{
    struct network_link *link = link_of(base);
    drop_packet(link->network, list_first(&link->arrived, struct packet, node));
}

static void close_endpoint(struct network_link *link)
{
    ucp_request_param_t parameters = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                      .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *request = ucp_ep_close_nbx(link->endpoint, &parameters);
    link->endpoint = NULL;
    link->closing = UCS_PTR_IS_PTR(request) ? request : NULL;
}

/* Even a forced close of a TCP endpoint writes a last packet, and UCX spins until the socket takes
 * it: for ever, if the peer is frozen or cut off. So the endpoint lingers, unheard, until it fails
 * by itself, which it does once the peer has gone or TCP gives up. */
static void close_link(struct link *base)
{
    struct network_link *link = link_of(base);
    struct network *network = link->network;
    table_put(&network->links, link->token, network);
    if (link->reserved)
        drop_packet(network, link->reserved);
    list_each_safe (struct packet, packet, &link->arrived, node)
        drop_packet(network, packet);
    link->closed = true;
    list_each (struct packet, packet, &link->in_flight, node)
        network->transport.unfinished--;
    list_append(&network->closed, &link->node);
}

static void free_closed(struct network *network)
{
    list_each_safe (struct network_link, link, &network->closed, node) {
        if (link->endpoint && (link->endpoint_failed || network->closes_safely))
            close_endpoint(link);
        if (link->closing && ucp_request_check_status(link->closing) != UCS_INPROGRESS) {
            ucp_request_free(link->closing);
            link->closing = NULL;
        }
        if (!link->endpoint && !link->closing && list_empty(&link->in_flight)) {
            list_remove(&link->node);
            free(link);
        }
    }
}

static struct link *prepare(struct transport *transport, convoy_id peer, struct writer *offer)
{
    (void)peer;
    static const struct link_methods methods = {reserve, commit, peek, consume, close_link};
    struct network *network = container_of(transport, struct network, transport);
    struct network_link *link = calloc(1, sizeof *link);
    uint64_t token = hash_mix(++network->tokens, (uint64_t)clock_now());
    if (!link || !table_put(&network->links, token, link)) {
        free(link);
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    link->link = (struct link){.methods = &methods, .fragment = FRAME_MAX};
    link->network = network;
    link->token = token;

    list_init(&link->arrived);
    list_init(&link->in_flight);
    put_u64(offer, token);
    put_block(offer, network->ucx.address, network->ucx.address_size);
    return &link->link;
}

static void endpoint_failed(void *argument, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint;
    struct network_link *link = argument;
    link->endpoint_failed = true;
    note_error(link, status);
}

static bool connect_link(struct link *base, struct reader offer)
{
    struct network_link *link = link_of(base);
    link->their_token = get_u64(&offer);
    struct reader address = get_block(&offer);
    ucp_ep_params_t parameters = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                  .address = (const ucp_address_t *)address.data,
                                  .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                  .err_handler = {endpoint_failed, link}};
    ucp_ep_h endpoint = NULL;
    ucx_capture(link->network->ucx.log);
    ucs_status_t status = address.left == 0
                              ? UCS_ERR_INVALID_ADDR
                              : ucp_ep_create(link->network->ucx.worker, &parameters, &endpoint);
    bool connected = status == UCS_OK || ucx_fail("connect", status);
    ucx_capture(NULL);
    link->endpoint = connected ? endpoint : NULL;
    return connected;
}

static void describe(struct link *link, convoy_path_info *info)
{
    ucx_describe(link_of(link)->endpoint, info);
}

static bool progress(struct transport *transport)
{
    struct network *network = container_of(transport, struct network, transport);
    ucx_capture(network->ucx.log);
    bool moved = ucp_worker_progress(network->ucx.worker) > 0;
    if (unlikely(!list_empty(&network->closed)))
        free_closed(network);
    ucx_capture(NULL);
    return moved;
}

static int arm(struct transport *transport)
{
    struct network *network = container_of(transport, struct network, transport);
    return ucp_worker_arm(network->ucx.worker) == UCS_ERR_BUSY ? ARM_BUSY : network->event_fd;
}

static void free_packets(struct list *packets)
{
    list_each_safe (struct packet, packet, packets, node)
        free(packet);
}

static void destroy(struct transport *transport)
{
    struct network *network = container_of(transport, struct network, transport);
    if (!network->closes_safely && !list_empty(&network->closed))
        ucx_cut_connections(network->event_fd);
    network->closes_safely = true;
    for (int64_t deadline = clock_now() + SECOND;
         !list_empty(&network->closed) && clock_now() < deadline;)
        progress(transport);
    ucx_close(&network->ucx);
    list_each_safe (struct network_link, link, &network->closed, node) {
        free_packets(&link->in_flight);
        free(link);
    }
    free_packets(&network->spares[0]);
    free_packets(&network->spares[1]);
    table_free(&network->links);
    free(network);
}

/* This must be known beforehand: UCX retries for ever if it cannot pin its receive buffers. */
static bool can_pin_buffers(const char *ports)
{
    size_t count = 1;
    for (; *ports; ports++)
        count += *ports == ',';
    struct rlimit limit;
    if (process_can_pin(count * PINNED_FOR_PORT) || getrlimit(RLIMIT_MEMLOCK, &limit) != 0 ||
        limit.rlim_cur == RLIM_INFINITY)
        return true;
    error_record(CONVOY_ANY_PEER,
                 "the locked-memory limit (ulimit -l) of %ju KiB does not leave the %zu MiB that "
                 "UCX needs for each port",
                 (uintmax_t)limit.rlim_cur / KIB, PINNED_FOR_PORT / MIB);
    return false;
}

/* Naming the path in `paths` accepts the risk, which a build without assertions may not have. */
static bool can_trust_with_rdma(const struct settings *settings)
{
    unsigned major, minor, release;
    ucp_get_version(&major, &minor, &release);
    if (major > 1 || minor > 13 || settings->paths_given)
        return true;
    error_record(CONVOY_ANY_PEER,
                 "UCX %u.%u can abort when an RDMA connection fails; use UCX 1.22, or name rdma in "
                 "the setting `paths`",
                 major, minor);
    return false;
}

static bool open_ucx(struct network *network, enum path path, const char *device,
                     const struct settings *settings)
{
    char ports[16];
    text_format(ports, sizeof ports, "%d-%d", settings->port_low, settings->port_high);
    /* A frame fits one segment, where UCX's default of 8 KiB would take a system call for each. */
    const struct ucx_option tcp[] = {
        {NULL, "TLS", "tcp", true},           {NULL, "NET_DEVICES", device, true},
        {NULL, "MAX_EAGER_RAILS", "1", true}, {"TCP", "TX_SEG_SIZE", "80k", false},
        {"TCP", "RX_SEG_SIZE", "80k", false}, {"TCP", "CONN_NB", "y", false},
        {"TCP", "PORT_RANGE", ports, false},
    };
    const struct ucx_option rdma[] = {
        {NULL, "TLS", "ib", false},
        {NULL, "NET_DEVICES", device, false},
        {NULL, "MAX_EAGER_RAILS", "1", true},
    };
    if (path == PATH_RDMA && !(can_trust_with_rdma(settings) && can_pin_buffers(device)))
        return false;
    return ucx_open(&network->ucx, UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
                    path == PATH_TCP ? tcp : rdma,
                    path == PATH_TCP ? COUNT_OF(tcp) - (settings->port_low == 0) : COUNT_OF(rdma),
                    &settings->log);
}

struct transport *ucx_open_network(enum path path, const char *device,
                                   const struct settings *settings)
{
    static const struct transport_methods methods = {.prepare = prepare,
                                                     .connect = connect_link,
                                                     .describe = describe,
                                                     .progress = progress,
                                                     .arm = arm,
                                                     .destroy = destroy};
    struct network *network = calloc(1, sizeof *network);
    if (!network) {
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    if (!open_ucx(network, path, device, settings)) {
        free(network);
        return NULL;
    }
    network->transport.methods = &methods;
    network->closes_safely = path != PATH_TCP;
    list_init(&network->closed);
    list_init(&network->spares[0]);
    list_init(&network->spares[1]);
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = ACTIVE_MESSAGE_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = arrive,
        .arg = network};
    ucs_status_t status = ucp_worker_set_am_recv_handler(network->ucx.worker, &handler);
    if (status == UCS_OK)
        status = ucp_worker_get_efd(network->ucx.worker, &network->event_fd);
    if (status == UCS_OK)
        return &network->transport;
    ucx_fail("receive active messages", status);
    destroy(&network->transport);
    return NULL;
}
