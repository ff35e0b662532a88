/* A channel has the collective frames of one space between this member and one peer.
 *
 * An executor reads a frame where it lies, at the head of the link. There it is *parked* meanwhile.
 * One that has to wait for long is *stashed*, so that it holds up nothing behind it. A window
 * bounds the stash. Where a link needs more on its way than that, the receiver widens it. */
#ifndef CONVOY_MESSAGE_CHANNEL_H
#define CONVOY_MESSAGE_CHANNEL_H

#include "message/message.h"

/* Well above what a schedule of no depth sends to one rank before it needs that rank to have read.
 */
#define CHANNEL_WINDOW (16 * FRAME_MAX)

enum { PARKED_TOO_LONG = 1 << 30 };

struct channel {
    struct link *link;
    struct mailbox *mailbox;
    uint64_t space;
    int64_t window;  /* bytes that may still be sent */
    size_t consumed; /* bytes not yet given back */
    size_t stashed;  /* bytes, as the window counts them */
    int depth;       /* the greatest that its schedules have had */
    size_t granted;  /* to the peer, beyond CHANNEL_WINDOW */
    bool revoked;    /* one of its frames was, so the rest are of no use */
    uint8_t variant; /* of the first frame that was stashed */
    struct list stash, node;
    struct lender lender;
};

/* NULL if there is none. */
struct channel *channel_find(const struct mailbox *mailbox, uint64_t space);

/* Creates one if need be. NULL if memory ran out. */
struct channel *channel_get(struct mailbox *mailbox, uint64_t space);

void channel_free(struct channel *channel);

/* The body may free `name`, but no other. */
#define each_channel(name, mailbox) \
    list_each_safe (struct channel, name, &(mailbox)->channels, node)

static inline bool mailbox_has_channels(const struct mailbox *mailbox)
{
    return !list_empty(&mailbox->channels);
}

/* Counts a poll for which a collective frame has stayed at the link's head, and returns the count.
 */
static inline unsigned mailbox_park(struct mailbox *mailbox)
{
    return ++mailbox->parked;
}

/* For whoever has consumed that frame. */
static inline void mailbox_unpark(struct mailbox *mailbox)
{
    mailbox->parked = 0;
}

/* Takes that frame out of the way. False if memory ran out, or the peer had no right to send it. */
bool channel_stash(struct channel *channel, const struct frame *frame, const void *payload);

void channel_take_window(struct mailbox *mailbox, const struct frame *frame);

/* Lets the peer send as far ahead as a schedule of this depth does. Call again once the link has
 * opened. */
void channel_deepen(struct channel *channel, int depth);

/* The rare parts of the functions that follow. */
const void *channel_peek_stash(const struct channel *channel, struct frame *frame);
void channel_consume_stash(struct channel *channel, size_t length);
void channel_open_window(struct channel *channel);

/* These four are as in struct rail_methods. The link need not be open. */
ALWAYS_INLINE void *channel_reserve(struct channel *channel, size_t length)
{
    if (likely(link_is_open(channel->link) && channel->window > 0))
        return link_reserve(channel->link, length);
    /* The frame that opens the window may be behind one that no step is about to read. */
    channel->mailbox->parked = PARKED_TOO_LONG;
    return NULL;
}

/* Sets the frame's space. */
ALWAYS_INLINE void channel_commit(struct channel *channel, struct frame *frame)
{
    frame->space = channel->space;
    channel->window -= FRAME_OVERHEAD + frame->length;
    if (likely(link_is_open(channel->link)))
        link_commit(channel->link, frame);
}

/* Sets *borrowed if the frame needs confirming. */
ALWAYS_INLINE const void *channel_peek(struct channel *channel, struct frame *frame, bool *borrowed)
{
    struct link *link = channel->link;
    if (unlikely(channel->stashed || channel->revoked || !link_is_open(link)))
        return channel_peek_stash(channel, frame);
    const void *payload = link_peek(link, frame);
    if (!payload || frame->kind != FRAME_COLLECTIVE || frame->space != channel->space)
        return NULL;
    if (unlikely(link_has_borrowed(link)))
        *borrowed = true;
    return payload;
}

ALWAYS_INLINE void channel_consume(struct channel *channel, size_t length)
{
    channel->consumed += FRAME_OVERHEAD + length;
    if (unlikely(channel->consumed >= CHANNEL_WINDOW / 4))
        channel_open_window(channel);
    if (unlikely(channel->stashed)) {
        channel_consume_stash(channel, length);
    } else {
        mailbox_unpark(channel->mailbox);
        link_consume(channel->link, length);
    }
}

/* These are as in struct exchange_lending. */
bool channel_can_lend(struct channel *channel, const void *bytes, size_t length);
void channel_lend(struct channel *channel, struct frame *frame, struct loan loan);
bool channel_confirm(struct channel *channel);

static inline bool channel_has_all_back(struct channel *channel)
{
    return link_returned(channel->link, &channel->lender);
}

static inline void channel_revoke(struct channel *channel)
{
    link_revoke(channel->link, &channel->lender);
}

#endif
