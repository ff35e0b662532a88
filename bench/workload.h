/* Timed and validated rounds of one kind of work, in one library. */
#ifndef BENCH_WORKLOAD_H
#define BENCH_WORKLOAD_H

#include "bench.h"
#include "library.h"
#include "pattern.h"

struct workload;

/* What one rank does at one size. Its input and its output are each a row of equal parts. */
struct shape {
    size_t part_bytes;
    int input_parts, output_parts;
    int messages;   /* an iteration's time is reported for one of this many */
    double traffic; /* the bytes that count as bandwidth in that time */
};

enum figure { LATENCY, BANDWIDTH, LATENCY_AND_BUS_BANDWIDTH };

struct work {
    /* Refuses a size that makes no sense. */
    struct shape (*shape)(const struct workload *workload, size_t size);
    void (*iterate)(const struct workload *workload);
    void (*check)(const struct workload *workload);
    /* Optional, around each round. */
    void (*begin)(const struct workload *workload);
    void (*end)(const struct workload *workload);

    const char *unit; /* of a size, if not bytes */
    enum collective collective;
    enum figure figure;
    bool sums;
    bool paired; /* two ranks, whose iterations follow each other without a barrier */
    bool typed;  /* MPI must know the dtype */
};

extern const struct work latency_work, bw_work, bibw_work, matching_work; /* transfers.c */
extern const struct work allreduce_work, reduce_work, reduce_scatter_work, broadcast_work,
    allgather_work, alltoall_work, gather_work, scatter_work, barrier_work; /* collectives.c */
extern const struct work halo_work, overlap_work;

struct memory {
    char *host;
    char *place; /* that the library gets: the same, or a copy on a GPU */
    size_t bytes;
};

struct workload {
    const struct options *options;
    const struct work *work;
    const struct library *library;
    convoy_dtype dtype;
    int rank, ranks;
    struct memory input, output;
    bool owns_memory;
    struct pattern *sent; /* by each rank */
    struct pattern sum;
    size_t phase;
    int iterations[MAX_SIZES]; /* in a round; 0 until the size has been tried */
    int64_t arithmetic;        /* overlap: steps between starting and waiting */

    /* Of the present size. */
    int size_index;
    size_t size;
    struct shape shape;
    struct buffer in, out;
    struct buffer *out_parts; /* of paired work */
};

/* Quits unless the options suit the number of ranks, and MPI. */
void workload_check_options(const struct options *options);

/* Allocates and touches all the memory that any of the options' sizes needs. Unless each library
 * provides its own, it uses that of `rival`, if there is one. */
void workload_create(struct workload *workload, const struct options *options,
                     const struct library *library, convoy_dtype dtype,
                     const struct workload *rival);
void workload_destroy(struct workload *workload);

/* Collective. The first time, it runs an uncounted round to see how many iterations fill one. */
void workload_set_size(struct workload *workload, int size_index);

/* Collective. Seconds for one message or one collective. A wrong result ends the program. */
double workload_round(struct workload *workload);

/* ---- For the kinds of work ---- */

/* Quits unless a part of the output equals `source_part` of the sender's input, or of the sum. */
void workload_expect(const struct workload *workload, int part, int sender, int source_part);
noreturn void workload_reject(const struct workload *workload, int64_t element, int part);

/* Those of every collective. */
struct shape collective_shape(const struct workload *workload, size_t bytes);
void collective_check(const struct workload *workload);

#endif
