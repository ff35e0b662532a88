/* Leaving the job. The news of it spreads by many routes, and must not overtake this member's
 * messages. So those are confirmed first. Then the neighbours must hear, or an outage at that
 * moment would make the leaving a silence; and if they are leaving too, the next neighbours. */
#include "control/internal.h"

/* A neighbour hangs up once it has heard. After this long, it will do that its kernel has. */
#define PATIENCE (500 * MILLISECOND)
#define POLL_INTERVAL (50 * MILLISECOND)

void parting_begin(struct control *control)
{
    control_lock(control);
    control->phase = PHASE_LEAVING;
    list_each (struct contact, contact, &control->active, active_node)
        if (contact->outbox.size > 0)
            watch_ping(control, contact, true);
    control_wake(control);
    control_unlock(control);
}

void parting_note_heard(struct control *control, struct contact *contact)
{
    contact->has_heard = true;
    watch_stop(control, contact);
}

static bool holds_up(const struct control *control, const struct contact *contact)
{
    const struct connection *line = contact->line;
    if (contact->standing != STANDING_LIVE)
        return false;
    if (contact->outbox.size > 0)
        return true;
    /* One that refuses has most likely left too, with the news still on its way. But one that had a
     * line to this member would have told it, so there a firewall is at work. */
    if (!contact->neighbour || !line)
        return contact->neighbour && (contact->would_tell || !dial_is_refused(contact));
    return control->phase == PHASE_LEFT &&
           !(control->now > control->left_at + PATIENCE && line->ends_in_order &&
             socket_is_acknowledged(line->stream.fd));
}

static bool is_held_up(const struct control *control)
{
    list_each (struct contact, contact, &control->active, active_node)
        if (holds_up(control, contact))
            return true;
    return false;
}

int64_t parting_tick(struct control *control)
{
    if (control->phase == PHASE_LEAVING && !control->ring_changed && !is_held_up(control)) {
        control->phase = PHASE_LEFT;
        control->left_at = control->now;
        control->self->standing = STANDING_LEFT;
        directory_publish(control, control->self);
    }
    list_each (struct contact, contact, &control->active, active_node)
        contact->would_tell &= control->phase != PHASE_LEFT || !contact->line;
    if (control->phase == PHASE_LEFT && !control->ring_changed && !is_held_up(control))
        control->phase = PHASE_PARTED;
    return control->phase == PHASE_LEFT ? control->now + POLL_INTERVAL : NEVER;
}

/* Whoever holds it up is found silent in the end, but new neighbours may then take their turn. */
void control_leave(struct control *control)
{
    parting_begin(control);
    control_lock(control);
    int64_t deadline = control->now + 2 * control->settings->peer_timeout;
    while (control->phase != PHASE_PARTED && !control->starved && control->now < deadline)
        control_await_turn(control, deadline);
    control_unlock(control);
}
