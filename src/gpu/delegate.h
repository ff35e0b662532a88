/* Hands whole collectives to NCCL, if the setting asks for that and all ranks vote for it.
 *
 * The vote has shown that the ranks agree, which NCCL does not check. A kernel that is aborted lets
 * its peers end with garbage, so a result counts only after a second vote. While NCCL runs, the
 * loss of any rank fails the collective, and that revokes the communicator. */
#ifndef CONVOY_GPU_DELEGATE_H
#define CONVOY_GPU_DELEGATE_H

#include "coll/collective.h"
#include "gpu/communicator.h"
#include "gpu/work.h"

/* One collective's use of a delegate. */
struct delegation {
    struct work *work;
    uint64_t space;
    struct delegate *delegate; /* NULL unless it has begun and not ended */
    enum delegation_phase {
        DELEGATION_NEW,
        DELEGATION_MEETING, /* a vote spreads NCCL's id */
        DELEGATION_OPENING,
        DELEGATION_ASKING, /* a vote says whether all have opened */
        DELEGATION_READY,
        DELEGATION_RUNNING,
        DELEGATION_CONFIRMING,
        DELEGATION_DECLINED,
    } phase;
    int64_t deadline, next_look;
    const char *error; /* NCCL's */
    struct {
        uint8_t flags;
        uint8_t id[NCCL_ID_SIZE];
        int32_t version, inverted; /* or-ed, these stay complements only if all are equal */
    } ballot;
};

/* Whether this rank is in favour. */
bool delegation_vote(struct delegation *delegation, const struct collective *collective,
                     const struct exchange *exchange);

/* After the vote. */
bool delegation_is_chosen(struct delegation *delegation, const struct collective *collective);

/* As an executor's. If NCCL cannot serve the group, all ranks find it no longer chosen. */
enum collective_state delegation_advance(struct delegation *delegation,
                                         struct collective *collective, struct exchange *exchange,
                                         bool streams_passed);

void delegation_abandon(struct delegation *delegation);

/* For one that is abandoned: whether NCCL is through with the tensors. */
bool delegation_has_ended(struct delegation *delegation);
void delegation_await_end(struct delegation *delegation);

#endif
