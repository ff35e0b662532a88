/* GPU tensors as the sink of a message: unpacks them behind the link. */
#include "gpu/internal.h"

#include <string.h>

static bool is_ready(const struct payload *payload)
{
    return staging_of(payload)->streams_passed;
}

/* Where the next piece to unpack lies. NULL if it has not come. */
static char *first_filled(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    if (!staging->streams_passed || pipeline->ready == pipeline->begun)
        return NULL;
    return pipeline_memory(staging, pipeline->ready);
}

bool sink_advance(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    size_t ready = pipeline->ready, ended = pipeline->ended;
    for (char *memory; (memory = first_filled(staging)); pipeline->ready++)
        pipeline_copy(staging, pipeline_piece(staging, pipeline->ready), memory, LAYOUT_WRITE);
    while (pipeline->ended < pipeline->ready &&
           work_passed(&staging->work, &pipeline_piece(staging, pipeline->ended)->fence))
        pipeline->ended++;
    if (pipeline->ended < pipeline->begun)
        staging_wake(staging);
    return pipeline->ready != ready || pipeline->ended != ended;
}

static bool has_room(const struct payload *payload)
{
    const struct staging *staging = staging_of(payload);
    /* A frame may end in the piece after the one that is being filled. */
    return staging->pipeline.begun + 2 <= staging->pipeline.ended + PIECES;
}

/* After an error the bytes go nowhere, and the receive fails once all have come. */
static void fill(struct payload *payload, const void *from, size_t size)
{
    struct staging *staging = staging_of(payload);
    struct pipeline *pipeline = &staging->pipeline;
    for (size_t done = 0, part; done < size; done += part) {
        char *memory = pipeline_memory(staging, pipeline->begun);
        if (!memory)
            return;
        part = MIN(size - done, PINNED_PIECE - pipeline->used);
        memcpy(memory + pipeline->used, (const char *)from + done, part);
        pipeline->used += part;
        pipeline->left -= part;
        if (pipeline->left > 0 && pipeline->used < PINNED_PIECE)
            continue;
        pipeline_piece(staging, pipeline->begun++)->size = pipeline->used;
        pipeline->used = 0;
        sink_advance(staging);
    }
}

const struct payload_methods sink_methods = {
    .write = fill, .is_ready = is_ready, .has_room = has_room, .rewind = pipeline_rewind};
