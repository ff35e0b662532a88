/* The memory in which batches lie: blocks of the library's own, and users' tensors. Either is
 * pinned for a card when that first needs it, and stays so until the area ends. */
#include "link/stream.h"

#include <stdlib.h>

enum { SPARE_BLOCKS = 32 };

static void init_area(struct area *area, enum area_kind kind, char *base, size_t size)
{
    *area = (struct area){.kind = kind, .size = size};
    area->base = base;
    list_init(&area->batches);
    list_init(&area->pins);
    list_init(&area->node);
}

struct area *area_create(enum area_kind kind, const struct region *region)
{
    struct area *area = malloc(sizeof *area);
    if (!area)
        return NULL;
    init_area(area, kind, region->base, region->size);
    area->far = region->far;
    return area;
}

static void undo(struct pin *pin)
{
    if (pin->handle)
        pin->transport->methods->unpin(pin->transport, pin->handle);
    list_remove(&pin->area_node);
    list_remove(&pin->transport_node);
    writer_free(&pin->key);
    free(pin);
}

void area_free(struct area *area)
{
    list_each_safe (struct pin, pin, &area->pins, area_node)
        undo(pin);
    list_remove(&area->node);
    free(area);
}

void pins_undo(struct transport *transport)
{
    list_each_safe (struct pin, pin, &transport->pins, transport_node)
        undo(pin);
}

const struct pin *area_pin(struct area *area, struct transport *transport)
{
    list_each (struct pin, pin, &area->pins, area_node)
        if (pin->transport == transport)
            return pin->handle ? pin : NULL;
    struct pin *pin = calloc(1, sizeof *pin);
    if (!pin)
        return NULL;
    pin->transport = transport;
    pin->handle = transport->methods->pin(
        transport, &(struct region){.base = area->base, .size = area->size, .far = area->far},
        &pin->key);
    list_append(&area->pins, &pin->area_node);
    list_append(&transport->pins, &pin->transport_node);
    return pin->handle ? pin : NULL;
}

/* ---- Blocks: each is filled from its start, and is used again once all its batches have gone ----
 */

static struct area *take_block(struct links *links)
{
    size_t head = ROUND_UP(sizeof(struct area), CACHE_LINE);
    struct area *block = list_first(&links->spare_blocks, struct area, node);
    if (block) {
        list_remove(&block->node);
        links->spare_block_count--;
    } else if ((block = aligned_alloc(CACHE_LINE, head + BATCH_BODY_MAX))) {
        init_area(block, AREA_BLOCK, (char *)block + head, BATCH_BODY_MAX);
    }
    return block;
}

static void recycle(struct links *links, struct area *block)
{
    if (block->is_held || !list_empty(&block->batches))
        return;
    if (links->spare_block_count >= SPARE_BLOCKS + links->window_grants / BATCH_BODY_MAX) {
        area_free(block);
        return;
    }
    list_prepend(&links->spare_blocks, &block->node); /* first: it is still in the cache */
    links->spare_block_count++;
}

void block_release(struct links *links, struct area **block)
{
    if (!*block)
        return;
    (*block)->is_held = false;
    recycle(links, *block);
    *block = NULL;
}

char *block_find_room(struct stream *stream, struct area **block, size_t size)
{
    struct links *links = stream->link->links;
    if (*block && size > (*block)->size - (*block)->used && !list_empty(&(*block)->batches))
        block_release(links, block);
    if (!*block && !(*block = take_block(links))) {
        rail_fail(&stream->rail, "out of memory");
        return NULL;
    }
    (*block)->is_held = true;
    if (list_empty(&(*block)->batches))
        (*block)->used = 0;
    return (*block)->base + (*block)->used;
}

bool block_house(struct area **block, struct batch *batch)
{
    size_t size = ROUND_UP(batch->size, PAYLOAD_ALIGNMENT);
    char *room = block_find_room(batch->stream, block, size);
    if (!room)
        return false;
    (*block)->used += size;
    batch_place(batch, *block, room);
    return true;
}

void blocks_destroy(struct links *links)
{
    list_each_safe (struct area, block, &links->spare_blocks, node)
        area_free(block);
    links->spare_block_count = 0;
}

/* ---- Batches ---- */

struct batch *batch_create(struct stream *stream)
{
    struct batch *batch = malloc(sizeof *batch);
    if (!batch) {
        rail_fail(&stream->rail, "out of memory");
        return NULL;
    }
    *batch = (struct batch){.stream = stream};
    list_init(&batch->node);
    list_init(&batch->area_node);
    return batch;
}

void batch_place(struct batch *batch, struct area *area, char *bytes)
{
    list_remove(&batch->area_node);
    if (batch->area && batch->area->kind == AREA_BLOCK)
        recycle(batch->stream->link->links, batch->area);
    batch->area = area;
    batch->bytes = bytes;
    if (area)
        list_append(&area->batches, &batch->area_node);
}

void batch_free(struct batch *batch)
{
    batch_place(batch, NULL, NULL);
    list_remove(&batch->node);
    free(batch);
}
