/* Keeps a line to each member that is watched.
 *
 * TCP's pauses between retransmissions double, so after an outage a connection can stay mute for as
 * long again. A member that is silent is therefore dialled afresh, at a steady pace and at each of
 * its addresses, and the first connection to open takes the place of the line. */
#include "control/internal.h"

#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <string.h>

enum { MAX_DIALS = 6 }; /* under way to one member */

static int64_t pace(const struct control *control)
{
    return MIN(ping_interval(control) / 2, 100 * MILLISECOND);
}

static bool has_been_reached(const struct contact *contact)
{
    return contact->endpoint.any.sa_family != 0;
}

static bool is_last_endpoint(const struct contact *contact, const union endpoint *endpoint)
{
    struct ip last = ip_of(&contact->endpoint.any), ip = ip_of(&endpoint->any);
    return last.size == ip.size && memcmp(last.bytes, ip.bytes, ip.size) == 0;
}

/* A dial that fails at once is followed by the next at once, at first: there may be more addresses,
 * and a dying process closes its sockets one by one. */
static void note_failure(struct control *control, struct contact *contact,
                         const union endpoint *endpoint, int error)
{
    unsigned repeats = contact->dials > MAX_ENDPOINTS ? contact->dials - MAX_ENDPOINTS : 0;
    int64_t pause = repeats ? MILLISECOND << MIN(repeats, 20) : 0;
    contact->next_dial = MIN(contact->next_dial, control->now + pause);
    if (has_been_reached(contact) && !is_last_endpoint(contact, endpoint))
        return;
    contact->dial_error = error;
    if (error == ECONNREFUSED && contact->hung_up)
        directory_condemn(control, contact, STANDING_EXITED);
}

void dial_ended(struct control *control, const struct connection *connection, int error)
{
    note_failure(control, connection->contact, &connection->endpoint, error);
}

bool dial_is_refused(const struct contact *contact)
{
    return contact->dial_error == ECONNREFUSED && contact->dials > MAX_ENDPOINTS;
}

void dial_opened(struct control *control, struct connection *connection)
{
    struct contact *contact = connection->contact;
    list_each_safe (struct connection, other, &contact->connections, node)
        if (other->dialled && other != connection)
            connection_close(control, other);
    contact->line = connection;
    contact->endpoint = connection->endpoint;
    contact->dial_error = 0;
    contact->hung_up = false;
    contact->next_dial = control->now + pace(control);
    connection->since = control->now;
}

/* Every other dial goes where the last line did. */
static bool choose_endpoint(const struct control *control, const struct contact *contact,
                            union endpoint *endpoint)
{
    union endpoint candidates[MAX_ENDPOINTS];
    bool alternates = has_been_reached(contact);
    *endpoint = contact->endpoint;
    if (alternates && contact->dials % 2 == 0)
        return true;
    int count = net_candidates(control->settings, &control->self->card, &contact->card, candidates);
    if (count > 0)
        *endpoint = candidates[(contact->dials >> alternates) % (unsigned)count];
    return count > 0 || alternates;
}

/* One that has got through to a kernel waits for a slow or frozen process, and gets more time. */
static bool make_room(struct control *control, struct contact *contact)
{
    struct connection *spent = NULL;
    int count = 0;
    list_each (struct connection, connection, &contact->connections, node) {
        if (!connection->dialled || connection == contact->line)
            continue;
        bool connected = connection->state != CONNECTION_HELLO || !connection->wants_output;
        if (!spent &&
            (!connected || control->now - connection->since > control->settings->peer_timeout / 4))
            spent = connection;
        count++;
    }
    if (count >= MAX_DIALS && spent)
        connection_close(control, spent);
    return count < MAX_DIALS || spent;
}

static void dial(struct control *control, struct contact *contact)
{
    union endpoint endpoint;
    contact->next_dial = control->now + pace(control);
    process_forget_shortage();
    if (!choose_endpoint(control, contact, &endpoint)) {
        contact->dial_error = process_check_shortage() == CONVOY_OK ? 0 : EMFILE;
        return;
    }
    if (!make_room(control, contact))
        return;
    contact->dials++;
    int fd = socket_dial(&endpoint), error = fd < 0 ? errno : ENOMEM;
    struct connection *connection = fd < 0 ? NULL : connection_open(control, fd, contact);
    if (connection)
        connection->endpoint = endpoint;
    else
        note_failure(control, contact, &endpoint, error);
}

int64_t dial_tend(struct control *control, struct contact *contact)
{
    if (contact->line && !contact->hung_up) {
        int64_t stale = MAX(contact->silent_since, contact->line->since) + 5 * beat(control);
        if (control->now < stale)
            return stale;
    }
    if (control->now >= contact->next_dial)
        dial(control, contact);
    return contact->next_dial;
}

void dial_explain(const struct control *control, const struct contact *contact, char *text,
                  size_t size)
{
    const char *cause = net_obstacle(&control->self->card, &contact->card);
    if (!cause)
        cause = "is a firewall or NAT in between? Every member must be able to dial every other";
    const char *error = contact->dial_error ? text_errno(contact->dial_error)
                        : contact->dials    ? "no answer"
                                            : "no allowed interface leads there";
    if (has_been_reached(contact))
        text_format(text, size, "answers, but does not connect back (%s). This member is at %s",
                    cause, control->self->card.address);
    else if (contact->stamp)
        text_format(text, size, "can be heard, but takes no connection (%s; %s). It is at %s",
                    error, cause, contact->card.address);
    else
        text_format(text, size, "cannot be reached (%s; unless it has ended, %s). It is at %s",
                    error, cause, contact->card.address);
}
