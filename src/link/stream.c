/* A stream's life, its turn at each flush, and what it does on a tick. */
#include "link/internal.h"

#include <stdlib.h>

/* After this long a link that has sent nothing gives its blocks and its window back. */
enum { QUIET_TICKS = 10 * SECOND / TEND_INTERVAL };

/* A rail that has had no share for this long is measured again, with a ping of this size. While it
 * gets none, the time doubles. */
#define STALE_TIME (2 * TEND_INTERVAL)
enum { MOST_DOUBLINGS = 4 };
#define BALLAST_SIZE (4 * FRAME_MAX)

char stream_filler[BATCH_BODY_MAX];

static void close_stream(struct rail *rail)
{
    (void)rail; /* it ends with its link's tracks */
}

/* Only a frame whose landing has been withdrawn needs confirming. */
static bool stands(struct rail *rail)
{
    return !rail->borrowed;
}

struct stream *stream_create(struct link *link)
{
    static const struct rail_methods methods = {outflow_reserve, outflow_commit, inflow_peek,
                                                inflow_consume, close_stream};
    static const struct bulk_methods bulk = {.lend = outflow_lend,
                                             .returned = outflow_returned,
                                             .revoke = outflow_revoke,
                                             .stands = stands};
    struct stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return NULL;
    stream->rail = (struct rail){.methods = &methods, .bulk = &bulk, .fragment = FRAME_MAX};
    stream->link = link;
    stream->out.window = LEAST_WINDOW;
    stream->out.batch_limit = BATCH_BODY_MAX;
    struct list *lists[] = {&stream->due_node, &stream->out.kept, &stream->out.loans,
                            &stream->in.arrived};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    return stream;
}

void stream_destroy(struct stream *stream)
{
    struct links *links = stream->link->links;
    list_each_safe (struct batch, batch, &stream->out.kept, node)
        batch_free(batch);
    list_each_safe (struct batch, batch, &stream->in.arrived, node)
        batch_free(batch);
    list_each_safe (struct area, area, &stream->out.loans, node)
        area_free(area);
    stripe_set_window(stream, LEAST_WINDOW);
    block_release(links, &stream->out.block);
    block_release(links, &stream->in.block);
    list_remove(&stream->due_node);
    free(stream);
}

/* Closing one rail may show that another has failed. */
static void drop_failed_tracks(struct stream *stream)
{
    while (stream->has_failed_track) {
        stream->has_failed_track = false;
        each_track (track, stream->link)
            if (stream->link->rail && track->rail && track->rail->error)
                upkeep_lose(track, track->rail->error);
    }
}

bool stream_send(struct stream *stream)
{
    stream->out.filling = NULL;
    bool is_done = stripe_send(stream);
    if (unlikely(stream->has_idle_track) && is_done)
        stripe_hedge(stream);
    stream->has_idle_track = false;
    each_track (track, stream->link)
        if (track->flow.owes_news && track->state >= TRACK_UP)
            is_done &= stripe_send_news(track);
    return is_done;
}

void links_flush_due(struct links *links)
{
    struct list turn;
    if (links->is_progressing)
        return;
    list_init(&turn);
    list_splice(&turn, &links->due);
    for (struct stream *stream; (stream = list_first(&turn, struct stream, due_node));) {
        list_remove(&stream->due_node);
        struct link *link = stream->link;
        if (unlikely(link->is_closing)) {
            link_release(link);
            continue;
        }
        drop_failed_tracks(stream);
        if (!stream_send(stream))
            stream_wake(stream);
    }
}

/* One ping of that size on each tick is all that a member spends. */
static void measure_unused_track(struct stream *stream)
{
    struct links *links = stream->link->links;
    int64_t now = now_of(stream->link);
    each_track (track, stream->link) {
        struct flow *flow = &track->flow;
        if (links->has_sent_ballast || !flow->is_used || flow->sent != flow->acknowledged ||
            (flow->speed > 0 &&
             now - flow->sampled_at < STALE_TIME << MIN(flow->ballasts, MOST_DOUBLINGS)))
            continue;
        flow->is_weighed = links->has_sent_ballast = stripe_send_ping(track, BALLAST_SIZE);
        flow->ballasts++;
    }
}

void stream_tend(struct stream *stream)
{
    struct outflow *out = &stream->out;
    struct inflow *in = &stream->in;
    uint64_t sent = out->charged - stream->charged_at_tick;
    stream->charged_at_tick = out->charged;
    stream->quiet_ticks = sent > 0 ? 0 : MIN(stream->quiet_ticks + 1, QUIET_TICKS);
    stripe_review(stream);
    if (stream->quiet_ticks == QUIET_TICKS) {
        stripe_set_window(stream, LEAST_WINDOW);
        block_release(stream->link->links, &out->block);
        block_release(stream->link->links, &in->block);
    }
    if (stream->width > 1 && sent >= BALLAST_SIZE)
        measure_unused_track(stream);
    stream->has_idle_track = stream->width > 1 && !list_empty(&out->kept);

    /* What has not asked for an answer gets one now. */
    bool owes = stream->lead && in->received != in->told_received;
    if (owes)
        stream->lead->flow.owes_news = true;
    each_track (track, stream->link) {
        if (track->state >= TRACK_UP && inflow_count_taken(track) != track->flow.told_taken)
            owes = track->flow.owes_news = true;
    }
    if (owes || stream->has_idle_track)
        stream_wake(stream);
}
