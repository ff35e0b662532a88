/* Keeps the address file current. */
#ifndef CONVOY_MEMBER_KEEPER_H
#define CONVOY_MEMBER_KEEPER_H

#include "base/standing.h"

#include <convoy.h>

struct keeper {
    bool stale, may_write;
    int64_t doubt_since;
    size_t doubts;
    int64_t retry_at, pause; /* after a write that failed; else 0 */
    bool has_lock;
    int lock; /* on the file that it wrote last */
};

void keeper_note_change(convoy_member *member, enum standing standing);

/* A commit of the world has ended with this member in it, so it is on the side that goes on. */
void keeper_note_quorum(convoy_member *member);

/* Call on each tick. */
void keeper_tend(struct keeper *keeper, int64_t now);

/* Once the progress thread has stopped. */
void keeper_end(struct keeper *keeper);

/* Rewrites the address file if it is stale and this member's to write. Without the lock. */
void keeper_refresh(convoy_member *member);

/* Writes a first file that lists this member alone. Without the lock. */
convoy_status keeper_begin(convoy_member *member);

#endif
