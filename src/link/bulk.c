/* The bulk operation: which bytes a peer can read where they lie.
 *
 * A network can lend any memory. On one host, a peer maps a region when it is first sent from, and
 * until the peer says that it has, the bytes are copied. So a peer that cannot map it loses only
 * speed. */
#include "link/internal.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

/* Below this, waiting for a loan to come back costs more than the copy. */
#define LEND_MIN_BYTES (8 * KIB)

/* A region that the peer has been asked to map. */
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

struct region *links_find_region(const struct links *links, const void *address)
{
    struct region wanted = {.base = (char *)address, .size = address ? 1 : UINTPTR_MAX};
    struct region *const *found = tfind(&wanted, &links->regions, compare);
    return found ? *found : NULL;
}

bool links_add_region(struct links *links, struct region *region)
{
    region->id = ++links->regions_made;
    return tsearch(region, &links->regions, compare);
}

static struct exposure *find_exposure(const struct link *link, uint64_t region)
{
    list_each (struct exposure, exposure, &link->exposures, node)
        if (exposure->region == region)
            return exposure;
    return NULL;
}

/* A peer keeps its mapping until it has passed every frame that refers to it, revoked ones too. */
void links_remove_region(struct links *links, struct region *region)
{
    each_open_link (link, links) {
        struct exposure *exposure = find_exposure(link, region->id);
        if (!exposure)
            continue;
        list_remove(&exposure->node);
        free(exposure);
        link_note(link, FRAME_UNMAP, 0, region->id, 0);
    }
    tdelete(region, &links->regions, compare);
}

static void expose(struct link *link, const struct region *region)
{
    void *payload = link_reserve(link, region->key.size);
    struct exposure *exposure = payload ? malloc(sizeof *exposure) : NULL;
    if (!exposure)
        return;
    *exposure = (struct exposure){.region = region->id};
    list_append(&link->exposures, &exposure->node);
    memcpy(payload, region->key.data, region->key.size);
    link_commit(link, &(struct frame){.kind = FRAME_REGION,
                                      .length = (uint32_t)region->key.size,
                                      .tag = region->id,
                                      .count = region->size});
}

bool link_can_lend(struct link *link, const void *bytes, size_t size)
{
    if (size < LEND_MIN_BYTES || !link->rail->bulk)
        return false;
    link->lendable = NULL;
    if (!link->rail->bulk->map)
        return true;
    const struct region *region = link->lendable = links_find_region(link->links, bytes);
    if (!region || region->key.size == 0 ||
        size > region->size - (size_t)((const char *)bytes - region->base))
        return false;
    const struct exposure *exposure = find_exposure(link, region->id);
    if (!exposure)
        expose(link, region);
    return exposure && exposure->mapped;
}

bool link_lend(struct link *link, const struct frame *frame, struct loan loan)
{
    loan.region = link->lendable ? link->lendable : loan.region;
    bool lent = link->rail->bulk->lend(link->rail, frame, &loan);
    link->bytes_sent += lent ? frame->length : 0;
    return lent;
}

static void take_region(struct link *link, const struct frame *frame, const void *key)
{
    if (link->rail->bulk->map(link->rail, frame->tag, frame->count, reader_of(key, frame->length)))
        link_note(link, FRAME_MAPPED, 0, frame->tag, 0);
    else /* usually it has just been freed */
        log_line(&host_of(link)->settings->log, LOG_INFO,
                 "memory of member %" PRIu64 " (%s) comes by copy: %s", link->id, link->card->name,
                 convoy_last_error());
}

bool bulk_take_frame(struct link *link, const struct frame *frame, const void *payload)
{
    struct exposure *exposure;
    if (!link->rail->bulk || !link->rail->bulk->map || frame->kind < FRAME_REGION)
        return false;
    if (frame->kind == FRAME_REGION)
        take_region(link, frame, payload);
    else if (frame->kind == FRAME_UNMAP)
        link->rail->bulk->unmap(link->rail, frame->tag);
    else if ((exposure = find_exposure(link, frame->tag)))
        exposure->mapped = true;
    return true;
}

void bulk_forget(struct link *link)
{
    list_each_safe (struct exposure, exposure, &link->exposures, node)
        free(exposure);
    list_init(&link->exposures);
}
