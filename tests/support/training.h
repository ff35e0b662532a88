/* An elastic training job whose every step can be checked, for a rig's director to hurt.
 *
 * Trainees run the loop that the manual teaches, on a mix of small and large gradients. They write
 * who took part in each committed step, and each epoch's verdict, into a ledger in shared memory.
 * A second, different entry for the same step or epoch fails the case at once, also when it comes
 * from a member that has been cut off. */
#ifndef TESTS_TRAINING_H
#define TESTS_TRAINING_H

#include "rig.h"

/* The director's orders to one trainee. */
typedef struct {
    _Atomic bool retire;
    _Atomic bool vote_no;  /* once, in place of an allreduce; the trainee clears it */
    _Atomic bool expelled; /* it must end in CONVOY_ERR_EXPELLED */
    _Atomic bool rejoin;   /* if expelled, it comes back as a newcomer; it clears both */
} training_orders;

/* Starts the founders, and returns once they have all committed a step. */
void training_found(int count);

/* Starts a newcomer, and returns at once. */
rig_process *training_join(void);

training_orders *training_orders_of(const rig_process *process);

/* Whether the trainee is meant to be in the group: alive, and neither retiring nor expelled. */
bool training_is_active(const rig_process *process);

/* Waits until every active trainee has committed a new step in a group of exactly those. */
void training_settle(void);

/* Stops the active trainees after one and the same step, waits for them to exit, and checks their
 * state against a replay of the ledger. Returns the number of steps. */
uint64_t training_stop(void);

#endif
