/* Which GPUs are touched, and in what order with the application's own work. */
#include "cases.h"

unsigned contexts(void)
{
    unsigned mask = 0, flags;
    for (int device = 0, active; device < cuda.device_count; device++) {
        CUDA_OK(cuda.DevicePrimaryCtxGetState(device, &flags, &active));
        mask |= (unsigned)(active != 0) << device % 32;
    }
    return mask;
}

static void sum_on_host(convoy_member *member)
{
    uint64_t one = 1;
    convoy_tensor tensor = convoy_vector(&one, CONVOY_UINT64, 1);
    EXPECT_OK(convoy_allreduce(convoy_world(member), &tensor, &tensor, CONVOY_SUM, NULL));
    EXPECT_EQUAL(one, convoy_size(convoy_world(member)));
    EXPECT_OK(convoy_barrier(convoy_world(member), NULL));
}

static void stay_on_host(convoy_member *member)
{
    sum_on_host(member);
    EXPECT(!dlopen("libconvoy-cuda.so.0", RTLD_LAZY | RTLD_NOLOAD));
    gpu_start();
    sum_on_host(member);
    EXPECT(!dlopen("libconvoy-cuda.so.0", RTLD_LAZY | RTLD_NOLOAD));
    EXPECT_EQUAL(contexts(), 0);
}

static void host_program_gets_no_context(void)
{
    run_members(2, stay_on_host);
}

/* The driver is loaded only now, long after the member came in. */
static void change_devices(convoy_member *member)
{
    static const int devices[2][3] = {{0, 1, 2}, {0, 4, 5}};
    unsigned used = 0;
    for (int round = 0; round < 2; round++) {
        struct words words = words_allocate(devices[round][my_rank()], GPU_PLAIN, MEDIUM);
        used |= 1U << words.memory.device;
        sum_words(member, &words);
        if (my_rank() < 2)
            pass_words(member, &words, 5);
        sum_on_host(member);
        EXPECT_EQUAL(contexts(), used);
    }
    void *current;
    CUDA_OK(cuda.CtxGetCurrent(&current));
    EXPECT(!current);
}

static void only_the_tensors_device(void)
{
    run_members(3, change_devices);
}

static void allocate_first(void)
{
    struct words from = words_allocate(3, GPU_PLAIN, MEDIUM);
    struct words to = words_allocate(2, GPU_PLAIN, MEDIUM);
    convoy_member *member;
    convoy_request *request;
    words_fill(&from, 7, 1);
    EXPECT_OK(convoy_create(NULL, &member));
    EXPECT_OK(convoy_recv(member, 0, 0, &to.tensor, NULL, &request));
    EXPECT_OK(convoy_send(member, 0, 0, &from.tensor, NULL));
    EXPECT_OK(convoy_wait(request));
    EXPECT_OK(convoy_leave(member));
    words_check(&to, 7, 1);
}

static void allocated_before_init(void)
{
    rig_spawn(allocate_first);
    rig_finish();
}

/* The call returns while the stream is held, other traffic passes, and the request waits. */
static void hold_one_stream(convoy_member *member, const struct words *words, int held, bool sums)
{
    convoy_request *request;
    gate *open = NULL;
    if (my_rank() == held)
        open = gate_close(words, 10 + (uint64_t)held, 1);
    else
        words_fill(words, 11 - (uint64_t)held, 1);
    const convoy_tensor *tensor = &words->tensor;
    if (sums)
        EXPECT_OK(convoy_allreduce(convoy_world(member), tensor, tensor, CONVOY_SUM, &request));
    else if (my_rank() == 0)
        EXPECT_OK(convoy_send(member, 1, 0, tensor, &request));
    else
        EXPECT_OK(convoy_recv(member, 0, 0, tensor, NULL, &request));
    if (!sums)
        sum_on_host(member);
    if (open) {
        expect_pending(request);
        *open = 1;
    }
    EXPECT_OK(convoy_wait(request));
    words_check(words, sums ? 21 : 10, sums ? 2 : 1);
}

static void hold_streams(convoy_member *member)
{
    for (size_t count = SMALL; count <= MEDIUM; count *= MEDIUM / SMALL) {
        for (enum gpu_kind kind = GPU_PLAIN; kind <= GPU_PINNED; kind++) {
            struct words words = words_allocate(my_rank(), kind, count);
            /* Loading kernels and allocating may wait for the whole GPU, so they come first. */
            pass_words(member, &words, 1);
            sum_words(member, &words);
            for (int variant = 0; variant < 4; variant++)
                hold_one_stream(member, &words, variant % 2, variant / 2);
        }
    }
}

static void comes_after_queued_work(void)
{
    run_members(2, hold_streams);
}

static void cancel_behind_gate(convoy_member *member)
{
    struct words words = words_allocate(0, GPU_PLAIN, SMALL);
    convoy_request *requests[3];
    sum_words(member, &words);
    gate *open = gate_close(&words, 4, 1);
    EXPECT_OK(convoy_send(member, 0, 1, &words.tensor, &requests[0]));
    EXPECT_OK(convoy_recv(member, 0, 2, &words.tensor, NULL, &requests[1]));
    EXPECT_OK(convoy_broadcast(convoy_world(member), &words.tensor, 0, &requests[2]));
    for (int i = 0; i < 3; i++) {
        EXPECT_OK(convoy_cancel(requests[i]));
        EXPECT_STATUS(convoy_wait(requests[i]), CONVOY_ERR_CANCELLED);
    }
    *open = 1;
    words_check(&words, 4, 1);
}

static void cancel_needs_no_stream(void)
{
    run_members(1, cancel_behind_gate);
}

static void free_and_allocate(convoy_member *member)
{
    for (uint64_t round = 0; round < 4; round++) {
        struct words words = words_allocate(0, GPU_PLAIN, round == 2 ? LARGE : MEDIUM);
        pass_words(member, &words, round);
        gpu_free(&words.memory);
    }
}

static void address_is_reused(void)
{
    run_members(2, free_and_allocate);
}

const rig_case stream_cases[] = {
    RIG_CASE(host_program_gets_no_context, RIG_SHM),
    RIG_CASE(only_the_tensors_device, RIG_SHM),
    RIG_CASE(allocated_before_init, RIG_SHM),
    RIG_CASE(comes_after_queued_work, RIG_SHM | RIG_TCP),
    RIG_CASE(cancel_needs_no_stream, RIG_SHM),
    RIG_CASE(address_is_reused, RIG_SHM),
    {0},
};
