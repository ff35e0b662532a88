/* Cases that count the driver's calls or make one fail. */
#include "cases.h"

#include <string.h>

static void *standin_function(const char *name)
{
    void *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    EXPECT(function);
    return function;
}

long calls(const char *function)
{
    return ((long (*)(const char *))standin_function("standin_calls"))(function);
}

void plant(const char *function, int after_calls, int error)
{
    ((void (*)(const char *, int, int))standin_function("standin_fail"))(function, after_calls,
                                                                         error);
}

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
    EXPECT_EQUAL(calls("cuLaunchKernel"), 1);
    EXPECT_EQUAL(calls("cuMemcpyAsync"), 0);
}

static void standin_one_kernel_for_a_face(void)
{
    run_members(2, move_face);
}

long setup_calls(void)
{
    return calls("cuMemAlloc_v2") + calls("cuMemHostAlloc") + calls("cuIpcGetMemHandle") +
           calls("cuIpcOpenMemHandle_v2") + calls("cuModuleLoadData");
}

static void repeat_calls(convoy_member *member)
{
    struct words all[] = {words_allocate(0, GPU_PLAIN, SMALL), words_allocate(0, GPU_PLAIN, MEDIUM),
                          words_allocate(0, GPU_POOLED, MEDIUM)};
    long after_first = 0;
    for (uint64_t round = 0; round < 3; round++) {
        for (int i = 0; i < 3; i++) {
            pass_words(member, &all[i], round);
            sum_words(member, &all[i]);
        }
        after_first = round == 0 ? setup_calls() : after_first;
        EXPECT_EQUAL(setup_calls(), after_first);
    }
    /* One mapping is of the plain tensor, and one of the bounce buffer for the pooled one. */
    bool borrows = my_rank() == 1 && rig_current_fabric == RIG_SHM;
    EXPECT_EQUAL(calls("cuIpcOpenMemHandle_v2"), borrows ? 2 : 0);
    convoy_path_info info;
    EXPECT_OK(convoy_path_report(member, (convoy_id)(1 - my_rank()), &info));
    EXPECT_EQUAL(strstr(info.gpu, "by CUDA IPC") != NULL, rig_current_fabric == RIG_SHM);
    EXPECT_OK(convoy_barrier(convoy_world(member), NULL));
}

static void standin_steady_state_sets_nothing_up(void)
{
    run_members(2, repeat_calls);
}

static void reallocate(convoy_member *member)
{
    for (uint64_t round = 1; round <= 3; round++) {
        struct words words = words_allocate(0, GPU_PLAIN, MEDIUM);
        pass_words(member, &words, round);
        EXPECT_EQUAL(calls(my_rank() ? "cuIpcOpenMemHandle_v2" : "cuIpcGetMemHandle"), round);
        EXPECT_EQUAL(calls("cuIpcCloseMemHandle"), my_rank() ? round - 1 : 0);
        gpu_free(&words.memory);
    }
}

static void standin_stale_mapping_is_replaced(void)
{
    run_members(2, reallocate);
}

/* The second of three loans cannot be mapped. */
static void fail_to_map(convoy_member *member)
{
    struct words parts[3];
    convoy_tensor tensors[3];
    convoy_message *message;
    for (int i = 0; i < 3; i++) {
        parts[i] = words_allocate(i, GPU_PLAIN, MEDIUM);
        tensors[i] = parts[i].tensor;
        words_fill(&parts[i], (uint64_t)i, my_rank() == 0);
    }
    plant("cuIpcOpenMemHandle_v2", 1, ERROR_INVALID_HANDLE);
    if (my_rank() == 0) {
        EXPECT_OK(convoy_send_message(member, 1, 0, tensors, 3, NULL, 0, NULL));
    } else {
        EXPECT_OK(convoy_probe(member, 0, 0, -1, &message));
        EXPECT_OK(convoy_message_recv(message, tensors, 3, NULL));
    }
    for (int i = 0; i < 3; i++)
        words_check(&parts[i], (uint64_t)i, 1);
    convoy_path_info info;
    EXPECT_OK(convoy_path_report(member, 0, &info));
    EXPECT_EQUAL(strstr(info.gpu, "IPC failed") != NULL, my_rank() == 1);
    pass_words(member, &parts[0], 9);
    EXPECT_EQUAL(calls("cuIpcOpenMemHandle_v2"), my_rank() ? 2 : 0);
}

static void standin_no_ipc_falls_back(void)
{
    run_members(2, fail_to_map);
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
        for (int i = 0; i < 3; i++) {
            /* A send that fails is withdrawn, so the receive gets the next. */
            if (my_rank() == 0) {
                plant(functions[i], i > 0, ERROR_LAUNCH_FAILED);
                expect_device_error(convoy_send(member, 1, 0, &words.tensor, NULL));
            }
            pass_words(member, &words, count + (uint64_t)i);
            if (my_rank() == 0) {
                EXPECT_OK(convoy_send(member, 1, 0, &words.tensor, NULL));
            } else {
                plant(functions[i], i > 0, ERROR_LAUNCH_FAILED);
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
            plant(round ? "cuLaunchKernel" : "cuMemHostAlloc", round,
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

const rig_case standin_cases[] = {
    RIG_CASE(standin_one_kernel_for_a_face, RIG_SHM),
    RIG_CASE(standin_steady_state_sets_nothing_up, RIG_SHM | RIG_TCP),
    RIG_CASE(standin_stale_mapping_is_replaced, RIG_SHM),
    RIG_CASE(standin_no_ipc_falls_back, RIG_SHM),
    RIG_CASE(standin_transfer_errors_are_statuses, RIG_SHM | RIG_TCP),
    RIG_CASE(standin_collective_errors_reach_all, RIG_SHM),
    {0},
};
