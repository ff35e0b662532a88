/* Buffer contents whose right result is known beforehand, in every dtype. */
#ifndef BENCH_PATTERN_H
#define BENCH_PATTERN_H

#include <convoy.h>

/* An endless sequence of elements. Each `phase` starts it at another place, so that the result of
 * an earlier iteration does not pass for a later one's. */
struct pattern {
    unsigned char *elements;
    size_t element_size;
};

/* Random bytes that differ from sender to sender. */
struct pattern pattern_of_sender(convoy_dtype dtype, int rank);

/* A rank's input to a sum, and that sum, which is exact in any order of addition. */
struct pattern pattern_of_term(convoy_dtype dtype, int rank, int ranks);
struct pattern pattern_of_sum(convoy_dtype dtype);

void pattern_free(struct pattern *pattern);

void pattern_fill(const struct pattern *pattern, size_t phase, void *buffer, size_t bytes);

/* The index of the first element of `buffer` that differs from the pattern, or -1. */
int64_t pattern_find_error(const struct pattern *pattern, size_t phase, const void *buffer,
                           size_t bytes);

#endif
