/* A track is one of the ways in which two members could be joined: a path, and a device at each
 * end. It has a rail or not, and remembers how its rails have fared. */
#ifndef CONVOY_LINK_TRACK_H
#define CONVOY_LINK_TRACK_H

#include "link/link.h"

enum track_state {
    TRACK_DOWN,
    TRACK_OPENING,
    TRACK_UP,
    TRACK_SILENT, /* given up, but its rail stays, since MPI cannot make another */
};

enum { PROBES = 2, DEPARTURES = 16, REMARK_SIZE = 256 };

/* See track.c. */
struct attempt {
    uint32_t twins; /* earlier turns on this path in which this end offers the same device */
    enum caveat caveat, their_caveat;
    bool connected, has_confirmed, they_confirmed;
    int probes_sent, probes_heard, probes_they_heard;
    int64_t waited, unheard, excused; /* see probe.c */
};

/* What has crossed its present rail. See stripe.c, and struct batch_header for the counts. */
struct flow {
    bool is_used, can_read;
    uint32_t sent, acknowledged, unasked, lent_until;
    uint32_t arrived, told_taken;
    struct list reads;       /* batches that are yet to be confirmed */
    bool owes_news, answers; /* at the next flush; and to a batch that asked */

    uint32_t timed; /* one round trip at a time is */
    int64_t timed_at, round_trip;
    bool timed_asks;

    struct departure {
        uint32_t start;
        int64_t time;
    } departures[DEPARTURES]; /* of the latest large batches */
    unsigned departure_count;
    uint32_t asked_at, least_lag; /* by the clock of headers */
    uint32_t
        marked; /* what had been acknowledged at `marked_at`, since when the rail has been busy */
    int64_t marked_at, answered_at, sample_time, sampled_at;
    size_t sample_cost;
    unsigned ballasts; /* pings that have measured it since its last sample of real batches */
    bool is_weighed;   /* by one now */
    double speed;      /* bytes a nanosecond; 0 until measured */

    /* See upkeep.c. */
    int64_t silence, witnessed;
    uint64_t traffic;
};

struct track {
    struct rail_user user;
    struct list node;
    struct link *link;
    enum path path;
    unsigned turn;
    uint32_t generation; /* of its rails; the two ends count alike */
    enum track_state state;
    struct transport *transport;
    struct rail *rail;
    char device[PORT_NAME_SIZE];
    struct ip address; /* of this end, for tcp between hosts; else its size is 0 */
    bool is_spare;     /* among the tracks of its path, it is a second choice */
    bool they_ticked;
    struct attempt attempt;
    struct flow flow;

    /* See upkeep.c. */
    bool has_worked, went_silent, loss_is_untold;
    unsigned losses;
    unsigned tries, flaps; /* since it last worked; and losses in quick succession */
    int64_t age, held_off; /* in its present state; and how long it is to stay down */
    int64_t reserved_for;
    char remark[REMARK_SIZE]; /* why it is down */
};

/* Tracks of the lowest rank that works are used, and the others are in reserve. */
static inline unsigned track_rank(const struct track *track)
{
    return 2 * track->path + track->is_spare;
}

/* What it has been given is overdue, though not yet so long that it is given up. */
static inline bool track_is_doubted(const struct track *track)
{
    return track->flow.silence >= 4 * TEND_INTERVAL + 2 * track->flow.round_trip;
}

/* As a rail's error: it is closed for a reason of the protocol's own, and may open again at once.
 */
#define NO_FAULT ""

#define each_track(name, link) list_each (struct track, name, &(link)->tracks, node)

#endif
