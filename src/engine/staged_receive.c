/* Receives into GPU tensors: unpacks them behind the link. */
#include "engine/staging.h"

#include "engine/transfer.h"

#include <string.h>

void staged_receive_pull(struct staging *staging)
{
    convoy_message *message = staging->request->transfer.message;
    struct peer *peer = message->peer;
    message->unpulled = !staging->streams_passed;
    if (message->unpulled)
        return;
    /* Its tensors come after those of all that were pulled meanwhile. */
    list_remove(&message->peer_item.node);
    list_append(&peer->in.pulled, &message->peer_item.node);
    peer_note(peer, FRAME_PULL, 0, 0, message->number);
}

/* Where the next piece to unpack lies. NULL if it has not come. */
static char *first_filled(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    if (!staging->streams_passed || pipeline->ready == pipeline->begun)
        return NULL;
    return pipeline_memory(staging, pipeline->ready);
}

bool staged_receive_advance(struct staging *staging)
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

bool staged_receive_has_room(const struct staging *staging)
{
    /* A frame may end in the piece after the one that is being filled. */
    return staging->pipeline.begun + 2 <= staging->pipeline.ended + PIECES;
}

/* After an error the bytes go nowhere, and the receive fails once all have come. */
void staged_receive_write(struct staging *staging, const void *from, size_t size)
{
    struct pipeline *pipeline = &staging->pipeline;
    size_t *left = &staging->request->transfer.cursor.left;
    for (size_t done = 0, part; done < size; done += part) {
        char *memory = pipeline_memory(staging, pipeline->begun);
        if (!memory)
            return;
        part = MIN(size - done, PINNED_PIECE - pipeline->used);
        memcpy(memory + pipeline->used, (const char *)from + done, part);
        pipeline->used += part;
        *left -= part;
        if (pipeline->used<PINNED_PIECE && * left> 0)
            continue;
        pipeline_piece(staging, pipeline->begun++)->size = pipeline->used;
        pipeline->used = 0;
        staged_receive_advance(staging);
    }
}
