/* What the cases on memory from convoy_alloc share. */
#ifndef TESTS_LENDING_H
#define TESTS_LENDING_H

#include "faults.h"

enum { SENDER, RECEIVER };
enum { DATA_TAG = 1, MARKER_TAG, SCRIBBLE = 1 << 30 };

#define LARGE_BYTES (LARGE * sizeof(uint64_t))

uint64_t *allocate(convoy_member *member, size_t count);

/* A pattern from SENDER to RECEIVER. The sender scribbles over it as soon as it may. */
void send_words(convoy_member *member, uint64_t *words, size_t count, uint64_t number);
void receive_words(convoy_member *member, size_t count, uint64_t number);

/* Roles. */
void send_mixed_message(convoy_member *member);
void run_collectives(convoy_member *member);

#endif
