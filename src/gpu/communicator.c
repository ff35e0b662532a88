/* The life of a delegate. Nobody joins its thread, since a frozen peer may keep that for ever. */
#include "gpu/communicator.h"

#include "base/clock.h"
#include "base/process.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LOOK_INTERVAL (20 * MICROSECOND)

#define LEAST_PATIENCE (4 * SECOND) /* longer than anything else holds the lock */

/* Aborting ends NCCL's calls and kernels first, and may then wait for a peer. */
#define ABORT_TIME (2 * SECOND)

/* ---- The thread ---- */

/* A call of the driver may wait for NCCL's kernel, with the member locked. If that kernel waits for
 * a peer that is lost, only this thread can end it. It counts its own looks, and not the time, for
 * which the whole process may have been stopped. */
static const char *await_end(struct delegate *delegate, struct communicator *communicator)
{
    int64_t unpolled = 0;
    for (bool done = false; !delegate->is_retired;) {
        const char *error = delegate->nccl->poll(communicator, &done);
        if (error || done)
            return error;
        int64_t before = clock_now();
        bell_wait(&delegate->bell, bell_arm(&delegate->bell), LOOK_INTERVAL);
        unpolled += MIN(clock_now() - before, 10 * MILLISECOND);
        if (atomic_exchange(&delegate->was_polled, false))
            unpolled = 0;
        if (unpolled > delegate->patience)
            return "its kernel has held up a call of the driver for too long";
    }
    return "it was revoked";
}

static const char *serve(struct delegate *delegate, struct communicator **communicator)
{
    const struct nccl *nccl = delegate->nccl;
    const char *error =
        nccl->open(delegate->gpu - 1, delegate->id, delegate->rank, delegate->size, communicator);
    while (!error && !(error = await_end(delegate, *communicator))) {
        delegate->is_done = true;
        for (uint32_t ticket;
             ticket = bell_arm(&delegate->bell), !delegate->has_call && !delegate->is_retired;)
            bell_wait(&delegate->bell, ticket, SECOND);
        delegate->has_call = false;
        if (!delegate->is_retired)
            error = nccl->start(*communicator, &delegate->call);
    }
    return error;
}

static void *run(void *argument)
{
    struct delegate *delegate = argument;
    struct communicator *communicator = NULL;
    delegate->error = serve(delegate, &communicator);
    bool is_revoked = !communicator || delegate->nccl->revoke(communicator);
    delegate->quiet_from = clock_now() + (is_revoked ? 0 : ABORT_TIME);
    if (communicator)
        delegate->nccl->close(communicator);
    delegate->is_closed = true;
    return NULL;
}

/* ---- The member's side ---- */

struct delegate *delegate_find(const struct devices *devices, uint64_t space)
{
    list_each (struct delegate, delegate, &devices->delegates, node)
        if (delegate->space == space && !delegate->is_past)
            return delegate;
    return NULL;
}

struct delegate *delegate_create(struct devices *devices, uint64_t space, int gpu)
{
    struct delegate *delegate = malloc(sizeof *delegate);
    if (!delegate)
        return NULL;
    *delegate = (struct delegate){.nccl = devices->driver->nccl,
                                  .space = space,
                                  .gpu = gpu,
                                  .patience = MAX(devices->settings->peer_timeout, LEAST_PATIENCE)};
    list_append(&devices->delegates, &delegate->node);
    return delegate;
}

void delegate_open(struct delegate *delegate, const void *id, int rank, int size)
{
    pthread_t thread;
    memcpy(delegate->id, id, sizeof delegate->id);
    delegate->rank = rank;
    delegate->size = size;
    delegate->has_thread = process_start_thread(&thread, "convoy-nccl", run, delegate) == CONVOY_OK;
    if (delegate->has_thread)
        pthread_detach(thread);
    else
        delegate->error = "no thread can be started for it";
}

void delegate_start(struct delegate *delegate, const struct nccl_call *call)
{
    delegate->call = *call;
    delegate->is_done = false;
    delegate->has_call = true;
    bell_ring_surely(&delegate->bell);
}

const char *delegate_poll(struct delegate *delegate, bool *done)
{
    delegate->was_polled = true;
    *done = delegate->is_done;
    return delegate->error;
}

void delegate_retire(struct delegate *delegate)
{
    delegate->is_retired = true;
    bell_ring_surely(&delegate->bell);
}

bool delegate_is_quiet(const struct delegate *delegate)
{
    int64_t from = delegate->quiet_from;
    return from && clock_now() >= from;
}

bool delegates_serve(const struct devices *devices)
{
    list_each (struct delegate, delegate, &devices->delegates, node)
        if (delegate->is_open && !delegate->is_retired)
            return true;
    return false;
}

/* Returns whether any is left. */
static bool sweep(struct devices *devices)
{
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): what an earlier sweep freed is off the list */
    list_each_safe (struct delegate, delegate, &devices->delegates, node) {
        if (delegate->is_past && (delegate->is_closed || !delegate->has_thread) &&
            delegate->users == 0) {
            list_remove(&delegate->node);
            free(delegate);
        }
    }
    return !list_empty(&devices->delegates);
}

void delegates_end_space(struct devices *devices, uint64_t space)
{
    struct delegate *delegate = delegate_find(devices, space);
    if (delegate) {
        delegate_retire(delegate);
        delegate->is_past = true;
    }
    sweep(devices);
}

/* One that does not close in time is left to its thread. */
void delegates_destroy(struct devices *devices)
{
    list_each (struct delegate, delegate, &devices->delegates, node) {
        delegate_retire(delegate);
        delegate->is_past = true;
    }
    for (int64_t deadline = clock_now() + ABORT_TIME; sweep(devices) && clock_now() < deadline;)
        usleep(1000);
}
