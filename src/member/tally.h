/* What a member has done with its peers and groups, in numbers. */
#ifndef CONVOY_MEMBER_TALLY_H
#define CONVOY_MEMBER_TALLY_H

#include "coll/collective.h"

struct peer;

/* Of one group, since its membership last changed. */
struct tally {
    uint64_t collectives, bytes_sent, bytes_received;
    int64_t waited;      /* see delays.c */
    int64_t *waited_for; /* by rank; allocated on first need */
};

void tally_collective(struct tally *tally, const struct collective *collective);
void tally_reset(struct tally *tally);

convoy_counters counters_of_peer(const struct peer *peer);
convoy_counters counters_of_group(const convoy_group *group);

/* As convoy_straggler, from how long the others have waited for each rank, and each rank itself. */
int tally_name_straggler(const int64_t *awaited, const int64_t *waited, int size, int64_t *lag);

#endif
