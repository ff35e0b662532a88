/* The member's memory from convoy_alloc: shared segments where it can have them, else the heap. */
#include "engine/regions.h"

#include <search.h>
#include <stdlib.h>

/* A host has few segments (kernel.shmmni), and its links need them too. */
enum { MAX_SEGMENTS = 128 };
#define SEGMENT_MIN_BYTES (64 * KIB)

static int compare(const void *first, const void *second)
{
    const struct region *a = first, *b = second;
    uintptr_t a_base = (uintptr_t)a->base, b_base = (uintptr_t)b->base;
    return a_base + a->size <= b_base ? -1 : b_base + b->size <= a_base;
}

static struct region *region_at(const convoy_member *member, const void *address)
{
    struct region *const *found =
        tfind(&(struct region){.base = (char *)address, .size = 1}, &member->regions, compare);
    return found ? *found : NULL;
}

static struct region *allocate_shared(convoy_member *member, size_t size)
{
    if (!member->shm || size < SEGMENT_MIN_BYTES)
        return NULL;
    struct region *region = NULL;
    if (member->segment_count < MAX_SEGMENTS)
        region = member->shm->methods->allocate(member->shm, size);
    else
        error_record(CONVOY_ANY_PEER, "this member has %d shared allocations already",
                     MAX_SEGMENTS);
    member->segment_count += region != NULL;
    return region;
}

static struct region *allocate_private(size_t size)
{
    struct region *region = calloc(1, sizeof *region + CACHE_LINE + size);
    if (!region)
        return NULL;
    char *end = (char *)(region + 1);
    region->base = end + -(uintptr_t)end % CACHE_LINE;
    region->size = size;
    return region;
}

static void release(convoy_member *member, struct region *region)
{
    if (region->key.size == 0) {
        free(region);
        return;
    }
    member->segment_count--;
    member->shm->methods->release(member->shm, region);
}

static void warn_of_fallback(convoy_member *member, size_t size)
{
    if (!member->shm || size < SEGMENT_MIN_BYTES || member->warned_of_segments)
        return;
    member->warned_of_segments = true;
    log_line(&member->settings.log, LOG_WARNING,
             "convoy_alloc gives %zu bytes of private memory, which local peers get by copy: %s",
             size, convoy_last_error());
}

convoy_status regions_allocate(convoy_member *member, size_t size, void **memory)
{
    struct region *region = NULL;
    if (size <= PTRDIFF_MAX / 2 && !(region = allocate_shared(member, size)) &&
        (region = allocate_private(MAX(size, 1))))
        warn_of_fallback(member, size);
    if (region && tsearch(region, &member->regions, compare)) {
        region->id = ++member->regions_made;
        *memory = region->base;
        return CONVOY_OK;
    }
    if (region)
        release(member, region);
    return fail(CONVOY_ERR_RESOURCE, "cannot allocate %zu bytes: out of memory", size);
}

static void free_region(convoy_member *member, struct region *region)
{
    tdelete(region, &member->regions, compare);
    release(member, region);
}

convoy_status regions_free(convoy_member *member, void *memory)
{
    struct region *region = region_at(member, memory);
    if (!region || region->base != memory)
        return fail(
            CONVOY_ERR_ARGUMENT,
            "argument `memory` is not from convoy_alloc on this member, or is freed already");
    free_region(member, region);
    return CONVOY_OK;
}

void regions_destroy(convoy_member *member)
{
    while (member->regions)
        free_region(member, *(struct region **)member->regions);
}
