/* Opens, proves and watches the conduits, and keeps their parcels. */
#include "engine/direct.h"

#include "base/text.h"
#include "device/work.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define LEAST_PATIENCE (3 * SECOND)

enum direct_message { DIRECT_OFFER, DIRECT_CONFIRM, DIRECT_FAIL, DIRECT_MESSAGES };

/* One peer's. */
struct direct {
    struct list node;
    struct peer *peer;
    enum direct_state state;
    struct transport *transport;
    struct conduit *conduit;
    struct list crates;  /* moving, oldest first */
    uint64_t shipped[2]; /* by parcel.outbound */

    struct crate *probe; /* the peer's, until it has come */
    bool connected, they_confirmed;
    int64_t stalled;
    unsigned pongs;
    char failure[256];
};

/* A member's. */
struct directs {
    int gpu;
    struct list peers, spare_crates, abandoned_crates;
    size_t moving;
    bool warned;
};

static bool enter_gpu(const convoy_member *member)
{
    const struct devices *devices = member->devices;
    return devices->driver->enter(devices->gpus[member->directs->gpu].context) == 0;
}

static void leave_gpu(const convoy_member *member, bool entered)
{
    if (entered)
        member->devices->driver->leave();
}

static void tell(const struct peer *peer, struct writer *message)
{
    control_send(peer->member->control, peer->id, TOPIC_DIRECT, message);
    writer_free(message);
}

static struct writer message_of(enum direct_message type)
{
    struct writer message = {0};
    put_u8(&message, type);
    return message;
}

/* ---- Crates ---- */

void crate_release(convoy_member *member, struct crate *crate)
{
    crate->held = false;
    if (crate->state == CRATE_AT_REST)
        list_append(member->directs->spare_crates.next, &crate->node);
}

static void stop_moving(struct direct *direct, struct crate *crate)
{
    list_remove(&crate->node);
    direct->transport->unfinished--;
    direct->peer->member->directs->moving--;
}

/* A frozen peer may yet write to what was under way, so that is never used again. */
void direct_close(struct peer *peer)
{
    convoy_member *member = peer->member;
    struct direct *direct = peer->direct;
    list_each_safe (struct crate, crate, &direct->crates, node) {
        stop_moving(direct, crate);
        crate->state = CRATE_ABANDONED;
        list_append(&member->directs->abandoned_crates, &crate->node);
        if (!crate->parcel.started)
            continue;
        direct->conduit->methods->abandon(direct->conduit, &crate->parcel);
        devices_abandon(member->devices, crate->parcel.memory);
    }
    if (direct->probe)
        crate_release(member, direct->probe);
    if (direct->conduit)
        direct->conduit->methods->close(direct->conduit);
    direct->probe = NULL;
    direct->conduit = NULL;
    direct->state = DIRECT_CLOSED;
}

void direct_forget(struct peer *peer)
{
    list_remove(&peer->direct->node);
    free(peer->direct);
    peer->direct = NULL;
}

static void give_up(struct direct *direct, const char *reason)
{
    struct writer message = message_of(DIRECT_FAIL);
    text_copy(direct->failure, sizeof direct->failure, reason);
    put_text(&message, direct->failure);
    tell(direct->peer, &message);
    direct_close(direct->peer);
}

struct crate *crate_take(struct peer *peer)
{
    struct directs *directs = peer->member->directs;
    if (!peer->direct || !peer->direct->connected || peer->direct->state == DIRECT_CLOSED)
        return NULL;
    struct crate *crate = list_first(&directs->spare_crates, struct crate, node);
    if (!crate) {
        struct fault fault = {0};
        struct block *block =
            block_take(peer->member->devices, directs->gpu, false, PARCEL_MAX, &fault);
        if (!block || !(crate = malloc(sizeof *crate))) {
            give_up(peer->direct, block ? "out of memory" : fault.text);
            return NULL;
        }
        *crate = (struct crate){.parcel.memory = block->memory};
        list_init(&crate->node);
    }
    list_remove(&crate->node);
    crate->held = true;
    return crate;
}

void crate_ship(struct peer *peer, struct crate *crate, size_t size, bool outbound)
{
    struct direct *direct = peer->direct;
    crate->state = CRATE_MOVING;
    crate->parcel = (struct parcel){.memory = crate->parcel.memory,
                                    .size = size,
                                    .number = direct->shipped[outbound]++,
                                    .outbound = outbound};
    list_append(&direct->crates, &crate->node);
    direct->transport->unfinished++;
    peer->member->directs->moving++;
}

/* ---- Opening ---- */

static bool takes_gpu_memory(const struct peer *peer)
{
    return peer->transport && peer->transport->takes_gpu_memory;
}

bool direct_suits(struct peer *peer, int gpu)
{
    convoy_member *member = peer->member;
    if (!takes_gpu_memory(peer))
        return false;
    if (!member->directs) {
        if (!(member->directs = calloc(1, sizeof *member->directs)))
            return false;
        member->directs->gpu = gpu;
        list_init(&member->directs->peers);
        list_init(&member->directs->spare_crates);
        list_init(&member->directs->abandoned_crates);
    }
    if (!peer->direct) {
        if (!(peer->direct = calloc(1, sizeof *peer->direct)))
            return false;
        peer->direct->peer = peer;
        list_init(&peer->direct->crates);
        list_append(&member->directs->peers, &peer->direct->node);
    }
    return gpu == member->directs->gpu && peer->direct->state != DIRECT_CLOSED;
}

/* UCX gets a context of its own for this, so that links need no CUDA transport. Such a
 * transport belongs to no path. */
static struct transport *find_transport(const struct peer *peer)
{
    convoy_member *member = peer->member;
    const char *ports = peer->transport->device;
    if (peer->path == PATH_MPI)
        return peer->transport;
    list_each (struct transport, transport, &member->networks, node)
        if (transport->path == PATH_COUNT && strcmp(transport->device, ports) == 0)
            return transport;
    struct transport *transport = transport_open_conduits(ports, &member->settings);
    if (transport) {
        transport->path = PATH_COUNT;
        transport->proven = true; /* so it stays */
        text_copy(transport->device, sizeof transport->device, ports);
        list_append(&member->networks, &transport->node);
    }
    return transport;
}

enum direct_state direct_open(struct peer *peer)
{
    struct direct *direct = peer->direct;
    if (direct->state != DIRECT_UNTRIED)
        return direct->state;
    struct writer offer = message_of(DIRECT_OFFER);
    bool entered = enter_gpu(peer->member);
    struct transport *transport = direct->transport = find_transport(peer);
    if (transport)
        direct->conduit = transport->methods->open_conduit(transport, peer->id, &offer);
    leave_gpu(peer->member, entered);
    if (direct->conduit) {
        direct->state = DIRECT_OPENING;
        tell(peer, &offer);
    } else {
        writer_free(&offer);
        give_up(direct, convoy_last_error());
    }
    return direct->state;
}

/* Fills a crate with the probe for the peer, or checks the peer's. Each pair and direction has its
 * own words, since the crate may hold an earlier probe. This waits for the GPU, once for each peer.
 */
static bool pass_probe(struct direct *direct, const struct crate *crate, enum layout_access access)
{
    convoy_member *member = direct->peer->member;
    convoy_id self = member->card.id, other = direct->peer->id;
    bool fills = access == LAYOUT_WRITE, intact = true;
    uint64_t seed = hash_mix(hash_mix(0, fills ? self : other), fills ? other : self);
    struct work work = {.devices = member->devices, .lane = LANE_OUT};
    struct fence fence = {0};
    struct layout layout = {
        .data = crate->parcel.memory, .contiguous = true, .gpu = (uint8_t)member->directs->gpu};
    struct block *block = block_take(work.devices, layout.gpu, true, PARCEL_MAX, &work.fault);
    if (block) {
        uint64_t *words = (void *)block->memory;
        for (size_t i = 0; i < PARCEL_MAX / sizeof *words; i++)
            words[i] = fills ? seed + i : 0;
        work_copy(&work, &layout, 0, PARCEL_MAX, words, access);
        work_fence(&work, &fence);
        while (!work_passed(&work, &fence))
            devices_drain(work.devices);
        for (size_t i = 0; i < PARCEL_MAX / sizeof *words; i++)
            intact &= words[i] == seed + i;
        block_give_back(work.devices, block);
    }
    if (work_failed(&work) || !intact)
        give_up(direct, work_failed(&work) ? work.fault.text : "a probe arrived damaged");
    return direct->state != DIRECT_CLOSED;
}

static void take_offer(struct direct *direct, struct reader offer)
{
    struct peer *peer = direct->peer;
    if (direct->connected || direct_open(peer) != DIRECT_OPENING)
        return;
    bool entered = enter_gpu(peer->member);
    direct->connected = direct->conduit->methods->connect(direct->conduit, offer);
    leave_gpu(peer->member, entered);
    if (!direct->connected)
        give_up(direct, convoy_last_error());
    if ((direct->probe = crate_take(peer)))
        crate_ship(peer, direct->probe, PARCEL_MAX, false);
    struct crate *crate = crate_take(peer);
    if (!crate)
        return;
    if (pass_probe(direct, crate, LAYOUT_WRITE))
        crate_ship(peer, crate, PARCEL_MAX, true);
    crate_release(peer->member, crate);
}

static void open_if_confirmed(struct direct *direct)
{
    const struct peer *peer = direct->peer;
    if (direct->state != DIRECT_OPENING || !direct->they_confirmed || direct->probe)
        return;
    char way[sizeof((convoy_path_info){0}.gpu)];
    direct->state = DIRECT_OPEN;
    direct_describe(peer, way, sizeof way);
    log_line(&peer->member->settings.log, LOG_INFO,
             "GPU tensors to and from member %" PRIu64 " (%s): %s", peer->id, peer->card.name, way);
}

static void take_probe(struct direct *direct)
{
    if (!pass_probe(direct, direct->probe, LAYOUT_READ))
        return;
    struct writer message = message_of(DIRECT_CONFIRM);
    tell(direct->peer, &message);
    crate_release(direct->peer->member, direct->probe);
    direct->probe = NULL;
    open_if_confirmed(direct);
}

/* A peer's death looks like a failure at first. So the warning waits for the peer's own word. */
static void take_failure(struct direct *direct, const char *reason)
{
    const struct peer *peer = direct->peer;
    struct directs *directs = peer->member->directs;
    if (direct->state != DIRECT_CLOSED)
        give_up(direct, reason);
    log_line(&peer->member->settings.log, directs->warned ? LOG_INFO : LOG_WARNING,
             "GPU tensors to and from member %" PRIu64 " (%s) go through host memory: %s", peer->id,
             peer->card.name, direct->failure);
    directs->warned = true;
}

/* An offer answers a pull, for which direct_suits has made this end's record. */
void direct_receive(struct peer *peer, struct reader message)
{
    struct direct *direct = peer->direct;
    char reason[sizeof direct->failure] = "";
    enum direct_message type = (enum direct_message)get_enum(&message, DIRECT_MESSAGES);
    if (type == DIRECT_FAIL)
        get_text(&message, reason, sizeof reason);
    if (message.failed || !direct || !peer->link)
        return;
    if (type == DIRECT_OFFER) {
        take_offer(direct, message);
    } else if (type == DIRECT_FAIL) {
        take_failure(direct, reason);
    } else if (direct->connected) {
        direct->they_confirmed = true;
        open_if_confirmed(direct);
    }
}

/* ---- Moving ---- */

static bool move_crates(struct direct *direct)
{
    struct peer *peer = direct->peer;
    uint64_t send_limit = UINT64_MAX;
    bool moved = false;
    list_each_safe (struct crate, crate, &direct->crates, node) {
        struct parcel *parcel = &crate->parcel;
        bool ended = false;
        if (parcel->outbound)
            send_limit = MIN(send_limit, parcel->number + PARCELS_AHEAD);
        if (parcel->outbound && parcel->number >= send_limit)
            continue;
        if (!direct->conduit->methods->move(direct->conduit, parcel, &ended)) {
            give_up(direct, convoy_last_error());
            return true;
        }
        if (!ended)
            continue;
        moved = true;
        direct->stalled = 0;
        *(parcel->outbound ? &peer->bytes_sent : &peer->bytes_received) += parcel->size;
        stop_moving(direct, crate);
        crate->state = CRATE_AT_REST;
        if (!crate->held)
            crate_release(peer->member, crate);
    }
    if (direct->probe && direct->probe->state == CRATE_AT_REST)
        take_probe(direct);
    return moved;
}

bool direct_is_busy(const convoy_member *member)
{
    return member->directs->moving > 0 || !list_empty(&member->directs->abandoned_crates);
}

/* MPI's parcels also move when it makes progress for frames, so all of that needs the context. */
bool direct_poll(convoy_member *member)
{
    bool moved = false, entered = enter_gpu(member);
    list_each (struct transport, transport, &member->networks, node)
        moved |= transport->methods->progress(transport);
    list_each (struct direct, direct, &member->directs->peers, node)
        moved |= move_crates(direct);
    leave_gpu(member, entered);
    return moved;
}

/* Only ticks in which the peer answers over the link count, since it then moves parcels too. */
void direct_tend(convoy_member *member)
{
    list_each (struct direct, direct, &member->directs->peers, node) {
        struct peer *peer = direct->peer;
        if (list_empty(&direct->crates) || (direct->stalled > 0 && direct->pongs == peer->pongs))
            continue;
        direct->pongs = peer->pongs;
        direct->stalled += TEND_INTERVAL;
        if (direct->stalled > MAX(LEAST_PATIENCE, member->settings.peer_timeout / 2))
            give_up(direct, "frames arrive, but GPU memory does not");
        else
            peer_note(peer, FRAME_PING, 0, 0, 0);
    }
}

/* A parcel after the probe shows that the peer has confirmed, even if its word is still on the way.
 */
void direct_describe(const struct peer *peer, char *text, size_t size)
{
    const struct direct *direct = peer->direct;
    const char *library = peer->path == PATH_MPI ? "MPI" : "UCX";
    bool proven = direct && (direct->state == DIRECT_OPEN || direct->shipped[false] > 1);
    if (!peer->transport || (peer->path != PATH_RDMA && peer->path != PATH_MPI))
        text_copy(text, size, "through pinned host memory");
    else if (!takes_gpu_memory(peer))
        text_format(text, size, "through pinned host memory, since this %s has no CUDA support",
                    library);
    else if (direct && direct->state == DIRECT_CLOSED)
        text_format(text, size, "through pinned host memory, since %s failed to carry GPU memory",
                    library);
    else
        text_format(text, size,
                    "large messages to %s in GPU memory%s; all else through pinned host memory",
                    library, proven ? "" : ", if a probe passes");
}

void direct_destroy(convoy_member *member)
{
    struct directs *directs = member->directs;
    bool entered = enter_gpu(member);
    list_each_safe (struct direct, direct, &directs->peers, node) {
        direct_close(direct->peer);
        direct_forget(direct->peer);
    }
    list_each_safe (struct transport, transport, &member->networks, node) {
        if (transport->path != PATH_COUNT)
            continue;
        list_remove(&transport->node);
        transport->methods->destroy(transport);
    }
    leave_gpu(member, entered);
    list_splice(&directs->spare_crates, &directs->abandoned_crates);
    list_each_safe (struct crate, crate, &directs->spare_crates, node)
        free(crate);
    free(directs);
}
