/* Makes each allocation, system call and call to UCX fail in turn, in real jobs of two processes.
 *
 * A call is known by its stack, and a trial fails the first one that no earlier trial has. So a
 * sweep covers the threads in whatever order they run, and ends when a trial meets nothing new. */
#ifndef CONVOY_TESTS_SCARCITY_H
#define CONVOY_TESTS_SCARCITY_H

#include <convoy.h>
#include <stdatomic.h>

enum { MAX_DEPTH = 32, MAX_STACKS = 1 << 16 };

enum resource { MEMORY, DESCRIPTORS, OTHER };

struct stack {
    const char *function;
    void *frames[MAX_DEPTH];
    int depth;
};

/* These two lie in shared memory. */
struct sweep {
    int depth;                           /* of the stacks that tell calls apart */
    bool lasts;                          /* once memory or descriptors have run out, they stay so */
    _Atomic uint64_t stacks[MAX_STACKS]; /* hashes of those that have failed */
    _Atomic int trials, refusals, defects;
};

struct trial {
    _Atomic bool injected;
    struct stack call;
    int victim;      /* the side that made it */
    int launcher[2]; /* a socket for each side */
    char address_file[256];
    _Atomic bool listens;
    struct side {
        _Atomic bool done;
        _Atomic(const char *) doing;
        convoy_status status; /* of its first call that failed */
        char error[1024];
    } sides[2];
};

/* ---- inject.c ---- */

void inject_begin(struct sweep *sweep, struct trial *trial, int side);

/* Stops failing calls, and reports what the library still holds. Returns whether that is nothing.
 */
bool inject_end(void);

bool inject_fails(const char *function, enum resource resource);

/* Note what the library acquires and releases. NULL is ignored. The second returns whether it was
 * held. */
void *inject_hold(const char *function, void *thing);
bool inject_release(const void *thing);

void stack_print(const struct stack *stack);

/* ---- scenes.c ---- */

/* What one side of a job does. It ends at its first error, or exits if it sees a wrong result. */
typedef void scene(struct trial *trial, int side);

scene scene_found, scene_join;

#endif
