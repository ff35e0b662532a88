/* What the files of this folder share. */
#ifndef CONVOY_LINK_INTERNAL_H
#define CONVOY_LINK_INTERNAL_H

#include "link/stream.h"

static inline const struct link_host *host_of(const struct link *link)
{
    return &link->links->host;
}

static inline int64_t now_of(const struct link *link)
{
    return host_of(link)->port->now(link->links);
}

/* ---- link.c ---- */

void link_note_change(struct link *link);

/* Call after a change in whether the link makes an attempt, sounds or measures. */
void link_review_activity(struct link *link);

void link_open(struct link *link, struct rail *rail);
void link_close(struct link *link);

/* Frees the tracks and the stream of a link that has closed. */
void link_release(struct link *link);

/* ---- track.c ---- */

/* The first byte of a control message of TOPIC_LINK. Then come a track's path, turn and generation.
 */
enum link_message {
    TRACK_OFFER,
    TRACK_ASK,
    TRACK_TICK, /* answers it: "I am connected, and polling" */
    TRACK_CONFIRM,
    TRACK_FAIL,
    SEARCH_GIVE_UP,
    SEARCH_KNOCK,
    LINK_MESSAGES
};

/* `track` may be NULL. Frees the body. */
void link_say(struct link *link, const struct track *track, enum link_message type,
              struct writer *body);

/* NULL if it has not been tried. */
struct track *track_find(const struct link *link, enum path path, unsigned turn);

/* Creates it if need be. NULL if memory ran out. */
struct track *track_get(struct link *link, enum path path, unsigned turn);

/* Begins the next generation's attempt. False if that has failed already, as the peer is told. */
bool track_attempt(struct track *track);

/* Ends its attempt or its rail, and tells the peer. With NO_FAULT, that is passed over in silence.
 */
void track_fail(struct track *track, const char *reason);

/* The same without a word. */
void track_close(struct track *track);

/* Asks the peer to show that it is connected and polling, which sets `they_ticked`. */
void track_ask(struct track *track);

/* For one that is opening. Returns whether anything happened. */
bool track_poll(struct track *track);

/* Takes a message that begins with TRACK_. */
void track_receive(struct link *link, enum link_message type, struct reader message);

/* ---- search.c: until the link is open ---- */

/* Begins, unless that has been done. */
void search_begin(struct link *link);

/* What has come of the present attempt. */
void search_go_on(struct link *link);
void search_succeed(struct link *link);

bool search_poll(struct link *link);
void search_tend(struct link *link);

/* ---- upkeep.c: from then on ---- */

/* Gives up a track's rail or attempt, and tells the peer. */
void upkeep_lose(struct track *track, const char *reason);

/* Call before a track that was up is closed, by either end. */
void upkeep_note_loss(struct track *track, bool is_fault);

/* The last loss turns out to have been no fault. */
void upkeep_excuse(struct track *track);

void upkeep_welcome(struct track *track, bool is_first);

/* The peer has spoken over the control plane. */
void upkeep_hear(struct link *link);

bool upkeep_poll(struct link *link);
void upkeep_tend(struct link *link);

/* ---- route.c ---- */

/* Counts the tracks that this pair has on each path. */
void route_count_turns(struct link *link);

/* As far as this end can tell. */
bool route_is_spare(const struct link *link, enum path path, unsigned turn);

/* Chooses the track's device. NULL, with the reason as the last error. */
struct transport *route_transport(struct track *track);

/* Why the paths before the link's present one are not in use. */
void route_explain(const struct link *link, char *text, size_t size);

void route_tend(struct links *links);
void route_destroy(struct links *links);

/* ---- probe.c ---- */

/* Sends probes, and on a rail of frames reads them. Returns whether one went or came. */
bool probe_exchange(struct track *track);

/* For one that has come over a network. */
void probe_take(struct track *track, const char *bytes, size_t size);

/* Whether a transport has been able to move frames since the last tick. */
static inline bool probe_is_attended(const struct transport *transport)
{
    return !transport->confined || transport->attended;
}

/* Call on each tick of an attempt. True once the peer's probes have had their time. */
bool probe_is_overdue(struct track *track);

const char *probe_diagnosis(const struct attempt *attempt);

/* ---- report.c ---- */

enum { FINDING_SIZE = 512 };

/* Keeps a finding of either end, and the caveats of the track's attempt. */
void report_note_failure(struct track *track, const char *finding, bool theirs);

/* Words this end's finding, the track's name followed by ": REASON", and keeps it. */
void report_own_failure(struct track *track, const char *reason, char finding[FINDING_SIZE]);

void report_choice(const struct link *link);

/* For an open link: the track was lost, and another or the same goes on; and one has come up. */
void report_loss(const struct track *track);
void report_arrival(const struct track *track);

/* Brings `failures` up to date with the tracks of an open link: those before its lead, or all. */
void report_gather_failures(struct link *link, bool all);

/* ---- bulk.c ---- */

bool bulk_take_frame(struct link *link, const struct frame *frame, const void *payload);
void bulk_forget(struct link *link);

/* ---- speed.c ---- */

void speed_take_ping(struct link *link, const struct frame *frame, const void *payload);
void speed_take_pong(struct link *link, const struct frame *frame);

/* These three are for a link that measures. */
bool speed_poll(struct link *link);
void speed_tend(struct link *link);
void speed_stop(struct link *link);

#endif
