/* A conduit carries GPU memory between two members, beside their link.
 *
 * It moves parcels: buffers of the library's own on one GPU, whose pointers go to UCX or MPI. The
 * n-th that one end sends fills the n-th that the other receives. All calls but `close` and
 * `abandon` come with that GPU's context current. */
#ifndef CONVOY_WIRE_CONDUIT_H
#define CONVOY_WIRE_CONDUIT_H

#include "base/macros.h"
#include "wire/codec.h"

/* The size of each buffer. A buffer stays allocated for as long as the transport. */
#define PARCEL_MAX MIB

/* A send is started only once the one this many before it has ended. */
enum { PARCELS_AHEAD = 8 };

struct parcel {
    char *memory;
    size_t size;
    uint64_t number; /* in its direction */
    bool outbound;

    /* The conduit's, and zeros at first. */
    bool started;
    void *request;
    uint64_t label[2];
};

struct conduit;

/* Those that can fail leave the reason as the thread's last error. */
struct conduit_methods {
    /* Joins it to the other end's. Does not wait for the network. */
    bool (*connect)(struct conduit *conduit, struct reader offer);
    /* Starts a parcel or asks after it, oldest first. Sets *ended once it is through. */
    bool (*move)(struct conduit *conduit, struct parcel *parcel, bool *ended);
    /* Before closing, for each that has started. Neither it nor its memory may be used again. */
    void (*abandon)(struct conduit *conduit, struct parcel *parcel);
    void (*close)(struct conduit *conduit);
};

struct conduit {
    const struct conduit_methods *methods;
};

#endif
