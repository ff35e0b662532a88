/* The shared memory through which `recover` watches the processes that it starts and harms. */
#ifndef BENCH_RECOVER_H
#define BENCH_RECOVER_H

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/types.h>

enum { SEATS = 4, ADDRESS_SIZE = 512 };

/* Written by the process that sits here. Times are as from now(). */
struct seat {
    _Alignas(128) _Atomic pid_t pid;
    atomic_int size;              /* of the group in its latest finished allreduce */
    _Atomic double size_since;    /* when the first allreduce of that size finished */
    atomic_int rank;              /* in its latest committed step */
    atomic_int committed_size;    /* of the group in that step; stored after all else */
    _Atomic double longest_step;  /* since the supervisor last cleared it */
    _Atomic double joining_steps; /* the latest step that admitted someone, plus the next */
    char path[8];
    char address[ADDRESS_SIZE];
};

struct board {
    struct seat seats[SEATS];
    atomic_bool stop;
    char secret[33], peer_timeout[16];
};

/* The hidden first arguments with which convoy-bench starts itself. */
#define MEMBER_COMMAND "--as-member"  /* BOARD SEAT [ADDRESS] */
#define ULFM_COMMAND "--as-ulfm-rank" /* BOARD */

/* If the arguments are one of those commands, runs it and returns true. */
bool run_as_worker(int argc, char **argv);

/* Whether this program was built against an MPI that can survive a rank's death. */
bool have_ulfm(void);

struct board *board_map(const char *path);

#endif
