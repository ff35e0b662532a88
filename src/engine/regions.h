/* The member's memory from convoy_alloc. */
#ifndef CONVOY_ENGINE_REGIONS_H
#define CONVOY_ENGINE_REGIONS_H

#include "engine/peer.h"

convoy_status regions_allocate(convoy_member *member, size_t size, void **memory);
convoy_status regions_free(convoy_member *member, void *memory);

/* All links are closed first. */
void regions_destroy(convoy_member *member);

#endif
