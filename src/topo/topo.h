/* What is near what on this host, from hwloc. Nothing here binds a process: that is the launcher's
 * job. */
#ifndef CONVOY_TOPO_TOPO_H
#define CONVOY_TOPO_TOPO_H

#include "topo/fabric.h"

#include <sched.h>

/* The members on one host, in the order of their ids. */
struct locals {
    const cpu_set_t *processors; /* on which each may run */
    int count;
    int own; /* this member's position */
};

/* Whether more members compete for this one's processors than there are. `quota` is how many the
 * host's members may keep busy in all, or 0 for no limit. */
bool topo_is_oversubscribed(const struct locals *locals, int quota);

/* Fills in the GPU and the NIC, which is one of the plan's ports. `xml` is a file of hwloc's that
 * describes the host, or NULL for this one. Takes tens of milliseconds. */
convoy_status topo_place(const char *xml, const struct locals *locals,
                         const struct fabric_plan *plan, convoy_placement *placement);

/* Nearest first, to that GPU or else to the member's processors. Members to which the same ports
 * are nearest divide them. If hwloc fails, all count as equally near. */
void topo_rank_ports(const char *xml, const struct locals *locals, const struct fabric_plan *plan,
                     struct port_ranking *ranking);

/* Asks that untouched pages come from the memory nearest this process, whoever touches them first.
 */
void topo_prefer_local_memory(void *address, size_t size);

#endif
