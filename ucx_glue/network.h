/* What the tcp and rdma paths share: rails whose frames travel in batches. */
#ifndef CONVOY_UCX_GLUE_NETWORK_H
#define CONVOY_UCX_GLUE_NETWORK_H

#include "context.h"

#include "base/table.h"

/* Over TCP a system call for each frame costs a third of the bandwidth, while larger batches leave
 * the cache. RDMA gains nothing from them, since UCX cuts them up again. */
enum { TCP_BATCH_FRAMES = 4 };
#define TCP_SEGMENT "260k" /* holds a batch */

/* A sender stops once the receiver needs this much memory for the frames it has not consumed. */
#define HOLD_LIMIT (32 * MIB)

struct header {
    uint64_t token;  /* names the rail at the receiver */
    uint64_t number; /* UCX delivers eager messages in order, but does not promise to */
    uint64_t freed;  /* see struct network_rail */
};

/* Heads bytes that come straight from a tensor. They arrive as frames with this header. */
struct run_header {
    struct header header;
    struct frame frame;
};

/* Packets of one size. */
struct pool {
    size_t capacity, spare_count;
    struct list spares;
};

struct packet;
struct network_rail;

struct network {
    struct transport transport;
    bool is_tcp;
    /* Sends one active message. On tcp it has done with the bytes on returning, and may refuse with
     * UCS_ERR_NO_RESOURCE. On rdma it may return UCS_INPROGRESS, and call batches_sent later. */
    ucs_status_t (*send)(struct network_rail *rail, const void *header, size_t header_size,
                         const void *bytes, size_t size, struct packet *packet);
    struct table rails; /* the open ones, by token */
    uint64_t tokens;
    struct list filling;   /* rails whose batch has something to say */
    struct list unsettled; /* rails: see batches_settle */
    struct pool small, large, batches;
};

struct network_rail {
    struct rail rail;
    struct network *network;
    struct list node;
    bool closed;
    uint64_t token, their_token, sent, received;
    struct packet *batch;
    struct list arrived, in_flight;
    size_t in_flight_bytes;
    struct list unsettled_node;

    /* Bytes of a receiver's packets, since the rail opened. */
    uint64_t charged, they_freed;     /* for the frames that this end has sent */
    uint64_t kept, freed, told_freed; /* for those that it has received */
};

static inline struct network_rail *rail_of(struct rail *rail)
{
    return container_of(rail, struct network_rail, rail);
}

static inline void note_error(struct network_rail *rail, ucs_status_t status)
{
    if (status != UCS_OK && !rail->rail.error)
        rail->rail.error = ucs_status_string(status);
}

void batches_init(struct network *network);
void batches_destroy(struct network *network);

/* Sets up a zeroed rail but for its methods. False if memory ran out. */
bool batches_open(struct network_rail *rail, struct network *network);

/* Sends what it can of a rail that closes, and drops the rest but for `in_flight`. */
void batches_close(struct network_rail *rail);

/* Drops `in_flight` too, once UCX has no use for it. */
void batches_abandon(struct network_rail *rail);

/* These are a rail's methods. */
void *batches_reserve(struct rail *base, size_t length);
void batches_commit(struct rail *base, const struct frame *frame);
const void *batches_peek(struct rail *base, struct frame *frame);
void batches_consume(struct rail *base);
size_t batches_send_run(struct rail *base, const struct frame *frame, const void *bytes,
                        size_t size);

void batches_flush(struct transport *transport);

/* Tries again what `send` has refused. Returns whether any of it went. */
bool batches_resend(struct network_rail *rail);

void batches_sent(struct packet *packet, ucs_status_t status);

/* Call before sleeping. */
void batches_settle(struct network *network);

/* Takes an active message. The header is a struct header or a struct run_header. */
void batches_arrive(struct network *network, const void *header, size_t header_size,
                    const void *bytes, size_t size);

#endif
