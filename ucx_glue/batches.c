/* Frames cross a network in batches, each one eager active message of UCX.
 *
 * UCX cannot take back a send or a receive under way, so here it is only ever left with the link's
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
    struct network_link *link;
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

static struct packet *take_packet(struct network_link *link, struct pool *pool)
{
    struct packet *packet = list_first(&pool->spares, struct packet, node);
    if (packet) {
        list_remove(&packet->node);
        pool->spare_count--;
    } else if (!(packet = aligned_alloc(CACHE_LINE,
                                        ROUND_UP(sizeof *packet + pool->capacity, CACHE_LINE)))) {
        link->link.error = "out of memory";
        return NULL;
    }
    list_init(&packet->node);
    packet->link = link;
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

static void set_unsettled(struct network_link *link, bool unsettled)
{
    struct network *network = link->network;
    network->transport.unfinished -= !list_empty(&link->unsettled_node);
    list_remove(&link->unsettled_node);
    if (!unsettled || !network->is_tcp)
        return;
    list_append(&network->unsettled, &link->unsettled_node);
    network->transport.unfinished++;
}

static struct pool *pool_for(struct network *network, size_t length)
{
    return length > SMALL_PAYLOAD ? &network->large : &network->small;
}

static struct header next_header(struct network_link *link)
{
    link->told_freed = link->freed;
    return (struct header){link->their_token, link->sent++, link->freed};
}

void batches_sent(struct packet *packet, ucs_status_t status)
{
    struct network_link *link = packet->link;
    note_error(link, status);
    link->in_flight_bytes -= packet->pool->capacity;
    link->network->transport.unfinished -= !link->closed;
    drop_packet(packet);
}

static ucs_status_t send_packet(struct network_link *link, struct packet *packet)
{
    return link->network->send(link, &packet->header, sizeof packet->header, packet->records,
                               packet->size, packet);
}

bool batches_resend(struct network_link *link)
{
    size_t before = link->in_flight_bytes;
    list_each_safe (struct packet, packet, &link->in_flight, node) {
        ucs_status_t status = send_packet(link, packet);
        if (status == UCS_ERR_NO_RESOURCE)
            break;
        batches_sent(packet, status);
    }
    return link->in_flight_bytes < before;
}

static void hand_over(struct network_link *link)
{
    struct packet *packet = link->batch;
    link->batch = NULL;
    list_remove(&link->node);
    packet->header = next_header(link);
    if (packet->size == 0 || packet->size >= SETTLE_BYTES)
        set_unsettled(link, packet->size > 0);
    bool waits_its_turn = link->network->is_tcp && !list_empty(&link->in_flight);
    ucs_status_t status = waits_its_turn ? UCS_ERR_NO_RESOURCE : send_packet(link, packet);
    if (status == UCS_INPROGRESS || (status == UCS_ERR_NO_RESOURCE && link->network->is_tcp)) {
        list_append(&link->in_flight, &packet->node);
        link->in_flight_bytes += packet->pool->capacity;
        link->network->transport.unfinished++;
    } else {
        note_error(link, status);
        drop_packet(packet);
    }
}

static void send_batch(struct network_link *link)
{
    if (link->in_flight_bytes < LINK_CAPACITY)
        hand_over(link);
}

/* Even if UCX has enough of the link's frames already. */
static void push(struct network_link *link)
{
    if (link->batch && link->batch->size > 0)
        hand_over(link);
}

void batches_flush(struct transport *transport)
{
    struct network *network = container_of(transport, struct network, transport);
    list_each_safe (struct network_link, link, &network->filling, node)
        send_batch(link);
}

static bool fits(const struct packet *batch, size_t length)
{
    return RECORD_SIZE(length) <= batch->pool->capacity - batch->size;
}

static void *make_room(struct network_link *link, size_t length)
{
    if (link->batch && !fits(link->batch, length))
        send_batch(link);
    if (!link->batch)
        link->batch = take_packet(link, &link->network->batches);
    if (link->link.error || !fits(link->batch, length))
        return NULL;
    return link->batch->records + link->batch->size + sizeof(struct frame);
}

static bool is_held_back(const struct network_link *link)
{
    return link->charged - link->they_freed >= HOLD_LIMIT;
}

void *batches_reserve(struct link *base, size_t length)
{
    struct network_link *link = link_of(base);
    return is_held_back(link) ? NULL : make_room(link, length);
}

void batches_commit(struct link *base, const struct frame *frame)
{
    struct network_link *link = link_of(base);
    link->charged += pool_for(link->network, frame->length)->capacity;
    struct packet *batch = link->batch;
    char *record = batch->records + batch->size;
    size_t used = sizeof *frame + frame->length;
    memcpy(record, frame, sizeof *frame);
    memset(record + used, 0, RECORD_SIZE(frame->length) - used);
    if (list_empty(&link->node))
        list_append(&link->network->filling, &link->node);
    batch->size += RECORD_SIZE(frame->length);
    if (!fits(batch, 0))
        send_batch(link);
}

/* Over TCP, UCX writes from the caller's memory to the socket, and copies only what that does not
 * take. */
size_t batches_send_run(struct link *base, const struct frame *frame, const void *bytes,
                        size_t size)
{
    struct network_link *link = link_of(base);
    if (list_empty(&link->in_flight))
        push(link);
    if (!list_empty(&link->in_flight) || base->error || is_held_back(link))
        return 0;
    size = MIN(size, TCP_BATCH_FRAMES * FRAME_MAX);
    struct run_header run = {{link->their_token, link->sent, link->freed}, *frame};
    run.frame.length = 0;
    ucs_status_t status = link->network->send(link, &run, sizeof run, bytes, size, NULL);
    if (status != UCS_OK) {
        note_error(link, status == UCS_ERR_NO_RESOURCE ? UCS_OK : status);
        return 0;
    }
    link->sent++;
    for (size_t done = 0; done < size; done += FRAME_MAX)
        link->charged += pool_for(link->network, size - done)->capacity;
    set_unsettled(link, true);
    return size;
}

static bool keep_frame(struct network_link *link, const struct frame *frame, const char *payload)
{
    /* A sender's last run may begin just below the limit. */
    if (link->kept - link->freed >= HOLD_LIMIT + TCP_BATCH_FRAMES * RECORD_SIZE(FRAME_MAX)) {
        link->link.error = "it sent more than there is room for";
        return false;
    }
    struct packet *packet = take_packet(link, pool_for(link->network, frame->length));
    if (!packet)
        return false;
    link->kept += packet->pool->capacity;
    memcpy(packet->records, frame, sizeof *frame);
    memcpy(packet->records + sizeof *frame, payload, frame->length);
    list_append(&link->arrived, &packet->node);
    return true;
}

static bool take_batch(struct network_link *link, const char *records, size_t size)
{
    struct frame frame = {0};
    for (size_t done = 0; done < size; done += RECORD_SIZE(frame.length)) {
        memcpy(&frame, records + done, MIN(sizeof frame, size - done));
        if (frame.length > FRAME_MAX || RECORD_SIZE(frame.length) > size - done) {
            link->link.error = "a frame arrived with a wrong length";
            return false;
        }
        if (!keep_frame(link, &frame, records + done + sizeof frame))
            return false;
    }
    return true;
}

static bool take_run(struct network_link *link, struct frame frame, const char *bytes, size_t size)
{
    for (size_t done = 0; done < size; done += frame.length) {
        frame.length = (uint32_t)MIN(size - done, FRAME_MAX);
        if (!keep_frame(link, &frame, bytes + done))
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
    struct network_link *link = table_get(&network->links, run.header.token);
    if (!link)
        return;
    if (run.header.number != link->received) {
        link->link.error = link->link.error ? link->link.error : "frames arrived out of order";
    } else if (header_size == sizeof run ? take_run(link, run.frame, bytes, size)
                                         : take_batch(link, bytes, size)) {
        link->received++;
        link->they_freed = run.header.freed;
    }
}

const void *batches_peek(struct link *base, struct frame *frame)
{
    const struct packet *packet = list_first(&link_of(base)->arrived, struct packet, node);
    if (!packet)
        return NULL;
    memcpy(frame, packet->records, sizeof *frame);
    return packet->records + sizeof *frame;
}

/* Any batch tells the sender what has been freed. If none has gone for long, an empty one does. */
void batches_consume(struct link *base)
{
    struct network_link *link = link_of(base);
    struct packet *packet = list_first(&link->arrived, struct packet, node);
    link->freed += packet->pool->capacity;
    drop_packet(packet);
    if (likely(link->freed - link->told_freed < HOLD_LIMIT / 4) || !list_empty(&link->node))
        return;
    if (link->batch || (link->batch = take_packet(link, &link->network->batches)))
        list_append(&link->network->filling, &link->node);
}

/* Over TCP, UCX completes a send while it still holds the end that the socket would not take. That
 * needs progress, or the receiver waits while the sender computes. So a link that has gone quiet
 * sends an empty batch, which completes only once all before it has left. */
void batches_settle(struct network *network)
{
    list_each_safe (struct network_link, link, &network->unsettled, unsettled_node)
        if (list_empty(&link->in_flight) && make_room(link, 0))
            send_batch(link);
}

bool batches_open(struct network_link *link, struct network *network)
{
    link->token = hash_mix(++network->tokens, (uint64_t)clock_now());
    link->link.fragment = FRAME_MAX;
    link->network = network;
    list_init(&link->node);
    list_init(&link->unsettled_node);
    list_init(&link->arrived);
    list_init(&link->in_flight);
    return table_put(&network->links, link->token, link);
}

void batches_close(struct network_link *link)
{
    table_remove(&link->network->links, link->token);
    push(link);
    list_remove(&link->node);
    set_unsettled(link, false);
    if (link->batch)
        drop_packet(link->batch);
    list_each_safe (struct packet, packet, &link->arrived, node)
        drop_packet(packet);
    link->closed = true;
    list_each (struct packet, packet, &link->in_flight, node)
        link->network->transport.unfinished--;
}

void batches_abandon(struct network_link *link)
{
    list_each_safe (struct packet, packet, &link->in_flight, node)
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
    table_free(&network->links);
    free_packets(&network->small.spares);
    free_packets(&network->large.spares);
    free_packets(&network->batches.spares);
}
