/* What all members must agree on about one collective. It is the header of each of its frames. */
#ifndef CONVOY_COLL_SIGNATURE_H
#define CONVOY_COLL_SIGNATURE_H

#include "wire/codec.h"
#include "wire/frame.h"

#include <convoy.h>

enum collective_kind {
    COLLECTIVE_ALLREDUCE = 1,
    COLLECTIVE_BROADCAST,
    COLLECTIVE_BARRIER,
    COLLECTIVE_SYNC,
    COLLECTIVE_SPLIT,
    COLLECTIVE_CREATE,
    COLLECTIVE_STRAGGLER,
    COLLECTIVE_COMMIT,
    COLLECTIVE_ALLREDUCE_LIST,
    COLLECTIVE_REDUCE,
    COLLECTIVE_SCAN,
    COLLECTIVE_EXCLUSIVE_SCAN,
    COLLECTIVE_ALLGATHER,
    COLLECTIVE_REDUCE_SCATTER,
    COLLECTIVE_GATHER,
    COLLECTIVE_SCATTER,
    COLLECTIVE_ALLTOALL,
    COLLECTIVE_REFUSED, /* stands in for a call of any kind; its count is the status it got */
    COLLECTIVE_KINDS,
    COLLECTIVE_UNEVEN = 0x80, /* added to a kind */
};

/* Bits of a frame's dtype that are no part of its signature. */
enum {
    MARK_GPU = 0x80,    /* some rank of this collective has its tensors on a GPU */
    MARK_TICKET = 0x40, /* the payload only says where the step's result lies */
    ALL_MARKS = MARK_GPU | MARK_TICKET
};

/* `detail` is the root, or a fingerprint: of a list of tensors, or of uneven parts and their root.
 * An uneven alltoall has no count; its frames claim one more than their part's. The sequence number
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

/* Refusals agree whatever their causes. */
static inline bool signature_equal(const struct frame *a, const struct frame *b)
{
    return a->variant == b->variant && !((a->dtype ^ b->dtype) & ~ALL_MARKS) && a->op == b->op &&
           a->tag == b->tag && (likely(a->count == b->count) || a->variant == COLLECTIVE_REFUSED);
}

/* Such as "allreduce(sum, 1024 float32)". */
struct signature_text {
    char text[128];
};
struct signature_text signature_describe(const struct frame *signature);

void signature_put(struct writer *writer, const struct frame *signature);
struct frame signature_get(struct reader *reader);

#endif
