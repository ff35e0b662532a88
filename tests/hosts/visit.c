/* The steps that both programs of the mpirun tests take. */
#include "visit.h"

void adopt_number(int number)
{
    static rig_process self;
    self.number = number;
    rig_self = &self;
}

convoy_status sum_ranks(convoy_group *group)
{
    int32_t sum = convoy_rank(group);
    convoy_tensor tensor = convoy_vector(&sum, CONVOY_INT32, 1);
    convoy_status status = convoy_allreduce(group, &tensor, &tensor, CONVOY_SUM, NULL);
    if (status == CONVOY_OK)
        EXPECT_EQUAL(sum, convoy_size(group) * (convoy_size(group) - 1) / 2);
    return status;
}

void share_a_step(convoy_group *world, bool joiner)
{
    int32_t state = joiner ? 0 : 42;
    convoy_tensor tensor = convoy_vector(&state, CONVOY_INT32, 1);
    EXPECT_OK(convoy_sync_state(world, &tensor, 1));
    EXPECT_EQUAL(state, 42);
    EXPECT_OK(sum_ranks(world));

    if (joiner)
        convoy_retire(world);
    convoy_verdict verdict;
    EXPECT_OK(convoy_commit(world, true, &verdict));
    EXPECT(verdict.committed && verdict.removed == 1 && verdict.retired == joiner);
}
