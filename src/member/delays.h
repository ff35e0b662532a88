/* Whom the calls that are blocked wait for, and for how long. */
#ifndef CONVOY_MEMBER_DELAYS_H
#define CONVOY_MEMBER_DELAYS_H

#include "base/list.h"
#include "member/activity.h"

/* What a call waits for: requests, of which some may be NULL or have ended; or a commit. */
struct interest {
    convoy_request *const *requests;
    size_t count;
    bool needs_all;
    convoy_group *commit;
};

/* A wait that has lasted long enough to read the clock. Shorter ones cost nothing here. */
struct delay {
    const struct interest *interest; /* or NULL */
    int64_t since;                   /* 0 until it is first noted; the rest is unset till then */
    struct list node;
    int64_t charged; /* up to when */
    convoy_id peer;  /* for whom it has waited since then, or CONVOY_ANY_PEER */
    uint64_t space;  /* of the messages of that wait's group, or 0 */
};

void delay_note(convoy_member *member, struct delay *delay, int64_t now);
void delay_end(convoy_member *member, struct delay *delay); /* for one that was noted */

/* What holds an operation up. */
struct hindrance {
    struct operation operation;
    convoy_id peer;  /* or CONVOY_ANY_PEER */
    bool needs_call; /* the peer has yet to make its call, as opposed to data being on its way */
};

/* Finds the first from *cursor on, which starts at 0, and moves past it. False if there is none. */
bool interest_next(const struct interest *interest, size_t *cursor, struct hindrance *hindrance);

#endif
