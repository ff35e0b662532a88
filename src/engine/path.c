/* Agrees with a peer on the best path that really carries bytes.
 *
 * Both ends make the attempts of route.c, and talk over the control plane. In each they exchange
 * offers, connect, and send probes. The link opens once both have confirmed the other's probes. If
 * either fails, both go on to the next attempt.
 *
 * A peer's death looks like a path's failure at first. So a peer counts as unreachable only once it
 * has itself given up, which proves that it lives. So does an outage of the network, and therefore
 * the two go round again until the attempts have met silence for longer than an outage may last. */
#include "engine/peer.h"

#include "base/text.h"
#include "engine/observe.h"
#include "engine/regions.h"
#include "engine/transfer.h"
#include "wire/ring.h"

/* For unreceived messages: what all peers share, and the bounds for each. */
#define CREDIT_BUDGET (16 * MIB)
#define CREDIT_MIN (128 * KIB)
#define CREDIT_MAX MIB

enum path_message {
    PATH_OFFER,
    PATH_ASK,
    PATH_TICK, /* answers it: "I am connected, and polling" */
    PATH_CONFIRM,
    PATH_FAIL,
    PATH_GIVE_UP,
    PATH_KNOCK,
    PATH_MESSAGES
};

/* What an end says as it gives up. Both ends decide by the union of the two. */
enum outlook { OUTLOOK_NEEDED = 1, OUTLOOK_MAY_PASS = 2, OUTLOOK_MPI_TRIED = 4 };

static void tell(struct peer *peer, enum path_message type, struct writer *body)
{
    struct writer message = {0};
    put_u8(&message, type);
    put_u8(&message, peer->path);
    put_u8(&message, peer->negotiation.turn);
    put_bytes(&message, body->data, body->size);
    message.failed |= body->failed;
    control_send(peer->member->control, peer->id, TOPIC_PATH, &message);
    writer_free(&message);
    writer_free(body);
}

static void tell_why(struct peer *peer, enum path_message type, unsigned detail, const char *reason)
{
    struct writer body = {0};
    put_u8(&body, detail);
    put_text(&body, reason);
    tell(peer, type, &body);
}

void path_knock(struct peer *peer)
{
    tell(peer, PATH_KNOCK, &(struct writer){0});
}

void path_ask(struct peer *peer)
{
    tell(peer, PATH_ASK, &(struct writer){0});
}

static void close_link(struct peer *peer, struct link **link)
{
    if (!*link)
        return;
    (*link)->methods->close(*link);
    *link = NULL;
    if (peer->transport)
        peer->transport->links--;
    peer->transport = NULL;
}

static void end_attempt(struct peer *peer)
{
    struct negotiation *negotiation = &peer->negotiation;
    close_link(peer, &negotiation->link);
    negotiation->connected = negotiation->they_confirmed = negotiation->they_ticked = false;
    negotiation->probes_sent = negotiation->probes_heard = negotiation->probes_they_heard = 0;
    negotiation->searched += negotiation->waited;
    negotiation->waited = negotiation->unheard = negotiation->excused = 0;
    negotiation->caveat = negotiation->their_caveat = CAVEAT_NONE;
    list_remove(&negotiation->node);
}

static void release(struct peer *peer)
{
    end_attempt(peer);
    close_link(peer, &peer->link);
    peer_expect_goodbye(peer, false);
    writer_free(&peer->notes);
    regions_forget_peer(peer);
    list_remove(&peer->linked_node);
    list_remove(&peer->flushing_node);
}

void path_close(struct peer *peer)
{
    peer->negotiation.ended = true;
    release(peer);
}

/* With no reason, the attempt is passed over in silence. */
static void report_failure(struct peer *peer, const char *reason)
{
    char finding[FINDING_SIZE] = "";
    if (reason)
        path_word_finding(peer, reason, finding);
    path_note_failure(peer, finding, false);
    tell_why(peer, PATH_FAIL, peer->negotiation.caveat, finding);
}

/* A link that was open before the job turned to it has seen no path_open. */
static bool is_needed(const struct peer *peer)
{
    return peer->negotiation.wanted || !queue_empty(&peer->out.held) ||
           !list_empty(&peer->out.wanted) || !list_empty(&peer->channels) || peer->out.opened > 0 ||
           peer->in.opened > 0;
}

/* The first round may have run out in an outage, with no word from the peer, for lack of a carrier
 * or a route. Any later one began when the control plane had just worked both ways. */
static bool may_pass(const struct peer *peer)
{
    const struct negotiation *negotiation = &peer->negotiation;
    return !peer->link && (negotiation->is_first_round ||
                           (negotiation->met_silence &&
                            negotiation->searched_before < peer->member->settings.peer_timeout));
}

static void give_up(struct peer *peer)
{
    struct negotiation *negotiation = &peer->negotiation;
    negotiation->spent = true;
    negotiation->outlook = (is_needed(peer) ? OUTLOOK_NEEDED : 0) |
                           (may_pass(peer) ? OUTLOOK_MAY_PASS : 0) |
                           (negotiation->mpi_tried ? OUTLOOK_MPI_TRIED : 0);
    release(peer);
    tell_why(peer, PATH_GIVE_UP, negotiation->outlook, negotiation->failures);
}

void path_break(struct peer *peer, const char *reason)
{
    char finding[FINDING_SIZE];
    path_word_finding(peer, reason, finding);
    path_note_failure(peer, finding, false);
    give_up(peer);
}

static bool make_offer(struct peer *peer)
{
    convoy_member *member = peer->member;
    struct negotiation *negotiation = &peer->negotiation;
    struct transport *transport = route_transport(peer);
    struct writer offer = {0};
    peer->in.grant = CLAMP(CREDIT_BUDGET / member->live_count, CREDIT_MIN, CREDIT_MAX);
    put_u32(&offer, (uint32_t)peer->in.grant);
    put_u8(&offer, negotiation->repeats);
    put_u8(&offer, negotiation->caveat);
    put_u8(&offer, (unsigned)negotiation->address.size);
    put_bytes(&offer, negotiation->address.bytes, negotiation->address.size);
    negotiation->link =
        transport ? transport->methods->prepare(transport, &peer->card, &offer) : NULL;
    if (!transport || !negotiation->link) {
        writer_free(&offer);
        return false;
    }
    peer->transport = transport;
    transport->links++;
    negotiation->mpi_tried |= peer->path == PATH_MPI;
    list_append(&member->negotiating, &negotiation->node);
    tell(peer, PATH_OFFER, &offer);
    return true;
}

/* Makes the present attempt, or the first later one that there is and that gets as far. */
static void attempt(struct peer *peer)
{
    unsigned *turn = &peer->negotiation.turn;
    for (; peer->path < PATH_COUNT; peer->path++, *turn = 0) {
        for (; *turn < route_turns(peer, peer->path); ++*turn) {
            if (make_offer(peer))
                return;
            report_failure(peer, peer->negotiation.repeats ? NULL : convoy_last_error());
            end_attempt(peer);
        }
    }
    give_up(peer);
}

static void begin_round(struct peer *peer, bool is_first)
{
    struct negotiation *negotiation = &peer->negotiation;
    if (is_first) {
        negotiation->failures[0] = '\0';
        negotiation->searched = 0;
    }
    negotiation->searching = true;
    negotiation->is_first_round = is_first;
    negotiation->searched_before = negotiation->searched;
    negotiation->failed = negotiation->met_silence = false;
    peer->path = 0;
    negotiation->turn = 0;
    attempt(peer);
}

static void attempt_next(struct peer *peer)
{
    end_attempt(peer);
    peer->negotiation.turn++;
    attempt(peer);
}

static void fail_attempt(struct peer *peer, const char *reason)
{
    report_failure(peer, reason);
    attempt_next(peer);
}

static void set_credit(struct peer *peer, size_t grant)
{
    peer->out.credit = (int64_t)grant;
    peer->out.eager_limit = MIN(grant / 2, EAGER_MAX);
}

static void open_link(struct peer *peer, struct link *link)
{
    peer->link = link;
    peer->unanswered = 0;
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

static bool may_begin(const struct peer *peer)
{
    const struct negotiation *negotiation = &peer->negotiation;
    return !peer->link && !negotiation->searching && !negotiation->ended && !peer->member->leaving;
}

void path_seek(struct peer *peer)
{
    if (!may_begin(peer))
        return;
    if (peer == peer->member->self)
        open_loop(peer);
    else if (peer->known)
        begin_round(peer, true);
}

void path_open(struct peer *peer)
{
    peer->negotiation.wanted = true;
    if (!peer->known && peer != peer->member->self && may_begin(peer))
        control_watch(peer->member->control, peer->id);
    path_seek(peer);
}

static void open_if_confirmed(struct peer *peer)
{
    struct negotiation *negotiation = &peer->negotiation;
    if (!negotiation->they_confirmed || negotiation->probes_heard < PROBES)
        return;
    open_link(peer, negotiation->link);
    peer->transport->proven = true;
    negotiation->link = NULL;
    end_attempt(peer);
    path_log_choice(peer);
}

static void take_offer(struct peer *peer, struct reader offer)
{
    struct negotiation *negotiation = &peer->negotiation;
    size_t grant = get_u32(&offer);
    bool they_repeat = get_u8(&offer);
    enum caveat caveat = (enum caveat)get_enum(&offer, CAVEATS);
    struct ip address = {.size = get_u8(&offer)};
    if (negotiation->connected || grant == 0 ||
        (address.size != 0 && address.size != 4 && address.size != 16))
        return;
    get_bytes(&offer, address.bytes, address.size);
    negotiation->their_caveat = caveat;
    set_credit(peer, grant);
    if (they_repeat && negotiation->repeats)
        attempt_next(peer); /* as they will, on reading this end's offer */
    else if (address.size > 0 && !ways_allow(&peer->member->settings, &address))
        fail_attempt(peer, "the peer's UCX listens outside the setting `interfaces`");
    else if (peer->transport->methods->connect(negotiation->link, offer))
        negotiation->connected = true;
    else
        fail_attempt(peer, convoy_last_error());
}

/* Each end is silent from its own giving up to the other's, so no message outlives its round. */
static void take_give_up(struct peer *peer, unsigned outlook, const char *reason)
{
    struct negotiation *negotiation = &peer->negotiation;
    member_drain(peer->member, peer);
    if (negotiation->ended)
        return;
    if (!negotiation->spent) {
        text_copy(negotiation->failures, sizeof negotiation->failures, reason);
        give_up(peer);
    }
    outlook |= negotiation->outlook;
    negotiation->spent = negotiation->searching = false;
    negotiation->shuns_mpi = outlook & OUTLOOK_MPI_TRIED;
    if (!(outlook & OUTLOOK_NEEDED)) {
        negotiation->failed = true;
        if (negotiation->wanted)
            path_seek(peer);
    } else if (outlook & OUTLOOK_MAY_PASS) {
        if (may_begin(peer))
            begin_round(peer, false);
    } else if (peer->fault.status == CONVOY_OK) {
        path_set_unreachable(peer);
        peer_fail(peer);
    }
}

static void answer_ask(struct peer *peer)
{
    if (!(peer->link || peer->negotiation.connected) || !peer->transport ||
        !probe_is_attended(peer->transport))
        return;
    struct writer tick = {0};
    put_u8(&tick, (uint8_t)peer->negotiation.probes_heard);
    tell(peer, PATH_TICK, &tick);
}

void path_receive(struct peer *peer, struct reader message)
{
    struct negotiation *negotiation = &peer->negotiation;
    char reason[sizeof negotiation->failures] = "";
    enum path_message type = (enum path_message)get_enum(&message, PATH_MESSAGES);
    unsigned path = get_u8(&message), turn = get_u8(&message), detail = 0;
    if (type == PATH_FAIL || type == PATH_GIVE_UP) {
        detail = type == PATH_FAIL ? get_enum(&message, CAVEATS) : get_u8(&message);
        get_text(&message, reason, sizeof reason);
    }
    if (message.failed)
        return;
    if (type == PATH_OFFER || type == PATH_FAIL)
        path_seek(peer);
    bool is_current = path == peer->path && turn == negotiation->turn;
    bool is_of_attempt = is_current && negotiation->link;
    if (type == PATH_GIVE_UP) {
        take_give_up(peer, detail, reason);
    } else if (type == PATH_KNOCK) {
        gauges_take_knock(peer);
    } else if (type == PATH_ASK && is_current) {
        answer_ask(peer);
    } else if (type == PATH_TICK && is_current && peer->transport) {
        negotiation->they_ticked = true;
        negotiation->probes_they_heard = (int)get_u8(&message);
    } else if (type == PATH_OFFER && is_of_attempt) {
        take_offer(peer, message);
    } else if (type == PATH_CONFIRM && is_of_attempt) {
        negotiation->they_confirmed = true;
        open_if_confirmed(peer);
    } else if (type == PATH_FAIL && is_of_attempt) {
        negotiation->their_caveat = (enum caveat)detail;
        path_note_failure(peer, reason, true);
        attempt_next(peer);
    }
}

bool path_poll(struct peer *peer)
{
    struct negotiation *negotiation = &peer->negotiation;
    if (!negotiation->connected)
        return false;
    bool sent = probe_send(negotiation), heard = probe_hear(negotiation);
    if (negotiation->link->error && !heard) {
        /* Having confirmed, this end cannot take it back: the other may be sending already. It
         * waits to hear whether the other confirms or fails. */
        if (negotiation->probes_heard == PROBES)
            return false;
        /* An outage on the local segment ends in an error too, once ARP has given up. */
        negotiation->met_silence |= negotiation->waited + negotiation->unheard >= SECOND;
        fail_attempt(peer, negotiation->link->error);
        return true;
    }
    if (heard && negotiation->probes_heard == PROBES) {
        tell(peer, PATH_CONFIRM, &(struct writer){0});
        open_if_confirmed(peer);
    }
    return sent || heard;
}

void path_tend(struct peer *peer)
{
    struct negotiation *negotiation = &peer->negotiation;
    if (negotiation->wanted)
        control_watch(peer->member->control, peer->id);
    if (!probe_is_overdue(peer))
        return;
    negotiation->met_silence = true;
    fail_attempt(peer, probe_diagnosis(negotiation));
}
