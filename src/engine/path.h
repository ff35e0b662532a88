/* Finding a link to a peer, and knowing that it carries bytes. */
#ifndef CONVOY_ENGINE_PATH_H
#define CONVOY_ENGINE_PATH_H

#include "control/ways.h"
#include "engine/member.h"

enum { PROBES = 2 };

/* The search for a path: see path.c. */
struct negotiation {
    struct list node;
    bool wanted;    /* by this member's own calls */
    bool searching; /* attempts are under way, or have ended in a link */
    bool spent;     /* this end has no attempt left, and waits to hear the same of the other */
    bool failed;    /* the last search found nothing, but nobody needed the link */
    bool ended;     /* no link will open again */
    bool mpi_tried, shuns_mpi;
    unsigned outlook; /* what this end said when it was spent */
    char failures[512];

    /* The round of attempts under way. */
    bool is_first_round, met_silence;
    int64_t searched, searched_before; /* time that probes have waited: in all, in earlier rounds */

    /* The attempt under way, on peer.path. */
    unsigned turn;
    char device[DEVICE_LIST_SIZE];
    bool repeats;      /* this end has no further device, and offers its last one again, or none */
    struct ip address; /* of this end, for tcp between hosts; else its size is 0 */
    enum caveat caveat, their_caveat;
    struct link *link;
    bool connected, they_ticked, they_confirmed;
    int probes_sent, probes_heard, probes_they_heard;
    int64_t waited, unheard, excused; /* see probe.c */
};

/* ---- path.c ---- */

/* The job needs a link to this peer. Begins to look for one, unless that has been done. */
void path_open(struct peer *peer);

/* The same for somebody else. Unless the job comes to need the link, its failure is no fault. */
void path_seek(struct peer *peer);

/* Asks the peer to call path_seek, if it can reach this member. */
void path_knock(struct peer *peer);

/* Asks the peer to show that it is connected and polling, which sets `they_ticked`. */
void path_ask(struct peer *peer);

void path_receive(struct peer *peer, struct reader message);
bool path_poll(struct peer *peer);
void path_tend(struct peer *peer);

/* Gives up an open link. If the peer turns out to live, it is unreachable for this reason. */
void path_break(struct peer *peer, const char *reason);

void path_close(struct peer *peer);

/* ---- report.c ---- */

enum { FINDING_SIZE = 512 };

/* Names the attempt under way, followed by ": REASON". */
void path_word_finding(const struct peer *peer, const char *reason, char finding[FINDING_SIZE]);

/* Adds a finding of either end to `failures`, and the caveats of the attempt under way. */
void path_note_failure(struct peer *peer, const char *finding, bool theirs);

void path_log_choice(const struct peer *peer);
void path_set_unreachable(struct peer *peer);

/* Of an open link. `info` is zeroed. */
void path_describe(const struct peer *peer, convoy_path_info *info);

/* Opens the path if need be, and waits for the outcome. `info` is zeroed. */
convoy_status path_report(struct peer *peer, convoy_path_info *info);

/* ---- route.c ---- */

/* How many attempts this pair makes on a path. */
unsigned route_turns(const struct peer *peer, enum path path);

/* Chooses the device for the attempt under way. NULL, with the reason as the last error. */
struct transport *route_transport(struct peer *peer);

/* Why the paths before the peer's present one are not in use. */
void route_explain(const struct peer *peer, char *text, size_t size);

void route_tend(convoy_member *member);
void route_destroy(convoy_member *member);

/* ---- probe.c ---- */

/* These return whether a probe went or came. */
bool probe_send(struct negotiation *negotiation);
bool probe_hear(struct negotiation *negotiation);

/* Whether a transport has been able to move frames since the last tick. */
static inline bool probe_is_attended(const struct transport *transport)
{
    return !transport->confined || transport->attended;
}

/* Call on each tick of an attempt. True once the peer's probes have had their time. */
bool probe_is_overdue(struct peer *peer);

const char *probe_diagnosis(const struct negotiation *negotiation);

/* Call on each tick for a peer that something waits for. May break the link. */
void probe_open_link(struct peer *peer);

#endif
