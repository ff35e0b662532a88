/* Where the grid lives and is updated: the host, or a GPU. Any error ends the program. */
#ifndef HEAT_PROCESSOR_H
#define HEAT_PROCESSOR_H

#include "stencil.h"

#include <stddef.h>

/* Without this call, all is on the host. Ranks of a host take its GPUs in turn. */
void use_gpu(int rank_on_host);

/* On which the updates are queued. */
void *processor_stream(void);

/* A copy of `cells`, which lasts as long as the program. */
double *processor_copy(const double *cells, size_t count);

void processor_update(struct step step);
void processor_fetch(double *to, const double *from, size_t count);

_Noreturn void die(const char *why);

#endif
