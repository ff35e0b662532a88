/* A job of its own, one of whose founders is killed about as convoy_init ends. */
#ifndef TESTS_FOUNDING_H
#define TESTS_FOUNDING_H

#include <stdint.h>

/* The victim dies so long after the launcher's gather. Each other founder must name it, in its init
 * or in a collective. Returns once all have ended. The case must notice silence. */
void founding_lose_one(int count, uint64_t microseconds);

#endif
