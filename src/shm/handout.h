/* Gives a descriptor to the processes of this user, in this network namespace, that ask for it. */
#ifndef CONVOY_SHM_HANDOUT_H
#define CONVOY_SHM_HANDOUT_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

struct handout {
    uint64_t name; /* never 0 */
    int descriptor, socket;
    _Atomic bool is_closing;
    pthread_t thread;
};

/* The descriptor stays the caller's, and outlives the handout. On failure errno is set. */
bool handout_open(struct handout *handout, int descriptor);
void handout_close(struct handout *handout);

/* A copy of that handout's descriptor, or -1 with errno set. Waits for a few seconds at most. */
int handout_fetch(uint64_t name);

#endif
