/* The shm path. */
#ifndef CONVOY_SHM_SHARED_H
#define CONVOY_SHM_SHARED_H

#include "wire/transport.h"

/* NULL on failure, whose reason is the thread's last error. */
struct transport *shared_open(void);

#endif
