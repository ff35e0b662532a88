/* Sends GPU tensors: packs them ahead of the link. */
#include "engine/staging.h"

#include "engine/transfer.h"

#include <string.h>

/* Small messages are packed while they queue, as long as this little is pinned. */
#define PACK_AHEAD_BUDGET (64 * MIB)

static void pack(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    for (char *memory; pipeline->cursor.left > 0 && pipeline->begun < pipeline->ended + PIECES &&
                       (memory = pipeline_memory(staging, pipeline->begun));) {
        struct piece *piece = pipeline_piece(staging, pipeline->begun++);
        piece->size = MIN(pipeline->cursor.left, PINNED_PIECE);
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

bool staged_send_advance(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    size_t ready = pipeline->ready;
    if (pipeline->cursor.left <= EAGER_MAX && !staging->pinned &&
        staging->work.devices->pinned_in_use < PACK_AHEAD_BUDGET)
        pack(staging);
    while (first_is_packed(staging))
        pipeline->ready++;
    if (work_failed(&staging->work)) {
        struct fault fault = staging->work.fault;
        send_withdraw(staging->request, &fault);
        return true;
    }
    if (pipeline->ready < pipeline->begun)
        staging_wake(staging);
    return pipeline->ready != ready;
}

size_t staged_send_available(struct staging *staging)
{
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

void staged_send_read(struct staging *staging, void *to, size_t size)
{
    struct pipeline *pipeline = &staging->pipeline;
    if (size == 0)
        return;
    memcpy(to, pipeline_memory(staging, pipeline->ended) + pipeline->used, size);
    staging->request->transfer.cursor.left -= size;
    pipeline->used += size;
    if (pipeline->used == pipeline_piece(staging, pipeline->ended)->size) {
        pipeline->used = 0;
        pipeline->ended++;
    }
}
