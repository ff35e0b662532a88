/* A rail through memory that both ends can see.
 *
 * Each end writes only its own window and reads the other's, so a process that dies at any
 * instruction leaves nothing locked or half published. */
#ifndef CONVOY_SHM_RING_H
#define CONVOY_SHM_RING_H

#include "base/bell.h"
#include "base/list.h"
#include "wire/rail.h"

struct window;

enum { INLINE_MAX = 24 }; /* bytes of payload that share a cache line with the header */

struct ring_end {
    struct window *window;
    size_t bulk_size;
    uint64_t cells, bytes; /* how much has been written to, or read from, this window */
};

/* A region of the other end, as this one sees it. */
struct mapping {
    struct list node;
    uint64_t id;
    uintptr_t base;
    size_t size;
};

struct ring {
    struct rail rail;
    struct ring_end out, in;
    uint64_t cells_freed, bytes_freed; /* of `out`, when last looked at */
    uint32_t peeked;                   /* bytes that the frame at the head of `in` takes there */
    bool starved;
    _Alignas(8) char draft[INLINE_MAX]; /* a reserved payload that is that small */
    struct bell *peer_bell;
    struct list mappings; /* kept by the ring's owner */
};

/* The size of a window whose room for payloads is `bulk_size`, a power of two. */
size_t ring_window_size(size_t bulk_size);
bool ring_bulk_size_valid(size_t bulk_size);

/* Windows are zeroed and aligned to a cache line. They may be one and the same. The caller sets
 * rail.methods, to RING_METHODS with a close of its own. */
void ring_init(struct ring *ring, void *mine, size_t my_bulk_size, void *theirs,
               size_t their_bulk_size, struct bell *peer_bell);

void *ring_reserve(struct rail *rail, size_t length);
void ring_commit(struct rail *rail, const struct frame *frame);
const void *ring_peek(struct rail *rail, struct frame *frame);
void ring_consume(struct rail *rail);

/* For struct bulk_methods. A NULL lender revokes every loan. */
bool ring_lend(struct rail *rail, const struct frame *frame, const struct loan *loan);
bool ring_returned(struct rail *rail, struct lender *lender);
void ring_revoke(struct rail *rail, struct lender *lender);
bool ring_stands(struct rail *rail);

/* NULL if there is none. */
struct mapping *ring_mapping(const struct ring *ring, uint64_t id);

#define RING_METHODS(close)                                       \
    {                                                             \
        ring_reserve, ring_commit, ring_peek, ring_consume, close \
    }

/* A rail from a member to itself. NULL if memory ran out. */
struct rail *ring_open_loop(struct bell *bell);

#endif
