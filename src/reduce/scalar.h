/* Kernels that serve every instruction set: vectors cannot divide integers, and would gain little
 * on flags and pairs, of which programs reduce few. */
#ifndef CONVOY_REDUCE_SCALAR_H
#define CONVOY_REDUCE_SCALAR_H

#include "reduce/reduce.h"

void average_integers(const struct reduction *reduction); /* average.c */
void combine_truths(const struct reduction *reduction);   /* truths.c */
void pick_pairs(const struct reduction *reduction);       /* pairs.c */

#endif
