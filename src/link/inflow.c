/* Takes in a stream's batches from all its rails, and hands their frames on, once and in order.
 *
 * A batch that comes in its turn is shown to the host while it is still in the transport's buffer.
 * What is not used there is kept: in the tensor that awaits it, if one does, or else in a block.
 *
 * A batch on loan is read into either. It counts as received only when the sender, having heard
 * that the read has ended, says that the loan stood until then. All that is a matter of one rail:
 * if it closes before, the batch comes again. */
#include "link/internal.h"

#include <string.h>

#define MALFORMED "a batch arrived that makes no sense"

static struct batch *first_ready(const struct inflow *in)
{
    struct batch *batch = list_first(&in->arrived, struct batch, node);
    return batch && batch->number < in->received ? batch : NULL;
}

const void *inflow_peek(struct rail *rail, struct frame *frame)
{
    struct stream *stream = stream_of(rail);
    struct inflow *in = &stream->in;
    const struct batch *batch = in->head;
    /* A track that has failed may still be reading into a tensor. */
    if (!batch || unlikely(stream->has_failed_track && stream->link->links->reads > 0))
        return NULL;
    rail->borrowed = batch->is_run && !batch->bytes;
    if (!batch->is_run) {
        memcpy(frame, batch->bytes + in->done, sizeof *frame);
        in->step = RECORD_SIZE(frame->length);
        return batch->bytes + in->done + sizeof *frame;
    }
    *frame = batch->frame;
    in->step = frame->length = (uint32_t)MIN(batch->size - in->done, frame->length);
    return batch->bytes ? batch->bytes + in->done : stream_filler;
}

bool link_has_peeked_far(const struct link *link)
{
    const struct batch *head = link->stream ? link->stream->in.head : NULL;
    return head && head->area && head->area->far;
}

void inflow_consume(struct rail *rail)
{
    struct stream *stream = stream_of(rail);
    struct inflow *in = &stream->in;
    struct batch *batch = in->head;
    in->done += in->step;
    if (in->done < batch->size)
        return;
    in->freed += batch_cost(batch);
    if (!list_empty(&batch->node))
        batch_free(batch);
    in->head = first_ready(in);
    in->done = 0;
    if (unlikely(in->freed - in->told_freed >= HOLD_LIMIT / 4) && stream->lead) {
        stream->lead->flow.owes_news = true;
        stream_wake(stream);
    }
}

/* ---- Order ---- */

static void owe_news(struct track *track)
{
    track->flow.owes_news = true;
    stream_wake(track->link->stream);
}

void inflow_answer(struct track *track)
{
    track->flow.answers = true;
    track->flow.asked_at = (uint32_t)(now_of(track->link) / BATCH_CLOCK_UNIT);
    owe_news(track);
}

/* `batch` has become whole by what came on this track, and so may those after it. */
static void close_gap(struct track *track, struct batch *batch)
{
    struct inflow *in = &track->link->stream->in;
    for (; batch && batch->number == in->received && !batch->track;
         batch = list_next(&in->arrived, batch, struct batch, node)) {
        in->received++;
        if (batch->asks)
            owe_news(track);
    }
    in->head = first_ready(in);
}

/* The batch of that number if it is there, or else the last before it; NULL if there is neither. */
static struct batch *find_up_to(const struct inflow *in, uint64_t number)
{
    for (struct list *node = in->arrived.previous; node != &in->arrived; node = node->previous)
        if (container_of(node, struct batch, node)->number <= number)
            return container_of(node, struct batch, node);
    return NULL;
}

static void enlist(struct inflow *in, struct batch *batch)
{
    struct batch *before = find_up_to(in, batch->number);
    list_append(before ? before->node.next : in->arrived.next, &batch->node);
}

/* ---- Where batches are kept ---- */

/* Only a card can write to far memory, and only a collective's executor knows not to read it. */
static bool land(struct batch *run, bool is_read)
{
    const struct link *link = run->stream->link;
    struct area *landing = run->is_run && run->place.key && link->rail
                               ? table_get(&link->links->landings, run->place.key)
                               : NULL;
    if (!landing || (landing->far && (!is_read || run->frame.kind != FRAME_COLLECTIVE)) ||
        run->place.offset > landing->size || run->size > landing->size - run->place.offset)
        return false;
    landing->used = true;
    batch_place(run, landing, landing->base + run->place.offset);
    return true;
}

static struct batch *copy_of(const struct batch *passing)
{
    struct batch *batch = batch_create(passing->stream);
    if (!batch)
        return NULL;
    batch->number = passing->number;
    batch->size = passing->size;
    batch->is_run = passing->is_run;
    batch->asks = passing->asks;
    batch->frame = passing->frame;
    batch->place = passing->place;
    return batch;
}

/* Copies what is left of it from byte `done` on. NULL if memory ran out. */
static struct batch *keep(const struct batch *passing, size_t done, bool may_land)
{
    struct inflow *in = &passing->stream->in;
    struct batch *batch = copy_of(passing);
    if (!batch)
        return NULL;
    if (!(may_land && land(batch, false)) && !block_house(&in->block, batch)) {
        batch_free(batch);
        return NULL;
    }
    memcpy(batch->bytes + done, passing->bytes + done, batch->size - done);
    enlist(in, batch);
    return batch;
}

void links_expect(struct links *links, uint64_t key, const struct region *region)
{
    struct area *landing =
        table_get(&links->landings, key) ? NULL : area_create(AREA_LANDING, region);
    if (landing && !table_put(&links->landings, key, landing))
        area_free(landing);
}

bool links_withdraw(struct links *links, uint64_t key)
{
    struct area *landing = table_get(&links->landings, key);
    if (!landing)
        return false;
    table_remove(&links->landings, key);
    for (struct batch *run; (run = list_first(&landing->batches, struct batch, area_node));) {
        if (run->track && !run->read.has_ended)
            upkeep_lose(run->track, NO_FAULT);
        else
            batch_place(run, NULL, NULL);
    }
    bool was_used = landing->used;
    area_free(landing);
    return was_used;
}

/* ---- Reads ---- */

static bool has_whole_records(const char *records, size_t size)
{
    struct frame frame = {0};
    for (size_t done = 0; done < size; done += RECORD_SIZE(frame.length)) {
        memcpy(&frame, records + done, MIN(sizeof frame, size - done));
        if (frame.length > FRAME_MAX || RECORD_SIZE(frame.length) > size - done)
            return false;
    }
    return true;
}

static const char *begin_read(struct track *track, const struct batch *offer, struct reader rest,
                              bool may_land)
{
    struct inflow *in = &offer->stream->in;
    uint64_t address = get_u64(&rest);
    struct reader key = get_block(&rest);
    if (rest.failed || !track->rail->network->read)
        return MALFORMED;
    struct batch *batch = copy_of(offer);
    if (!batch)
        return NULL;
    const struct pin *pin =
        may_land && land(batch, true) ? area_pin(batch->area, track->transport) : NULL;
    if (!pin && block_house(&in->block, batch))
        pin = area_pin(batch->area, track->transport);
    if (!pin) {
        batch_free(batch);
        return "memory cannot be pinned for it (ulimit -l)";
    }
    in->charged += batch_cost(batch);
    batch->track = track;
    batch->end = track->flow.arrived;
    batch->read = (struct read){
        .to = batch->bytes, .pin = pin->handle, .size = batch->size, .is_far = batch->area->far};
    enlist(in, batch);
    list_append(&track->flow.reads, &batch->track_node);
    track->link->links->reads++;
    track->rail->network->read(track->rail, &batch->read, address, key);
    return NULL;
}

static void end_read(struct batch *batch)
{
    list_remove(&batch->track_node);
    batch->track->link->links->reads--;
    batch->track = NULL;
}

uint32_t inflow_count_taken(const struct track *track)
{
    list_each (struct batch, batch, &track->flow.reads, track_node)
        if (!batch->read.has_ended)
            return batch->end - (uint32_t)batch_cost(batch);
    return track->flow.arrived;
}

static const char *confirm_reads(struct track *track, uint32_t stood)
{
    list_each_safe (struct batch, batch, &track->flow.reads, track_node) {
        if (!has_reached(stood, batch->end))
            break;
        if (!batch->read.has_ended ||
            (!batch->is_run && !has_whole_records(batch->bytes, batch->size)))
            return MALFORMED;
        end_read(batch);
        close_gap(track, batch);
    }
    return NULL;
}

void inflow_forget(struct stream *stream, struct track *track)
{
    list_each_safe (struct batch, batch, &track->flow.reads, track_node) {
        end_read(batch);
        stream->in.charged -= list_empty(&batch->node) ? 0 : batch_cost(batch);
        batch_free(batch);
    }
}

/* ---- Arrival ---- */

static bool can_show(const struct batch *passing)
{
    const struct link *link = passing->stream->link;
    const struct inflow *in = &passing->stream->in;
    /* The host could not withdraw a landing from in here while a card writes to it. */
    return link->links->reader && link->rail && link->links->reads == 0 &&
           passing->number == in->received && list_empty(&in->arrived) &&
           (uintptr_t)passing->bytes % PAYLOAD_ALIGNMENT == 0;
}

static void show(struct batch *passing)
{
    struct stream *stream = passing->stream;
    struct inflow *in = &stream->in;
    in->received++;
    in->head = passing;
    stream->link->links->reader(stream->link);
    if (in->head && !(in->head = keep(passing, in->done, true)))
        in->received--;
}

static const char *take_batch(struct track *track, const struct batch_header *header,
                              struct reader rest)
{
    struct stream *stream = track->link->stream;
    struct inflow *in = &stream->in;
    struct batch passing = {.stream = stream,
                            .number = header->number,
                            .size = header->size,
                            .is_run = header->kind == BATCH_RUN,
                            .asks = header->flags & BATCH_ASKS};
    list_init(&passing.node);
    if (passing.is_run) {
        get_bytes(&rest, &passing.frame, sizeof passing.frame);
        get_bytes(&rest, &passing.place, sizeof passing.place);
    }
    bool lends = header->flags & BATCH_LENDS;
    passing.bytes = (char *)rest.data;
    if (rest.failed || passing.size == 0 || (!lends && rest.left != passing.size) ||
        (passing.is_run ? passing.frame.length == 0 || passing.frame.length > FRAME_MAX
                        : !lends && !has_whole_records(passing.bytes, passing.size)))
        return MALFORMED;

    struct batch *twin = passing.number < in->received ? NULL : find_up_to(in, passing.number);
    twin = twin && twin->number == passing.number ? twin : NULL;
    if (passing.number < in->received || (twin && !twin->track)) {
        if (lends) /* there is nothing to read */
            inflow_answer(track);
        return NULL;
    }
    if (twin) { /* its sender has given that track up, and may have changed the bytes since */
        list_remove(&twin->node);
        in->charged -= batch_cost(twin);
        if (twin->track->rail) /* or it is draining just now */
            rail_fail(twin->track->rail, NO_FAULT);
    }
    /* The sender's last frame may begin just below the limit. */
    if (in->charged - in->freed > HOLD_LIMIT + BATCH_MAX)
        return "it sent more than there is room for";
    if (lends)
        return begin_read(track, &passing, rest, !twin);
    in->charged += batch_cost(&passing);
    struct batch *kept;
    if (can_show(&passing))
        show(&passing);
    else if ((kept = keep(&passing, 0, !twin)))
        close_gap(track, kept);
    return NULL;
}

const char *inflow_arrive(struct track *track, const struct batch_header *header,
                          struct reader rest)
{
    struct flow *flow = &track->flow;
    struct stream *stream = track->link->stream;
    if (header->sent != flow->arrived)
        return "batches arrived out of order";
    if (header->kind >= BATCH_KINDS || header->size > BATCH_BODY_MAX ||
        !stripe_take_news(track, header) || !outflow_take_news(stream, header))
        return MALFORMED;
    const char *error = confirm_reads(track, header->stood);
    if (error || header->kind == BATCH_NEWS)
        return error;
    flow->arrived += (uint32_t)(BATCH_OVERHEAD + header->size);
    if ((header->flags & (BATCH_ASKS | BATCH_LENDS)) == BATCH_ASKS)
        inflow_answer(track);
    return header->kind == BATCH_PING ? NULL : take_batch(track, header, rest);
}
