/* What the files of this folder share. */
#ifndef CONVOY_MESSAGE_INTERNAL_H
#define CONVOY_MESSAGE_INTERNAL_H

#include "message/message.h"

/* The key of sends, receives and messages in their queues. */
static inline struct queue_key match_key(uint64_t space, convoy_tag tag)
{
    return (struct queue_key){space, tag};
}

/* Of the landing for a message's tensors. */
static inline uint64_t message_key(convoy_id sender, uint64_t number)
{
    return hash_mix(hash_mix(FRAME_DATA, sender), number) | 1;
}

static inline struct transfer *transfer_of(struct queue_item *item)
{
    return item ? container_of(item, struct transfer, item) : NULL;
}

/* Takes a message off its queues and lists. */
static inline void message_unlist(convoy_message *message)
{
    queue_remove(&message->peer_item);
    queue_remove(&message->member_item);
}

static inline bool has_fault(const struct mailbox *mailbox)
{
    return mailbox->fault->status != CONVOY_OK;
}

/* ---- mailbox.c ---- */

void transfer_note_fault(struct transfer *transfer, const struct fault *fault);

/* Takes it off its list, and tells the host. `fault` is NULL on success. */
static inline void transfer_end(struct messages *messages, struct transfer *transfer,
                                const struct fault *fault)
{
    queue_remove(&transfer->item);
    transfer->status = CONVOY_OK;
    if (unlikely(fault))
        transfer_note_fault(transfer, fault);
    list_append(&messages->ended, &transfer->item.node);
}

/* ---- send.c ---- */

/* Ends the sends whose loans have all come back. Returns whether there were any. */
bool send_settle(struct mailbox *mailbox);

void send_tend(struct mailbox *mailbox);
void send_take_frame(struct mailbox *mailbox, const struct frame *frame);

/* Ends the sends in one space, or with NULL in all. */
void send_fail(struct mailbox *mailbox, const uint64_t *space, const struct fault *fault);

void send_destroy(struct mailbox *mailbox);

/* ---- match.c ---- */

/* The oldest posted receive or probe for such a message, or NULL. */
struct transfer *match_posted(struct mailbox *mailbox, uint64_t space, convoy_tag tag);

/* The oldest send or message of a queue that such a receive would take, or NULL. With
 * CONVOY_ANY_TAG this takes time for each older one of another space. */
struct queue_item *match_find(struct queue *queue, uint64_t space, convoy_tag tag);

/* Gives a message whose description is complete to a receive, or else keeps it. */
void match_message(convoy_message *message);

/* Puts back a receive whose message was withdrawn. */
void match_again(struct transfer *receive);

/* Ends the posted receives of a peer or a member in one space, or with NULL in all. */
void match_fail(struct queue *posted, const uint64_t *space, const struct fault *fault);

void match_set_stalled(struct mailbox *mailbox, bool stalled);

/* Names all posted receives to a stalled peer, now or once the notes to it have drained. */
void match_name_wants(struct mailbox *mailbox);

void match_renew_wants(struct mailbox *mailbox, uint64_t space, convoy_tag tag);

/* ---- receive.c ---- */

bool receive_take_frame(struct mailbox *mailbox, const struct frame *frame, const void *payload);

/* Moves the message's bytes into the receive's sink. */
void receive_bind(convoy_message *message, struct transfer *receive);

/* Ends a receive that has matched. */
void receive_give_up(struct transfer *receive, const struct fault *fault);

void receive_fail(struct mailbox *mailbox);
void receive_end_space(struct mailbox *mailbox, uint64_t space, const struct fault *fault,
                       bool quit);

/* Of the messages whose sends have completed without a receive. */
size_t receive_count_unreceived(const struct mailbox *mailbox);

/* Drops the messages that no probe has claimed, and returns how many of them had come whole. */
size_t receive_drop_unreceived(struct mailbox *mailbox);

void receive_destroy(struct mailbox *mailbox);

/* ---- receipts.c ---- */

/* Sends a FRAME_CREDIT or FRAME_GOODBYE with this `count`, and with the present receipt. */
void receipts_send(struct mailbox *mailbox, enum frame_kind kind, uint64_t count);
void receipts_take_frame(struct mailbox *mailbox, const struct frame *frame);

/* The answer to a goodbye. */
void receipts_send_farewell(struct mailbox *mailbox);
void receipts_take_farewell(struct mailbox *mailbox, struct reader message);

/* Notes a whole message that nobody will receive, for one warning about all such. */
void receipts_note_discard(struct mailbox *mailbox, const char *why);
void receipts_warn_of_discards(struct messages *messages);

void receipts_tend(struct mailbox *mailbox);

/* ---- parting.c ---- */

void parting_expect_goodbye(struct mailbox *mailbox, bool expected);
void parting_take_goodbye(struct mailbox *mailbox, const struct frame *frame);

/* Answers a goodbye that can wait no longer, or need not. */
void parting_tend(struct mailbox *mailbox, int64_t now);

/* One of the peer's leftovers has been freed. */
void parting_shrink_leftovers(struct mailbox *mailbox);

#endif
