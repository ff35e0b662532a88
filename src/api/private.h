/* What Convoy's libraries export for each other alone. */
#ifndef CONVOY_API_PRIVATE_H
#define CONVOY_API_PRIVATE_H

#include <convoy.h>

/* The launcher that started every member of `group`, whose ids are then its ranks. NULL if one of
 * them came by convoy_create or convoy_join. */
const convoy_launcher *convoy_private_launcher_of(const convoy_group *group);

/* Of libconvoy-mpi: fails if the process runs on another MPI than it was built for. */
convoy_status convoy_private_check_mpi(void);

#endif
