/* GPU memory that goes to UCX as it is, and the ways back to pinned memory. */
#include "cases.h"

#include "support/log.h"
#include "support/rdma.h"

#include <stdlib.h>

/* In words: more parcels than a message has under way, the last of them short. */
enum { MANY_PARCELS = 1300001 };

/* The sockets get room for all parcels, since UCX cannot close a TCP endpoint while one is full. */
void use_rdma(void)
{
    use_rdma_or("tcp,cuda_copy");
    if (rig_current_fabric != RIG_RDMA)
        rig_shell(RIG_NO_HOST, "echo 4096 33554432 33554432 >/proc/sys/net/ipv4/tcp_wmem");
}

void expect_way(convoy_member *member, const char *phrase)
{
    convoy_path_info info;
    EXPECT_OK(convoy_path_report(member, (convoy_id)(1 - my_rank()), &info));
    EXPECT_PHRASES(info.path, "rdma");
    EXPECT_PHRASES(info.gpu, phrase);
}

static void run_pair(rig_role *role)
{
    use_rdma();
    run_members(2, role);
}

static void meet(convoy_member *member)
{
    EXPECT_OK(convoy_barrier(convoy_world(member), NULL));
}

static void swap_words(convoy_member *member, const struct words *out, const struct words *in,
                       uint64_t pattern)
{
    convoy_id other = (convoy_id)(1 - my_rank());
    convoy_request *request;
    words_fill(out, pattern + (uint64_t)my_rank(), 3);
    EXPECT_OK(convoy_recv(member, other, 0, &in->tensor, NULL, &request));
    EXPECT_OK(convoy_send(member, other, 0, &out->tensor, NULL));
    EXPECT_OK(convoy_wait(request));
    words_check(in, pattern + other, 3);
}

static void carry_both_ways(convoy_member *member)
{
    struct words out = words_allocate(my_rank(), GPU_PLAIN, MANY_PARCELS);
    struct words in = words_allocate(my_rank(), GPU_POOLED, MANY_PARCELS);
    struct words elsewhere = words_allocate(my_rank() + 2, GPU_MANAGED, MEDIUM);
    keep_log();
    expect_way(member, "if a probe passes");
    meet(member);
    swap_words(member, &out, &in, 10);
    expect_way(member, WAY_DIRECT);
    pass_words(member, &elsewhere, 20);
    swap_words(member, &out, &in, 30);
    meet(member);
    expect_warnings(0);
}

static void direct_carries_both_ways(void)
{
    run_pair(carry_both_ways);
}

static void stay_off_the_host(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), GPU_PLAIN, MANY_PARCELS);
    pass_words(member, &words, 1);
    long after_first = setup_calls();
    for (uint64_t round = 2; round < 5; round++)
        pass_words(member, &words, round);
    EXPECT_EQUAL(setup_calls(), after_first);
    EXPECT_EQUAL(calls("cuMemHostAlloc"), 1); /* for the probe */
}

static void standin_direct_steady_state(void)
{
    run_pair(stay_off_the_host);
}

static void pair_host_with_gpu(convoy_member *member)
{
    if (my_rank() == 0) {
        struct words words = words_allocate(0, GPU_PLAIN, MEDIUM);
        pass_words(member, &words, 7);
        words_fill(&words, 0, 0);
        EXPECT_OK(convoy_recv(member, 1, 0, &words.tensor, NULL, NULL));
        words_check(&words, 7, 1);
    } else {
        static uint64_t words[MEDIUM];
        convoy_tensor tensor = convoy_vector(words, CONVOY_UINT64, MEDIUM);
        EXPECT_OK(convoy_recv(member, 0, 0, &tensor, NULL, NULL));
        EXPECT_OK(convoy_send(member, 0, 0, &tensor, NULL));
        EXPECT(!dlopen("libconvoy-cuda.so.0", RTLD_LAZY | RTLD_NOLOAD));
        gpu_start();
        EXPECT_EQUAL(contexts(), 0);
    }
    expect_way(member, "if a probe passes");
    meet(member);
}

static void direct_leaves_a_host_peer_alone(void)
{
    run_pair(pair_host_with_gpu);
}

/* Every other word, so that each parcel takes a kernel, which UCX never launches. */
static void withdraw_midway(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), GPU_PLAIN, MANY_PARCELS);
    struct words wide = words_allocate(my_rank(), GPU_PLAIN, (size_t)2 * MANY_PARCELS);
    wide.tensor.shape[0] = MANY_PARCELS;
    wide.tensor.strides[0] = 2;
    for (uint64_t round = 0; round < 3; round++) {
        if (my_rank() == 0) {
            plant("cuLaunchKernel", 8 + (int)round % 2, ERROR_LAUNCH_FAILED);
            EXPECT_STATUS(convoy_send(member, 1, 0, &wide.tensor, NULL), CONVOY_ERR_DEVICE);
        }
        pass_words(member, &words, round);
    }
    expect_way(member, WAY_DIRECT);
    meet(member);
}

static void standin_direct_outlives_a_withdrawal(void)
{
    run_pair(withdraw_midway);
}

/* Parcels that were announced before the sender knew must still be received, or it would stall. */
static void quit_group_midway(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), GPU_PLAIN, MANY_PARCELS);
    pass_words(member, &words, 1);
    for (uint64_t round = 2; round < 10; round++) {
        convoy_group *group;
        convoy_request *request;
        EXPECT_OK(convoy_group_split(convoy_world(member), NULL, 0, 0, &group));
        if (my_rank() == 0) {
            EXPECT_OK(convoy_group_send(group, 1, 0, &words.tensor, &request));
            meet(member);
            convoy_status status = convoy_wait(request);
            EXPECT(status == CONVOY_OK || status == CONVOY_ERR_PEER_LOST);
            convoy_group_free(group);
        } else {
            meet(member);
            EXPECT_OK(convoy_group_recv(group, 0, 0, &words.tensor, NULL, &request));
            rig_sleep_us(round % 2 ? rig_random(5000) : 0);
            convoy_group_free(group);
            convoy_status status = convoy_wait(request);
            EXPECT(status == CONVOY_OK || status == CONVOY_ERR_CANCELLED);
        }
        pass_words(member, &words, round);
    }
    expect_way(member, WAY_DIRECT);
    meet(member);
}

static void direct_outlives_a_group(void)
{
    run_pair(quit_group_midway);
}

/* ---- Falling back ---- */

static void (*sabotage)(void);
static const char *cause;

static void fall_back(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), GPU_PLAIN, MANY_PARCELS);
    words_fill(&words, 1, my_rank() == 0);
    keep_log();
    meet(member);
    sabotage();
    rig_mark("sabotaged");
    rig_await("sabotaged", 2);
    EXPECT_OK(my_rank() == 0 ? convoy_send(member, 1, 0, &words.tensor, NULL)
                             : convoy_recv(member, 0, 0, &words.tensor, NULL, NULL));
    words_check(&words, 1, 1);
    pass_words(member, &words, 2);
    WAIT_UNTIL(count_warnings() > 0);
    expect_way(member, "since UCX failed");
    EXPECT_PHRASES(expect_warnings(1), "go through host memory", cause);
    meet(member);
}

static void expect_fallback(void (*how)(void), const char *phrase)
{
    sabotage = how;
    cause = phrase;
    run_pair(fall_back);
}

static void hide_cuda_from_ucx(void)
{
    if (my_rank() == 1)
        setenv("UCX_TLS", "tcp", true);
}

static void direct_needs_cuda_in_ucx(void)
{
    expect_fallback(hide_cuda_from_ucx, "UCX has loaded no CUDA transport");
}

static void drop_new_connections(void)
{
    if (my_rank() == 1)
        rig_shell(RIG_NO_HOST, "nft 'add table ip t; add chain ip t c { type filter hook input "
                               "priority 0; }; add rule ip t c tcp flags == syn drop'");
}

static void direct_probe_is_lost(void)
{
    rig_set("peer_timeout", "6s");
    expect_fallback(drop_new_connections, "frames arrive, but GPU memory does not");
}

static void skip_first_copy(void)
{
    if (my_rank() == 0)
        plant("cuMemcpyAsync", 0, DO_NOTHING);
}

static void standin_direct_probe_is_damaged(void)
{
    expect_fallback(skip_first_copy, "a probe arrived damaged");
}

static int starved;

/* An allocation holds two parcels, so this is the fifth of the message. */
static void refuse_third_allocation(void)
{
    if (my_rank() == starved)
        plant("cuMemAlloc_v2", 2, ERROR_OUT_OF_MEMORY);
}

static void standin_direct_sender_fails_midway(void)
{
    expect_fallback(refuse_third_allocation, "CUDA_ERROR_OUT_OF_MEMORY");
}

static void standin_direct_receiver_fails_midway(void)
{
    starved = 1;
    expect_fallback(refuse_third_allocation, "CUDA_ERROR_OUT_OF_MEMORY");
}

static void stage_quietly(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), GPU_PLAIN, MEDIUM);
    keep_log();
    pass_words(member, &words, 1);
    expect_way(member, "since this UCX has no CUDA support");
    meet(member);
    expect_warnings(0);
}

/* The one case for a UCX that was built without CUDA. */
static void direct_is_not_built(void)
{
    run_pair(stage_quietly);
}

const rig_case direct_cases[] = {
    RIG_CASE(direct_carries_both_ways, RIG_TCP | RIG_RDMA),
    RIG_CASE(standin_direct_steady_state, RIG_TCP),
    RIG_CASE(direct_leaves_a_host_peer_alone, RIG_TCP),
    RIG_CASE(standin_direct_outlives_a_withdrawal, RIG_TCP),
    RIG_CASE(direct_outlives_a_group, RIG_TCP),
    RIG_CASE(direct_needs_cuda_in_ucx, RIG_TCP),
    RIG_CASE(direct_probe_is_lost, RIG_TCP),
    RIG_CASE(standin_direct_probe_is_damaged, RIG_TCP),
    RIG_CASE(standin_direct_sender_fails_midway, RIG_TCP),
    RIG_CASE(standin_direct_receiver_fails_midway, RIG_TCP | RIG_RDMA),
    RIG_CASE(direct_is_not_built, RIG_TCP),
    {0},
};
