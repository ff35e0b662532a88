/* Cases for the counters and the straggler. */
#include "suite.h"

static void traffic(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    convoy_counters before, peer, own;
    double values[5] = {0};
    convoy_tensor five = convoy_vector(values, CONVOY_FLOAT64, 5),
                  two = convoy_vector(values, CONVOY_FLOAT64, 2);
    convoy_request *request;
    EXPECT_OK(convoy_peer_counters(job->member, job->next, &before));
    for (int i = 0; i < 3; i++)
        EXPECT_OK(convoy_allreduce(group, &five, &five, CONVOY_SUM, NULL));
    EXPECT_OK(convoy_group_send(group, (int)job->next, 0, &two, &request));
    EXPECT_OK(convoy_wait(request));
    EXPECT_OK(convoy_group_send(group, (int)job->next, 0, &two, NULL));
    EXPECT_OK(convoy_group_recv(group, (int)job->previous, 0, &two, NULL, NULL));
    five.at_most = true;
    EXPECT_OK(convoy_group_recv(group, (int)job->previous, 0, &five, NULL, NULL));

    EXPECT_OK(convoy_group_counters(group, &own));
    EXPECT(own.collectives == 3 && own.messages_sent == 2 && own.messages_received == 2);
    EXPECT(own.bytes_sent == 3 * 40 + 32 && own.bytes_received == own.bytes_sent);
    EXPECT_OK(convoy_peer_counters(job->member, job->next, &peer));
    EXPECT_EQUAL(peer.messages_sent, before.messages_sent + 2);
    EXPECT(peer.bytes_sent >= before.bytes_sent + 32);
    EXPECT_REFUSED(convoy_peer_counters(job->member, 99, &peer), "`peer`");

    if (job->rank == 1)
        convoy_retire(group);
    EXPECT_OK(convoy_commit(group, true, &(convoy_verdict){0}));
    EXPECT_OK(convoy_group_counters(group, &own));
    EXPECT(own.collectives == 0 && own.bytes_sent == 0 && own.waited_ns == 0);
    free_together(group);
}

/* The late rank sleeps only once all others are about to wait. Above eight ranks most of them then
 * wait for a neighbour in a tree. */
static void straggler(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    int late = draw_below(&job->common, job->size), named;
    int64_t lag;
    for (int step = 0; step < 4; step++) {
        side_barrier();
        if (job->rank == late)
            sleep_us(150000);
        EXPECT_OK(convoy_barrier(group, NULL));
    }
    convoy_counters own;
    EXPECT_OK(convoy_group_counters(group, &own));
    EXPECT(job->rank == late || own.waited_ns > 0);
    EXPECT_OK(convoy_straggler(group, &named, &lag));
    EXPECT_EQUAL(named, job->size > 1 ? late : CONVOY_NO_RANK);
    EXPECT((lag > 0) == (job->size > 1));
    side_expect_same(&lag, sizeof lag);
    free_together(group);
}

const struct test_case counter_cases[] = {
    {"counter.traffic", traffic, 2, 4},
    {"counter.straggler", straggler, 1, MANY},
    {0},
};
