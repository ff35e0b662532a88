/* The mpi path: each frame is one MPI message.
 *
 * MPI cannot take back a send, or a receive that has matched. So it only ever sees the link's own
 * buffers, and a link that closes abandons those that are still in use. A thread that may not call
 * MPI only queues frames, for the next call of one that may. */
#include "carrier.h"

#include "base/clock.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FRAME_TAG = 1, RECEIVES = 4, SENDS = LINK_CAPACITY / FRAME_MAX };

struct slot {
    struct list node; /* once abandoned */
    MPI_Request request;
    struct frame frame; /* with the payload, this is the message */
    char payload[FRAME_MAX];
};

_Static_assert(offsetof(struct slot, payload) ==
                   offsetof(struct slot, frame) + sizeof(struct frame),
               "a message is contiguous");

/* Slots are used in turn. Each counter trails the one before it. */
struct carrier_link {
    struct link link;
    struct carrier *carrier;
    struct list node;
    int rank;
    bool connected;
    struct slot *sends[SENDS], *receives[RECEIVES];
    uint64_t committed, started, sent;
    uint64_t posted, arrived, consumed;
};

struct carrier {
    struct transport transport;
    MPI_Comm comm;
    pthread_t thread;
    bool used;
    struct list links;
    struct list cancelled, abandoned; /* slots: receives yet to be cancelled, and all others */
};

bool mpi_is_running(void)
{
    int initialized = 0, finalized = 0;
    MPI_Initialized(&initialized);
    MPI_Finalized(&finalized);
    return initialized && !finalized;
}

static bool may_call_mpi(const struct carrier *carrier)
{
    return (!carrier->transport.confined || pthread_equal(carrier->thread, pthread_self())) &&
           mpi_is_running();
}

static struct carrier_link *link_of(struct link *link)
{
    return container_of(link, struct carrier_link, link);
}

static bool succeeded(struct carrier_link *link, int error)
{
    if (error != MPI_SUCCESS && !link->link.error)
        link->link.error = "MPI reports an error";
    return error == MPI_SUCCESS;
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): requests end in later calls, by MPI_Test. */

static struct slot *get_slot(struct carrier_link *link, struct slot **slot)
{
    if (!*slot && (*slot = malloc(sizeof **slot)))
        (*slot)->request = MPI_REQUEST_NULL;
    if (!*slot)
        link->link.error = "out of memory";
    return *slot;
}

static bool advance_sends(struct carrier_link *link)
{
    uint64_t before = link->sent;
    for (; link->started < link->committed && !link->link.error; link->started++) {
        struct slot *slot = link->sends[link->started % SENDS];
        succeeded(link,
                  MPI_Isend(&slot->frame, (int)(sizeof slot->frame + slot->frame.length), MPI_BYTE,
                            link->rank, FRAME_TAG, link->carrier->comm, &slot->request));
    }
    for (int done; link->sent < link->started; link->sent++) {
        MPI_Request *request = &link->sends[link->sent % SENDS]->request;
        if (!succeeded(link, MPI_Test(request, &done, MPI_STATUS_IGNORE)) || !done)
            break;
        link->carrier->transport.unfinished--;
    }
    return link->sent > before;
}

static bool advance_receives(struct carrier_link *link)
{
    for (; link->posted < link->consumed + RECEIVES && !link->link.error; link->posted++) {
        struct slot *slot = get_slot(link, &link->receives[link->posted % RECEIVES]);
        if (!slot ||
            !succeeded(link, MPI_Irecv(&slot->frame, sizeof slot->frame + FRAME_MAX, MPI_BYTE,
                                       link->rank, FRAME_TAG, link->carrier->comm, &slot->request)))
            return false;
    }
    if (link->arrived == link->posted || link->link.error)
        return false;
    struct slot *slot = link->receives[link->arrived % RECEIVES];
    MPI_Status status;
    int done, size;
    if (!succeeded(link, MPI_Test(&slot->request, &done, &status)) || !done)
        return false;
    MPI_Get_count(&status, MPI_BYTE, &size);
    if (size < (int)sizeof slot->frame || (size_t)size - sizeof slot->frame != slot->frame.length)
        link->link.error = "a frame arrived with a wrong length";
    else
        link->arrived++;
    return true;
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static void *reserve(struct link *base, size_t length)
{
    struct carrier_link *link = link_of(base);
    (void)length;
    if (base->error || link->committed - link->sent == SENDS)
        return NULL;
    struct slot *slot = get_slot(link, &link->sends[link->committed % SENDS]);
    return slot ? slot->payload : NULL;
}

static void commit(struct link *base, const struct frame *frame)
{
    struct carrier_link *link = link_of(base);
    link->sends[link->committed++ % SENDS]->frame = *frame;
    link->carrier->transport.unfinished++;
    if (may_call_mpi(link->carrier))
        advance_sends(link);
}

static const void *peek(struct link *base, struct frame *frame)
{
    const struct carrier_link *link = link_of(base);
    if (link->consumed == link->arrived)
        return NULL;
    const struct slot *slot = link->receives[link->consumed % RECEIVES];
    *frame = slot->frame;
    return slot->payload;
}

static void consume(struct link *base)
{
    link_of(base)->consumed++;
}

static void retire_slots(struct slot **slots, size_t count, struct list *in_use)
{
    for (size_t i = 0; i < count; i++) {
        if (slots[i] && slots[i]->request != MPI_REQUEST_NULL)
            list_append(in_use, &slots[i]->node);
        else
            free(slots[i]);
    }
}

static void close_link(struct link *base)
{
    struct carrier_link *link = link_of(base);
    link->carrier->transport.unfinished -= link->committed - link->sent;
    retire_slots(link->receives, RECEIVES, &link->carrier->cancelled);
    retire_slots(link->sends, SENDS, &link->carrier->abandoned);
    list_remove(&link->node);
    free(link);
}

static struct link *prepare(struct transport *transport, const struct card *peer,
                            struct writer *offer)
{
    static const struct link_methods methods = {reserve, commit, peek, consume, close_link};
    struct carrier *carrier = container_of(transport, struct carrier, transport);
    struct carrier_link *link = calloc(1, sizeof *link);
    (void)offer;
    if (!link) {
        convoy_set_error(CONVOY_ERR_RESOURCE, "out of memory");
        return NULL;
    }
    link->link = (struct link){.methods = &methods, .fragment = FRAME_MAX};
    link->carrier = carrier;
    link->rank = (int)peer->id;
    carrier->used = true;
    list_append(&carrier->links, &link->node);
    return &link->link;
}

static bool connect_link(struct link *link, struct reader offer)
{
    (void)offer;
    link_of(link)->connected = true;
    return true;
}

static void describe(struct link *link, convoy_path_info *info)
{
    (void)snprintf(info->transport, sizeof info->transport, "MPI%s",
                   link_of(link)->carrier->transport.confined ? ", inside calls only" : "");
}

static void cancel_receives(struct carrier *carrier)
{
    list_each (struct slot, slot, &carrier->cancelled, node)
        MPI_Cancel(&slot->request);
    list_splice(&carrier->abandoned, &carrier->cancelled);
}

static void reap(struct carrier *carrier)
{
    cancel_receives(carrier);
    list_each_safe (struct slot, slot, &carrier->abandoned, node) {
        int done = 0;
        if (MPI_Test(&slot->request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS || done) {
            list_remove(&slot->node);
            free(slot);
        }
    }
}

static bool progress(struct transport *transport)
{
    struct carrier *carrier = container_of(transport, struct carrier, transport);
    bool moved = false;
    if (!may_call_mpi(carrier))
        return false;
    transport->attended = true;
    list_each (struct carrier_link, link, &carrier->links, node) {
        if (!link->connected)
            continue;
        moved |= advance_sends(link);
        moved |= advance_receives(link);
    }
    reap(carrier);
    return moved;
}

static int arm(struct transport *transport)
{
    return may_call_mpi(container_of(transport, struct carrier, transport)) ? ARM_BLIND : ARM_IDLE;
}

/* What MPI still holds after this is leaked: it may write there at any time until it ends. */
static void destroy(struct transport *transport)
{
    struct carrier *carrier = container_of(transport, struct carrier, transport);
    if (!may_call_mpi(carrier))
        return;
    int64_t deadline = clock_now() + 100 * MILLISECOND;
    cancel_receives(carrier);
    while (!list_empty(&carrier->abandoned) && clock_now() < deadline)
        reap(carrier);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): reap unlinks a slot before it frees it. */
    list_each (struct slot, slot, &carrier->abandoned, node)
        MPI_Request_free(&slot->request);
}

static bool libfabric_is_loaded(void)
{
    void *handle = dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (handle)
        dlclose(handle);
    return handle != NULL;
}

struct transport *carrier_create(MPI_Comm comm)
{
    static const struct transport_methods methods = {.prepare = prepare,
                                                     .connect = connect_link,
                                                     .describe = describe,
                                                     .progress = progress,
                                                     .arm = arm,
                                                     .destroy = destroy};
    struct carrier *carrier = calloc(1, sizeof *carrier);
    if (!carrier)
        return NULL;
    int level = MPI_THREAD_SINGLE;
    MPI_Query_thread(&level);
    carrier->transport = (struct transport){.version = CONVOY_VERSION,
                                            .methods = &methods,
                                            .confined = level < MPI_THREAD_MULTIPLE,
                                            .has_libfabric = libfabric_is_loaded(),
                                            .path = PATH_MPI};
    carrier->comm = comm;
    carrier->thread = pthread_self();
    list_init(&carrier->transport.node);
    list_init(&carrier->links);
    list_init(&carrier->cancelled);
    list_init(&carrier->abandoned);
    return &carrier->transport;
}

bool carrier_was_used(const struct transport *transport)
{
    return container_of(transport, struct carrier, transport)->used;
}

void carrier_free(struct transport *transport)
{
    free(container_of(transport, struct carrier, transport));
}
