/* Finds the best path that really carries bytes to a peer.
 *
 * Both ends walk the paths they share, best first, and talk over the control plane. For each they
 * exchange offers, connect, and send a small and a large probe. The link opens once both have
 * confirmed the other's probes. If either fails, both go on to the next path.
 *
 * A peer's death looks like a path's failure at first. So a peer counts as unreachable only once it
 * has itself given up, which proves that it lives. */
#include "engine/peer.h"

#include "base/text.h"
#include "control/net.h"
#include "engine/transfer.h"
#include "wire/ring.h"

#include <inttypes.h>
#include <string.h>

/* For unreceived messages: what all peers share, and the bounds for each. */
#define CREDIT_BUDGET (16 * MIB)
#define CREDIT_MIN (128 * KIB)
#define CREDIT_MAX MIB

#define PROBE_TIMEOUT (2 * SECOND)
#define PROBE_BYTE 0xc5

enum path_message { PATH_OFFER, PATH_CONFIRM, PATH_FAIL, PATH_GIVE_UP, PATH_MESSAGES };

static const size_t probe_sizes[] = {8, FRAME_MAX};
enum { PROBES = COUNT_OF(probe_sizes) };

static void tell(struct peer *peer, enum path_message type, struct writer *body)
{
    struct writer message = {0};
    put_u8(&message, type);
    put_u8(&message, peer->path);
    put_bytes(&message, body->data, body->size);
    message.failed |= body->failed;
    control_send(peer->member->control, peer->id, TOPIC_PATH, &message);
    writer_free(&message);
    writer_free(body);
}

static void tell_why(struct peer *peer, enum path_message type, const char *reason)
{
    struct writer body = {0};
    put_text(&body, reason);
    tell(peer, type, &body);
}

static enum path next_shared_path(const struct peer *peer, unsigned from)
{
    const struct card *self = &peer->member->card;
    unsigned shared = self->paths & peer->card.paths;
    if (self->memory != peer->card.memory)
        shared &= ~(1U << PATH_SHM);
    while (from < PATH_COUNT && !(shared >> from & 1))
        from++;
    return (enum path)from;
}

/* Contexts of UCX are bound to their devices, so each path and interface has a transport. */
static struct transport *find_transport(struct peer *peer)
{
    convoy_member *member = peer->member;
    char device[IF_NAMESIZE] = "";
    if (peer->path == PATH_SHM) {
        if (!member->shm)
            fault_raise(&member->shm_fault);
        return member->shm;
    }
    if (peer->path == PATH_TCP && !net_interface_toward(&member->card, &peer->card, device)) {
        error_record(peer->id, "no interface leads to %s", peer->card.address);
        return NULL;
    }
    list_each (struct transport, transport, &member->networks, node)
        if (transport->path == peer->path && strcmp(transport->device, device) == 0)
            return transport;
    struct transport *transport = transport_open(peer->path, device, &member->settings);
    if (transport) {
        transport->path = peer->path;
        text_copy(transport->device, sizeof transport->device, device);
        list_append(&member->networks, &transport->node);
    }
    return transport;
}

static void end_attempt(struct negotiation *negotiation)
{
    if (negotiation->link)
        negotiation->link->methods->close(negotiation->link);
    negotiation->link = NULL;
    negotiation->connected = negotiation->they_confirmed = false;
    negotiation->probes_sent = negotiation->probes_heard = 0;
    list_remove(&negotiation->node);
}

void path_close(struct peer *peer)
{
    end_attempt(&peer->negotiation);
    peer->negotiation.ended = true;
    if (peer->link)
        peer->link->methods->close(peer->link);
    peer->link = NULL;
    peer->member->goodbyes_expected -= peer->goodbye_expected;
    peer->goodbye_expected = false;
    writer_free(&peer->notes);
    list_remove(&peer->linked_node);
    list_remove(&peer->flushing_node);
}

static void note_failure(struct peer *peer, const char *reason)
{
    struct negotiation *negotiation = &peer->negotiation;
    text_append(negotiation->failures, sizeof negotiation->failures, "%s%s: %s",
                negotiation->failures[0] ? "; " : "", path_names[peer->path], reason);
}

static void give_up(struct peer *peer)
{
    path_close(peer);
    tell_why(peer, PATH_GIVE_UP, peer->negotiation.failures);
}

void path_break(struct peer *peer, const char *reason)
{
    note_failure(peer, reason);
    give_up(peer);
}

static bool make_offer(struct peer *peer)
{
    convoy_member *member = peer->member;
    struct negotiation *negotiation = &peer->negotiation;
    struct transport *transport = find_transport(peer);

    struct writer offer = {0};
    peer->in.grant = CLAMP(CREDIT_BUDGET / member->live_count, CREDIT_MIN, CREDIT_MAX);
    put_u32(&offer, (uint32_t)peer->in.grant);
    if (transport)
        negotiation->link = transport->methods->prepare(transport, &offer);
    if (!negotiation->link) {
        writer_free(&offer);
        return false;
    }
    peer->transport = transport;
    list_append(&member->negotiating, &negotiation->node);
    tell(peer, PATH_OFFER, &offer);
    return true;
}

static void try_from(struct peer *peer, unsigned first)
{
    end_attempt(&peer->negotiation);
    for (; (peer->path = next_shared_path(peer, first)) < PATH_COUNT; first = peer->path + 1) {
        if (make_offer(peer))
            return;
        note_failure(peer, convoy_last_error());
        tell_why(peer, PATH_FAIL, convoy_last_error());
    }
    give_up(peer);
}

static void fail_attempt(struct peer *peer, const char *reason)
{
    note_failure(peer, reason);
    tell_why(peer, PATH_FAIL, reason);
    try_from(peer, peer->path + 1);
}

static void set_credit(struct peer *peer, size_t grant)
{
    peer->out.credit = (int64_t)grant;
    peer->out.eager_limit = MIN(grant / 2, EAGER_MAX);
}

static void open_link(struct peer *peer, struct link *link)
{
    peer->link = link;
    list_append(&peer->member->linked, &peer->linked_node);
    peer_want_flush(peer);
}

static void open_loop(struct peer *self)
{
    struct link *link = ring_open_loop(self->member->bell);
    if (!link) {
        member_starve(self->member);
        return;
    }
    self->in.grant = CREDIT_MAX;
    set_credit(self, self->in.grant);
    open_link(self, link);
}

void path_open(struct peer *peer)
{
    struct negotiation *negotiation = &peer->negotiation;
    if (peer->link || negotiation->link || negotiation->ended || peer->member->leaving)
        return;
    negotiation->wanted = true;
    if (peer == peer->member->self)
        open_loop(peer);
    else if (peer->known)
        try_from(peer, 0);
    else
        control_watch(peer->member->control, peer->id);
}

static void open_if_confirmed(struct peer *peer)
{
    convoy_member *member = peer->member;
    struct negotiation *negotiation = &peer->negotiation;
    if (!negotiation->they_confirmed || negotiation->probes_heard < PROBES)
        return;
    open_link(peer, negotiation->link);
    negotiation->link = NULL;
    end_attempt(negotiation);
    bool warn = negotiation->failures[0] && !(member->warned_paths >> peer->path & 1);
    log_line(&member->settings.log, warn ? LOG_WARNING : LOG_INFO,
             "using %s to member %" PRIu64 " (%s)%s%s", path_names[peer->path], peer->id,
             peer->card.name, negotiation->failures[0] ? ", after " : "", negotiation->failures);
    member->warned_paths |= (unsigned)warn << peer->path;
}

static void take_offer(struct peer *peer, struct reader offer)
{
    struct negotiation *negotiation = &peer->negotiation;
    size_t grant = get_u32(&offer);
    if (negotiation->connected || grant == 0)
        return;
    set_credit(peer, grant);
    if (!peer->transport->methods->connect(negotiation->link, offer)) {
        fail_attempt(peer, convoy_last_error());
        return;
    }
    /* Where giving up costs nothing but speed, it comes soon. */
    int64_t patience = 2 * peer->member->settings.peer_timeout + PROBE_TIMEOUT;
    if (peer->path != PATH_SHM && next_shared_path(peer, peer->path + 1) < PATH_COUNT)
        patience = PROBE_TIMEOUT;
    negotiation->connected = true;
    negotiation->deadline = clock_now() + patience;
}

static void take_give_up(struct peer *peer, const char *reason)
{
    struct negotiation *negotiation = &peer->negotiation;
    if (!negotiation->ended) {
        member_drain(peer->member, peer);
        text_copy(negotiation->failures, sizeof negotiation->failures, reason);
        give_up(peer);
    }
    if (peer->fault.status != CONVOY_OK)
        return;
    fault_set(&peer->fault, CONVOY_ERR_UNREACHABLE, peer->id,
              "member %" PRIu64 " (%s) is alive, but no path carries data between it and member "
              "%" PRIu64 " (%s): %s",
              peer->id, peer->card.name, peer->member->card.id, peer->member->card.name,
              negotiation->failures[0] ? negotiation->failures
                                       : "they have none in common (setting `paths`)");
    peer_fail(peer);
}

void path_receive(struct peer *peer, struct reader message)
{
    char reason[sizeof peer->negotiation.failures] = "";
    enum path_message type = (enum path_message)get_enum(&message, PATH_MESSAGES);
    unsigned path = get_u8(&message);
    if (type == PATH_FAIL || type == PATH_GIVE_UP)
        get_text(&message, reason, sizeof reason);
    if (message.failed)
        return;
    if (type == PATH_GIVE_UP) {
        take_give_up(peer, reason);
        return;
    }
    path_open(peer);
    if (!peer->negotiation.link || path != peer->path)
        return;
    if (type == PATH_OFFER) {
        take_offer(peer, message);
    } else if (type == PATH_CONFIRM) {
        peer->negotiation.they_confirmed = true;
        open_if_confirmed(peer);
    } else {
        note_failure(peer, reason);
        try_from(peer, peer->path + 1);
    }
}

static bool send_probe(struct negotiation *negotiation)
{
    struct link *link = negotiation->link;
    if (negotiation->probes_sent == PROBES)
        return false;
    size_t size = probe_sizes[negotiation->probes_sent];
    void *payload = link->methods->reserve(link, size);
    if (!payload)
        return false;
    memset(payload, PROBE_BYTE, size);
    link->methods->commit(link, &(struct frame){.kind = FRAME_PROBE, .length = (uint32_t)size});
    negotiation->probes_sent++;
    return true;
}

static bool hear_probe(struct negotiation *negotiation)
{
    struct link *link = negotiation->link;
    struct frame frame;
    const unsigned char *payload =
        negotiation->probes_heard < PROBES ? link->methods->peek(link, &frame) : NULL;
    if (!payload)
        return false;
    if (frame.kind != FRAME_PROBE || frame.length != probe_sizes[negotiation->probes_heard] ||
        payload[0] != PROBE_BYTE || memcmp(payload, payload + 1, frame.length - 1) != 0) {
        link->error = "a probe arrived damaged";
        return false;
    }
    link->methods->consume(link);
    negotiation->probes_heard++;
    return true;
}

bool path_poll(struct peer *peer)
{
    struct negotiation *negotiation = &peer->negotiation;
    if (!negotiation->connected)
        return false;
    bool sent = send_probe(negotiation), heard = hear_probe(negotiation);
    if (negotiation->link->error) {
        /* Having confirmed, this end cannot take it back: the other may be sending already. */
        if (negotiation->probes_heard == PROBES && !heard)
            path_break(peer, negotiation->link->error);
        else
            fail_attempt(peer, negotiation->link->error);
        return true;
    }
    if (heard && negotiation->probes_heard == PROBES) {
        tell(peer, PATH_CONFIRM, &(struct writer){0});
        open_if_confirmed(peer);
    }
    return sent || heard;
}

void path_tend(struct peer *peer, int64_t now)
{
    const struct negotiation *negotiation = &peer->negotiation;
    control_watch(peer->member->control, peer->id);
    if (negotiation->connected && negotiation->probes_heard < PROBES && now > negotiation->deadline)
        fail_attempt(peer, negotiation->probes_heard
                               ? "small frames arrive but large ones do not; check the MTU"
                               : "nothing arrives; a firewall or security group may drop it");
}
