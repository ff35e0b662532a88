/* A link through memory that both ends can see.
 *
 * A frame is one cell: a cache line with the header, a small payload and the number that publishes
 * them, so a small message costs one cache miss. Larger payloads lie in the bulk ring, at offsets
 * that both ends derive from the lengths. */
#include "wire/ring.h"

#include <stdlib.h>
#include <string.h>

enum { CELLS = 256, INLINE_MAX = 24 };

struct cell {
    _Atomic uint64_t number; /* 1 for the first frame ever written */
    struct frame frame;
    char payload[INLINE_MAX];
};

_Static_assert(sizeof(struct cell) == CACHE_LINE, "a cell is one cache line");

/* The fields are two lines apart, because processors fetch lines in pairs. */
struct window {
    _Atomic uint64_t cells_read, bytes_read; /* of the other window */
    char gap[2 * CACHE_LINE - 16];
    _Atomic bool starved; /* this window is full, and its writer wants to hear of room */
    char second_gap[2 * CACHE_LINE - 1];
    struct cell cells[CELLS];
    char bulk[];
};

size_t ring_window_size(size_t bulk_size)
{
    return sizeof(struct window) + bulk_size;
}

bool ring_bulk_size_valid(size_t bulk_size)
{
    return bulk_size >= LINK_CAPACITY && bulk_size <= 64 * MIB && !(bulk_size & (bulk_size - 1));
}

void ring_init(struct ring *ring, void *mine, size_t my_bulk_size, void *theirs,
               size_t their_bulk_size, struct bell *peer_bell)
{
    ring->link.fragment = 16 * KIB;
    ring->out = (struct ring_end){.window = mine, .bulk_size = my_bulk_size};
    ring->in = (struct ring_end){.window = theirs, .bulk_size = their_bulk_size};
    ring->cells_freed = ring->bytes_freed = 0;
    ring->starved = false;
    ring->peer_bell = peer_bell;
}

/* Where the next bulk payload begins. One that would not fit before the ring's end skips it. */
static uint64_t bulk_start(const struct ring_end *end, size_t length)
{
    size_t rest = end->bulk_size - (end->bytes & (end->bulk_size - 1));
    return end->bytes + (length > rest ? rest : 0);
}

static uint64_t bytes_after(const struct ring_end *end, size_t length)
{
    return length <= INLINE_MAX ? end->bytes
                                : bulk_start(end, length) + ROUND_UP(length, CACHE_LINE);
}

static struct cell *next_cell(const struct ring_end *end)
{
    return &end->window->cells[end->cells % CELLS];
}

static char *next_payload(const struct ring_end *end, size_t length)
{
    if (length <= INLINE_MAX)
        return next_cell(end)->payload;
    return end->window->bulk + (bulk_start(end, length) & (end->bulk_size - 1));
}

static bool has_room(const struct ring *ring, size_t length)
{
    return ring->out.cells - ring->cells_freed < CELLS &&
           bytes_after(&ring->out, length) - ring->bytes_freed <= ring->out.bulk_size;
}

void *ring_reserve(struct link *link, size_t length)
{
    struct ring *ring = container_of(link, struct ring, link);
    if (unlikely(!has_room(ring, length))) {
        struct window *theirs = ring->in.window;
        ring->cells_freed = atomic_load_explicit(&theirs->cells_read, memory_order_acquire);
        ring->bytes_freed = atomic_load_explicit(&theirs->bytes_read, memory_order_acquire);
        bool starved = !has_room(ring, length);
        if (starved != ring->starved)
            atomic_store_explicit(&ring->out.window->starved, starved, memory_order_relaxed);
        ring->starved = starved;
        if (starved)
            return NULL;
    }
    return next_payload(&ring->out, length);
}

void ring_commit(struct link *link, const struct frame *frame)
{
    struct ring *ring = container_of(link, struct ring, link);
    struct cell *cell = next_cell(&ring->out);
    cell->frame = *frame;
    atomic_store_explicit(&cell->number, ++ring->out.cells, memory_order_release);
    ring->out.bytes = bytes_after(&ring->out, frame->length);
    bell_ring(ring->peer_bell);
}

const void *ring_peek(struct link *link, struct frame *frame)
{
    struct ring *ring = container_of(link, struct ring, link);
    struct cell *cell = next_cell(&ring->in);
    if (atomic_load_explicit(&cell->number, memory_order_acquire) != ring->in.cells + 1)
        return NULL;
    *frame = cell->frame;
    if (unlikely(frame->length > FRAME_MAX)) {
        link->error = "it wrote an overlong frame";
        return NULL;
    }
    ring->peeked = frame->length;
    return next_payload(&ring->in, frame->length);
}

void ring_consume(struct link *link)
{
    struct ring *ring = container_of(link, struct ring, link);
    ring->in.bytes = bytes_after(&ring->in, ring->peeked);
    atomic_store_explicit(&ring->out.window->bytes_read, ring->in.bytes, memory_order_release);
    atomic_store_explicit(&ring->out.window->cells_read, ++ring->in.cells, memory_order_release);
    if (unlikely(atomic_load_explicit(&ring->in.window->starved, memory_order_relaxed)))
        bell_ring(ring->peer_bell);
}

static void close_loop(struct link *link)
{
    struct ring *ring = container_of(link, struct ring, link);
    free(ring->out.window);
    free(ring);
}

struct link *ring_open_loop(struct bell *bell)
{
    static const struct link_methods methods = RING_METHODS(close_loop);
    size_t bulk_size = 2 * FRAME_MAX;
    struct ring *ring = calloc(1, sizeof *ring);
    struct window *window = aligned_alloc(CACHE_LINE, ring_window_size(bulk_size));
    if (!ring || !window) {
        free(ring);
        free(window);
        return NULL;
    }
    memset(window, 0, sizeof *window);
    ring_init(ring, window, bulk_size, window, bulk_size, bell);
    ring->link.methods = &methods;
    return &ring->link;
}
