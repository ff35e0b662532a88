/* Lends GPU memory to another process of this host, which reads it through CUDA IPC. */
#ifndef CONVOY_DEVICE_LOANS_H
#define CONVOY_DEVICE_LOANS_H

#include "device/devices.h"

/* Travels as it is. */
struct loan {
    struct allocation allocation;
    uint64_t offset, size;
};

/* False if these bytes do not lie in one allocation that can be exported. */
bool loan_make(struct devices *devices, int gpu, const void *address, size_t size,
               struct loan *loan);

/* The lent bytes as `gpu` sees them, for use on LANE_IN. NULL if it cannot. */
void *loan_map(struct devices *devices, int gpu, convoy_id lender, const struct loan *loan,
               struct fault *fault);

/* Unmaps what was last used before `time`, of one lender or of CONVOY_ANY_PEER. A mapping keeps
 * memory allocated that its owner may have freed. */
void loans_expire(struct devices *devices, convoy_id lender, int64_t time);

#endif
