/* What the engine needs of a path. ucx_glue/ implements it. Calls come with the member locked. */
#ifndef CONVOY_ENGINE_TRANSPORT_H
#define CONVOY_ENGINE_TRANSPORT_H

#include "base/bell.h"
#include "base/list.h"
#include "base/settings.h"
#include "wire/codec.h"
#include "wire/link.h"

#include <net/if.h>

struct transport;

/* Those that can fail leave the reason as the thread's last error. */
struct transport_methods {
    /* Makes this end of a link, and writes what the other end needs to `offer`. */
    struct link *(*prepare)(struct transport *transport, struct writer *offer);
    /* Joins a prepared link to the other end's. Does not wait for the network. */
    bool (*connect)(struct link *link, struct reader offer);
    /* Moves frames, and returns whether it did. NULL if they move by themselves. */
    bool (*progress)(struct transport *transport);
    /* A descriptor that polls readable when progress is due; -1 if it is due now. */
    int (*arm)(struct transport *transport);
    /* All links are closed first. */
    void (*destroy)(struct transport *transport);
};

struct transport {
    const struct transport_methods *methods;
    size_t unfinished; /* operations that need progress to end */
    struct bell *bell; /* that peers ring after writing, if they can */

    /* The engine's. */
    struct list node;
    enum path path;
    char device[IF_NAMESIZE];
};

/* NULL on failure. `device` is a network interface, and only PATH_TCP has one. */
struct transport *transport_open(enum path path, const char *device,
                                 const struct settings *settings);

/* Whether this host has the hardware for a path at all. */
bool transport_exists(enum path path);

#endif
