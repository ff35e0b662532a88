/* A member's application: the elastic training loop of sync_state, allreduce and commit, as a state
 * machine. */
#include "sim.h"

#include <stdlib.h>
#include <string.h>

/* So many more elements take another algorithm. */
enum { MISMATCH_EXTRA = 9000 };

uint32_t model_initial(convoy_id founder, int64_t index)
{
    return (uint32_t)(founder + 1) * 2654435761U + (uint32_t)index * 40503U;
}

uint32_t model_share(convoy_id id, uint64_t instance)
{
    return (uint32_t)hash_mix(id << 32, instance);
}

uint32_t model_gradient(uint32_t weight, int64_t index, uint32_t share)
{
    return ((weight + (uint32_t)index) | 1) * share;
}

uint32_t model_update(uint32_t weight, uint32_t sum)
{
    return (weight << 7 | weight >> 25) + sum;
}

static void describe(struct layout *layout, void *data, convoy_dtype dtype, int64_t count)
{
    convoy_tensor tensor = convoy_vector(data, dtype, count);
    require(layout_init(layout, &tensor, LAYOUT_WRITE, "tensor") == CONVOY_OK, NULL,
            "the simulator's needs: %s", convoy_last_error());
}

static void size_gradient(struct member *member, int64_t count)
{
    if (member->gradient && member->input.count == count)
        return;
    free(member->gradient);
    free(member->sum);
    member->gradient = allocate((size_t)count, sizeof *member->gradient);
    member->sum = allocate((size_t)count, sizeof *member->sum);
    describe(&member->input, member->gradient, CONVOY_UINT32, count);
    describe(&member->output, member->sum, CONVOY_UINT32, count);
}

void trainer_begin(struct member *member, bool founder)
{
    member->weights = allocate((size_t)world.elements, sizeof *member->weights);
    describe(&member->state[0], &member->step, CONVOY_UINT64, 1);
    describe(&member->state[1], member->weights, CONVOY_UINT32, world.elements);
    if (!founder) {
        trainer_enter(member);
        return;
    }
    for (int64_t i = 0; i < world.elements; i++)
        member->weights[i] = model_initial(member->id, i);
    member->holds_state = true;
    member->stage = STAGE_READY;
}

void trainer_free(struct member *member)
{
    free(member->weights);
    free(member->gradient);
    free(member->sum);
}

void trainer_enter(struct member *member)
{
    trace(member, "wishes to enter");
    member->step = 0;
    memset(member->weights, 0, member->state[1].size);
    member->holds_state = false;
    member->stage = STAGE_ENTERING;
    plane_wish(member, true);
}

void trainer_leave(struct member *member)
{
    trace(member, "leaves");
    if (is_seated(member) && one_in(2))
        host_quit(member); /* frees its group first */
    member->departed = true;
    member->stage = STAGE_LEAVING;
    plane_leave(member);
}

void trainer_step_out(struct member *member)
{
    require(!member->alive || (!member->sync.pending && !member->allreduce.pending), member,
            "one completion: it is out of the group, but a request has not ended");
    member->stage = STAGE_OUTSIDE;
    if (world.stormy && one_in(3))
        trainer_enter(member);
    else if (one_in(2))
        trainer_leave(member);
    host_replay(member);
}

static void post(struct member *member, struct request *request, struct frame signature)
{
    request->collective.signature = signature;
    request->pending = true;
    request->succeeded = false;
    trace(member, "calls %s", signature_describe(&signature).text);
    group_post(&member->group, &request->collective);
}

void trainer_finished(struct member *member, struct collective *collective,
                      const struct fault *fault)
{
    struct request *request = container_of(collective, struct request, collective);
    require((request == &member->sync || request == &member->allreduce) && request->pending, member,
            "one completion: a request ends that is not under way");
    request->pending = false;
    request->succeeded = !fault;
    if (fault) {
        trace(member, "fails with %s: %s", convoy_status_name(fault->status), fault->text);
        oracle_check_failure(member, fault);
        member->holds_state &= request != &member->sync || !collective->wrote;
    } else if (request == &member->allreduce) {
        oracle_check_sum(member);
    }
}

static void commit(struct member *member, bool vote)
{
    trace(member, "votes %s in commit %" PRIu64, vote ? "yes" : "no", member->instance);
    if (vote)
        oracle_note_yes(member);
    member->stage = STAGE_COMMITTING;
    group_commit(&member->group, vote);
}

static void sync_state(struct member *member)
{
    struct group *group = &member->group;
    member->instance = group->instance;
    oracle_check_roster(member);
    member->stage = STAGE_SYNCING;
    member->sync.succeeded = true;
    if (group->seeded && !group_sync_needed(group))
        return;

    member->sync.succeeded = group_plan_sync(group, &member->sync.collective, member->state,
                                             COUNT_OF(member->state)) == CONVOY_OK;
    if (!member->sync.succeeded)
        return;
    post(member, &member->sync, signature_make(COLLECTIVE_SYNC, 0, 0, member->state[1].size, 0));
}

static void wake(void *member)
{
    host_wake(member);
}

static void compute(struct member *member)
{
    oracle_check_state(member);
    member->stage = STAGE_COMPUTING;
    member->computes_until = world.now + random_between(0, world.compute_time);
    /* A member that computes for long must neither be lost nor hold up the others' answers. */
    if (world.stormy && one_in(world.slow_steps))
        member->computes_until += random_between(0, 3 * (int64_t)PEER_TIMEOUT);
    world_schedule(member->computes_until, wake, member);
}

static void vote_no(struct member *member)
{
    oracle_disturb(member);
    commit(member, false);
}

static void end_step(struct member *member)
{
    if (member->quirk != QUIRK_NO_AT_END) {
        commit(member, member->allreduce.pending || member->allreduce.succeeded);
        return;
    }
    member->quirk = QUIRK_NONE;
    vote_no(member);
}

static void allreduce(struct member *member)
{
    enum quirk quirk = member->quirk;
    if (quirk != QUIRK_NO_AT_END)
        member->quirk = QUIRK_NONE;
    if (quirk >= QUIRK_OTHER_OP && !oracle_allow_mismatch(member))
        quirk = QUIRK_NONE;
    if (quirk == QUIRK_NO_AT_ONCE) {
        vote_no(member);
        return;
    }
    if (quirk == QUIRK_NO_ALLREDUCE || world.commit_only) {
        commit(member, true);
        return;
    }
    int64_t extra = quirk != QUIRK_OTHER_COUNT ? 0 : one_in(2) ? 1 : MISMATCH_EXTRA;
    size_gradient(member, world.elements + extra);
    uint32_t share = model_share(member->id, member->instance);
    for (int64_t i = 0; i < world.elements; i++)
        member->gradient[i] = model_gradient(member->weights[i], i, share);
    collective_describe(&member->allreduce.collective, PATTERN_ALLREDUCE, &member->input,
                        &member->output, 1);
    member->stage = STAGE_REDUCING;
    post(member, &member->allreduce,
         signature_make(COLLECTIVE_ALLREDUCE, CONVOY_UINT32,
                        quirk == QUIRK_OTHER_OP ? CONVOY_MAX : CONVOY_SUM,
                        (uint64_t)member->input.count, 0));
    /* Some vote without waiting for the result. */
    if (world.stormy && one_in(8))
        end_step(member);
}

static void conclude(struct member *member)
{
    const struct commit *commit = &member->group.commit;
    convoy_status status = commit->result.status;
    if (status != CONVOY_OK)
        trace(member, "ends commit %" PRIu64 " with %s: %s", member->instance,
              convoy_status_name(status), commit->result.text);
    else
        trace(member, "ends commit %" PRIu64 ": %s, %d entered, %d removed%s", member->instance,
              commit->verdict.committed ? "committed" : "not committed", commit->verdict.entered,
              commit->verdict.removed, commit->verdict.retired ? ", retired" : "");
    require(!member->sync.pending && !member->allreduce.pending, member,
            "one completion: a request has outlived its commit");
    if (status == CONVOY_OK && commit->verdict.committed && !world.commit_only) {
        for (int64_t i = 0; i < world.elements; i++)
            member->weights[i] = model_update(member->weights[i], member->sum[i]);
        member->step++;
    }
    oracle_check_commit(member);

    member->stage = STAGE_READY;
    if (group_is_out(&member->group)) {
        trainer_step_out(member);
    } else if (status == CONVOY_ERR_STATE_LOST || (status != CONVOY_OK && one_in(8))) {
        oracle_disturb(member);
        trainer_leave(member);
    } else if (status == CONVOY_OK && commit->verdict.committed &&
               member->step >= world.last_step) {
        trainer_leave(member);
    }
    if (status == CONVOY_ERR_EXPELLED && world.stormy && one_in(2))
        faults_join(); /* its successor, under a new id */
}

bool trainer_advance(struct member *member)
{
    enum stage stage = member->stage;
    if (stage == STAGE_READY && member->group.instance <= world.last_instance)
        sync_state(member);
    else if (stage == STAGE_SYNCING && member->sync.succeeded)
        compute(member);
    else if (stage == STAGE_SYNCING && !member->sync.pending)
        commit(member, false);
    else if (stage == STAGE_COMPUTING && world.now >= member->computes_until)
        allreduce(member);
    else if (stage == STAGE_REDUCING && !member->allreduce.pending)
        end_step(member);
    else if (stage == STAGE_COMMITTING && member->group.commit.phase == COMMIT_IDLE)
        conclude(member);
    return member->stage != stage;
}
