/* What a member is doing and what it did last, for others that wait for it and for observers. */
#ifndef CONVOY_MEMBER_ACTIVITY_H
#define CONVOY_MEMBER_ACTIVITY_H

#include "wire/frame.h"

#include <convoy.h>

struct peer;

enum request_kind {
    REQUEST_SEND,
    REQUEST_RECEIVE,
    REQUEST_PROBE,
    REQUEST_FIND,
    REQUEST_COLLECTIVE
};

/* Enough to put an operation into words. The last one keeps its group and peer from being freed. */
struct operation {
    enum request_kind kind;
    const convoy_group *group;
    union {
        struct frame signature; /* of a collective */
        struct {
            const struct peer *peer;
            convoy_tag tag;
        };
    };
};

struct activity {
    struct operation last; /* to have ended */
    uint64_t ended;
    /* Operations read no clock. The progress thread sees that the count has moved. */
    uint64_t seen;
    int64_t seen_at;
};

/* Returns where to describe the operation that has ended. */
static inline struct operation *activity_note(struct activity *activity)
{
    activity->ended++;
    return &activity->last;
}

void activity_tend(struct activity *activity, int64_t now);

/* Such as `recv(from member 3, tag 7) in group "world"`. */
void operation_describe(const struct operation *operation, char *text, size_t size);

/* For a member that is traced. The second does nothing unless the thread is in a call. */
void activity_begin_call(convoy_member *member, const char *call);
void activity_end_call(convoy_member *member);

/* Completes "rank 2 ...", as in `waits in recv(from member 3, tag 7), and last did barrier in group
 * "world" 61 s ago`. */
void activity_describe(const convoy_member *member, char *text, size_t size);

#endif
