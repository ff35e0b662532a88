/* Gathers a stream's frames into batches, and keeps each until the peer has it.
 *
 * Frames that are committed lie in a block, as records. Frames that are lent stay in their tensor,
 * and those that follow each other there make one run. */
#include "link/internal.h"

#include <string.h>

static bool has_room(const struct stream *stream)
{
    const struct outflow *out = &stream->out;
    return out->kept_cost < out->window && out->charged - out->they_freed < HOLD_LIMIT &&
           !stream->rail.error;
}

bool outflow_is_waiting(const struct stream *stream)
{
    return !list_empty(&stream->out.kept) || !has_room(stream);
}

static void seal(struct stream *stream)
{
    stream->out.filling = NULL;
    if (!stream->link->links->is_progressing)
        stripe_send(stream);
}

static void charge(struct outflow *out, size_t cost)
{
    out->kept_cost += cost;
    out->charged += cost;
}

static struct batch *begin_batch(struct stream *stream, struct area *area, char *bytes)
{
    struct outflow *out = &stream->out;
    struct batch *batch = batch_create(stream);
    if (!batch)
        return NULL;
    batch_place(batch, area, bytes);
    if (out->filling)
        seal(stream);
    batch->number = out->made++;
    list_append(&out->kept, &batch->node);
    out->filling = batch;
    out->unsent = out->unsent ? out->unsent : batch;
    charge(out, BATCH_OVERHEAD);
    stream_wake(stream);
    return batch;
}

static void grow(struct stream *stream, size_t size)
{
    struct outflow *out = &stream->out;
    out->filling->size += size;
    charge(out, size);
}

void *outflow_reserve(struct rail *rail, size_t length)
{
    struct stream *stream = stream_of(rail);
    char *record =
        has_room(stream) ? block_find_room(stream, &stream->out.block, RECORD_SIZE(length)) : NULL;
    return record ? record + sizeof(struct frame) : NULL;
}

void outflow_commit(struct rail *rail, const struct frame *frame)
{
    struct stream *stream = stream_of(rail);
    struct outflow *out = &stream->out;
    struct area *block = out->block;
    char *record = block->base + block->used;
    size_t used = sizeof *frame + frame->length, size = RECORD_SIZE(frame->length);
    memcpy(record, frame, sizeof *frame);
    memset(record + used, 0, size - used);
    struct batch *batch = out->filling;
    bool joins = batch && !batch->is_run && batch->bytes + batch->size == record &&
                 batch->size + size <= out->batch_limit;
    struct lender *escort = out->escort;
    out->escort = NULL;
    if (!joins && !(batch = begin_batch(stream, block, record)))
        return;
    block->used += size;
    grow(stream, size);
    if (escort) {
        batch->may_be_read = true;
        escort->mark = batch->number + 1;
    }
    if (batch->size + LARGE_BATCH > out->batch_limit)
        seal(stream);
}

/* ---- Loans ---- */

/* A lender's memory stays pinned from one loan to the next, unless it moves on to other tensors. */
static struct area *find_area(struct outflow *out, const struct loan *loan, size_t length)
{
    for (struct list *node = out->loans.previous; node != &out->loans; node = node->previous) {
        struct area *area = container_of(node, struct area, node);
        if (area->lender == loan->lender && loan->bytes >= area->base &&
            loan->bytes + length <= area->base + area->size)
            return area;
    }
    list_each_safe (struct area, area, &out->loans, node)
        if (area->lender == loan->lender && list_empty(&area->batches))
            area_free(area);
    struct area *area = area_create(AREA_LENT, loan->region);
    if (area) {
        area->lender = loan->lender;
        list_append(&out->loans, &area->node);
    }
    return area;
}

static bool continues(const struct batch *run, const struct frame *frame, const struct loan *loan)
{
    struct frame like = *frame;
    like.length = run->frame.length;
    return run->is_run && run->area->lender == loan->lender &&
           run->bytes + run->size == loan->bytes &&
           loan->bytes + frame->length <= run->area->base + run->area->size &&
           run->size % like.length == 0 && frame->length <= like.length &&
           memcmp(&like, &run->frame, sizeof like) == 0 && run->place.key == loan->place.key &&
           (!run->place.key || run->place.offset + run->size == loan->place.offset);
}

bool outflow_lend(struct rail *rail, const struct frame *frame, const struct loan *loan)
{
    struct stream *stream = stream_of(rail);
    struct outflow *out = &stream->out;
    if (!has_room(stream))
        return false;
    struct batch *run = out->filling;
    if (!run || !continues(run, frame, loan)) {
        struct area *area = find_area(out, loan, frame->length);
        if (!area || !(run = begin_batch(stream, area, (char *)loan->bytes))) {
            rail_fail(rail, "out of memory");
            return false;
        }
        run->is_run = run->may_be_read = true;
        run->frame = *frame;
        run->place = loan->place;
    }
    loan->lender->mark = run->number + 1;
    grow(stream, frame->length);
    /* A batch is of use only when it is whole, so they get shorter towards a tensor's end. */
    size_t rest = (size_t)(loan->region->base + loan->region->size - loan->bytes) - frame->length;
    if (run->size + run->frame.length > out->batch_limit || (rest > 0 && rest <= run->size))
        seal(stream);
    return true;
}

const char *link_reading_port(const struct link *link)
{
    const struct track *lead = link->rail && link->stream ? link->stream->lead : NULL;
    return lead && lead->flow.can_read ? lead->transport->device : NULL;
}

bool link_escort(struct link *link, size_t length, struct lender *lender)
{
    bool escorts = length >= LARGE_BATCH && link_reading_port(link);
    if (escorts)
        link->stream->out.escort = lender;
    return escorts;
}

/* The stream must go on without a gap, so the bytes are kept as a copy. A peer that may be reading
 * them is told nothing more on that rail, and so never hears that its read has stood. */
bool outflow_keep_copy(struct batch *run)
{
    struct stream *stream = run->stream;
    const char *bytes = run->bytes;
    struct far_memory *far = run->area->far;
    if (run->is_on_loan && !has_reached(run->track->flow.acknowledged, run->end))
        rail_fail(run->track->rail, NO_FAULT);
    run->may_be_read = false;
    if (block_house(&stream->out.block, run) && (far ? far->fetch(far, run->bytes, bytes, run->size)
                                                     : !!memcpy(run->bytes, bytes, run->size)))
        return true;
    rail_fail(&stream->rail, "what was lent cannot be read from the GPU");
    batch_place(run, NULL, NULL);
    return false;
}

void outflow_revoke(struct rail *rail, struct lender *lender)
{
    struct stream *stream = stream_of(rail);
    list_each_safe (struct area, area, &stream->out.loans, node) {
        if (area->lender != lender)
            continue;
        if (stream->out.filling && stream->out.filling->area == area)
            stream->out.filling = NULL;
        list_each_safe (struct batch, run, &area->batches, area_node)
            outflow_keep_copy(run);
        area_free(area);
    }
}

static bool is_any_on_loan(const struct outflow *out)
{
    list_each (struct batch, batch, &out->kept, node)
        if (batch->is_on_loan)
            return true;
    return false;
}

/* The last bytes ask for no answer, which would cost their receiver a system call and their sender
 * a round trip. Once they have left and the sender has nothing else to do, it copies them instead.
 */
static bool may_copy_rest(struct outflow *out)
{
    bool is_idle = !out->unsent && out->made == out->made_when_asked;
    out->made_when_asked = out->made;
    return is_idle && out->kept_cost < ASKING_COST && !is_any_on_loan(out);
}

bool outflow_returned(struct rail *rail, struct lender *lender)
{
    struct outflow *out = &stream_of(rail)->out;
    if (out->acknowledged < lender->mark && !may_copy_rest(out))
        return false;
    outflow_revoke(rail, lender);
    lender->mark = 0;
    return true;
}

/* ---- What becomes of batches ---- */

bool outflow_take_news(struct stream *stream, const struct batch_header *header)
{
    struct outflow *out = &stream->out;
    if (header->received > out->made - (out->filling != NULL) || header->freed > out->charged)
        return false;
    out->they_freed = MAX(out->they_freed, header->freed);
    for (; out->acknowledged < header->received; out->acknowledged++) {
        struct batch *batch = container_of(out->kept.next, struct batch, node);
        if (out->unsent == batch)
            out->unsent = list_next(&out->kept, batch, struct batch, node);
        out->kept_cost -= batch_cost(batch);
        batch_free(batch);
        stream->link->upkeep.stalled = stream->link->upkeep.stranded = 0;
    }
    return true;
}

void outflow_recall(struct stream *stream, const struct track *track)
{
    struct outflow *out = &stream->out;
    list_each (struct batch, batch, &out->kept, node) {
        if (batch->track == track) {
            batch->track = NULL;
            batch->is_on_loan = false;
        }
    }
    out->unsent = list_first(&out->kept, struct batch, node);
    stream_wake(stream);
}
