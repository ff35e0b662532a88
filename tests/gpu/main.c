/* The GPU suite's entry point, and the small moves that its cases share. */
#include "cases.h"

#include <inttypes.h>
#include <stdlib.h>

bool on_standin(void)
{
    return dlsym(dlopen("libcuda.so.1", RTLD_NOW), "standin_calls");
}

void *standin_function(const char *name)
{
    void *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    EXPECT(function);
    return function;
}

long standin_count(const char *counter)
{
    return ((long (*)(void))standin_function(counter))();
}

long standin_calls_of(const char *function)
{
    return ((long (*)(const char *))standin_function("standin_calls"))(function);
}

void standin_plant(const char *function, int after_calls, int error)
{
    ((void (*)(const char *, int, int))standin_function("standin_fail"))(function, after_calls,
                                                                         error);
}

struct words words_allocate(int device, enum gpu_kind kind, size_t count)
{
    if (cuda.device_count == 0)
        gpu_start();
    struct words words = {
        .memory = gpu_allocate(device % cuda.device_count, kind, count * sizeof(uint64_t), false)};
    words.tensor = convoy_vector(words.memory.data, CONVOY_UINT64, (int64_t)count);
    words.tensor.stream = words.memory.stream;
    return words;
}

void words_fill(const struct words *words, uint64_t first, uint64_t step)
{
    uint64_t *pattern = malloc(words->memory.size);
    if (!pattern)
        rig_fail("out of memory");
    for (size_t i = 0; i < words->memory.size / sizeof *pattern; i++)
        pattern[i] = first + i * step;
    gpu_upload(&words->memory, pattern);
    free(pattern);
}

void words_check(const struct words *words, uint64_t first, uint64_t step)
{
    uint64_t *found = malloc(words->memory.size);
    if (!found)
        rig_fail("out of memory");
    gpu_download(&words->memory, found);
    for (size_t i = 0; i < words->memory.size / sizeof *found; i++)
        if (found[i] != first + i * step)
            rig_fail("wrong data: word %zu is %" PRIu64 ", not %" PRIu64, i, found[i],
                     first + i * step);
    free(found);
}

/* The words come from the GPU, since a copy from the host may wait for the stream. */
gate *gate_close(const struct words *words, uint64_t first, uint64_t step)
{
    int device = words->memory.device;
    struct words source = words_allocate(device, GPU_PLAIN, (size_t)words->tensor.shape[0]);
    gate *word = (gate *)gpu_allocate(device, GPU_PINNED, sizeof *word, true).data;
    *word = 0;
    words_fill(&source, first, step);
    words_check(&source, first, step);
    CUDA_OK(cuda_use(&cuda, device));
    CUDA_OK(cuda.StreamWaitValue32(words->memory.stream, (void *)word, 1, 0));
    gpu_upload(&words->memory, source.memory.data);
    return word;
}

void start_members(int count, rig_role *role)
{
    rig_shell(RIG_NO_HOST, "test -e /dev/nvidiactl || { mount -t tmpfs none /proc/driver && "
                           "mkdir /proc/driver/nvidia; }");
    if (rig_current_fabric == RIG_HOSTS) /* each has a /proc of its own */
        EXPECT(dlopen("libcuda.so.1", RTLD_NOW));
    rig_found(count, role);
}

void run_members(int count, rig_role *role)
{
    start_members(count, role);
    rig_finish();
}

void pass_words(convoy_member *member, const struct words *words, uint64_t pattern)
{
    if (my_rank() == 0) {
        words_fill(words, pattern, 1);
        EXPECT_OK(convoy_send(member, 1, 0, &words->tensor, NULL));
    } else {
        EXPECT_OK(convoy_recv(member, 0, 0, &words->tensor, NULL, NULL));
        words_check(words, pattern, 1);
    }
}

void sum_words(convoy_member *member, const struct words *words)
{
    convoy_group *world = convoy_world(member);
    uint64_t size = (uint64_t)convoy_size(world);
    words_fill(words, 3, 1);
    EXPECT_OK(convoy_allreduce(world, &words->tensor, &words->tensor, CONVOY_SUM, NULL));
    words_check(words, 3 * size, size);
}

void expect_pending(convoy_request *request)
{
    for (int i = 0; i < 10; i++) {
        bool done;
        EXPECT_OK(convoy_test(request, &done));
        EXPECT(!done);
        rig_sleep_ms(2);
    }
}

int main(int argc, char **argv)
{
    static const rig_case *const tables[] = {stream_cases, bit_cases,  loss_cases,   standin_cases,
                                             window_cases, nccl_cases, direct_cases, NULL};
    return rig_main(argc, argv, tables);
}
