/* Failure detection: whom this member dials and pings, and what it concludes from silence.
 *
 * A member watches its neighbours, 1, 2, 4... places either way on the ring of ids, and for a while
 * anyone that it has business with. Gossip tells it of the rest. */
#include "control/internal.h"

#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <inttypes.h>

/* A member that refuses without having hung up may have left, with the news still on its way. */
#define REFUSAL_GRACE (50 * MILLISECOND)

void watch_activate(struct control *control, struct contact *contact)
{
    if (!list_empty(&contact->active_node))
        return;
    list_append(&control->active, &contact->active_node);
    contact->heard = contact->next_dial = control->now;
    control_wake(control);
}

static void choose_neighbours(struct control *control)
{
    size_t size = control->ring_size, own = 0;
    control->ring_changed = false;
    list_each (struct contact, contact, &control->active, active_node) {
        if (contact->neighbour)
            contact->used = control->now;
        contact->neighbour = false;
    }
    while (own < size && control->ring[own] != control->self)
        own++;
    for (size_t distance = 1; distance < size; distance *= 2) {
        struct contact *pair[] = {control->ring[(own + distance) % size],
                                  control->ring[(own + size - distance) % size]};
        for (size_t i = 0; i < COUNT_OF(pair); i++) {
            pair[i]->neighbour = true;
            watch_activate(control, pair[i]);
        }
    }
}

void watch_ping(struct control *control, struct contact *contact)
{
    if (!is_open(contact->dialled))
        return;
    struct writer packet = {0};
    put_u8(&packet, PACKET_PING);
    put_u64(&packet, (uint64_t)control->now);
    connection_send(control, contact->dialled, &packet);
    contact->pinged = control->now;
}

static void dial(struct control *control, struct contact *contact)
{
    if (!contact->endpoint_works) {
        union endpoint endpoints[MAX_ENDPOINTS];
        contact->candidates =
            net_candidates(control->settings, &control->self->card, &contact->card, endpoints);
        if (contact->candidates == 0) {
            watch_dial_ended(control, contact, false, false);
            return;
        }
        contact->endpoint = endpoints[contact->attempts % contact->candidates];
    }
    int fd = socket_dial(&contact->endpoint);
    bool refused = fd < 0 && errno == ECONNREFUSED;
    contact->shortage = fd < 0 && process_is_shortage(errno) ? errno : 0;
    if (fd >= 0 && !connection_open(control, fd, contact))
        contact->shortage = ENOMEM;
    if (!contact->dialled)
        watch_dial_ended(control, contact, false, refused);
}

void watch_dial_opened(struct control *control, struct contact *contact)
{
    if (contact->may_have_missed) {
        /* It lives, but the connection before this one broke with messages in it. */
        directory_condemn(control, contact, STANDING_SILENT);
        return;
    }
    contact->endpoint_works = true;
    contact->candidates = 1;
    contact->attempts = contact->refusals = 0;
    contact->hung_up = false;
    struct writer *out = &contact->dialled->stream.out;
    put_bytes(out, contact->outbox.data, contact->outbox.size);
    out->failed |= contact->outbox.failed;
    writer_free(&contact->outbox);
    watch_ping(control, contact);
}

static struct connection *find_unread(struct control *control, const struct contact *contact)
{
    list_each (struct connection, connection, &control->connections, node)
        if (connection->contact == contact && stream_fill(&connection->stream))
            return connection;
    return NULL;
}

/* A refusal proves an exit only if the member answered until just now. Otherwise it may have given
 * up on this one, gone on without it, and finished. Its last words may say just that. */
static void conclude_exit(struct control *control, struct contact *contact)
{
    if (contact->refusals < contact->candidates || !is_recent(control, contact->vouched) ||
        (!contact->hung_up && control->now - contact->first_refusal < REFUSAL_GRACE))
        return;
    for (struct connection *connection; (connection = find_unread(control, contact));)
        connection_read(control, connection);
    directory_condemn(control, contact, STANDING_EXITED);
}

void watch_dial_ended(struct control *control, struct contact *contact, bool was_open, bool refused)
{
    if (was_open) {
        contact->hung_up = true;
        contact->may_have_missed = contact->sent > contact->confirmed;
    }
    /* The first retries come at once: a dying process closes its sockets one by one. */
    int64_t pause = ++contact->attempts <= 3 ? 0 : MILLISECOND << MIN(contact->attempts - 4, 20);
    contact->next_dial = control->now + MIN(pause, ping_interval(control));
    if (refused && contact->refusals++ == 0)
        contact->first_refusal = control->now;
    if (refused)
        conclude_exit(control, contact);
}

/* When two members lose touch only with each other, the senior one's finding spreads first. One
 * that can be heard but not reached gets twice the time. */
static int64_t silence_deadline(const struct control *control, const struct contact *contact)
{
    int64_t timeout = control->settings->peer_timeout;
    int64_t since = contact->heard;
    if (contact->outbox.size > 0)
        since = MIN(since, contact->queued + timeout);
    return since + timeout + (contact->card.id < control->self->card.id ? timeout / 20 : 0);
}

/* Others adopt a finding, so a member must not make one that comes of its own lack. */
static void give_up_on(struct control *control, struct contact *contact)
{
    const struct log *log = &control->settings->log;
    if (contact->shortage) {
        log_line(log, LOG_ERROR, "cannot connect to member %" PRIu64 " (%s): %s", contact->card.id,
                 contact->card.name, text_errno(contact->shortage));
        control_starve(control);
        return;
    }
    if (is_recent(control, contact->heard))
        log_line(log, LOG_WARNING,
                 "member %" PRIu64 " (%s) can be heard, but takes no connection at %s (a firewall, "
                 "or is it out of file descriptors?)",
                 contact->card.id, contact->card.name, contact->card.address);
    directory_condemn(control, contact, STANDING_SILENT);
}

static void stop_watching(struct control *control, struct contact *contact)
{
    struct writer packet = {0};
    put_u8(&packet, PACKET_IDLE);
    connection_send(control, contact->dialled, &packet);
    connection_close(control, contact->dialled);
    list_remove(&contact->active_node);
}

static int64_t tend_open(struct control *control, struct contact *contact)
{
    if (!contact->neighbour && contact->sent <= contact->confirmed &&
        control->now - contact->used > 2 * control->settings->peer_timeout) {
        stop_watching(control, contact);
        return NEVER;
    }
    /* A little early, so that all pings fall into one turn of the loop. */
    if (control->now - contact->pinged > ping_interval(control) / 4 * 3)
        watch_ping(control, contact);
    return contact->pinged + ping_interval(control);
}

static int64_t tend_dialling(struct control *control, struct contact *contact)
{
    int64_t patience = MIN(control->settings->peer_timeout / 4, SECOND);
    if (contact->dialled && contact->candidates > 1 &&
        control->now - contact->dialled->opened >= patience) {
        connection_close(control, contact->dialled);
        watch_dial_ended(control, contact, false, false);
    }
    if (!contact->dialled && control->now >= contact->next_dial)
        dial(control, contact);
    return contact->dialled ? control->now + patience : contact->next_dial;
}

/* If the member that cut this one off was heard, nobody listens to this one any more. If it was
 * not, it is the one that is isolated, and the others must be told. */
static int64_t tend_gone(struct control *control, struct contact *contact)
{
    int64_t due = contact->news_time + control->settings->peer_timeout / 2;
    if (contact->standing == STANDING_CUT && control->now < due)
        return due;
    if (contact->standing == STANDING_CUT && list_empty(&contact->news_node))
        directory_publish(control, contact);
    list_remove(&contact->active_node);
    return NEVER;
}

static int64_t tend(struct control *control, struct contact *contact)
{
    if (contact->standing != STANDING_LIVE)
        return tend_gone(control, contact);
    int64_t deadline = silence_deadline(control, contact);
    if (control->now >= deadline) {
        give_up_on(control, contact);
        return control->now;
    }
    int64_t next =
        is_open(contact->dialled) ? tend_open(control, contact) : tend_dialling(control, contact);
    return MIN(next, deadline);
}

int64_t watch_tick(struct control *control)
{
    int64_t next = NEVER;
    if (control->phase == PHASE_LEFT || control->starved)
        return next;
    if (control->ring_changed)
        choose_neighbours(control);
    list_each_safe (struct contact, contact, &control->active, active_node) {
        int64_t due = tend(control, contact);
        next = MIN(next, due);
    }
    return control->ring_changed ? control->now : next;
}
