/* Transfers in both directions over a link whose rails are reset, cut, delayed and slowed down,
 * each at some batch of the transfer.
 *
 * An *item* is one copied frame, or a tensor that is lent frame by frame. Its sender may revoke it
 * and its receiver may withdraw its landing, at any moment. Each then scribbles on its memory. */
#include "pair.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_BYTES (48 * MIB) /* each way */
#define TENSOR_MAX (2 * MIB)

enum { MAX_ITEMS = 64, MAX_FAULTS = 6, SCRIBBLE = 0xee };

struct item {
    size_t size, step;
    const char *contents;
    bool is_lent;

    char *source;
    size_t sent;
    struct lender lender;
    bool is_back;

    char *sink;
    size_t received;
    enum { UNEXPECTED, EXPECTED, WITHDRAWN } landing;
};

/* From one end to the other. */
static struct direction {
    struct item items[MAX_ITEMS];
    int count, sending, receiving;
    int64_t deaf_until; /* its receiver consumes nothing before then */
    uint64_t notes_sent, notes_heard;
    char *sources, *sinks;
} directions[2];

static struct {
    uint64_t strikes[MAX_FAULTS]; /* by the count of batches */
    int count;
    struct cable *anchor; /* is never out for long */
    int64_t anchor_time_left, over_at;
    int fickleness; /* one in so many polls revokes or withdraws; or 0 */
} faults;

static struct totals {
    uint64_t faults, batches, reads, revoked, withdrawn, landed, held;
} totals;

static char *pattern, *scribbles;
static enum path first_path;

static uint64_t key_of(const struct direction *direction, const struct item *item)
{
    return (uint64_t)(item - direction->items) + 1;
}

/* ---- The sender ---- */

static void take_back(struct item *item)
{
    memset(item->source, SCRIBBLE, item->size);
    item->is_back = true;
}

static bool send_frame(struct link *link, struct direction *direction, struct item *item)
{
    struct frame frame = {.kind = FRAME_DATA,
                          .length = (uint32_t)MIN(item->size - item->sent, item->step),
                          .count = key_of(direction, item)};
    struct loan loan = {item->source + item->sent,
                        &(struct region){.base = item->source, .size = item->size},
                        &item->lender,
                        {frame.count, item->sent}};
    if (item->is_lent && !item->is_back && link_can_lend(link, loan.bytes, frame.length)) {
        if (!link_lend(link, &frame, loan))
            return false;
    } else {
        void *room = link_reserve(link, frame.length);
        if (!room)
            return false;
        memcpy(room, item->contents + item->sent, frame.length);
        if (!item->is_back && one_in(2))
            link_escort(link, frame.length, &item->lender);
        link_commit(link, &frame);
    }
    item->sent += frame.length;
    direction->sending += item->sent == item->size;
    return true;
}

static bool send_some(struct end *end)
{
    struct direction *direction = &directions[index_of(end)];
    struct link *link = &end->link;
    bool moved = false;
    for (int frames = (int)random_between(1, 8);
         frames > 0 && direction->sending < direction->count &&
         send_frame(link, direction, &direction->items[direction->sending]);
         frames--)
        moved = true;
    for (int i = 0; i < direction->count && i <= direction->sending; i++) {
        struct item *item = &direction->items[i];
        if (item->is_back) {
            continue;
        } else if (i < direction->sending && link_returned(link, &item->lender)) {
            take_back(item);
        } else if (faults.fickleness && one_in(faults.fickleness)) {
            totals.revoked += item->lender.mark != 0;
            link_revoke(link, &item->lender);
            take_back(item);
        }
    }
    return moved;
}

/* ---- The receiver ---- */

static void withdraw(struct links *links, const struct direction *direction, struct item *item)
{
    links_withdraw(links, key_of(direction, item));
    memset(item->sink, SCRIBBLE, item->size);
    item->landing = WITHDRAWN;
}

static void take_frame(struct link *link, struct direction *direction, const struct frame *frame,
                       const char *payload)
{
    struct item *item = &direction->items[direction->receiving];
    expect(direction->receiving < direction->count && frame->count == key_of(direction, item) &&
               frame->length == MIN(item->size - item->received, item->step),
           "a frame is lost, repeated or out of order");
    bool is_right = memcmp(payload, item->contents + item->received, frame->length) == 0;
    expect(link_confirm(link) ? is_right : item->landing == WITHDRAWN, "a frame has wrong bytes");
    totals.landed += payload == item->sink + item->received;
    if (item->landing != WITHDRAWN)
        memmove(item->sink + item->received, payload, frame->length);
    item->received += frame->length;
    if (item->received < item->size)
        return;
    direction->receiving++;
    if (item->landing == WITHDRAWN)
        return;
    links_withdraw(link->links, key_of(direction, item));
    expect(memcmp(item->sink, item->contents, item->size) == 0, "a tensor has wrong bytes");
    withdraw(link->links, direction, item);
}

static bool receive_frames(struct link *link, int most)
{
    struct direction *direction = &directions[link->id];
    struct frame frame;
    int frames = 0;
    for (const char *payload;
         frames < most && pair.now >= direction->deaf_until && (payload = link_peek(link, &frame));
         frames++) {
        if (frame.kind == FRAME_DATA)
            take_frame(link, direction, &frame, payload);
        else
            expect(frame.count == direction->notes_heard++, "a note is lost, repeated or late");
        link_consume(link, frame.length);
    }
    return frames > 0;
}

static void read_in_passing(struct link *link)
{
    receive_frames(link, (int)random_between(0, 6));
    if (one_in(2))
        send_some(container_of(link, struct end, link));
}

static void tend_landings(struct end *end)
{
    struct direction *direction = &directions[!index_of(end)];
    for (int i = direction->receiving; i < MIN(direction->receiving + 3, direction->count); i++) {
        struct item *item = &direction->items[i];
        if (item->landing == UNEXPECTED && one_in(2)) {
            links_expect(&end->links, key_of(direction, item),
                         &(struct region){.base = (char *)item->sink, .size = item->size});
            item->landing = EXPECTED;
        } else if (item->landing == EXPECTED && faults.fickleness && one_in(faults.fickleness)) {
            totals.withdrawn++;
            withdraw(&end->links, direction, item);
        }
    }
}

/* ---- Bounds ---- */

/* Batches that came out of order alternate between blocks, so each block counts at its oldest. */
static size_t count_blocks(const struct list *batches)
{
    size_t count = 0;
    list_each (struct batch, batch, batches, node)
        count += batch->area && batch->area->kind == AREA_BLOCK &&
                 batch->area->batches.next == &batch->area_node;
    return count;
}

static void check_memory(const struct end *end)
{
    const struct stream *stream = end->link.stream;
    size_t held = stream->in.charged - stream->in.freed;
    expect(stream->out.window <= HOLD_LIMIT && end->links.window_grants <= WINDOW_BUDGET &&
               stream->out.kept_cost <= HOLD_LIMIT + BATCH_MAX,
           "a sender keeps more than its bound");
    expect(held <= HOLD_LIMIT + BATCH_MAX, "a receiver holds more than its bound");
    if (one_in(64))
        expect(count_blocks(&stream->in.arrived) * BATCH_BODY_MAX <= 2 * HOLD_LIMIT + 4 * BATCH_MAX,
               "blocks are wasted");
    totals.held = MAX(totals.held, held);
}

static bool act(struct end *end)
{
    expect(link_is_open(&end->link), "a link is given up, though a path works");
    tend_landings(end);
    bool moved = receive_frames(&end->link, (int)random_between(1, 8));
    moved |= send_some(end);
    check_memory(end);
    return moved;
}

/* ---- Faults ---- */

static enum path path_of(const struct cable *cable)
{
    return (enum path)((cable - &pair.cables[0][0][0]) / (ptrdiff_t)(MAX_DEVICES * MAX_DEVICES));
}

static void strike(struct cable *cable)
{
    bool is_anchor = cable == faults.anchor;
    int64_t length = random_between(1, one_in(2) ? 20 * MILLISECOND : 20 * SECOND);
    int kind = (int)random_between(0, 4), direction = one_in(2);
    if (kind == 0 && path_of(cable) != PATH_MPI) { /* which makes no second rail */
        cable->resets++;
        if (path_of(cable) == PATH_RDMA)
            pair.ends[direction].marks[one_in(2)] += 2;
    } else if (kind == 1) {
        cable->frame_time = random_between(MICROSECOND, 10 * MILLISECOND);
    } else {
        length = is_anchor ? MIN(length, faults.anchor_time_left) : length;
        faults.anchor_time_left -= is_anchor ? length : 0;
        for (int i = 0; i < 2; i++)
            if (kind != 2 || i == direction)
                cable->out_until[i] = MAX(cable->out_until[i], pair.now + length);
        faults.over_at = MAX(faults.over_at, pair.now + length);
    }
    totals.faults++;
}

static void on_send(struct cable *cable)
{
    for (int i = 0; i < faults.count; i++)
        if (faults.strikes[i] == pair.batches_sent)
            strike(cable);
}

/* ---- One run ---- */

static void draw_cables(void)
{
    bool can_read = !one_in(4);
    int64_t latency = one_in(4) ? 2 * MILLISECOND : 5 * MICROSECOND;
    int count = 0;
    for (enum path path = 0; path < PATH_COUNT; path++) {
        for (int i = 0; i < MAX_DEVICES * MAX_DEVICES; i++) {
            struct cable *cable = &pair.cables[path][i / MAX_DEVICES][i % MAX_DEVICES];
            if (!pair_has_cable(path, i / MAX_DEVICES, i % MAX_DEVICES))
                continue;
            *cable = (struct cable){.latency = random_between(latency, 4 * latency),
                                    .frame_time = MICROSECOND << random_between(1, 11),
                                    .can_read = can_read && path == PATH_RDMA};
            /* A port may take seconds to come to its turn, so only TCP is certain to be in time. */
            if ((path != PATH_RDMA || !(pair.ends[0].card.paths >> PATH_TCP & 1)) &&
                one_in(++count))
                faults.anchor = cable;
        }
    }
}

static size_t draw_items(struct direction *direction, bool is_long)
{
    size_t total = 0;
    direction->count = is_long ? MAX_ITEMS : (int)random_between(0, 12);
    for (int i = 0; i < direction->count; i++) {
        struct item *item = &direction->items[i];
        bool is_lent = is_long || one_in(3);
        size_t most = is_lent     ? (is_long || one_in(8) ? TENSOR_MAX : 5 * FRAME_MAX)
                      : one_in(2) ? 64
                                  : FRAME_MAX;
        size_t size = (size_t)random_between(is_long ? (int64_t)FRAME_MAX : 1, (int64_t)most);
        size = MAX(MIN(size, MOST_BYTES - MAX_ITEMS - MIN(total, MOST_BYTES - MAX_ITEMS)), 1);
        size += size == BATCH_BODY_MAX; /* by which a cable tells a block */
        *item = (struct item){.size = size,
                              .step = one_in(4) ? 40 * KIB : FRAME_MAX,
                              .contents = pattern + random_between(0, TENSOR_MAX - 1),
                              .is_lent = is_lent,
                              .source = direction->sources + total,
                              .sink = direction->sinks + total};
        memcpy(item->source, item->contents, size);
        total += size;
    }
    direction->sending = direction->receiving = 0;
    direction->notes_sent = direction->notes_heard = 0;
    direction->deaf_until = is_long || one_in(8) ? pair.now + random_between(0, 3 * SECOND) : 0;
    return total;
}

static bool is_open(const struct end *end)
{
    return link_is_open(&end->link);
}

static bool is_wide(const struct end *end)
{
    return pair.now >= pair.acts_at && list_empty(&end->links.active);
}

static bool has_all(const struct end *end)
{
    const struct direction *out = &directions[index_of(end)], *in = &directions[!index_of(end)];
    for (int i = 0; i < out->count; i++)
        if (!out->items[i].is_back)
            return false;
    return in->receiving == in->count;
}

/* A link looks for its better path only while it is in use. */
static bool trickle(struct end *end)
{
    if (pair.now >= pair.acts_at && index_of(end) == pair.unlucky) {
        link_note(&end->link, FRAME_CREDIT, 0, 0, directions[index_of(end)].notes_sent++);
        pair.acts_at = pair.now + SECOND / 2;
    }
    expect(link_is_open(&end->link), "a link is given up, though a path works");
    return receive_frames(&end->link, 8);
}

static bool is_home(const struct end *end)
{
    const struct track *lead = end->link.stream->lead;
    return pair.now > faults.over_at && lead && lead->path == first_path;
}

/* Opens the link, and maybe lets it find its other rails, as one that has sent much does. */
static void open_link(void)
{
    link_need(&pair.ends[0].link);
    pair_run_until(is_open, "a link does not open");
    first_path = pair.ends[0].link.track->path;
    if (one_in(4))
        return;
    pair.ends[0].link.bytes_sent = TENSOR_MAX;
    pair.acts_at = pair.now + 4 * TEND_INTERVAL;
    pair_run_until(is_wide, "time stands still");
}

static void run_seed(uint64_t seed)
{
    random_seed(seed);
    unsigned paths = (unsigned)random_between(1, (1 << (PATH_COUNT - 1)) - 1) << 1;
    pair_begin(seed, paths);
    memset(&faults, 0, sizeof faults);
    draw_cables();
    open_link();

    bool is_long = one_in(400);
    size_t sizes[] = {draw_items(&directions[0], is_long), draw_items(&directions[1], false)};
    int64_t batches = 8 + (int64_t)((sizes[0] + sizes[1]) / (48 * KIB));
    faults.count = (int)random_between(0, MAX_FAULTS);
    for (int i = 0; i < faults.count; i++)
        faults.strikes[i] = pair.batches_sent + (uint64_t)random_between(1, batches);
    faults.fickleness = one_in(2) ? 0 : (int)random_between(8, 200);
    faults.anchor_time_left = TIMEOUT;
    if (one_in(8)) {
        pair_draw_trouble(MILLISECOND);
        faults.anchor_time_left = 0;
    }
    pair.on_send = on_send;
    pair.act = act;
    pair.reader = one_in(4) ? NULL : read_in_passing;
    pair_run_until(has_all, "a transfer does not end");

    pair.on_send = NULL;
    pair.reader = NULL;
    pair.act = trickle;
    pair.acts_at = pair.now;
    pair_run_until(is_home, "a link does not return to its best path");
    pair_end();
    for (int i = 0; i < 2; i++)
        expect(memcmp(directions[i].sinks, scribbles, sizes[i]) == 0,
               "a buffer is written to after its request has ended");
    totals.batches += pair.batches_sent;
    totals.reads += pair.reads_made;
}

void rails_check(uint64_t first, uint64_t seeds)
{
    pattern = allocate(2 * TENSOR_MAX + 1, 1);
    scribbles = memset(allocate(MOST_BYTES + MAX_ITEMS, 1), SCRIBBLE, MOST_BYTES + MAX_ITEMS);
    for (size_t i = 0; i <= 2 * TENSOR_MAX; i++)
        pattern[i] = (char)hash_mix(0, i);
    for (int i = 0; i < 2; i++) {
        directions[i].sources = allocate(MOST_BYTES + MAX_ITEMS, 1);
        directions[i].sinks = allocate(MOST_BYTES + MAX_ITEMS, 1);
    }
    for (uint64_t seed = first; seed < first + seeds; seed++)
        run_seed(seed);
    printf("%" PRIu64 " transfers kept every promise through %" PRIu64 " faults: %" PRIu64
           " batches, %" PRIu64 " reads, %" PRIu64 " frames landed, %" PRIu64
           " loans revoked, %" PRIu64 " landings withdrawn, at most %" PRIu64 " KiB held\n",
           seeds, totals.faults, totals.batches, totals.reads, totals.landed, totals.revoked,
           totals.withdrawn, totals.held / KIB);
    free(pattern);
    free(scribbles);
    for (int i = 0; i < 2; i++) {
        free(directions[i].sources);
        free(directions[i].sinks);
    }
}
