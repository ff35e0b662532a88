/* Collectives that cut a tensor into one part for each rank. */
#include "api/collective.h"

#include "tensor/dtype.h"

#include <inttypes.h>
#include <stdlib.h>

static int size_of(const convoy_request *request)
{
    return request->group->core.exchange.size;
}

/* The request gets two lists of starts; returns the first or the second. NULL if memory ran out. */
static int64_t *starts_of(convoy_request *request, int which)
{
    size_t length = (size_t)size_of(request) + 1;
    if (!request->starts)
        request->starts = calloc(2 * length, sizeof *request->starts);
    return request->starts ? request->starts + (size_t)which * length : NULL;
}

static convoy_status add_up(const int64_t *counts, int size, convoy_dtype dtype, int64_t *starts,
                            const char *argument)
{
    if (!starts)
        return fail_memory();
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the dtype has been checked */
    int64_t limit = LAYOUT_MAX_SIZE / (int64_t)dtype_size(dtype);
    for (int rank = 0; rank < size; rank++) {
        if (counts[rank] < 0 || counts[rank] > limit - starts[rank])
            return fail(CONVOY_ERR_ARGUMENT, "argument `%s[%d]` is %" PRId64 ", which is %s",
                        argument, rank, counts[rank], counts[rank] < 0 ? "negative" : "too large");
        starts[rank + 1] = starts[rank] + counts[rank];
    }
    return CONVOY_OK;
}

static convoy_status check_total(const struct layout *tensor, const char *argument,
                                 convoy_dtype dtype, int64_t total, int size)
{
    if (likely(tensor->dtype == dtype && tensor->count == total))
        return CONVOY_OK;
    return fail(CONVOY_ERR_ARGUMENT,
                "argument `%s` is %" PRId64 " %s, but the parts of %d ranks make %" PRId64 " %s",
                argument, tensor->count, convoy_dtype_name(tensor->dtype), size, total,
                convoy_dtype_name(dtype));
}

static bool are_equal(const int64_t *counts, int size)
{
    for (int rank = 1; rank < size; rank++)
        if (counts[rank] != counts[0])
            return false;
    return true;
}

/* Sets the task's count and starts. Equal counts are the same call as none. */
static convoy_status cut_whole(convoy_request *request, const struct layout *part,
                               const int64_t *counts)
{
    const struct exchange *exchange = &request->group->core.exchange;
    struct task *task = &request->collective.task;
    int size = exchange->size;
    if (counts && counts[exchange->rank] != part->count)
        return fail(CONVOY_ERR_ARGUMENT,
                    "argument `part` has %" PRId64 " elements, but `counts[%d]` is %" PRId64,
                    part->count, exchange->rank, counts[exchange->rank]);
    if (!counts || are_equal(counts, size)) {
        int64_t bytes;
        if (unlikely(__builtin_mul_overflow(part->size, size, &bytes)))
            return fail(CONVOY_ERR_ARGUMENT, "argument `part` is too large for %d ranks", size);
        task->count = part->count * size;
        return CONVOY_OK;
    }
    convoy_status status = add_up(counts, size, part->dtype, starts_of(request, 0), "counts");
    if (status != CONVOY_OK)
        return status;
    int64_t *seat_starts = starts_of(request, 1);
    for (int seat = 0; seat < size; seat++)
        seat_starts[seat + 1] =
            seat_starts[seat] + counts[atlas_rank_at(&exchange->atlas, task->root, seat)];
    task->starts = request->starts;
    task->seat_starts = seat_starts;
    task->count = seat_starts[size];
    return CONVOY_OK;
}

/* Checks a tensor that is cut into parts. `which` of the request's lists of starts is its own. */
static convoy_status check_cut(convoy_request *request, struct layout *layout,
                               const convoy_tensor *tensor, enum layout_access access,
                               const char *argument, const int64_t *counts, int which)
{
    if (likely(!tensor || !tensor->displacements))
        return check_tensor(request, layout, tensor, access, argument);
    if (!counts)
        return fail(CONVOY_ERR_ARGUMENT, "argument `%s` has displacements, which need counts",
                    argument);
    convoy_tensor plain = *tensor;
    plain.displacements = NULL;
    convoy_status status = check_tensor(request, layout, &plain, access, argument);
    if (status == CONVOY_OK)
        status =
            add_up(counts, size_of(request), layout->dtype, starts_of(request, which), "counts");
    if (status != CONVOY_OK)
        return status;
    return displace(request, layout, starts_of(request, which), tensor->displacements, access,
                    argument);
}

/* Whether `part` is exactly this rank's part of `whole`. */
static bool is_in_place(const convoy_request *request)
{
    const struct task *task = &request->collective.task;
    const struct layout *part = &request->tensors[0], *whole = &request->tensors[1];
    int rank = request->group->core.exchange.rank;
    if (layout_is_displaced(whole))
        return layout_same(part, &whole->parts[rank]);
    size_t offset = task->starts ? (size_t)task->starts[rank] * dtype_size(part->dtype)
                                 : (size_t)rank * part->size;
    return whole->contiguous && part->contiguous && part->data == whole->data + offset;
}

static convoy_status check_whole(convoy_request *request, const convoy_tensor *tensor,
                                 enum layout_access access, const int64_t *counts)
{
    struct layout *part = &request->tensors[0], *whole = &request->tensors[1];
    convoy_status status = check_cut(request, whole, tensor, access, "whole", counts, 0);
    if (likely(status == CONVOY_OK))
        status = check_total(whole, "whole", part->dtype, request->collective.task.count,
                             size_of(request));
    if (unlikely(status != CONVOY_OK))
        return status;
    if (unlikely(layout_is_displaced(whole)))
        return check_displaced_part(whole, part,
                                    is_in_place(request) ? request->group->core.exchange.rank : -1);
    if (likely(!layout_overlap(whole, part)) || is_in_place(request))
        return CONVOY_OK;
    return fail(CONVOY_ERR_ARGUMENT,
                "argument `part` %s `whole` without being this rank's part of it",
                layout_overlap_verb(whole, part));
}

static struct frame parts_signature(const convoy_request *request, const struct call *call)
{
    const struct task *task = &request->collective.task;
    uint64_t detail = (uint64_t)task->root;
    for (int rank = 0; task->starts && rank < size_of(request); rank++)
        detail = hash_mix(detail, (uint64_t)task->starts[rank]);
    return signature_make(call->kind | (task->starts ? COLLECTIVE_UNEVEN : 0),
                          request->tensors->dtype, call->op, (uint64_t)task->count,
                          (uint32_t)detail);
}

/* The counts of the parts are `in_counts`. */
static convoy_status describe_parts(convoy_request *request, const struct call *call)
{
    static const enum pattern patterns[] = {[COLLECTIVE_ALLGATHER] = PATTERN_ALLGATHER,
                                            [COLLECTIVE_REDUCE_SCATTER] = PATTERN_REDUCE_SCATTER,
                                            [COLLECTIVE_GATHER] = PATTERN_GATHER,
                                            [COLLECTIVE_SCATTER] = PATTERN_SCATTER};
    struct collective *collective = &request->collective;
    bool gathers = call->kind == COLLECTIVE_ALLGATHER || call->kind == COLLECTIVE_GATHER;
    bool has_whole = gathers ? uses_out(request->group, call) : uses_in(request->group, call);
    struct layout *part = request->tensors, *whole = has_whole ? part + 1 : NULL;
    collective_describe(collective, patterns[call->kind], gathers ? part : whole,
                        gathers ? whole : part, 1);
    collective->task.root = call->root;

    convoy_status status = check_rank(request->group, call->root, "root");
    if (likely(status == CONVOY_OK))
        status = check_tensor(request, part, gathers ? call->in : call->out,
                              gathers ? LAYOUT_READ : LAYOUT_WRITE, "part");
    if (likely(status == CONVOY_OK))
        status = cut_whole(request, part, call->in_counts);
    if (likely(status == CONVOY_OK) && has_whole)
        status = check_whole(request, gathers ? call->out : call->in,
                             gathers ? LAYOUT_WRITE : LAYOUT_READ, call->in_counts);
    if (likely(status == CONVOY_OK) && call->kind == COLLECTIVE_REDUCE_SCATTER)
        status = check_op(part->dtype, call->op);
    if (likely(status == CONVOY_OK))
        collective->signature = parts_signature(request, call);
    return status;
}

convoy_status convoy_allgather(convoy_group *group, const convoy_tensor *part,
                               const convoy_tensor *whole, const int64_t *counts,
                               convoy_request **request)
{
    struct call call = {COLLECTIVE_ALLGATHER, 0, 0, part, whole, counts, NULL};
    return make_call(__func__, group, call, describe_parts, request);
}

convoy_status convoy_reduce_scatter(convoy_group *group, const convoy_tensor *whole,
                                    const convoy_tensor *part, const int64_t *counts, convoy_op op,
                                    convoy_request **request)
{
    struct call call = {COLLECTIVE_REDUCE_SCATTER, op, 0, whole, part, counts, NULL};
    return make_call(__func__, group, call, describe_parts, request);
}

convoy_status convoy_gather(convoy_group *group, const convoy_tensor *part,
                            const convoy_tensor *whole, const int64_t *counts, int root,
                            convoy_request **request)
{
    struct call call = {COLLECTIVE_GATHER, 0, root, part, whole, counts, NULL};
    return make_call(__func__, group, call, describe_parts, request);
}

convoy_status convoy_scatter(convoy_group *group, const convoy_tensor *whole,
                             const convoy_tensor *part, const int64_t *counts, int root,
                             convoy_request **request)
{
    struct call call = {COLLECTIVE_SCATTER, 0, root, whole, part, counts, NULL};
    return make_call(__func__, group, call, describe_parts, request);
}

/* ---- Alltoall ---- */

static convoy_status cut_evenly(convoy_request *request)
{
    const struct layout *input = &request->tensors[0], *output = &request->tensors[1];
    int size = size_of(request);
    if (unlikely(input->count % size != 0))
        return fail(CONVOY_ERR_ARGUMENT,
                    "argument `in` has %" PRId64 " elements, which make no %d equal parts",
                    input->count, size);
    request->collective.task.count = input->count;
    request->collective.signature =
        signature_make(COLLECTIVE_ALLTOALL, input->dtype, 0, (uint64_t)input->count, 0);
    return check_total(output, "out", input->dtype, input->count, size);
}

static convoy_status cut_unevenly(convoy_request *request, const int64_t *in_counts,
                                  const int64_t *out_counts)
{
    const struct layout *input = &request->tensors[0], *output = &request->tensors[1];
    struct task *task = &request->collective.task;
    int size = size_of(request), rank = request->group->core.exchange.rank;
    if (!in_counts || !out_counts)
        return fail(CONVOY_ERR_ARGUMENT, "argument `%s` is NULL, but the other counts are not",
                    in_counts ? "out_counts" : "in_counts");
    convoy_dtype dtype = input->dtype;
    convoy_status status = add_up(in_counts, size, dtype, starts_of(request, 0), "in_counts");
    if (status == CONVOY_OK)
        status = add_up(out_counts, size, dtype, starts_of(request, 1), "out_counts");
    if (status != CONVOY_OK)
        return status;
    if (in_counts[rank] != out_counts[rank])
        return fail(CONVOY_ERR_ARGUMENT,
                    "argument `out_counts[%d]` is %" PRId64 ", but this rank sends itself %" PRId64,
                    rank, out_counts[rank], in_counts[rank]);
    task->starts = request->starts;
    task->output_starts = request->starts + size + 1;
    request->collective.signature =
        signature_make(COLLECTIVE_ALLTOALL | COLLECTIVE_UNEVEN, dtype, 0, 0, 0);
    status = check_total(input, "in", dtype, task->starts[size], size);
    return status == CONVOY_OK ? check_total(output, "out", dtype, task->output_starts[size], size)
                               : status;
}

static convoy_status describe_alltoall(convoy_request *request, const struct call *call)
{
    struct layout *input = &request->tensors[0], *output = &request->tensors[1];
    collective_describe(&request->collective, PATTERN_ALLTOALL, input, output, 1);
    convoy_status status =
        check_cut(request, input, call->in, LAYOUT_READ, "in", call->in_counts, 0);
    if (likely(status == CONVOY_OK))
        status = check_cut(request, output, call->out, LAYOUT_WRITE, "out", call->out_counts, 1);
    if (likely(status == CONVOY_OK))
        status = call->in_counts || call->out_counts
                     ? cut_unevenly(request, call->in_counts, call->out_counts)
                     : cut_evenly(request);
    if (likely(status == CONVOY_OK) && unlikely(request->parts))
        return check_displaced_apart(input, output);
    if (likely(status == CONVOY_OK) && unlikely(layout_overlap(input, output)))
        status =
            fail(CONVOY_ERR_ARGUMENT, "argument `out` %s `in`", layout_overlap_verb(input, output));
    return status;
}

convoy_status convoy_alltoall(convoy_group *group, const convoy_tensor *in,
                              const int64_t *in_counts, const convoy_tensor *out,
                              const int64_t *out_counts, convoy_request **request)
{
    struct call call = {COLLECTIVE_ALLTOALL, 0, 0, in, out, in_counts, out_counts};
    return make_call(__func__, group, call, describe_alltoall, request);
}
