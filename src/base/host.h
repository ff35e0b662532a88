/* What tells this host from all others, its own clones included. */
#ifndef CONVOY_BASE_HOST_H
#define CONVOY_BASE_HOST_H

#include <stdint.h>

enum host_part { HOST_KERNEL, HOST_NETWORK, HOST_MEMORY, HOST_PARTS };

/* Zeroed, it is closed. */
struct host_marks {
    uint64_t of[HOST_PARTS];
    int anchors[HOST_PARTS], anchor_count;
};

/* While two processes both have their marks open, these are equal exactly where they share the
 * kernel, the network namespace or the IPC namespace. A shortage is noted: see base/process.h. */
void host_open_marks(struct host_marks *marks);
void host_close_marks(struct host_marks *marks);

#endif
