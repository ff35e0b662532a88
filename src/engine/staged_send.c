/* Sends GPU tensors: packs them ahead of the link, lends them, or ships them in parcels. */
#include "engine/staging.h"

#include "engine/transfer.h"

#include <string.h>

#define BOUNCE_PIECE (4 * MIB)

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
    if (!pipeline->on_loan) {
        if (pipeline->cursor.left <= EAGER_MAX && !staging->pinned &&
            staging->work.devices->pinned_in_use < PACK_AHEAD_BUDGET)
            pack(staging);
        while (first_is_packed(staging))
            pipeline->ready++;
    }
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

void staged_send_take_pull(struct staging *staging, const struct frame *frame)
{
    struct pipeline *pipeline = &staging->pipeline;
    struct peer *peer = staging->request->transfer.peer;
    if (pipeline->on_loan) {
        pipeline_restart(staging);
    } else if (frame->variant == PULL_BORROWING && pipeline_suits_loans(staging, peer)) {
        pipeline->on_loan = true;
        pipeline->direct = !shares_host(peer);
    }
}

void staged_send_take_return(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    if (pipeline->on_loan && pipeline->ended < pipeline->ready)
        pipeline->ended++;
}

/* Where the next piece is packed. A GPU reaches only its own buffer, so a change of GPU waits until
 * the old one is idle. */
static char *bounce_memory(struct staging *staging, int gpu)
{
    struct work *work = &staging->work;
    struct pipeline *pipeline = &staging->pipeline;
    if (staging->bounce && staging->bounce->gpu != gpu) {
        if (pipeline->ended < pipeline->begun)
            return NULL;
        block_give_back(work->devices, staging->bounce);
        staging->bounce = NULL;
    }
    size_t size = MIN(staging->size, PIECES * BOUNCE_PIECE);
    if (!staging->bounce &&
        !(staging->bounce = block_take(work->devices, gpu, false, size, &work->fault)))
        return NULL;
    return staging->bounce->memory + pipeline->begun % PIECES * (staging->bounce->size / PIECES);
}

/* A piece lies within one tensor: it is all of it, or else a part in the bounce buffer. */
static bool begin_loan(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    struct devices *devices = staging->work.devices;
    struct piece *piece = pipeline_piece(staging, pipeline->begun);
    struct cursor after = pipeline->cursor;
    size_t offset, size = cursor_step(&after, after.left, &offset);
    const struct layout *tensor = after.tensor;
    if (offset == 0 && tensor->contiguous &&
        loan_make(devices, tensor->gpu, tensor->data, size, &piece->loan)) {
        pipeline->cursor = after;
        return true;
    }
    char *memory = bounce_memory(staging, tensor->gpu);
    if (!memory)
        return false;
    piece->size = MIN(size, staging->bounce->size / PIECES);
    /* The receiver refuses a loan without an allocation, and so learns that there is no IPC. */
    if (!loan_make(devices, tensor->gpu, memory, piece->size, &piece->loan))
        piece->loan = (struct loan){.size = piece->size};
    pipeline_copy(staging, piece, memory, LAYOUT_READ);
    return true;
}

static bool begin_parcel(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    struct piece *piece = pipeline_piece(staging, pipeline->begun);
    if (!piece->crate)
        piece->crate = crate_take(staging->request->transfer.peer);
    if (!piece->crate || piece->crate->state != CRATE_AT_REST)
        return false;
    piece->size = MIN(pipeline->cursor.left, PARCEL_MAX);
    pipeline_copy(staging, piece, piece->crate->parcel.memory, LAYOUT_READ);
    return true;
}

static bool write_loan(const struct transfer *send, const void *loan, size_t length)
{
    struct link *link = send->peer->link;
    void *payload = link->methods->reserve(link, length);
    if (!payload)
        return false;
    memcpy(payload, loan, length);
    link->methods->commit(
        link,
        &(struct frame){.kind = FRAME_LOAN, .length = (uint32_t)length, .count = send->number});
    return true;
}

/* A parcel's end may come after its return. Waiting for it leaves MPI nothing to finish later. */
static bool is_all_returned(const struct pipeline *pipeline)
{
    if (pipeline->cursor.left > 0 || pipeline->ended < pipeline->begun)
        return false;
    for (const struct piece *piece = pipeline->pieces; piece < pipeline->pieces + PIECES; piece++)
        if (piece->crate && piece->crate->state == CRATE_MOVING)
            return false;
    return true;
}

static bool lend_first(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    const struct transfer *send = &staging->request->transfer;
    struct piece *piece = pipeline_piece(staging, pipeline->ready);
    uint64_t size = piece->size;
    if (!(pipeline->direct ? write_loan(send, &size, sizeof size)
                           : write_loan(send, &piece->loan, sizeof piece->loan)))
        return false;
    if (pipeline->direct)
        crate_ship(send->peer, piece->crate, size, true);
    pipeline->ready++;
    return true;
}

bool staged_send_lend(struct staging *staging, bool *done)
{
    struct pipeline *pipeline = &staging->pipeline;
    const struct transfer *send = &staging->request->transfer;
    if (!staging->streams_passed || pipeline->recalled ||
        (pipeline->direct && direct_open(send->peer) == DIRECT_OPENING))
        return false;
    if (is_all_returned(pipeline))
        return *done = write_loan(send, "", 0);
    while (pipeline->cursor.left > 0 && pipeline->begun < pipeline->ended + PIECES &&
           !work_failed(&staging->work) &&
           (pipeline->direct ? begin_parcel(staging) : begin_loan(staging)))
        pipeline->begun++;
    if (pipeline->direct && direct_open(send->peer) == DIRECT_CLOSED)
        return pipeline->recalled = write_loan(send, &(uint64_t){0}, sizeof(uint64_t));
    if (first_is_packed(staging))
        return lend_first(staging);
    if (work_failed(&staging->work))
        staging_wake(staging);
    return false;
}
