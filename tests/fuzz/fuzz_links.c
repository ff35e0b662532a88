/* The bytes under frames: a batch as it comes off a network, and a ring whose other end writes
 * anything into its window. A frame that comes out must lie within memory that the rail has. */
#include "fuzz.h"

#include "network.h"
#include "shm/ring.h"

enum { REGION_SIZE = 1000 };

static void touch(const volatile char *payload, const struct frame *frame)
{
    REQUIRE(frame->length <= FRAME_MAX);
    if (frame->length > 0)
        (void)payload[0], (void)payload[frame->length - 1];
}

static void run_batches(struct reader input)
{
    struct network network = {.is_tcp = true};
    struct network_rail rail = {0};
    batches_init(&network);
    REQUIRE(batches_open(&rail, &network) && table_put(&network.rails, 0, &rail));
    while (input.left > 0) {
        struct reader header = next_piece(&input), body = next_piece(&input);
        void *header_copy = copy_of(header.data, header.left),
             *data = copy_of(body.data, body.left);
        batches_arrive(&network, header_copy, header.left, data, body.left);
        free(header_copy);
        free(data);
        struct frame frame;
        for (const void *payload; (payload = batches_peek(&rail.rail, &frame));) {
            REQUIRE(frame.length <= body.left);
            touch(payload, &frame);
            batches_consume(&rail.rail);
        }
    }
    batches_close(&rail);
    batches_destroy(&network);
}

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
    struct mapping mapping = {.id = 0, .base = region, .size = sizeof region};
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
