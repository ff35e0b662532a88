/* Gives members Soft-RoCE devices in the guest, and a made-up port elsewhere. */
#include "rdma.h"

#include "rig.h"

#include <stdlib.h>
#include <unistd.h>

#define MADE_UP_PORT "/sys/class/infiniband/none0/ports/1"

static bool port_is_made_up;

/* In place of the C library's: a made-up port pins nothing, so no user's limit should rule it out.
 * NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int getrlimit(__rlimit_resource_t resource, struct rlimit *limit)
{
    if (resource != RLIMIT_MEMLOCK || !port_is_made_up)
        return prlimit(0, resource, NULL, limit);
    *limit = (struct rlimit){RLIM_INFINITY, RLIM_INFINITY};
    return 0;
}

static void take_end_of_cable(void)
{
    rig_set("interfaces", rig_self->number % 2 ? "rxe3" : "rxe2");
}

void use_rdma_or(const char *transports)
{
    rig_set("paths", "rdma");
    if (rig_current_fabric == RIG_RDMA) {
        rig_prepare = take_end_of_cable;
        return;
    }
    rig_shell(RIG_NO_HOST,
              "mkdir /run/sys && mount --bind /sys /run/sys && mount -t tmpfs none /sys/class && "
              "ln -s /run/sys/class/net /sys/class/net && mkdir -p " MADE_UP_PORT " && "
              "echo '4: ACTIVE' >" MADE_UP_PORT "/state");
    port_is_made_up = true;
    setenv("UCX_TLS", transports, true);
    setenv("UCX_NET_DEVICES", "lo", true);
    setenv("UCX_TCP_CONN_NB", "y", true);
}

void limit_locked_memory(rlim_t bytes)
{
    EXPECT(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){bytes, bytes}) == 0);
}
