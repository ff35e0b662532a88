/* The collectives for convoy.f90; see transfers.c. */
#include "array.h"

#include <stdlib.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

/* One of a call's arrays, with its counts and displacements widened. */
struct side {
    convoy_tensor tensor;
    int64_t *counts, *displacements;
};

static int64_t *widen(const convoy_group *group, const int *numbers, bool *failed)
{
    int size = numbers ? convoy_size(group) : 0;
    int64_t *wide = size > 0 ? calloc((size_t)size, sizeof *wide) : NULL;
    *failed |= size > 0 && !wide;
    for (int rank = 0; wide && rank < size; rank++)
        wide[rank] = numbers[rank];
    return wide;
}

/* A failure has taken the call's place among the group's collectives. */
static convoy_status cut(convoy_group *group, struct side *side, const int *counts,
                         const int *displacements)
{
    bool failed = false;
    side->counts = widen(group, counts, &failed);
    side->tensor.displacements = side->displacements = widen(group, displacements, &failed);
    return failed ? convoy_refuse(group, convoy_set_error(CONVOY_ERR_RESOURCE, "out of memory"))
                  : CONVOY_OK;
}

static void release(const struct side *side)
{
    free(side->counts);
    free(side->displacements);
}

void convoy_f_barrier(convoy_group *const *group, convoy_request **request, int *status)
{
    conclude(convoy_barrier(*group, request), status);
}

void convoy_f_broadcast(convoy_group *const *group, const CFI_cdesc_t *array, int root,
                        convoy_request **request, int *status)
{
    convoy_tensor tensor;
    conclude(convoy_broadcast(*group, describe_array(array, NULL, false, &tensor), root, request),
             status);
}

/* The input and the output of a reduction, as arguments. */
#define OPERANDS                                     \
    describe_array(array, dtype, true, &tensors[0]), \
        describe_array(out ? out : array, dtype, true, &tensors[1])

void convoy_f_allreduce(convoy_group *const *group, const CFI_cdesc_t *array, int op,
                        const CFI_cdesc_t *out, const int *dtype, convoy_request **request,
                        int *status)
{
    convoy_tensor tensors[2];
    conclude(convoy_allreduce(*group, OPERANDS, op, request), status);
}

void convoy_f_reduce(convoy_group *const *group, const CFI_cdesc_t *array, int op, int root,
                     const CFI_cdesc_t *out, const int *dtype, convoy_request **request,
                     int *status)
{
    convoy_tensor tensors[2];
    conclude(convoy_reduce(*group, OPERANDS, op, root, request), status);
}

void convoy_f_scan(convoy_group *const *group, const CFI_cdesc_t *array, int op,
                   const CFI_cdesc_t *out, const int *dtype, convoy_request **request, int *status)
{
    convoy_tensor tensors[2];
    conclude(convoy_scan(*group, OPERANDS, op, false, request), status);
}

void convoy_f_exclusive_scan(convoy_group *const *group, const CFI_cdesc_t *array, int op,
                             const CFI_cdesc_t *out, const int *dtype, convoy_request **request,
                             int *status)
{
    convoy_tensor tensors[2];
    conclude(convoy_scan(*group, OPERANDS, op, true, request), status);
}

void convoy_f_allgather(convoy_group *const *group, const CFI_cdesc_t *part,
                        const CFI_cdesc_t *whole, const int *counts, const int *displacements,
                        convoy_request **request, int *status)
{
    convoy_tensor own;
    struct side all;
    describe_array(part, NULL, false, &own);
    describe_array(whole, NULL, false, &all.tensor);
    convoy_status outcome = cut(*group, &all, counts, displacements);
    if (outcome == CONVOY_OK)
        outcome = convoy_allgather(*group, &own, &all.tensor, all.counts, request);
    release(&all);
    conclude(outcome, status);
}

void convoy_f_gather(convoy_group *const *group, const CFI_cdesc_t *part, const CFI_cdesc_t *whole,
                     int root, const int *counts, const int *displacements,
                     convoy_request **request, int *status)
{
    convoy_tensor own;
    struct side all;
    describe_array(part, NULL, false, &own);
    describe_array(whole, NULL, false, &all.tensor);
    convoy_status outcome = cut(*group, &all, counts, displacements);
    if (outcome == CONVOY_OK)
        outcome = convoy_gather(*group, &own, &all.tensor, all.counts, root, request);
    release(&all);
    conclude(outcome, status);
}

void convoy_f_scatter(convoy_group *const *group, const CFI_cdesc_t *whole, const CFI_cdesc_t *part,
                      int root, const int *counts, const int *displacements,
                      convoy_request **request, int *status)
{
    convoy_tensor own;
    struct side all;
    describe_array(part, NULL, false, &own);
    describe_array(whole, NULL, false, &all.tensor);
    convoy_status outcome = cut(*group, &all, counts, displacements);
    if (outcome == CONVOY_OK)
        outcome = convoy_scatter(*group, &all.tensor, &own, all.counts, root, request);
    release(&all);
    conclude(outcome, status);
}

void convoy_f_reduce_scatter(convoy_group *const *group, const CFI_cdesc_t *whole,
                             const CFI_cdesc_t *part, int op, const int *counts, const int *dtype,
                             convoy_request **request, int *status)
{
    convoy_tensor own;
    struct side all;
    describe_array(part, dtype, true, &own);
    describe_array(whole, dtype, true, &all.tensor);
    convoy_status outcome = cut(*group, &all, counts, NULL);
    if (outcome == CONVOY_OK)
        outcome = convoy_reduce_scatter(*group, &all.tensor, &own, all.counts, op, request);
    release(&all);
    conclude(outcome, status);
}

void convoy_f_alltoall(convoy_group *const *group, const CFI_cdesc_t *in, const CFI_cdesc_t *out,
                       const int *in_counts, const int *out_counts, const int *in_displacements,
                       const int *out_displacements, convoy_request **request, int *status)
{
    struct side read, written = {0};
    describe_array(in, NULL, false, &read.tensor);
    describe_array(out, NULL, false, &written.tensor);
    convoy_status outcome = cut(*group, &read, in_counts, in_displacements);
    if (outcome == CONVOY_OK)
        outcome = cut(*group, &written, out_counts, out_displacements);
    if (outcome == CONVOY_OK)
        outcome = convoy_alltoall(*group, &read.tensor, read.counts, &written.tensor,
                                  written.counts, request);
    release(&read);
    release(&written);
    conclude(outcome, status);
}

void convoy_f_straggler(convoy_group *const *group, int *rank, double *lag, int *status)
{
    int64_t nanoseconds;
    conclude(convoy_straggler(*group, rank, &nanoseconds), status);
    *lag = (double)nanoseconds / 1e9;
}
