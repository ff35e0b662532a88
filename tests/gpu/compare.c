/* Runs every collective on the host and on the GPU, and compares the bytes. */
#include "cases.h"

#include <stdlib.h>
#include <string.h>

enum call {
    ALLREDUCE,
    LIST,
    REDUCE,
    BROADCAST,
    ALLGATHER,
    REDUCE_SCATTER,
    GATHER,
    SCATTER,
    ALLTOALL,
    CALLS
};

_Static_assert((int)CALLS == COMPARED_CALLS, "cases count them");

static void draw(char *to, size_t count, struct comparison how)
{
    for (size_t i = 0; i < count; i++) {
        float number =
            how.is_inexact ? (float)rig_random(1 << 24) / 3e6F - 2 : (float)rig_random(8);
        if (how.dtype == CONVOY_FLOAT64)
            memcpy(to + 8 * i, &(double){number / (how.is_inexact ? 3.0 : 1)}, 8);
        else if (how.dtype == CONVOY_FLOAT32)
            memcpy(to + 4 * i, &number, 4);
        else
            memcpy(to + 2 * i, (char *)&number + 2, 2);
    }
}

static convoy_tensor slice(convoy_tensor whole, int64_t first, int64_t count)
{
    whole.data =
        (char *)whole.data + first * whole.strides[0] * (int64_t)convoy_dtype_size(whole.dtype);
    whole.shape[0] = count;
    return whole;
}

static convoy_status make(convoy_group *group, enum call call, convoy_tensor in, convoy_tensor out)
{
    int root = convoy_size(group) - 1;
    int64_t count = in.shape[0], part = count / convoy_size(group);
    convoy_tensor in_part = slice(in, 0, part), out_part = slice(out, 0, part);
    const convoy_tensor ins[] = {slice(in, 0, 5), slice(in, 5, 7), slice(in, 12, count - 12)};
    const convoy_tensor outs[] = {slice(out, 0, 5), slice(out, 5, 7), slice(out, 12, count - 12)};
    switch (call) {
    case ALLREDUCE:
        return convoy_allreduce(group, &in, &out, CONVOY_SUM, NULL);
    case LIST:
        return convoy_allreduce_list(group, ins, outs, 3, CONVOY_AVG, NULL);
    case REDUCE:
        return convoy_reduce(group, &in, &out, CONVOY_MAX, root, NULL);
    case BROADCAST:
        return convoy_broadcast(group, convoy_rank(group) == root ? &in : &out, root, NULL);
    case ALLGATHER:
        return convoy_allgather(group, &in_part, &out, NULL, NULL);
    case REDUCE_SCATTER:
        return convoy_reduce_scatter(group, &in, &out_part, NULL, CONVOY_SUM, NULL);
    case GATHER:
        return convoy_gather(group, &in_part, &out, NULL, root, NULL);
    case SCATTER:
        return convoy_scatter(group, &in, &out_part, NULL, root, NULL);
    default:
        return convoy_alltoall(group, &in, NULL, &out, NULL, NULL);
    }
}

void compare_collectives(convoy_member *member, struct comparison how)
{
    convoy_group *world = convoy_world(member);
    size_t width = convoy_dtype_size(how.dtype), ranks = (size_t)convoy_size(world);
    size_t count = (how.bytes / width / ranks + 3) * ranks, stride = how.is_strided ? 2 : 1;
    size_t words = (count * stride * width + 7) / 8, size = words * 8;
    char *input = calloc(size, 1), *wanted = calloc(size, 1), *found = malloc(size);
    EXPECT(input && wanted && found);
    struct words from = words_allocate(my_rank(), GPU_PLAIN, words);
    struct words to = words_allocate(my_rank(), GPU_EXPANDABLE, words);
    convoy_tensor tensors[4];
    void *const places[] = {input, wanted, from.memory.data, to.memory.data};
    for (int i = 0; i < 4; i++) {
        tensors[i] = convoy_vector(places[i], how.dtype, (int64_t)count);
        tensors[i].strides[0] = (int64_t)stride;
        tensors[i].stream = i < 2 ? NULL : from.memory.stream;
    }
    draw(input, count * stride, how);
    gpu_upload(&from.memory, input);
    gpu_upload(&to.memory, wanted);
    convoy_tensor zero = slice(tensors[3], 0, 1); /* after this the ranks vote */
    EXPECT_OK(convoy_allreduce(world, &zero, &zero, CONVOY_SUM, NULL));
    for (enum call call = 0; call < CALLS; call++) {
        EXPECT_OK(make(world, call, tensors[0], tensors[1]));
        EXPECT_OK(make(world, call, tensors[2], tensors[3]));
        gpu_download(&to.memory, found);
        if (memcmp(found, wanted, size) != 0)
            rig_fail("call %d of %s gives other bits than on the host", call,
                     convoy_dtype_name(how.dtype));
    }
    free(input);
    free(wanted);
    free(found);
}
