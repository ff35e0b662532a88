/* The mpi path: each batch is one MPI message.
 *
 * MPI cannot take back a send, or a receive that has matched. So it only ever sees the rail's own
 * buffers, and a rail that closes abandons those that are still in use. A thread that may not call
 * MPI only queues batches, for the next call of one that may. */
#include "carrier.h"

#include "base/clock.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH_TAG = 1, UNUSED_TAG = 2, RECEIVES = 2 };

/* More than a link's window. A batch that was refused would wait for the next call of Convoy, while
 * its sender, whose send has ended, may wait inside MPI for its receiver. */
#define MOST_SENDING (80 * MIB)

/* A large message may move by one fragment in each call. */
enum { PROBES_PER_TURN = 8 };

struct slot {
    struct list node;
    MPI_Request request;
    size_t size;
    _Alignas(max_align_t) char bytes[];
};

struct carrier_rail {
    struct rail rail;
    struct carrier *carrier;
    struct list node;
    int rank;
    bool connected;
    struct list queued, started;     /* slots to send */
    size_t sending;                  /* their bytes */
    struct slot *receives[RECEIVES]; /* are used in turn */
    uint64_t posted, arrived;
};

struct carrier {
    struct transport transport;
    MPI_Comm comm;
    pthread_t thread;
    int level;
    bool used, has_ulfm, is_to_outlive_ranks;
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
    if (error != MPI_SUCCESS)
        rail_fail(&rail->rail, "MPI reports an error");
    return error == MPI_SUCCESS;
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): requests end in later calls, by MPI_Test. */

static struct slot *make_slot(struct carrier_rail *rail, size_t size)
{
    struct slot *slot = malloc(sizeof *slot + size);
    if (slot)
        *slot = (struct slot){.request = MPI_REQUEST_NULL, .size = size};
    else
        rail_fail(&rail->rail, "out of memory");
    return slot;
}

static void forget_send(struct carrier_rail *rail, struct slot *slot)
{
    list_remove(&slot->node);
    rail->sending -= sizeof *slot + slot->size;
    rail->carrier->transport.unfinished--;
}

static bool advance_sends(struct carrier_rail *rail)
{
    size_t before = rail->sending;
    list_each_safe (struct slot, slot, &rail->queued, node) {
        if (rail->rail.error)
            break;
        succeeded(rail, MPI_Isend(slot->bytes, (int)slot->size, MPI_BYTE, rail->rank, BATCH_TAG,
                                  rail->carrier->comm, &slot->request));
        list_move(&rail->started, &slot->node);
    }
    list_each_safe (struct slot, slot, &rail->started, node) {
        int done;
        if (!succeeded(rail, MPI_Test(&slot->request, &done, MPI_STATUS_IGNORE)) || !done)
            break;
        forget_send(rail, slot);
        free(slot);
    }
    return rail->sending < before;
}

static bool advance_receives(struct carrier_rail *rail)
{
    for (; rail->posted < rail->arrived + RECEIVES && !rail->rail.error; rail->posted++) {
        struct slot **place = &rail->receives[rail->posted % RECEIVES];
        struct slot *slot = *place = *place ? *place : make_slot(rail, BATCH_MAX);
        if (!slot || !succeeded(rail, MPI_Irecv(slot->bytes, (int)slot->size, MPI_BYTE, rail->rank,
                                                BATCH_TAG, rail->carrier->comm, &slot->request)))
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
    rail->arrived++;
    rail->rail.user->arrive(rail->rail.user, slot->bytes, (size_t)size);
    return true;
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static bool send_batch(struct rail *base, const void *head, size_t head_size, const void *body,
                       size_t size)
{
    struct carrier_rail *rail = rail_of(base);
    struct slot *slot = rail->sending < MOST_SENDING ? make_slot(rail, head_size + size) : NULL;
    if (!slot)
        return false;
    memcpy(slot->bytes, head, head_size);
    if (size > 0)
        memcpy(slot->bytes + head_size, body, size);
    list_append(&rail->queued, &slot->node);
    rail->sending += sizeof *slot + slot->size;
    rail->carrier->transport.unfinished++;
    if (may_call_mpi(rail->carrier))
        advance_sends(rail);
    return true;
}

static void retire(struct slot *slot, struct list *in_use)
{
    if (slot && slot->request != MPI_REQUEST_NULL)
        list_append(in_use, &slot->node);
    else
        free(slot);
}

static void close_rail(struct rail *base)
{
    struct carrier_rail *rail = rail_of(base);
    for (int i = 0; i < RECEIVES; i++)
        retire(rail->receives[i], &rail->carrier->cancelled);
    list_splice(&rail->started, &rail->queued);
    list_each_safe (struct slot, slot, &rail->started, node) {
        forget_send(rail, slot);
        retire(slot, &rail->carrier->abandoned);
    }
    list_remove(&rail->node);
    free(rail);
}

static struct rail *prepare(struct transport *transport, convoy_id peer, struct writer *offer)
{
    static const struct rail_methods methods = {.close = close_rail};
    static const struct network_methods network = {.send = send_batch};
    struct carrier *carrier = container_of(transport, struct carrier, transport);
    struct carrier_rail *rail = calloc(1, sizeof *rail);
    (void)offer;
    if (!rail) {
        convoy_set_error(CONVOY_ERR_RESOURCE, "out of memory");
        return NULL;
    }
    rail->rail = (struct rail){.methods = &methods, .network = &network};
    rail->carrier = carrier;
    rail->rank = (int)peer;
    list_init(&rail->queued);
    list_init(&rail->started);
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

/* MPI has no call that only makes progress, but a probe that finds nothing must make some. It goes
 * past any profiler, since it is none of the program's calls.
 *
 * Without ULFM, Open MPI aborts when its progress meets the broken socket of a dead rank, whatever
 * the error handler. It may meet that before Convoy knows of the death. */
static bool serve_program(struct transport *transport, bool has_lost_a_rank)
{
    const struct carrier *carrier = container_of(transport, struct carrier, transport);
    int may_call = carrier->level == MPI_THREAD_MULTIPLE, found;
    bool may_abort = !carrier->has_ulfm && (carrier->is_to_outlive_ranks || has_lost_a_rank);
    if (may_abort || !mpi_is_running())
        return false;
    if (carrier->level < MPI_THREAD_SERIALIZED)
        PMPI_Is_thread_main(&may_call);
    for (int turn = 0; may_call && turn < PROBES_PER_TURN; turn++)
        PMPI_Iprobe(MPI_ANY_SOURCE, UNUSED_TAG, carrier->comm, &found, MPI_STATUS_IGNORE);
    return may_call;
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

/* mpirun hands its --mca options to the ranks in their environment. */
static bool is_switched_on(const char *variable)
{
    const char *value = getenv(variable);
    return value && !strchr("0fFnNdD", value[0]);
}

struct transport *carrier_create(MPI_Comm comm, int any_source, int proc_null)
{
    static const struct transport_methods methods = {.prepare = prepare,
                                                     .connect = connect_rail,
                                                     .describe = describe,
                                                     .progress = progress,
                                                     .arm = arm,
                                                     .destroy = destroy,
                                                     .serve_program = serve_program};
    struct carrier *carrier = calloc(1, sizeof *carrier);
    if (!carrier)
        return NULL;
    MPI_Query_thread(&carrier->level);
    carrier->transport = (struct transport){.version = CONVOY_VERSION,
                                            .methods = &methods,
                                            .confined = carrier->level < MPI_THREAD_MULTIPLE,
                                            .has_libfabric = libfabric_is_loaded(),
                                            .any_source = any_source,
                                            .proc_null = proc_null,
                                            .path = PATH_MPI};
    carrier->has_ulfm = is_switched_on("OMPI_MCA_mpi_ft_enable");
    /* Open MPI 5 does not tell a rank that its job is recoverable, but such a job needs the first.
     */
    carrier->is_to_outlive_ranks = is_switched_on("OMPI_MCA_async_mpi_finalize") ||
                                   is_switched_on("OMPI_MCA_orte_enable_recovery");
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
