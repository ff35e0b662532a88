/* What the ranks of an MPI job and the process that joins them do together. */
#ifndef TESTS_VISIT_H
#define TESTS_VISIT_H

#include "support/rig.h"

/* Lets this process, which no rig started, use the rig's expectations. */
void adopt_number(int number);

/* Sums the ranks of `group`, and checks the result if the call succeeds. */
convoy_status sum_ranks(convoy_group *group);

/* The joiner's one step, in which it gets the founders' state and after which it retires. */
void share_a_step(convoy_group *world, bool joiner);

#endif
