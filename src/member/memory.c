/* The member's memory from convoy_alloc: shared segments where it can have them, else private. */
#include "member/member.h"

#include <stdlib.h>
#include <sys/mman.h>

/* A host has few segments (kernel.shmmni), and its links need them too. */
enum { MAX_SEGMENTS = 128 };
#define SEGMENT_MIN_BYTES (64 * KIB)
#define PAGES_MIN_BYTES (32 * KIB)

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

/* A large one has pages of its own, which are zeroed only when they are touched. */
static struct region *allocate_private(size_t size)
{
    bool is_small = size < PAGES_MIN_BYTES;
    struct region *region = calloc(1, sizeof *region + (is_small ? CACHE_LINE + size : 0));
    if (!region)
        return NULL;
    region->size = size;
    if (is_small) {
        char *end = (char *)(region + 1);
        region->base = end + -(uintptr_t)end % CACHE_LINE;
        return region;
    }
    region->base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (region->base != MAP_FAILED)
        return region;
    free(region);
    return NULL;
}

static void release(convoy_member *member, struct region *region)
{
    if (region->key.size > 0) {
        member->segment_count--;
        member->shm->methods->release(member->shm, region);
        return;
    }
    if (region->size >= PAGES_MIN_BYTES)
        munmap(region->base, region->size);
    free(region);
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

convoy_status memory_allocate(convoy_member *member, size_t size, void **memory)
{
    struct region *region = NULL;
    if (size <= PTRDIFF_MAX / 2 && !(region = allocate_shared(member, size)) &&
        (region = allocate_private(MAX(size, 1))))
        warn_of_fallback(member, size);
    if (region && links_add_region(&member->links, region)) {
        *memory = region->base;
        return CONVOY_OK;
    }
    if (region)
        release(member, region);
    return fail(CONVOY_ERR_RESOURCE, "cannot allocate %zu bytes: out of memory", size);
}

static void free_region(convoy_member *member, struct region *region)
{
    links_remove_region(&member->links, region);
    release(member, region);
}

convoy_status memory_free(convoy_member *member, void *memory)
{
    struct region *region = links_find_region(&member->links, memory);
    if (!region || region->base != memory)
        return fail(
            CONVOY_ERR_ARGUMENT,
            "argument `memory` is not from convoy_alloc on this member, or is freed already");
    free_region(member, region);
    return CONVOY_OK;
}

void memory_destroy(convoy_member *member)
{
    for (struct region *region; (region = links_find_region(&member->links, NULL));)
        free_region(member, region);
}
