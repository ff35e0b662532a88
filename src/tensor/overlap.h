/* The test for overlap that only layout_init needs. */
#ifndef CONVOY_TENSOR_OVERLAP_H
#define CONVOY_TENSOR_OVERLAP_H

#include "tensor/layout.h"

/* Whether two indices lead to one element. As exact as layout_overlap. */
bool layout_overlaps_itself(const struct layout *layout);

#endif
