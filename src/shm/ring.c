/* A rail through memory that both ends can see.
 *
 * A frame is one cell: a cache line with the header, a small payload and the number that publishes
 * them, so a small message costs one cache miss. Larger payloads lie in the bulk ring, at offsets
 * that both ends derive from the lengths. A payload that is lent stays where it is, and its cell
 * says where that is. */
#include "shm/ring.h"

#include <stdlib.h>
#include <string.h>

enum { CELLS = 256 };

/* In the length of a cell's frame. */
#define LENT_BIT (UINT32_C(1) << 31)

struct reference {
    uint64_t region, offset;
    _Atomic uintptr_t lender; /* 0 once revoked */
};

struct cell {
    _Atomic uint64_t number; /* 1 for the first frame ever written */
    struct frame frame;
    union {
        char payload[INLINE_MAX];
        struct reference reference;
    };
};

_Static_assert(sizeof(struct cell) == CACHE_LINE, "a cell is one cache line");

/* The fields are two lines apart, because processors fetch lines in pairs. */
struct window {
    _Atomic uint64_t cells_read, bytes_read; /* of the other window */
    char gap[2 * CACHE_LINE - 16];
    _Atomic uint8_t starved; /* this window is full, and its writer wants to hear of room */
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
    return bulk_size >= RAIL_CAPACITY && bulk_size <= 64 * MIB && !(bulk_size & (bulk_size - 1));
}

void ring_init(struct ring *ring, void *mine, size_t my_bulk_size, void *theirs,
               size_t their_bulk_size, struct bell *peer_bell)
{
    ring->rail.fragment = 16 * KIB;
    ring->out = (struct ring_end){.window = mine, .bulk_size = my_bulk_size};
    ring->in = (struct ring_end){.window = theirs, .bulk_size = their_bulk_size};
    ring->cells_freed = ring->bytes_freed = 0;
    ring->starved = false;
    ring->peer_bell = peer_bell;
    list_init(&ring->mappings);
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

static void look_at_reader(struct ring *ring)
{
    const struct window *theirs = ring->in.window;
    ring->cells_freed = atomic_load_explicit(&theirs->cells_read, memory_order_acquire);
    ring->bytes_freed = atomic_load_explicit(&theirs->bytes_read, memory_order_acquire);
}

void *ring_reserve(struct rail *rail, size_t length)
{
    struct ring *ring = container_of(rail, struct ring, rail);
    if (unlikely(!has_room(ring, length))) {
        look_at_reader(ring);
        bool starved = !has_room(ring, length);
        if (starved != ring->starved)
            atomic_store_explicit(&ring->out.window->starved, starved, memory_order_relaxed);
        ring->starved = starved;
        if (starved)
            return NULL;
    }
    return length <= INLINE_MAX ? ring->draft : next_payload(&ring->out, length);
}

static void publish(struct ring *ring, struct cell *cell)
{
    atomic_store_explicit(&cell->number, ++ring->out.cells, memory_order_release);
    bell_ring(ring->peer_bell);
}

void ring_commit(struct rail *rail, const struct frame *frame)
{
    struct ring *ring = container_of(rail, struct ring, rail);
    struct cell *cell = next_cell(&ring->out);
    ring->out.bytes = bytes_after(&ring->out, frame->length);
    /* All is loaded before the first store. The reader takes the line back whenever it polls, so
     * any pause between the stores would cost a second transfer of it. */
    struct frame header = *frame;
    char payload[INLINE_MAX];
    memcpy(payload, ring->draft, INLINE_MAX);
    atomic_signal_fence(memory_order_seq_cst);
    cell->frame = header;
    memcpy(cell->payload, payload, INLINE_MAX);
    publish(ring, cell);
}

bool ring_lend(struct rail *rail, const struct frame *frame, const struct loan *loan)
{
    struct ring *ring = container_of(rail, struct ring, rail);
    if (!ring_reserve(rail, 0))
        return false;
    struct cell *cell = next_cell(&ring->out);
    cell->frame = *frame;
    cell->frame.length |= LENT_BIT;
    cell->reference.region = loan->region->id;
    cell->reference.offset = (uintptr_t)loan->bytes - (uintptr_t)loan->region->base;
    atomic_store_explicit(&cell->reference.lender, (uintptr_t)loan->lender, memory_order_relaxed);
    publish(ring, cell);
    loan->lender->mark = ring->out.cells;
    return true;
}

bool ring_returned(struct rail *rail, struct lender *lender)
{
    struct ring *ring = container_of(rail, struct ring, rail);
    look_at_reader(ring);
    if (ring->cells_freed >= lender->mark)
        lender->mark = 0;
    return lender->mark == 0;
}

/* 0 if the cell holds no loan that stands. */
static uintptr_t lender_of(const struct cell *cell)
{
    return cell->frame.length & LENT_BIT
               ? atomic_load_explicit(&cell->reference.lender, memory_order_relaxed)
               : 0;
}

/* The fences pair as in a sequence lock: a reader that has seen any later write to the payload also
 * sees the revocation. GCC objects only that its thread sanitizer ignores them. */
#if defined(__SANITIZE_THREAD__) && __GNUC__ >= 11
#pragma GCC diagnostic ignored "-Wtsan"
#endif

void ring_revoke(struct rail *rail, struct lender *lender)
{
    struct ring *ring = container_of(rail, struct ring, rail);
    for (uint64_t back = 1; back <= MIN(ring->out.cells, CELLS); back++) {
        struct cell *cell = &ring->out.window->cells[(ring->out.cells - back) % CELLS];
        if (lender_of(cell) && (!lender || lender_of(cell) == (uintptr_t)lender))
            atomic_store_explicit(&cell->reference.lender, 0, memory_order_relaxed);
    }
    atomic_thread_fence(memory_order_seq_cst);
}

bool ring_stands(struct rail *rail)
{
    atomic_thread_fence(memory_order_acquire);
    return lender_of(next_cell(&container_of(rail, struct ring, rail)->in)) != 0;
}

struct mapping *ring_mapping(const struct ring *ring, uint64_t id)
{
    list_each (struct mapping, mapping, &ring->mappings, node)
        if (mapping->id == id)
            return mapping;
    return NULL;
}

static const void *peek_loan(struct ring *ring, const struct cell *cell, struct frame *frame)
{
    frame->length ^= LENT_BIT;
    if (frame->length > FRAME_MAX) {
        ring->rail.error = "it wrote an overlong frame";
        return NULL;
    }
    const struct mapping *mapping = ring_mapping(ring, cell->reference.region);
    uint64_t offset = cell->reference.offset;
    if (!mapping || offset > mapping->size || frame->length > mapping->size - offset) {
        ring->rail.error = "it lent memory that it does not share";
        return NULL;
    }
    ring->peeked = 0;
    return (const void *)(mapping->base + offset); /* NOLINT(performance-no-int-to-ptr) */
}

/* So that a short payload comes along with its cell, and not one cache miss after it. GCC would
 * drop a call of this as having no effect. */
ALWAYS_INLINE void fetch_ahead(const struct ring_end *in)
{
    enum { AHEAD = 4 * CACHE_LINE };
    size_t offset = MIN(in->bytes & (in->bulk_size - 1), in->bulk_size - AHEAD);
#pragma GCC unroll 4
    for (size_t line = 0; line < AHEAD; line += CACHE_LINE)
        __builtin_prefetch(in->window->bulk + offset + line);
}

const void *ring_peek(struct rail *rail, struct frame *frame)
{
    struct ring *ring = container_of(rail, struct ring, rail);
    struct cell *cell = next_cell(&ring->in);
    if (atomic_load_explicit(&cell->number, memory_order_acquire) != ring->in.cells + 1) {
        fetch_ahead(&ring->in);
        return NULL;
    }
    *frame = cell->frame;
    rail->borrowed = frame->length > FRAME_MAX;
    if (unlikely(rail->borrowed))
        return peek_loan(ring, cell, frame);
    ring->peeked = frame->length;
    return next_payload(&ring->in, frame->length);
}

/* A lender waits for its last loan, so waking it for the others would only cost system calls. */
static bool ends_loans(const struct ring_end *in)
{
    const struct cell *following = &in->window->cells[(in->cells + 1) % CELLS];
    return atomic_load_explicit(&following->number, memory_order_acquire) != in->cells + 2 ||
           lender_of(following) != lender_of(next_cell(in));
}

void ring_consume(struct rail *rail)
{
    struct ring *ring = container_of(rail, struct ring, rail);
    bool awaited = unlikely(rail->borrowed) && ends_loans(&ring->in);
    ring->in.bytes = bytes_after(&ring->in, ring->peeked);
    atomic_store_explicit(&ring->out.window->bytes_read, ring->in.bytes, memory_order_release);
    atomic_store_explicit(&ring->out.window->cells_read, ++ring->in.cells, memory_order_release);
    if (unlikely(awaited || atomic_load_explicit(&ring->in.window->starved, memory_order_relaxed)))
        bell_ring(ring->peer_bell);
}

/* Its one mapping is the whole address space. */
struct loop {
    struct ring ring;
    struct mapping all;
};

static bool lend_to_self(struct rail *rail, const struct frame *frame, const struct loan *loan)
{
    return ring_lend(rail, frame,
                     &(struct loan){loan->bytes, &(struct region){0}, .lender = loan->lender});
}

static void close_loop(struct rail *rail)
{
    struct ring *ring = container_of(rail, struct ring, rail);
    free(ring->out.window);
    free(ring);
}

struct rail *ring_open_loop(struct bell *bell)
{
    static const struct rail_methods methods = RING_METHODS(close_loop);
    static const struct bulk_methods bulk = {lend_to_self, ring_returned, ring_revoke,
                                             .stands = ring_stands};
    size_t bulk_size = 2 * FRAME_MAX;
    struct loop *loop = calloc(1, sizeof *loop);
    struct window *window = aligned_alloc(CACHE_LINE, ring_window_size(bulk_size));
    if (!loop || !window) {
        free(loop);
        free(window);
        return NULL;
    }
    memset(window, 0, sizeof *window);
    ring_init(&loop->ring, window, bulk_size, window, bulk_size, bell);
    loop->all.size = SIZE_MAX;
    list_append(&loop->ring.mappings, &loop->all.node);
    loop->ring.rail.methods = &methods;
    loop->ring.rail.bulk = &bulk;
    return &loop->ring.rail;
}
