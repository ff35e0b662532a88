/* The tcp and rdma paths. network.c keeps the endpoints, batches.c moves the frames, and loans.c
 * lends them. */
#ifndef CONVOY_UCX_GLUE_NETWORK_H
#define CONVOY_UCX_GLUE_NETWORK_H

#include "context.h"

#include "base/table.h"

enum { ACTIVE_MESSAGE_ID = 1 };

/* Over TCP a system call for each frame costs a third of the bandwidth, while larger batches leave
 * the cache. RDMA gains nothing from them, since UCX cuts them up again. */
enum { TCP_BATCH_FRAMES = 4 };
#define TCP_SEGMENT "260k" /* holds a batch */

struct header {
    uint64_t token;  /* names the link at the receiver */
    uint64_t number; /* UCX delivers eager messages in order, but does not promise to */
};

/* Heads bytes that come straight from a tensor. They arrive as frames with this header. */
struct run_header {
    struct header header;
    struct frame frame;
};

/* In place of a run's length: it is one frame, and a verdict on it follows. */
#define RUN_ON_LOAN UINT32_MAX

/* Packets of one size. */
struct pool {
    size_t capacity, spare_count;
    struct list spares;
};

struct network {
    struct transport transport;
    struct ucx ucx;
    int event_fd;
    bool is_tcp;
    bool closes_safely; /* see close_link */
    int64_t busy_until; /* see SETUP_TIME */
    struct table links; /* by token; a closed one maps to the network itself */
    uint64_t tokens;
    struct list filling;   /* links whose batch holds frames */
    struct list unsettled; /* links: see batches_settle */
    struct list closed;    /* links that UCX has not let go of */
    struct list loans, registrations;
    bool warned_of_pinning, has_stale_pins;
    struct pool small, large, batches;
};

struct network_link {
    struct link link;
    struct network *network;
    struct list node;
    ucp_ep_h endpoint;
    bool endpoint_failed, closed;
    void *closing; /* UCX's request */
    uint64_t token, their_token, sent, received;
    struct packet *batch;
    struct list arrived, in_flight;
    size_t in_flight_bytes, loan_count;
    struct list unsettled_node;
};

static inline struct network_link *link_of(struct link *link)
{
    return container_of(link, struct network_link, link);
}

static inline void note_error(struct network_link *link, ucs_status_t status)
{
    if (status != UCS_OK && !link->link.error)
        link->link.error = ucs_status_string(status);
}

/* ---- batches.c ---- */

void batches_init(struct network *network);
void batches_destroy(struct network *network);

/* These are a link's methods. */
void *batches_reserve(struct link *base, size_t length);
void batches_commit(struct link *base, const struct frame *frame);
const void *batches_peek(struct link *base, struct frame *frame);
void batches_consume(struct link *base);
size_t batches_send_run(struct link *base, const struct frame *frame, const void *bytes,
                        size_t size);

bool batches_stands(struct link *base);

void batches_flush(struct transport *transport);

/* Sends the link's batch even if UCX has enough of its frames already. */
void batches_push(struct network_link *link);

/* On the loan that went as active message `number`. False if the link is full. */
bool batches_send_verdict(struct network_link *link, uint64_t number, bool stood);

/* Call before sleeping. */
void batches_settle(struct network *network);

/* Sends what it can of a link that closes, and drops the rest but for what UCX holds. */
void batches_close(struct network_link *link);

/* UCX's callback for ACTIVE_MESSAGE_ID; `argument` is the network. */
ucs_status_t batches_arrive(void *argument, const void *header, size_t header_size, void *data,
                            size_t length, const ucp_am_recv_param_t *parameters);

/* ---- loans.c ---- */

extern const struct lending_methods loans_methods;

/* A NULL lender revokes all of the link's. */
void loans_revoke(struct link *base, struct lender *lender);

/* Ends the loans that UCX has done with. Returns whether there were any. */
bool loans_judge(struct network *network);

bool loans_let_go(struct transport *transport, struct region *region);

/* Unpins the regions that have been let go and released since the last call. */
void loans_drop_stale_pins(struct network *network);

/* Before UCX closes, and after. */
void loans_unpin_all(struct network *network);
void loans_destroy(struct network *network);

#endif
