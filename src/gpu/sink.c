/* GPU tensors as the sink of a message: unpacks them behind the link, from pinned memory or
 * straight from the sender's window. */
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
    const char *fetched = pipeline_piece(staging, pipeline->ready)->fetched;
    return fetched ? (char *)fetched : pipeline_memory(staging, pipeline->ready);
}

bool sink_unpack(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    size_t ready = pipeline->ready, ended = pipeline->ended;
    for (char *memory; (memory = first_filled(staging)); pipeline->ready++)
        pipeline_copy(staging, pipeline_piece(staging, pipeline->ready), memory, LAYOUT_WRITE);
    for (; pipeline->ended < pipeline->ready; pipeline->ended++) {
        struct piece *piece = pipeline_piece(staging, pipeline->ended);
        if (!work_passed(&staging->work, &piece->fence))
            break;
        if (piece->fetched)
            pipeline->was_revoked |= !view_return(pipeline->view, &piece->ticket);
    }
    if (pipeline->ended < pipeline->begun)
        staging_wake(staging);
    return pipeline->ready != ready || pipeline->ended != ended;
}

bool sink_advance(struct staging *staging)
{
    bool moved = sink_unpack(staging);
    receive_resume(staging->transfer);
    return moved;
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
        *pipeline_piece(staging, pipeline->begun++) = (struct piece){.size = pipeline->used};
        pipeline->used = 0;
        sink_unpack(staging);
    }
}

/* ---- Tickets ---- */

static enum payload_answer consider(struct payload *payload, const void *offered)
{
    struct staging *staging = staging_of(payload);
    struct pipeline *pipeline = &staging->pipeline;
    struct window_key key;
    memcpy(&key, offered, sizeof key);
    if (!pipeline->view && staging->work.is_on_one)
        pipeline->view = work_view(&staging->work, &key);
    enum view_state state = pipeline->view ? view_poll(pipeline->view) : VIEW_FAILED;
    if (state != VIEW_OPENING)
        return state == VIEW_OPEN ? PAYLOAD_ACCEPTS : PAYLOAD_DECLINES;
    staging_wake(staging);
    return PAYLOAD_UNDECIDED;
}

static bool fetch(struct payload *payload, const void *ticket, size_t size)
{
    struct staging *staging = staging_of(payload);
    struct pipeline *pipeline = &staging->pipeline;
    struct piece piece = {.size = size};
    memcpy(&piece.ticket, ticket, sizeof piece.ticket);
    piece.fetched = view_find(pipeline->view, &piece.ticket, size);
    /* A short one would move later pieces beyond the pinned memory. */
    if (!piece.fetched || pipeline->used > 0 || size < MIN(pipeline->left, PINNED_PIECE))
        return false;
    *pipeline_piece(staging, pipeline->begun++) = piece;
    pipeline->left -= size;
    sink_unpack(staging);
    return true;
}

static bool has_fetched_all(const struct payload *payload)
{
    const struct pipeline *pipeline = &staging_of(payload)->pipeline;
    return pipeline->ended == pipeline->begun && !pipeline->was_revoked;
}

const struct payload_methods sink_methods = {
    .write = fill,
    .is_ready = is_ready,
    .has_room = has_room,
    .rewind = pipeline_rewind,
    .tickets = &(const struct payload_tickets){
        .consider = consider, .fetch = fetch, .has_fetched_all = has_fetched_all}};
