/* Copies between a strided tensor and the packed sequence of its bytes. */
#include "base/macros.h"
#include "tensor/layout.h"

#include <stdlib.h>
#include <string.h>

/* A transposition goes tile by tile, so that it uses a cache line up before losing it. */
enum { TILE_ROWS = 64, TILE_COLUMNS = 16 };

/* A position in the tensor, which moves in units: elements, or whole rows if they are contiguous.
 * The dimensions are innermost first, and at least two. */
struct cursor {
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
static void cursor_advance(struct cursor *cursor, int64_t steps)
{
    for (int i = 0; steps && i < cursor->ndim; i++) {
        int64_t index = cursor->index[i] + steps;
        steps = 0;
        if (index >= cursor->shape[i]) {
            steps = index / cursor->shape[i];
            index %= cursor->shape[i];
        }
        cursor->address += (index - cursor->index[i]) * cursor->strides[i];
        cursor->index[i] = index;
    }
}

static void cursor_init(struct cursor *cursor, const struct layout *layout)
{
    int ndim = layout->ndim;
    cursor->address = layout->data;
    cursor->unit = (int64_t)layout->size / layout->count;
    if (layout->strides[ndim - 1] == cursor->unit)
        cursor->unit *= layout->shape[--ndim];
    cursor->ndim = ndim < 2 ? 2 : ndim;
    for (int i = 0; i < cursor->ndim; i++) {
        cursor->shape[i] = i < ndim ? layout->shape[ndim - 1 - i] : 1;
        cursor->strides[i] = i < ndim ? layout->strides[ndim - 1 - i] : 0;
        cursor->index[i] = 0;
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

/* Copies whole units, as many as form a rectangle at the cursor, and returns how many. */
static int64_t copy_rectangle(const struct cursor *cursor, char *packed, int64_t units,
                              enum layout_access access)
{
    int64_t columns = MIN(units, cursor->shape[0] - cursor->index[0]), rows = 1;
    if (columns == cursor->shape[0])
        rows = MIN(units / columns, cursor->shape[1] - cursor->index[1]);
    struct plane tensor = {cursor->address, cursor->strides[1], cursor->strides[0]};
    struct plane sequence = {packed, columns * cursor->unit, cursor->unit};
    struct plane to = access == LAYOUT_WRITE ? tensor : sequence;
    struct plane from = access == LAYOUT_WRITE ? sequence : tensor;

    bool transposed = rows > 1 && llabs(tensor.row_stride) < llabs(tensor.column_stride);
    int64_t height = transposed ? TILE_ROWS : rows, width = transposed ? TILE_COLUMNS : columns;
    for (int64_t row = 0; row < rows; row += height)
        for (int64_t column = 0; column < columns; column += width)
            copy_tile(plane_at(to, row, column), plane_at(from, row, column),
                      MIN(height, rows - row), MIN(width, columns - column), cursor->unit);
    return rows * columns;
}

static void copy_strided(const struct layout *layout, int64_t offset, int64_t size, char *packed,
                         enum layout_access access)
{
    struct cursor cursor;
    cursor_init(&cursor, layout);
    cursor_advance(&cursor, offset / cursor.unit);
    for (int64_t skip = offset % cursor.unit; size > 0; skip = 0) {
        int64_t units = 1, done = MIN(size, cursor.unit - skip);
        if (done == cursor.unit) {
            units = copy_rectangle(&cursor, packed, size / cursor.unit, access);
            done *= units;
        } else if (access == LAYOUT_WRITE) {
            memcpy(cursor.address + skip, packed, (size_t)done);
        } else {
            memcpy(packed, cursor.address + skip, (size_t)done);
        }
        cursor_advance(&cursor, units);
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
