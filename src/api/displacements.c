/* Tensors whose parts lie where the caller says. The algorithms still see the parts end to end. */
#include "api/collective.h"

#include <inttypes.h>
#include <stdlib.h>

static convoy_status check_bounds(const struct layout *layout, const int64_t *starts,
                                  const int64_t *displacements, int size, const char *argument)
{
    if (!layout->contiguous)
        return fail(CONVOY_ERR_ARGUMENT, "argument `%s` has displacements, but is not contiguous",
                    argument);
    for (int rank = 0; rank < size; rank++) {
        int64_t count = starts[rank + 1] - starts[rank];
        if (count > 0 && (displacements[rank] < 0 || displacements[rank] > layout->count - count))
            return fail(CONVOY_ERR_ARGUMENT,
                        "argument `%s` has %" PRId64 " elements, but part %d is %" PRId64
                        " from displacement %" PRId64 " on",
                        argument, layout->count, rank, count, displacements[rank]);
    }
    return CONVOY_OK;
}

static void narrow(struct layout *layout, int64_t first, int64_t count)
{
    size_t element = dtype_size(layout->dtype);
    if (count > 0)
        layout->data += (size_t)first * element;
    layout->count = count;
    layout->size = (size_t)count * element;
}

/* Where the parts begin if they lie end to end, as most do; and else -1. */
static int64_t find_packed_start(const int64_t *starts, const int64_t *displacements, int size)
{
    int64_t first = 0;
    for (int rank = 0; rank < size; rank++) {
        if (starts[rank + 1] == starts[rank])
            continue;
        if (starts[rank] == 0)
            first = displacements[rank];
        if (displacements[rank] != first + starts[rank])
            return -1;
    }
    return first;
}

convoy_status displace(convoy_request *request, struct layout *layout, const int64_t *starts,
                       const int64_t *displacements, enum layout_access access,
                       const char *argument)
{
    int size = request->group->core.exchange.size;
    convoy_status status = check_bounds(layout, starts, displacements, size, argument);
    if (status != CONVOY_OK)
        return status;
    int64_t first = find_packed_start(starts, displacements, size);
    if (first >= 0) {
        narrow(layout, first, starts[size]);
        return CONVOY_OK;
    }
    if (!request->parts && !(request->parts = reallocarray(NULL, 2 * (size_t)size, sizeof *layout)))
        return fail_memory();
    struct layout *parts = request->parts + (layout - request->tensors) * size;
    for (int rank = 0; rank < size; rank++) {
        parts[rank] = *layout;
        narrow(&parts[rank], displacements[rank], starts[rank + 1] - starts[rank]);
    }
    narrow(layout, 0, starts[size]);
    layout->contiguous = false;
    layout->ndim = 0;
    layout->parts = parts;
    layout->starts = starts;
    layout->part_count = size;

    size_t found[2] = {(size_t)size};
    if (access == LAYOUT_WRITE && !layout_find_overlap(parts, (size_t)size, 0, 0, found))
        return fail_memory();
    if (found[0] == (size_t)size)
        return CONVOY_OK;
    return fail(CONVOY_ERR_ARGUMENT, "argument `%s` is written, but its parts %zu and %zu overlap",
                argument, found[1], found[0]);
}

convoy_status check_displaced_part(const struct layout *whole, const struct layout *part, int own)
{
    for (int rank = 0; rank < whole->part_count; rank++)
        if (rank != own && layout_overlap(&whole->parts[rank], part))
            return fail(CONVOY_ERR_ARGUMENT, "argument `part` %s part %d of `whole`",
                        layout_overlap_verb(&whole->parts[rank], part), rank);
    return CONVOY_OK;
}

static size_t list_pieces(const struct layout *layout, struct layout *to)
{
    size_t count = layout_is_displaced(layout) ? (size_t)layout->part_count : 1;
    if (to)
        memcpy(to, layout_is_displaced(layout) ? layout->parts : layout, count * sizeof *to);
    return count;
}

convoy_status check_displaced_apart(const struct layout *in, const struct layout *out)
{
    size_t inputs = list_pieces(in, NULL), count = inputs + list_pieces(out, NULL), found[2];
    struct layout *pieces = reallocarray(NULL, count, sizeof *pieces);
    if (!pieces)
        return fail_memory();
    list_pieces(in, pieces);
    list_pieces(out, pieces + inputs);
    convoy_status status = CONVOY_OK;
    if (!layout_find_overlap(pieces, count, inputs, 0, found))
        status = fail_memory();
    else if (found[0] < count)
        status = fail(CONVOY_ERR_ARGUMENT, "argument `out` %s `in`",
                      layout_overlap_verb(&pieces[found[0]], &pieces[found[1]]));
    free(pieces);
    return status;
}
