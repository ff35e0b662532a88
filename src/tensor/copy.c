/* Copies between a strided tensor and the packed sequence of its bytes. */
#include "base/macros.h"
#include "tensor/layout.h"

#include <stdlib.h>
#include <string.h>

/* A transposition goes tile by tile, so that it uses a cache line up before losing it. */
enum { TILE_ROWS = 64, TILE_COLUMNS = 16 };

/* A position in the tensor, which moves in units: elements, or whole rows if they are contiguous.
 * The dimensions are innermost first, and at least two. */
struct walk {
    char *address;
    int64_t unit; /* in bytes */
    int ndim;
    int64_t shape[CONVOY_MAX_DIMS], strides[CONVOY_MAX_DIMS], index[CONVOY_MAX_DIMS];
};

/* One side of a copy of rows of units. */
struct plane {
    char *address;
    int64_t row_stride, column_stride;
};

/* Moves on by `steps` units, from the last one back to the first. */
static void walk_advance(struct walk *walk, int64_t steps)
{
    for (int i = 0; steps && i < walk->ndim; i++) {
        int64_t index = walk->index[i] + steps;
        steps = 0;
        if (index >= walk->shape[i]) {
            steps = index / walk->shape[i];
            index %= walk->shape[i];
        }
        walk->address += (index - walk->index[i]) * walk->strides[i];
        walk->index[i] = index;
    }
}

static void walk_init(struct walk *walk, const struct layout *layout)
{
    int ndim = layout->ndim;
    walk->address = layout->data;
    walk->unit = (int64_t)layout->size / layout->count;
    if (layout->strides[ndim - 1] == walk->unit)
        walk->unit *= layout->shape[--ndim];
    walk->ndim = ndim < 2 ? 2 : ndim;
    for (int i = 0; i < walk->ndim; i++) {
        walk->shape[i] = i < ndim ? layout->shape[ndim - 1 - i] : 1;
        walk->strides[i] = i < ndim ? layout->strides[ndim - 1 - i] : 0;
        walk->index[i] = 0;
    }
}

static struct plane plane_at(struct plane plane, int64_t row, int64_t column)
{
    plane.address += row * plane.row_stride + column * plane.column_stride;
    return plane;
}

__attribute__((always_inline)) static inline void
copy_units(struct plane to, struct plane from, int64_t rows, int64_t columns, size_t unit)
{
    for (int64_t row = 0; row < rows; row++)
#pragma GCC unroll 4
        for (int64_t column = 0; column < columns; column++)
            memcpy(plane_at(to, row, column).address, plane_at(from, row, column).address, unit);
}

/* With a constant size, memcpy is one load and one store. */
static void copy_tile(struct plane to, struct plane from, int64_t rows, int64_t columns,
                      int64_t unit)
{
    if (unit == 1)
        copy_units(to, from, rows, columns, 1);
    else if (unit == 2)
        copy_units(to, from, rows, columns, 2);
    else if (unit == 4)
        copy_units(to, from, rows, columns, 4);
    else if (unit == 8)
        copy_units(to, from, rows, columns, 8);
    else if (unit == 16)
        copy_units(to, from, rows, columns, 16);
    else
        copy_units(to, from, rows, columns, (size_t)unit);
}

/* Copies whole units, as many as form a rectangle at the walk, and returns how many. */
static int64_t copy_rectangle(const struct walk *walk, char *packed, int64_t units,
                              enum layout_access access)
{
    int64_t columns = MIN(units, walk->shape[0] - walk->index[0]), rows = 1;
    if (columns == walk->shape[0])
        rows = MIN(units / columns, walk->shape[1] - walk->index[1]);
    struct plane tensor = {walk->address, walk->strides[1], walk->strides[0]};
    struct plane sequence = {packed, columns * walk->unit, walk->unit};
    struct plane to = access == LAYOUT_WRITE ? tensor : sequence;
    struct plane from = access == LAYOUT_WRITE ? sequence : tensor;

    bool transposed = rows > 1 && llabs(tensor.row_stride) < llabs(tensor.column_stride);
    int64_t height = transposed ? TILE_ROWS : rows, width = transposed ? TILE_COLUMNS : columns;
    for (int64_t row = 0; row < rows; row += height)
        for (int64_t column = 0; column < columns; column += width)
            copy_tile(plane_at(to, row, column), plane_at(from, row, column),
                      MIN(height, rows - row), MIN(width, columns - column), walk->unit);
    return rows * columns;
}

static void copy_strided(const struct layout *layout, int64_t offset, int64_t size, char *packed,
                         enum layout_access access)
{
    struct walk walk;
    walk_init(&walk, layout);
    walk_advance(&walk, offset / walk.unit);
    for (int64_t skip = offset % walk.unit; size > 0; skip = 0) {
        int64_t units = 1, done = MIN(size, walk.unit - skip);
        if (done == walk.unit) {
            units = copy_rectangle(&walk, packed, size / walk.unit, access);
            done *= units;
        } else if (access == LAYOUT_WRITE) {
            memcpy(walk.address + skip, packed, (size_t)done);
        } else {
            memcpy(packed, walk.address + skip, (size_t)done);
        }
        walk_advance(&walk, units);
        packed += done;
        size -= done;
    }
}

void layout_read(const struct layout *layout, size_t offset, size_t size, void *to)
{
    if (!layout->contiguous)
        copy_strided(layout, (int64_t)offset, (int64_t)size, to, LAYOUT_READ);
    else if (size)
        memcpy(to, layout->data + offset, size);
}

void layout_write(const struct layout *layout, size_t offset, size_t size, const void *from)
{
    if (!layout->contiguous)
        copy_strided(layout, (int64_t)offset, (int64_t)size, (char *)from, LAYOUT_WRITE);
    else if (size)
        memcpy(layout->data + offset, from, size);
}
