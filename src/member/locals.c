/* This member's place among those that share its host. */
#include "member/peer.h"

#include "topo/topo.h"

#include <stdlib.h>

static bool is_local(const convoy_member *member, const struct peer *peer)
{
    return peer->known && peer->standing == STANDING_LIVE &&
           peer->card.kernel == member->card.kernel;
}

static int compare_peers(const void *left, const void *right)
{
    convoy_id a = (*(const struct peer *const *)left)->id,
              b = (*(const struct peer *const *)right)->id;
    return (a > b) - (a < b);
}

/* Returns the array behind `locals`, to be freed; NULL if memory ran out. */
static cpu_set_t *list_locals(const convoy_member *member, struct locals *locals)
{
    const struct peer **peers = calloc(member->peers.by_id.count, sizeof(struct peer *));
    size_t count = 0;
    list_each (struct peer, peer, &member->peers.all, node)
        if (peers && is_local(member, peer))
            peers[count++] = peer;
    cpu_set_t *processors = count ? calloc(count, sizeof *processors) : NULL;
    *locals = (struct locals){.processors = processors, .count = (int)count};
    if (processors)
        qsort((void *)peers, count, sizeof(struct peer *), compare_peers);
    for (size_t i = 0; processors && i < count; i++) {
        processors[i] = peers[i]->card.processors;
        locals->own = peers[i] == member->peers.self ? (int)i : locals->own;
    }
    free((void *)peers);
    return processors;
}

void locals_review(convoy_member *member)
{
    struct locals locals;
    cpu_set_t *processors = list_locals(member, &locals);
    if (processors)
        member->waiting.crowded = topo_is_oversubscribed(&locals, member->quota);
    member->peers.locals_changed = false;
    free(processors);
}

/* Without memory for the list, it chooses as if it were alone. */
void locals_rank_ports(convoy_member *member)
{
    struct locals locals, alone = {&member->card.processors, 1, 0};
    cpu_set_t *processors = list_locals(member, &locals);
    topo_rank_ports(NULL, processors ? &locals : &alone, &member->plan, &member->ranking);
    free(processors);
}

convoy_status locals_place(convoy_member *member, convoy_placement *placement)
{
    struct locals locals;
    cpu_set_t *processors = list_locals(member, &locals);
    member_unlock(member);
    if (!processors)
        return fail_memory();
    placement->local_rank = locals.own;
    placement->local_size = locals.count;
    placement->oversubscribed = topo_is_oversubscribed(&locals, member->quota);
    convoy_status status = topo_place(NULL, &locals, &member->plan, placement);
    free(processors);
    return status;
}
