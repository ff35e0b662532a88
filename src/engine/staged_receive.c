/* Receives into GPU tensors: unpacks them behind the link, or copies them from loans and parcels.
 */
#include "engine/staging.h"

#include "engine/transfer.h"

#include <inttypes.h>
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
    peer_note_frame(peer, &(struct frame){.kind = FRAME_PULL,
                                          .variant = !peer->in.cannot_borrow &&
                                                             pipeline_suits_loans(staging, peer)
                                                         ? PULL_BORROWING
                                                         : 0,
                                          .count = message->number});
}

/* Where the next piece to unpack lies. NULL if it has not come. */
static char *first_filled(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    const struct crate *crate = pipeline_piece(staging, pipeline->ready)->crate;
    if (!staging->streams_passed || pipeline->ready == pipeline->begun)
        return NULL;
    if (!crate)
        return pipeline_memory(staging, pipeline->ready);
    return crate->state == CRATE_AT_REST ? crate->parcel.memory : NULL;
}

bool staged_receive_advance(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    const convoy_message *message = staging->request->transfer.message;
    size_t ready = pipeline->ready, ended = pipeline->ended;
    for (char *memory; (memory = first_filled(staging)); pipeline->ready++)
        pipeline_copy(staging, pipeline_piece(staging, pipeline->ready), memory, LAYOUT_WRITE);
    for (; pipeline->ended < pipeline->ready &&
           work_passed(&staging->work, &pipeline_piece(staging, pipeline->ended)->fence);
         pipeline->ended++)
        if (pipeline->on_loan && !staging->ending)
            peer_note(message->peer, FRAME_RETURN, 0, 0, message->number);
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

static void refuse_loans(struct staging *staging, const char *reason)
{
    convoy_message *message = staging->request->transfer.message;
    struct peer *peer = message->peer;
    log_line(&peer->member->settings.log, LOG_WARNING,
             "GPU tensors from member %" PRIu64 " (%s) now come through host memory: %s", peer->id,
             peer->card.name, reason);
    peer->in.cannot_borrow = true;
    pipeline_restart(staging);
    receive_refuse_loans(message);
}

static bool read_parcel_size(const void *payload, size_t length, uint64_t *size)
{
    struct reader reader = reader_of(payload, length);
    *size = get_u64(&reader);
    return !reader.failed && *size <= PARCEL_MAX;
}

/* A parcel is received all the same, since its sender cannot take it back. */
bool staged_receive_drop(struct peer *peer, const void *payload, size_t length)
{
    uint64_t size;
    if (shares_host(peer))
        return true;
    if (!read_parcel_size(payload, length, &size))
        return false;
    struct crate *crate = size > 0 ? crate_take(peer) : NULL;
    if (crate) {
        crate_ship(peer, crate, size, false);
        crate_release(peer->member, crate);
    }
    return true;
}

static bool await_parcel(struct staging *staging, const void *payload, size_t length)
{
    struct pipeline *pipeline = &staging->pipeline;
    convoy_message *message = staging->request->transfer.message;
    struct peer *peer = message->peer;
    struct piece *piece = pipeline_piece(staging, pipeline->begun);
    uint64_t size;
    if (!read_parcel_size(payload, length, &size) || size > message->size - message->received)
        return false;
    if (size == 0 || !pipeline_suits_loans(staging, peer) ||
        (!piece->crate && !(piece->crate = crate_take(peer)))) {
        pipeline_restart(staging);
        receive_refuse_loans(message);
        return true;
    }
    crate_ship(peer, piece->crate, size, false);
    piece->size = size;
    pipeline->on_loan = pipeline->direct = true;
    pipeline->begun++;
    message->received += size;
    staging_wake(staging);
    return true;
}

bool staged_receive_borrow(struct staging *staging, const void *payload, size_t length)
{
    struct pipeline *pipeline = &staging->pipeline;
    convoy_message *message = staging->request->transfer.message;
    struct loan loan;
    if (pipeline->begun == pipeline->ended + PIECES)
        return false;
    if (!shares_host(message->peer))
        return await_parcel(staging, payload, length);
    if (length != sizeof loan)
        return false;
    memcpy(&loan, payload, sizeof loan);
    if (loan.size == 0 || loan.size > pipeline->cursor.left)
        return false;
    if (loan.allocation.size == 0) {
        refuse_loans(staging, "it cannot export GPU memory");
        return true;
    }
    struct cursor after = pipeline->cursor;
    size_t offset;
    if (cursor_step(&after, loan.size, &offset) != loan.size || !after.tensor->gpu ||
        loan.offset > loan.allocation.size || loan.size > loan.allocation.size - loan.offset)
        return false;

    struct fault fault = {0};
    char *memory =
        loan_map(staging->work.devices, after.tensor->gpu, message->peer->id, &loan, &fault);
    if (!memory) {
        refuse_loans(staging, fault.text);
        return true;
    }
    struct piece *piece = pipeline_piece(staging, pipeline->begun++);
    pipeline->on_loan = true;
    pipeline->ready++;
    piece->size = loan.size;
    pipeline_copy(staging, piece, memory, LAYOUT_WRITE);
    message->received += loan.size;
    return true;
}
