/* What libconvoy exports for libconvoy-mpi alone. */
#ifndef CONVOY_API_PRIVATE_H
#define CONVOY_API_PRIVATE_H

#include <convoy.h>

/* The launcher that started every member of `group`, whose ids are then its ranks. NULL if one of
 * them came by convoy_create or convoy_join. */
const convoy_launcher *convoy_private_launcher_of(const convoy_group *group);

#endif
