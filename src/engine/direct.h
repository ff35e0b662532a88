/* The direct way: GPU memory that goes to UCX or MPI as it is, on the paths rdma and mpi.
 *
 * It opens with the first large message between GPUs of two members. They talk over the control
 * plane, and each sends the other a parcel whose bytes are checked:
 *
 *     OFFER ->     <- OFFER     <- probes ->     <- CONFIRM ->
 *
 * If either end fails, then or later, both close it for good and use pinned memory. A member does
 * this with one GPU, the first to need it, because UCX and MPI bind themselves to a context. */
#ifndef CONVOY_ENGINE_DIRECT_H
#define CONVOY_ENGINE_DIRECT_H

#include "engine/peer.h"

enum direct_state { DIRECT_UNTRIED, DIRECT_OPENING, DIRECT_OPEN, DIRECT_CLOSED };

/* A parcel, and who has it. */
struct crate {
    struct list node;
    enum { CRATE_AT_REST, CRATE_MOVING, CRATE_ABANDONED } state;
    bool held; /* by a request or a probe */
    struct parcel parcel;
};

/* Whether tensors on `gpu` may go that way to or from the peer. */
bool direct_suits(struct peer *peer, int gpu);

/* Begins to open it, unless that has been done. direct_suits has held. */
enum direct_state direct_open(struct peer *peer);

/* NULL if the way is closed, which a lack of memory brings about. */
struct crate *crate_take(struct peer *peer);

/* Sends or receives the next parcel. The crate is at rest, and the way not closed. */
void crate_ship(struct peer *peer, struct crate *crate, size_t size, bool outbound);

/* The GPU is through with it. It may still be moving. */
void crate_release(convoy_member *member, struct crate *crate);

/* Whether UCX or MPI may hold a parcel. If so, direct_poll must take the place of the networks'
 * progress. */
bool direct_is_busy(const convoy_member *member);
bool direct_poll(convoy_member *member);

void direct_receive(struct peer *peer, struct reader message);
void direct_tend(convoy_member *member);

/* With the peer's link. */
void direct_close(struct peer *peer);

/* With the peer's record. It has been closed. */
void direct_forget(struct peer *peer);

/* How GPU tensors travel to a peer on another path than shm, in words. */
void direct_describe(const struct peer *peer, char *text, size_t size);

/* After all requests are freed, and before the GPUs' memory is. */
void direct_destroy(convoy_member *member);

#endif
