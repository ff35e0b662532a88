/* The sending side of messages.
 *
 * Opening a message takes credit, which the receiver returns as it frees what it kept. That bounds
 * its memory. Out of credit, the sender holds its messages and says so; the receiver then names the
 * receives that it has posted, and messages for those pass the queue. */
#include "message/internal.h"

#include "reduce/reduce.h"
#include "shm/stores.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { FRAMES_PER_FLUSH = 16, MAX_WANTS = 16384 };

static struct transfer *first(const struct list *list)
{
    return list_first(list, struct transfer, item.node);
}

static void move_to(struct list *list, struct transfer *send)
{
    queue_remove(&send->item);
    list_append(list, &send->item.node);
}

static void finish(struct transfer *send, const struct fault *fault)
{
    struct mailbox *mailbox = send->address.mailbox;
    if (mailbox->out.opening == send)
        mailbox->out.opening = NULL;
    link_revoke(mailbox->link, &send->lender);
    transfer_end(mailbox->messages, send, fault);
}

static void complete(struct transfer *send)
{
    send->address.mailbox->out.completed += send->address.space != SPACE_LAYERS;
    finish(send, NULL);
}

static size_t largest_piece(const struct link *link)
{
    return link_crosses_network(link) ? NETWORK_FRAME : FRAME_MAX;
}

/* Small pieces let the receiver copy while the sender still does; large ones cost fewer frames. */
static size_t fragment_size(const struct link *link, const struct transfer *send)
{
    size_t fragment = link_fragment(link);
    return MIN(send->left, send->payload->size > 16 * fragment ? largest_piece(link) : fragment);
}

static size_t count_available(struct payload *source)
{
    return likely(!source->methods->available) ? SIZE_MAX : source->methods->available(source);
}

/* Writes the next piece of a message under `frame`: of its preamble, or else of its tensors. `key`
 * goes before it, unless that is NULL. */
static bool write_piece(struct transfer *send, struct frame *frame, bool tensors, const char *key)
{
    struct link *link = send->address.mailbox->link;
    size_t preamble_left = send->preamble.size - send->preamble_sent;
    size_t key_size = key ? PAYLOAD_KEY_SIZE : 0;
    size_t length = preamble_left           ? MIN(preamble_left, FRAME_MAX - key_size)
                    : tensors && send->left ? fragment_size(link, send)
                                            : 0;
    if (!preamble_left && length > 0) {
        size_t available = count_available(send->payload);
        if (available == 0)
            return false;
        length = MIN(length, available);
    }
    char *room = link_reserve(link, key_size + length);
    if (!room)
        return false;
    if (key)
        room = mempcpy(room, key, key_size);
    if (preamble_left) {
        memcpy(room, send->preamble.data + send->preamble_sent, length);
        send->preamble_sent += length;
    } else if (length > 0) {
        send->payload->methods->read(send->payload, room, length, link_stores(link));
        send->left -= length;
    }
    if (frame->kind == FRAME_DATA)
        link_escort(link, length, &send->lender);
    frame->length = (uint32_t)(key_size + length);
    link_commit(link, frame);
    return true;
}

static void after_opening_piece(struct transfer *send)
{
    struct outbound *out = &send->address.mailbox->out;
    if (send->preamble_sent < send->preamble.size)
        return;
    if (send->rendezvous) {
        send->stage = SEND_OFFERED;
        out->opening = NULL;
        queue_append(&out->offered, &send->item, (struct queue_key){0, send->number});
    } else if (send->left == 0) {
        complete(send);
    }
}

static bool open_message(struct transfer *send, bool wanted)
{
    struct outbound *out = &send->address.mailbox->out;
    size_t size = send->left;
    bool described = send->preamble.size > 0;
    const struct payload_tickets *tickets = send->payload->methods->tickets;
    char key[PAYLOAD_KEY_SIZE];
    send->rendezvous = wanted || size > out->eager_limit || send->address.space == SPACE_LAYERS;
    send->is_keyed = send->rendezvous && size > 0 && tickets &&
                     !link_crosses_network(send->address.mailbox->link) &&
                     tickets->offer(send->payload, key);
    send->gives_tickets = false;
    struct frame frame = {
        .kind = FRAME_MESSAGE,
        .variant = (uint8_t)((described ? MESSAGE_DESCRIBED : 0) | (wanted ? MESSAGE_WANTED : 0) |
                             (send->rendezvous ? MESSAGE_RENDEZVOUS : 0) |
                             (send->is_keyed ? MESSAGE_KEYED : 0)),
        .dtype = described ? 0 : (uint8_t)send->payload->dtype,
        .space = send->address.space,
        .tag = send->address.tag,
        .count = described ? send->preamble.size : (uint64_t)send->payload->count};
    if (!write_piece(send, &frame, !send->rendezvous, send->is_keyed ? key : NULL))
        return false;
    out->credit -= (int64_t)(FRAME_OVERHEAD + send->preamble.size + (send->rendezvous ? 0 : size));
    send->number = out->opened++;
    send->stage = SEND_OPENING;
    queue_remove(&send->item);
    out->opening = send;
    after_opening_piece(send);
    return true;
}

static bool continue_opening(struct transfer *send)
{
    if (!write_piece(send, &(struct frame){.kind = FRAME_MORE}, true, NULL))
        return false;
    after_opening_piece(send);
    return true;
}

/* Sends the next piece from where it lies, if the link has a way to. */
static bool lend_piece(struct transfer *send, struct frame frame)
{
    struct payload *source = send->payload;
    struct link *link = send->address.mailbox->link;
    size_t size = send->left;
    const char *bytes =
        size > 0 && source->methods->look ? source->methods->look(source, &size) : NULL;
    frame.length = (uint32_t)MIN(size, largest_piece(link));
    if (!bytes || !link_can_lend(link, bytes, frame.length))
        return false;
    struct loan loan = {bytes,
                        &(struct region){.base = (char *)bytes, .size = size},
                        &send->lender,
                        {message_key(link_own_id(link), send->number), source->size - send->left}};
    if (!link_lend(link, &frame, loan))
        return false;
    source->methods->skip(source, frame.length);
    send->left -= frame.length;
    return true;
}

static bool write_ticket(struct transfer *send, struct frame frame)
{
    struct link *link = send->address.mailbox->link;
    void *room = link_reserve(link, PAYLOAD_TICKET_SIZE);
    if (!room)
        return false;
    frame.variant = DATA_TICKET;
    frame.length = PAYLOAD_TICKET_SIZE;
    frame.tag = count_available(send->payload);
    send->payload->methods->tickets->issue(send->payload, room);
    send->left -= frame.tag;
    link_commit(link, &frame);
    return true;
}

static bool has_all_back(struct transfer *send)
{
    return link_returned(send->address.mailbox->link, &send->lender) &&
           (!send->gives_tickets || send->payload->methods->tickets->has_all_back(send->payload));
}

static bool continue_pulled(struct transfer *send)
{
    struct frame frame = {.kind = FRAME_DATA, .count = send->number};
    bool wrote = send->gives_tickets && send->payload->methods->tickets->has_ticket(send->payload)
                     ? write_ticket(send, frame)
                     : lend_piece(send, frame) || write_piece(send, &frame, true, NULL);
    if (!wrote)
        return false;
    if (send->left > 0)
        return true;
    if (has_all_back(send))
        complete(send);
    else
        move_to(&send->address.mailbox->out.lent, send);
    return true;
}

bool send_settle(struct mailbox *mailbox)
{
    bool settled = false;
    for (struct transfer *send; (send = first(&mailbox->out.lent)) && has_all_back(send);) {
        complete(send);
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

static void update_stall(struct mailbox *mailbox)
{
    struct outbound *out = &mailbox->out;
    bool holds = !queue_empty(&out->held);
    if (out->stalled ? holds : !holds || out->credit > 0)
        return;
    out->stalled = holds;
    forget_wants(out);
    link_note(mailbox->link, FRAME_STALL, 0, 0, holds);
}

/* An eager message is opened only once it has bytes, since nothing can pass it from then on. */
static bool can_open(const struct outbound *out, const struct transfer *send)
{
    return send->left == 0 || send->left > out->eager_limit || count_available(send->payload) > 0;
}

enum attempt { WROTE, BLOCKED /* by the link, a borrower or a source */, NOTHING_TO_WRITE };

static enum attempt write_frame(struct mailbox *mailbox)
{
    struct outbound *out = &mailbox->out;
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

bool mailbox_flush(struct mailbox *mailbox)
{
    if (unlikely(!mailbox->is_open || !link_is_open(mailbox->link))) {
        link_end_backlog(mailbox->link);
        return false;
    }
    bool settled = send_settle(mailbox);
    if (!link_flush_notes(mailbox->link))
        return settled;
    if (unlikely(mailbox->in.wants_owed)) {
        match_name_wants(mailbox);
        return true;
    }
    int frames = 0;
    enum attempt attempt = WROTE;
    while (frames < FRAMES_PER_FLUSH && (attempt = write_frame(mailbox)) == WROTE)
        frames++;
    if (attempt == NOTHING_TO_WRITE)
        link_end_backlog(mailbox->link);
    update_stall(mailbox);
    return settled || frames > 0;
}

/* Room for a vector that is one frame, if nothing is in its way. Or NULL. */
ALWAYS_INLINE void *reserve_whole(struct mailbox *mailbox, size_t size)
{
    struct link *link = mailbox->link;
    return size < mailbox->out.eager_limit && link_is_open(link) && size <= link_fragment(link) &&
                   mailbox->out.credit > 0 && !link_is_backlogged(link) &&
                   queue_empty(&mailbox->out.held)
               ? link_reserve(link, size)
               : NULL;
}

ALWAYS_INLINE void commit_whole(const struct address *address, size_t size, convoy_dtype dtype,
                                int64_t count)
{
    struct outbound *out = &address->mailbox->out;
    out->credit -= (int64_t)(FRAME_OVERHEAD + size);
    out->opened++;
    out->completed++;
    link_commit(address->mailbox->link, &(struct frame){.kind = FRAME_MESSAGE,
                                                        .dtype = (uint8_t)dtype,
                                                        .length = (uint32_t)size,
                                                        .space = address->space,
                                                        .tag = address->tag,
                                                        .count = (uint64_t)count});
}

LINKER_INLINE bool send_at_once(const struct address *address, const struct vector *vector)
{
    void *room = reserve_whole(address->mailbox, vector->size);
    if (!room)
        return false;
    if (likely(vector->size < BULK_COPY_MIN))
        reduce_copy(room, vector->data, vector->size, false);
    else
        stores_copy(link_stores(address->mailbox->link), room, vector->data, vector->size);
    commit_whole(address, vector->size, vector->dtype, vector->count);
    return true;
}

static bool send_whole(struct transfer *send)
{
    struct mailbox *mailbox = send->address.mailbox;
    struct payload *source = send->payload;
    void *room = send->preamble.size == 0 && !source->methods->available
                     ? reserve_whole(mailbox, source->size)
                     : NULL;
    if (!room)
        return false;
    source->methods->read(source, room, source->size, link_stores(mailbox->link));
    commit_whole(&send->address, source->size, source->dtype, source->count);
    transfer_end(mailbox->messages, send, NULL);
    return true;
}

/* The receiver renews those that it still has once the message arrives. */
static bool use_up_wants(struct outbound *out, const struct transfer *send)
{
    struct queue_item *named =
        queue_find(&out->wants, match_key(send->address.space, send->address.tag));
    struct queue_item *any =
        queue_find(&out->wants, match_key(send->address.space, CONVOY_ANY_TAG));
    bool wanted = named || any;
    if (named)
        drop_want(out, named);
    if (any)
        drop_want(out, any);
    return wanted;
}

void send_start(struct transfer *send)
{
    struct mailbox *mailbox = send->address.mailbox;
    if (unlikely(has_fault(mailbox))) {
        transfer_end(mailbox->messages, send, mailbox->fault);
        return;
    }
    if (send->address.space != SPACE_LAYERS && send_whole(send))
        return;
    send->left = send->payload->size;
    send->lender.mark = 0;
    send->stage = SEND_HELD;
    send->preamble_sent = 0;
    if (unlikely(!queue_empty(&mailbox->out.wants)) && use_up_wants(&mailbox->out, send)) {
        list_append(&mailbox->out.wanted, &send->item.node);
    } else {
        queue_append(&mailbox->out.held, &send->item,
                     match_key(send->address.space, send->address.tag));
        mailbox->out.must_ask = mailbox->out.wants_dropped;
    }
    if (unlikely(mailbox->out.eager_limit == 0)) {
        link_need(mailbox->link);
        mailbox_note_link(mailbox);
    }
    link_begin_backlog(mailbox->link);
    mailbox_flush(mailbox);
}

static void take_want(struct mailbox *mailbox, uint64_t space, convoy_tag tag)
{
    struct outbound *out = &mailbox->out;
    if (!out->stalled)
        return;
    struct transfer *send = transfer_of(match_find(&out->held, space, tag));
    if (send) {
        move_to(&out->wanted, send);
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
        alarm_starve(mailbox->messages->alarm);
        return;
    }
    queue_append(&out->wants, want, match_key(space, tag));
    out->want_count++;
}

/* The receiver then names all its receives again. */
static void renew_stall(struct mailbox *mailbox)
{
    mailbox->out.stalled = mailbox->out.must_ask = false;
    link_note(mailbox->link, FRAME_STALL, 0, 0, false);
    link_begin_backlog(mailbox->link);
}

void send_tend(struct mailbox *mailbox)
{
    if (mailbox->out.must_ask && mailbox->out.stalled)
        renew_stall(mailbox);
}

static void take_discard(struct transfer *send, uint64_t outcome)
{
    const struct mailbox *mailbox = send->address.mailbox;
    struct fault fault;
    if (outcome == CONVOY_ERR_PEER_LOST)
        fault_set(&fault, CONVOY_ERR_PEER_LOST, mailbox->id,
                  "member %" PRIu64 " (%s) has left the group", mailbox->id, mailbox->name);
    else if (outcome != CONVOY_OK)
        fault_set(&fault, CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER,
                  "the group's membership has changed");
    if (send->stage == SEND_OFFERED)
        finish(send, outcome == CONVOY_OK ? NULL : &fault);
    else if (outcome != CONVOY_OK)
        send_withdraw(send, &fault);
}

/* A receive that is given up returns no more tickets, and says so. */
static struct transfer *find_giving_tickets(const struct outbound *out, uint64_t number)
{
    const struct list *lists[] = {&out->pulled, &out->lent};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_each (struct transfer, send, lists[i], item.node)
            if (send->number == number && send->gives_tickets)
                return send;
    return NULL;
}

/* An answer to an offer that is no longer there has crossed with its withdrawal. */
static void take_answer(struct outbound *out, const struct frame *frame)
{
    struct transfer *send =
        transfer_of(queue_find(&out->offered, (struct queue_key){0, frame->count}));
    if (!send && frame->kind == FRAME_DISCARD)
        send = find_giving_tickets(out, frame->count);
    if (!send)
        return;
    if (frame->kind != FRAME_PULL) {
        take_discard(send, frame->tag);
        return;
    }
    send->stage = SEND_PULLED;
    send->gives_tickets = send->is_keyed && frame->tag;
    if (send->gives_tickets)
        send->payload->methods->tickets->note_acceptance(send->payload, send->address.mailbox->id);
    move_to(&out->pulled, send);
}

void send_take_frame(struct mailbox *mailbox, const struct frame *frame)
{
    if (frame->kind == FRAME_CREDIT) {
        mailbox->out.credit += (int64_t)MIN(frame->count, UINT32_MAX);
        receipts_take_frame(mailbox, frame);
    } else if (frame->kind == FRAME_WANT) {
        take_want(mailbox, frame->space, frame->tag);
    } else {
        take_answer(&mailbox->out, frame);
    }
    link_begin_backlog(mailbox->link);
}

void send_withdraw(struct transfer *send, const struct fault *fault)
{
    struct mailbox *mailbox = send->address.mailbox;
    if (mailbox->is_mute) {
        /* Its receive is to fail for the leaving. */
    } else if (send->stage != SEND_HELD) {
        link_note(mailbox->link, FRAME_ABORT, 0, 0, send->number);
    } else if (mailbox->out.stalled) {
        renew_stall(mailbox); /* it may have used up wants that the receiver will now not renew */
    }
    finish(send, fault);
}

void send_cancel(struct transfer *send)
{
    if ((send->stage == SEND_PULLED && send->address.space != SPACE_LAYERS) ||
        (send->stage == SEND_OPENING && !send->rendezvous))
        return;
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER,
              "the send to member %" PRIu64 " with tag %" PRIu64 " was cancelled",
              send->address.mailbox->id, send->address.tag);
    send_withdraw(send, &fault);
}

void send_fail(struct mailbox *mailbox, const uint64_t *space, const struct fault *fault)
{
    struct outbound *out = &mailbox->out;
    struct list *lists[] = {&out->held.items, &out->wanted, &out->offered.items, &out->pulled,
                            &out->lent};
    send_settle(mailbox);
    if (out->opening && (!space || out->opening->address.space == *space))
        send_withdraw(out->opening, fault);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_each_safe (struct transfer, send, lists[i], item.node)
            if (!space || send->address.space == *space)
                send_withdraw(send, fault);
}

void send_destroy(struct mailbox *mailbox)
{
    forget_wants(&mailbox->out);
    queue_destroy(&mailbox->out.held);
    queue_destroy(&mailbox->out.offered);
}
