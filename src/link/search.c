/* Agrees with a peer on the best path that really carries bytes.
 *
 * Both ends make the attempts of route.c, and talk over the control plane. In each they exchange
 * offers, connect, and send probes. The link opens on that rail once both have confirmed the
 * other's probes. If either fails, both go on to the next attempt.
 *
 * A peer's death looks like a path's failure at first. So a peer counts as unreachable only once it
 * has itself given up, which proves that it lives. So does an outage of the network, and therefore
 * the two go round again until the attempts have met silence for longer than an outage may last. */
#include "link/internal.h"

#include "base/text.h"

#define KNOCK_PATIENCE (15 * SECOND)

enum search_message {
    SEARCH_OFFER,
    SEARCH_ASK,
    SEARCH_TICK, /* answers it: "I am connected, and polling" */
    SEARCH_CONFIRM,
    SEARCH_FAIL,
    SEARCH_GIVE_UP,
    SEARCH_KNOCK,
    SEARCH_MESSAGES
};

/* What an end says as it gives up. Both ends decide by the union of the two. */
enum outlook { OUTLOOK_NEEDED = 1, OUTLOOK_MAY_PASS = 2, OUTLOOK_MPI_TRIED = 4 };

static void tell(struct link *link, enum search_message type, struct writer *body)
{
    struct writer message = {0};
    put_u8(&message, type);
    put_u8(&message, link->path);
    put_u8(&message, link->search.turn);
    put_bytes(&message, body->data, body->size);
    message.failed |= body->failed;
    link_tell(link, TOPIC_LINK, &message);
    writer_free(&message);
    writer_free(body);
}

static void tell_why(struct link *link, enum search_message type, unsigned detail,
                     const char *reason)
{
    struct writer body = {0};
    put_u8(&body, detail);
    put_text(&body, reason);
    tell(link, type, &body);
}

void search_ask(struct link *link)
{
    tell(link, SEARCH_ASK, &(struct writer){0});
}

static void end_attempt(struct link *link)
{
    struct search *search = &link->search;
    link_close_rail(link, &search->rail);
    search->connected = search->they_confirmed = search->they_ticked = false;
    search->probes_sent = search->probes_heard = search->probes_they_heard = 0;
    search->searched += search->waited;
    search->waited = search->unheard = search->excused = 0;
    search->caveat = search->their_caveat = CAVEAT_NONE;
    link_review_activity(link);
}

void link_end(struct link *link)
{
    link->search.ended = true;
    link->search.sounds_until = 0;
    end_attempt(link);
    link_close(link);
}

/* With no reason, the attempt is passed over in silence. */
static void report_failure(struct link *link, const char *reason)
{
    char finding[FINDING_SIZE] = "";
    if (reason)
        report_word_finding(link, reason, finding);
    report_note_failure(link, finding, false);
    tell_why(link, SEARCH_FAIL, link->search.caveat, finding);
}

/* The first round may have run out in an outage, with no word from the peer, for lack of a carrier
 * or a route. Any later one began when the control plane had just worked both ways. */
static bool may_pass(const struct link *link)
{
    const struct search *search = &link->search;
    return !link->rail && (search->is_first_round ||
                           (search->met_silence &&
                            search->searched_before < host_of(link)->settings->peer_timeout));
}

static void give_up(struct link *link)
{
    struct search *search = &link->search;
    search->spent = true;
    search->outlook = (search->needed ? OUTLOOK_NEEDED : 0) |
                      (may_pass(link) ? OUTLOOK_MAY_PASS : 0) |
                      (search->mpi_tried ? OUTLOOK_MPI_TRIED : 0);
    end_attempt(link);
    link_close(link);
    tell_why(link, SEARCH_GIVE_UP, search->outlook, search->failures);
}

void link_break(struct link *link, const char *reason)
{
    char finding[FINDING_SIZE];
    report_word_finding(link, reason, finding);
    report_note_failure(link, finding, false);
    give_up(link);
}

static bool make_offer(struct link *link)
{
    struct search *search = &link->search;
    struct transport *transport = route_transport(link);
    struct writer offer = {0};
    link->allowances.given = link->links->allowance;
    put_u32(&offer, (uint32_t)link->allowances.given);
    put_u8(&offer, search->repeats);
    put_u8(&offer, search->caveat);
    put_u8(&offer, (unsigned)search->address.size);
    put_bytes(&offer, search->address.bytes, search->address.size);
    search->rail = transport ? transport->methods->prepare(transport, link->id, &offer) : NULL;
    if (!transport || !search->rail) {
        writer_free(&offer);
        return false;
    }
    link->transport = transport;
    transport->rails++;
    search->mpi_tried |= link->path == PATH_MPI;
    link_review_activity(link);
    tell(link, SEARCH_OFFER, &offer);
    return true;
}

/* Makes the present attempt, or the first later one that there is and that gets as far. */
static void attempt(struct link *link)
{
    unsigned *turn = &link->search.turn;
    for (; link->path < PATH_COUNT; link->path++, *turn = 0) {
        for (; *turn < route_turns(link, link->path); ++*turn) {
            if (make_offer(link))
                return;
            report_failure(link, link->search.repeats ? NULL : convoy_last_error());
            end_attempt(link);
        }
    }
    give_up(link);
}

static void begin_round(struct link *link, bool is_first)
{
    struct search *search = &link->search;
    if (is_first) {
        search->failures[0] = '\0';
        search->searched = 0;
    }
    search->begun = true;
    search->sounds_until = 0;
    search->was_knocked = false;
    search->is_first_round = is_first;
    search->searched_before = search->searched;
    search->failed = search->met_silence = false;
    link->path = 0;
    search->turn = 0;
    attempt(link);
}

static void attempt_next(struct link *link)
{
    end_attempt(link);
    link->search.turn++;
    attempt(link);
}

static void fail_attempt(struct link *link, const char *reason)
{
    report_failure(link, reason);
    attempt_next(link);
}

static void open_loop(struct link *link)
{
    struct rail *rail = host_of(link)->port->open_loop(link->links);
    if (rail)
        link_open(link, rail);
    else
        alarm_starve(host_of(link)->alarm);
}

static bool may_begin(const struct link *link)
{
    const struct search *search = &link->search;
    return !link->rail && !search->begun && !search->ended && !link->links->leaving;
}

static void seek(struct link *link)
{
    if (!may_begin(link))
        return;
    if (link_is_loop(link))
        open_loop(link);
    else if (link->known)
        begin_round(link, true);
}

void link_need(struct link *link)
{
    link->search.needed = true;
    if (!link->known && !link_is_loop(link) && may_begin(link))
        host_of(link)->port->watch(link->links, link->id);
    seek(link);
}

void link_learn(struct link *link)
{
    link->known = true;
    if (link->search.needed)
        seek(link);
}

/* The job may never need these two to talk, so nothing that fails here may count against either. A
 * control message that cannot be delivered would. So each end first sounds the other: one then
 * knocks, and the other begins the search. */
static void sound(struct link *link)
{
    struct search *search = &link->search;
    bool has_no_need = !may_begin(link) || link_is_loop(link);
    bool reaches = !has_no_need && host_of(link)->port->sound(link->links, link->id);
    bool seeks = has_no_need || (reaches && search->was_knocked);
    if (has_no_need || reaches || now_of(link) >= search->sounds_until) {
        search->sounds_until = 0;
        search->was_knocked = false;
    }
    link_review_activity(link);
    if (seeks)
        seek(link);
    else if (reaches)
        tell(link, SEARCH_KNOCK, &(struct writer){0});
}

void link_explore(struct link *link, int64_t deadline)
{
    link->search.failed = false;
    link->search.sounds_until = MAX(link->search.sounds_until, deadline);
    sound(link);
}

static void open_if_confirmed(struct link *link)
{
    struct search *search = &link->search;
    if (!search->they_confirmed || search->probes_heard < PROBES)
        return;
    link_open(link, search->rail);
    link->transport->proven = true;
    search->rail = NULL;
    end_attempt(link);
    report_choice(link);
}

static void take_offer(struct link *link, struct reader offer)
{
    struct search *search = &link->search;
    size_t allowance = get_u32(&offer);
    bool they_repeat = get_u8(&offer);
    enum caveat caveat = (enum caveat)get_enum(&offer, CAVEATS);
    struct ip address = {.size = get_u8(&offer)};
    if (search->connected || allowance == 0 ||
        (address.size != 0 && address.size != 4 && address.size != 16))
        return;
    get_bytes(&offer, address.bytes, address.size);
    search->their_caveat = caveat;
    link->allowances.got = allowance;
    if (they_repeat && search->repeats)
        attempt_next(link); /* as they will, on reading this end's offer */
    else if (address.size > 0 && !host_of(link)->port->allows(link->links, &address))
        fail_attempt(link, "the peer's UCX listens outside the setting `interfaces`");
    else if (link->transport->methods->connect(search->rail, offer))
        search->connected = true;
    else
        fail_attempt(link, convoy_last_error());
}

/* Each end is silent from its own giving up to the other's, so no message outlives its round. */
static void take_give_up(struct link *link, unsigned outlook, const char *reason)
{
    struct search *search = &link->search;
    if (search->ended)
        return;
    if (!search->spent) {
        text_copy(search->failures, sizeof search->failures, reason);
        give_up(link);
    }
    outlook |= search->outlook;
    search->spent = search->begun = false;
    search->shuns_mpi = outlook & OUTLOOK_MPI_TRIED;
    if (!(outlook & OUTLOOK_NEEDED)) {
        search->failed = true;
        link_note_change(link);
        if (search->needed)
            seek(link);
    } else if (outlook & OUTLOOK_MAY_PASS) {
        if (may_begin(link))
            begin_round(link, false);
    } else {
        search->unreachable = true;
        link_end(link);
        link_note_change(link);
    }
}

static void answer_ask(struct link *link)
{
    if (!(link->rail || link->search.connected) || !link->transport ||
        !probe_is_attended(link->transport))
        return;
    struct writer tick = {0};
    put_u8(&tick, (uint8_t)link->search.probes_heard);
    tell(link, SEARCH_TICK, &tick);
}

bool link_message_closes(struct reader message)
{
    return get_u8(&message) == SEARCH_GIVE_UP;
}

void link_receive(struct link *link, struct reader message)
{
    struct search *search = &link->search;
    char reason[sizeof search->failures] = "";
    enum search_message type = (enum search_message)get_enum(&message, SEARCH_MESSAGES);
    unsigned path = get_u8(&message), turn = get_u8(&message), detail = 0;
    if (type == SEARCH_FAIL || type == SEARCH_GIVE_UP) {
        detail = type == SEARCH_FAIL ? get_enum(&message, CAVEATS) : get_u8(&message);
        get_text(&message, reason, sizeof reason);
    }
    if (message.failed)
        return;
    if (type == SEARCH_OFFER || type == SEARCH_FAIL)
        seek(link);
    bool is_current = path == link->path && turn == search->turn;
    bool is_of_attempt = is_current && search->rail;
    if (type == SEARCH_GIVE_UP) {
        take_give_up(link, detail, reason);
    } else if (type == SEARCH_KNOCK) {
        search->was_knocked = true;
        link_explore(link, now_of(link) + KNOCK_PATIENCE);
    } else if (type == SEARCH_ASK && is_current) {
        answer_ask(link);
    } else if (type == SEARCH_TICK && is_current && link->transport) {
        search->they_ticked = true;
        search->probes_they_heard = (int)get_u8(&message);
    } else if (type == SEARCH_OFFER && is_of_attempt) {
        take_offer(link, message);
    } else if (type == SEARCH_CONFIRM && is_of_attempt) {
        search->they_confirmed = true;
        open_if_confirmed(link);
    } else if (type == SEARCH_FAIL && is_of_attempt) {
        search->their_caveat = (enum caveat)detail;
        report_note_failure(link, reason, true);
        attempt_next(link);
    }
}

bool search_poll(struct link *link)
{
    struct search *search = &link->search;
    if (!search->connected)
        return false;
    bool sent = probe_send(search), heard = probe_hear(search);
    if (search->rail->error && !heard) {
        /* Having confirmed, this end cannot take it back: the other may be sending already. It
         * waits to hear whether the other confirms or fails. */
        if (search->probes_heard == PROBES)
            return false;
        /* An outage on the local segment ends in an error too, once ARP has given up. */
        search->met_silence |= search->waited + search->unheard >= SECOND;
        fail_attempt(link, search->rail->error);
        return true;
    }
    if (heard && search->probes_heard == PROBES) {
        tell(link, SEARCH_CONFIRM, &(struct writer){0});
        open_if_confirmed(link);
    }
    return sent || heard;
}

void search_tend(struct link *link)
{
    struct search *search = &link->search;
    if (!search->rail) {
        sound(link);
        return;
    }
    if (search->needed)
        host_of(link)->port->watch(link->links, link->id);
    if (!probe_is_overdue(link))
        return;
    search->met_silence = true;
    fail_attempt(link, probe_diagnosis(search));
}
