/* One explicit step of the heat equation, in the same words for the processor and the GPU. */
#ifndef HEAT_STENCIL_H
#define HEAT_STENCIL_H

#include <stdint.h>

/* A rank's cells with a halo of one around them, in row-major order. */
struct step {
    const double *old;
    double *next;
    int64_t size[3], strides[3]; /* the size is without the halo */
};

/* Defines `name`, which updates the cell of a number below the product of the size. */
#define DEFINE_UPDATE(qualifiers, name, at)                                            \
    qualifiers void name(const struct step *step, int64_t number)                      \
    {                                                                                  \
        int64_t offset = 0;                                                            \
        for (int axis = 2; axis >= 0; number /= step->size[axis--])                    \
            offset += (number % step->size[axis] + 1) * step->strides[axis];           \
        const double *cell = step->old + offset;                                       \
        double around = 0;                                                             \
        for (int axis = 0; axis < 3; axis++)                                           \
            around += at(cell - step->strides[axis]) + at(cell + step->strides[axis]); \
        at(step->next + offset) = 0.25 * at(cell) + 0.125 * around;                    \
    }

#endif
