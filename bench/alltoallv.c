/* An all-to-all with counts and displacements. Each part has room for the size, and fills it, as in
 * osu_alltoallv; with --uneven it fills one to four quarters, by its two ranks. */
#include "workload.h"

#include <limits.h>
#include <stdlib.h>

static struct cuts cuts;

static int64_t count_between(const struct workload *workload, size_t bytes, int from, int to)
{
    int64_t room = (int64_t)(bytes / convoy_dtype_size(workload->dtype));
    return workload->options->uneven ? room * (1 + (from + 3 * to + 3) % 4) / 4 : room;
}

static struct shape shape_of(const struct workload *workload, size_t bytes)
{
    if (bytes / convoy_dtype_size(workload->dtype) > (size_t)(INT_MAX / workload->ranks))
        quit(EXIT_USAGE,
             "alltoallv takes fewer than 2^31 elements in all, since MPI counts in int");
    struct shape shape = collective_shape(workload, bytes);
    shape.traffic = 0;
    for (int to = 1; to < workload->ranks; to++)
        shape.traffic += (double)count_between(workload, bytes, 0, to) *
                         (double)convoy_dtype_size(workload->dtype);
    return shape;
}

static void cut(const struct workload *workload)
{
    int ranks = workload->ranks, self = workload->rank;
    for (int list = 0; list < CUT_LISTS; list++) {
        cuts.wide[list] = allocate((size_t)ranks * sizeof(int64_t));
        cuts.narrow[list] = allocate((size_t)ranks * sizeof(int));
    }
    for (int rank = 0; rank < ranks; rank++) {
        cuts.wide[IN_COUNTS][rank] = count_between(workload, workload->size, self, rank);
        cuts.wide[OUT_COUNTS][rank] = count_between(workload, workload->size, rank, self);
        cuts.wide[DISPLACEMENTS][rank] =
            (int64_t)((size_t)rank * workload->size / convoy_dtype_size(workload->dtype));
        for (int list = 0; list < CUT_LISTS; list++)
            cuts.narrow[list][rank] = (int)cuts.wide[list][rank];
    }
}

static void release(const struct workload *workload)
{
    (void)workload;
    for (int list = 0; list < CUT_LISTS; list++) {
        free(cuts.wide[list]);
        free(cuts.narrow[list]);
    }
}

static void call(const struct workload *workload)
{
    workload->library->alltoallv(&workload->in, &workload->out, &cuts);
}

static void check(const struct workload *workload)
{
    for (int from = 0; from < workload->ranks; from++)
        workload_expect_bytes(
            workload, from, from, workload->rank,
            (size_t)count_between(workload, workload->size, from, workload->rank) *
                convoy_dtype_size(workload->dtype));
}

const struct work alltoallv_work = {shape_of,
                                    call,
                                    check,
                                    cut,
                                    release,
                                    .collective = ALLTOALL,
                                    .figure = LATENCY_AND_BUS_BANDWIDTH,
                                    .typed = true};
