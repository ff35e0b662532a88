/* The path rdma for cases of the rig, with or without a card. */
#ifndef TESTS_RDMA_H
#define TESTS_RDMA_H

#include <sys/resource.h>

/* Puts members on the path rdma: even ones at one end of the guest's cable, and odd ones at the
 * other. Outside the guest, a port is made up and UCX told to use these transports on loopback. */
void use_rdma_or(const char *transports);

/* For this process, which gives up its privileges. */
void limit_locked_memory(rlim_t bytes);

#endif
