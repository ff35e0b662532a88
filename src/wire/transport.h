/* A transport makes the rails of one path and device. src/shm and the glues implement it.
 * Calls come with the member locked. */
#ifndef CONVOY_WIRE_TRANSPORT_H
#define CONVOY_WIRE_TRANSPORT_H

#include "base/bell.h"
#include "base/list.h"
#include "base/settings.h"
#include "wire/codec.h"
#include "wire/rail.h"

enum { DEVICE_SIZE = 80 };

/* What `arm` returns instead of a descriptor. */
enum {
    ARM_BUSY = -1,  /* progress is due now */
    ARM_BLIND = -2, /* nothing tells when it is due, so sleep only briefly */
    ARM_IDLE = -3,  /* this thread can do nothing for the transport */
};

struct transport;

/* Those that can fail leave the reason as the thread's last error. */
struct transport_methods {
    /* Makes this end of a rail, and writes what the other end needs to `offer`. */
    struct rail *(*prepare)(struct transport *transport, convoy_id peer, struct writer *offer);
    /* Joins a prepared rail to the other end's. Does not wait for the network. */
    bool (*connect)(struct rail *rail, struct reader offer);
    /* Fills in `transport`, and `device` if it knows better than what was asked for. */
    void (*describe)(struct rail *rail, convoy_path_info *info);
    /* Moves batches, and returns whether it did. NULL if its rails carry frames. */
    bool (*progress)(struct transport *transport);
    /* A descriptor that polls readable when progress is due. */
    int (*arm)(struct transport *transport);
    /* All rails are closed first, and all pins undone. */
    void (*destroy)(struct transport *transport);
    /* Of the mpi path alone, whether it is in use or not: lets the program's own MPI operations
     * advance. False if this thread may not, or if a rank's death would then end this one. */
    bool (*serve_program)(struct transport *transport, bool has_lost_a_rank);
    /* Of the shm path alone: zeroed memory that peers can map. */
    struct region *(*allocate)(struct transport *transport, size_t size);
    void (*release)(struct transport *transport, struct region *region);
    /* Of one whose rails read: lets the card reach this memory, and writes the key with which a
     * peer reads it. Returns NULL on failure. */
    void *(*pin)(struct transport *transport, const struct region *region, struct writer *key);
    void (*unpin)(struct transport *transport, void *pin);
};

struct transport {
    /* Set by libconvoy-mpi, whose transport is used only if it is of the very same release. This
     * field stays first. */
    const char *version;
    bool has_libfabric;
    int any_source, proc_null; /* the ranks that the program was compiled with */

    const struct transport_methods *methods;
    size_t unfinished; /* operations that need progress to end */
    struct bell *bell; /* that peers ring after writing, if they can */
    bool confined;     /* it moves only inside one thread's calls */
    bool attended;     /* and has had such a call since its user last cleared this */
    bool spent;        /* its rails go on, but further ones need a new transport */

    /* Its user's. */
    struct list node, pins;
    enum path path;
    char device[DEVICE_SIZE];
    uint64_t mark; /* see fabric_port_mark */
    size_t rails;
    bool proven;
};

/* UCX's. NULL on failure. `device` is a port for PATH_RDMA. For PATH_TCP it is an
 * interface, of whose addresses UCX takes the first of `family`. `peers` is how many it may come to
 * serve. */
struct transport *transport_open(enum path path, const char *device, int family,
                                 const struct settings *settings, int peers);

/* Whether the UCX that is loaded can drive EFA. */
bool transport_has_srd(void);

#endif
