/* The question that a blocked call puts to its thread's owner: should it give up? */
#ifndef CONVOY_BASE_INTERRUPT_H
#define CONVOY_BASE_INTERRUPT_H

#include <stdbool.h>

bool interrupt_has_check(void);

/* Runs this thread's check, if it has one. The caller holds no lock. */
bool interrupt_is_wanted(void);

#endif
