/* Cases that count the driver's calls or make one fail. */
#include "cases.h"

#include <stdlib.h>
#include <string.h>

static void move_face(convoy_member *member)
{
    enum { EDGE = 48 };
    struct words cube = words_allocate(my_rank(), GPU_PLAIN, (size_t)EDGE * EDGE * EDGE);
    convoy_tensor face = cube.tensor;
    face.ndim = 2;
    face.shape[0] = face.shape[1] = EDGE - 2;
    face.strides[0] = (int64_t)EDGE * EDGE;
    face.strides[1] = EDGE;
    EXPECT_OK(my_rank() == 0 ? convoy_send(member, 1, 0, &face, NULL)
                             : convoy_recv(member, 0, 0, &face, NULL, NULL));
    EXPECT_EQUAL(standin_calls_of("cuLaunchKernel"), 1);
    EXPECT_EQUAL(standin_calls_of("cuMemcpyAsync"), 0);
}

static void standin_one_kernel_for_a_face(void)
{
    run_members(2, move_face);
}

static long setup_calls(void)
{
    return standin_calls_of("cuMemAlloc_v2") + standin_calls_of("cuMemHostAlloc") +
           standin_calls_of("cuModuleLoadData") + standin_calls_of("cuMemMap");
}

static void repeat_calls(convoy_member *member)
{
    struct words all[] = {words_allocate(0, GPU_PLAIN, SMALL), words_allocate(0, GPU_PLAIN, MEDIUM),
                          words_allocate(0, GPU_POOLED, MEDIUM)};
    long settled = 0;
    for (uint64_t round = 0; round < 5; round++) {
        for (int i = 0; i < 3; i++) {
            pass_words(member, &all[i], round);
            sum_words(member, &all[i]);
        }
        settled = round < 2 ? setup_calls() : settled;
        EXPECT_EQUAL(setup_calls(), settled);
    }
    convoy_path_info info;
    EXPECT_OK(convoy_path_report(member, (convoy_id)(1 - my_rank()), &info));
    EXPECT(strstr(info.gpu, rig_current_fabric == RIG_SHM ? "windows" : "pinned host memory"));
    EXPECT_OK(convoy_barrier(convoy_world(member), NULL));
}

static void standin_steady_state_sets_nothing_up(void)
{
    run_members(2, repeat_calls);
}

static void expect_device_error(convoy_status status)
{
    EXPECT_STATUS(status, CONVOY_ERR_DEVICE);
    EXPECT(strstr(convoy_last_error(), "CUDA_ERROR_LAUNCH_FAILED"));
}

static void fail_transfers(convoy_member *member)
{
    static const char *const functions[] = {"cuMemcpyAsync", "cuEventQuery", "cuEventRecord"};
    for (size_t count = SMALL; count <= LARGE; count *= LARGE / SMALL) {
        struct words words = words_allocate(my_rank(), GPU_POOLED, count);
        pass_words(member, &words, 0); /* the window's own errors fail nothing */
        for (int i = 0; i < 3; i++) {
            /* A send that fails is withdrawn, so the receive gets the next. */
            if (my_rank() == 0) {
                standin_plant(functions[i], i > 0, ERROR_LAUNCH_FAILED);
                expect_device_error(convoy_send(member, 1, 0, &words.tensor, NULL));
            }
            pass_words(member, &words, count + (uint64_t)i);
            if (my_rank() == 0) {
                EXPECT_OK(convoy_send(member, 1, 0, &words.tensor, NULL));
            } else {
                standin_plant(functions[i], i > 0, ERROR_LAUNCH_FAILED);
                expect_device_error(convoy_recv(member, 0, 0, &words.tensor, NULL, NULL));
            }
        }
    }
}

static void standin_transfer_errors_are_statuses(void)
{
    run_members(2, fail_transfers);
}

static void fail_collectives(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    struct words words = words_allocate(my_rank(), GPU_PLAIN, MEDIUM);
    for (int round = 0; round < 2; round++) {
        if (my_rank() == 1)
            standin_plant(round ? "cuLaunchKernel" : "cuMemHostAlloc", round,
                          round ? ERROR_LAUNCH_FAILED : ERROR_OUT_OF_MEMORY);
        EXPECT_STATUS(convoy_allreduce(world, &words.tensor, &words.tensor, CONVOY_SUM, NULL),
                      round ? CONVOY_ERR_DEVICE : CONVOY_ERR_RESOURCE);
        rig_check_blame(rig_at(1));
        convoy_verdict verdict;
        EXPECT_OK(convoy_commit(world, false, &verdict));
    }
    sum_words(member, &words);
}

static void standin_collective_errors_reach_all(void)
{
    run_members(2, fail_collectives);
}

/* The receive fails, but not before its copy has stopped writing. */
static void fail_one_query(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), GPU_PLAIN, SMALL);
    pass_words(member, &words, 1);
    if (my_rank() == 0) {
        EXPECT_OK(convoy_send(member, 1, 0, &words.tensor, NULL));
        return;
    }
    /* The tensor's stream takes two questions. */
    standin_plant("cuEventQuery", 2, ERROR_CAPTURE_UNSUPPORTED);
    EXPECT_STATUS(convoy_recv(member, 0, 0, &words.tensor, NULL, NULL), CONVOY_ERR_DEVICE);
    EXPECT_EQUAL(standin_count("standin_pending"), 0);
}

static void standin_failed_query_is_no_completion(void)
{
    run_members(2, fail_one_query);
}

static void meet_old_driver(convoy_member *member)
{
    struct words words = words_allocate(0, GPU_PLAIN, SMALL);
    EXPECT_STATUS(convoy_send(member, 0, 0, &words.tensor, NULL), CONVOY_ERR_DEVICE);
    EXPECT(strstr(convoy_last_error(), "the driver, for CUDA 10.2, is too old"));
}

static void standin_old_driver_is_named(void)
{
    setenv("STANDIN_DRIVER", "10020", 1);
    run_members(1, meet_old_driver);
}

static void meet_without_gpu(convoy_member *member)
{
    EXPECT_OK(convoy_barrier(convoy_world(member), NULL));
    EXPECT_EQUAL(standin_calls_of("cuInit"), 0);
}

/* It takes a UCX that has its CUDA module to fail this. */
static void standin_ucx_starts_no_driver(void)
{
    EXPECT(!getenv("UCX_MODULES"));
    run_members(2, meet_without_gpu);
}

const rig_case standin_cases[] = {
    RIG_CASE(standin_failed_query_is_no_completion, RIG_SHM),
    RIG_CASE(standin_old_driver_is_named, RIG_SHM),
    RIG_CASE(standin_ucx_starts_no_driver, RIG_TCP),
    RIG_CASE(standin_one_kernel_for_a_face, RIG_SHM),
    RIG_CASE(standin_steady_state_sets_nothing_up, RIG_SHM | RIG_TCP),
    RIG_CASE(standin_transfer_errors_are_statuses, RIG_SHM | RIG_TCP),
    RIG_CASE(standin_collective_errors_reach_all, RIG_SHM),
    {0},
};
