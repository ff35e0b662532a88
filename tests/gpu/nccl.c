/* NCCL as the executor. Those that count its calls or need it to misbehave take its stand-in. */
#include "cases.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int ranks;

/* NCCL lets ranks share a GPU only if it takes them for different hosts. */
static void pose_as_host(void)
{
    char name[32];
    snprintf(name, sizeof name, "host-%d", my_rank());
    setenv("NCCL_HOSTID", name, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
}

static void start_with_nccl(int count, rig_role *role)
{
    setenv("STANDIN_SCRATCH", RIG_SCRATCH, 1);
    if (!rig_prepare)
        rig_prepare = pose_as_host;
    rig_set("gpu_mode", "nccl");
    start_members(ranks = count, role);
}

static void run_with_nccl(int count, rig_role *role)
{
    start_with_nccl(count, role);
    rig_finish();
}

static long count_of(const char *what)
{
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    long (*count)(void) = (long (*)(void))dlsym(library, what);
    EXPECT(count);
    return count();
}

static long collectives(void)
{
    return count_of("standin_nccl_collectives");
}

static void compare_all(convoy_member *member)
{
    compare_collectives(member, (struct comparison){CONVOY_FLOAT32, .bytes = 2 << 20});
    compare_collectives(member, (struct comparison){CONVOY_BFLOAT16, .bytes = 1 << 20});
    convoy_path_info info;
    EXPECT_OK(convoy_path_report(member, convoy_id_of(convoy_world(member), my_rank()), &info));
    EXPECT(strstr(info.gpu, "NCCL"));
    /* The list has three tensors. */
    EXPECT(!on_standin() || collectives() == 2L * (COMPARED_CALLS + 2));
    EXPECT(!on_standin() || count_of("standin_nccl_communicators") == 1);
}

static void nccl_runs_every_collective(void)
{
    run_with_nccl(2, compare_all);
}

static void standin_nccl_runs_on_eight_gpus(void)
{
    rig_host_count = 2;
    run_with_nccl(8, compare_all);
}

static void keep_the_rest(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    struct words words = words_allocate(my_rank(), GPU_PLAIN, LARGE);
    struct words small = words_allocate(my_rank(), GPU_PLAIN, SMALL);
    struct words mixed = words_allocate(my_rank(), my_rank() ? GPU_PLAIN : GPU_PINNED, LARGE);
    sum_words(member, &words);
    sum_words(member, &small);
    sum_words(member, &mixed);
    compare_collectives(member,
                        (struct comparison){CONVOY_FLOAT32, 1 << 20, true, .is_strided = true});
    words_fill(&words, 5, 1);
    EXPECT_OK(convoy_allreduce(world, &words.tensor, &words.tensor, CONVOY_OR, NULL));
    EXPECT_OK(convoy_allreduce(world, &words.tensor, &words.tensor, CONVOY_AVG, NULL));
    words_check(&words, 5, 1);
    EXPECT_EQUAL(collectives(), 1);
}

static void standin_nccl_gets_only_what_it_can_do(void)
{
    run_with_nccl(2, keep_the_rest);
}

static void disagree(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), GPU_PLAIN, LARGE);
    convoy_verdict verdict;
    sum_words(member, &words);
    EXPECT_STATUS(convoy_allreduce(convoy_world(member), &words.tensor, &words.tensor,
                                   my_rank() ? CONVOY_SUM : CONVOY_MAX, NULL),
                  CONVOY_ERR_MISMATCH);
    EXPECT_STATUS(convoy_commit(convoy_world(member), false, &verdict), CONVOY_ERR_MISMATCH);
    sum_words(member, &words);
}

static void nccl_never_sees_a_mismatch(void)
{
    run_with_nccl(2, disagree);
}

static void call_nccl(const char *function)
{
    EXPECT_EQUAL(((int (*)(void))dlsym(dlopen("libnccl.so.2", RTLD_NOW), function))(), 0);
}

static void sum_inside_group(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), GPU_PLAIN, LARGE);
    call_nccl("ncclGroupStart");
    sum_words(member, &words);
    call_nccl("ncclGroupEnd");
}

static void nccl_keeps_out_of_the_callers_group(void)
{
    run_with_nccl(2, sum_inside_group);
}

/* The ranks begin two groups' sums in opposite orders. */
static void sum_crosswise(convoy_member *member)
{
    convoy_group *groups[2];
    convoy_request *requests[2];
    struct words words[2];
    for (int i = 0; i < 2; i++) {
        EXPECT_OK(convoy_group_split(convoy_world(member), NULL, 0, my_rank(), &groups[i]));
        words[i] = words_allocate(my_rank(), GPU_PLAIN, LARGE);
        words_fill(&words[i], (uint64_t)i, 1);
    }
    for (int turn = 0; turn < 2; turn++) {
        int i = turn ^ my_rank();
        EXPECT_OK(convoy_allreduce(groups[i], &words[i].tensor, &words[i].tensor, CONVOY_SUM,
                                   &requests[i]));
        rig_mark("begun");
        rig_await("begun", 2 * turn + 2);
    }
    for (int i = 0; i < 2; i++) {
        EXPECT_OK(convoy_wait(requests[i]));
        words_check(&words[i], 2 * (uint64_t)i, 2);
    }
    long delegated = collectives();
    EXPECT(delegated < 2);
    sum_words(member, &words[0]);
    EXPECT_EQUAL(collectives(), delegated + 1);
}

static void standin_nccl_runs_one_at_a_time(void)
{
    run_with_nccl(2, sum_crosswise);
}

/* ---- Where NCCL cannot serve ---- */

static int devices;

static void do_without(convoy_member *member)
{
    struct words words = words_allocate(my_rank() % devices, GPU_PLAIN, LARGE);
    sum_words(member, &words);
    sum_words(member, &words);
    EXPECT_EQUAL(collectives(), 0);
    EXPECT(count_of("standin_nccl_communicators") <= 1);
}

static void stay_on_one_host(void)
{
    unsetenv("NCCL_HOSTID");
}

static void standin_nccl_refuses_a_shared_gpu(void)
{
    rig_prepare = stay_on_one_host;
    devices = 2;
    run_with_nccl(3, do_without);
}

static const char *odd_version;

static void differ_in_version(void)
{
    if (my_rank() == 1)
        setenv("STANDIN_NCCL_VERSION", odd_version, 1);
}

static void run_with_odd_version(const char *version)
{
    odd_version = version;
    rig_prepare = differ_in_version;
    run_with_nccl(devices = 2, do_without);
}

static void standin_nccl_is_too_old(void)
{
    run_with_odd_version("22705");
}

static void standin_nccl_versions_differ(void)
{
    run_with_odd_version("23001");
}

/* Rank 0's kernel ends well, with garbage, long before rank 1 gives up. */
static void fail_in_nccl(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), GPU_PLAIN, LARGE);
    convoy_verdict verdict;
    if (my_rank() == 1)
        setenv("STANDIN_NCCL", "failing", 1);
    EXPECT_STATUS(
        convoy_allreduce(convoy_world(member), &words.tensor, &words.tensor, CONVOY_SUM, NULL),
        CONVOY_ERR_DEVICE);
    EXPECT(strstr(convoy_last_error(), "NCCL has failed"));
    rig_check_blame(rig_at(1));
    unsetenv("STANDIN_NCCL");
    EXPECT_OK(convoy_commit(convoy_world(member), false, &verdict));
    sum_words(member, &words);
    EXPECT_EQUAL(collectives(), 2);
}

static void standin_nccl_errors_reach_all(void)
{
    rig_notice_silence();
    run_with_nccl(2, fail_in_nccl);
}

/* ---- Losses ---- */

static bool cancels, pins;

/* The last rank's stream holds it back after the vote, so the others' kernels wait for it. */
static void wait_in_kernel(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    struct words words = words_allocate(my_rank(), GPU_PLAIN, LARGE);
    convoy_request *request;
    convoy_verdict verdict;
    sum_words(member, &words);
    gate *open = my_rank() == ranks - 1 ? gate_close(&words, 1, 1) : NULL;
    EXPECT_OK(convoy_allreduce(world, &words.tensor, &words.tensor, CONVOY_SUM, &request));
    WAIT_UNTIL(open || !on_standin() || collectives() == 2);
    rig_sleep_ms(on_standin() ? 0 : 200);
    rig_mark("waiting");
    rig_await("waiting", ranks);
    if (pins && !open) {
        convoy_tensor small = words.tensor;
        small.shape[0] = SMALL;
        rig_mark("pinning");
        EXPECT_OK(convoy_send(member, (convoy_id)my_rank(), 0, &small, NULL));
        EXPECT_OK(convoy_recv(member, (convoy_id)my_rank(), 0, &small, NULL, NULL));
    }
    if (cancels && my_rank() == 0)
        EXPECT_OK(convoy_cancel(request));
    if (cancels)
        EXPECT_STATUS(convoy_wait(request), CONVOY_ERR_CANCELLED);
    else
        EXPECT_LOSS(convoy_wait(request), rig_at(ranks - 1));
    if (open)
        *open = 1;
    words_fill(&words, 0, 0);
    words_check(&words, 0, 0);
    EXPECT(!on_standin() || standin_count("standin_pending") == 0);
    EXPECT_OK(convoy_commit(world, false, &verdict));
    sum_words(member, &words);
    EXPECT(!on_standin() || count_of("standin_nccl_communicators") == 2);
    rig_mark("recovered");
}

static void start_waiting(void)
{
    start_with_nccl(3, wait_in_kernel);
    rig_await("waiting", ranks);
}

static void nccl_outlives_a_kill(void)
{
    start_waiting();
    rig_kill(rig_at(2));
    rig_finish();
}

static void nccl_outlives_a_frozen_member(void)
{
    setenv("STANDIN_NCCL", "stuck", 1);
    rig_notice_silence();
    start_waiting();
    rig_freeze(rig_at(2));
    rig_await("recovered", 2);
    rig_kill(rig_at(2));
    rig_finish();
}

/* The driver waits for NCCL's kernel, with the member locked, so no poll can find the loss. */
static void standin_nccl_frees_a_member_that_it_holds_up(void)
{
    pins = true;
    setenv("STANDIN_PINNING", "waits", 1);
    rig_notice_silence();
    start_waiting();
    rig_await("pinning", 2);
    rig_sleep_ms(100);
    rig_kill(rig_at(2));
    rig_finish();
}

static void standin_nccl_can_be_cancelled(void)
{
    cancels = true;
    start_waiting();
    rig_finish();
}

const rig_case nccl_cases[] = {
    RIG_CASE(nccl_runs_every_collective, RIG_SHM),
    RIG_CASE(standin_nccl_runs_on_eight_gpus, RIG_HOSTS),
    RIG_CASE(standin_nccl_gets_only_what_it_can_do, RIG_SHM),
    RIG_CASE(nccl_never_sees_a_mismatch, RIG_SHM),
    RIG_CASE(standin_nccl_refuses_a_shared_gpu, RIG_SHM),
    RIG_CASE(standin_nccl_is_too_old, RIG_SHM),
    RIG_CASE(standin_nccl_versions_differ, RIG_SHM),
    RIG_CASE(standin_nccl_errors_reach_all, RIG_SHM),
    RIG_CASE(nccl_keeps_out_of_the_callers_group, RIG_SHM),
    RIG_CASE(standin_nccl_runs_one_at_a_time, RIG_SHM),
    RIG_CASE(standin_nccl_frees_a_member_that_it_holds_up, RIG_SHM),
    RIG_CASE(nccl_outlives_a_kill, RIG_SHM),
    RIG_CASE(nccl_outlives_a_frozen_member, RIG_SHM),
    RIG_CASE(standin_nccl_can_be_cancelled, RIG_SHM),
    {0},
};
