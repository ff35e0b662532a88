/* GPU tensors as the source of a message: packs them ahead of the link, into the window if the sink
 * can read that, and else into pinned memory. */
#include "gpu/internal.h"

#include "shm/stores.h"

#include <string.h>

/* Small messages are packed while they queue, as long as this little is pinned. */
#define PACK_AHEAD_BUDGET (64 * MIB)

/* The two GPUs' copies overlap, but each piece costs both a launch and a wait. */
enum { PIECES_IN_WINDOW = 4 };

static void take_back(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    for (; pipeline->returned < pipeline->ended; pipeline->returned++) {
        struct piece *piece = pipeline_piece(staging, pipeline->returned);
        if (piece->slots.slots && window_readers(work_window(&staging->work), &piece->ticket))
            return;
        work_free(&staging->work, &piece->slots);
    }
}

/* It waits only for slots that its own reader has, so a frozen peer holds up no other. NULL if it
 * must wait, or has failed. */
static char *find_room(struct staging *staging, struct piece *piece)
{
    struct pipeline *pipeline = &staging->pipeline;
    if (pipeline->gives_tickets) {
        size_t slots = MIN(DIVIDE_UP(pipeline->payload.size, SLOT_SIZE), SLOTS);
        size_t size = MIN(pipeline->left, DIVIDE_UP(slots, PIECES_IN_WINDOW) * SLOT_SIZE);
        piece->slots = work_take_slots(&staging->work, size, pipeline->reader);
        piece->size = piece->slots.size;
        if (piece->slots.memory || window_serves(work_window(&staging->work), pipeline->reader))
            return piece->slots.memory;
    }
    piece->size = MIN(pipeline->left, PINNED_PIECE);
    return pipeline_memory(staging, pipeline->begun);
}

static void pack(struct staging *staging)
{
    struct pipeline *pipeline = &staging->pipeline;
    take_back(staging);
    while (pipeline->left > 0 && pipeline->begun < pipeline->returned + PIECES &&
           !work_failed(&staging->work)) {
        struct piece *piece = pipeline_piece(staging, pipeline->begun);
        char *memory = find_room(staging, piece);
        if (!memory)
            return;
        pipeline->begun++;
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
    if (pipeline->payload.size <= EAGER_MAX && pipeline->begun == 0 &&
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

/* ---- Tickets ---- */

static bool offer(struct payload *payload, void *to)
{
    struct work *work = &staging_of(payload)->work;
    struct window_key key;
    if (!work->is_on_one || payload->size <= EAGER_MAX ||
        !window_find_key(work->devices, work->gpu, &key))
        return false;
    memcpy(to, &key, sizeof key);
    return true;
}

static void note_acceptance(struct payload *payload, convoy_id reader)
{
    struct pipeline *pipeline = &staging_of(payload)->pipeline;
    pipeline->gives_tickets = true;
    pipeline->reader = reader;
}

static bool has_ticket(struct payload *payload)
{
    struct staging *staging = staging_of(payload);
    return count_available(payload) > 0 &&
           pipeline_piece(staging, staging->pipeline.ended)->slots.slots;
}

static void issue(struct payload *payload, void *ticket)
{
    struct staging *staging = staging_of(payload);
    struct piece *piece = pipeline_piece(staging, staging->pipeline.ended++);
    piece->ticket = window_issue(work_window(&staging->work), piece->slots.slots, 1);
    memcpy(ticket, &piece->ticket, sizeof piece->ticket);
}

static bool has_all_back(struct payload *payload)
{
    struct staging *staging = staging_of(payload);
    take_back(staging);
    return staging->pipeline.returned == staging->pipeline.ended;
}

const struct payload_methods source_methods = {
    .read = read_piece,
    .available = count_available,
    .tickets = &(const struct payload_tickets){.offer = offer,
                                               .note_acceptance = note_acceptance,
                                               .has_ticket = has_ticket,
                                               .issue = issue,
                                               .has_all_back = has_all_back}};
