/* The bytes under frames: a batch as it comes off a network, and a ring whose other end writes
 * anything into its window. A frame that comes out must lie within memory that the rail has. */
#include "fuzz.h"

#include "link/internal.h"
#include "shm/ring.h"

enum { REGION_SIZE = 1000 };

static void touch(const volatile char *payload, const struct frame *frame)
{
    REQUIRE(frame->length <= FRAME_MAX);
    if (frame->length > 0)
        (void)payload[0], (void)payload[frame->length - 1];
}

/* ---- A stream over two rails, whose peer says anything ---- */

static bool send_nowhere(struct rail *rail, const void *head, size_t head_size, const void *body,
                         size_t size)
{
    (void)rail;
    free(copy_of(head, head_size));
    free(copy_of(body, size));
    return true;
}

static void start_read(struct rail *rail, struct read *read, uint64_t address, struct reader key)
{
    (void)rail;
    free(copy_of(key.data, key.left));
    memset(read->to, (int)(address & UINT8_MAX), read->size);
    read->has_ended = address >> 8 & 1;
}

static void *pin(struct transport *transport, const struct region *region, struct writer *key)
{
    (void)transport, (void)key;
    return region->base;
}

static void unpin(struct transport *transport, void *handle)
{
    (void)transport, (void)handle;
}

static void close_rail(struct rail *rail)
{
    (void)rail;
}

static void say_nothing(struct links *links, convoy_id to, enum topic topic,
                        const struct writer *message)
{
    (void)links, (void)to, (void)topic, (void)message;
}

static int64_t now(struct links *links)
{
    static int64_t time;
    (void)links;
    return time += MILLISECOND;
}

static void read_frames(struct link *link)
{
    struct frame frame;
    for (const void *payload; (payload = link_peek(link, &frame));) {
        touch(payload, &frame);
        link_consume(link, frame.length);
        if (frame.op % 2)
            return;
    }
}

/* The counts that must be exact mostly are, or nothing would get past them. */
static void forge_batch(struct track *track, struct reader *input)
{
    unsigned bits = get_u8(input);
    struct run_header run = {
        .batch = {.number = get_u8(input) % 8,
                  .received = get_u8(input) % 4,
                  .sent = track->flow.arrived,
                  .taken = bits & 1 ? track->flow.sent : track->flow.acknowledged,
                  .stood = bits & 2 ? inflow_count_taken(track) : 0,
                  .kind = (uint8_t)(get_u8(input) % BATCH_KINDS),
                  .flags = (uint8_t)get_u8(input)},
        .frame.length = get_u8(input),
        .place = {get_u8(input) % 2, 8 * (uint64_t)get_u8(input)}};
    struct reader changes = next_piece(input), body = next_piece(input);
    size_t head_size = run.batch.kind == BATCH_RUN ? sizeof run : sizeof run.batch;
    run.batch.size = (uint32_t)body.left;
    memcpy((char *)&run + (bits >> 2), changes.data, MIN(changes.left, sizeof run - (bits >> 2)));
    struct writer batch = {0};
    put_bytes(&batch, &run, head_size);
    put_bytes(&batch, body.data, body.left);
    char *exact = copy_of(batch.data, batch.size);
    track->user.arrive(&track->user, exact, batch.size);
    free(exact);
    writer_free(&batch);
}

static void run_batches(struct reader input)
{
    static const struct link_port port = {.send = say_nothing, .now = now};
    static const struct rail_methods methods = {.close = close_rail};
    static const struct network_methods network = {.send = send_nowhere, .read = start_read};
    static const struct transport_methods transport_methods = {.pin = pin, .unpin = unpin};
    static const struct settings settings;
    static const struct card own = {.id = 1}, theirs;
    struct alarm alarm = {0};
    struct transport transport = {.methods = &transport_methods, .rails = 2};
    struct rail rails[2];
    struct track *tracks[2];
    struct links links;
    struct link link;
    char *landing = malloc(REGION_SIZE);
    list_init(&transport.pins);
    links_init(&links, &(struct link_host){&port, &settings, &own, .alarm = &alarm});
    link_init(&link, &links, 0, &theirs);
    REQUIRE(landing && (link.stream = stream_create(&link)));
    for (unsigned i = 0; i < 2; i++) {
        REQUIRE((tracks[i] = track_get(&link, PATH_TCP, i)));
        rails[i] = (struct rail){&methods, .network = &network, .user = &tracks[i]->user};
        tracks[i]->rail = &rails[i];
        tracks[i]->transport = &transport;
        tracks[i]->state = TRACK_UP;
        tracks[i]->attempt.probes_heard = PROBES;
    }
    link_open(&link, &link.stream->rail);
    stripe_review(link.stream);
    links_expect(&links, 1, &(struct region){.base = (char *)landing, .size = REGION_SIZE});
    while (input.left > 0) {
        unsigned bits = get_u8(&input);
        links.reader = bits & 2 ? read_frames : NULL;
        links.is_progressing = true;
        forge_batch(tracks[bits & 1], &input);
        links.is_progressing = false;
        if (bits & 4)
            read_frames(&link);
        if (bits & 8)
            link_note(&link, FRAME_CREDIT, 0, 0, 0);
        if (bits >> 4 == 0 && landing) {
            links_withdraw(&links, 1);
            free(landing);
            landing = NULL;
        }
        links_flush(&links);
    }
    link_destroy(&link);
    links_destroy(&links);
    free(landing);
}

/* ---- A ring ---- */

static void use_ring(struct ring *ring, size_t length)
{
    struct frame frame = {.length = (uint32_t)length};
    const void *payload = ring_reserve(&ring->rail, length);
    if (payload) {
        touch(payload, &frame);
        ring_commit(&ring->rail, &frame);
    }
    while ((payload = ring_peek(&ring->rail, &frame))) {
        touch(payload, &frame);
        if (ring->rail.borrowed)
            ring_stands(&ring->rail);
        ring_consume(&ring->rail);
    }
}

/* The other end writes good frames too, so that a script gets around the ring. */
static void run_ring(struct reader input)
{
    static char *windows[2], region[REGION_SIZE];
    size_t size = ring_window_size(RAIL_CAPACITY), cells_end = ring_window_size(0);
    struct ring ring = {0}, other = {0};
    struct bell bell = {0};
    struct mapping mapping = {.id = 0, .base = (uintptr_t)region, .size = sizeof region};
    for (int i = 0; i < 2; i++) {
        windows[i] = windows[i] ? windows[i] : aligned_alloc(CACHE_LINE, size);
        REQUIRE(windows[i]);
        memset(windows[i], 0, cells_end);
    }
    ring_init(&ring, windows[0], RAIL_CAPACITY, windows[1], RAIL_CAPACITY, &bell);
    ring_init(&other, windows[1], RAIL_CAPACITY, windows[0], RAIL_CAPACITY, &bell);
    list_append(&ring.mappings, &mapping.node);
    while (input.left > 0 && !input.failed && !ring.rail.error) {
        uint32_t bits = get_u32(&input), length = bits % (FRAME_MAX + 1);
        size_t offset = get_u32(&input) % cells_end;
        struct reader piece = next_piece(&input);
        if (bits >> 31 && ring_reserve(&other.rail, length))
            ring_commit(&other.rail, &(struct frame){.length = length});
        memcpy(windows[1] + offset, piece.data, MIN(piece.left, cells_end - offset));
        use_ring(&ring, length);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct reader input = reader_of(data, size);
    if (get_u8(&input) % 2)
        run_ring(input);
    else
        run_batches(input);
    return 0;
}
