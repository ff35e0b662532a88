/* What the tcp and rdma paths share: an active message of UCX names its rail by a token. */
#ifndef CONVOY_UCX_GLUE_RAILS_H
#define CONVOY_UCX_GLUE_RAILS_H

#include "context.h"

#include "base/clock.h"

/* The open ones of a transport. Zeros are none. */
struct rails {
    struct table by_token;
    uint64_t made;
};

/* Returns its token, or 0 if memory ran out. */
static inline uint64_t rails_add(struct rails *rails, struct rail *rail)
{
    uint64_t token = hash_mix(++rails->made, (uint64_t)clock_now()) | 1;
    return table_put(&rails->by_token, token, rail) ? token : 0;
}

/* A batch for a rail that has closed is dropped. */
static inline void rails_deliver(const struct rails *rails, uint64_t token, const char *bytes,
                                 size_t size)
{
    const struct rail *rail = table_get(&rails->by_token, token);
    if (rail)
        rail->user->arrive(rail->user, bytes, size);
}

#endif
