/* Agrees with a peer on the best path that really carries bytes.
 *
 * Both ends try the tracks of route.c, one after another and in step. The link opens on the first
 * that comes up.
 *
 * A peer's death looks like a path's failure at first. So a peer counts as unreachable only once it
 * has itself given up, which proves that it lives. So does an outage of the network, and therefore
 * the two go round again until the attempts have met silence for longer than an outage may last. */
#include "link/internal.h"

#include "base/text.h"

#define KNOCK_PATIENCE (15 * SECOND)

/* What an end says as it gives up. Both ends decide by the union of the two. */
enum outlook { OUTLOOK_NEEDED = 1, OUTLOOK_MAY_PASS = 2, OUTLOOK_MPI_TRIED = 4 };

void link_end(struct link *link)
{
    link->search.ended = true;
    link->search.is_due = false;
    link->search.sounds_until = 0;
    link_close(link);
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
    if (link->rail && link->track)
        search->path = link->track->path;
    search->spent = true;
    search->outlook = (search->needed ? OUTLOOK_NEEDED : 0) |
                      (may_pass(link) ? OUTLOOK_MAY_PASS : 0) |
                      (search->mpi_tried ? OUTLOOK_MPI_TRIED : 0);
    link_close(link);
    struct writer body = {0};
    put_u8(&body, search->outlook);
    put_text(&body, search->failures);
    link_say(link, NULL, SEARCH_GIVE_UP, &body);
}

void link_break(struct link *link, const char *reason)
{
    char finding[FINDING_SIZE];
    if (link->track) {
        link->track->loss_is_untold = false;
        report_own_failure(link->track, reason, finding);
        report_gather_failures(link, true);
    }
    give_up(link);
}

/* Makes this attempt, or the first later one that there is and that gets as far. */
static void attempt_from(struct link *link, unsigned turn)
{
    for (enum path *path = &link->search.path; *path < PATH_COUNT; ++*path, turn = 0) {
        for (; turn < link->turns[*path]; turn++) {
            struct track *track = track_get(link, *path, turn);
            if (!track) {
                alarm_starve(host_of(link)->alarm);
                return;
            }
            link->track = track;
            if (track_attempt(track))
                return;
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
    search->path = 0;
    route_count_turns(link);
    attempt_from(link, 0);
}

void search_go_on(struct link *link)
{
    attempt_from(link, link->track->turn + 1);
}

void search_succeed(struct link *link)
{
    struct rail *rail = link->track->rail;
    link_open(link, rail->network ? &link->stream->rail : rail);
    report_choice(link);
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

void search_begin(struct link *link)
{
    bool begins = may_begin(link) && (link->known || link_is_loop(link));
    link->search.is_due = begins && link->links->is_progressing;
    if (link->search.is_due)
        link_review_activity(link);
    else if (begins && link_is_loop(link))
        open_loop(link);
    else if (begins)
        begin_round(link, true);
}

void link_need(struct link *link)
{
    link->search.needed = true;
    if (!link->known && !link_is_loop(link) && may_begin(link))
        host_of(link)->port->watch(link->links, link->id);
    search_begin(link);
}

void link_learn(struct link *link)
{
    link->known = true;
    if (link->search.needed)
        search_begin(link);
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
        search_begin(link);
    else if (reaches)
        link_say(link, NULL, SEARCH_KNOCK, &(struct writer){0});
}

void link_explore(struct link *link, int64_t deadline)
{
    link->search.failed = false;
    link->search.sounds_until = MAX(link->search.sounds_until, deadline);
    sound(link);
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
            search_begin(link);
    } else if (outlook & OUTLOOK_MAY_PASS) {
        if (may_begin(link))
            begin_round(link, false);
    } else {
        search->unreachable = true;
        link_end(link);
        link_note_change(link);
    }
}

bool link_message_closes(struct reader message)
{
    return get_u8(&message) == SEARCH_GIVE_UP;
}

void link_receive(struct link *link, struct reader message)
{
    enum link_message type = (enum link_message)get_enum(&message, LINK_MESSAGES);
    if (message.failed)
        return;
    if (type == SEARCH_GIVE_UP) {
        char reason[sizeof link->search.failures];
        unsigned outlook = get_u8(&message);
        get_text(&message, reason, sizeof reason);
        if (!message.failed)
            take_give_up(link, outlook, reason);
    } else if (type == SEARCH_KNOCK) {
        link->search.was_knocked = true;
        link_explore(link, now_of(link) + KNOCK_PATIENCE);
    } else {
        track_receive(link, type, message);
    }
}

bool search_poll(struct link *link)
{
    if (link->search.is_due) {
        search_begin(link);
        link_review_activity(link);
        return true;
    }
    return link->track && link->track->state == TRACK_OPENING && track_poll(link->track);
}

void search_tend(struct link *link)
{
    struct track *track = link->track;
    if (!track || track->state != TRACK_OPENING) {
        sound(link);
        return;
    }
    if (link->search.needed)
        host_of(link)->port->watch(link->links, link->id);
    if (!probe_is_overdue(track))
        return;
    link->search.met_silence = true;
    track_fail(track, probe_diagnosis(&track->attempt));
    search_go_on(link);
}
