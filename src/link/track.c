/* Brings a track up, and takes it down, in step with the peer.
 *
 * The two ends talk over the control plane. They exchange offers, connect, and send probes, and the
 * track is up once each has confirmed the other's. Either may begin, and either may fail it at any
 * time. Each rail of a track has a generation, so a message about an earlier one changes nothing,
 * and two ends that begin at once find themselves in the same attempt. */
#include "link/internal.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

void link_say(struct link *link, const struct track *track, enum link_message type,
              struct writer *body)
{
    struct writer message = {0};
    put_u8(&message, type);
    if (track) {
        put_u8(&message, track->path);
        put_u8(&message, track->turn);
        put_u32(&message, track->generation);
    }
    put_bytes(&message, body->data, body->size);
    message.failed |= body->failed;
    link_tell(link, TOPIC_LINK, &message);
    writer_free(&message);
    writer_free(body);
}

void track_ask(struct track *track)
{
    link_say(track->link, track, TRACK_ASK, &(struct writer){0});
}

/* ---- What a network rail tells ---- */

static void arrive(struct rail_user *user, const char *bytes, size_t size)
{
    struct track *track = container_of(user, struct track, user);
    struct reader rest = reader_of(bytes, size);
    struct batch_header header;
    const char *error = NULL;
    if (!track->rail || track->rail->error)
        return;
    get_bytes(&rest, &header, sizeof header);
    track->link->upkeep.was_heard = true;
    if (rest.failed || header.kind == BATCH_PROBE || track->attempt.probes_heard < PROBES)
        probe_take(track, (const char *)rest.data, header.kind == BATCH_PROBE ? rest.left : 0);
    else if ((error = inflow_arrive(track, &header, rest)))
        rail_fail(track->rail, error);
}

static void notice(struct rail_user *user)
{
    struct track *track = container_of(user, struct track, user);
    if (!track->rail)
        return;
    track->link->stream->has_failed_track |= track->rail->error != NULL;
    inflow_answer(track);
}

/* ---- Its life ---- */

struct track *track_find(const struct link *link, enum path path, unsigned turn)
{
    each_track (track, link)
        if (track->path == path && track->turn == turn)
            return track;
    return NULL;
}

struct track *track_get(struct link *link, enum path path, unsigned turn)
{
    struct track *track = track_find(link, path, turn);
    if (track || !(track = malloc(sizeof *track)))
        return track;
    *track = (struct track){.user = {arrive, notice},
                            .link = link,
                            .path = path,
                            .turn = turn,
                            .is_spare = route_is_spare(link, path, turn)};
    list_init(&track->flow.reads);
    struct list *before = &link->tracks;
    each_track (other, link)
        if (before == &link->tracks &&
            (other->path != path ? other->path > path : other->turn > turn))
            before = &other->node;
    list_append(before, &track->node);
    return track;
}

void track_close(struct track *track)
{
    struct link *link = track->link;
    struct rail *rail = track->rail;
    if (track->state == TRACK_OPENING)
        link->search.searched += track->attempt.waited;
    track->state = TRACK_DOWN;
    track->age = 0;
    track->rail = NULL;
    if (rail) {
        rail->methods->close(rail);
        track->transport->rails--;
    }
    track->transport = NULL;
    if (link->stream) {
        inflow_forget(link->stream, track);
        outflow_recall(link->stream, track);
        stripe_review(link->stream);
    }
    link_review_activity(link);
}

void track_fail(struct track *track, const char *reason)
{
    char finding[FINDING_SIZE] = "";
    if (reason[0])
        report_own_failure(track, reason, finding);
    if (track->state >= TRACK_UP)
        upkeep_note_loss(track, reason[0]);
    struct writer body = {0};
    put_u8(&body, track->attempt.caveat);
    put_text(&body, finding);
    link_say(track->link, track, TRACK_FAIL, &body);
    track_close(track);
}

/* ---- An attempt ---- */

static bool make_offer(struct track *track, struct writer *offer)
{
    struct link *link = track->link;
    struct transport *transport = route_transport(track);
    if (!transport)
        return false;
    if (!link->rail)
        link->allowances.given = link->links->allowance;
    put_u32(offer, (uint32_t)link->allowances.given);
    put_u32(offer, track->attempt.twins);
    put_u8(offer, route_is_spare(link, track->path, track->turn));
    put_u8(offer, track->attempt.caveat);
    put_u8(offer, (unsigned)track->address.size);
    put_bytes(offer, track->address.bytes, track->address.size);
    if (!(track->rail = transport->methods->prepare(transport, link->id, offer)))
        return false;
    track->transport = transport;
    transport->rails++;
    link->search.mpi_tried |= track->path == PATH_MPI;
    if (!track->rail->network)
        return true;
    if (!link->stream && !(link->stream = stream_create(link))) {
        error_record(CONVOY_ANY_PEER, "out of memory");
        return false;
    }
    track->rail->user = &track->user;
    return true;
}

bool track_attempt(struct track *track)
{
    struct writer offer = {0};
    track->generation++;
    track->tries++;
    track->state = TRACK_OPENING;
    track->age = track->reserved_for = 0;
    track->they_ticked = false;
    track->attempt = (struct attempt){0};
    track->flow = (struct flow){0};
    list_init(&track->flow.reads);
    if (!make_offer(track, &offer)) {
        writer_free(&offer);
        track_fail(track, track->path == PATH_TCP && track->attempt.twins ? NO_FAULT
                                                                          : convoy_last_error());
        return false;
    }
    link_review_activity(track->link);
    link_say(track->link, track, TRACK_OFFER, &offer);
    return true;
}

/* Call last: the track may be gone. */
static void go_on(struct track *track)
{
    if (!track->link->rail)
        search_go_on(track->link);
}

static void fail_attempt(struct track *track, const char *reason)
{
    track_fail(track, reason);
    go_on(track);
}

static void come_up_if_confirmed(struct track *track)
{
    struct link *link = track->link;
    if (!track->attempt.has_confirmed || !track->attempt.they_confirmed)
        return;
    track->state = TRACK_UP;
    track->transport->proven = true;
    link_review_activity(link);
    bool is_first = !link->rail;
    if (is_first)
        search_succeed(link);
    if (link->stream)
        upkeep_welcome(track, is_first);
}

bool track_poll(struct track *track)
{
    struct attempt *attempt = &track->attempt;
    if (!attempt->connected)
        return false;
    bool moved = probe_exchange(track);
    const char *error = track->rail->error;
    if (!error && track->link->stream)
        error = track->link->stream->rail.error;
    if (attempt->probes_heard == PROBES && attempt->probes_sent == PROBES &&
        !attempt->has_confirmed) {
        attempt->has_confirmed = true;
        link_say(track->link, track, TRACK_CONFIRM, &(struct writer){0});
        come_up_if_confirmed(track);
        return true;
    }
    /* Having confirmed, this end cannot take it back: the other may have opened the link. It waits
     * to hear whether the other confirms or fails. */
    if (!error || attempt->has_confirmed)
        return moved;
    /* An outage on the local segment ends in an error too, once ARP has given up. */
    track->link->search.met_silence |= attempt->waited + attempt->unheard >= SECOND;
    fail_attempt(track, error);
    return true;
}

/* ---- What the peer says ---- */

static void take_offer(struct track *track, struct reader offer)
{
    struct link *link = track->link;
    struct attempt *attempt = &track->attempt;
    size_t allowance = get_u32(&offer);
    uint32_t twins = get_u32(&offer);
    bool is_spare = get_u8(&offer);
    enum caveat caveat = (enum caveat)get_enum(&offer, CAVEATS);
    struct ip address = {.size = get_u8(&offer)};
    if (attempt->connected || allowance == 0 ||
        (address.size != 0 && address.size != 4 && address.size != 16))
        return;
    get_bytes(&offer, address.bytes, address.size);
    attempt->their_caveat = caveat;
    track->is_spare |= is_spare;
    if (!link->rail)
        link->allowances.got = allowance;
    if (twins & attempt->twins) /* an earlier track has the same two devices */
        fail_attempt(track, NO_FAULT);
    else if (address.size > 0 && !host_of(link)->port->allows(link->links, &address))
        fail_attempt(track, "the peer's UCX listens outside the setting `interfaces`");
    else if (track->transport->methods->connect(track->rail, offer))
        attempt->connected = true;
    else
        fail_attempt(track, convoy_last_error());
}

static void take_failure(struct track *track, struct reader message)
{
    char finding[FINDING_SIZE];
    track->attempt.their_caveat = (enum caveat)get_enum(&message, CAVEATS);
    get_text(&message, finding, sizeof finding);
    /* This end may have seen its rail end before it heard that there was no fault. */
    if (track->state == TRACK_DOWN && track->tries == 0 && !finding[0])
        upkeep_excuse(track);
    /* No peer fails a rail of frames once it is up. */
    if (track->state == TRACK_DOWN || (track->state >= TRACK_UP && !track->rail->network))
        return;
    report_note_failure(track, finding, true);
    if (track->state >= TRACK_UP)
        upkeep_note_loss(track, finding[0]);
    track_close(track);
    go_on(track);
}

static void answer_ask(struct track *track)
{
    bool is_ready =
        track->state == TRACK_OPENING ? track->attempt.connected : track->link->rail != NULL;
    if (!is_ready || (track->transport && !probe_is_attended(track->transport)))
        return;
    struct writer tick = {0};
    put_u8(&tick, (uint8_t)track->attempt.probes_heard);
    link_say(track->link, track, TRACK_TICK, &tick);
}

/* The peer has begun a generation of which this end does not know. */
static struct track *follow(struct link *link, enum link_message type, enum path path,
                            unsigned turn, uint32_t generation)
{
    struct track *track = track_get(link, path, turn);
    if (!track) {
        alarm_starve(host_of(link)->alarm);
        return NULL;
    }
    if (track->state != TRACK_DOWN || (path == PATH_MPI && track->generation > 0))
        return NULL; /* it would have failed the last one first */
    track->generation = generation - 1;
    if (type == TRACK_OFFER)
        return track_attempt(track) ? track : NULL;
    track->generation++;
    track->tries++;
    track->state = TRACK_OPENING;
    return track;
}

void track_receive(struct link *link, enum link_message type, struct reader message)
{
    enum path path = (enum path)get_enum(&message, PATH_COUNT);
    unsigned turn = get_u8(&message);
    uint32_t generation = get_u32(&message);
    bool may_be_new = type == TRACK_OFFER || type == TRACK_FAIL;
    if (message.failed)
        return;
    if (may_be_new)
        search_begin(link);
    bool is_kept_up = link->rail && link->stream;
    struct track *track = track_find(link, path, turn);
    if (is_kept_up && may_be_new && path > PATH_SHM && turn < link->turns[path] &&
        generation > (track ? track->generation : 0))
        track = follow(link, type, path, turn, generation);
    if (!track || track->generation != generation) {
        /* It is about a rail that is gone. */
    } else if (type == TRACK_ASK) {
        answer_ask(track);
    } else if (type == TRACK_TICK) {
        track->they_ticked = true;
        track->attempt.probes_they_heard = (int)get_u8(&message);
    } else if (type == TRACK_FAIL) {
        take_failure(track, message);
    } else if (type == TRACK_OFFER && track->state == TRACK_OPENING) {
        take_offer(track, message);
    } else if (track->state == TRACK_OPENING) {
        track->attempt.they_confirmed = true;
        come_up_if_confirmed(track);
    }
    if (is_kept_up)
        upkeep_hear(link);
}
