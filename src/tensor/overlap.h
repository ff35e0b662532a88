/* The test for overlap that only layout_init needs. */
#ifndef CONVOY_TENSOR_OVERLAP_H
#define CONVOY_TENSOR_OVERLAP_H

#include "tensor/layout.h"

enum overlap { OVERLAP_NONE, OVERLAP_FOUND, OVERLAP_UNDECIDED };

#define OVERLAP_UNDECIDED_TEXT "has strides so intricate that the search gave up, and may overlap"

/* Whether two indices lead to one element. */
enum overlap layout_overlaps_itself(const struct layout *layout);

#endif
