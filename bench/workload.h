/* One timed and validated round of latency, bw, bibw or allreduce, in either library. */
#ifndef BENCH_WORKLOAD_H
#define BENCH_WORKLOAD_H

#include "bench.h"
#include "library.h"
#include "pattern.h"

struct workload {
    const struct options *options;
    int rank, ranks;
    struct pattern sent, expected;
    size_t phase;
    char *send_memory, *receive_memory;
    char *send_place, *receive_place; /* that the libraries get: the above, or copies on a GPU */
    struct buffer send, acknowledgement, *receives;
    char acknowledgement_memory[4];

    /* Of the present size. */
    size_t bytes;
    int window, iterations, warmup;
};

/* Allocates and touches all the memory that any of the options' sizes needs. */
void workload_create(struct workload *workload, const struct options *options);
void workload_destroy(struct workload *workload);

void workload_set_size(struct workload *workload, size_t bytes);

/* Collective. Seconds for one message in one direction, or for one allreduce. A wrong result ends
 * the program. */
double workload_round(struct workload *workload, const struct library *library);

#endif
