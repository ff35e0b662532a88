/* What all members must agree on about one collective. It is the header of each of its frames. */
#ifndef CONVOY_COLL_SIGNATURE_H
#define CONVOY_COLL_SIGNATURE_H

#include "wire/codec.h"
#include "wire/link.h"

#include <convoy.h>

enum collective_kind {
    COLLECTIVE_ALLREDUCE = 1,
    COLLECTIVE_BROADCAST,
    COLLECTIVE_BARRIER,
    COLLECTIVE_SYNC,
    COLLECTIVE_SPLIT,
    COLLECTIVE_CREATE,
    COLLECTIVE_COMMIT,
};

/* `detail` is the root of a broadcast, or the fingerprint of a state's tensors. The sequence number
 * goes into the other half of the tag when the collective is posted. */
static inline struct frame signature_make(enum collective_kind kind, convoy_dtype dtype,
                                          convoy_op op, uint64_t count, uint32_t detail)
{
    return (struct frame){.kind = FRAME_COLLECTIVE,
                          .variant = (uint8_t)kind,
                          .dtype = (uint8_t)dtype,
                          .op = (uint8_t)op,
                          .tag = (uint64_t)detail << 32,
                          .count = count};
}

static inline bool signature_equal(const struct frame *a, const struct frame *b)
{
    return a->variant == b->variant && a->dtype == b->dtype && a->op == b->op && a->tag == b->tag &&
           a->count == b->count;
}

/* Such as "allreduce(sum, 1024 float32)". */
struct signature_text {
    char text[112];
};
struct signature_text signature_describe(const struct frame *signature);

void signature_put(struct writer *writer, const struct frame *signature);
struct frame signature_get(struct reader *reader);

#endif
