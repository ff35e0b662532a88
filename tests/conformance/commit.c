/* Cases for votes, retirement, entry and state, among members that all stay alive. */
#include "exercise.h"

static void votes(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    convoy_verdict first, verdict;
    EXPECT_OK(convoy_commit(group, true, &first));
    for (int step = 0; step < 30; step++) {
        bool all_agree = true, mine = true;
        for (int rank = 0; rank < job->size; rank++) {
            bool vote = !one_in(&job->common, 2 * job->size);
            all_agree &= vote;
            mine = rank == job->rank ? vote : mine;
        }
        describe_trial("step %d", step);
        EXPECT_OK(convoy_commit(group, mine, &verdict));
        EXPECT_EQUAL(verdict.committed, all_agree);
        EXPECT_EQUAL(verdict.epoch, first.epoch);
        EXPECT(!verdict.retired && verdict.entered == 0 && verdict.removed == 0);
    }
    expect_first_members(group, (convoy_id)job->rank, job->size);
    free_together(group);
}

/* One rank votes no after `made` of the step's collectives. The others are stopped in the next at
 * the latest, and nothing of this step leaks into the following one. */
static void no_in_mid_step(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    for (int step = 0; step < 12; step++) {
        int objector = draw_below(&job->common, job->size), made = draw_below(&job->common, 3);
        size_t size = (size_t)draw_count(&job->common, CONVOY_UINT8, 20);
        describe_trial("step %d: rank %d objects after %d of %zu bytes", step, objector, made,
                       size);
        struct sample in = sample_bytes(size, 1), out = sample_bytes(size, 2);
        for (int i = 0; i < made + (job->rank != objector); i++) {
            convoy_request *request = NULL;
            convoy_status status = convoy_allreduce(group, &in.tensor, &out.tensor, CONVOY_OR,
                                                    one_in(&job->own, 2) ? &request : NULL);
            EXPECT_STATUS(request ? convoy_wait(request) : status,
                          i < made ? CONVOY_OK : CONVOY_ERR_CANCELLED);
        }
        sample_finish(&in, 1);
        sample_free(&out);
        expect_commit(group, job->rank != objector && one_in(&job->own, 2), false);
        run_exercise(plan_any(group, &job->common, 18), group);
        expect_commit(group, true, true);
    }
    free_together(group);
}

/* Collectives still outstanding at the commit, which one rank never issued, end on either vote. */
static void no_with_outstanding(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    for (int objector = 0; objector < job->size; objector += 2) {
        describe_trial("rank %d objects", objector);
        struct transfer allreduce = {.sample = sample_bytes(MIB, 1)};
        const convoy_tensor *tensor = &allreduce.sample.tensor;
        convoy_request *barrier = NULL;
        if (job->rank != objector) {
            EXPECT_OK(convoy_allreduce(group, tensor, tensor, CONVOY_OR, &allreduce.request));
            EXPECT_OK(convoy_barrier(group, &barrier));
        }
        side_barrier();
        expect_commit(group, job->rank != objector && one_in(&job->own, 2), false);
        if (job->rank != objector) {
            EXPECT_STATUS(convoy_wait(allreduce.request), CONVOY_ERR_CANCELLED);
            EXPECT_STATUS(convoy_wait(barrier), CONVOY_ERR_CANCELLED);
        }
        sample_free(&allreduce.sample);
    }
    free_together(group);
}

static void yes_waits(struct job *job)
{
    struct exercise exercises[4];
    for (size_t i = 0; i < LENGTH(exercises); i++) {
        exercises[i] = plan_any(job->world, &job->common, 21);
        start_exercise(&exercises[i], job->world, false);
    }
    expect_commit(job->world, true, true);
    for (size_t i = 0; i < LENGTH(exercises); i++) {
        EXPECT(ends_within(exercises[i].request, 0));
        exercises[i].request = NULL;
        finish_exercise(&exercises[i]);
    }
}

/* Members retire one at a time, in random order, each in the middle of a step that still counts. */
static void retire(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    convoy_id self = (convoy_id)job->rank, *ids = allocate((size_t)job->size * sizeof *ids);
    for (int rank = 0; rank < job->size; rank++)
        ids[rank] = (convoy_id)rank;
    convoy_verdict verdict;
    EXPECT_OK(convoy_commit(group, true, &verdict));

    for (int size = job->size; size > 1 && !verdict.retired; size--) {
        int leaver = draw_below(&job->common, size);
        bool leaving = ids[leaver] == self;
        uint64_t epoch = verdict.epoch;
        describe_trial("rank %d of %d retires", leaver, size);
        if (leaving)
            convoy_retire(group);
        expect_members(group, self, ids, size);
        EXPECT_OK(convoy_commit(group, true, &verdict));
        EXPECT(verdict.committed && verdict.retired == leaving && verdict.epoch > epoch);
        EXPECT(verdict.entered == 0 && verdict.removed == 1);
        memmove(ids + leaver, ids + leaver + 1, (size_t)(size - leaver - 1) * sizeof *ids);
        if (!leaving)
            expect_members(group, self, ids, size - 1);
    }
    if (verdict.retired) {
        EXPECT_EQUAL(convoy_rank(group), -1);
        EXPECT_STATUS(convoy_barrier(group, NULL), CONVOY_ERR_EXPELLED);
    }
    convoy_group_free(group);
    free(ids);
}

static void all_retire(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    convoy_verdict verdict;
    convoy_retire(group);
    EXPECT_OK(convoy_commit(group, true, &verdict));
    EXPECT(verdict.committed && verdict.retired && verdict.removed == job->size);
    convoy_group_free(group);
}

/* A change of membership ends the group's transfers, and spares those between members. */
static void transfers_end(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    int64_t stale = 1, fresh = 2, received = 0;
    convoy_tensor old = convoy_vector(&stale, CONVOY_INT64, 1);
    convoy_tensor new = convoy_vector(&fresh, CONVOY_INT64, 1);
    convoy_tensor target = convoy_vector(&received, CONVOY_INT64, 1);
    struct transfer large = {.sample = sample_bytes(LARGE, 1)};
    convoy_request *recv, *send;
    EXPECT_OK(convoy_group_send(group, 0, 1, &old, &send));
    EXPECT_OK(convoy_group_send(group, (int)job->next, 2, &large.sample.tensor, &large.request));
    EXPECT_OK(convoy_group_recv(group, CONVOY_ANY_RANK, 3, &target, NULL, &recv));
    struct transfer direct = start_send(job, job->next, 1, 8, 1);

    convoy_verdict verdict;
    if (job->rank == job->size - 1)
        convoy_retire(group);
    EXPECT_OK(convoy_commit(group, true, &verdict));
    EXPECT_STATUS(convoy_wait(recv), CONVOY_ERR_CANCELLED);
    EXPECT_STATUS(convoy_wait(large.request), CONVOY_ERR_CANCELLED);
    convoy_status status = convoy_wait(send);
    EXPECT(status == CONVOY_OK || status == CONVOY_ERR_CANCELLED);
    sample_free(&large.sample);
    recv_bytes(job, job->previous, 1, 8, 1);
    finish_transfer(&direct, 1);

    if (!verdict.retired) {
        EXPECT_OK(convoy_group_send(group, 0, 1, &new, &send));
        for (int from = 0; from < job->size - 1 && job->rank == 0; from++) {
            EXPECT_OK(convoy_group_recv(group, from, CONVOY_ANY_TAG, &target, NULL, NULL));
            EXPECT_EQUAL(received, fresh);
        }
        EXPECT_OK(convoy_wait(send));
    }
    free_together(group);
}

/* Syncs a state of several tensors whose bytes here are those of `mine`. */
static void expect_sync(struct job *job, convoy_group *group, uint64_t mine, uint64_t wanted)
{
    struct sample parts[] = {
        sample_random(&job->own, CONVOY_INT64, 1), sample_random(&job->own, CONVOY_FLOAT32, 60000),
        sample_random(&job->own, CONVOY_BOOL, 0), sample_random(&job->own, CONVOY_BFLOAT16, 333)};
    convoy_tensor state[LENGTH(parts)];
    for (size_t i = 0; i < LENGTH(parts); i++) {
        sample_fill(&parts[i], derive(mine, i));
        state[i] = parts[i].tensor;
    }
    EXPECT_OK(convoy_sync_state(group, state, LENGTH(state)));
    for (size_t i = 0; i < LENGTH(parts); i++)
        sample_finish(&parts[i], derive(wanted, i));
}

static void sync_state(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    uint64_t self = (uint64_t)job->rank;
    for (int committed = 0; committed < 2; committed++) {
        describe_trial("a first sync whose step %s", committed ? "commits" : "fails");
        EXPECT(convoy_sync_needed(group));
        expect_sync(job, group, self, 0);
        EXPECT(convoy_sync_needed(group));
        EXPECT_OK(convoy_barrier(group, NULL));
        expect_commit(group, committed, committed);
    }
    describe_trial("all hold the state");
    EXPECT(!convoy_sync_needed(group));
    expect_sync(job, group, self, self);
    expect_commit(group, true, true);
    free_together(group);
}

static void sync_mismatch(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    int32_t values[4] = {0};
    int64_t first = job->rank == job->size - 1 ? 1 : 3;
    convoy_tensor state[] = {convoy_vector(values, CONVOY_INT32, first),
                             convoy_vector(values + first, CONVOY_INT32, 4 - first)};
    EXPECT_STATUS(convoy_sync_state(group, state, LENGTH(state)), CONVOY_ERR_MISMATCH);
    EXPECT_STATUS(convoy_commit(group, false, &(convoy_verdict){0}), CONVOY_ERR_MISMATCH);
    free_together(group);
}

/* Rank 0 founds a group and syncs in it, and all others enter it. */
static convoy_group *grow_from_one(struct job *job, const char *name)
{
    convoy_group *group;
    convoy_verdict verdict;
    EXPECT_OK(convoy_group_split(job->world, name, job->rank ? CONVOY_NO_COLOR : 0, 0, &group));
    if (group) {
        expect_sync(job, group, 0, 0);
        expect_commit(group, true, true);
    }
    side_barrier();
    if (!group)
        EXPECT_OK(convoy_enter(job->member, name, &group));
    for (int size = convoy_size(group); size < job->size; size = convoy_size(group)) {
        int rank = convoy_rank(group);
        sleep_us(1000);
        EXPECT_OK(convoy_commit(group, true, &verdict));
        EXPECT(verdict.committed && verdict.removed == 0 && convoy_rank(group) == rank);
        EXPECT_EQUAL(convoy_size(group), size + verdict.entered);
    }
    EXPECT_EQUAL(convoy_id_of(group, 0), 0);
    EXPECT_EQUAL(convoy_id_of(group, convoy_rank(group)), job->rank);
    return group;
}

/* The one holder of the state cannot retire before it has passed the state on. */
static void enter(struct job *job)
{
    convoy_group *group = grow_from_one(job, "growing");
    if (job->rank == 0)
        convoy_retire(group);
    expect_commit(group, true, true);
    EXPECT(convoy_sync_needed(group));
    expect_sync(job, group, (uint64_t)job->rank, 0);

    convoy_verdict verdict;
    EXPECT_OK(convoy_commit(group, true, &verdict));
    EXPECT(verdict.committed && verdict.removed == 1 && verdict.retired == (job->rank == 0));
    if (!verdict.retired) {
        EXPECT(!convoy_sync_needed(group));
        run_exercise(plan_any(group, &job->common, 18), group);
    }
    free_together(group);
}

static void state_lost(struct job *job)
{
    convoy_group *group = grow_from_one(job, "orphaned");
    side_barrier();
    if (job->rank != 0)
        EXPECT_STATUS(convoy_commit(group, true, &(convoy_verdict){0}), CONVOY_ERR_STATE_LOST);
    convoy_group_free(group);
}

/* Rank 0 waits in vain, first at a commit and then to get back in. */
static void timeout(struct job *parent)
{
    struct job job = job_found(parent, "timeout", parent->rank == 0 ? "300ms" : "1min");
    if (job.rank == 0) {
        convoy_group *group;
        EXPECT_STATUS(convoy_commit(job.world, true, &(convoy_verdict){0}), CONVOY_ERR_TIMEOUT);
        expect_blame(1);
        EXPECT_EQUAL(convoy_rank(job.world), -1);
        EXPECT_STATUS(convoy_enter(job.member, "no-such-group", &group), CONVOY_ERR_TIMEOUT);
        EXPECT_MENTION("no-such-group");
    }
    job_leave(&job);
}

const struct test_case commit_cases[] = {
    {"commit.votes", votes, 1, MANY},
    {"commit.no_in_mid_step", no_in_mid_step, 1, MANY},
    {"commit.no_with_outstanding", no_with_outstanding, 2, MANY},
    {"commit.yes_waits", yes_waits, 1, MANY},
    {"commit.retire", retire, 2, MANY},
    {"commit.all_retire", all_retire, 1, MANY},
    {"commit.transfers_end", transfers_end, 2, MANY},
    {"commit.sync_state", sync_state, 2, MANY},
    {"commit.sync_mismatch", sync_mismatch, 2, MANY},
    {"commit.enter", enter, 2, MANY},
    {"commit.state_lost", state_lost, 2, 4},
    {"commit.timeout", timeout, 2, 2},
    {0},
};
