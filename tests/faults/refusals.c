/* Collective calls that some ranks refuse. */
#include "faults.h"

#include <stdlib.h>
#include <sys/resource.h>

enum { MOST_RANKS = 10 };

enum call {
    ALLREDUCE,
    LARGE_ALLREDUCE,
    LIST,
    LONG_LIST,
    REDUCE,
    BROADCAST,
    ALLGATHER,
    REDUCE_SCATTER,
    GATHER,
    SCATTER,
    ALLTOALL,
    SYNC,
    SPLIT,
    SPLIT_TO_NOWHERE,
    LAYER,
    CALLS
};

static convoy_status make_call(convoy_group *group, enum call call, bool badly)
{
    static uint64_t words[3][LARGE / 8];
    size_t size = (size_t)convoy_size(group);
    convoy_tensor part = words_tensor(badly ? NULL : words[0], 1);
    convoy_tensor large = words_tensor(badly ? NULL : words[0], LARGE / 8);
    convoy_tensor whole = words_tensor(words[1], size), other = words_tensor(words[2], size);
    convoy_group *made;
    switch (call) {
    case ALLREDUCE:
        return convoy_allreduce(group, &part, &part, CONVOY_SUM, NULL);
    case LARGE_ALLREDUCE:
        return convoy_allreduce(group, &large, &large, CONVOY_SUM, NULL);
    case LIST:
        return convoy_allreduce_list(group, &part, &part, 1, CONVOY_SUM, NULL);
    case LONG_LIST:
        return convoy_allreduce_list(group, &whole, &whole, badly ? SIZE_MAX : 1, CONVOY_SUM, NULL);
    case REDUCE:
        return convoy_reduce(group, &part, &part, CONVOY_SUM, 0, NULL);
    case BROADCAST:
        return convoy_broadcast(group, &part, 0, NULL);
    case ALLGATHER:
        return convoy_allgather(group, &part, &whole, NULL, NULL);
    case REDUCE_SCATTER:
        return convoy_reduce_scatter(group, &whole, &part, NULL, CONVOY_SUM, NULL);
    case GATHER:
        return convoy_gather(group, &part, &whole, NULL, 0, NULL);
    case SCATTER:
        return convoy_scatter(group, &whole, &part, NULL, 0, NULL);
    case ALLTOALL:
        return convoy_alltoall(group, &whole, NULL, badly ? &whole : &other, NULL, NULL);
    case SYNC:
        return convoy_sync_state(group, badly ? NULL : &whole, 1);
    case SPLIT:
        return convoy_group_split(group, NULL, badly ? -7 : CONVOY_NO_COLOR, 0, &made);
    case SPLIT_TO_NOWHERE:
        return convoy_group_split(group, NULL, CONVOY_NO_COLOR, 0, badly ? NULL : &made);
    default:
        return badly ? convoy_refuse(group, CONVOY_ERR_ARGUMENT) : convoy_barrier(group, NULL);
    }
}

static void expect_refusal(convoy_status status, convoy_status wanted)
{
    EXPECT_STATUS(status, wanted);
    rig_check_blame(victim);
    EXPECT_PHRASES(convoy_last_error(), "refused");
}

/* The victim calls nothing until the others have failed, so only its progress thread can tell. */
static void refuse_each_call(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    int others = convoy_size(world) - 1;
    for (enum call call = 0; call < CALLS; call++) {
        if (rig_self == victim) {
            EXPECT_STATUS(make_call(world, call, true), CONVOY_ERR_ARGUMENT);
            rig_await("failed", others * ((int)call + 1));
            expect_refusal(make_call(world, call, false), CONVOY_ERR_MISMATCH);
        } else {
            convoy_status status = make_call(world, call, false);
            bool may_only_send = call == REDUCE || call == GATHER       ? rig_self->number != 0
                                 : call == BROADCAST || call == SCATTER ? rig_self->number == 0
                                                                        : false;
            if (may_only_send && status == CONVOY_OK)
                status = convoy_barrier(world, NULL);
            expect_refusal(status, CONVOY_ERR_MISMATCH);
            rig_mark("failed");
        }
        expect_commit(world, true, false, 0);
        EXPECT_OK(checked_allreduce(world, SMALL));
        expect_commit(world, true, true, 0);
    }
}

static void call_that_one_rank_refuses_fails_on_the_others(void)
{
    choose_victim(3);
    rig_found(3, refuse_each_call);
}

static void call_that_one_of_many_ranks_refuses_fails_on_the_others(void)
{
    choose_victim(MOST_RANKS);
    rig_found(MOST_RANKS, refuse_each_call);
}

/* Rank 0 has queued all of it before the others begin. */
static void refuse_together(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    convoy_request *barriers[CALLS];
    if (rig_self->number > 0)
        rig_await("queued", 1);
    for (enum call call = 0; call < CALLS; call++) {
        for (unsigned repeat = 0; repeat <= call % 3; repeat++)
            EXPECT_STATUS(make_call(world, call, true), CONVOY_ERR_ARGUMENT);
        EXPECT_OK(convoy_barrier(world, &barriers[call]));
    }
    convoy_refuse(world, rig_self->number ? CONVOY_ERR_DEVICE : CONVOY_ERR_RESOURCE);
    rig_mark("queued");
    for (enum call call = 0; call < CALLS; call++)
        EXPECT_OK(convoy_wait(barriers[call]));
    EXPECT_OK(checked_allreduce(world, SMALL));
    expect_commit(world, true, true, 0);
}

static void calls_that_all_ranks_refuse_leave_the_group_working(void)
{
    rig_found(3, refuse_together);
}

static void refuse_and_leave(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    if (rig_self == victim) {
        EXPECT_STATUS(make_call(world, ALLREDUCE, true), CONVOY_ERR_ARGUMENT);
        EXPECT_OK(rig_leave());
        return;
    }
    expect_event(member, CONVOY_EVENT_LEFT, victim);
    expect_refusal(make_call(world, ALLREDUCE, false), CONVOY_ERR_MISMATCH);
}

static void refusal_stays_the_cause_when_its_rank_leaves(void)
{
    choose_victim(2);
    rig_found(2, refuse_and_leave);
}

static void refuse_commit(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    if (rig_self == victim)
        EXPECT_STATUS(convoy_commit(world, true, NULL), CONVOY_ERR_ARGUMENT);
    expect_commit(world, true, false, 0);
    expect_commit(world, true, true, 0);
}

static void step_whose_commit_was_refused_does_not_commit(void)
{
    choose_victim(3);
    rig_found(3, refuse_commit);
}

/* As another thread might, while the commit is blocked. */
static bool call_amid_commit(void *world)
{
    if (rig_marks("refused") == 0) {
        EXPECT_STATUS(convoy_barrier(world, NULL), CONVOY_ERR_ARGUMENT);
        rig_mark("refused");
    }
    return false;
}

static void refuse_amid_commit(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    if (rig_self == victim)
        convoy_set_interrupt_check(call_amid_commit, world);
    else
        rig_await("refused", 1);
    expect_commit(world, true, true, 0);
    expect_refusal(convoy_barrier(world, NULL), CONVOY_ERR_MISMATCH);
    expect_commit(world, true, false, 0);
}

static void call_refused_during_a_commit_takes_its_place_after_it(void)
{
    choose_victim(2);
    rig_found(2, refuse_amid_commit);
}

static void refuse_idle_sync(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    EXPECT_OK(make_call(world, SYNC, false));
    expect_commit(world, true, true, 0);
    EXPECT_STATUS(make_call(world, SYNC, rig_self == victim),
                  rig_self == victim ? CONVOY_ERR_ARGUMENT : CONVOY_OK);
    EXPECT_OK(checked_allreduce(world, SMALL));
}

static void refused_sync_takes_no_place_if_it_would_send_nothing(void)
{
    choose_victim(2);
    rig_found(2, refuse_idle_sync);
}

/* The layouts of a long list take megabytes. Under a sanitizer no limit would bite. */
static convoy_status reduce_without_memory(convoy_group *group, const convoy_tensor *tensors)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    (void)tensors;
    return convoy_refuse(group, CONVOY_ERR_RESOURCE);
#else
    struct rlimit before;
    EXPECT(getrlimit(RLIMIT_DATA, &before) == 0);
    EXPECT(setrlimit(RLIMIT_DATA, &(struct rlimit){1, before.rlim_max}) == 0);
    convoy_status status =
        convoy_allreduce_list(group, tensors, tensors, CONVOY_MAX_TENSORS, CONVOY_SUM, NULL);
    EXPECT(setrlimit(RLIMIT_DATA, &before) == 0);
    return status;
#endif
}

static void run_out_of_memory(convoy_member *member)
{
    static convoy_tensor tensors[CONVOY_MAX_TENSORS];
    convoy_group *world = convoy_world(member);
    EXPECT_OK(checked_allreduce(world, SMALL));
    if (rig_self == victim) {
        EXPECT_STATUS(reduce_without_memory(world, tensors), CONVOY_ERR_RESOURCE);
        rig_mark("refused");
    }
    rig_await("refused", 1);
    expect_refusal(checked_allreduce(world, SMALL), CONVOY_ERR_RESOURCE);
    expect_commit(world, true, false, 0);
}

static void call_refused_for_lack_of_memory_fails_on_the_others(void)
{
    choose_victim(2);
    rig_found(2, run_out_of_memory);
}

static const convoy_id trio[] = {0, 1, 2};

static void expect_creation(convoy_member *member)
{
    convoy_group *group;
    EXPECT_OK(convoy_group_create(member, "trio", trio, 3, &group));
    EXPECT_OK(checked_allreduce(group, SMALL));
    convoy_group_free(group);
}

static void refuse_creation(convoy_member *member)
{
    convoy_group *group;
    for (int turn = 0; turn < 3 * 2; turn++) {
        victim = rig_at(turn / 2);
        bool has_bad_name = turn % 2;
        if (rig_self == victim)
            EXPECT_STATUS(convoy_group_create(member, has_bad_name ? "" : "trio", trio, 3,
                                              has_bad_name ? &group : NULL),
                          CONVOY_ERR_ARGUMENT);
        else
            expect_refusal(convoy_group_create(member, "trio", trio, 3, &group),
                           CONVOY_ERR_MISMATCH);
        expect_creation(member);
    }
    EXPECT_STATUS(convoy_group_create(member, "", trio, 3, &group), CONVOY_ERR_ARGUMENT);
    expect_creation(member);
    EXPECT_OK(convoy_barrier(convoy_world(member), NULL));
}

static void creation_that_one_member_refuses_fails_on_the_others(void)
{
    rig_found(3, refuse_creation);
}

static bool gives_up(void *context)
{
    (void)context;
    return true;
}

static void give_up_creation(convoy_member *member)
{
    convoy_group *group;
    for (int turn = 0; turn < 2; turn++) {
        victim = rig_at(turn);
        if (rig_self == victim) {
            convoy_set_interrupt_check(gives_up, NULL);
            EXPECT_STATUS(convoy_group_create(member, "trio", trio, 3, &group),
                          CONVOY_ERR_CANCELLED);
            convoy_set_interrupt_check(NULL, NULL);
            rig_mark("gave up");
        } else {
            rig_await("gave up", turn + 1);
            EXPECT(convoy_group_create(member, "trio", trio, 3, &group) != CONVOY_OK);
            rig_check_blame(victim);
        }
        expect_creation(member);
        EXPECT_OK(convoy_barrier(convoy_world(member), NULL));
    }
}

static void creation_that_one_member_gave_up_is_not_taken_for_its_next(void)
{
    rig_found(3, give_up_creation);
}

const rig_case refusal_cases[] = {
    RIG_CASE(call_that_one_rank_refuses_fails_on_the_others, RIG_ALL),
    RIG_CASE(call_that_one_of_many_ranks_refuses_fails_on_the_others, RIG_SHM),
    RIG_CASE(calls_that_all_ranks_refuse_leave_the_group_working, RIG_SHM | RIG_TCP),
    RIG_CASE(refusal_stays_the_cause_when_its_rank_leaves, RIG_SHM | RIG_TCP),
    RIG_CASE(step_whose_commit_was_refused_does_not_commit, RIG_SHM),
    RIG_CASE(call_refused_during_a_commit_takes_its_place_after_it, RIG_SHM),
    RIG_CASE(refused_sync_takes_no_place_if_it_would_send_nothing, RIG_SHM),
    RIG_CASE(call_refused_for_lack_of_memory_fails_on_the_others, RIG_SHM),
    RIG_CASE(creation_that_one_member_refuses_fails_on_the_others, RIG_SHM | RIG_TCP),
    RIG_CASE(creation_that_one_member_gave_up_is_not_taken_for_its_next, RIG_SHM),
    {0},
};
