/* Memory from convoy_alloc, which links can lend to a peer instead of copying it. */
#ifndef CONVOY_WIRE_REGION_H
#define CONVOY_WIRE_REGION_H

#include "wire/codec.h"

struct region {
    uint64_t id; /* never used again by its member */
    char *base;
    size_t size;
    struct writer key; /* by which a local peer maps it; empty if it is private */
};

#endif
