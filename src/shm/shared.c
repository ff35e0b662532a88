/* The shm path: rings in segments that the two ends map.
 *
 * UCX has no part in it. Its own shared queue has many writers, and one that is killed while
 * writing blocks the others for good. Its segments outlive a process that is killed while making
 * one, and 1.13 unmaps the wrong memory when a peer's has gone. */
#include "shm/shared.h"

#include "base/text.h"
#include "shm/ring.h"
#include "shm/segment.h"
#include "shm/stores.h"
#include "topo/topo.h"

#include <stdlib.h>
#include <sys/mman.h>

#ifndef MADV_POPULATE_READ /* glibc before 2.35 */
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

/* Of one peer: the blocks that it can have, and as many whose freeing it has yet to tell. */
enum { MAX_MAPPINGS = 256 };

struct shared {
    struct transport transport;
    struct segment bell;
};

struct shared_region {
    struct region region;
    struct segment segment;
};

struct shared_mapping {
    struct mapping mapping;
    struct segment segment;
};

struct shared_rail {
    struct ring ring;
    struct stores stores;
    struct segment window, their_bell, their_window;
};

static struct shared_rail *rail_of(struct rail *rail)
{
    return container_of(rail, struct shared_rail, ring.rail);
}

static void *allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        error_record(CONVOY_ANY_PEER, "out of memory");
    return memory;
}

static bool make_segment(struct segment *segment, size_t size, struct writer *key)
{
    if (!segment_make(segment, size))
        return false;
    topo_prefer_local_memory(segment->start, segment->length);
    segment_put_key(segment, key);
    if (key->failed)
        error_record(CONVOY_ANY_PEER, "out of memory");
    return !key->failed;
}

static void drop_mapping(struct mapping *base)
{
    struct shared_mapping *mapping = container_of(base, struct shared_mapping, mapping);
    list_remove(&base->node);
    segment_release(&mapping->segment);
    free(mapping);
}

static bool map_region(struct rail *rail, uint64_t id, size_t size, struct reader key)
{
    size_t count = 0;
    list_each (struct mapping, other, &rail_of(rail)->ring.mappings, node)
        count++;
    if (count >= MAX_MAPPINGS) {
        error_record(CONVOY_ANY_PEER, "%d of its blocks are mapped already", MAX_MAPPINGS);
        return false;
    }
    struct shared_mapping *mapping = allocate(sizeof *mapping);
    if (!mapping || !segment_map(&mapping->segment, size, &key)) {
        free(mapping);
        return false;
    }
    mapping->mapping =
        (struct mapping){.id = id, .base = (uintptr_t)mapping->segment.contents, .size = size};
    list_append(&rail_of(rail)->ring.mappings, &mapping->mapping.node);
    return true;
}

static void unmap_region(struct rail *rail, uint64_t id)
{
    struct mapping *mapping = ring_mapping(&rail_of(rail)->ring, id);
    if (mapping)
        drop_mapping(mapping);
}

static void close_rail(struct rail *base)
{
    struct shared_rail *rail = rail_of(base);
    ring_revoke(base, NULL);
    list_each_safe (struct mapping, mapping, &rail->ring.mappings, node)
        drop_mapping(mapping);
    segment_release(&rail->their_window);
    segment_release(&rail->their_bell);
    segment_release(&rail->window);
    free(rail);
}

static struct rail *prepare(struct transport *transport, convoy_id peer, struct writer *offer)
{
    (void)peer;
    static const struct rail_methods methods = RING_METHODS(close_rail);
    static const struct bulk_methods bulk = {.lend = ring_lend,
                                             .returned = ring_returned,
                                             .revoke = ring_revoke,
                                             .stands = ring_stands,
                                             .map = map_region,
                                             .unmap = unmap_region};
    struct shared_rail *rail = allocate(sizeof *rail);
    if (!rail)
        return NULL;
    rail->ring.rail.methods = &methods;
    rail->ring.rail.bulk = &bulk;
    list_init(&rail->ring.mappings);
    put_u32(offer, RAIL_CAPACITY);
    segment_put_key(&container_of(transport, struct shared, transport)->bell, offer);
    if (make_segment(&rail->window, ring_window_size(RAIL_CAPACITY), offer))
        return &rail->ring.rail;
    close_rail(&rail->ring.rail);
    return NULL;
}

static bool connect_rail(struct rail *base, struct reader offer)
{
    struct shared_rail *rail = rail_of(base);
    size_t their_bulk_size = get_u32(&offer);
    offer.failed |= !ring_bulk_size_valid(their_bulk_size);
    if (!segment_map(&rail->their_bell, sizeof(struct bell), &offer) ||
        !segment_map(&rail->their_window, ring_window_size(their_bulk_size), &offer))
        return false;
    /* Otherwise each page of a ring would fault at both ends in its first lap, which makes
     * operations of a few KiB several times slower. Linux before 5.14 refuses, and has those
     * faults. */
    (void)madvise(rail->window.start, rail->window.length, MADV_POPULATE_WRITE);
    (void)madvise(rail->their_window.start, rail->their_window.length, MADV_POPULATE_READ);
    base->stores = &rail->stores;
    ring_init(&rail->ring, rail->window.contents, RAIL_CAPACITY, rail->their_window.contents,
              their_bulk_size, rail->their_bell.contents);
    return true;
}

static void describe(struct rail *rail, convoy_path_info *info)
{
    text_copy(info->transport, sizeof info->transport,
              rail_of(rail)->window.is_file ? "posix" : "sysv");
    text_copy(info->device, sizeof info->device, "memory");
}

static void release_region(struct transport *transport, struct region *base)
{
    (void)transport;
    struct shared_region *region = container_of(base, struct shared_region, region);
    segment_release(&region->segment);
    writer_free(&base->key);
    free(region);
}

static struct region *allocate_region(struct transport *transport, size_t size)
{
    struct shared_region *region = allocate(sizeof *region);
    if (!region)
        return NULL;
    if (!make_segment(&region->segment, size, &region->region.key)) {
        release_region(transport, &region->region);
        return NULL;
    }
    segment_bequeath(&region->segment);
    region->region.base = region->segment.contents;
    region->region.size = size;
    return &region->region;
}

static void destroy(struct transport *transport)
{
    struct shared *shared = container_of(transport, struct shared, transport);
    segment_release(&shared->bell);
    free(shared);
}

struct transport *shared_open(void)
{
    static const struct transport_methods methods = {.prepare = prepare,
                                                     .connect = connect_rail,
                                                     .describe = describe,
                                                     .destroy = destroy,
                                                     .allocate = allocate_region,
                                                     .release = release_region};
    struct shared *shared = allocate(sizeof *shared);
    if (!shared || !segment_make(&shared->bell, sizeof(struct bell))) {
        free(shared);
        return NULL;
    }
    shared->transport.methods = &methods;
    shared->transport.bell = shared->bell.contents;
    return &shared->transport;
}
