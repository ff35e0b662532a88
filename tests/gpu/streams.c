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
        EXPECT(!on_standin() || standin_count("standin_mappings") <= 1); /* a window or its view */
    }
}

static void address_is_reused(void)
{
    run_members(2, free_and_allocate);
}

/* Such memory belongs to no GPU, and the default stream is that of the caller's. */
static void send_from_other_device(convoy_member *member)
{
    for (enum gpu_kind kind = GPU_MANAGED; kind <= GPU_PINNED; kind++) {
        struct words words = words_allocate(0, kind, SMALL);
        convoy_request *request;
        if (my_rank() == 1) {
            EXPECT_OK(convoy_recv(member, 0, 0, &words.tensor, NULL, NULL));
            words_check(&words, kind, 1);
            continue;
        }
        struct words warm = words_allocate(1, GPU_PLAIN, SMALL);
        EXPECT_OK(convoy_send(member, 0, 1, &warm.tensor, NULL));
        words.memory.device = warm.memory.device;
        words.memory.stream = words.tensor.stream = NULL;
        gate *open = gate_close(&words, kind, 1);
        CUDA_OK(cuda_use(&cuda, words.memory.device));
        EXPECT_OK(convoy_send(member, 1, 0, &words.tensor, &request));
        expect_pending(request);
        *open = 1;
        EXPECT_OK(convoy_wait(request));
        EXPECT_OK(convoy_recv(member, 0, 1, &warm.tensor, NULL, NULL));
    }
}

static void default_stream_is_the_callers(void)
{
    run_members(2, send_from_other_device);
}

/* The progress thread does all of the first sum, from mapping the windows on, and this one the
 * second. */
static void sum_while_capturing(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    struct words words = words_allocate(my_rank(), GPU_PLAIN, LARGE);
    convoy_request *request;
    void *stream, *graph;
    words_fill(&words, 3, 1);
    CUDA_OK(cuda_use(&cuda, words.memory.device));
    CUDA_OK(cuda.StreamCreate(&stream, CUDA_NON_BLOCKING));
    CUDA_OK(cuda.StreamBeginCapture(stream, 0));
    EXPECT_OK(convoy_allreduce(world, &words.tensor, &words.tensor, CONVOY_SUM, &request));
    if (my_rank() == 0)
        rig_await("summed", 1);
    EXPECT_OK(convoy_wait(request));
    rig_mark("summed");
    EXPECT_OK(convoy_allreduce(world, &words.tensor, &words.tensor, CONVOY_SUM, NULL));
    CUDA_OK(cuda.StreamEndCapture(stream, &graph));
    words_check(&words, 12, 4);
}

static void capture_is_not_spoilt(void)
{
    run_members(2, sum_while_capturing);
}

const rig_case stream_cases[] = {
    RIG_CASE(default_stream_is_the_callers, RIG_SHM),
    RIG_CASE(capture_is_not_spoilt, RIG_SHM),
    RIG_CASE(host_program_gets_no_context, RIG_SHM),
    RIG_CASE(only_the_tensors_device, RIG_SHM),
    RIG_CASE(allocated_before_init, RIG_SHM),
    RIG_CASE(comes_after_queued_work, RIG_SHM | RIG_TCP),
    RIG_CASE(cancel_needs_no_stream, RIG_SHM),
    RIG_CASE(address_is_reused, RIG_SHM),
    {0},
};
