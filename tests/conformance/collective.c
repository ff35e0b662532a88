/* Cases for broadcast and barrier, and for many collectives at once. */
#include "exercise.h"

static void broadcast(struct job *job, convoy_dtype dtype, int64_t count, int root)
{
    run_exercise(plan_broadcast(job->world, &job->common, dtype, count, root), job->world);
}

static void broadcast_roots(struct job *job)
{
    for (int root = 0; root < job->size; root++) {
        broadcast(job, CONVOY_INT64, 1, root);
        broadcast(job, CONVOY_FLOAT32, 50000, root);
    }
    /* A broadcast copies bits: it leaves alone a NaN's payload and a bool's value. */
    for (convoy_dtype dtype = CONVOY_BOOL; dtype <= CONVOY_COMPLEX128; dtype++)
        broadcast(job, dtype, 600, draw_below(&job->common, job->size));
}

static void broadcast_sizes(struct job *job)
{
    for (int64_t size = 0; size <= 66; size++)
        broadcast(job, CONVOY_UINT8, size, (int)(size % job->size));
    for (int64_t power = 128; power <= MIB; power *= 2)
        for (int64_t size = power - 1; size <= power + 1; size++)
            broadcast(job, CONVOY_UINT8, size, draw_below(&job->common, job->size));
    broadcast(job, CONVOY_UINT8, 9 * MIB + 1, job->size / 2);
}

static void barrier(struct job *job)
{
    for (int late = 0; late < job->size; late++) {
        describe_trial("rank %d is late", late);
        convoy_request *request = NULL;
        if (job->rank != late) {
            EXPECT_OK(convoy_barrier(job->world, &request));
            EXPECT(!ends_within(request, 5));
        }
        side_barrier();
        EXPECT_OK(request ? convoy_wait(request) : convoy_barrier(job->world, NULL));
    }
}

/* Small collectives back to back, where one rank easily runs ahead of another. */
static void rapid(struct job *job)
{
    for (int64_t step = 0; step < 3000 / job->size / job->size; step++) {
        int64_t value = step + job->rank;
        int root = draw_below(&job->common, job->size);
        convoy_tensor tensor = convoy_vector(&value, CONVOY_INT64, 1);
        if (one_in(&job->common, 2)) {
            EXPECT_OK(convoy_broadcast(job->world, &tensor, root, NULL));
            EXPECT_EQUAL(value, step + root);
        } else if (one_in(&job->common, 4)) {
            EXPECT_OK(convoy_barrier(job->world, NULL));
        } else {
            EXPECT_OK(convoy_allreduce(job->world, &tensor, &tensor, CONVOY_SUM, NULL));
            EXPECT_EQUAL(value, step * job->size + job->size * (job->size - 1) / 2);
        }
    }
}

enum { OUTSTANDING = 24 };

static void finish_in_any_order(struct job *job, struct exercise *exercises, int count)
{
    for (int left = count; left > 0; left--) {
        struct exercise *chosen = &exercises[draw_below(&job->own, left)];
        finish_exercise(chosen);
        *chosen = exercises[left - 1];
    }
}

/* Each rank chooses for itself which of them block, and the order in which it collects the rest. */
static void outstanding(struct job *job)
{
    struct exercise exercises[OUTSTANDING];
    for (int round = 0; round < 12 / job->size + 1; round++) {
        for (int i = 0; i < OUTSTANDING; i++)
            exercises[i] = plan_any(job->world, &job->common, 19);
        for (int i = 0; i < OUTSTANDING; i++)
            start_exercise(&exercises[i], job->world, one_in(&job->own, 8));
        finish_in_any_order(job, exercises, OUTSTANDING);
    }
}

/* Groups are independent: each rank goes through them in its own order, with transfers between. */
static void several_groups(struct job *job)
{
    enum { GROUPS = 4, EACH = OUTSTANDING / GROUPS };
    convoy_group *groups[GROUPS] = {job->world, copy_of_world(job)};
    EXPECT_OK(convoy_group_split(job->world, NULL, 0, -job->rank, &groups[2]));
    EXPECT_OK(convoy_group_split(job->world, NULL, job->rank % 2, 0, &groups[3]));

    struct exercise exercises[OUTSTANDING];
    struct transfer send = start_send(job, job->next, 0, MIB, 1);
    for (int turn = 0; turn < GROUPS; turn++) {
        int which = (turn + job->rank) % GROUPS;
        struct dice dice = {derive(job->seed, (uint64_t)which)};
        for (int i = turn * EACH; i < (turn + 1) * EACH; i++) {
            exercises[i] = plan_any(groups[which], &dice, 20);
            start_exercise(&exercises[i], groups[which], false);
        }
    }
    recv_bytes(job, job->previous, 0, MIB, 1);
    finish_in_any_order(job, exercises, OUTSTANDING);
    finish_transfer(&send, 1);
    for (int which = 1; which < GROUPS; which++)
        free_together(groups[which]);
}

/* A large collective that waits for a late rank holds up neither transfers nor other groups. */
static void stalled(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    struct exercise exercises[] = {
        plan_broadcast(group, &job->common, CONVOY_UINT8, LARGE, job->size - 1),
        plan_allreduce(group, &job->common, CONVOY_INT32, CONVOY_SUM, LARGE / 4, true),
    };
    for (size_t i = 0; i < LENGTH(exercises) && job->rank != 0; i++)
        start_exercise(&exercises[i], group, false);

    struct transfer recv = start_recv(job, job->previous, 0, MIB);
    send_bytes(job, job->next, 0, MIB, 1);
    finish_transfer(&recv, 1);
    run_exercise(plan_allreduce(job->world, &job->common, CONVOY_INT32, CONVOY_MAX, MIB / 4, true),
                 job->world);

    for (size_t i = 0; i < LENGTH(exercises); i++) {
        if (job->rank == 0)
            start_exercise(&exercises[i], group, true);
        finish_exercise(&exercises[i]);
    }
    free_together(group);
}

/* The root abandons its next collective, so its leave does not wait for the others' calls. */
static void root_leaves(struct job *parent)
{
    struct job job = job_found(parent, NULL, NULL);
    int64_t value = job.rank == 0 ? 42 : 0;
    convoy_tensor tensor = convoy_vector(&value, CONVOY_INT64, 1);
    side_barrier();
    if (job.rank == 0) {
        convoy_request *abandoned;
        EXPECT_OK(convoy_broadcast(job.world, &tensor, 0, NULL));
        EXPECT_OK(convoy_barrier(job.world, &abandoned));
        EXPECT_OK(convoy_leave(job.member));
        side_barrier();
        return;
    }
    convoy_event event;
    EXPECT_OK(convoy_next_event(job.member, -1, &event));
    EXPECT(event.kind == CONVOY_EVENT_LEFT && event.peer == 0);
    EXPECT_OK(convoy_broadcast(job.world, &tensor, 0, NULL));
    EXPECT_EQUAL(value, 42);
    EXPECT_STATUS(convoy_barrier(job.world, NULL), CONVOY_ERR_PEER_LOST);
    expect_blame(0);
    job_leave(&job);
}

const struct test_case collective_cases[] = {
    {"broadcast.roots", broadcast_roots, 1, MANY},
    {"broadcast.sizes", broadcast_sizes, 2, MANY},
    {"collective.barrier", barrier, 1, MANY},
    {"collective.rapid", rapid, 1, MANY},
    {"collective.outstanding", outstanding, 1, MANY},
    {"collective.several_groups", several_groups, 1, MANY},
    {"collective.stalled", stalled, 2, 4},
    {"broadcast.root_leaves", root_leaves, 2, 4},
    {0},
};
