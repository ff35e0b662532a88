/* A member's settings: defaults, then the environment, then what the program set. */
#ifndef CONVOY_BASE_SETTINGS_H
#define CONVOY_BASE_SETTINGS_H

#include "base/log.h"

#include <limits.h>

/* Best first. */
enum path { PATH_SHM, PATH_RDMA, PATH_MPI, PATH_TCP, PATH_COUNT };

extern const char *const path_names[PATH_COUNT];

/* How GPU tensors travel. Each falls back on the one before. */
enum gpu_mode { GPU_STAGING, GPU_WINDOWS, GPU_NCCL, GPU_MODES };

enum { HOST_SIZE = 256, SECRET_SIZE = 1024 };

struct settings {
    unsigned paths; /* bit per enum path */
    bool paths_given;
    char interfaces[512]; /* empty if not set */
    bool quorum;
    enum gpu_mode gpu_mode;
    char listen_host[HOST_SIZE];          /* empty if not set */
    int listen_port, port_low, port_high; /* 0 if not set */
    char secret[SECRET_SIZE];             /* empty if not set */
    char address_file[PATH_MAX];          /* empty if not set */
    char trace[PATH_MAX];                 /* empty if not set */
    char role[CONVOY_MAX_NAME];           /* empty if not set */
    int64_t peer_timeout, timeout;
    bool skips_meeting; /* founders start without having reached each other */
    struct log log;     /* holds the member's name */
};

/* `config` may be NULL. The defaults are filled in even on failure. */
convoy_status settings_load(struct settings *settings, const convoy_config *config);

/* For the doctor's own job, which is there to show who cannot reach whom. It is no user's setting.
 */
void settings_skip_meeting(convoy_config *config);

#define SETTINGS_DURATION \
    "a number and a unit, from 1ms to 10000h, such as 500ms, 2.5s, 10min or 1h30m"

/* A number alone counts in `bare_unit`, or is refused if that is 0. */
bool settings_parse_duration(const char *text, int64_t bare_unit, int64_t *duration);

/* Splits "host", "host:port" or "[host]:port" of `length` bytes. *port is 0 if there is none. */
bool settings_split_address(const char *text, size_t length, char host[HOST_SIZE], int *port);

#endif
