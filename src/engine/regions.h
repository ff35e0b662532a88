/* The member's memory from convoy_alloc. */
#ifndef CONVOY_ENGINE_REGIONS_H
#define CONVOY_ENGINE_REGIONS_H

#include "engine/peer.h"

convoy_status regions_allocate(convoy_member *member, size_t size, void **memory);
convoy_status regions_free(convoy_member *member, void *memory);

/* The region from which these bytes can be lent to the peer now, or NULL if they must be copied.
 * The first use of a region asks the peer to map it. The link is open. */
const struct region *regions_lendable(struct peer *peer, const void *bytes, size_t size);

/* False if the frame makes no sense. */
bool regions_take_frame(struct peer *peer, const struct frame *frame, const void *payload);

/* Its link has closed. */
void regions_forget_peer(struct peer *peer);

/* Before the shm path goes. */
void regions_destroy(convoy_member *member);

#endif
