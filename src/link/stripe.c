/* Spreads a stream's batches over its rails, and learns from the answers how fast each one is.
 *
 * A large batch takes the rail on which it would arrive first, given what is under way there. So
 * each rail gets its share of a long transfer, and a slow one gets none of a short one. */
#include "link/internal.h"

/* So that a window which holds a transfer back grows, until something else does. */
enum { WINDOW_GAIN = 4 };

/* A batch that takes longer than this holds up those on the other rails. */
#define BATCH_TIME (250 * MICROSECOND)

#define SAMPLE_TIME MILLISECOND
#define SAMPLE_COST (2 * FRAME_MAX)

static uint32_t under_way(const struct track *track)
{
    return track->flow.sent - track->flow.acknowledged;
}

/* ---- The window ---- */

void stripe_set_window(struct stream *stream, size_t window)
{
    struct links *links = stream->link->links;
    links->window_grants -= stream->out.window - LEAST_WINDOW;
    size_t most = MIN(HOLD_LIMIT, LEAST_WINDOW + WINDOW_BUDGET - links->window_grants);
    stream->out.window = CLAMP(window, LEAST_WINDOW, most);
    links->window_grants += stream->out.window - LEAST_WINDOW;
}

static void fit_to_speed(struct stream *stream)
{
    double speed = 0;
    int64_t round_trip = 0;
    size_t least_depth = 0;
    each_track (track, stream->link) {
        if (!track->flow.is_used)
            continue;
        speed += track->flow.speed;
        round_trip = MAX(round_trip, track->flow.round_trip);
        /* A read takes several trips, and each of several rails needs a few batches of its own. */
        least_depth += track->flow.can_read ? 16 * FRAME_MAX
                       : stream->width > 1  ? 8 * FRAME_MAX
                                            : 0;
    }
    size_t wanted = WINDOW_GAIN * (size_t)MIN(speed * (double)round_trip, (double)HOLD_LIMIT);
    wanted = MAX(wanted, 2 * least_depth);
    stripe_set_window(stream, MAX(wanted, 2 * FRAME_MAX * stream->link->their_depth));
    stream->link->depth = (uint16_t)(MIN(wanted, stream->out.window) / 2 / FRAME_MAX);
    size_t frames =
        stream->width > 1 ? (size_t)(speed * BATCH_TIME) / FRAME_MAX / (size_t)stream->width : 4;
    stream->out.batch_limit = CLAMP(frames, 1, 4) * RECORD_SIZE(FRAME_MAX);
}

/* ---- Measuring ---- */

/* When an answer would have come, had it not waited behind the peer's own batches. Otherwise each
 * end would shun the rail that the other uses. The clocks differ by an unknown amount, which
 * drifts. */
static int64_t discount_wait(struct flow *flow, uint32_t their_clock, int64_t now)
{
    enum { DRIFT = 10000 }; /* one part in this many */
    uint32_t lag = (uint32_t)(now / BATCH_CLOCK_UNIT) - their_clock;
    flow->least_lag += (uint32_t)((now / DRIFT / BATCH_CLOCK_UNIT) -
                                  (flow->answered_at / DRIFT / BATCH_CLOCK_UNIT));
    if (!flow->answered_at || now - flow->answered_at > 60 * SECOND ||
        !has_reached(lag, flow->least_lag))
        flow->least_lag = lag;
    flow->answered_at = now;
    return now - (int64_t)(lag - flow->least_lag) * BATCH_CLOCK_UNIT;
}

/* The rail may have been idle while an answer was late. */
static int64_t find_start(const struct flow *flow)
{
    for (size_t i = 0; i < DEPARTURES; i++)
        if (flow->departures[i].start - flow->marked < LARGE_BATCH / 2)
            return MAX(flow->departures[i].time, flow->marked_at);
    return flow->marked_at;
}

/* A speed is what was delivered in the time that the rail was busy. One sample moves it only so
 * far, since a shaper lets a burst through, and a peer may be slow to look. A rail without a
 * share gets a fresh start, at no more than the lead's speed. */
static void take_sample(struct track *track, uint32_t their_clock, int64_t now)
{
    struct flow *flow = &track->flow;
    int64_t start = find_start(flow), end = discount_wait(flow, their_clock, now);
    if (flow->acknowledged - flow->marked >= LARGE_BATCH / 2) {
        flow->sample_cost += flow->acknowledged - flow->marked;
        flow->sample_time += MAX(end - start, 0);
    }
    flow->marked = flow->acknowledged;
    flow->marked_at = end;
    if (flow->sample_cost < SAMPLE_COST ||
        (under_way(track) >= LARGE_BATCH && flow->sample_time < MAX(SAMPLE_TIME, flow->round_trip)))
        return;
    double sample =
        (double)flow->sample_cost / (double)MAX(flow->sample_time, flow->round_trip + 1);
    const struct track *lead = track->link->stream->lead;
    if (flow->is_weighed && lead && lead->flow.speed > 0)
        flow->speed = MIN(sample, lead->flow.speed);
    else
        flow->speed =
            flow->speed > 0 ? (3 * flow->speed + MIN(sample, 4 * flow->speed)) / 4 : sample;
    flow->ballasts *= flow->is_weighed;
    flow->is_weighed = false;
    flow->sample_cost = 0;
    flow->sample_time = 0;
    flow->sampled_at = now;
    fit_to_speed(track->link->stream);
}

bool stripe_take_news(struct track *track, const struct batch_header *header)
{
    struct flow *flow = &track->flow;
    struct stream *stream = track->link->stream;
    uint32_t news = header->taken - flow->acknowledged;
    if (news > under_way(track))
        return false;
    track->link->their_depth = MIN(header->depth, DEPTH_MAX);
    if (news == 0)
        return true;
    if (!has_reached(flow->acknowledged, flow->lent_until)) {
        flow->owes_news = true;
        stream_wake(stream);
    } else {
        flow->lent_until = header->taken; /* or it would wrap */
    }
    flow->acknowledged = header->taken;
    flow->silence = flow->witnessed = 0;
    bool is_timed = flow->timed_at && has_reached(flow->acknowledged, flow->timed);
    bool answers = header->flags & BATCH_ANSWERS;
    int64_t now = is_timed || answers ? now_of(track->link) : 0;
    if (is_timed) {
        int64_t trip = MAX(now - flow->timed_at, 1);
        flow->round_trip = flow->round_trip ? MIN(flow->round_trip, trip) : trip;
        flow->timed_at = 0;
    }
    if (answers)
        take_sample(track, header->clock, now);
    if (stream->width > 1 && answers && under_way(track) < LARGE_BATCH) {
        stream->has_idle_track = true;
        stream_wake(stream);
    }
    return true;
}

/* ---- Sending ---- */

static void note_departure(struct track *track, uint32_t cost, bool asks)
{
    struct flow *flow = &track->flow;
    bool was_idle = under_way(track) < LARGE_BATCH;
    bool times = !flow->timed_at || (asks && !flow->timed_asks);
    if (cost >= LARGE_BATCH / 2)
        flow->departures[flow->departure_count++ % DEPARTURES] =
            (struct departure){flow->sent, track->link->stream->clock};
    flow->sent += cost;
    flow->unasked = asks ? 0 : flow->unasked + cost;
    if (was_idle) {
        flow->marked = flow->acknowledged;
        flow->marked_at = track->link->stream->clock;
    }
    if (times) {
        flow->timed = flow->sent;
        flow->timed_at = track->link->stream->clock;
        flow->timed_asks = asks;
    }
}

/* Completes the header, which begins `head`. */
static bool send_on(struct track *track, struct batch_header *head, size_t head_size,
                    const void *body, size_t size)
{
    struct flow *flow = &track->flow;
    struct stream *stream = track->link->stream;
    if (track->rail->error)
        return false;
    head->received = stream->in.received;
    head->freed = stream->in.freed;
    head->sent = flow->sent;
    head->taken = inflow_count_taken(track);
    head->stood = flow->acknowledged;
    head->clock = flow->asked_at;
    head->depth = stream->link->depth;
    head->flags |= flow->answers ? BATCH_ANSWERS : 0;
    if (!track->rail->network->send(track->rail, head, head_size, body, size))
        return false;
    stream->in.told_received = head->received;
    stream->in.told_freed = head->freed;
    flow->told_taken = head->taken;
    flow->owes_news = flow->answers = false;
    if (head->kind != BATCH_NEWS)
        note_departure(track, (uint32_t)BATCH_OVERHEAD + head->size, head->flags & BATCH_ASKS);
    return true;
}

bool stripe_send_news(struct track *track)
{
    struct batch_header header = {.kind = BATCH_NEWS};
    return send_on(track, &header, sizeof header, NULL, 0);
}

bool stripe_send_ping(struct track *track, size_t size)
{
    struct batch_header header = {.kind = BATCH_PING, .flags = BATCH_ASKS, .size = (uint32_t)size};
    track->link->stream->clock = now_of(track->link);
    return send_on(track, &header, sizeof header, stream_filler, size);
}

static bool send_batch(struct track *track, struct batch *batch)
{
    const struct stream *stream = batch->stream;
    size_t unasked = track->flow.unasked + batch_cost(batch);
    bool asks = unasked >= (stream->width > 1 ? LARGE_BATCH : ASKING_COST);
    const struct pin *pin = batch->may_be_read && track->flow.can_read && batch->size >= LARGE_BATCH
                                ? area_pin(batch->area, track->transport)
                                : NULL;
    struct run_header head = {{.number = batch->number,
                               .size = (uint32_t)batch->size,
                               .kind = batch->is_run ? BATCH_RUN : BATCH_RECORDS,
                               .flags = asks ? BATCH_ASKS : 0},
                              batch->frame,
                              batch->place};
    struct writer offer = {0};
    if (pin) {
        put_u64(&offer, (uintptr_t)batch->bytes);
        put_block(&offer, pin->key.data, pin->key.size);
    }
    bool lends = pin && !offer.failed;
    head.batch.flags |= lends ? BATCH_LENDS | BATCH_ASKS : 0;
    bool sent =
        batch->area && (lends || !batch->area->far || outflow_keep_copy(batch)) &&
        send_on(track, &head.batch, batch->is_run ? sizeof head : sizeof head.batch,
                lends ? (char *)offer.data : batch->bytes, lends ? offer.size : batch->size);
    writer_free(&offer);
    if (!sent)
        return false;
    batch->track = track;
    batch->end = track->flow.sent;
    batch->is_on_loan = lends;
    if (lends)
        track->flow.lent_until = track->flow.sent;
    return true;
}

/* A rail that has been busy for long without an answer is slower than it was. */
static double time_for(const struct track *track, size_t cost)
{
    double speed = track->flow.speed;
    int64_t waited =
        track->link->stream->clock - MAX(track->flow.marked_at, track->flow.answered_at);
    if (under_way(track) >= LARGE_BATCH && waited > track->flow.round_trip)
        speed = MIN(speed, (double)under_way(track) / (double)waited);
    return (double)cost / speed;
}

static bool is_rival(const struct track *track)
{
    return track->flow.is_used && track->flow.speed > 0 && !track_is_doubted(track);
}

static struct track *choose_track(const struct stream *stream, const struct batch *batch)
{
    struct track *best = stream->lead;
    if (stream->width == 1 || batch->size < LARGE_BATCH || best->flow.speed == 0)
        return best;
    double soonest = time_for(best, under_way(best) + batch_cost(batch));
    each_track (track, stream->link) {
        double time =
            is_rival(track) ? time_for(track, under_way(track) + batch_cost(batch)) : soonest;
        best = time < soonest ? track : best;
        soonest = MIN(soonest, time);
    }
    return best;
}

bool stripe_send(struct stream *stream)
{
    struct outflow *out = &stream->out;
    if (!stream->lead || stream->rail.error || !out->unsent)
        return true;
    stream->clock = now_of(stream->link);
    for (struct batch *batch; (batch = out->unsent) && batch != out->filling;
         out->unsent = list_next(&out->kept, batch, struct batch, node))
        if (!batch->track && !send_batch(choose_track(stream, batch), batch))
            return false;
    return true;
}

/* Whichever copy comes second is dropped. A read cannot be raced like that. */
void stripe_hedge(struct stream *stream)
{
    struct track *idle = NULL;
    each_track (track, stream->link)
        if (is_rival(track) && under_way(track) < LARGE_BATCH &&
            (!idle || track->flow.speed > idle->flow.speed))
            idle = track;
    if (!idle || stream->rail.error)
        return;
    stream->clock = now_of(stream->link);
    list_each (struct batch, batch, &stream->out.kept, node) {
        const struct track *track = batch->track;
        if (!track || track == idle || !is_rival(track) || batch->is_on_loan ||
            batch->size < LARGE_BATCH || has_reached(track->flow.acknowledged, batch->end))
            continue;
        double there = time_for(track, batch->end - track->flow.acknowledged);
        double here = time_for(idle, under_way(idle) + batch_cost(batch));
        if (there > 2 * here + BATCH_TIME && !send_batch(idle, batch))
            return;
    }
}

/* ---- Which tracks are used ---- */

/* Small batches keep to one track, so that answers travel with them. */
static bool leads_better(const struct track *track, const struct track *lead)
{
    if (!lead || track_is_doubted(lead) != track_is_doubted(track))
        return !lead || track_is_doubted(lead);
    return lead->flow.speed > 0 && track->flow.speed > 2 * lead->flow.speed;
}

void stripe_review(struct stream *stream)
{
    unsigned rank = UINT_MAX;
    each_track (track, stream->link)
        rank = track->state == TRACK_UP ? MIN(rank, track_rank(track)) : rank;
    stream->width = 0;
    each_track (track, stream->link) {
        track->flow.is_used = track->state == TRACK_UP && track_rank(track) == rank;
        stream->width += track->flow.is_used;
    }
    if (stream->lead && !stream->lead->flow.is_used)
        stream->lead = NULL;
    each_track (track, stream->link)
        if (track->flow.is_used && leads_better(track, stream->lead))
            stream->lead = track;
    if (stream->lead)
        stream->link->track = stream->lead;
    if (stream->lead && stream->quiet_ticks == 0)
        fit_to_speed(stream);
}
