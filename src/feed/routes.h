/* Decides from where each subscriber of a feed pulls which version. It does no I/O.
 *
 * A subscriber takes what its host has, if that is newer than its own. Otherwise it pulls the
 * version of the present *round* from the host that sends least, which makes a chain. The next
 * round starts with the newest version when all have this one, so the publisher's card carries one
 * version at a time, once. The silent are left out, and the slow and the late hang on the side. */
#ifndef CONVOY_FEED_ROUTES_H
#define CONVOY_FEED_ROUTES_H

#include "feed/internal.h"

/* The publisher, or a subscriber. */
struct party {
    struct end end;
    uint64_t machine, host;
    int64_t heard;
    uint64_t has; /* the number of its newest whole version, or 0 */

    /* Its order. */
    struct party *source; /* NULL if it has none */
    uint64_t target, serial, size;
    uint64_t first_bytes, bytes; /* it had when ordered; it has now */
    int64_t ordered_at;

    uint64_t round;    /* the last that it has held open */
    convoy_id avoids;  /* a source that has failed it */
    double rate;       /* in bytes a nanosecond, of its latest transfer between hosts */
    bool is_held_back; /* that was by its own link, and not by its source */

    /* Of one pass. The first party of a host has the host's. */
    size_t first, after;
    int readers, side_readers;
    bool is_slow;
};

struct routes {
    struct party **parties; /* by machine and host */
    size_t count;
    struct table by_end;
    struct party *publisher;
    uint64_t round, round_size, rounds, serials;
    size_t host_count;

    /* Its owner sets these. The size is that of one of the publisher's snapshots, or 0. */
    uint64_t (*size_of)(struct routes *routes, uint64_t number);
    void (*order)(struct routes *routes, const struct party *party);
};

/* The first to be added is the publisher. NULL if memory ran out. */
struct party *routes_add(struct routes *routes, struct end end, const convoy_member_info *info);
struct party *routes_find(const struct routes *routes, struct end end);

/* `has` is 0 for another publisher's version. Returns whether to plan now. */
bool routes_take_report(struct party *party, const struct note *report, uint64_t has, int64_t now);

/* Gives the orders that are due, and forgets those that have long been silent. */
void routes_plan(struct routes *routes, int64_t now);

void routes_destroy(struct routes *routes);

#endif
