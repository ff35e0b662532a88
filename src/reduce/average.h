/* The average of integers, whose sums are held wide enough not to wrap. */
#ifndef CONVOY_REDUCE_AVERAGE_H
#define CONVOY_REDUCE_AVERAGE_H

#include "reduce/reduce.h"

/* A kernel for every instruction set: its time goes into dividing, which vectors cannot do. */
void average_integers(const struct reduction *reduction);

#endif
