/* Agrees with a peer on the best path that really carries bytes.
 *
 * Both ends make the attempts of route.c, and talk over the control plane. In each they exchange
 * offers, connect, and send probes. The link opens once both have confirmed the other's probes. If
 * either fails, both go on to the next attempt.
 *
 * A peer's death looks like a path's failure at first. So a peer counts as unreachable only once it
 * has itself given up, which proves that it lives. */
#include "engine/peer.h"

#include "base/text.h"
#include "engine/direct.h"
#include "engine/regions.h"
#include "engine/transfer.h"
#include "wire/ring.h"

#include <inttypes.h>
#include <string.h>

/* For unreceived messages: what all peers share, and the bounds for each. */
#define CREDIT_BUDGET (16 * MIB)
#define CREDIT_MIN (128 * KIB)
#define CREDIT_MAX MIB

enum path_message {
    PATH_OFFER,
    PATH_TICK, /* "I am connected, and polling": only such time counts against a probe */
    PATH_CONFIRM,
    PATH_FAIL,
    PATH_GIVE_UP,
    PATH_MESSAGES
};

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

static void tell_why(struct peer *peer, enum path_message type, const char *reason)
{
    struct writer body = {0};
    put_text(&body, reason);
    tell(peer, type, &body);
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
    negotiation->waited = 0;
    list_remove(&negotiation->node);
}

void path_close(struct peer *peer)
{
    end_attempt(peer);
    peer->negotiation.ended = true;
    if (peer->direct)
        direct_close(peer);
    close_link(peer, &peer->link);
    peer_expect_goodbye(peer, false);
    writer_free(&peer->notes);
    regions_forget_peer(peer);
    list_remove(&peer->linked_node);
    list_remove(&peer->flushing_node);
}

/* `finding` is "WHERE: REASON". Ports tend to fail alike, so a reason is spelt out only once. */
static void note_failure(struct peer *peer, const char *finding, bool theirs)
{
    char *failures = peer->negotiation.failures;
    const char *reason = strstr(finding, ": ");
    bool same = reason && strstr(failures, reason);
    text_append(failures, sizeof peer->negotiation.failures, "%s%s%.*s%s", failures[0] ? "; " : "",
                theirs ? "at the peer, " : "", same ? (int)(reason - finding) : INT_MAX, finding,
                same ? ": likewise" : "");
}

static void describe_failure(const struct peer *peer, const char *reason, char *text, size_t size)
{
    const char *device = peer->negotiation.device;
    text_format(text, size, "%s%s%.64s: %s", path_names[peer->path], device[0] ? " on " : "",
                device, reason);
}

static void report_failure(struct peer *peer, const char *reason)
{
    char finding[ERROR_TEXT_SIZE];
    describe_failure(peer, reason, finding, sizeof finding);
    note_failure(peer, finding, false);
    tell_why(peer, PATH_FAIL, finding);
}

static void give_up(struct peer *peer)
{
    path_close(peer);
    tell_why(peer, PATH_GIVE_UP, peer->negotiation.failures);
}

void path_break(struct peer *peer, const char *reason)
{
    char finding[ERROR_TEXT_SIZE];
    describe_failure(peer, reason, finding, sizeof finding);
    note_failure(peer, finding, false);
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
    negotiation->link =
        transport ? transport->methods->prepare(transport, &peer->card, &offer) : NULL;
    if (!transport || !negotiation->link) {
        writer_free(&offer);
        return false;
    }
    peer->transport = transport;
    transport->links++;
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
            report_failure(peer, convoy_last_error());
        }
    }
    give_up(peer);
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
        attempt(peer);
    else
        control_watch(peer->member->control, peer->id);
}

/* A fallback is worth one warning for each path fallen to, not one for each peer. */
static void log_choice(const struct peer *peer)
{
    convoy_member *member = peer->member;
    const struct negotiation *negotiation = &peer->negotiation;
    char causes[sizeof negotiation->failures + REASON_SIZE] = "";
    if (member->plan.rdma_is_broken && peer->path > PATH_RDMA)
        text_format(causes, sizeof causes, "rdma: %s", member->plan.reasons[PATH_RDMA]);
    if (negotiation->failures[0])
        text_append(causes, sizeof causes, "%s%s", causes[0] ? "; " : "", negotiation->failures);
    bool warn = causes[0] && !(member->warned_paths >> peer->path & 1);
    member->warned_paths |= (unsigned)warn << peer->path;
    log_line(&member->settings.log, warn ? LOG_WARNING : LOG_INFO,
             "using %s%s%.64s to member %" PRIu64 " (%s)%s%s", path_names[peer->path],
             negotiation->device[0] ? " on " : "", negotiation->device, peer->id, peer->card.name,
             causes[0] ? ", after " : "", causes);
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
    log_choice(peer);
}

static void take_offer(struct peer *peer, struct reader offer)
{
    struct negotiation *negotiation = &peer->negotiation;
    size_t grant = get_u32(&offer);
    bool they_repeat = get_u8(&offer);
    if (negotiation->connected || grant == 0)
        return;
    set_credit(peer, grant);
    if (they_repeat && negotiation->repeats)
        attempt_next(peer); /* as they will, on reading this end's offer */
    else if (peer->transport->methods->connect(negotiation->link, offer))
        negotiation->connected = true;
    else
        fail_attempt(peer, convoy_last_error());
}

static void take_give_up(struct peer *peer, const char *reason)
{
    struct negotiation *negotiation = &peer->negotiation;
    member_drain(peer->member, peer);
    if (!negotiation->ended) {
        text_copy(negotiation->failures, sizeof negotiation->failures, reason);
        give_up(peer);
    }
    if (peer->fault.status != CONVOY_OK)
        return;
    char untried[sizeof negotiation->failures];
    route_explain(peer, untried, sizeof untried);
    fault_set(&peer->fault, CONVOY_ERR_UNREACHABLE, peer->id,
              "member %" PRIu64 " (%s) is alive, but no path carries data between it and member "
              "%" PRIu64 " (%s): %s",
              peer->id, peer->card.name, peer->member->card.id, peer->member->card.name,
              negotiation->failures[0] ? negotiation->failures : untried);
    peer_fail(peer);
}

void path_receive(struct peer *peer, struct reader message)
{
    struct negotiation *negotiation = &peer->negotiation;
    char reason[sizeof negotiation->failures] = "";
    enum path_message type = (enum path_message)get_enum(&message, PATH_MESSAGES);
    unsigned path = get_u8(&message), turn = get_u8(&message);
    if (type == PATH_FAIL || type == PATH_GIVE_UP)
        get_text(&message, reason, sizeof reason);
    if (message.failed)
        return;
    if (type == PATH_GIVE_UP) {
        take_give_up(peer, reason);
        return;
    }
    path_open(peer);
    if (!negotiation->link || path != peer->path || turn != negotiation->turn)
        return;
    if (type == PATH_OFFER) {
        take_offer(peer, message);
    } else if (type == PATH_TICK) {
        negotiation->they_ticked = true;
        negotiation->probes_they_heard = (int)get_u8(&message);
    } else if (type == PATH_CONFIRM) {
        negotiation->they_confirmed = true;
        open_if_confirmed(peer);
    } else {
        note_failure(peer, reason, true);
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
    control_watch(peer->member->control, peer->id);
    if (!negotiation->connected || (peer->transport->confined && !peer->transport->attended))
        return;
    struct writer tick = {0};
    put_u8(&tick, (uint8_t)negotiation->probes_heard);
    tell(peer, PATH_TICK, &tick);
    negotiation->waited += negotiation->they_ticked ? TEND_INTERVAL : 0;
    negotiation->they_ticked = false;
    if (negotiation->probes_heard < PROBES && negotiation->waited > probe_patience(peer))
        fail_attempt(peer, probe_diagnosis(negotiation));
}

static bool is_settled(const void *argument)
{
    const struct peer *peer = argument;
    return peer->link || peer->fault.status != CONVOY_OK;
}

void path_describe(const struct peer *peer, convoy_path_info *info)
{
    text_copy(info->path, sizeof info->path, peer->transport ? path_names[peer->path] : "self");
    if (!peer->transport)
        return;
    text_copy(info->device, sizeof info->device, peer->negotiation.device);
    peer->transport->methods->describe(peer->link, info);
    route_explain(peer, info->passed_over, sizeof info->passed_over);
}

convoy_status path_report(struct peer *peer, convoy_path_info *info)
{
    path_open(peer);
    if (member_wait(peer->member, is_settled, peer, NEVER) == WAIT_INTERRUPTED)
        return fail(CONVOY_ERR_CANCELLED, "the search for a path was interrupted");
    if (peer->fault.status != CONVOY_OK)
        return fault_raise(&peer->fault);
    path_describe(peer, info);
    return CONVOY_OK;
}
