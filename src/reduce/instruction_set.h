/* The same kernels, compiled once for each instruction set. */
#ifndef CONVOY_REDUCE_INSTRUCTION_SET_H
#define CONVOY_REDUCE_INSTRUCTION_SET_H

#include "reduce/reduce.h"
#include "tensor/dtype.h"

enum { OP_LIMIT = CONVOY_MAXLOC + 1 };

/* Needs the default floating-point mode. */
typedef void reduce_kernel(const struct reduction *reduction);

struct instruction_set {
    const char *name;
    bool (*available)(void);
    void (*copy)(void *to, const void *from, size_t size, bool streaming);
    reduce_kernel *kernels[DTYPE_LIMIT][OP_LIMIT]; /* NULL where the op makes no sense */
};

extern const struct instruction_set reduce_portable, reduce_avx2, reduce_avx512;

/* Those of this architecture, best first, and then NULL. */
extern const struct instruction_set *const reduce_instruction_sets[];

/* The first of them that this processor has. */
extern const struct instruction_set *reduce_best;

#endif
