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
    bool paired;     /* two ranks, whose iterations follow each other without a barrier */
    bool many_pairs; /* or rather pairs of them: each rank of the first half, and one of the second
                      */
    bool typed;      /* MPI must know the dtype */
};

extern const struct work latency_work, bw_work, bibw_work, multi_lat_work, mbw_mr_work,
    matching_work; /* transfers.c */
extern const struct work allreduce_work, reduce_work, reduce_scatter_work, broadcast_work,
    allgather_work, alltoall_work, alltoallv_work, gather_work, scatter_work,
    barrier_work; /* collectives.c */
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
    int pairs, partner; /* of paired work; a rank that is left over has the partner -1 */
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
    double least, greatest;   /* over the ranks, in the last round */
    double *times; /* with --tail-lat: of each iteration so far, averaged over the ranks */
    size_t time_count;
};

/* Quits unless the options suit the number of ranks, and MPI. */
void workload_check_options(const struct options *options);

/* Allocates and touches all the memory that any of the options' sizes needs. Unless each library
 * provides its own, it uses that of `rival`, if there is one. */
void workload_create(struct workload *workload, const struct options *options,
                     const struct library *library, convoy_dtype dtype,
                     const struct workload *rival);
void workload_destroy(struct workload *workload);

void workload_describe_size(struct workload *workload, int size_index);

/* Collective, and does that too. The first time, it runs an uncounted round to see how many
 * iterations fill one. */
void workload_set_size(struct workload *workload, int size_index);

/* Collective. Seconds for one message or one collective. A wrong result ends the program. */
double workload_round(struct workload *workload);

/* Both collective. Seconds for each of some iterations back to back, on this rank; and a checked
 * one. */
double workload_stream(struct workload *workload, int warmup, int iterations);
void workload_check_once(struct workload *workload);

/* ---- For the kinds of work ---- */

/* Quits unless a part of the output equals `source_part` of the sender's input, or of the sum. */
void workload_expect(const struct workload *workload, int part, int sender, int source_part);
void workload_expect_bytes(const struct workload *workload, int part, int sender, int source_part,
                           size_t bytes);
void workload_describe_buffers(struct workload *workload);
noreturn void workload_reject(const struct workload *workload, int64_t element, int part);

/* Those of every collective. */
struct shape collective_shape(const struct workload *workload, size_t bytes);
void collective_check(const struct workload *workload);

/* A copy that owns nothing, and has one buffer within the other if the collective allows that. */
struct workload collective_in_place(const struct workload *workload);

#endif
