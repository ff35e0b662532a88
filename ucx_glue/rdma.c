/* The rdma path: a worker of UCX on one port, and an endpoint in peer-error mode for each rail.
 *
 * A batch is one eager active message. UCX cannot take back a send under way, so it is given a
 * copy. Large batches are not sent but read, where the card can do that by itself. */
#include "rails.h"

#include "base/process.h"

#include <stdlib.h>
#include <string.h>

#define SMALL_PACKET (2 * KIB)
#define SPARE_BYTES (2 * MIB) /* in each pool */

/* Any tensor may be pinned, which only a process without a limit can afford. */
#define PINNED_FOR_READS (64 * KIB * MIB)

/* A card that has lost its peer may take this long to say that a read will write no more. */
#define DRAIN_PATIENCE (30 * SECOND)

enum { ACTIVE_MESSAGE_ID = 1, POOLS = 4 };

static const size_t packet_sizes[POOLS] = {SMALL_PACKET, 18 * KIB, 66 * KIB, BATCH_MAX + KIB};

/* Packets of one size. */
struct pool {
    size_t capacity, spare_count;
    struct list spares;
};

/* What UCX has of a rail's: a batch on its way out, or with `read` a read. */
struct packet {
    struct list node;
    struct rdma_rail *rail;
    struct pool *pool;
    struct read *read; /* NULL once its rail has given up waiting */
    ucp_rkey_h key;
    _Alignas(CACHE_LINE) char bytes[];
};

struct rdma {
    struct transport transport;
    struct ucx ucx;
    struct rails rails;
    struct pool pools[POOLS];
    struct list closed; /* rails that UCX has not let go of */
    int event_fd;
    bool may_pin, lacks_wakeups;
};

struct rdma_rail {
    struct rail rail;
    struct rdma *rdma;
    struct list node, packets;
    ucp_ep_h endpoint;
    void *closing; /* UCX's request */
    uint64_t token, their_token;
    size_t sending, reading; /* bytes of packets; and reads */
    bool they_may_pin, is_closed;
};

static struct rdma *rdma_of(struct transport *transport)
{
    return container_of(transport, struct rdma, transport);
}

static struct rdma_rail *rail_of(struct rail *rail)
{
    return container_of(rail, struct rdma_rail, rail);
}

static void note_status(struct rdma_rail *rail, ucs_status_t status)
{
    if (status != UCS_OK)
        rail_fail(&rail->rail, ucs_status_string(status));
}

/* ---- Packets ---- */

static struct packet *take_packet(struct rdma_rail *rail, size_t size)
{
    struct pool *pool = rail->rdma->pools;
    while (pool->capacity < size)
        pool++;
    struct packet *packet = list_first(&pool->spares, struct packet, node);
    if (packet) {
        list_remove(&packet->node);
        pool->spare_count--;
    } else if (!(packet = aligned_alloc(CACHE_LINE,
                                        ROUND_UP(sizeof *packet + pool->capacity, CACHE_LINE)))) {
        rail_fail(&rail->rail, "out of memory");
        return NULL;
    }
    *packet = (struct packet){.rail = rail, .pool = pool};
    list_append(&rail->packets, &packet->node);
    rail->sending += pool->capacity;
    rail->rdma->transport.unfinished++;
    return packet;
}

static void drop_packet(struct packet *packet)
{
    struct pool *pool = packet->pool;
    struct rdma_rail *rail = packet->rail;
    rail->sending -= pool->capacity;
    rail->rdma->transport.unfinished -= !rail->is_closed;
    list_remove(&packet->node);
    if (pool->spare_count * pool->capacity >= SPARE_BYTES) {
        free(packet);
        return;
    }
    list_prepend(&pool->spares, &packet->node); /* first: it is still in the cache */
    pool->spare_count++;
}

static void end_packet(struct packet *packet, ucs_status_t status)
{
    struct rdma_rail *rail = packet->rail;
    struct read *read = packet->read;
    note_status(rail, status);
    if (packet->key)
        ucp_rkey_destroy(packet->key);
    drop_packet(packet);
    if (!read)
        return;
    read->has_ended = true;
    rail->reading--;
    if (rail->rail.user)
        rail->rail.user->notice(rail->rail.user);
}

static void request_ended(void *request, ucs_status_t status, void *packet)
{
    end_packet(packet, status);
    ucp_request_free(request);
}

static ucp_request_param_t parameters_for(struct packet *packet)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                 UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                 .cb.send = request_ended,
                                 .user_data = packet,
                                 .memory_type = UCS_MEMORY_TYPE_HOST};
}

/* ---- Batches ---- */

/* The token comes last, so that the batch stays as aligned as UCX's buffer. */
static bool send_batch(struct rail *base, const void *head, size_t head_size, const void *body,
                       size_t size)
{
    struct rdma_rail *rail = rail_of(base);
    size_t total = head_size + size + sizeof rail->their_token;
    struct packet *packet = rail->sending < 4 * RAIL_CAPACITY ? take_packet(rail, total) : NULL;
    if (!packet)
        return false;
    memcpy(packet->bytes, head, head_size);
    if (size > 0)
        memcpy(packet->bytes + head_size, body, size);
    memcpy(packet->bytes + head_size + size, &rail->their_token, sizeof rail->their_token);
    ucp_request_param_t parameters = parameters_for(packet);
    parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    parameters.flags = UCP_AM_SEND_FLAG_EAGER;
    ucx_capture(rail->rdma->ucx.log);
    void *request = ucp_am_send_nbx(rail->endpoint, ACTIVE_MESSAGE_ID, NULL, 0, packet->bytes,
                                    total, &parameters);
    ucx_capture(NULL);
    if (!UCS_PTR_IS_PTR(request))
        end_packet(packet, UCS_PTR_STATUS(request));
    return !base->error;
}

static ucs_status_t arrive(void *argument, const void *header, size_t header_size, void *bytes,
                           size_t size, const ucp_am_recv_param_t *parameters)
{
    (void)header, (void)header_size;
    const struct rdma *rdma = argument;
    uint64_t token;
    if (parameters->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV || size < sizeof token)
        return UCS_OK;
    memcpy(&token, (char *)bytes + size - sizeof token, sizeof token);
    rails_deliver(&rdma->rails, token, bytes, size - sizeof token);
    return UCS_OK;
}

/* ---- Reads ---- */

/* Elsewhere UCX would imitate a read with messages, and one that is cancelled could land late. This
 * is also the first moment at which UCX's choice of transport is known. */
static bool can_read(struct rail *base)
{
    struct rdma_rail *rail = rail_of(base);
    convoy_path_info info = {0};
    ucx_describe(&rail->rdma->ucx, rail->endpoint, &info);
    rail->rdma->lacks_wakeups |= strncmp(info.transport, "srd", 3) == 0;
    return rail->rdma->may_pin && rail->they_may_pin &&
           (strncmp(info.transport, "rc_", 3) == 0 || strncmp(info.transport, "dc_", 3) == 0);
}

/* Where the card cannot reach a GPU, UCX maps its memory all the same, and would imitate a read. A
 * key begins with the set of the devices that have it. */
static bool names_a_card(const void *key, size_t size)
{
    uint64_t cards = 0;
    memcpy(&cards, key, MIN(size, sizeof cards));
    return cards != 0;
}

static ucs_memory_type_t type_of(bool is_far)
{
    return is_far ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

static void *pin(struct transport *transport, const struct region *region, struct writer *key)
{
    const struct ucx *ucx = &rdma_of(transport)->ucx;
    ucp_mem_map_params_t parameters = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                     UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                     UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                       .address = region->base,
                                       .length = region->size,
                                       .memory_type = type_of(region->far)};
    ucp_mem_h memory = NULL;
    void *packed;
    size_t packed_size;
    ucx_capture(ucx->log);
    bool is_mapped = ucp_mem_map(ucx->context, &parameters, &memory) == UCS_OK;
    bool is_pinned =
        is_mapped && ucp_rkey_pack(ucx->context, memory, &packed, &packed_size) == UCS_OK;
    if (is_pinned) {
        put_bytes(key, packed, packed_size);
        is_pinned = names_a_card(packed, packed_size) && !key->failed;
        ucp_rkey_buffer_release(packed);
    }
    if (is_mapped && !is_pinned)
        ucp_mem_unmap(ucx->context, memory);
    ucx_capture(NULL);
    return is_pinned ? memory : NULL;
}

static void unpin(struct transport *transport, void *memory)
{
    const struct ucx *ucx = &rdma_of(transport)->ucx;
    ucx_capture(ucx->log);
    ucp_mem_unmap(ucx->context, memory);
    ucx_capture(NULL);
}

static void start_read(struct rail *base, struct read *read, uint64_t address, struct reader key)
{
    struct rdma_rail *rail = rail_of(base);
    struct packet *packet = take_packet(rail, 0);
    if (!packet)
        return;
    /* UCX is told no key's length, so it finds zeros after a short one. */
    memset(packet->bytes, 0, SMALL_PACKET);
    memcpy(packet->bytes, key.data, MIN(key.left, SMALL_PACKET / 2));
    packet->read = read;
    rail->reading++;
    ucp_request_param_t parameters = parameters_for(packet);
    parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    parameters.memh = read->pin;
    parameters.memory_type = type_of(read->is_far);
    ucp_rkey_h unpacked = NULL;
    ucx_capture(rail->rdma->ucx.log);
    ucs_status_t status = ucp_ep_rkey_unpack(rail->endpoint, packet->bytes, &unpacked);
    void *request = UCS_STATUS_PTR(status);
    if (status == UCS_OK) {
        packet->key = unpacked;
        request = ucp_get_nbx(rail->endpoint, read->to, read->size, address, unpacked, &parameters);
    }
    if (!UCS_PTR_IS_PTR(request))
        end_packet(packet, UCS_PTR_STATUS(request));
    ucx_capture(NULL);
}

/* ---- Opening and closing ---- */

static void close_endpoint(struct rdma_rail *rail)
{
    ucp_request_param_t parameters = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                      .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *request = ucp_ep_close_nbx(rail->endpoint, &parameters);
    rail->endpoint = NULL;
    rail->closing = UCS_PTR_IS_PTR(request) ? request : NULL;
}

/* A forced close returns before the endpoint's reads have ended. */
static void drain(struct rdma_rail *rail)
{
    const struct ucx *ucx = &rail->rdma->ucx;
    ucx_capture(ucx->log);
    close_endpoint(rail);
    for (int64_t deadline = clock_now() + DRAIN_PATIENCE;
         rail->reading > 0 && clock_now() < deadline;)
        ucp_worker_progress(ucx->worker);
    ucx_capture(NULL);
    list_each (struct packet, packet, &rail->packets, node)
        packet->read = NULL;
}

/* Without reads it is closed at the next progress, which its last batches then have had. */
static void close_rail(struct rail *base)
{
    struct rdma_rail *rail = rail_of(base);
    struct rdma *rdma = rail->rdma;
    table_remove(&rdma->rails.by_token, rail->token);
    base->user = NULL;
    rail->is_closed = true;
    list_each (struct packet, packet, &rail->packets, node)
        rdma->transport.unfinished--;
    if (rail->reading > 0)
        drain(rail);
    list_append(&rdma->closed, &rail->node);
}

static void free_closed(struct rdma *rdma)
{
    list_each_safe (struct rdma_rail, rail, &rdma->closed, node) {
        if (rail->endpoint)
            close_endpoint(rail);
        if (rail->closing && ucp_request_check_status(rail->closing) != UCS_INPROGRESS) {
            ucp_request_free(rail->closing);
            rail->closing = NULL;
        }
        if (!rail->closing && list_empty(&rail->packets)) {
            list_remove(&rail->node);
            free(rail);
        }
    }
}

static struct rail *prepare(struct transport *transport, convoy_id peer, struct writer *offer)
{
    (void)peer;
    static const struct rail_methods methods = {.close = close_rail};
    static const struct network_methods network = {
        .send = send_batch, .can_read = can_read, .read = start_read};
    struct rdma *rdma = rdma_of(transport);
    struct rdma_rail *rail = calloc(1, sizeof *rail);
    if (!rail || !(rail->token = rails_add(&rdma->rails, &rail->rail))) {
        free(rail);
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    rail->rail = (struct rail){.methods = &methods, .network = &network};
    rail->rdma = rdma;
    list_init(&rail->packets);
    put_u64(offer, rail->token);
    put_u8(offer, rdma->may_pin);
    ucx_put_address(&rdma->ucx, offer);
    return &rail->rail;
}

static void endpoint_failed(void *rail, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint;
    note_status(rail, status);
}

static bool connect_rail(struct rail *base, struct reader offer)
{
    struct rdma_rail *rail = rail_of(base);
    rail->their_token = get_u64(&offer);
    rail->they_may_pin = get_u8(&offer);
    rail->endpoint =
        ucx_connect(&rail->rdma->ucx, offer, (ucp_err_handler_t){endpoint_failed, rail});
    return rail->endpoint;
}

/* ---- The transport ---- */

static void describe(struct rail *rail, convoy_path_info *info)
{
    ucx_describe(&rail_of(rail)->rdma->ucx, rail_of(rail)->endpoint, info);
}

static bool progress(struct transport *transport)
{
    struct rdma *rdma = rdma_of(transport);
    ucx_capture(rdma->ucx.log);
    bool moved = ucp_worker_progress(rdma->ucx.worker) > 0;
    if (unlikely(!list_empty(&rdma->closed)))
        free_closed(rdma);
    ucx_capture(NULL);
    return moved;
}

/* Until a rail has come up, it is not known whether anything would wake a sleeper. */
static int arm(struct transport *transport)
{
    struct rdma *rdma = rdma_of(transport);
    if (rdma->lacks_wakeups || !transport->proven)
        return transport->rails > 0 ? ARM_BLIND : ARM_IDLE;
    return ucp_worker_arm(rdma->ucx.worker) == UCS_ERR_BUSY ? ARM_BUSY : rdma->event_fd;
}

static void free_packets(struct list *packets)
{
    list_each_safe (struct packet, packet, packets, node)
        free(packet);
}

static void destroy(struct transport *transport)
{
    struct rdma *rdma = rdma_of(transport);
    for (int64_t deadline = clock_now() + SECOND;
         !list_empty(&rdma->closed) && clock_now() < deadline;)
        progress(transport);
    ucx_close(&rdma->ucx);
    list_each_safe (struct rdma_rail, rail, &rdma->closed, node) {
        free_packets(&rail->packets);
        free(rail);
    }
    for (int i = 0; i < POOLS; i++)
        free_packets(&rdma->pools[i].spares);
    table_free(&rdma->rails.by_token);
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

struct transport *ucx_open_rdma(const char *port, const struct settings *settings, int peers)
{
    static const struct transport_methods methods = {.prepare = prepare,
                                                     .connect = connect_rail,
                                                     .describe = describe,
                                                     .progress = progress,
                                                     .arm = arm,
                                                     .destroy = destroy,
                                                     .pin = pin,
                                                     .unpin = unpin};
    struct rdma *rdma = calloc(1, sizeof *rdma);
    if (!rdma) {
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    if (!can_trust_with_rdma(settings) || !ucx_open_port(&rdma->ucx, port, settings, peers)) {
        free(rdma);
        return NULL;
    }
    struct transport *transport = &rdma->transport;
    transport->methods = &methods;
    rdma->may_pin = process_can_pin(PINNED_FOR_READS);
    for (int i = 0; i < POOLS; i++) {
        rdma->pools[i].capacity = packet_sizes[i];
        list_init(&rdma->pools[i].spares);
    }
    list_init(&rdma->closed);
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = ACTIVE_MESSAGE_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = arrive,
        .arg = rdma};
    ucs_status_t status = ucp_worker_set_am_recv_handler(rdma->ucx.worker, &handler);
    if (status == UCS_OK)
        status = ucp_worker_get_efd(rdma->ucx.worker, &rdma->event_fd);
    if (status == UCS_OK)
        return transport;
    ucx_fail("receive active messages", status);
    destroy(transport);
    return NULL;
}
