/* The rdma path: a worker of UCX, and an endpoint in peer-error mode for each rail. */
#include "network.h"

#include "base/clock.h"

#include <stdlib.h>

enum { ACTIVE_MESSAGE_ID = 1 };

struct rdma {
    struct network network;
    struct ucx ucx;
    int event_fd;
    struct list closed; /* rails that UCX has not let go of */
};

struct rdma_rail {
    struct network_rail rail;
    ucp_ep_h endpoint;
    void *closing; /* UCX's request */
};

static struct rdma *rdma_of(struct transport *transport)
{
    return container_of(transport, struct rdma, network.transport);
}

static struct rdma_rail *rdma_rail_of(struct network_rail *rail)
{
    return container_of(rail, struct rdma_rail, rail);
}

static void sent(void *request, ucs_status_t status, void *packet)
{
    batches_sent(packet, status);
    ucp_request_free(request);
}

static ucs_status_t send_message(struct network_rail *rail, const void *header, size_t header_size,
                                 const void *bytes, size_t size, struct packet *packet)
{
    ucp_request_param_t parameters = {.op_attr_mask =
                                          UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                          UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                      .flags = UCP_AM_SEND_FLAG_EAGER,
                                      .cb.send = sent,
                                      .user_data = packet,
                                      .memory_type = UCS_MEMORY_TYPE_HOST};
    ucx_capture(rdma_of(&rail->network->transport)->ucx.log);
    void *request = ucp_am_send_nbx(rdma_rail_of(rail)->endpoint, ACTIVE_MESSAGE_ID, header,
                                    header_size, bytes, size, &parameters);
    ucx_capture(NULL);
    return UCS_PTR_STATUS(request);
}

static ucs_status_t arrive(void *network, const void *header, size_t header_size, void *bytes,
                           size_t size, const ucp_am_recv_param_t *parameters)
{
    if (!(parameters->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        batches_arrive(network, header, header_size, bytes, size);
    return UCS_OK;
}

static void close_endpoint(struct rdma_rail *rail)
{
    ucp_request_param_t parameters = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                      .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *request = ucp_ep_close_nbx(rail->endpoint, &parameters);
    rail->endpoint = NULL;
    rail->closing = UCS_PTR_IS_PTR(request) ? request : NULL;
}

static void close_rail(struct rail *base)
{
    struct network_rail *rail = rail_of(base);
    batches_close(rail);
    list_append(&rdma_of(&rail->network->transport)->closed, &rail->node);
}

static void free_closed(struct rdma *rdma)
{
    list_each_safe (struct rdma_rail, rail, &rdma->closed, rail.node) {
        if (rail->endpoint)
            close_endpoint(rail);
        if (rail->closing && ucp_request_check_status(rail->closing) != UCS_INPROGRESS) {
            ucp_request_free(rail->closing);
            rail->closing = NULL;
        }
        if (!rail->closing && list_empty(&rail->rail.in_flight)) {
            list_remove(&rail->rail.node);
            free(rail);
        }
    }
}

static struct rail *prepare(struct transport *transport, convoy_id peer, struct writer *offer)
{
    (void)peer;
    static const struct rail_methods methods = {batches_reserve, batches_commit, batches_peek,
                                                batches_consume, close_rail};
    struct rdma *rdma = rdma_of(transport);
    struct rdma_rail *rail = calloc(1, sizeof *rail);
    if (!rail || !batches_open(&rail->rail, &rdma->network)) {
        free(rail);
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    rail->rail.rail.methods = &methods;
    put_u64(offer, rail->rail.token);
    ucx_put_address(&rdma->ucx, offer);
    return &rail->rail.rail;
}

static void endpoint_failed(void *rail, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint;
    note_error(rail, status);
}

static bool connect_rail(struct rail *base, struct reader offer)
{
    struct network_rail *rail = rail_of(base);
    rail->their_token = get_u64(&offer);
    rdma_rail_of(rail)->endpoint = ucx_connect(&rdma_of(&rail->network->transport)->ucx, offer,
                                               (ucp_err_handler_t){endpoint_failed, rail});
    return rdma_rail_of(rail)->endpoint;
}

static void describe(struct rail *rail, convoy_path_info *info)
{
    ucx_describe(&rdma_of(&rail_of(rail)->network->transport)->ucx,
                 rdma_rail_of(rail_of(rail))->endpoint, info);
}

static bool progress(struct transport *transport)
{
    struct rdma *rdma = rdma_of(transport);
    batches_flush(transport);
    ucx_capture(rdma->ucx.log);
    bool moved = ucp_worker_progress(rdma->ucx.worker) > 0;
    if (unlikely(!list_empty(&rdma->closed)))
        free_closed(rdma);
    ucx_capture(NULL);
    return moved;
}

static int arm(struct transport *transport)
{
    struct rdma *rdma = rdma_of(transport);
    return ucp_worker_arm(rdma->ucx.worker) == UCS_ERR_BUSY ? ARM_BUSY : rdma->event_fd;
}

static void destroy(struct transport *transport)
{
    struct rdma *rdma = rdma_of(transport);
    for (int64_t deadline = clock_now() + SECOND;
         !list_empty(&rdma->closed) && clock_now() < deadline;)
        progress(transport);
    ucx_close(&rdma->ucx);
    list_each_safe (struct rdma_rail, rail, &rdma->closed, rail.node) {
        batches_abandon(&rail->rail);
        free(rail);
    }
    batches_destroy(&rdma->network);
    free(rdma);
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

struct transport *ucx_open_rdma(const char *ports, const struct settings *settings)
{
    static const struct transport_methods methods = {.prepare = prepare,
                                                     .connect = connect_rail,
                                                     .describe = describe,
                                                     .progress = progress,
                                                     .flush = batches_flush,
                                                     .arm = arm,
                                                     .destroy = destroy};
    struct rdma *rdma = calloc(1, sizeof *rdma);
    if (!rdma) {
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    if (!can_trust_with_rdma(settings) || !ucx_open_ports(&rdma->ucx, ports, settings)) {
        free(rdma);
        return NULL;
    }
    struct transport *transport = &rdma->network.transport;
    transport->methods = &methods;
    rdma->network.send = send_message;
    list_init(&rdma->closed);
    batches_init(&rdma->network);
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = ACTIVE_MESSAGE_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = arrive,
        .arg = &rdma->network};
    ucs_status_t status = ucp_worker_set_am_recv_handler(rdma->ucx.worker, &handler);
    if (status == UCS_OK)
        status = ucp_worker_get_efd(rdma->ucx.worker, &rdma->event_fd);
    if (status == UCS_OK)
        return transport;
    ucx_fail("receive active messages", status);
    destroy(transport);
    return NULL;
}
