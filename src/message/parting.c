/* A member that leaves sends a goodbye as its last frame, and each peer answers with a farewell
 * once it has taken in all before that.
 *
 * What it has not received by then are *leftovers*. Credit bounds what one sender leaves here, but
 * not how many come and go. Once the budget is spent, a member that leaves waits for room. If the
 * program makes none within `peer_timeout`, that member's messages are discarded, and both ends are
 * told. So are at once those of a member that died, and of those that leave later while the program
 * still receives nothing. */

#include "message/internal.h"

#include <inttypes.h>

#define LEFTOVER_BUDGET (64 * MIB)
#define RECORDS_SIZE (3 * KIB)

/* Its messages also keep the records of a peer alive. */
static size_t cost_of(const struct mailbox *mailbox)
{
    return mailbox->in.kept > 0 ? mailbox->in.kept + RECORDS_SIZE : 0;
}

static bool make_room(struct mailbox *mailbox)
{
    struct messages *messages = mailbox->messages;
    size_t total = messages->leftovers - mailbox->in.leftover + cost_of(mailbox);
    if (total > LEFTOVER_BUDGET)
        return false;
    messages->leftovers = total;
    mailbox->in.leftover = cost_of(mailbox);
    return true;
}

void parting_shrink_leftovers(struct mailbox *mailbox)
{
    if (cost_of(mailbox) >= mailbox->in.leftover)
        return;
    make_room(mailbox);
    mailbox->messages->full_since = 0;
}

static void discard(struct mailbox *mailbox)
{
    size_t count = receive_drop_unreceived(mailbox);
    if (count == 0)
        return;
    mailbox->in.had_no_room = true;
    log_line(&mailbox->messages->settings->log, LOG_WARNING,
             "discarded %zu unreceived message%s from member %" PRIu64 " (%s), because those of "
             "former members already take up %zu MiB; receive them sooner",
             count, count > 1 ? "s" : "", mailbox->id, mailbox->name,
             (size_t)LEFTOVER_BUDGET / MIB);
}

static void try_farewell(struct mailbox *mailbox, int64_t now)
{
    struct messages *messages = mailbox->messages;
    if (!messages->leaving && !make_room(mailbox)) {
        if (!messages->full_since)
            messages->full_since = now;
        if (now - MIN(messages->full_since, mailbox->in.goodbye_waits_since) <
            messages->settings->peer_timeout)
            return;
        discard(mailbox);
    }
    mailbox->in.goodbye_waits_since = 0;
    receipts_send_farewell(mailbox);
}

void parting_expect_goodbye(struct mailbox *mailbox, bool expected)
{
    mailbox->messages->goodbyes_expected -= mailbox->goodbye_expected;
    mailbox->goodbye_expected = expected;
    mailbox->messages->goodbyes_expected += expected;
}

void parting_take_goodbye(struct mailbox *mailbox, const struct frame *frame)
{
    mailbox->goodbye_heard = true;
    parting_expect_goodbye(mailbox, false);
    receipts_take_frame(mailbox, frame);
    mailbox->in.goodbye_waits_since = clock_now();
    try_farewell(mailbox, mailbox->in.goodbye_waits_since);
}

void parting_tend(struct mailbox *mailbox, int64_t now)
{
    if (mailbox->in.goodbye_waits_since)
        try_farewell(mailbox, now);
}

/* A goodbye is announced over the control plane, so that an idle member comes to read it. */
void mailbox_receive(struct mailbox *mailbox, enum topic topic, struct reader message)
{
    if (topic == TOPIC_FAREWELL)
        receipts_take_farewell(mailbox, message);
    else if (link_is_open(mailbox->link) && !mailbox->goodbye_heard)
        parting_expect_goodbye(mailbox, true);
}

bool mailbox_keep_leftovers(struct mailbox *mailbox)
{
    if (!make_room(mailbox))
        discard(mailbox);
    return !mailbox->in.had_no_room;
}

void messages_leave(struct messages *messages, const struct fault *why, int64_t now)
{
    messages->leaving = true;
    list_each (struct mailbox, mailbox, &messages->mailboxes, node) {
        if (!link_is_open(mailbox->link))
            continue;
        mailbox->is_mute = !link_is_loop(mailbox->link); /* which carries no goodbye */
        send_fail(mailbox, NULL, why);
        if (link_is_loop(mailbox->link))
            continue;
        receipts_send(mailbox, FRAME_GOODBYE, 0);
        link_tell(mailbox->link, TOPIC_GOODBYE, &(struct writer){0});
        parting_tend(mailbox, now);
    }
}

/* A link may break before it is known why. */
convoy_id messages_find_unanswered(const struct messages *messages)
{
    list_each (struct mailbox, mailbox, &messages->mailboxes, node) {
        const struct outbound *out = &mailbox->out;
        bool owes = link_is_open(mailbox->link)
                        ? !link_is_loop(mailbox->link)
                        : !has_fault(mailbox) && out->completed > out->receipt.arrived;
        if (owes && !mailbox->farewell_heard)
            return mailbox->id;
    }
    return CONVOY_ANY_PEER;
}
