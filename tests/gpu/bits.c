/* The GPU's reductions give the host's bits for any input: NaNs, subnormals and overflows too. */
#include "cases.h"

#include <string.h>

enum { MOST_BYTES = 1 << 17 };

static size_t byte_count;
static convoy_dtype first_dtype, last_dtype;

/* Ranks 0 and 1 make every pair of bytes, and wider elements are random. */
static void draw_input(unsigned char *bytes, convoy_dtype dtype)
{
    for (size_t i = 0; i < byte_count; i++)
        bytes[i] =
            (unsigned char)(convoy_dtype_size(dtype) == 1 && my_rank() < 2 ? i >> 8 * my_rank()
                                                                           : rig_random(256));
}

static void compare_all(convoy_member *member)
{
    static unsigned char input[MOST_BYTES], wanted[MOST_BYTES], found[MOST_BYTES];
    convoy_group *world = convoy_world(member);
    struct words words = words_allocate(my_rank(), GPU_PLAIN, byte_count / sizeof(uint64_t));
    for (convoy_dtype dtype = first_dtype; dtype <= last_dtype; dtype++) {
        int64_t count = (int64_t)(byte_count / convoy_dtype_size(dtype));
        convoy_tensor in = convoy_vector(input, dtype, count), out = in, gpu = in;
        out.data = wanted;
        gpu.data = words.memory.data;
        gpu.stream = words.memory.stream;
        draw_input(input, dtype);
        for (convoy_op op = CONVOY_SUM; op <= CONVOY_MAXLOC; op++) {
            convoy_status status = convoy_allreduce(world, &in, &out, op, NULL);
            EXPECT(status == CONVOY_OK ||
                   (status == CONVOY_ERR_ARGUMENT &&
                    op != (dtype < CONVOY_INT32_INT ? CONVOY_SUM : CONVOY_MINLOC)));
            gpu_upload(&words.memory, input);
            EXPECT_STATUS(convoy_allreduce(world, &gpu, &gpu, op, NULL), status);
            gpu_download(&words.memory, found);
            if (status == CONVOY_OK && memcmp(found, wanted, byte_count) != 0)
                rig_fail("op %d on %s gives other bits than on the host", op,
                         convoy_dtype_name(dtype));
        }
    }
}

static void compare(int ranks, size_t bytes, convoy_dtype first, convoy_dtype last)
{
    byte_count = bytes;
    first_dtype = first;
    last_dtype = last;
    run_members(ranks, compare_all);
}

static void same_bits_as_host(void)
{
    compare(2, MOST_BYTES, CONVOY_BOOL, CONVOY_FLOAT64_INT);
}

/* Above eight ranks, small floats and integer averages travel as partial results. */
static void same_bits_by_doubling(void)
{
    compare(9, 4000, CONVOY_INT8, CONVOY_BFLOAT16);
}

static void same_bits_round_a_ring(void)
{
    compare(9, 20008, CONVOY_INT8, CONVOY_BFLOAT16);
}

const rig_case bit_cases[] = {
    RIG_CASE(same_bits_as_host, RIG_SHM),
    RIG_CASE(same_bits_by_doubling, RIG_SHM),
    RIG_CASE(same_bits_round_a_ring, RIG_SHM),
    {0},
};
