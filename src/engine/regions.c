/* The member's memory from convoy_alloc: shared segments where it can have them, else private.
 *
 * A peer maps a segment when it is first sent from, and until the peer says that it has, the bytes
 * are copied. So a peer that cannot map it loses only speed. */
#include "engine/regions.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* A host has few segments (kernel.shmmni), and its links need them too. */
enum { MAX_SEGMENTS = 128 };
#define SEGMENT_MIN_BYTES (64 * KIB)
#define PAGES_MIN_BYTES (32 * KIB)

/* Below this, waiting for a loan to come back costs more than the copy. */
#define LEND_MIN_BYTES (8 * KIB)

struct exposure {
    struct list node;
    uint64_t region;
    bool mapped;
};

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

static struct exposure *find_exposure(const struct peer *peer, uint64_t region)
{
    list_each (struct exposure, exposure, &peer->exposures, node)
        if (exposure->region == region)
            return exposure;
    return NULL;
}

static void expose(struct peer *peer, const struct region *region)
{
    struct link *link = peer->link;
    void *payload = link->methods->reserve(link, region->key.size);
    struct exposure *exposure = payload ? malloc(sizeof *exposure) : NULL;
    if (!exposure)
        return;
    *exposure = (struct exposure){.region = region->id};
    list_append(&peer->exposures, &exposure->node);
    memcpy(payload, region->key.data, region->key.size);
    link->methods->commit(link, &(struct frame){.kind = FRAME_REGION,
                                                .length = (uint32_t)region->key.size,
                                                .tag = region->id,
                                                .count = region->size});
}

const struct region *regions_lendable(struct peer *peer, const void *bytes, size_t size)
{
    if (size < LEND_MIN_BYTES || !peer->link->lending)
        return NULL;
    struct region *region = region_at(peer->member, bytes);
    if (!region || size > region->size - (size_t)((const char *)bytes - region->base))
        return NULL;
    if (region->key.size == 0)
        return NULL;
    const struct exposure *exposure = find_exposure(peer, region->id);
    if (!exposure)
        expose(peer, region);
    return exposure && exposure->mapped ? region : NULL;
}

bool regions_take_frame(struct peer *peer, const struct frame *frame, const void *payload)
{
    struct link *link = peer->link;
    if (!link->lending)
        return false;
    if (frame->kind == FRAME_MAPPED) {
        struct exposure *exposure = find_exposure(peer, frame->tag);
        if (exposure)
            exposure->mapped = true;
    } else if (frame->kind == FRAME_UNMAP) {
        link->lending->unmap(link, frame->tag);
    } else if (link->lending->map(link, frame->tag, frame->count,
                                  reader_of(payload, frame->length))) {
        peer_note(peer, FRAME_MAPPED, 0, frame->tag, 0);
    } else {
        /* Usually it has just been freed. */
        log_line(&peer->member->settings.log, LOG_INFO,
                 "memory of member %" PRIu64 " (%s) comes by copy: %s", peer->id, peer->card.name,
                 convoy_last_error());
    }
    return true;
}

void regions_forget_peer(struct peer *peer)
{
    list_each_safe (struct exposure, exposure, &peer->exposures, node)
        free(exposure);
    list_init(&peer->exposures);
}

/* A peer keeps its mapping until it has passed every frame that refers to it, revoked ones too. */
static void free_region(convoy_member *member, struct region *region)
{
    list_each (struct peer, peer, &member->linked, linked_node) {
        struct exposure *exposure = find_exposure(peer, region->id);
        if (!exposure)
            continue;
        list_remove(&exposure->node);
        free(exposure);
        peer_note(peer, FRAME_UNMAP, 0, region->id, 0);
    }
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
