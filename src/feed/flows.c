/* Moves a snapshot from one end to another, in pieces. A source sends each as soon as it has it, so
 * a chain of relays takes hardly longer than one transfer. */
#include "feed/internal.h"

#include <stdlib.h>

static size_t slot_at(size_t offset)
{
    return offset / PIECE % WINDOW;
}

static void free_if_idle(struct flow *flow)
{
    for (int i = 0; i < WINDOW; i++)
        if (flow->pieces[i].request)
            return;
    free(flow);
}

static void close_flow(convoy_feed *feed, struct flow *flow)
{
    flow->is_closed = true;
    list_remove(&flow->node);
    if (feed->inflow == flow)
        feed->inflow = NULL;
    for (int i = 0; i < WINDOW; i++)
        if (flow->pieces[i].request)
            convoy_cancel(flow->pieces[i].request);
    free_if_idle(flow);
}

void flow_stop(convoy_feed *feed, struct flow *flow)
{
    note_send(feed, flow->peer, (struct note){.kind = NOTE_STOP, .flow = flow->tag}, NULL);
    close_flow(feed, flow);
}

static void end_flow(convoy_feed *feed, struct flow *flow, enum order_state state)
{
    bool is_inflow = flow == feed->inflow;
    if (state == ORDER_ENDED)
        close_flow(feed, flow);
    else
        flow_stop(feed, flow);
    if (is_inflow)
        feed->side->end_inflow(feed, state);
}

static void end_piece(convoy_feed *feed, struct job *piece, convoy_status status)
{
    struct flow *flow = piece->subject;
    if (flow->is_closed) {
        free_if_idle(flow);
        return;
    }
    if (status != CONVOY_OK) {
        end_flow(feed, flow, ORDER_LOST_ITS_SOURCE);
        return;
    }
    struct snapshot *snapshot = flow->snapshot;
    flow->moved_at = clock_now();
    while (flow->ended < flow->started && !flow->pieces[slot_at(flow->ended)].request)
        flow->ended = MIN(flow->ended + PIECE, snapshot->size);
    if (flow == feed->inflow)
        snapshot->filled = flow->ended;
    if (flow->ended == snapshot->size)
        end_flow(feed, flow, ORDER_ENDED);
}

/* Each piece in the window has a tag of its own, so that one which is withdrawn lets no other into
 * its place. */
static bool start_pieces(convoy_feed *feed, struct flow *flow)
{
    const struct snapshot *snapshot = flow->snapshot;
    bool receives = flow == feed->inflow;
    size_t limit = MIN(receives ? snapshot->size : snapshot->filled, flow->ended + WINDOW * PIECE);
    while (flow->started < limit) {
        size_t slot = slot_at(flow->started), size = MIN(PIECE, snapshot->size - flow->started);
        struct job *piece = &flow->pieces[slot];
        convoy_tensor bytes =
            convoy_vector(snapshot->bytes + flow->started, CONVOY_UINT8, (int64_t)size);
        bytes.memory = CONVOY_MEMORY_HOST;
        *piece = (struct job){.end = end_piece, .subject = flow};
        convoy_member *member = feed->member;
        convoy_tag tag = flow->tag + slot;
        convoy_status status =
            receives ? convoy_recv(member, flow->peer.id, tag, &bytes, NULL, &piece->request)
                     : convoy_send(member, flow->peer.id, tag, &bytes, &piece->request);
        if (job_watch(feed, piece, status) != CONVOY_OK)
            return false;
        flow->started += size;
    }
    return true;
}

static struct flow *create_flow(struct end peer, const struct note *pull)
{
    struct flow *flow = malloc(sizeof *flow);
    if (!flow)
        return NULL;
    *flow = (struct flow){.peer = peer,
                          .tag = pull->flow,
                          .version = pull->version,
                          .started = pull->bytes,
                          .ended = pull->bytes,
                          .moved_at = clock_now()};
    list_init(&flow->node);
    return flow;
}

bool flow_pull(convoy_feed *feed, struct end source, struct snapshot *snapshot)
{
    struct note pull = {.kind = NOTE_PULL,
                        .version = snapshot->version,
                        .bytes = snapshot->filled,
                        .flow = feed_new_tag()};
    if (!(feed->inflow = create_flow(source, &pull)))
        return false;
    feed->inflow->snapshot = snapshot;
    note_send(feed, source, pull, NULL);
    return true;
}

static bool is_stopped_by(const struct flow *flow, struct end from, const struct note *note)
{
    return flow->peer.id == from.id && flow->peer.inbox == from.inbox && flow->tag == note->flow;
}

void flows_take_note(convoy_feed *feed, struct end from, const struct note *note)
{
    if (note->kind == NOTE_PULL) {
        struct flow *flow = note->bytes % PIECE == 0 ? create_flow(from, note) : NULL;
        if (flow)
            list_append(&feed->outflows, &flow->node);
        return;
    }
    list_each_safe (struct flow, flow, &feed->outflows, node)
        if (is_stopped_by(flow, from, note))
            close_flow(feed, flow);
    if (feed->inflow && is_stopped_by(feed->inflow, from, note))
        end_flow(feed, feed->inflow, ORDER_ENDED);
}

/* A pull may come before this end's own order for that version. */
static bool has_prospects(convoy_feed *feed, struct flow *flow)
{
    if (!flow->snapshot)
        flow->snapshot = snapshot_find(feed, flow->version);
    if (!flow->snapshot)
        return flow->version.origin != feed->begun.origin ||
               flow->version.number > feed->begun.number;
    return flow->ended < flow->snapshot->size && (flow->snapshot->filled == flow->snapshot->size ||
                                                  is_version(flow->version, feed->begun));
}

static void review(convoy_feed *feed, struct flow *flow, int64_t now)
{
    if (now - flow->moved_at > STALL || !has_prospects(feed, flow) ||
        (flow->snapshot && !start_pieces(feed, flow)))
        end_flow(feed, flow, ORDER_LOST_ITS_SOURCE);
}

void flows_review(convoy_feed *feed, int64_t now)
{
    if (feed->inflow)
        review(feed, feed->inflow, now);
    list_each_safe (struct flow, flow, &feed->outflows, node)
        review(feed, flow, now);
}
