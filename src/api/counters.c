/* Counters, and the straggler that they name. */
#include "api/entry.h"

#include <stdlib.h>

convoy_status convoy_peer_counters(convoy_member *member, convoy_id peer, convoy_counters *counters)
{
    convoy_status status = counters ? enter_member(member) : fail_null("counters");
    if (status != CONVOY_OK)
        return status;
    struct peer *found;
    if ((status = check_peer(member, peer, "peer", &found)) == CONVOY_OK)
        *counters = counters_of_peer(found);
    return exit_member(member, status);
}

convoy_status convoy_group_counters(convoy_group *group, convoy_counters *counters)
{
    convoy_status status = counters ? enter_group(group) : fail_null("counters");
    if (status != CONVOY_OK)
        return status;
    *counters = counters_of_group(group);
    return exit_member(group->member, CONVOY_OK);
}

static convoy_status find_straggler(convoy_group *group, int *rank, int64_t *lag_ns)
{
    const struct tally *tally = &group->tally;
    convoy_status status = check_in_group(group);
    if (status != CONVOY_OK)
        return status;
    int size = group->core.exchange.size;
    int64_t *awaited = calloc((size_t)size, 2 * sizeof *awaited);
    if (!awaited)
        return refuse_collective(group, fail_memory());
    int64_t *waited = awaited + size;
    if (tally->waited_for)
        memcpy(awaited, tally->waited_for, (size_t)size * sizeof *awaited);
    waited[group->core.exchange.rank] = tally->waited;
    status = run_internal_collective(group, COLLECTIVE_STRAGGLER, (uint64_t *)awaited,
                                     2 * (int64_t)size);
    if (status == CONVOY_OK)
        *rank = tally_name_straggler(awaited, waited, size, lag_ns);
    free(awaited);
    return status;
}

convoy_status convoy_straggler(convoy_group *group, int *rank, int64_t *lag_ns)
{
    if (!rank || !lag_ns)
        return convoy_refuse(group, fail_null(rank ? "lag_ns" : "rank"));
    *rank = CONVOY_NO_RANK;
    *lag_ns = 0;
    convoy_status status = enter_group(group);
    if (status != CONVOY_OK)
        return status;
    convoy_member *member = group->member;
    return exit_member(member, find_straggler(group, rank, lag_ns));
}
