/* Finding a link to a peer, and knowing that it carries bytes. */
#ifndef CONVOY_ENGINE_PATH_H
#define CONVOY_ENGINE_PATH_H

#include "engine/member.h"

enum { PROBES = 2 };

/* The search for a path: see path.c. */
struct negotiation {
    struct list node;
    bool wanted;
    bool ended; /* no link will open again */
    char failures[512];

    /* The attempt under way, on peer.path. */
    unsigned turn;
    char device[DEVICE_LIST_SIZE];
    bool repeats; /* this end has no further device, and offers its last one again */
    struct link *link;
    bool connected, they_ticked, they_confirmed;
    int probes_sent, probes_heard, probes_they_heard;
    int64_t waited;
};

/* ---- path.c ---- */

/* Begins to look for a link, unless that has been done. */
void path_open(struct peer *peer);

void path_receive(struct peer *peer, struct reader message);
bool path_poll(struct peer *peer);
void path_tend(struct peer *peer);

/* Gives up an open link. If the peer turns out to live, it is unreachable for this reason. */
void path_break(struct peer *peer, const char *reason);

void path_close(struct peer *peer);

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

int64_t probe_patience(const struct peer *peer);
const char *probe_diagnosis(const struct negotiation *negotiation);

/* Call on each tick for a peer that something waits for. May break the link. */
void probe_open_link(struct peer *peer);

#endif
