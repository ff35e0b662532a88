/* The soak in which only the network suffers. */
#ifndef TESTS_SOAK_PATHS_H
#define TESTS_SOAK_PATHS_H

#include <stdbool.h>
#include <stdint.h>

/* For a rig's director. */
void soak_paths(uint64_t fault_count, bool verbose);

#endif
