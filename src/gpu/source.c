/* GPU tensors as the source of a message: packs them ahead of the link. */
#include "gpu/internal.h"

#include "shm/stores.h"

/* Small messages are packed while they queue, as long as this little is pinned. */
#define PACK_AHEAD_BUDGET (64 * MIB)

static void pack(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    for (char *memory; pipeline->left > 0 && pipeline->begun < pipeline->ended + PIECES &&
                       (memory = pipeline_memory(staging, pipeline->begun));) {
        struct piece *piece = pipeline_piece(staging, pipeline->begun++);
        piece->size = MIN(pipeline->left, PINNED_PIECE);
        pipeline->left -= piece->size;
        pipeline_copy(staging, piece, memory, LAYOUT_READ);
    }
}

static bool first_is_packed(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    return pipeline->ready < pipeline->begun &&
           work_passed(&staging->work, &pipeline_piece(staging, pipeline->ready)->fence) &&
           !work_failed(&staging->work);
}

bool source_advance(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    size_t ready = pipeline->ready;
    if (pipeline->left <= EAGER_MAX && !staging->pinned &&
        staging->work.devices->pinned_in_use < PACK_AHEAD_BUDGET)
        pack(staging);
    while (first_is_packed(staging))
        pipeline->ready++;
    if (work_failed(&staging->work)) {
        struct fault fault = staging->work.fault;
        send_withdraw(staging->transfer, &fault);
        return true;
    }
    if (pipeline->ready < pipeline->begun)
        staging_wake(staging);
    return pipeline->ready != ready;
}

static size_t count_available(struct payload *payload)
{
    struct staging *staging = staging_of(payload);
    struct pipeline *pipeline = &staging->pipeline;
    if (!staging->streams_passed)
        return 0;
    pack(staging);
    if (work_failed(&staging->work))
        staging_wake(staging);
    return pipeline->ended < pipeline->ready
               ? pipeline_piece(staging, pipeline->ended)->size - pipeline->used
               : 0;
}

static void read_piece(struct payload *payload, void *to, size_t size, struct stores *stores)
{
    struct staging *staging = staging_of(payload);
    struct pipeline *pipeline = &staging->pipeline;
    stores_copy(stores, to, pipeline_memory(staging, pipeline->ended) + pipeline->used, size);
    pipeline->used += size;
    if (pipeline->used == pipeline_piece(staging, pipeline->ended)->size) {
        pipeline->used = 0;
        pipeline->ended++;
    }
}

const struct payload_methods source_methods = {.read = read_piece, .available = count_available};
