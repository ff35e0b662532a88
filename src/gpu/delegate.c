/* NCCL as an executor. */
#include "gpu/delegate.h"

#include <unistd.h>

/* Below this NCCL's start and the second vote take longer than the windows do. */
#define DELEGATED_MIN_BYTES MIB

#define OPENING_PATIENCE (120 * SECOND)

enum { BALLOT_FAILED = 1, BALLOT_PENDING = 2 };

static void warn(struct devices *devices, const char *reason)
{
    log_line(&devices->settings->log, devices->has_warned_of_nccl ? LOG_DEBUG : LOG_WARNING,
             "setting `gpu_mode` is nccl, but Convoy runs the collectives itself: %s", reason);
    devices->has_warned_of_nccl = true;
}

static struct nccl_call call_of(const struct collective *collective)
{
    return (struct nccl_call){&collective->task, collective->signature.op, collective->inputs,
                              collective->outputs, collective->tensor_count};
}

static bool is_possible(struct delegation *delegation, const struct collective *collective,
                        const struct exchange *exchange)
{
    struct devices *devices = delegation->work->devices;
    const struct nccl *nccl = devices->driver->nccl;
    struct nccl_call call = call_of(collective);
    if (devices->settings->gpu_mode != GPU_NCCL || exchange->size == 1 || devices->delegating ||
        collective_size(collective) < DELEGATED_MIN_BYTES || !nccl->can_run(&call))
        return false;
    const struct delegate *delegate = delegate_find(devices, delegation->space);
    if (delegate)
        return !delegate->is_retired && delegate->gpu == delegation->work->gpu;
    const char *error = nccl->load(&delegation->ballot.version);
    if (error)
        warn(devices, error);
    return !error;
}

/* Ranks would start two communicators' kernels in different orders, which can deadlock. So a member
 * votes for one collective at a time. */
bool delegation_vote(struct delegation *delegation, const struct collective *collective,
                     const struct exchange *exchange)
{
    bool is_in_favour = is_possible(delegation, collective, exchange);
    if (is_in_favour)
        delegation->work->devices->delegating = delegation;
    return is_in_favour;
}

static void give_way(struct delegation *delegation)
{
    if (delegation->work->devices->delegating == delegation)
        delegation->work->devices->delegating = NULL;
}

bool delegation_is_chosen(struct delegation *delegation, const struct collective *collective)
{
    if (collective->votes & VOTE_NO_NCCL)
        give_way(delegation);
    return !(collective->votes & VOTE_NO_NCCL) && delegation->phase != DELEGATION_DECLINED;
}

static void release(struct delegation *delegation)
{
    give_way(delegation);
    delegation->delegate->users--;
    delegation->delegate = NULL;
    delegation->work->devices->silent_waits--;
}

static enum collective_state vote(struct delegation *delegation, struct collective *collective,
                                  struct exchange *exchange, enum delegation_phase next)
{
    delegation->phase = next;
    delegation->ballot.flags |= delegation->error ? BALLOT_FAILED : 0;
    collective_agree(collective, exchange, &delegation->ballot,
                     next == DELEGATION_MEETING ? sizeof delegation->ballot : 1);
    return COLLECTIVE_MOVED;
}

static enum collective_state decline(struct delegation *delegation, const char *otherwise)
{
    warn(delegation->work->devices, delegation->error ? delegation->error : otherwise);
    delegate_retire(delegation->delegate);
    release(delegation);
    delegation->phase = DELEGATION_DECLINED;
    return COLLECTIVE_MOVED;
}

static enum collective_state begin(struct delegation *delegation, struct collective *collective,
                                   struct exchange *exchange)
{
    struct devices *devices = delegation->work->devices;
    struct delegate *delegate = delegate_find(devices, delegation->space);
    if (!delegate &&
        !(delegate = delegate_create(devices, delegation->space, delegation->work->gpu)))
        return COLLECTIVE_NO_MEMORY;
    delegation->delegate = delegate;
    delegate->users++;
    devices->silent_waits++;
    if (delegate->is_open) {
        delegation->phase = DELEGATION_READY;
        return COLLECTIVE_MOVED;
    }
    if (exchange->rank == 0)
        delegation->error = delegate->nccl->make_id(delegation->ballot.id);
    delegation->ballot.inverted = ~delegation->ballot.version;
    return vote(delegation, collective, exchange, DELEGATION_MEETING);
}

static enum collective_state open_communicator(struct delegation *delegation,
                                               const struct exchange *exchange)
{
    struct delegate *delegate = delegation->delegate;
    const struct devices *devices = delegation->work->devices;
    if (delegation->ballot.flags & BALLOT_FAILED)
        return decline(delegation, "NCCL has failed on rank 0");
    if (delegation->ballot.version != ~delegation->ballot.inverted)
        return decline(delegation, "the ranks have different versions of NCCL");
    delegate_open(delegate, delegation->ballot.id, exchange->rank, exchange->size);
    delegation->deadline = clock_now() + MIN(OPENING_PATIENCE, devices->settings->timeout);
    delegation->phase = DELEGATION_OPENING;
    return COLLECTIVE_MOVED;
}

/* If one rank fails to open, NCCL leaves the others waiting. So they keep asking each other. */
static enum collective_state ask(struct delegation *delegation, struct collective *collective,
                                 struct exchange *exchange)
{
    struct delegate *delegate = delegation->delegate;
    int64_t now = clock_now();
    bool done = false;
    if (now < delegation->next_look)
        return COLLECTIVE_BLOCKED;
    delegation->next_look = now + MILLISECOND;
    if (!delegation->error)
        delegation->error = delegate_poll(delegate, &done);
    if (!delegation->error && !done && now > delegation->deadline)
        delegation->error = "NCCL's ranks do not find each other (see NCCL_SOCKET_IFNAME)";
    delegation->ballot.flags = done ? 0 : BALLOT_PENDING;
    return vote(delegation, collective, exchange, DELEGATION_ASKING);
}

static enum collective_state take_answer(struct delegation *delegation)
{
    if (delegation->ballot.flags & BALLOT_FAILED)
        return decline(delegation, "NCCL has failed to start on another rank");
    delegation->delegate->is_open = !(delegation->ballot.flags & BALLOT_PENDING);
    delegation->phase = delegation->delegate->is_open ? DELEGATION_READY : DELEGATION_OPENING;
    return delegation->delegate->is_open ? COLLECTIVE_MOVED : COLLECTIVE_BLOCKED;
}

/* NCCL may notice a loss before the control plane does, but cannot name it. So its error stands
 * only once a silent member would have been found. */
static enum collective_state watch(struct delegation *delegation, struct collective *collective,
                                   struct exchange *exchange)
{
    struct delegate *delegate = delegation->delegate;
    bool done = false;
    if (!delegation->error)
        delegation->error = delegate_poll(delegate, &done);
    if (!delegation->error && done)
        return vote(delegation, collective, exchange, DELEGATION_CONFIRMING);
    for (int rank = 0; rank < exchange->size; rank++) {
        if (exchange->lending->is_lost(exchange, rank)) {
            collective->awaited = rank;
            return COLLECTIVE_BLOCKED;
        }
    }
    if (delegation->error && !delegation->deadline)
        delegation->deadline =
            clock_now() + delegation->work->devices->settings->peer_timeout * 5 / 4;
    if (!delegation->error || clock_now() < delegation->deadline)
        return COLLECTIVE_BLOCKED;
    fault_set(&delegation->work->fault, CONVOY_ERR_DEVICE, CONVOY_ANY_PEER, "NCCL has failed: %s",
              delegation->error);
    return COLLECTIVE_FAILED;
}

static enum collective_state start(struct delegation *delegation, struct collective *collective)
{
    struct nccl_call call = call_of(collective);
    delegate_start(delegation->delegate, &call);
    delegation->deadline = 0;
    delegation->phase = DELEGATION_RUNNING;
    return COLLECTIVE_MOVED;
}

enum collective_state delegation_advance(struct delegation *delegation,
                                         struct collective *collective, struct exchange *exchange,
                                         bool streams_passed)
{
    collective->awaited = exchange->rank;
    switch (delegation->phase) {
    case DELEGATION_NEW:
        return begin(delegation, collective, exchange);
    case DELEGATION_MEETING:
        return open_communicator(delegation, exchange);
    case DELEGATION_OPENING:
        return ask(delegation, collective, exchange);
    case DELEGATION_ASKING:
        return take_answer(delegation);
    case DELEGATION_READY:
        return streams_passed ? start(delegation, collective) : COLLECTIVE_BLOCKED;
    case DELEGATION_RUNNING:
        return watch(delegation, collective, exchange);
    default:
        release(delegation);
        collective->schedule = NULL; /* it has not run, and so leaves no debt */
        return COLLECTIVE_DONE;
    }
}

void delegation_abandon(struct delegation *delegation)
{
    if (delegation->delegate)
        delegate_retire(delegation->delegate);
    else
        give_way(delegation);
}

bool delegation_has_ended(struct delegation *delegation)
{
    if (delegation->delegate &&
        (delegation->phase != DELEGATION_RUNNING || delegate_is_quiet(delegation->delegate)))
        release(delegation);
    return !delegation->delegate;
}

void delegation_await_end(struct delegation *delegation)
{
    while (!delegation_has_ended(delegation))
        usleep(100);
}
