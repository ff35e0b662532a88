/* The shm path: rings in segments that the two ends map.
 *
 * UCX has no part in it. Its own shared queue has many writers, and one that is killed while
 * writing blocks the others for good. Its segments outlive a process that is killed while making
 * one, and 1.13 unmaps the wrong memory when a peer's has gone. */
#include "engine/transport.h"

#include "base/text.h"
#include "topo/topo.h"
#include "wire/ring.h"
#include "wire/segment.h"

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

struct shared_link {
    struct ring ring;
    struct segment window, their_bell, their_window;
};

static struct shared_link *link_of(struct link *link)
{
    return container_of(link, struct shared_link, ring.link);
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

static bool map_region(struct link *link, uint64_t id, size_t size, struct reader key)
{
    size_t count = 0;
    list_each (struct mapping, other, &link_of(link)->ring.mappings, node)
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
    mapping->mapping = (struct mapping){.id = id, .base = mapping->segment.contents, .size = size};
    list_append(&link_of(link)->ring.mappings, &mapping->mapping.node);
    return true;
}

static void unmap_region(struct link *link, uint64_t id)
{
    struct mapping *mapping = ring_mapping(&link_of(link)->ring, id);
    if (mapping)
        drop_mapping(mapping);
}

static void close_link(struct link *base)
{
    struct shared_link *link = link_of(base);
    ring_revoke(base, NULL);
    list_each_safe (struct mapping, mapping, &link->ring.mappings, node)
        drop_mapping(mapping);
    segment_release(&link->their_window);
    segment_release(&link->their_bell);
    segment_release(&link->window);
    free(link);
}

static struct link *prepare(struct transport *transport, const struct card *peer,
                            struct writer *offer)
{
    (void)peer;
    static const struct link_methods methods = RING_METHODS(close_link);
    static const struct lending_methods lending = {.lend = ring_lend,
                                                   .returned = ring_returned,
                                                   .revoke = ring_revoke,
                                                   .stands = ring_stands,
                                                   .map = map_region,
                                                   .unmap = unmap_region};
    struct shared_link *link = allocate(sizeof *link);
    if (!link)
        return NULL;
    link->ring.link.methods = &methods;
    link->ring.link.lending = &lending;
    list_init(&link->ring.mappings);
    put_u32(offer, LINK_CAPACITY);
    segment_put_key(&container_of(transport, struct shared, transport)->bell, offer);
    if (make_segment(&link->window, ring_window_size(LINK_CAPACITY), offer))
        return &link->ring.link;
    close_link(&link->ring.link);
    return NULL;
}

static bool connect_link(struct link *base, struct reader offer)
{
    struct shared_link *link = link_of(base);
    size_t their_bulk_size = get_u32(&offer);
    offer.failed |= !ring_bulk_size_valid(their_bulk_size);
    if (!segment_map(&link->their_bell, sizeof(struct bell), &offer) ||
        !segment_map(&link->their_window, ring_window_size(their_bulk_size), &offer))
        return false;
    /* Otherwise each page of a ring would fault at both ends in its first lap, which makes
     * operations of a few KiB several times slower. Linux before 5.14 refuses, and has those
     * faults. */
    (void)madvise(link->window.start, link->window.length, MADV_POPULATE_WRITE);
    (void)madvise(link->their_window.start, link->their_window.length, MADV_POPULATE_READ);
    ring_init(&link->ring, link->window.contents, LINK_CAPACITY, link->their_window.contents,
              their_bulk_size, link->their_bell.contents);
    return true;
}

static void describe(struct link *link, convoy_path_info *info)
{
    text_copy(info->transport, sizeof info->transport,
              link_of(link)->window.is_file ? "posix" : "sysv");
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

struct transport *transport_open_shared(void)
{
    static const struct transport_methods methods = {.prepare = prepare,
                                                     .connect = connect_link,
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
