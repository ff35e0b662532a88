/* Keeps an open link on the best tracks that work: gives up those that stop, opens others, and
 * returns to the better ones.
 *
 * A rail's sender is its judge, since it alone knows what is overdue. Silence counts against a rail
 * only once the peer has shown in some other way that it is polling. So none is blamed for an
 * outage of the whole network, or for a process that is stopped or dead. */
#include "link/internal.h"

/* TCP has then tried three times. */
#define PATIENCE (700 * MILLISECOND)
#define MOST_PATIENCE (4 * SECOND) /* with a slow rail */
#define WITNESS_TIME (4 * TEND_INTERVAL)
#define ASK_AFTER (3 * TEND_INTERVAL)
#define ANSWER_LIFE (5 * TEND_INTERVAL)

/* Beyond `peer_timeout`: for the attempt that was under way when a path came back, and one more. */
#define STRANDED_MARGIN (3 * SECOND)

/* With no track up: between the attempts on one path, and between those on one track. */
#define STAGGER (250 * MILLISECOND)
#define HURRIED_RETRY (100 * MILLISECOND)

/* A track that is lost sooner than this after it came up is flapping. */
#define STEADY_TIME (60 * SECOND)
enum { MOST_FLAPS = 6 };

#define RESERVE_TIME (10 * SECOND)

/* A link that has sent less has no use for a second rail. */
#define WIDE_BYTES MIB

#define STOPPED "it has stopped carrying data (a cable, a route or a firewall?)"

/* ---- Tracks come and go ---- */

void upkeep_note_loss(struct track *track, bool is_fault)
{
    track->link->upkeep.has_answered = false;
    track->held_off = 0;
    if (!is_fault || track->state == TRACK_SILENT)
        return;
    track->flaps =
        track->losses++ > 0 && track->age < STEADY_TIME ? MIN(track->flaps + 1, MOST_FLAPS) : 0;
    track->held_off = SECOND << track->flaps;
    track->went_silent = track->flow.silence >= PATIENCE;
    track->loss_is_untold = true;
}

void upkeep_excuse(struct track *track)
{
    if (!track->loss_is_untold)
        return;
    track->loss_is_untold = false;
    track->flaps -= track->flaps > 0;
    track->losses--;
    track->held_off = 0;
    track->remark[0] = '\0';
}

void upkeep_lose(struct track *track, const char *reason)
{
    if (!track->link->rail) {
        track_close(track);
        return;
    }
    track_fail(track, reason);
    track_ask(track);
}

/* Only once it is clear that the peer lives, and that the link goes on. */
static void tell_losses(struct link *link)
{
    const struct track *lead = link->stream->lead;
    each_track (track, link) {
        if (!track->loss_is_untold || !link->upkeep.has_answered || !lead || track_is_doubted(lead))
            continue;
        report_loss(track);
        track->loss_is_untold = false;
        if (track->state == TRACK_UP)
            track->remark[0] = '\0';
        report_gather_failures(link, false);
    }
}

void upkeep_welcome(struct track *track, bool is_first)
{
    struct stream *stream = track->link->stream;
    struct rail *rail = track->rail;
    track->age = 0;
    track->tries = 0;
    track->went_silent = false;
    track->flow.can_read = rail->network->can_read && rail->network->can_read(rail);
    if (!track->loss_is_untold)
        track->remark[0] = '\0';
    stripe_review(stream);
    if (!is_first) {
        report_arrival(track);
        report_gather_failures(track->link, false);
    }
    track->has_worked = true;
    stream->has_failed_track |= rail->error != NULL;
    track->flow.owes_news = true;
    stripe_send_ping(track, 0);
    stream_wake(stream);
}

/* ---- Which track to try ---- */

static int64_t retry_time(const struct track *track)
{
    if (track->has_worked)
        return track->tries == 0 ? track->held_off : SECOND << MIN(track->tries, 3);
    /* Each try of a port stops the member for as long as UCX takes to start. */
    return track->path == PATH_RDMA && track->is_spare ? NEVER : 8 * SECOND << MIN(track->tries, 6);
}

/* `track` is NULL if it has never been tried. */
static bool is_due(const struct link *link, const struct track *track, enum path path,
                   unsigned turn)
{
    const struct stream *stream = link->stream;
    if (track && (track->state != TRACK_DOWN || path == PATH_MPI))
        return false;
    if (!stream->lead)
        return !track || (track->has_worked && track->tries == 0) ||
               (outflow_is_waiting(stream) && track->age >= HURRIED_RETRY);
    bool is_spare = track ? track->is_spare : route_is_spare(link, path, turn);
    unsigned rank = 2 * path + is_spare, lead_rank = track_rank(stream->lead);
    bool widens = link->bytes_sent >= WIDE_BYTES && !(path == PATH_RDMA && is_spare);
    return (rank < lead_rank || (rank == lead_rank && (widens || (track && track->has_worked)))) &&
           (!track || track->age >= retry_time(track));
}

static bool is_trying(const struct link *link, enum path path)
{
    each_track (track, link)
        if (track->path == path && track->state == TRACK_OPENING &&
            (link->stream->lead || track->age < STAGGER))
            return true;
    return false;
}

/* Of the best path that has a track due, the one that has failed least. */
static void try_a_track(struct link *link)
{
    for (enum path path = PATH_SHM + 1; path < PATH_COUNT; path++) {
        unsigned least = UINT_MAX, choice = 0;
        for (unsigned turn = 0; turn < link->turns[path] && !is_trying(link, path); turn++) {
            const struct track *track = track_find(link, path, turn);
            unsigned failures = track ? 2 * track->tries + track->went_silent : 0;
            if (failures < least && is_due(link, track, path, turn)) {
                least = failures;
                choice = turn;
            }
        }
        struct track *track = least < UINT_MAX ? track_get(link, path, choice) : NULL;
        /* A track that has only just ended is the likeliest to work, and gets a tick to itself. */
        if (track && track_attempt(track) && track->has_worked && least == 0)
            return;
    }
}

void upkeep_hear(struct link *link)
{
    if (!link->rail)
        return;
    bool is_first_word = !link->upkeep.has_answered;
    link->upkeep.has_answered = true;
    link->upkeep.unanswered = 0;
    if (is_first_word && !link->stream->lead)
        try_a_track(link);
}

/* ---- Watching ---- */

static int64_t patience_with(const struct flow *flow)
{
    const size_t batch = BATCH_MAX;
    double batch_time = flow->speed > 0 ? MIN((double)batch / flow->speed, (double)SECOND) : 0;
    return MIN(PATIENCE + 2 * (int64_t)batch_time, MOST_PATIENCE) + 4 * flow->round_trip;
}

static bool is_moving(struct track *track)
{
    struct rail *rail = track->rail;
    uint64_t before = track->flow.traffic;
    if (rail->network->count_traffic)
        track->flow.traffic = rail->network->count_traffic(rail);
    return track->flow.traffic != before;
}

static void silence_track(struct track *track)
{
    char finding[FINDING_SIZE];
    report_own_failure(track, STOPPED, finding);
    upkeep_note_loss(track, true);
    track->state = TRACK_SILENT;
    track->age = 0;
    outflow_recall(track->link->stream, track);
    stripe_review(track->link->stream);
}

/* Returns whether the peer is to be asked. */
static bool watch(struct track *track, bool was_ticked)
{
    struct link *link = track->link;
    struct flow *flow = &track->flow;
    if (flow->sent == flow->acknowledged) {
        /* The news that it waits for may have been lost on this rail. */
        if (flow->is_used && link->upkeep.stalled >= ASK_AFTER)
            stripe_send_ping(track, 0);
        return false;
    }
    if (!probe_is_attended(track->transport))
        return false;
    bool was_doubted = track_is_doubted(track);
    flow->silence += TEND_INTERVAL;
    if (flow->silence >= ASK_AFTER - TEND_INTERVAL && is_moving(track)) {
        flow->silence = ASK_AFTER - TEND_INTERVAL;
        flow->witnessed = 0;
    }
    if (flow->silence < ASK_AFTER)
        return false;
    /* A peer that polls one network may not be polling MPI. */
    if (was_ticked || (link->upkeep.was_heard && track->path != PATH_MPI))
        flow->witnessed += TEND_INTERVAL;
    if (!was_doubted && track_is_doubted(track) && link->stream->width > 1 && !flow->can_read)
        outflow_recall(link->stream, track);
    if (flow->silence < patience_with(flow) || flow->witnessed < WITNESS_TIME)
        return true;
    if (track->path == PATH_MPI)
        silence_track(track);
    else
        track_fail(track, STOPPED);
    return true;
}

/* Returns the same. */
static bool tend_track(struct track *track)
{
    const struct stream *stream = track->link->stream;
    track->age += TEND_INTERVAL;
    if (track->state == TRACK_OPENING) {
        if (probe_is_overdue(track))
            track_fail(track, probe_diagnosis(&track->attempt));
        return false;
    }
    bool was_ticked = track->they_ticked;
    track->they_ticked = false;
    if (track->state == TRACK_SILENT && track->flow.sent == track->flow.acknowledged &&
        (track->age >= track->held_off || !stream->lead)) {
        track->state = TRACK_UP;
        upkeep_welcome(track, false);
    }
    if (track->state != TRACK_UP)
        return track->loss_is_untold && (stream->lead || outflow_is_waiting(stream));
    track->reserved_for = track->flow.is_used ? 0 : track->reserved_for + TEND_INTERVAL;
    if (track->reserved_for < RESERVE_TIME || track->path == PATH_MPI)
        return watch(track, was_ticked);
    track_fail(track, NO_FAULT);
    return false;
}

bool upkeep_poll(struct link *link)
{
    bool moved = false;
    each_track (track, link)
        if (track->state == TRACK_OPENING)
            moved |= track_poll(track);
    return moved;
}

void upkeep_tend(struct link *link)
{
    struct stream *stream = link->stream;
    struct upkeep *upkeep = &link->upkeep;
    bool is_waiting = outflow_is_waiting(stream), is_answering = upkeep->unanswered < ANSWER_LIFE;
    bool may_ask = is_answering || upkeep->unanswered % ANSWER_LIFE == 0, has_asked = false;
    upkeep->stalled = is_waiting ? upkeep->stalled + TEND_INTERVAL : 0;
    upkeep->unanswered += TEND_INTERVAL;
    each_track (track, link) {
        if (tend_track(track) && may_ask) {
            track_ask(track);
            has_asked = true;
        }
    }
    stream_tend(stream);
    tell_losses(link);
    bool is_in_use = stream->quiet_ticks < SECOND / TEND_INTERVAL && !link->links->leaving;
    upkeep->was_heard = false;
    if (stream->lead ? is_in_use && !track_is_doubted(stream->lead)
                     : is_answering && upkeep->has_answered)
        try_a_track(link);
    if (!is_waiting || (stream->lead && !track_is_doubted(stream->lead)))
        return;
    if (link->track->transport && !probe_is_attended(link->track->transport))
        return;
    if (!has_asked && may_ask)
        track_ask(link->track);
    upkeep->stranded += is_answering && upkeep->has_answered ? TEND_INTERVAL : 0;
    if (upkeep->stranded > host_of(link)->settings->peer_timeout + STRANDED_MARGIN)
        link_break(link, STOPPED);
}
