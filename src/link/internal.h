/* What the files of this folder share. */
#ifndef CONVOY_LINK_INTERNAL_H
#define CONVOY_LINK_INTERNAL_H

#include "link/link.h"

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

/* Its own, or that of an attempt. */
void link_close_rail(struct link *link, struct rail **rail);

/* ---- search.c ---- */

/* Asks the peer to show that it is connected and polling, which sets `they_ticked`. */
void search_ask(struct link *link);

bool search_poll(struct link *link);
void search_tend(struct link *link);

/* ---- route.c ---- */

/* How many attempts this pair makes on a path. */
unsigned route_turns(const struct link *link, enum path path);

/* Chooses the device for the attempt under way. NULL, with the reason as the last error. */
struct transport *route_transport(struct link *link);

/* Why the paths before the link's present one are not in use. */
void route_explain(const struct link *link, char *text, size_t size);

void route_tend(struct links *links);
void route_destroy(struct links *links);

/* ---- probe.c ---- */

/* These return whether a probe went or came. */
bool probe_send(struct search *search);
bool probe_hear(struct search *search);

/* Whether a transport has been able to move frames since the last tick. */
static inline bool probe_is_attended(const struct transport *transport)
{
    return !transport->confined || transport->attended;
}

/* Call on each tick of an attempt. True once the peer's probes have had their time. */
bool probe_is_overdue(struct link *link);

const char *probe_diagnosis(const struct search *search);

/* ---- report.c ---- */

enum { FINDING_SIZE = 512 };

/* Names the attempt under way, followed by ": REASON". */
void report_word_finding(const struct link *link, const char *reason, char finding[FINDING_SIZE]);

/* Adds a finding of either end to `failures`, and the caveats of the attempt under way. */
void report_note_failure(struct link *link, const char *finding, bool theirs);

void report_choice(const struct link *link);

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
