/* A *delegate* is NCCL's communicator for one round of one group, and the thread that makes all its
 * calls. So none of them waits with the member locked, or falls into a group of NCCL calls that the
 * application has begun. */
#ifndef CONVOY_GPU_COMMUNICATOR_H
#define CONVOY_GPU_COMMUNICATOR_H

#include "base/bell.h"
#include "gpu/devices.h"

struct delegate {
    struct list node;
    const struct nccl *nccl;
    uint64_t space;
    int gpu;
    unsigned users;
    bool is_open; /* on all ranks */
    bool has_thread, is_past;

    /* For the thread. */
    uint8_t id[NCCL_ID_SIZE];
    int rank, size;
    int64_t patience;
    struct nccl_call call;
    struct bell bell;
    _Atomic bool has_call, is_retired, was_polled;

    /* From it. */
    const char *_Atomic error;
    _Atomic bool is_done, is_closed;
    _Atomic int64_t quiet_from; /* when no tensor is in use any more; 0 until that is known */
};

/* NULL if there is none, or if memory ran out. */
struct delegate *delegate_find(const struct devices *devices, uint64_t space);
struct delegate *delegate_create(struct devices *devices, uint64_t space, int gpu);

/* The first two only begin. The third returns NULL or an error, as in struct nccl. */
void delegate_open(struct delegate *delegate, const void *id, int rank, int size);
void delegate_start(struct delegate *delegate, const struct nccl_call *call);
const char *delegate_poll(struct delegate *delegate, bool *done);

/* Has it revoked and closed. The second says whether it is through with all tensors. */
void delegate_retire(struct delegate *delegate);
bool delegate_is_quiet(const struct delegate *delegate);

/* Whether any is open. */
bool delegates_serve(const struct devices *devices);

void delegates_end_space(struct devices *devices, uint64_t space);
void delegates_destroy(struct devices *devices);

#endif
