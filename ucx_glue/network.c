/* The tcp and rdma paths: a worker of UCX, and an endpoint in peer-error mode for each link. */
#include "network.h"

#include "base/clock.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

/* UCX 1.13 aborts, at either end, if a TCP connection is cut while it is being set up. So a worker
 * outlives a link that has yet to carry anything by this long. */
#define SETUP_TIME (100 * MILLISECOND)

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
    if (network->is_tcp && link->received == 0)
        network->busy_until = clock_now() + SETUP_TIME;
    loans_revoke(base, NULL);
    batches_close(link);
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
        if (!link->endpoint && !link->closing && list_empty(&link->in_flight) &&
            link->loan_count == 0) {
            list_remove(&link->node);
            free(link);
        }
    }
}

static struct link *prepare(struct transport *transport, const struct card *peer,
                            struct writer *offer)
{
    (void)peer;
    static const struct link_methods methods = {batches_reserve, batches_commit, batches_peek,
                                                batches_consume, close_link};
    struct network *network = container_of(transport, struct network, transport);
    struct network_link *link = calloc(1, sizeof *link);
    uint64_t token = hash_mix(++network->tokens, (uint64_t)clock_now());
    if (!link || !table_put(&network->links, token, link)) {
        free(link);
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    link->link = (struct link){.methods = &methods, .fragment = FRAME_MAX};
    link->link.send_run = network->is_tcp ? batches_send_run : NULL;
    link->link.lending = network->is_tcp ? NULL : &loans_methods;
    link->network = network;
    link->token = token;
    list_init(&link->node);
    list_init(&link->unsettled_node);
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
    link->endpoint = ucx_connect(&link->network->ucx, get_block(&offer),
                                 (ucp_err_handler_t){endpoint_failed, link});
    return link->endpoint;
}

static void describe(struct link *link, convoy_path_info *info)
{
    ucx_describe(link_of(link)->endpoint, info);
}

static bool progress(struct transport *transport)
{
    struct network *network = container_of(transport, struct network, transport);
    batches_flush(transport);
    ucx_capture(network->ucx.log);
    bool moved = ucp_worker_progress(network->ucx.worker) > 0;
    if (unlikely(!list_empty(&network->closed)))
        free_closed(network);
    ucx_capture(NULL);
    if (!list_empty(&network->loans))
        moved |= loans_judge(network);
    if (unlikely(network->has_stale_pins))
        loans_drop_stale_pins(network);
    return moved;
}

static int arm(struct transport *transport)
{
    struct network *network = container_of(transport, struct network, transport);
    batches_settle(network);
    return ucp_worker_arm(network->ucx.worker) == UCS_ERR_BUSY ? ARM_BUSY : network->event_fd;
}

static void destroy(struct transport *transport)
{
    struct network *network = container_of(transport, struct network, transport);
    while (clock_now() < network->busy_until)
        if (!progress(transport))
            nanosleep(&(struct timespec){.tv_nsec = 100 * MICROSECOND}, NULL);
    if (!network->closes_safely && !list_empty(&network->closed))
        ucx_cut_connections(network->event_fd);
    network->closes_safely = true;
    for (int64_t deadline = clock_now() + SECOND;
         !list_empty(&network->closed) && clock_now() < deadline;)
        progress(transport);
    loans_unpin_all(network);
    ucx_close(&network->ucx);
    loans_destroy(network);
    batches_destroy(network);
    list_each_safe (struct network_link, link, &network->closed, node)
        free(link);
    table_free(&network->links);
    free(network);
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

static bool open_ucx(struct network *network, enum path path, const char *device, int family,
                     const struct settings *settings)
{
    /* A batch fits one segment, where UCX's default of 8 KiB would take a system call for each.
     * Without zero-copy and rendezvous, UCX sends all that fits a segment as a short message. */
    struct ucx_option tcp[] = {
        {NULL, "TLS", "tcp", true},
        {NULL, "NET_DEVICES", device, true},
        {NULL, "MAX_EAGER_RAILS", "1", true},
        {"TCP", "TX_SEG_SIZE", TCP_SEGMENT, false},
        {"TCP", "RX_SEG_SIZE", TCP_SEGMENT, false},
        {NULL, "ZCOPY_THRESH", "inf", false},
        {NULL, "RNDV_THRESH", "inf", false},
        {"TCP", "CONN_NB", "y", false},
        {"TCP", "AF_PRIO", family == AF_INET6 ? "inet6" : "inet,inet6", true},
        {0}, /* for the port */
    };
    const struct ucx_option rdma[] = {
        {NULL, "TLS", "ib", false},
        {NULL, "NET_DEVICES", device, false},
        {NULL, "MAX_EAGER_RAILS", "1", true},
    };
    if (path == PATH_RDMA && !(can_trust_with_rdma(settings) && ucx_can_pin_buffers(device)))
        return false;
    uint64_t features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
    if (path == PATH_TCP && settings->port_low > 0)
        return ucx_open_in_range(&network->ucx, features, tcp, COUNT_OF(tcp), settings);
    return ucx_open(&network->ucx, features, path == PATH_TCP ? tcp : rdma,
                    path == PATH_TCP ? COUNT_OF(tcp) - 1 : COUNT_OF(rdma), &settings->log);
}

struct transport *ucx_open_network(enum path path, const char *device, int family,
                                   const struct settings *settings)
{
    static const struct transport_methods methods = {.prepare = prepare,
                                                     .connect = connect_link,
                                                     .describe = describe,
                                                     .progress = progress,
                                                     .flush = batches_flush,
                                                     .arm = arm,
                                                     .let_go = loans_let_go,
                                                     .destroy = destroy};
    struct network *network = calloc(1, sizeof *network);
    if (!network) {
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    if (!open_ucx(network, path, device, family, settings)) {
        free(network);
        return NULL;
    }
    network->transport.methods = &methods;
    network->transport.takes_gpu_memory = path == PATH_RDMA && ucx_has_module("cuda");
    network->is_tcp = path == PATH_TCP;
    network->closes_safely = !network->is_tcp;
    list_init(&network->closed);
    list_init(&network->loans);
    list_init(&network->registrations);
    batches_init(network);
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = ACTIVE_MESSAGE_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = batches_arrive,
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
