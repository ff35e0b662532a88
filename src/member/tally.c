/* What a member has done with its peers and groups, in numbers. */
#include "member/tally.h"

#include "member/groups.h"

#include <stdlib.h>

void tally_collective(struct tally *tally, const struct collective *collective)
{
    tally->collectives++;
    for (size_t i = 0; i < collective->tensor_count; i++) {
        tally->bytes_sent += collective->inputs ? collective->inputs[i].size : 0;
        tally->bytes_received += collective->outputs ? collective->outputs[i].size : 0;
    }
}

void tally_reset(struct tally *tally)
{
    free(tally->waited_for);
    *tally = (struct tally){0};
}

convoy_counters counters_of_peer(const struct peer *peer)
{
    struct link_traffic traffic = link_traffic(&peer->link);
    return (convoy_counters){.messages_sent = peer->mailbox.out.opened,
                             .messages_received = peer->mailbox.in.opened,
                             .bytes_sent = traffic.sent,
                             .bytes_received = traffic.received,
                             .waited_ns = peer->waited};
}

convoy_counters counters_of_group(const convoy_group *group)
{
    return (convoy_counters){.messages_sent = group->core.messages.sent,
                             .messages_received = group->core.messages.received,
                             .collectives = group->tally.collectives,
                             .bytes_sent = group->tally.bytes_sent,
                             .bytes_received = group->tally.bytes_received,
                             .waited_ns = group->tally.waited};
}

/* In a tree or a ring, most ranks wait for a neighbour that is only waiting itself. So the time for
 * which a rank was awaited counts the less, the longer it has waited. */
int tally_name_straggler(const int64_t *awaited, const int64_t *waited, int size, int64_t *lag)
{
    double longest = 0, total = 0, most_blame = 0;
    int straggler = CONVOY_NO_RANK;
    for (int rank = 0; rank < size; rank++) {
        longest = MAX(longest, (double)waited[rank]);
        total += (double)waited[rank];
    }
    *lag = 0;
    for (int rank = 0; rank < size && size > 1; rank++) {
        double own = (double)waited[rank], others = (total - own) / (size - 1);
        double blame = (double)awaited[rank] * (longest - own);
        if (blame > most_blame && others > own) {
            most_blame = blame;
            straggler = rank;
            *lag = (int64_t)(others - own);
        }
    }
    return straggler;
}
