/* The shm path: rings in segments that UCX allocates, and maps into the peer.
 *
 * No frame passes through UCX. Its own shared queue has many writers, and one that is killed while
 * writing blocks the others for good. */
#include "context.h"

#include "base/clock.h"
#include "base/table.h"
#include "base/text.h"
#include "topo/topo.h"
#include "wire/ring.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ /* glibc before 2.35 */
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

/* A segment begins with a stamp, so that the peer can tell that it has mapped the right one. */
enum { STAMP_SIZE = 2 * CACHE_LINE };

struct stamp {
    uint64_t nonce, size;
};

struct segment {
    ucp_mem_h memory;
    char *base;
    struct stamp stamp;
};

struct shared {
    struct transport transport;
    struct ucx ucx;
    struct segment bell;
};

struct shared_region {
    struct region region;
    struct segment segment;
};

struct shared_mapping {
    struct mapping mapping;
    ucp_rkey_h key;
};

struct shared_link {
    struct ring ring;
    struct shared *shared;
    struct segment window;
    ucp_ep_h endpoint;
    ucp_rkey_h their_bell, their_window;
};

static void blame_limits(void)
{
    char reason[ERROR_TEXT_SIZE];
    text_copy(reason, sizeof reason, convoy_last_error());
    error_record(CONVOY_ANY_PEER, "%s (check kernel.shmall and /dev/shm)", reason);
}

static bool allocate(struct shared *shared, struct segment *segment, size_t size)
{
    ucp_mem_map_params_t parameters = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                     UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                       .length = STAMP_SIZE + size,
                                       .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t attributes = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucs_status_t status = ucp_mem_map(shared->ucx.context, &parameters, &segment->memory);
    if (status != UCS_OK) {
        segment->memory = NULL;
        return ucx_fail("allocate shared memory", status);
    }
    ucp_mem_query(segment->memory, &attributes);
    segment->base = attributes.address;
    topo_prefer_local_memory(segment->base, STAMP_SIZE + size);
    segment->stamp = (struct stamp){hash_mix((uint64_t)clock_now(), (uint64_t)getpid()), size};
    /* The rest is zeros as it comes, and takes no memory until it is used. */
    memcpy(segment->base, &segment->stamp, sizeof segment->stamp);
    return true;
}

static bool put_segment(struct shared *shared, const struct segment *segment, struct writer *offer)
{
    void *key;
    size_t size;
    ucs_status_t status = ucp_rkey_pack(shared->ucx.context, segment->memory, &key, &size);
    if (status != UCS_OK)
        return ucx_fail("export shared memory", status);
    put_u64(offer, (uintptr_t)segment->base);
    put_u64(offer, segment->stamp.nonce);
    put_block(offer, key, size);
    ucp_rkey_buffer_release(key);
    if (offer->failed)
        error_record(CONVOY_ANY_PEER, "out of memory");
    return !offer->failed;
}

static bool fail_offer(void)
{
    error_record(CONVOY_ANY_PEER, "the peer's offer of shared memory is malformed or stale");
    return false;
}

static bool map_segment(struct shared_link *link, struct reader *offer, size_t size,
                        ucp_rkey_h *key, void **contents)
{
    uint64_t address = get_u64(offer);
    struct stamp stamp = {get_u64(offer), size};
    struct reader packed = get_block(offer);
    if (packed.left == 0)
        return fail_offer();
    ucp_rkey_h unpacked;
    void *base;
    ucs_status_t status = ucp_ep_rkey_unpack(link->endpoint, packed.data, &unpacked);
    if (status == UCS_OK) {
        *key = unpacked;
        status = ucp_rkey_ptr(unpacked, address, &base);
    }
    if (status != UCS_OK)
        return ucx_fail("map the peer's memory", status);
    *contents = (char *)base + STAMP_SIZE;
    return memcmp(base, &stamp, sizeof stamp) == 0 || fail_offer();
}

static void drop_mapping(struct mapping *base)
{
    struct shared_mapping *mapping = container_of(base, struct shared_mapping, mapping);
    list_remove(&base->node);
    if (mapping->key)
        ucp_rkey_destroy(mapping->key);
    free(mapping);
}

static bool map_region(struct link *base, uint64_t id, size_t size, struct reader key)
{
    struct shared_link *link = container_of(base, struct shared_link, ring.link);
    struct shared_mapping *mapping = calloc(1, sizeof *mapping);
    if (!mapping) {
        error_record(CONVOY_ANY_PEER, "out of memory");
        return false;
    }
    void *contents = NULL;
    ucx_capture(link->shared->ucx.log);
    bool mapped = map_segment(link, &key, size, &mapping->key, &contents);
    mapping->mapping = (struct mapping){.id = id, .base = contents, .size = size};
    list_append(&link->ring.mappings, &mapping->mapping.node);
    if (!mapped)
        drop_mapping(&mapping->mapping);
    ucx_capture(NULL);
    return mapped;
}

static void unmap_region(struct link *base, uint64_t id)
{
    struct shared_link *link = container_of(base, struct shared_link, ring.link);
    struct mapping *mapping = ring_mapping(&link->ring, id);
    ucx_capture(link->shared->ucx.log);
    if (mapping)
        drop_mapping(mapping);
    ucx_capture(NULL);
}

static void close_link(struct link *base)
{
    struct shared_link *link = container_of(base, struct shared_link, ring.link);
    struct ucx *ucx = &link->shared->ucx;
    ring_revoke(base, NULL);
    ucx_capture(ucx->log);
    list_each_safe (struct mapping, mapping, &link->ring.mappings, node)
        drop_mapping(mapping);
    if (link->their_window)
        ucp_rkey_destroy(link->their_window);
    if (link->their_bell)
        ucp_rkey_destroy(link->their_bell);
    if (link->endpoint) {
        /* Nothing was ever sent on it, so closing does not depend on the peer. */
        void *request = ucp_ep_close_nbx(link->endpoint, &(ucp_request_param_t){0});
        if (UCS_PTR_IS_PTR(request))
            ucp_request_free(request);
        ucp_worker_progress(ucx->worker);
    }
    if (link->window.memory)
        ucp_mem_unmap(ucx->context, link->window.memory);
    ucx_capture(NULL);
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
    struct shared *shared = container_of(transport, struct shared, transport);
    struct shared_link *link = calloc(1, sizeof *link);
    if (!link) {
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    link->ring.link.methods = &methods;
    link->ring.link.lending = &lending;
    list_init(&link->ring.mappings);
    link->shared = shared;
    put_u32(offer, LINK_CAPACITY);
    put_block(offer, shared->ucx.address, shared->ucx.address_size);
    ucx_capture(shared->ucx.log);
    bool ready = allocate(shared, &link->window, ring_window_size(LINK_CAPACITY)) &&
                 put_segment(shared, &shared->bell, offer) &&
                 put_segment(shared, &link->window, offer);
    ucx_capture(NULL);
    if (ready)
        return &link->ring.link;
    close_link(&link->ring.link);
    blame_limits();
    return NULL;
}

/* Otherwise each page of a ring would fault at both ends in its first lap, which makes operations
 * of a few KiB several times slower. Linux before 5.14 refuses, and has those faults. */
static void populate(void *start, size_t size, int advice)
{
    size_t before = (uintptr_t)start % (size_t)sysconf(_SC_PAGESIZE);
    (void)madvise((char *)start - before, before + size, advice);
}

static bool map_peer(struct shared_link *link, struct reader offer)
{
    size_t their_bulk_size = get_u32(&offer);
    struct reader address = get_block(&offer);
    if (address.left == 0 || !ring_bulk_size_valid(their_bulk_size))
        return fail_offer();
    ucp_ep_params_t parameters = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                  .address = (const ucp_address_t *)address.data};
    ucp_ep_h endpoint;
    ucs_status_t status = ucp_ep_create(link->shared->ucx.worker, &parameters, &endpoint);
    if (status != UCS_OK)
        return ucx_fail("reach the peer through shared memory", status);
    link->endpoint = endpoint;
    void *bell = NULL, *window = NULL;
    if (!map_segment(link, &offer, sizeof(struct bell), &link->their_bell, &bell) ||
        !map_segment(link, &offer, ring_window_size(their_bulk_size), &link->their_window, &window))
        return false;
    populate(link->window.base, ring_window_size(LINK_CAPACITY), MADV_POPULATE_WRITE);
    populate(window, ring_window_size(their_bulk_size), MADV_POPULATE_READ);
    ring_init(&link->ring, link->window.base + STAMP_SIZE, LINK_CAPACITY, window, their_bulk_size,
              bell);
    return true;
}

static bool connect_link(struct link *base, struct reader offer)
{
    struct shared_link *link = container_of(base, struct shared_link, ring.link);
    ucx_capture(link->shared->ucx.log);
    bool connected = map_peer(link, offer);
    ucx_capture(NULL);
    return connected;
}

static void describe(struct link *link, convoy_path_info *info)
{
    ucx_describe(container_of(link, struct shared_link, ring.link)->endpoint, info);
}

static void release_region(struct transport *transport, struct region *base)
{
    struct shared_region *region = container_of(base, struct shared_region, region);
    struct ucx *ucx = &container_of(transport, struct shared, transport)->ucx;
    ucx_capture(ucx->log);
    if (region->segment.memory)
        ucp_mem_unmap(ucx->context, region->segment.memory);
    ucx_capture(NULL);
    writer_free(&base->key);
    free(region);
}

static struct region *allocate_region(struct transport *transport, size_t size)
{
    struct shared *shared = container_of(transport, struct shared, transport);
    struct shared_region *region = calloc(1, sizeof *region);
    if (!region) {
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    ucx_capture(shared->ucx.log);
    bool ready = allocate(shared, &region->segment, size) &&
                 put_segment(shared, &region->segment, &region->region.key);
    ucx_capture(NULL);
    if (!ready) {
        release_region(transport, &region->region);
        blame_limits();
        return NULL;
    }
    region->region.base = region->segment.base + STAMP_SIZE;
    region->region.size = size;
    return &region->region;
}

static void destroy(struct transport *transport)
{
    struct shared *shared = container_of(transport, struct shared, transport);
    if (shared->bell.memory)
        ucp_mem_unmap(shared->ucx.context, shared->bell.memory);
    ucx_close(&shared->ucx);
    free(shared);
}

/* `kind` is a transport of UCX, and `prefix` that of its keys. */
static bool open_kind(struct shared *shared, const char *kind, const char *prefix,
                      const struct log *log)
{
    char allocator[16];
    text_format(allocator, sizeof allocator, "md:%s", kind);
    const struct ucx_option options[] = {
        {NULL, "TLS", kind, true},
        {NULL, "ALLOC_PRIO", allocator, true},
        /* UCX's queue is never used, so it is kept small. */
        {prefix, "FIFO_SIZE", "64", false},
        {prefix, "RX_BUFS_GROW", "72", false},
        /* When /dev/shm runs low, UCX 1.22 would put the queue in private memory, and crash. */
        {prefix, "ALLOC", "md", true},
    };
    if (!ucx_open(&shared->ucx, UCP_FEATURE_RMA, options, COUNT_OF(options), log))
        return false;
    ucx_capture(log);
    bool allocated = allocate(shared, &shared->bell, sizeof(struct bell));
    ucx_capture(NULL);
    if (!allocated)
        ucx_close(&shared->ucx);
    return allocated;
}

struct transport *ucx_open_shared(const struct settings *settings)
{
    static const struct transport_methods methods = {.prepare = prepare,
                                                     .connect = connect_link,
                                                     .describe = describe,
                                                     .destroy = destroy,
                                                     .allocate = allocate_region,
                                                     .release = release_region};
    struct shared *shared = calloc(1, sizeof *shared);
    if (!shared) {
        error_record(CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    /* System V comes first: its segments are not bounded by the size of /dev/shm, and vanish with
     * their last user. They are tried apart, because either one's failure would fail a worker. */
    if (!open_kind(shared, "sysv", "SYSV", &settings->log) &&
        !open_kind(shared, "posix", "POSIX", &settings->log)) {
        free(shared);
        blame_limits();
        return NULL;
    }
    shared->transport.methods = &methods;
    shared->transport.bell = (void *)(shared->bell.base + STAMP_SIZE);
    return &shared->transport;
}
