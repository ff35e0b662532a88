/* Conduits over RDMA: each parcel is one active message of UCX, sent by rendezvous.
 *
 * UCX has the card read and write the GPU's memory where the host allows that (GPUDirect), and
 * copies through the host by itself where not. */
#include "context.h"

#include "base/clock.h"
#include "base/table.h"

#include <stdlib.h>
#include <string.h>

enum { ACTIVE_MESSAGE_ID = 1 };

/* What an active message's header says. */
enum { LABEL_TOKEN, LABEL_NUMBER };

struct conduits {
    struct transport transport;
    struct ucx ucx;
    struct table by_token;      /* the open ones */
    struct table registrations; /* by address */
    uint64_t tokens;
    struct list closed; /* those whose endpoint UCX has not let go of */
};

struct ucx_conduit {
    struct conduit conduit;
    struct conduits *all;
    struct list node;
    ucp_ep_h endpoint;
    void *closing; /* UCX's request */
    ucs_status_t status;
    uint64_t token, their_token;

    /* Parcels that the peer has begun to send, by their numbers. */
    struct announcement {
        void *descriptor;
        uint64_t number;
        size_t size;
    } announcements[PARCELS_AHEAD];
};

static struct ucx_conduit *conduit_of(struct conduit *conduit)
{
    return container_of(conduit, struct ucx_conduit, conduit);
}

static ucs_status_t announce(void *argument, const void *header, size_t header_size, void *data,
                             size_t size, const ucp_am_recv_param_t *parameters)
{
    struct conduits *all = argument;
    uint64_t label[2];
    if (header_size != sizeof label || !(parameters->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    memcpy(label, header, sizeof label);
    struct ucx_conduit *conduit = table_get(&all->by_token, label[LABEL_TOKEN]);
    if (!conduit)
        return UCS_OK;
    struct announcement *place = &conduit->announcements[label[LABEL_NUMBER] % PARCELS_AHEAD];
    if (place->descriptor) {
        conduit->status = UCS_ERR_EXCEEDS_LIMIT;
        return UCS_OK;
    }
    *place = (struct announcement){data, label[LABEL_NUMBER], size};
    return UCS_INPROGRESS;
}

/* Once for each buffer. UCX's own cache works only where its hooks into CUDA do. */
static ucs_status_t find_registration(struct conduits *all, char *memory, ucp_mem_h *registration)
{
    if ((*registration = table_get(&all->registrations, (uintptr_t)memory)))
        return UCS_OK;
    ucp_mem_map_params_t parameters = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                     UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                     UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                       .address = memory,
                                       .length = PARCEL_MAX,
                                       .memory_type = UCS_MEMORY_TYPE_CUDA};
    ucs_status_t status = ucp_mem_map(all->ucx.context, &parameters, registration);
    if (status != UCS_OK || table_put(&all->registrations, (uintptr_t)memory, *registration))
        return status;
    ucp_mem_unmap(all->ucx.context, *registration);
    return UCS_ERR_NO_MEMORY;
}

static ucs_status_t start(struct ucx_conduit *conduit, struct parcel *parcel)
{
    struct announcement *announced = &conduit->announcements[parcel->number % PARCELS_AHEAD];
    if (!parcel->outbound && (!announced->descriptor || announced->number != parcel->number))
        return UCS_INPROGRESS;
    if (!parcel->outbound && announced->size != parcel->size)
        return UCS_ERR_MESSAGE_TRUNCATED;
    ucp_request_param_t parameters = {.op_attr_mask =
                                          UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH,
                                      .memory_type = UCS_MEMORY_TYPE_CUDA};
    ucs_status_t status = find_registration(conduit->all, parcel->memory, &parameters.memh);
    if (status != UCS_OK)
        return status;
    void *request;
    if (parcel->outbound) {
        parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        parameters.flags = UCP_AM_SEND_FLAG_RNDV;
        parcel->label[LABEL_TOKEN] = conduit->their_token;
        parcel->label[LABEL_NUMBER] = parcel->number;
        request = ucp_am_send_nbx(conduit->endpoint, ACTIVE_MESSAGE_ID, parcel->label,
                                  sizeof parcel->label, parcel->memory, parcel->size, &parameters);
    } else {
        request = ucp_am_recv_data_nbx(conduit->all->ucx.worker, announced->descriptor,
                                       parcel->memory, parcel->size, &parameters);
        announced->descriptor = NULL;
    }
    parcel->started = true;
    parcel->request = UCS_PTR_IS_PTR(request) ? request : NULL;
    return parcel->request ? UCS_INPROGRESS : UCS_PTR_STATUS(request);
}

/* UCX keeps a request that has not ended until it does. */
static void abandon(struct conduit *conduit, struct parcel *parcel)
{
    (void)conduit;
    if (parcel->request)
        ucp_request_free(parcel->request);
}

static bool move(struct conduit *base, struct parcel *parcel, bool *ended)
{
    struct ucx_conduit *conduit = conduit_of(base);
    ucx_capture(conduit->all->ucx.log);
    ucs_status_t status = conduit->status != UCS_OK ? conduit->status
                          : parcel->started         ? ucp_request_check_status(parcel->request)
                                                    : start(conduit, parcel);
    if ((*ended = status == UCS_OK))
        abandon(base, parcel);
    bool works = !UCS_STATUS_IS_ERR(status) || ucx_fail("carry GPU memory", status);
    ucx_capture(NULL);
    return works;
}

static void endpoint_failed(void *argument, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint;
    ((struct ucx_conduit *)argument)->status = status;
}

static bool connect_conduit(struct conduit *base, struct reader offer)
{
    struct ucx_conduit *conduit = conduit_of(base);
    conduit->their_token = get_u64(&offer);
    conduit->endpoint =
        ucx_connect(&conduit->all->ucx, offer, (ucp_err_handler_t){endpoint_failed, conduit});
    return conduit->endpoint;
}

static void close_conduit(struct conduit *base)
{
    struct ucx_conduit *conduit = conduit_of(base);
    struct conduits *all = conduit->all;
    ucp_request_param_t parameters = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                      .flags = UCP_EP_CLOSE_FLAG_FORCE};
    table_remove(&all->by_token, conduit->token);
    ucx_capture(all->ucx.log);
    for (int i = 0; i < PARCELS_AHEAD; i++)
        if (conduit->announcements[i].descriptor)
            ucp_am_data_release(all->ucx.worker, conduit->announcements[i].descriptor);
    void *request = conduit->endpoint ? ucp_ep_close_nbx(conduit->endpoint, &parameters) : NULL;
    ucx_capture(NULL);
    conduit->closing = UCS_PTR_IS_PTR(request) ? request : NULL;
    list_append(&all->closed, &conduit->node);
}

static struct conduit *open_conduit(struct transport *transport, convoy_id peer,
                                    struct writer *offer)
{
    (void)peer;
    static const struct conduit_methods methods = {connect_conduit, move, abandon, close_conduit};
    struct conduits *all = container_of(transport, struct conduits, transport);
    struct ucx_conduit *conduit = calloc(1, sizeof *conduit);
    uint64_t token = hash_mix(++all->tokens, (uint64_t)clock_now());
    if (!conduit || !table_put(&all->by_token, token, conduit)) {
        free(conduit);
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    *conduit = (struct ucx_conduit){.conduit.methods = &methods, .all = all, .token = token};
    put_u64(offer, token);
    ucx_put_address(&all->ucx, offer);
    return &conduit->conduit;
}

static bool progress(struct transport *transport)
{
    struct conduits *all = container_of(transport, struct conduits, transport);
    ucx_capture(all->ucx.log);
    bool moved = ucp_worker_progress(all->ucx.worker) > 0;
    ucx_capture(NULL);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): what was freed has left the list */
    list_each_safe (struct ucx_conduit, conduit, &all->closed, node) {
        if (conduit->closing && ucp_request_check_status(conduit->closing) == UCS_INPROGRESS)
            continue;
        if (conduit->closing)
            ucp_request_free(conduit->closing);
        list_remove(&conduit->node);
        free(conduit);
    }
    return moved;
}

/* The link wakes a sleeper for each parcel, and UCX has no wake-ups on EFA. */
static int arm(struct transport *transport)
{
    return transport->unfinished > 0 ? ARM_BLIND : ARM_IDLE;
}

static void destroy(struct transport *transport)
{
    struct conduits *all = container_of(transport, struct conduits, transport);
    for (int64_t deadline = clock_now() + SECOND;
         !list_empty(&all->closed) && clock_now() < deadline;)
        progress(transport);
    ucx_capture(all->ucx.log);
    for (size_t i = 0; i < all->registrations.capacity; i++)
        if (all->registrations.slots[i].value)
            ucp_mem_unmap(all->ucx.context, all->registrations.slots[i].value);
    ucx_close(&all->ucx);
    list_each_safe (struct ucx_conduit, conduit, &all->closed, node)
        free(conduit);
    table_free(&all->registrations);
    table_free(&all->by_token);
    free(all);
}

/* UCX without its CUDA module would take a device pointer for the host's, and crash. */
static bool listen_for_parcels(struct conduits *all)
{
    if (!ucx_has_cuda_memory(&all->ucx)) {
        error_record(CONVOY_ANY_PEER, "UCX has loaded no CUDA transport (see UCX_TLS)");
        return false;
    }
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                    UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                      .id = ACTIVE_MESSAGE_ID,
                                      .cb = announce,
                                      .arg = all};
    ucs_status_t status = ucp_worker_set_am_recv_handler(all->ucx.worker, &handler);
    return status == UCS_OK || ucx_fail("receive active messages", status);
}

struct transport *transport_open_conduits(const char *ports, const struct settings *settings)
{
    static const struct transport_methods methods = {
        .open_conduit = open_conduit, .progress = progress, .arm = arm, .destroy = destroy};
    struct conduits *all = calloc(1, sizeof *all);
    if (!all) {
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    if (!ucx_open_ports(&all->ucx, UCP_FEATURE_AM, "ib,cuda_copy", ports, settings)) {
        free(all);
        return NULL;
    }
    all->transport.methods = &methods;
    list_init(&all->closed);
    if (listen_for_parcels(all))
        return &all->transport;
    destroy(&all->transport);
    return NULL;
}
