/* Device windows: what passes through them, what stands in for them, and who may die meanwhile. */
#include "cases.h"

#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)

static int ranks;
static size_t bytes;
static enum gpu_kind kind;

static struct words allocate(size_t size)
{
    return words_allocate(my_rank(), kind, size / sizeof(uint64_t));
}

/* All payload that a link carries has come by these. A real driver does not count them. */
static size_t count_host_bytes(void)
{
    return on_standin() ? (size_t)standin_count("standin_host_bytes") : 0;
}

/* Returns the bytes that the sum itself has moved through host memory. */
static size_t sum_counting(convoy_member *member, const struct words *words)
{
    convoy_group *world = convoy_world(member);
    uint64_t size = (uint64_t)convoy_size(world);
    words_fill(words, 3, 1);
    words_check(words, 3, 1);
    size_t before = count_host_bytes();
    EXPECT_OK(convoy_allreduce(world, &words->tensor, &words->tensor, CONVOY_SUM, NULL));
    size_t moved = count_host_bytes() - before;
    words_check(words, 3 * size, size);
    return moved;
}

/* Each window's name is written or read once. */
static size_t names_of(size_t windows)
{
    return windows * sizeof(uint64_t);
}

static void expect_way(convoy_member *member, const char *way)
{
    convoy_path_info info;
    EXPECT_OK(convoy_path_report(member, my_rank() == 0, &info));
    if (!strstr(info.gpu, way))
        rig_fail("GPU tensors go %s", info.gpu);
    EXPECT_OK(convoy_barrier(convoy_world(member), NULL));
}

static void sum_on_one_host(convoy_member *member)
{
    static const size_t sizes[] = {5 * MIB, 8, 40000, MIB + 8};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        kind = (enum gpu_kind)(i % (GPU_EXPANDABLE + 1));
        struct words words = allocate(sizes[i]);
        EXPECT(sum_counting(member, &words) <= names_of(i == 0 ? 8 : 0));
    }
    expect_way(member, "through device windows");
}

static void allreduce_stays_on_the_gpus(void)
{
    run_members(2, sum_on_one_host);
}

static void standin_allreduce_stays_on_eight_gpus(void)
{
    run_members(8, sum_on_one_host);
}

/* Its shard leaves once and comes back once. Half goes as sums to be, and half as results. */
static void sum_on_two_hosts(convoy_member *member)
{
    struct words words = allocate(8 * MIB);
    size_t shard = 8 * MIB / 4;
    EXPECT_EQUAL(sum_counting(member, &words), 2 * shard + names_of(4));
}

static void standin_only_a_shard_leaves(void)
{
    rig_host_count = 2;
    run_members(8, sum_on_two_hosts);
}

/* The ranks of a small collective know of no GPUs but their own, until it has told them. */
static void learn_of_gpus(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    struct words words = allocate(MIB / 4);
    uint64_t number;
    convoy_tensor host = convoy_vector(&number, CONVOY_UINT64, 1), first = words.tensor;
    first.shape[0] = 1;
    for (int round = 0; round < 12; round++) {
        int root = round % ranks, alone = round / ranks % ranks;
        for (int call = 0; call < 4; call++) {
            bool on_gpu = call == 1 && my_rank() == alone;
            number = my_rank() == root ? 7 : 0;
            words_fill(&words, number, 0);
            EXPECT_OK(convoy_broadcast(world, on_gpu ? &first : &host, root, NULL));
            EXPECT(on_gpu || number == 7);
        }
        EXPECT(sum_counting(member, &words) <= names_of(3));
        convoy_verdict verdict;
        EXPECT_OK(convoy_commit(world, false, &verdict));
    }
}

static void hosts_and_gpus_take_turns(void)
{
    run_members(ranks = 3, learn_of_gpus);
}

static void pass_messages(convoy_member *member)
{
    for (kind = GPU_PLAIN; kind <= GPU_MANAGED; kind++) {
        struct words words = allocate(kind == GPU_PLAIN ? 150 * MIB : 3 * MIB + 8);
        if (my_rank() == 0) {
            words_fill(&words, kind, 1);
            words_check(&words, kind, 1);
        }
        size_t before = count_host_bytes();
        EXPECT_OK(my_rank() == 0 ? convoy_send(member, 1, 0, &words.tensor, NULL)
                                 : convoy_recv(member, 0, 0, &words.tensor, NULL, NULL));
        EXPECT(count_host_bytes() - before <= names_of(1));
        words_check(&words, kind, 1);
    }
}

static void messages_stay_on_the_gpus(void)
{
    run_members(2, pass_messages);
}

/* ---- The same bits ---- */

static void compare_with_host(convoy_member *member)
{
    compare_collectives(member, (struct comparison){CONVOY_FLOAT32, bytes, .is_inexact = true});
    compare_collectives(member,
                        (struct comparison){CONVOY_BFLOAT16, bytes / 4, .is_inexact = true});
    compare_collectives(member,
                        (struct comparison){CONVOY_FLOAT64, bytes / 2, true, .is_strided = true});
}

static void compare(int count, int hosts, size_t size)
{
    rig_host_count = hosts;
    bytes = size;
    run_members(count, compare_with_host);
}

static void pieces_give_the_hosts_bits(void)
{
    compare(3, 3, 7 * MIB);
}

static void standin_pieces_sum_as_a_ring_does(void)
{
    compare(6, 1, 3 * MIB);
}

static void standin_pieces_go_round_many_ranks(void)
{
    compare(10, 1, MIB);
}

static void standin_pieces_go_in_layers(void)
{
    compare(6, 3, 3 * MIB);
}

static void standin_pieces_go_in_uneven_layers(void)
{
    compare(5, 2, 3 * MIB);
}

/* ---- Without windows ---- */

static const char *obstacle;

static void go_through_host(convoy_member *member)
{
    struct words words = allocate(5 * MIB);
    if (!getenv("STANDIN_PEERS") && my_rank() == 0)
        standin_plant("cuMemCreate", 0, ERROR_OUT_OF_MEMORY);
    pass_words(member, &words, 9);
    EXPECT(sum_counting(member, &words) >= 5 * MIB);
    expect_way(member, my_rank() == 0 ? obstacle : "");
}

static void standin_full_gpu_is_no_failure(void)
{
    obstacle = "allocate a window: CUDA_ERROR_OUT_OF_MEMORY";
    run_members(2, go_through_host);
}

static void standin_no_peer_access(void)
{
    obstacle = "GPU 0 cannot read the window of member 1: CUDA_ERROR_INVALID_DEVICE";
    setenv("STANDIN_PEERS", "none", 1);
    run_members(2, go_through_host);
}

static void standin_peer_access_that_lies(void)
{
    obstacle = "peer access gives wrong bytes";
    setenv("STANDIN_PEERS", "garbage", 1);
    run_members(2, go_through_host);
}

/* Three groups want more slots than a window has, while the last rank's streams hold them up. */
static void crowd_the_window(convoy_member *member)
{
    enum { GROUPS = 3 };
    convoy_group *groups[GROUPS];
    convoy_request *requests[GROUPS];
    struct words words[GROUPS];
    for (int i = 0; i < GROUPS; i++) {
        EXPECT_OK(convoy_group_split(convoy_world(member), NULL, 0, my_rank(), &groups[i]));
        words[i] = allocate(70 * MIB);
    }
    for (int i = 0; i < GROUPS && my_rank() == 0; i++)
        words_fill(&words[i], (uint64_t)i, 1);
    gate *open = my_rank() == 1 ? gate_close(&words[0], 0, 0) : NULL;
    for (int i = 0; i < GROUPS; i++)
        EXPECT_OK(convoy_broadcast(groups[i], &words[i].tensor, 0, &requests[i]));
    if (open) {
        rig_await("crowded", 1);
        *open = 1;
    } else {
        WAIT_UNTIL(standin_calls_of("cuMemHostAlloc") > 0);
        rig_mark("crowded");
    }
    for (int i = 0; i < GROUPS; i++) {
        EXPECT_OK(convoy_wait(requests[i]));
        words_check(&words[i], (uint64_t)i, 1);
    }
}

static void standin_full_window_is_no_wait(void)
{
    run_members(2, crowd_the_window);
}

const rig_case window_cases[] = {
    RIG_CASE(allreduce_stays_on_the_gpus, RIG_SHM),
    RIG_CASE(standin_allreduce_stays_on_eight_gpus, RIG_SHM),
    RIG_CASE(standin_only_a_shard_leaves, RIG_HOSTS),
    RIG_CASE(hosts_and_gpus_take_turns, RIG_SHM),
    RIG_CASE(messages_stay_on_the_gpus, RIG_SHM),
    RIG_CASE(pieces_give_the_hosts_bits, RIG_ALL),
    RIG_CASE(standin_pieces_sum_as_a_ring_does, RIG_SHM),
    RIG_CASE(standin_pieces_go_round_many_ranks, RIG_SHM),
    RIG_CASE(standin_pieces_go_in_layers, RIG_HOSTS),
    RIG_CASE(standin_pieces_go_in_uneven_layers, RIG_HOSTS),
    RIG_CASE(standin_full_gpu_is_no_failure, RIG_SHM),
    RIG_CASE(standin_no_peer_access, RIG_SHM),
    RIG_CASE(standin_peer_access_that_lies, RIG_SHM),
    RIG_CASE(standin_full_window_is_no_wait, RIG_SHM),
    {0},
};
