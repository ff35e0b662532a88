/* The rdma path. rdma.c keeps the endpoints, and loans.c lends frames. */
#ifndef CONVOY_UCX_GLUE_RDMA_H
#define CONVOY_UCX_GLUE_RDMA_H

#include "network.h"

enum { ACTIVE_MESSAGE_ID = 1 };

struct rdma {
    struct network network;
    struct ucx ucx;
    int event_fd;
    struct list closed; /* links that UCX has not let go of */
    struct list loans, registrations;
    bool warned_of_pinning, has_stale_pins;
};

struct rdma_link {
    struct network_link link;
    ucp_ep_h endpoint;
    void *closing; /* UCX's request */
};

static inline struct rdma *rdma_of(struct transport *transport)
{
    return container_of(transport, struct rdma, network.transport);
}

static inline struct rdma_link *rdma_link_of(struct network_link *link)
{
    return container_of(link, struct rdma_link, link);
}

/* ---- loans.c ---- */

extern const struct lending_methods loans_methods;

/* A NULL lender revokes all of the link's. */
void loans_revoke(struct link *base, struct lender *lender);

/* Ends the loans that UCX has done with. Returns whether there were any. */
bool loans_judge(struct rdma *rdma);

bool loans_let_go(struct transport *transport, struct region *region);

/* Unpins the regions that have been let go and released since the last call. */
void loans_drop_stale_pins(struct rdma *rdma);

/* Before UCX closes, and after. */
void loans_unpin_all(struct rdma *rdma);
void loans_destroy(struct rdma *rdma);

#endif
