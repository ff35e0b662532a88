/* Keeps the address file current. */
#ifndef CONVOY_ENGINE_KEEPER_H
#define CONVOY_ENGINE_KEEPER_H

#include "base/standing.h"

#include <convoy.h>

struct keeper {
    bool stale;
    int64_t doubt_since;
    size_t doubts;
};

void keeper_note_change(convoy_member *member, enum standing standing);

/* Rewrites the address file if it is stale and this member's to write. Without the lock. */
void keeper_refresh(convoy_member *member);

/* Writes a first file that lists this member alone. Without the lock. */
convoy_status keeper_begin(convoy_member *member);

#endif
