/* Elementwise reduction of contiguous host arrays. Every instruction set gives the same bits. */
#ifndef CONVOY_REDUCE_REDUCE_H
#define CONVOY_REDUCE_REDUCE_H

#include "base/macros.h"

#include <convoy.h>
#include <string.h>

enum { REDUCE_MAX_INPUTS = 9 };

/* output[i] = ((inputs[0][i] op inputs[1][i]) op inputs[2][i]) ...
 *
 * An array is either of `dtype`, or partial: see dtype_partial_size; AVG is then not yet divided.
 * Arrays need no alignment. `output` may be one of the inputs if their types are the same. */
struct reduction {
    convoy_dtype dtype;
    convoy_op op;
    int input_count;         /* 1 to REDUCE_MAX_INPUTS */
    unsigned partial_inputs; /* bit i: inputs[i] is partial */
    bool partial_output;
    bool streaming; /* the output is not read soon, so stores should bypass the cache */
    int divisor;    /* for AVG, unless the output is partial */
    size_t count;
    const void *inputs[REDUCE_MAX_INPUTS];
    void *output;
};

/* Whether `op` is one, and makes sense for `dtype`. */
bool reduce_supports(convoy_dtype dtype, convoy_op op);

/* Such as "sum", or NULL if `op` is none. */
const char *reduce_op_name(convoy_op op);

/* Runs a supported reduction with the best instruction set of this processor. */
void reduce_run(const struct reduction *reduction);

enum { BULK_COPY_MIN = 2048 };

void reduce_copy_bulk(void *to, const void *from, size_t size, bool streaming);

/* memcpy, for memory that another core reads or has written. `streaming` bypasses the cache. */
ALWAYS_INLINE void reduce_copy(void *to, const void *from, size_t size, bool streaming)
{
    if (size == sizeof(double))
        memcpy(to, from, sizeof(double));
    else if (size == sizeof(float))
        memcpy(to, from, sizeof(float));
    else if (size >= BULK_COPY_MIN)
        reduce_copy_bulk(to, from, size, streaming);
    else if (size > 0)
        memcpy(to, from, size);
}

#endif
