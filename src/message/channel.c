/* A channel's life, its stash and its loans. */
#include "message/channel.h"

#include <stdlib.h>
#include <string.h>

struct stashed {
    struct list node;
    struct frame frame;
    const void *payload;
    char copy[];
};

struct channel *channel_find(const struct mailbox *mailbox, uint64_t space)
{
    return table_get(&mailbox->channels_by_space, space);
}

struct channel *channel_get(struct mailbox *mailbox, uint64_t space)
{
    struct channel *channel = channel_find(mailbox, space);
    if (channel)
        return channel;
    channel = malloc(sizeof *channel);
    if (!channel || !table_put(&mailbox->channels_by_space, space, channel)) {
        free(channel);
        alarm_starve(mailbox->messages->alarm);
        return NULL;
    }
    *channel = (struct channel){
        .link = mailbox->link, .mailbox = mailbox, .space = space, .window = CHANNEL_WINDOW};
    list_init(&channel->stash);
    list_append(&mailbox->channels, &channel->node);
    return channel;
}

void channel_free(struct channel *channel)
{
    list_each_safe (struct stashed, stashed, &channel->stash, node)
        free(stashed);
    table_remove(&channel->mailbox->channels_by_space, channel->space);
    list_remove(&channel->node);
    free(channel);
}

bool channel_stash(struct channel *channel, const struct frame *frame, const void *payload)
{
    if (channel->stashed >= CHANNEL_WINDOW + channel->granted)
        return false;
    bool is_far = link_has_peeked_far(channel->link); /* and so where it belongs */
    struct stashed *stashed = malloc(sizeof *stashed + (is_far ? 0 : frame->length));
    if (!stashed) {
        alarm_starve(channel->mailbox->messages->alarm);
        return false;
    }
    stashed->frame = *frame;
    stashed->payload = is_far ? payload : memcpy(stashed->copy, payload, frame->length);
    channel->revoked |= !link_confirm(channel->link);
    channel->variant = channel->variant ? channel->variant : frame->variant;
    if (unlikely(channel->revoked)) {
        free(stashed);
        return true;
    }
    list_append(&channel->stash, &stashed->node);
    channel->stashed += FRAME_OVERHEAD + frame->length;
    return true;
}

const void *channel_peek_stash(const struct channel *channel, struct frame *frame)
{
    const struct stashed *stashed = list_first(&channel->stash, struct stashed, node);
    if (!stashed)
        return NULL;
    *frame = stashed->frame;
    return stashed->payload;
}

void channel_consume_stash(struct channel *channel, size_t length)
{
    struct stashed *stashed = container_of(channel->stash.next, struct stashed, node);
    list_remove(&stashed->node);
    free(stashed);
    channel->stashed -= FRAME_OVERHEAD + length;
}

void channel_open_window(struct channel *channel)
{
    link_note(channel->link, FRAME_WINDOW, channel->space, 0, channel->consumed);
    channel->consumed = 0;
}

/* What is on its way, and as much again whose credit is on its way back. */
static size_t grant_for(int depth)
{
    return depth > 4 ? 2 * (size_t)depth * (FRAME_OVERHEAD + FRAME_MAX) : 0;
}

void channel_take_window(struct mailbox *mailbox, const struct frame *frame)
{
    struct channel *channel = channel_find(mailbox, frame->space);
    if (channel)
        channel->window += (int64_t)MIN(frame->count, grant_for(DEPTH_MAX));
}

void channel_deepen(struct channel *channel, int depth)
{
    size_t grant = grant_for(channel->depth = MAX(channel->depth, depth));
    if (grant <= channel->granted || !link_is_open(channel->link))
        return;
    link_note(channel->link, FRAME_GRANT, channel->space, 0, grant - channel->granted);
    channel->granted = grant;
}

bool channel_can_lend(struct channel *channel, const void *bytes, size_t length)
{
    return link_is_open(channel->link) && link_can_lend(channel->link, bytes, length);
}

void channel_lend(struct channel *channel, struct frame *frame, struct loan loan)
{
    frame->space = channel->space;
    channel->window -= FRAME_OVERHEAD + frame->length;
    loan.lender = &channel->lender;
    link_lend(channel->link, frame, loan);
}

bool channel_confirm(struct channel *channel)
{
    if (channel->stashed || link_confirm(channel->link))
        return true;
    channel->revoked = true;
    return false;
}
