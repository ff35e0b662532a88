/* A collective's pieces between hosts, where a card can read them: the link's bulk operation.
 *
 * The sender lends a piece where it lies. The receiver keeps landings ready for the next few from
 * each rank, and both count the pieces to name them. What comes too early, or over another path, is
 * copied as any frame is. Each end uses its window if its own probe says so (GPUDirect RDMA), and
 * else pinned memory. */
#ifndef CONVOY_GPU_REMOTE_H
#define CONVOY_GPU_REMOTE_H

#include "coll/collective.h"
#include "gpu/work.h"

enum { MOST_REMOTES = 16, LANDINGS_AHEAD = 6 };

struct remotes {
    struct work *work;
    struct exchange *exchange; /* NULL until there is any */
    uint64_t name;             /* of the collective */
    int count, landing_count;
    struct remote {
        int rank;
        uint64_t sent, taken, expected; /* pieces */
        struct room landings[LANDINGS_AHEAD];
    } * ranks;
};

/* How a piece leaves for a rank. */
struct way_out {
    uint64_t key; /* of its landing; 0 if it is not lent */
    bool from_window;
};

/* Call one of these two for each piece that goes to or comes from another host, in order. The
 * second returns the landing, if there is one. That is the caller's once it has called the third,
 * after the piece's last frame. */
struct way_out remotes_send(struct remotes *remotes, const struct collective *collective,
                            struct exchange *exchange, int rank, size_t size);
struct room remotes_expect(struct remotes *remotes, const struct collective *collective,
                           struct exchange *exchange, int rank, size_t size);
void remotes_take(struct remotes *remotes, int rank);

/* Once this returns, no card writes to a landing. Their memory stays with the work. */
void remotes_end(struct remotes *remotes);

/* ---- direct.c ---- */

/* Whether this port's card should read and write that GPU's window. The first call begins to find
 * out, and until that is known the answer is no. */
bool direct_is_faster(struct devices *devices, int gpu, const char *port);

/* For a link that must copy from the window after all. */
struct far_memory *direct_memory(const struct devices *devices, int gpu);

bool direct_is_used(const struct devices *devices);

/* Before the windows are. */
void directs_destroy(struct devices *devices);

#endif
