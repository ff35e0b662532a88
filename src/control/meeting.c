/* A member's first steps. An exit can be proved only by those who have the member's line, so it
 * comes in only once lines go both ways between it and its neighbours.
 *
 * Founders also wait for the outcome of one of them, the announcer, which spreads like news. It has
 * work that can fail after the launcher's gather, and a second gather would hang if a founder died
 * before it. */
#include "control/internal.h"

#include "base/interrupt.h"
#include "base/text.h"

#include <inttypes.h>

/* A joiner that has met somebody waits no longer for a neighbour that may be frozen. */
#define JOINER_PATIENCE (250 * MILLISECOND)
#define CHECK_INTERVAL (100 * MILLISECOND)

void meeting_begin(struct control *control)
{
    watch_choose_neighbours(control);
    list_each (struct contact, contact, &control->active, active_node) {
        contact->awaited = contact->neighbour;
        control->meeting.awaited += contact->neighbour;
    }
}

/* One that was heard before it ended may have come in, and is then a loss like any other. */
void meeting_note(struct control *control, struct contact *contact)
{
    struct meeting *meeting = &control->meeting;
    bool gone = contact->standing != STANDING_LIVE, ended = standing_is_final(contact->standing);
    bool in_vain = gone && contact->awaited && !(ended && contact->stamp);
    if (gone && contact->card.id == meeting->announcer) {
        meeting->announcer = CONVOY_ANY_PEER;
        in_vain = true;
    }
    meeting->awaited -= contact->awaited;
    meeting->met += contact->awaited && !in_vain;
    bool is_explained = ended || !contact->awaited;
    contact->awaited = false;
    if (!in_vain || meeting->fault.status != CONVOY_OK)
        return;
    char reason[ERROR_TEXT_SIZE];
    dial_explain(control, contact, reason, sizeof reason);
    fault_set(&meeting->fault, is_explained ? CONVOY_ERR_PEER_LOST : CONVOY_ERR_UNREACHABLE,
              contact->card.id, "member %" PRIu64 " (%s) %s", contact->card.id, contact->card.name,
              is_explained ? standing_text(contact->standing) : reason);
}

void meeting_put_outcome(const struct control *control, struct connection *line)
{
    const struct meeting *meeting = &control->meeting;
    if (!meeting->has_outcome)
        return;
    struct writer packet = {0};
    put_u8(&packet, PACKET_OUTCOME);
    put_u8(&packet, meeting->outcome.status);
    put_u64(&packet, meeting->outcome.peer);
    put_text(&packet, meeting->outcome.text);
    stream_put(&line->stream, &packet);
}

static void spread_outcome(struct control *control, const struct fault *outcome)
{
    struct meeting *meeting = &control->meeting;
    if (meeting->announcer == CONVOY_ANY_PEER)
        return;
    meeting->announcer = CONVOY_ANY_PEER;
    meeting->outcome = *outcome;
    meeting->has_outcome = true;
    list_each (struct contact, contact, &control->active, active_node) {
        if (!contact->line)
            continue;
        meeting_put_outcome(control, contact->line);
        connection_flush(control, contact->line);
    }
}

void meeting_take_outcome(struct control *control, struct reader packet)
{
    struct fault outcome;
    outcome.status = (convoy_status)get_enum(&packet, CONVOY_ERR_DEVICE + 1);
    outcome.peer = get_u64(&packet);
    get_text(&packet, outcome.text, sizeof outcome.text);
    if (!packet.failed)
        spread_outcome(control, &outcome);
}

/* Returns with the lock held. After `content` it is enough to have met anybody. */
static convoy_status await_meeting(struct control *control, int64_t content)
{
    const struct meeting *meeting = &control->meeting;
    int64_t deadline =
        clock_now() + MAX(control->settings->timeout, 2 * control->settings->peer_timeout);
    int64_t check = clock_now() + CHECK_INTERVAL;
    for (control_lock(control);; control_await_turn(control, check)) {
        if (control->now >= check) {
            control_unlock(control);
            bool gives_up = interrupt_is_wanted();
            control_lock(control);
            check = control->now + CHECK_INTERVAL;
            if (gives_up)
                return fail(CONVOY_ERR_CANCELLED, "the wait for the other members was interrupted");
        }
        if (control->starved)
            return fail(CONVOY_ERR_RESOURCE, "out of memory or file descriptors");
        if ((meeting->awaited == 0 && meeting->announcer == CONVOY_ANY_PEER) ||
            (meeting->met > 0 && control->now >= content))
            return CONVOY_OK;
        /* Neighbours that do not answer are found silent. */
        if (meeting->awaited == 0 && control->now >= deadline)
            return fail_peer(CONVOY_ERR_TIMEOUT, meeting->announcer,
                             "member %" PRIu64 " has not got ready in time (setting `timeout`)",
                             meeting->announcer);
    }
}

convoy_status meeting_await_any(struct control *control)
{
    const struct meeting *meeting = &control->meeting;
    convoy_status status = await_meeting(control, clock_now() + JOINER_PATIENCE);
    if (status == CONVOY_OK && meeting->met == 0 && meeting->fault.status != CONVOY_OK)
        status = fail_peer(meeting->fault.status, meeting->fault.peer, "cannot join: %s",
                           meeting->fault.text);
    control_unlock(control);
    return status;
}

convoy_status control_meet_founders(struct control *control, const struct fault *outcome)
{
    const struct meeting *meeting = &control->meeting;
    control_lock(control);
    if (outcome)
        spread_outcome(control, outcome);
    control_unlock(control);
    if (control->settings->skips_meeting)
        return CONVOY_OK;
    convoy_status status = await_meeting(control, NEVER);
    if (status == CONVOY_OK && meeting->outcome.status != CONVOY_OK)
        status = fault_raise(&meeting->outcome);
    else if (status == CONVOY_OK && meeting->fault.status != CONVOY_OK)
        status = fail_peer(meeting->fault.status, meeting->fault.peer, "cannot found the job: %s",
                           meeting->fault.text);
    control_unlock(control);
    return status;
}
