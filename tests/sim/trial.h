/* One collective, run on symbols in place of data. */
#ifndef CONVOY_SIM_TRIAL_H
#define CONVOY_SIM_TRIAL_H

#include "coll/schedule.h"

struct trial {
    enum pattern pattern;
    convoy_dtype dtype;
    int size, root;
    const uint64_t *hosts; /* by rank */
    int64_t count;         /* of the tensor, or of a part */
    bool uneven;           /* parts have from none to twice that count */
    int depth;             /* as in struct task; where ranks may differ, they have up to this */
    bool in_pieces;        /* no link holds anything, but each rank its backlog */
};

/* Of the member for which each is greatest. */
struct costs {
    const char *algorithm;
    int64_t rounds; /* frames in the longest chain in which each waits for the last */
    uint64_t bytes_sent, bytes_off_host; /* the second is of a whole host */
    int links;
    bool needs_scratch;
    uint64_t order; /* a hash of the order in which each element of each output was summed */
};

/* Ends the process unless every send meets its receive, no rank is left waiting, each element of
 * each output is written once with each contribution counted once, and all ranks heard from all. */
struct costs trial_run(const struct trial *wanted);

const char *pattern_name(enum pattern pattern);

#endif
