/* The sending side of messages.
 *
 * Opening a message takes credit, which the receiver returns as it frees what it kept. That bounds
 * its memory. Out of credit, the sender holds its messages and says so; the receiver then names the
 * receives that it has posted, and messages for those pass the queue. */
#include "engine/transfer.h"

#include "engine/groups.h"
#include "engine/receipts.h"
#include "engine/regions.h"
#include "engine/staging.h"
#include "reduce/reduce.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { FRAMES_PER_FLUSH = 16, MAX_WANTS = 16384 };

static convoy_request *first(const struct list *list)
{
    return list_first(list, convoy_request, transfer.item.node);
}

static void move_to(struct list *list, convoy_request *request)
{
    queue_remove(&request->transfer.item);
    list_append(list, &request->transfer.item.node);
}

static void finish(convoy_request *request, const struct fault *fault)
{
    struct outbound *out = &request->transfer.peer->out;
    if (out->opening == request)
        out->opening = NULL;
    queue_remove(&request->transfer.item);
    link_revoke(request->transfer.peer->link, &request->transfer.lender);
    if (unlikely(fault) && request->group &&
        request->transfer.space == request->group->message_space)
        request->group->core.messages.sent--;
    request_finish(request, fault);
}

static void complete(convoy_request *request)
{
    request->transfer.peer->out.completed++;
    finish(request, NULL);
}

/* Small pieces let the receiver copy while the sender still does; large ones cost fewer frames. */
static size_t fragment_size(const struct link *link, const struct cursor *cursor)
{
    size_t size = cursor->tensor->size > 16 * link->fragment ? FRAME_MAX : link->fragment;
    return MIN(cursor->left, size);
}

/* Writes the next piece of a message under `frame`: of its preamble, or else of its tensors. */
static bool write_piece(convoy_request *request, struct frame *frame, bool tensors)
{
    struct transfer *send = &request->transfer;
    struct link *link = send->peer->link;
    size_t preamble_left = send->preamble.size - send->preamble_sent;
    size_t length = preamble_left                  ? MIN(preamble_left, FRAME_MAX)
                    : tensors && send->cursor.left ? fragment_size(link, &send->cursor)
                                                   : 0;
    if (unlikely(request->staging) && !preamble_left && length > 0) {
        size_t available = staged_send_available(request->staging);
        if (available == 0)
            return false;
        length = MIN(length, available);
    }
    void *payload = link->methods->reserve(link, length);
    if (!payload)
        return false;
    if (preamble_left) {
        memcpy(payload, send->preamble.data + send->preamble_sent, length);
        send->preamble_sent += length;
    } else if (unlikely(request->staging)) {
        staged_send_read(request->staging, payload, length);
    } else {
        cursor_read(&send->cursor, payload, length, stores_of(send->peer));
    }
    frame->length = (uint32_t)length;
    link->methods->commit(link, frame);
    send->peer->bytes_sent += length;
    return true;
}

static void after_opening_piece(convoy_request *request)
{
    struct transfer *send = &request->transfer;
    struct outbound *out = &send->peer->out;
    if (send->preamble_sent < send->preamble.size)
        return;
    if (send->rendezvous) {
        send->stage = SEND_OFFERED;
        out->opening = NULL;
        queue_append(&out->offered, &send->item, (struct queue_key){0, send->number});
    } else if (send->cursor.left == 0) {
        complete(request);
    }
}

static bool open_message(convoy_request *request, bool wanted)
{
    struct transfer *send = &request->transfer;
    struct outbound *out = &send->peer->out;
    size_t size = send->cursor.left;
    bool described = send->preamble.size > 0;
    send->rendezvous = wanted || size > out->eager_limit;
    struct frame frame = {
        .kind = FRAME_MESSAGE,
        .variant = (uint8_t)((described ? MESSAGE_DESCRIBED : 0) | (wanted ? MESSAGE_WANTED : 0) |
                             (send->rendezvous ? MESSAGE_RENDEZVOUS : 0)),
        .dtype = described ? 0 : (uint8_t)request->tensors->dtype,
        .space = send->space,
        .tag = send->tag,
        .count = described ? send->preamble.size : (uint64_t)request->tensors->count};
    if (!write_piece(request, &frame, !send->rendezvous))
        return false;
    out->credit -= (int64_t)(FRAME_OVERHEAD + send->preamble.size + (send->rendezvous ? 0 : size));
    send->number = out->opened++;
    send->stage = SEND_OPENING;
    queue_remove(&send->item);
    out->opening = request;
    after_opening_piece(request);
    return true;
}

static bool continue_opening(convoy_request *request)
{
    if (!write_piece(request, &(struct frame){.kind = FRAME_MORE}, true))
        return false;
    after_opening_piece(request);
    return true;
}

/* Sends the next piece from where it lies, if the link has a way to. */
static bool send_in_place(struct transfer *send, struct frame *frame)
{
    struct link *link = send->peer->link;
    size_t size = send->cursor.left, sent = 0, offset;
    const char *bytes = size > 0 ? cursor_look(&send->cursor, &size) : NULL;
    if (!bytes)
        return false;
    frame->length = (uint32_t)MIN(size, FRAME_MAX);
    const struct region *region = regions_lendable(send->peer, bytes, frame->length);
    if (region && link->lending->lend(link, frame, region, bytes, &send->lender))
        sent = frame->length;
    else if (link->send_run && size >= FRAME_MAX)
        sent = link->send_run(link, frame, bytes, size);
    cursor_step(&send->cursor, sent, &offset);
    send->peer->bytes_sent += sent;
    return sent > 0;
}

static bool continue_pulled(convoy_request *request)
{
    struct transfer *send = &request->transfer;
    struct frame frame = {.kind = FRAME_DATA, .count = send->number};
    if ((request->staging || !send_in_place(send, &frame)) && !write_piece(request, &frame, true))
        return false;
    if (send->cursor.left > 0)
        return true;
    if (link_returned(send->peer->link, &send->lender))
        complete(request);
    else
        move_to(&send->peer->out.lent, request);
    return true;
}

bool send_settle(struct peer *peer)
{
    bool settled = false;
    for (convoy_request *request; (request = first(&peer->out.lent)) &&
                                  link_returned(peer->link, &request->transfer.lender);) {
        complete(request);
        settled = true;
    }
    return settled;
}

static void drop_want(struct outbound *out, struct queue_item *want)
{
    out->want_count--;
    queue_remove(want);
    free(want);
}

static void forget_wants(struct outbound *out)
{
    list_each_safe (struct queue_item, want, &out->wants.items, node)
        drop_want(out, want);
    out->wants_dropped = out->must_ask = false;
}

static void update_stall(struct peer *peer)
{
    struct outbound *out = &peer->out;
    bool holds = !queue_empty(&out->held);
    if (out->stalled ? holds : !holds || out->credit > 0)
        return;
    out->stalled = holds;
    forget_wants(out);
    peer_note(peer, FRAME_STALL, 0, 0, holds);
}

/* An eager message is opened only once it is packed, since nothing can pass it from then on. */
static bool can_open(const struct outbound *out, const convoy_request *request)
{
    return likely(!request->staging) || request->transfer.cursor.left > out->eager_limit ||
           staged_send_available(request->staging) > 0;
}

enum attempt { WROTE, BLOCKED /* by the link, a borrower or a GPU */, NOTHING_TO_WRITE };

static enum attempt write_frame(struct peer *peer)
{
    struct outbound *out = &peer->out;
    bool wrote, may_open = !queue_empty(&out->held) && out->credit > 0;
    if (out->opening)
        wrote = continue_opening(out->opening);
    else if (!list_empty(&out->wanted))
        wrote = open_message(first(&out->wanted), true);
    else if (may_open && can_open(out, first(&out->held.items)))
        wrote = open_message(first(&out->held.items), false);
    else if (!list_empty(&out->pulled))
        wrote = continue_pulled(first(&out->pulled));
    else
        return may_open || !list_empty(&out->lent) ? BLOCKED : NOTHING_TO_WRITE;
    return wrote ? WROTE : BLOCKED;
}

bool send_flush(struct peer *peer)
{
    if (!peer->link) {
        list_remove(&peer->flushing_node);
        return false;
    }
    bool settled = send_settle(peer);
    if (!peer_flush_notes(peer))
        return settled;
    if (unlikely(peer->in.wants_owed)) {
        match_name_wants(peer);
        return true;
    }
    int frames = 0;
    enum attempt attempt = WROTE;
    while (frames < FRAMES_PER_FLUSH && (attempt = write_frame(peer)) == WROTE)
        frames++;
    if (attempt == NOTHING_TO_WRITE)
        list_remove(&peer->flushing_node);
    update_stall(peer);
    return settled || frames > 0;
}

LINKER_INLINE bool send_at_once(const struct route *route, const struct layout *vector)
{
    struct peer *peer = route->peer;
    struct link *link = peer->link;
    size_t size = vector->size;
    if (!link || size > link->fragment || size > peer->out.eager_limit || peer->out.credit <= 0 ||
        !list_empty(&peer->flushing_node) || !queue_empty(&peer->out.held))
        return false;
    void *payload = link->methods->reserve(link, size);
    if (!payload)
        return false;
    if (likely(vector->contiguous && size < BULK_COPY_MIN))
        reduce_copy(payload, vector->data, size, false);
    else
        stores_read(stores_of(peer), vector, 0, size, payload);
    link->methods->commit(link, &(struct frame){.kind = FRAME_MESSAGE,
                                                .dtype = (uint8_t)vector->dtype,
                                                .length = (uint32_t)size,
                                                .space = route->space,
                                                .tag = route->tag,
                                                .count = (uint64_t)vector->count});
    peer->out.credit -= (int64_t)(FRAME_OVERHEAD + size);
    peer->out.opened++;
    peer->out.completed++;
    peer->bytes_sent += size;
    if (route->group)
        route->group->core.messages.sent++;
    return true;
}

void send_start_vector(convoy_request *request)
{
    const struct transfer *send = &request->transfer;
    struct route route = {request->member, request->group, send->peer, send->space, send->tag};
    if (likely(!request->staging) && send_at_once(&route, request->tensors))
        request_finish(request, NULL);
    else
        send_start(request);
}

/* The receiver renews those that it still has once the message arrives. */
static bool use_up_wants(struct outbound *out, const struct transfer *send)
{
    struct queue_item *named = queue_find(&out->wants, match_key(send->space, send->tag));
    struct queue_item *any = queue_find(&out->wants, match_key(send->space, CONVOY_ANY_TAG));
    bool wanted = named || any;
    if (named)
        drop_want(out, named);
    if (any)
        drop_want(out, any);
    return wanted;
}

void send_start(convoy_request *request)
{
    struct transfer *send = &request->transfer;
    struct peer *peer = send->peer;
    if (unlikely(peer->fault.status != CONVOY_OK)) {
        request_finish(request, &peer->fault);
        return;
    }
    if (request->group)
        request->group->core.messages.sent++;
    cursor_init(&send->cursor, request);
    if (unlikely(request->staging))
        pipeline_restart(request->staging);
    send->stage = SEND_HELD;
    send->preamble_sent = 0;
    if (unlikely(!queue_empty(&peer->out.wants)) && use_up_wants(&peer->out, send)) {
        list_append(&peer->out.wanted, &send->item.node);
    } else {
        queue_append(&peer->out.held, &send->item, match_key(send->space, send->tag));
        peer->out.must_ask = peer->out.wants_dropped;
    }
    if (unlikely(!peer->link))
        path_open(peer);
    peer_want_flush(peer);
    send_flush(peer);
}

static void take_want(struct peer *peer, uint64_t space, convoy_tag tag)
{
    struct outbound *out = &peer->out;
    if (!out->stalled)
        return;
    convoy_request *request = request_of(match_find(&out->held, space, tag));
    if (request) {
        move_to(&out->wanted, request);
        return;
    }
    if (queue_find(&out->wants, match_key(space, tag)))
        return;
    if (out->want_count == MAX_WANTS) {
        out->wants_dropped = true;
        return;
    }
    struct queue_item *want = calloc(1, sizeof *want);
    if (!want) {
        member_starve(peer->member);
        return;
    }
    queue_append(&out->wants, want, match_key(space, tag));
    out->want_count++;
}

/* The receiver then names all its receives again. */
static void renew_stall(struct peer *peer)
{
    peer->out.stalled = peer->out.must_ask = false;
    peer_note(peer, FRAME_STALL, 0, 0, false);
    peer_want_flush(peer);
}

void send_tend(struct peer *peer)
{
    if (peer->out.must_ask && peer->out.stalled)
        renew_stall(peer);
}

static void take_discard(convoy_request *request, uint64_t outcome)
{
    const struct peer *peer = request->transfer.peer;
    struct fault fault;
    if (outcome == CONVOY_ERR_PEER_LOST)
        fault_set(&fault, CONVOY_ERR_PEER_LOST, peer->id,
                  "member %" PRIu64 " (%s) has left the group", peer->id, peer->card.name);
    else if (outcome != CONVOY_OK)
        fault_set(&fault, CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER,
                  "the group's membership has changed");
    finish(request, outcome == CONVOY_OK ? NULL : &fault);
}

/* An answer to an offer that is no longer there has crossed with its withdrawal. */
static void take_answer(struct outbound *out, const struct frame *frame)
{
    convoy_request *request =
        request_of(queue_find(&out->offered, (struct queue_key){0, frame->count}));
    if (!request)
        return;
    if (frame->kind != FRAME_PULL) {
        take_discard(request, frame->tag);
        return;
    }
    request->transfer.stage = SEND_PULLED;
    move_to(&out->pulled, request);
}

void send_take_frame(struct peer *peer, const struct frame *frame)
{
    if (frame->kind == FRAME_CREDIT) {
        peer->out.credit += (int64_t)MIN(frame->count, UINT32_MAX);
        receipts_take_frame(peer, frame);
    } else if (frame->kind == FRAME_WANT) {
        take_want(peer, frame->space, frame->tag);
    } else {
        take_answer(&peer->out, frame);
    }
    peer_want_flush(peer);
}

void send_withdraw(convoy_request *request, const struct fault *fault)
{
    struct transfer *send = &request->transfer;
    struct peer *peer = send->peer;
    if (send->stage != SEND_HELD) {
        peer_note(peer, FRAME_ABORT, 0, 0, send->number);
    } else if (peer->out.stalled) {
        renew_stall(peer); /* it may have used up wants that the receiver will now not renew */
    }
    finish(request, fault);
}

void send_cancel(convoy_request *request)
{
    const struct transfer *send = &request->transfer;
    if (send->stage == SEND_PULLED || (send->stage == SEND_OPENING && !send->rendezvous))
        return;
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER,
              "the send to member %" PRIu64 " with tag %" PRIu64 " was cancelled", send->peer->id,
              send->tag);
    send_withdraw(request, &fault);
}

void send_fail(struct peer *peer, const uint64_t *space, const struct fault *fault)
{
    struct outbound *out = &peer->out;
    struct list *lists[] = {&out->held.items, &out->wanted, &out->offered.items, &out->pulled,
                            &out->lent};
    send_settle(peer);
    if (out->opening && (!space || out->opening->transfer.space == *space))
        send_withdraw(out->opening, fault);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_each_safe (convoy_request, request, lists[i], transfer.item.node)
            if (!space || request->transfer.space == *space)
                send_withdraw(request, fault);
}

void send_abandon(struct peer *peer, const struct fault *fault)
{
    struct link *link = peer->link;
    struct list *lists[] = {&peer->out.pulled, &peer->out.lent};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_each (convoy_request, request, lists[i], transfer.item.node)
            link_revoke(link, &request->transfer.lender);
    peer->link = NULL;
    send_fail(peer, NULL, fault);
    peer->link = link;
}

void send_destroy(struct peer *peer)
{
    forget_wants(&peer->out);
    queue_destroy(&peer->out.held);
    queue_destroy(&peer->out.offered);
}
