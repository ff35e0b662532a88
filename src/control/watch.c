/* Failure detection: whom this member pings, and what it concludes from silence.
 *
 * A member needs its neighbours, 1, 2, 4... places either way on the ring of ids, and for a while
 * anyone that it has business with. It also answers those who need it. Gossip tells it of the rest.
 *
 * Each ping echoes the latest from the other side, and only a fresh echo breaks a silence. So when
 * packets are lost in one direction, both ends find the other silent from the same moment. */
#include "control/internal.h"

#include "base/process.h"
#include "base/text.h"

#include <inttypes.h>

enum { PING_NEEDS = 1, PING_URGENT = 2 };

static bool is_needed(const struct control *control, const struct contact *contact)
{
    return contact->neighbour || contact->awaited || contact->outbox.size > 0 ||
           control->now < contact->needed_until;
}

static bool is_sought(const struct control *control, const struct contact *contact)
{
    return is_needed(control, contact) || control->now < contact->sounded_until;
}

void watch_activate(struct control *control, struct contact *contact)
{
    if (!list_empty(&contact->active_node))
        return;
    list_append(&control->active, &contact->active_node);
    contact->silent_since = contact->next_dial = control->now;
    contact->dials = 0;
    contact->would_tell = false;
    control_wake(control);
}

static void need_for(struct control *control, struct contact *contact, int64_t duration)
{
    if (!is_needed(control, contact))
        contact->silent_since = control->now;
    contact->needed_until = MAX(contact->needed_until, control->now + duration);
    watch_activate(control, contact);
}

void watch_need(struct control *control, struct contact *contact)
{
    need_for(control, contact, 2 * control->settings->peer_timeout);
}

void watch_stop(struct control *control, struct contact *contact)
{
    list_each_safe (struct connection, connection, &contact->connections, node)
        connection_close(control, connection);
    list_remove(&contact->active_node);
    contact->neighbour = false;
    contact->needed_until = 0;
}

/* Every join moves some neighbours on, so a former one is kept only while the next one's lines
 * open, or to see its silence through. */
void watch_choose_neighbours(struct control *control)
{
    size_t size = control->ring_size, own = 0;
    control->ring_changed = false;
    list_each (struct contact, contact, &control->active, active_node) {
        if (contact->neighbour && control->now - contact->silent_since > 5 * ping_interval(control))
            watch_need(control, contact);
        else if (contact->neighbour)
            need_for(control, contact, MIN(5 * ping_interval(control), SECOND));
        contact->neighbour = false;
    }
    while (own < size && control->ring[own] != control->self)
        own++;
    for (size_t distance = 1; distance < size; distance *= 2) {
        struct contact *pair[] = {control->ring[(own + distance) % size],
                                  control->ring[(own + size - distance) % size]};
        for (size_t i = 0; i < COUNT_OF(pair); i++) {
            if (pair[i]->has_heard)
                continue;
            need_for(control, pair[i], 0);
            pair[i]->neighbour = true;
        }
    }
}

void watch_ping(struct control *control, struct contact *contact, bool urgent)
{
    if (!contact->line)
        return;
    struct writer packet = {0};
    put_u8(&packet, PACKET_PING);
    put_u8(&packet, (is_sought(control, contact) ? PING_NEEDS : 0) | (urgent ? PING_URGENT : 0));
    put_u64(&packet, (uint64_t)control->now);
    put_u64(&packet, (uint64_t)contact->stamp);
    put_u64(&packet, contact->received);
    stream_put(&contact->line->stream, &packet);
    connection_flush(control, contact->line);
    contact->pinged = control->now;
}

static void take_echo(struct control *control, struct contact *contact, int64_t echo)
{
    if (control->now - contact->silent_since > control->settings->peer_timeout / 2)
        control->last_return = control->now;
    contact->confirmed = echo;
    contact->would_tell = control->phase < PHASE_LEFT;
    contact->silent_since = control->now;
    if (!contact->line)
        return;
    contact->dials = 0;
    connection_flush(control, contact->line); /* news may have waited for this */
}

void watch_take_ping(struct control *control, struct contact *contact, struct reader ping)
{
    unsigned flags = get_u8(&ping);
    int64_t stamp = (int64_t)get_u64(&ping), echo = (int64_t)get_u64(&ping);
    uint64_t received = get_u64(&ping);
    if (ping.failed || stamp < contact->stamp)
        return;
    contact->stamp = stamp;
    contact->wanted_until = flags & PING_NEEDS ? control->now + 10 * ping_interval(control) : 0;
    post_confirm(contact, received);
    if (echo > contact->confirmed && echo <= control->now)
        take_echo(control, contact, echo);
    if (flags & PING_URGENT)
        watch_ping(control, contact, false);
    if (contact->confirmed > 0 && contact->awaited)
        meeting_note(control, contact);
}

/* An outage of just under `peer_timeout` makes a longer silence, by the time since the last ping
 * and that of a new dial. The junior waits longer still, so that when two members lose touch only
 * with each other, the senior one's finding spreads first.
 *
 * If another has just come back, this member's own network may have, and the rest get time to. */
static int64_t silence_deadline(const struct control *control, const struct contact *contact)
{
    int64_t grace = 5 * ping_interval(control);
    int64_t deadline = contact->silent_since + control->settings->peer_timeout + grace;
    if (contact->card.id < control->self->card.id)
        deadline += 3 * ping_interval(control);
    return CLAMP(control->last_return + grace, deadline, deadline + grace);
}

/* The errno value, if this process's own lack is why packets do not go both ways. */
static int find_shortage(const struct control *control, const struct contact *contact)
{
    if (!contact->line && process_is_shortage(contact->dial_error))
        return contact->dial_error;
    list_each (struct connection, connection, &contact->connections, node)
        if (!connection->dialled)
            return 0;
    return control->callers.shortage;
}

/* Others adopt a finding, so a member must not make one that comes of its own lack. */
static void give_up_on(struct control *control, struct contact *contact)
{
    const struct log *log = &control->settings->log;
    int shortage = find_shortage(control, contact);
    if (shortage) {
        log_line(log, LOG_ERROR, "cannot connect to member %" PRIu64 " (%s): %s", contact->card.id,
                 contact->card.name, text_errno(shortage));
        control_starve(control);
        return;
    }
    if (!contact->confirmed && !contact->awaited && contact->card.address[0]) {
        char reason[ERROR_TEXT_SIZE];
        dial_explain(control, contact, reason, sizeof reason);
        log_line(log, LOG_WARNING, "member %" PRIu64 " (%s) %s", contact->card.id,
                 contact->card.name, reason);
    }
    directory_condemn(control, contact, STANDING_SILENT);
}

/* A member that is itself cut off must not turn the others against each other if the network comes
 * back just now. So it gives up on all the silent at once. If they are most of those it watches,
 * then whoever it has not heard lately hears from them first: see tend_accuser. */
static void give_up_on_the_silent(struct control *control)
{
    int64_t timeout = control->settings->peer_timeout;
    int margin = 0;
    list_each_safe (struct contact, contact, &control->active, active_node) {
        if (contact->standing != STANDING_LIVE || !is_needed(control, contact) || control->starved)
            continue;
        bool is_silent = control->now - contact->silent_since > timeout + ping_interval(control);
        margin += is_silent ? -1 : 1;
        if (is_silent)
            give_up_on(control, contact);
    }
    for (size_t i = 0; margin <= 0 && i < control->ring_size; i++)
        if (!is_in_touch(control, control->ring[i]))
            control->ring[i]->spared_until = control->now + timeout / 4 * 3;
}

/* If the member that cut this one off was heard, nobody listens to this one any more. If it was
 * not, it is the one that is isolated, and the others must be told. */
static int64_t tend_accuser(struct control *control, struct contact *contact)
{
    int64_t due = contact->news_time + control->stopped_time + control->settings->peer_timeout / 2;
    if (control->now < due)
        return due;
    if (list_empty(&contact->news_node))
        directory_publish(control, contact);
    list_remove(&contact->active_node);
    return NEVER;
}

/* The reset of a line that was replaced may never arrive. */
static void drop_old_lines(struct control *control, struct contact *contact)
{
    list_each_safe (struct connection, connection, &contact->connections, node)
        if (!connection->dialled &&
            contact->silent_since - connection->since > 2 * control->settings->peer_timeout)
            connection_close(control, connection);
}

static int64_t tend(struct control *control, struct contact *contact, bool *overdue)
{
    if (!is_sought(control, contact) && control->now >= contact->wanted_until) {
        watch_ping(control, contact, false); /* so that it does not dial again */
        watch_stop(control, contact);
        return NEVER;
    }
    int64_t next = is_needed(control, contact) ? silence_deadline(control, contact) : NEVER;
    *overdue |= control->now >= next;
    /* A little early, so that all pings fall into one turn. */
    if (control->now - contact->pinged > beat(control) / 4 * 3)
        watch_ping(control, contact, false);
    if (!contact->neighbour && contact->needed_until > control->now)
        next = MIN(next, contact->needed_until);
    if (contact->line)
        next = MIN(next, contact->pinged + beat(control));
    drop_old_lines(control, contact);
    int64_t dial = dial_tend(control, contact);
    return MIN(next, dial);
}

int64_t watch_tick(struct control *control)
{
    int64_t next = NEVER;
    bool overdue = false;
    if (control->phase > PHASE_LEFT || control->starved)
        return next;
    if (control->ring_changed)
        watch_choose_neighbours(control);
    list_each_safe (struct contact, contact, &control->active, active_node) {
        int64_t due = contact->standing == STANDING_LIVE ? tend(control, contact, &overdue)
                                                         : tend_accuser(control, contact);
        next = MIN(next, due);
    }
    if (overdue)
        give_up_on_the_silent(control);
    return control->ring_changed ? control->now : next;
}
