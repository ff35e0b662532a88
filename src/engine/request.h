/* Operations under way. */
#ifndef CONVOY_ENGINE_REQUEST_H
#define CONVOY_ENGINE_REQUEST_H

#include "coll/collective.h"
#include "engine/peer.h"

#include <stdlib.h>

/* A position in the bytes of a request's tensors, taken end to end. */
struct cursor {
    const struct layout *tensor;
    size_t offset;
    size_t left; /* in all tensors */
};

enum send_stage { SEND_HELD, SEND_OPENING, SEND_OFFERED, SEND_PULLED };

struct transfer {
    struct queue_item item;
    struct peer *peer; /* NULL for a receive from any */
    uint64_t space;
    convoy_tag tag;
    struct cursor cursor;
    uint64_t number; /* a send's among the peer's messages; a receive's among the posted */

    /* A send's. */
    enum send_stage stage;
    bool rendezvous;
    struct writer preamble;
    size_t preamble_sent;
    struct lender lender;

    /* A receive's. */
    convoy_message *message; /* that it has matched */
    convoy_envelope *envelope;
    bool from_claim;
    bool cancelled; /* too late, unless its message is withdrawn */
    int64_t doomed; /* since when its sender is known to have quit the group, or 0 */
};

struct convoy_request {
    convoy_member *member;
    struct list node;
    convoy_request *next_spare;
    enum request_kind kind;
    bool done;
    convoy_status status;
    convoy_id error_peer;
    char *error;
    convoy_group *group;     /* NULL between peers */
    struct staging *staging; /* NULL unless a tensor is in CUDA memory */

    struct layout *tensors; /* `few`, or allocated */
    size_t tensor_count;
    int64_t *starts; /* allocated for uneven parts */
    union {
        struct transfer transfer;
        struct collective collective;
    };
    struct layout few[2];
};

ALWAYS_INLINE void describe_operation(struct operation *operation, const convoy_request *request)
{
    operation->kind = request->kind;
    operation->group = request->group;
    if (request->kind == REQUEST_COLLECTIVE) {
        operation->signature = request->collective.signature;
    } else {
        operation->peer = request->transfer.peer;
        operation->tag = request->transfer.tag;
    }
}

static inline struct operation operation_of_commit(const convoy_group *group)
{
    return (struct operation){
        .kind = REQUEST_COLLECTIVE, .group = group, .signature.variant = COLLECTIVE_COMMIT};
}

/* The rare parts of the three functions that follow. */
convoy_request *request_allocate(size_t tensor_count);
void request_finish_unusually(convoy_request *request, const struct fault *fault);
void request_free_extras(convoy_request *request);

/* With room for `tensor_count` layouts. NULL if memory ran out. */
ALWAYS_INLINE convoy_request *request_create(convoy_member *member, enum request_kind kind,
                                             size_t tensor_count)
{
    convoy_request *request = member->spare_request;
    if (likely(request && tensor_count <= COUNT_OF(request->few))) {
        member->spare_request = request->next_spare;
        member->spare_count--;
    } else if (!(request = request_allocate(tensor_count))) {
        return NULL;
    }
    request->member = member;
    request->kind = kind;
    request->done = false;
    request->group = NULL;
    request->tensor_count = tensor_count;
    if (kind != REQUEST_COLLECTIVE) {
        struct transfer *transfer = &request->transfer;
        queue_item_init(&transfer->item);
        transfer->preamble = (struct writer){0};
        transfer->lender.mark = 0;
        transfer->message = NULL;
        transfer->envelope = NULL;
        transfer->from_claim = false;
        transfer->cancelled = false;
        transfer->doomed = 0;
    }
    list_append(&member->requests, &request->node);
    member->running++;
    return request;
}

ALWAYS_INLINE void request_end(convoy_request *request, convoy_status status)
{
    request->done = true;
    request->status = status;
    request->member->running--;
    describe_operation(activity_note(&request->member->activity), request);
}

/* `fault` is NULL on success. */
static inline void request_finish(convoy_request *request, const struct fault *fault)
{
    if (unlikely(fault || request->staging))
        request_finish_unusually(request, fault);
    else
        request_end(request, CONVOY_OK);
}

/* A spare one has none of these extras. */
ALWAYS_INLINE void request_free(convoy_request *request)
{
    enum { MOST_SPARES = 256 };
    convoy_member *member = request->member;
    member->running -= !request->done;
    if (unlikely(request->staging || request->error || request->starts ||
                 request->tensors != request->few ||
                 (request->kind == REQUEST_SEND && request->transfer.preamble.data)))
        request_free_extras(request);
    list_remove(&request->node);
    if (unlikely(member->spare_count == MOST_SPARES)) {
        free(request);
        return;
    }
    request->next_spare = member->spare_request;
    member->spare_request = request;
    member->spare_count++;
}

void request_free_all(convoy_member *member);

/* Makes the failure of a request the thread's own. */
void request_raise(const convoy_request *request);

/* Frees a request that has ended, and returns its status. */
static inline convoy_status request_collect(convoy_request *request)
{
    convoy_status status = request->status;
    if (unlikely(status != CONVOY_OK))
        request_raise(request);
    request_free(request);
    return status;
}

wait_condition request_has_ended;

/* Waits until it has ended. An interrupt cancels it. */
void request_await(convoy_request *request);

/* Awaits and collects. */
static inline convoy_status request_wait(convoy_request *request)
{
    if (!request->done)
        request_await(request);
    return request_collect(request);
}

void request_cancel(convoy_request *request);

void cursor_init(struct cursor *cursor, const convoy_request *request);

/* Passes over up to `size` bytes within one tensor. They begin at *offset of cursor->tensor. */
size_t cursor_step(struct cursor *cursor, size_t size, size_t *offset);

/* Where the next bytes lie, if in a contiguous tensor; *size is cut to what is left of it. */
const char *cursor_look(struct cursor *cursor, size_t *size);

/* `stores` is NULL unless `to` is in a shared ring. */
void cursor_read(struct cursor *cursor, void *to, size_t size, struct stores *stores);
void cursor_write(struct cursor *cursor, const void *from, size_t size);

#endif
