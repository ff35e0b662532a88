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
        int rate;                    /* in Gbit/s; 0 if it is not known */
        bool active, efa;
    } ports[MAX_PORTS]; /* by name */
};

/* `root` is FABRIC_SYSFS, or a copy of it. */
void fabric_scan(struct fabric *fabric, const char *root);

/* A fingerprint of the addresses that a port has now, or 0 if it is not active. */
uint64_t fabric_port_mark(const char *root, const char *port);

/* What the loaded UCX and MPI can do. */
struct fabric_software {
    bool ucx_has_srd; /* UCX's transport for EFA */
    bool has_mpi, mpi_has_libfabric;
    const char *ucx_devices; /* UCX_NET_DEVICES, or NULL */
};

struct fabric_plan {
    unsigned paths;                        /* worth trying */
    char reasons[PATH_COUNT][REASON_SIZE]; /* why a path, or some of its ports, is not */
    bool rdma_is_broken; /* there are ports, and the user wants them, but in vain */
    int port_count;
    char ports[MAX_PORTS][PORT_NAME_SIZE]; /* for the rdma path */
    int rates[MAX_PORTS];
};

/* The order in which one member takes the plan's ports. */
struct port_ranking {
    uint8_t order[MAX_PORTS];
    int near_count; /* the first so many are its own; the rest are in reserve */
};

/* Fails if the setting `interfaces` names what does not exist. */
convoy_status fabric_plan(struct fabric_plan *plan, const struct settings *settings,
                          const struct fabric *fabric, const struct interfaces *interfaces,
                          const struct fabric_software *software);

#endif
