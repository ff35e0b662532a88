/* The mpi path: each frame is one MPI message.
 *
 * MPI cannot take back a send, or a receive that has matched. So it only ever sees the rail's own
 * buffers, and a rail that closes abandons those that are still in use. A thread that may not call
 * MPI only queues frames, for the next call of one that may. */
#include "carrier.h"

#include "base/clock.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FRAME_TAG = 1, RECEIVES = 4, SENDS = RAIL_CAPACITY / FRAME_MAX };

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
struct carrier_rail {
    struct rail rail;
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
    struct list rails;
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

static struct carrier_rail *rail_of(struct rail *rail)
{
    return container_of(rail, struct carrier_rail, rail);
}

static bool succeeded(struct carrier_rail *rail, int error)
{
    if (error != MPI_SUCCESS && !rail->rail.error)
        rail->rail.error = "MPI reports an error";
    return error == MPI_SUCCESS;
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): requests end in later calls, by MPI_Test. */

static struct slot *get_slot(struct carrier_rail *rail, struct slot **slot)
{
    if (!*slot && (*slot = malloc(sizeof **slot)))
        (*slot)->request = MPI_REQUEST_NULL;
    if (!*slot)
        rail->rail.error = "out of memory";
    return *slot;
}

static bool advance_sends(struct carrier_rail *rail)
{
    uint64_t before = rail->sent;
    for (; rail->started < rail->committed && !rail->rail.error; rail->started++) {
        struct slot *slot = rail->sends[rail->started % SENDS];
        succeeded(rail,
                  MPI_Isend(&slot->frame, (int)(sizeof slot->frame + slot->frame.length), MPI_BYTE,
                            rail->rank, FRAME_TAG, rail->carrier->comm, &slot->request));
    }
    for (int done; rail->sent < rail->started; rail->sent++) {
        MPI_Request *request = &rail->sends[rail->sent % SENDS]->request;
        if (!succeeded(rail, MPI_Test(request, &done, MPI_STATUS_IGNORE)) || !done)
            break;
        rail->carrier->transport.unfinished--;
    }
    return rail->sent > before;
}

static bool advance_receives(struct carrier_rail *rail)
{
    for (; rail->posted < rail->consumed + RECEIVES && !rail->rail.error; rail->posted++) {
        struct slot *slot = get_slot(rail, &rail->receives[rail->posted % RECEIVES]);
        if (!slot ||
            !succeeded(rail, MPI_Irecv(&slot->frame, sizeof slot->frame + FRAME_MAX, MPI_BYTE,
                                       rail->rank, FRAME_TAG, rail->carrier->comm, &slot->request)))
            return false;
    }
    if (rail->arrived == rail->posted || rail->rail.error)
        return false;
    struct slot *slot = rail->receives[rail->arrived % RECEIVES];
    MPI_Status status;
    int done, size;
    if (!succeeded(rail, MPI_Test(&slot->request, &done, &status)) || !done)
        return false;
    MPI_Get_count(&status, MPI_BYTE, &size);
    if (size < (int)sizeof slot->frame || (size_t)size - sizeof slot->frame != slot->frame.length)
        rail->rail.error = "a frame arrived with a wrong length";
    else
        rail->arrived++;
    return true;
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static void *reserve(struct rail *base, size_t length)
{
    struct carrier_rail *rail = rail_of(base);
    (void)length;
    if (base->error || rail->committed - rail->sent == SENDS)
        return NULL;
    struct slot *slot = get_slot(rail, &rail->sends[rail->committed % SENDS]);
    return slot ? slot->payload : NULL;
}

static void commit(struct rail *base, const struct frame *frame)
{
    struct carrier_rail *rail = rail_of(base);
    rail->sends[rail->committed++ % SENDS]->frame = *frame;
    rail->carrier->transport.unfinished++;
    if (may_call_mpi(rail->carrier))
        advance_sends(rail);
}

static const void *peek(struct rail *base, struct frame *frame)
{
    const struct carrier_rail *rail = rail_of(base);
    if (rail->consumed == rail->arrived)
        return NULL;
    const struct slot *slot = rail->receives[rail->consumed % RECEIVES];
    *frame = slot->frame;
    return slot->payload;
}

static void consume(struct rail *base)
{
    rail_of(base)->consumed++;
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

static void close_rail(struct rail *base)
{
    struct carrier_rail *rail = rail_of(base);
    rail->carrier->transport.unfinished -= rail->committed - rail->sent;
    retire_slots(rail->receives, RECEIVES, &rail->carrier->cancelled);
    retire_slots(rail->sends, SENDS, &rail->carrier->abandoned);
    list_remove(&rail->node);
    free(rail);
}

static struct rail *prepare(struct transport *transport, convoy_id peer, struct writer *offer)
{
    static const struct rail_methods methods = {reserve, commit, peek, consume, close_rail};
    struct carrier *carrier = container_of(transport, struct carrier, transport);
    struct carrier_rail *rail = calloc(1, sizeof *rail);
    (void)offer;
    if (!rail) {
        convoy_set_error(CONVOY_ERR_RESOURCE, "out of memory");
        return NULL;
    }
    rail->rail = (struct rail){.methods = &methods, .fragment = FRAME_MAX};
    rail->carrier = carrier;
    rail->rank = (int)peer;
    carrier->used = true;
    list_append(&carrier->rails, &rail->node);
    return &rail->rail;
}

static bool connect_rail(struct rail *rail, struct reader offer)
{
    (void)offer;
    rail_of(rail)->connected = true;
    return true;
}

static void describe(struct rail *rail, convoy_path_info *info)
{
    (void)snprintf(info->transport, sizeof info->transport, "MPI%s",
                   rail_of(rail)->carrier->transport.confined ? ", inside calls only" : "");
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
    list_each (struct carrier_rail, rail, &carrier->rails, node) {
        if (!rail->connected)
            continue;
        moved |= advance_sends(rail);
        moved |= advance_receives(rail);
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
                                                     .connect = connect_rail,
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
    list_init(&carrier->rails);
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
