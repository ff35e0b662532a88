/* A feed's memory. A snapshot is a whole message as bytes: a head, the shape of each tensor, the
 * metadata, and then each tensor's elements from a cache line on. */
#include "feed/internal.h"

#include <stdlib.h>
#include <string.h>

struct shape {
    int32_t dtype, ndim;
    int64_t extents[CONVOY_MAX_DIMS];
};

struct head {
    uint64_t count, meta_size;
    struct shape shapes[];
};

static size_t meta_offset(size_t count)
{
    return sizeof(struct head) + count * sizeof(struct shape);
}

/* Describes the tensors where they lie, in an allocation. The snapshot may be off the wire. */
static convoy_status locate_tensors(const struct snapshot *snapshot, convoy_tensor **tensors)
{
    const struct head *head = (const void *)snapshot->bytes;
    bool is_sound = snapshot->size >= sizeof *head && head->count <= CONVOY_MAX_TENSORS &&
                    head->meta_size <= CONVOY_MAX_META &&
                    meta_offset(head->count) + head->meta_size <= snapshot->size;
    size_t count = is_sound ? head->count : 0;
    size_t offset = is_sound ? meta_offset(count) + head->meta_size : 0;
    if (!(*tensors = calloc(count + 1, sizeof **tensors)))
        return fail_memory();
    for (size_t i = 0; i < count && is_sound; i++) {
        const struct shape *shape = &head->shapes[i];
        convoy_tensor *tensor = &(*tensors)[i];
        offset = ROUND_UP(offset, CACHE_LINE);
        *tensor = convoy_array(snapshot->bytes + MIN(offset, snapshot->size),
                               (convoy_dtype)shape->dtype, shape->ndim, shape->extents);
        tensor->memory = CONVOY_MEMORY_HOST;
        is_sound =
            offset <= snapshot->size && convoy_tensor_size(tensor) <= snapshot->size - offset;
        offset += convoy_tensor_size(tensor);
    }
    return is_sound ? CONVOY_OK : fail(CONVOY_ERR_MISMATCH, "the feed's version is malformed");
}

size_t snapshot_size_for(const convoy_message *message)
{
    size_t count = convoy_message_count(message), size;
    convoy_message_meta(message, &size);
    size += meta_offset(count);
    for (size_t i = 0; i < count; i++) {
        convoy_tensor tensor = convoy_message_tensor(message, i);
        size = ROUND_UP(size, CACHE_LINE) + convoy_tensor_size(&tensor);
    }
    return size;
}

convoy_status snapshot_receive(struct snapshot *snapshot, convoy_message *message)
{
    struct head *head = (void *)snapshot->bytes;
    size_t count = convoy_message_count(message), meta_size;
    const void *meta = convoy_message_meta(message, &meta_size);
    *head = (struct head){count, meta_size};
    if (meta)
        memcpy(snapshot->bytes + meta_offset(count), meta, meta_size);
    for (size_t i = 0; i < count; i++) {
        convoy_tensor tensor = convoy_message_tensor(message, i);
        head->shapes[i] = (struct shape){.dtype = (int32_t)tensor.dtype, .ndim = tensor.ndim};
        memcpy(head->shapes[i].extents, tensor.shape, (size_t)tensor.ndim * sizeof *tensor.shape);
    }
    convoy_tensor *tensors;
    convoy_status status = locate_tensors(snapshot, &tensors);
    if (status == CONVOY_OK)
        status = convoy_message_recv(message, tensors, count, NULL);
    else
        convoy_message_discard(message);
    free(tensors);
    return status;
}

convoy_status snapshot_send(convoy_feed *feed, const struct snapshot *snapshot, convoy_tag tag,
                            convoy_request **request)
{
    const struct head *head = (const void *)snapshot->bytes;
    convoy_tensor *tensors;
    convoy_status status = locate_tensors(snapshot, &tensors);
    if (status == CONVOY_OK)
        status = convoy_send_message(feed->member, feed->self.id, tag, tensors, head->count,
                                     snapshot->bytes + meta_offset(head->count), head->meta_size,
                                     request);
    free(tensors);
    return status;
}

struct snapshot *snapshot_find(convoy_feed *feed, struct version version)
{
    for (struct snapshot *each = feed->snapshots; each < feed->snapshots + SNAPSHOTS; each++)
        if (version.number != 0 && is_version(each->version, version))
            return each;
    return NULL;
}

/* What it would cost to overwrite one, from the least on. */
enum cost {
    COST_NONE,
    COST_MEMORY,
    COST_STALLED_FLOWS,
    COST_THE_NEWEST,
    COST_FLOWS,
    COST_TOO_MUCH
};

static enum cost cost_of(const convoy_feed *feed, const struct snapshot *snapshot,
                         bool spares_newest)
{
    if (snapshot->holds > 0 || (spares_newest && snapshot == feed->newest))
        return COST_TOO_MUCH;
    enum cost cost = snapshot->is_ordered       ? COST_FLOWS
                     : !snapshot->bytes         ? COST_MEMORY
                     : snapshot == feed->newest ? COST_THE_NEWEST
                                                : COST_NONE;
    int64_t lately = clock_now() - SILENCE;
    list_each (struct flow, flow, &feed->outflows, node)
        if (flow->snapshot == snapshot)
            cost = MAX(cost, flow->moved_at > lately ? COST_FLOWS : COST_STALLED_FLOWS);
    return cost;
}

/* Of those that are being read the latest goes, so that however slow a reader is, it gets to an
 * end.
 */
static struct snapshot *choose(convoy_feed *feed, bool spares_newest)
{
    struct snapshot *best = NULL;
    enum cost least = COST_TOO_MUCH;
    for (struct snapshot *each = feed->snapshots; each < feed->snapshots + SNAPSHOTS; each++) {
        enum cost cost = cost_of(feed, each, spares_newest);
        if (cost < least ||
            (cost == least && cost == COST_FLOWS && each->version.number > best->version.number)) {
            best = each;
            least = cost;
        }
    }
    return best;
}

convoy_status snapshot_take(convoy_feed *feed, size_t size, bool spares_newest,
                            struct snapshot **taken)
{
    struct snapshot *snapshot = *taken = choose(feed, spares_newest);
    if (!snapshot)
        return fail(CONVOY_ERR_RESOURCE, "the feed's snapshots are all held by messages from "
                                         "convoy_fetch; receive or discard those");
    list_each_safe (struct flow, flow, &feed->outflows, node)
        if (flow->snapshot == snapshot)
            flow_stop(feed, flow);
    if (feed->newest == snapshot)
        feed->newest = NULL;
    *snapshot = (struct snapshot){.bytes = snapshot->bytes, size, snapshot->capacity};
    if (size <= snapshot->capacity && size >= snapshot->capacity / 2)
        return CONVOY_OK;
    void *bytes;
    size_t capacity = MAX(size, size + MIN(size / 16, MIB)); /* metadata tends to grow */
    convoy_free(feed->member, snapshot->bytes);
    convoy_status status = convoy_alloc(feed->member, capacity, &bytes);
    snapshot->bytes = bytes;
    snapshot->capacity = bytes ? capacity : 0;
    return status;
}
