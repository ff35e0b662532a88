/* This host's RDMA ports, and which paths are worth trying given them. */
#ifndef CONVOY_TOPO_FABRIC_H
#define CONVOY_TOPO_FABRIC_H

#include "base/settings.h"
#include "topo/interfaces.h"

#define FABRIC_SYSFS "/sys/class/infiniband"

enum { MAX_PORTS = 32, PORT_NAME_SIZE = 48, REASON_SIZE = 192 };

struct fabric {
    int count;
    struct fabric_port {
        char name[PORT_NAME_SIZE];   /* as UCX has it: "mlx5_0:1" */
        char state[16];              /* "ACTIVE", "DOWN", "INIT"... */
        char link_layer[16];         /* "InfiniBand", "Ethernet" or "Unknown" */
        char interface[IF_NAMESIZE]; /* its IP interface; may be empty */
        bool active, efa;
    } ports[MAX_PORTS]; /* by name */
};

/* `root` is FABRIC_SYSFS, or a copy of it. */
void fabric_scan(struct fabric *fabric, const char *root);

/* What the loaded UCX and MPI can do. */
struct fabric_software {
    bool ucx_has_srd; /* UCX's transport for EFA */
    bool has_mpi, mpi_has_libfabric;
};

struct fabric_plan {
    unsigned paths;                        /* worth trying */
    char reasons[PATH_COUNT][REASON_SIZE]; /* why a path, or some of its ports, is not */
    bool rdma_is_broken; /* there are ports, and the user wants them, but in vain */
    int port_count;
    char ports[MAX_PORTS][PORT_NAME_SIZE]; /* for the rdma path */
};

/* Fails if the setting `interfaces` names what does not exist. */
convoy_status fabric_plan(struct fabric_plan *plan, const struct settings *settings,
                          const struct fabric *fabric, const struct interfaces *interfaces,
                          const struct fabric_software *software);

#endif
