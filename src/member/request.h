/* Operations under way. */
#ifndef CONVOY_MEMBER_REQUEST_H
#define CONVOY_MEMBER_REQUEST_H

#include "member/groups.h"
#include "tensor/cursor.h"

#include <stdlib.h>

#define UNTOLD_FAULT "the operation failed, and no memory was left to say why"

struct find {
    char role[CONVOY_MAX_NAME];
    convoy_id *id;
    int64_t deadline;
};

/* What any request but a collective has. */
struct errand {
    struct transfer transfer;
    union {
        struct {
            struct payload payload; /* the request's tensors, if the processor can reach them */
            struct cursor cursor;
        };
        struct find find;
    };
    convoy_envelope *envelope;
    int64_t doomed; /* since when a receive's sender is known to have quit the group, or 0 */
};

struct convoy_request {
    convoy_member *member;
    struct list node;
    convoy_request *next_spare;
    enum request_kind kind;
    bool done;
    bool is_listed; /* false but while convoy_wait_all checks its argument */
    convoy_status status;
    convoy_id error_peer;
    char *error;
    convoy_group *group;     /* NULL between peers */
    struct staging *staging; /* NULL unless a tensor is in CUDA memory */
    struct notice *notice;   /* see notices.c */

    struct layout *tensors; /* `few`, or allocated */
    size_t tensor_count;
    int64_t *starts;      /* allocated for uneven or displaced parts */
    struct layout *parts; /* and this as well for displaced ones */
    union {
        struct errand errand;
        struct collective collective;
    };
    struct layout few[2];
};

/* Whether it is under CONVOY_LAYER_TAG, and so no doing of the program's. */
ALWAYS_INLINE bool request_is_layers(const convoy_request *request)
{
    return request->kind != REQUEST_COLLECTIVE &&
           request->errand.transfer.address.space == SPACE_LAYERS;
}

ALWAYS_INLINE void describe_operation(struct operation *operation, const convoy_request *request)
{
    operation->kind = request->kind;
    operation->group = request->group;
    if (request->kind == REQUEST_COLLECTIVE) {
        operation->signature = request->collective.signature;
    } else {
        operation->peer = peer_of(request->errand.transfer.address.mailbox);
        operation->tag = request->errand.transfer.address.tag;
    }
}

static inline struct operation operation_of_commit(const convoy_group *group)
{
    return (struct operation){
        .kind = REQUEST_COLLECTIVE, .group = group, .signature.variant = COLLECTIVE_COMMIT};
}

/* ---- notices.c ---- */

convoy_status notices_ask(convoy_request *request, int fd, uint64_t token);

/* For a request that has one. */
void notices_give(convoy_request *request);

void notices_retry(convoy_member *member);
void notices_destroy(convoy_member *member);

/* ---- roles.c ---- */

/* For a request whose role and place for the id are set. */
void roles_find(convoy_request *request);
void roles_cancel(convoy_request *request);

/* Its card has come. */
void roles_note_peer(const struct peer *peer);

void roles_tend(convoy_member *member, int64_t now);

/* ---- request.c ---- */

/* The rare parts of the inline functions that follow. */
convoy_request *request_allocate(size_t tensor_count);
void request_finish_unusually(convoy_request *request, const struct fault *fault);
void request_free_extras(convoy_request *request);

/* Begins a new one, or one that was set aside. */
ALWAYS_INLINE void request_begin(convoy_request *request)
{
    request->done = false;
    list_append(&request->member->requests.all, &request->node);
    request->member->requests.running++;
}

/* Takes one that has succeeded, and has no extras, from its member. It is then a mere allocation.
 */
static inline void request_set_aside(convoy_request *request)
{
    list_remove(&request->node);
}

/* With room for `tensor_count` layouts. NULL if memory ran out. */
ALWAYS_INLINE convoy_request *request_create(convoy_member *member, enum request_kind kind,
                                             size_t tensor_count)
{
    convoy_request *request = member->requests.spare;
    if (likely(request && tensor_count <= COUNT_OF(request->few))) {
        member->requests.spare = request->next_spare;
        member->requests.spare_count--;
    } else if (!(request = request_allocate(tensor_count))) {
        return NULL;
    }
    request->member = member;
    request->kind = kind;
    request->group = NULL;
    request->tensor_count = tensor_count;
    if (kind != REQUEST_COLLECTIVE) {
        transfer_init(&request->errand.transfer);
        request->errand.envelope = NULL;
        request->errand.doomed = 0;
    }
    request_begin(request);
    return request;
}

ALWAYS_INLINE void request_end(convoy_request *request, convoy_status status)
{
    request->done = true;
    request->status = status;
    request->member->requests.running--;
    if (likely(!request_is_layers(request)))
        describe_operation(activity_note(&request->member->activity), request);
    if (unlikely(request->notice))
        notices_give(request);
}

/* Ends one that had nothing to do, and is no activity. */
static inline void request_end_idly(convoy_request *request)
{
    request->done = true;
    request->status = CONVOY_OK;
    request->member->requests.running--;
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
    member->requests.running -= !request->done;
    if (unlikely(request->staging || request->error || request->starts ||
                 request->tensors != request->few ||
                 (request->kind == REQUEST_SEND && request->errand.transfer.preamble.data)))
        request_free_extras(request);
    list_remove(&request->node);
    if (unlikely(member->requests.spare_count == MOST_SPARES)) {
        free(request);
        return;
    }
    request->next_spare = member->requests.spare;
    member->requests.spare = request;
    member->requests.spare_count++;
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

enum wait_result request_await_until(convoy_request *request, int64_t deadline);

/* Waits until it has ended. An interrupt cancels it. */
void request_await(convoy_request *request);

/* Awaits and collects. */
static inline convoy_status request_wait(convoy_request *request)
{
    if (!request->done)
        request_await(request);
    return request_collect(request);
}

/* Waits until all have ended, NULLs aside; a failure or an interrupt cancels the rest. Collects
 * them, sets their entries to NULL, and returns the first failure. */
convoy_status requests_wait_all(convoy_member *member, convoy_request **requests, size_t count);

void request_cancel(convoy_request *request);

/* For a checked tensor that may be in CUDA memory: see staging_add. */
static inline convoy_status request_locate(convoy_request *request, struct layout *layout,
                                           const convoy_tensor *tensor, const char *argument)
{
    return staging_add(&request->member->gpus, &request->staging, request,
                       request->kind == REQUEST_SEND, layout, tensor, argument);
}

/* Ends the requests whose stagings have. */
void requests_take_gpu_events(convoy_member *member);

/* ---- errands.c ---- */

/* Starts a send, a receive or a probe whose group, address and tensors are set. */
void request_start_errand(convoy_request *request);

/* The same for a receive of a message that a probe has claimed. */
void request_take_claimed(convoy_request *request, convoy_message *message);

void requests_take_ended_transfers(convoy_member *member);

/* Call after anything that may have ended a transfer. */
static inline void requests_take_events(convoy_member *member)
{
    if (messages_have_ended(&member->messages))
        requests_take_ended_transfers(member);
}

/* `group` may be NULL. */
static inline convoy_envelope envelope_of(const convoy_group *group, const struct address *sender,
                                          int64_t count)
{
    convoy_id id = peer_of(sender->mailbox)->id;
    return (convoy_envelope){.peer = id,
                             .tag = sender->tag,
                             .rank = group ? group_rank_of(&group->core, id) : CONVOY_ANY_RANK,
                             .count = count};
}

#endif
