/* Operations under way. */
#ifndef CONVOY_ENGINE_REQUEST_H
#define CONVOY_ENGINE_REQUEST_H

#include "coll/collective.h"
#include "engine/peer.h"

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

static inline struct operation operation_of(const convoy_request *request)
{
    struct operation operation = {.kind = request->kind, .group = request->group};
    if (request->kind == REQUEST_COLLECTIVE) {
        operation.signature = request->collective.signature;
    } else {
        operation.peer = request->transfer.peer;
        operation.tag = request->transfer.tag;
    }
    return operation;
}

static inline struct operation operation_of_commit(const convoy_group *group)
{
    return (struct operation){
        .kind = REQUEST_COLLECTIVE, .group = group, .signature.variant = COLLECTIVE_COMMIT};
}

/* With room for `tensor_count` layouts. NULL if memory ran out. */
convoy_request *request_create(convoy_member *member, enum request_kind kind, size_t tensor_count);

/* `fault` is NULL on success. */
void request_finish(convoy_request *request, const struct fault *fault);

void request_free(convoy_request *request);
void request_free_all(convoy_member *member);

/* Frees a request that has ended, and returns its status as the thread's own. */
convoy_status request_collect(convoy_request *request);

wait_condition request_has_ended;

/* Waits until it has ended. An interrupt cancels it. */
void request_await(convoy_request *request);

/* Awaits and collects. */
convoy_status request_wait(convoy_request *request);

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
