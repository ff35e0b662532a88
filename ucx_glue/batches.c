/* Frames cross a network in batches, each one eager active message of UCX.
 *
 * UCX cannot take back a send or a receive under way, so here it is only ever left with the rail's
 * own buffers. That is what lets a request end, and free its tensor, while a peer is frozen. */
#include "network.h"

#include "base/clock.h"

#include <stdlib.h>
#include <string.h>

#define SMALL_PAYLOAD KIB
#define SPARE_BYTES (2 * MIB)  /* in each pool */
#define SETTLE_BYTES (8 * KIB) /* a socket seldom cuts a smaller batch short */

/* A batch is a series of records: a frame's header, and its payload padded to the size of one. */
#define RECORD_SIZE(length) (sizeof(struct frame) + ROUND_UP(length, sizeof(struct frame)))

/* A batch on its way out, or one record that waits to be consumed. */
struct packet {
    struct list node;
    struct network_rail *rail;
    struct pool *pool;
    size_t size;
    struct header header;
    _Alignas(CACHE_LINE) char records[];
};

static void pool_init(struct pool *pool, size_t capacity)
{
    pool->capacity = capacity;
    list_init(&pool->spares);
}

static struct packet *take_packet(struct network_rail *rail, struct pool *pool)
{
    struct packet *packet = list_first(&pool->spares, struct packet, node);
    if (packet) {
        list_remove(&packet->node);
        pool->spare_count--;
    } else if (!(packet = aligned_alloc(CACHE_LINE,
                                        ROUND_UP(sizeof *packet + pool->capacity, CACHE_LINE)))) {
        rail->rail.error = "out of memory";
        return NULL;
    }
    list_init(&packet->node);
    packet->rail = rail;
    packet->pool = pool;
    packet->size = 0;
    return packet;
}

static void drop_packet(struct packet *packet)
{
    struct pool *pool = packet->pool;
    list_remove(&packet->node);
    if (pool->spare_count * pool->capacity >= SPARE_BYTES) {
        free(packet);
        return;
    }
    list_append(pool->spares.next, &packet->node); /* first: it is still in the cache */
    pool->spare_count++;
}

static void set_unsettled(struct network_rail *rail, bool unsettled)
{
    struct network *network = rail->network;
    network->transport.unfinished -= !list_empty(&rail->unsettled_node);
    list_remove(&rail->unsettled_node);
    if (!unsettled || !network->is_tcp)
        return;
    list_append(&network->unsettled, &rail->unsettled_node);
    network->transport.unfinished++;
}

static struct pool *pool_for(struct network *network, size_t length)
{
    return length > SMALL_PAYLOAD ? &network->large : &network->small;
}

static struct header next_header(struct network_rail *rail)
{
    rail->told_freed = rail->freed;
    return (struct header){rail->their_token, rail->sent++, rail->freed};
}

void batches_sent(struct packet *packet, ucs_status_t status)
{
    struct network_rail *rail = packet->rail;
    note_error(rail, status);
    rail->in_flight_bytes -= packet->pool->capacity;
    rail->network->transport.unfinished -= !rail->closed;
    drop_packet(packet);
}

static ucs_status_t send_packet(struct network_rail *rail, struct packet *packet)
{
    return rail->network->send(rail, &packet->header, sizeof packet->header, packet->records,
                               packet->size, packet);
}

bool batches_resend(struct network_rail *rail)
{
    size_t before = rail->in_flight_bytes;
    list_each_safe (struct packet, packet, &rail->in_flight, node) {
        ucs_status_t status = send_packet(rail, packet);
        if (status == UCS_ERR_NO_RESOURCE)
            break;
        batches_sent(packet, status);
    }
    return rail->in_flight_bytes < before;
}

static void hand_over(struct network_rail *rail)
{
    struct packet *packet = rail->batch;
    rail->batch = NULL;
    list_remove(&rail->node);
    packet->header = next_header(rail);
    if (packet->size == 0 || packet->size >= SETTLE_BYTES)
        set_unsettled(rail, packet->size > 0);
    bool waits_its_turn = rail->network->is_tcp && !list_empty(&rail->in_flight);
    ucs_status_t status = waits_its_turn ? UCS_ERR_NO_RESOURCE : send_packet(rail, packet);
    if (status == UCS_INPROGRESS || (status == UCS_ERR_NO_RESOURCE && rail->network->is_tcp)) {
        list_append(&rail->in_flight, &packet->node);
        rail->in_flight_bytes += packet->pool->capacity;
        rail->network->transport.unfinished++;
    } else {
        note_error(rail, status);
        drop_packet(packet);
    }
}

static void send_batch(struct network_rail *rail)
{
    if (rail->in_flight_bytes < RAIL_CAPACITY)
        hand_over(rail);
}

/* Even if UCX has enough of the rail's frames already. */
static void push(struct network_rail *rail)
{
    if (rail->batch && rail->batch->size > 0)
        hand_over(rail);
}

void batches_flush(struct transport *transport)
{
    struct network *network = container_of(transport, struct network, transport);
    list_each_safe (struct network_rail, rail, &network->filling, node)
        send_batch(rail);
}

static bool fits(const struct packet *batch, size_t length)
{
    return RECORD_SIZE(length) <= batch->pool->capacity - batch->size;
}

static void *make_room(struct network_rail *rail, size_t length)
{
    if (rail->batch && !fits(rail->batch, length))
        send_batch(rail);
    if (!rail->batch)
        rail->batch = take_packet(rail, &rail->network->batches);
    if (rail->rail.error || !fits(rail->batch, length))
        return NULL;
    return rail->batch->records + rail->batch->size + sizeof(struct frame);
}

static bool is_held_back(const struct network_rail *rail)
{
    return rail->charged - rail->they_freed >= HOLD_LIMIT;
}

void *batches_reserve(struct rail *base, size_t length)
{
    struct network_rail *rail = rail_of(base);
    return is_held_back(rail) ? NULL : make_room(rail, length);
}

void batches_commit(struct rail *base, const struct frame *frame)
{
    struct network_rail *rail = rail_of(base);
    rail->charged += pool_for(rail->network, frame->length)->capacity;
    struct packet *batch = rail->batch;
    char *record = batch->records + batch->size;
    size_t used = sizeof *frame + frame->length;
    memcpy(record, frame, sizeof *frame);
    memset(record + used, 0, RECORD_SIZE(frame->length) - used);
    if (list_empty(&rail->node))
        list_append(&rail->network->filling, &rail->node);
    batch->size += RECORD_SIZE(frame->length);
    if (!fits(batch, 0))
        send_batch(rail);
}

/* Over TCP, UCX writes from the caller's memory to the socket, and copies only what that does not
 * take. */
size_t batches_send_run(struct rail *base, const struct frame *frame, const void *bytes,
                        size_t size)
{
    struct network_rail *rail = rail_of(base);
    if (list_empty(&rail->in_flight))
        push(rail);
    if (!list_empty(&rail->in_flight) || base->error || is_held_back(rail))
        return 0;
    size = MIN(size, TCP_BATCH_FRAMES * FRAME_MAX);
    struct run_header run = {{rail->their_token, rail->sent, rail->freed}, *frame};
    run.frame.length = 0;
    ucs_status_t status = rail->network->send(rail, &run, sizeof run, bytes, size, NULL);
    if (status != UCS_OK) {
        note_error(rail, status == UCS_ERR_NO_RESOURCE ? UCS_OK : status);
        return 0;
    }
    rail->sent++;
    for (size_t done = 0; done < size; done += FRAME_MAX)
        rail->charged += pool_for(rail->network, size - done)->capacity;
    set_unsettled(rail, true);
    return size;
}

static bool keep_frame(struct network_rail *rail, const struct frame *frame, const char *payload)
{
    /* A sender's last run may begin just below the limit. */
    if (rail->kept - rail->freed >= HOLD_LIMIT + TCP_BATCH_FRAMES * RECORD_SIZE(FRAME_MAX)) {
        rail->rail.error = "it sent more than there is room for";
        return false;
    }
    struct packet *packet = take_packet(rail, pool_for(rail->network, frame->length));
    if (!packet)
        return false;
    rail->kept += packet->pool->capacity;
    memcpy(packet->records, frame, sizeof *frame);
    memcpy(packet->records + sizeof *frame, payload, frame->length);
    list_append(&rail->arrived, &packet->node);
    return true;
}

static bool take_batch(struct network_rail *rail, const char *records, size_t size)
{
    struct frame frame = {0};
    for (size_t done = 0; done < size; done += RECORD_SIZE(frame.length)) {
        memcpy(&frame, records + done, MIN(sizeof frame, size - done));
        if (frame.length > FRAME_MAX || RECORD_SIZE(frame.length) > size - done) {
            rail->rail.error = "a frame arrived with a wrong length";
            return false;
        }
        if (!keep_frame(rail, &frame, records + done + sizeof frame))
            return false;
    }
    return true;
}

static bool take_run(struct network_rail *rail, struct frame frame, const char *bytes, size_t size)
{
    for (size_t done = 0; done < size; done += frame.length) {
        frame.length = (uint32_t)MIN(size - done, FRAME_MAX);
        if (!keep_frame(rail, &frame, bytes + done))
            return false;
    }
    return true;
}

void batches_arrive(struct network *network, const void *header, size_t header_size,
                    const void *bytes, size_t size)
{
    struct run_header run;
    if (header_size != sizeof run && header_size != sizeof run.header)
        return;
    memcpy(&run, header, header_size);
    struct network_rail *rail = table_get(&network->rails, run.header.token);
    if (!rail)
        return;
    if (run.header.number != rail->received) {
        rail->rail.error = rail->rail.error ? rail->rail.error : "frames arrived out of order";
    } else if (header_size == sizeof run ? take_run(rail, run.frame, bytes, size)
                                         : take_batch(rail, bytes, size)) {
        rail->received++;
        rail->they_freed = run.header.freed;
    }
}

const void *batches_peek(struct rail *base, struct frame *frame)
{
    const struct packet *packet = list_first(&rail_of(base)->arrived, struct packet, node);
    if (!packet)
        return NULL;
    memcpy(frame, packet->records, sizeof *frame);
    return packet->records + sizeof *frame;
}

/* Any batch tells the sender what has been freed. If none has gone for long, an empty one does. */
void batches_consume(struct rail *base)
{
    struct network_rail *rail = rail_of(base);
    struct packet *packet = list_first(&rail->arrived, struct packet, node);
    rail->freed += packet->pool->capacity;
    drop_packet(packet);
    if (likely(rail->freed - rail->told_freed < HOLD_LIMIT / 4) || !list_empty(&rail->node))
        return;
    if (rail->batch || (rail->batch = take_packet(rail, &rail->network->batches)))
        list_append(&rail->network->filling, &rail->node);
}

/* Over TCP, UCX completes a send while it still holds the end that the socket would not take. That
 * needs progress, or the receiver waits while the sender computes. So a rail that has gone quiet
 * sends an empty batch, which completes only once all before it has left. */
void batches_settle(struct network *network)
{
    list_each_safe (struct network_rail, rail, &network->unsettled, unsettled_node)
        if (list_empty(&rail->in_flight) && make_room(rail, 0))
            send_batch(rail);
}

bool batches_open(struct network_rail *rail, struct network *network)
{
    rail->token = hash_mix(++network->tokens, (uint64_t)clock_now());
    rail->rail.fragment = FRAME_MAX;
    rail->network = network;
    list_init(&rail->node);
    list_init(&rail->unsettled_node);
    list_init(&rail->arrived);
    list_init(&rail->in_flight);
    return table_put(&network->rails, rail->token, rail);
}

void batches_close(struct network_rail *rail)
{
    table_remove(&rail->network->rails, rail->token);
    push(rail);
    list_remove(&rail->node);
    set_unsettled(rail, false);
    if (rail->batch)
        drop_packet(rail->batch);
    list_each_safe (struct packet, packet, &rail->arrived, node)
        drop_packet(packet);
    rail->closed = true;
    list_each (struct packet, packet, &rail->in_flight, node)
        rail->network->transport.unfinished--;
}

void batches_abandon(struct network_rail *rail)
{
    list_each_safe (struct packet, packet, &rail->in_flight, node)
        drop_packet(packet);
}

void batches_init(struct network *network)
{
    list_init(&network->filling);
    list_init(&network->unsettled);
    pool_init(&network->small, RECORD_SIZE(SMALL_PAYLOAD));
    pool_init(&network->large, RECORD_SIZE(FRAME_MAX));
    pool_init(&network->batches, (network->is_tcp ? TCP_BATCH_FRAMES : 1) * RECORD_SIZE(FRAME_MAX));
}

static void free_packets(struct list *packets)
{
    list_each_safe (struct packet, packet, packets, node)
        free(packet);
}

void batches_destroy(struct network *network)
{
    table_free(&network->rails);
    free_packets(&network->small.spares);
    free_packets(&network->large.spares);
    free_packets(&network->batches.spares);
}
