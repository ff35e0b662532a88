/* A member is killed or frozen while GPU tensors move. The survivor must learn who, and get its
 * tensor back for good. */
#include "cases.h"

static int victim;
static bool sums;
static enum gpu_kind kind;

static convoy_status move_once(convoy_member *member, const struct words *words, uint64_t round)
{
    const convoy_tensor *tensor = &words->tensor;
    words_fill(words, sums || my_rank() == 0 ? round : 0, 1);
    convoy_status status =
        sums             ? convoy_allreduce(convoy_world(member), tensor, tensor, CONVOY_MAX, NULL)
        : my_rank() == 0 ? convoy_send(member, 1, 0, tensor, NULL)
                         : convoy_recv(member, 0, 0, tensor, NULL, NULL);
    if (status == CONVOY_OK)
        words_check(words, round, 1);
    return status;
}

static void move_until_lost(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), kind, LARGE);
    convoy_status status;
    while ((status = move_once(member, &words, rig_self->progress)) == CONVOY_OK)
        rig_self->progress++;
    EXPECT_LOSS(status, rig_at(1 - my_rank()));

    /* A victim that thaws must not take this for what was sent, nor write over it. */
    words_fill(&words, 0, 0);
    words_check(&words, 0, 0);
    rig_mark("noticed");
    rig_await("over", 1);
    EXPECT_OK(rig_leave());
    words_check(&words, 0, 0);
}

static void start_moving(void)
{
    kind = rig_random(2) ? GPU_PLAIN : GPU_POOLED;
    start_members(2, move_until_lost);
    WAIT_UNTIL(rig_at(0)->progress >= 2);
    rig_sleep_us(rig_random(20000));
}

static void kill_victim(void)
{
    start_moving();
    rig_kill(rig_at(victim));
    rig_await("noticed", 1);
    rig_mark("over");
    rig_finish();
}

static void sender_killed(void)
{
    kill_victim();
}

static void receiver_killed(void)
{
    victim = 1;
    kill_victim();
}

static void killed_in_allreduce(void)
{
    sums = true;
    kill_victim();
}

/* The receiver is frozen once it has asked for the tensor, and wakes after the sender has moved on.
 */
static void send_to_frozen(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), GPU_PLAIN, MEDIUM);
    convoy_request *request;
    pass_words(member, &words, 1);
    if (my_rank() == 1) {
        rig_await("offered", 1);
        EXPECT_OK(convoy_recv(member, 0, 0, &words.tensor, NULL, &request));
        expect_pending(request);
        rig_mark("pulled");
        EXPECT_STATUS(convoy_wait(request), CONVOY_ERR_PEER_LOST);
        return;
    }
    gate *open = gate_close(&words, 2, 1);
    EXPECT_OK(convoy_send(member, 1, 0, &words.tensor, &request));
    rig_mark("offered");
    rig_await("frozen", 1);
    *open = 1;
    EXPECT_LOSS(convoy_wait(request), rig_at(1));
    words_fill(&words, 0, 0);
    words_check(&words, 0, 0);
    rig_mark("scribbled");
    WAIT_UNTIL(rig_at(1)->ended);
}

static void abandoned_send_is_no_message(void)
{
    rig_notice_silence();
    start_members(2, send_to_frozen);
    rig_await("pulled", 1);
    rig_freeze(rig_at(1));
    rig_mark("frozen");
    rig_await("scribbled", 1);
    rig_thaw(rig_at(1));
    rig_finish();
}

/* ---- In the middle of a kernel ---- */

static int ranks;

static void stop_in_kernel(void)
{
    rig_mark("in a kernel");
    rig_await("go on", 1);
}

static void interrupt_kernel(int after_launches)
{
    ((void (*)(int, void (*)(void)))standin_function("standin_interrupt_kernel"))(after_launches,
                                                                                  stop_in_kernel);
}

/* The victim's kernel reads the others' windows, while theirs read its. */
static void sum_until_lost(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    struct words words = words_allocate(my_rank(), GPU_EXPANDABLE, LARGE);
    convoy_verdict verdict;
    sum_words(member, &words);
    long mappings = standin_count("standin_mappings");
    if (my_rank() == victim)
        interrupt_kernel(0);
    EXPECT_LOSS(convoy_allreduce(world, &words.tensor, &words.tensor, CONVOY_SUM, NULL),
                rig_at(victim));
    EXPECT_EQUAL(standin_count("standin_pending"), 0);
    EXPECT_OK(convoy_commit(world, false, &verdict));
    sum_words(member, &words);
    if (rig_self->host == rig_at(victim)->host)
        WAIT_UNTIL(standin_count("standin_mappings") == mappings - 1);
    EXPECT_OK(convoy_barrier(world, NULL));
}

static void standin_killed_in_a_kernel(void)
{
    rig_host_count = 2;
    victim = (int)rig_random(ranks = 8);
    start_members(ranks, sum_until_lost);
    rig_await("in a kernel", 1);
    rig_kill(rig_at(victim));
    rig_finish();
}

/* Rank 1 freezes while its kernel reads rank 0's window. Rank 0 gives it up, and fills the same
 * slots for rank 2. When the kernel goes on, it ends well, with half of each. */
static void read_while_frozen(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), GPU_PLAIN, (size_t)2 * MEDIUM);
    convoy_tensor tensor = words.tensor;
    convoy_group *pair;
    EXPECT_OK(convoy_group_split(convoy_world(member), NULL, my_rank() / 2, 0, &pair));
    tensor.shape[0] = MEDIUM;
    tensor.strides[0] = 2; /* so that it takes a kernel */
    for (uint64_t round = 0; round < 2 && my_rank() < 2; round++) {
        words_fill(&words, round, 1);
        if (round == 1 && my_rank() == 1)
            interrupt_kernel(0);
        convoy_status status = sums             ? convoy_broadcast(pair, &tensor, 0, NULL)
                               : my_rank() == 0 ? convoy_send(member, 1, 0, &tensor, NULL)
                                                : convoy_recv(member, 0, 0, &tensor, NULL, NULL);
        EXPECT_STATUS(status, round == 0 ? CONVOY_OK : CONVOY_ERR_PEER_LOST);
        if (round == 0) /* after which the ranks vote */
            EXPECT_OK(convoy_barrier(pair, NULL));
    }
    words_fill(&words, 9, 9);
    if (my_rank() != 1)
        EXPECT_OK(my_rank() == 0 ? convoy_send(member, 2, 0, &words.tensor, NULL)
                                 : convoy_recv(member, 0, 0, &words.tensor, NULL, NULL));
    rig_mark("overwritten");
    WAIT_UNTIL(my_rank() == 1 || rig_at(1)->ended);
}

static void standin_revoked_message_is_none(void)
{
    rig_notice_silence();
    start_members(3, read_while_frozen);
    rig_await("in a kernel", 1);
    rig_freeze(rig_at(1));
    rig_await("overwritten", 2);
    rig_mark("go on");
    rig_thaw(rig_at(1));
    rig_finish();
}

static void standin_revoked_piece_is_no_result(void)
{
    sums = true;
    standin_revoked_message_is_none();
}

/* The receive has taken tickets that it will never return. */
static void quit_while_fetching(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), GPU_PLAIN, LARGE);
    convoy_group *pair;
    convoy_request *request;
    EXPECT_OK(convoy_group_split(convoy_world(member), NULL, 0, my_rank(), &pair));
    pass_words(member, &words, 1);
    if (my_rank() == 0) {
        gate *open = gate_close(&words, 2, 1);
        EXPECT_OK(convoy_group_send(pair, 1, 0, &words.tensor, &request));
        rig_mark("offered");
        rig_await("quit", 1);
        *open = 1;
        EXPECT_LOSS(convoy_wait(request), rig_at(1));
    } else {
        rig_await("offered", 1);
        EXPECT_OK(convoy_group_recv(pair, 0, 0, &words.tensor, NULL, &request));
        expect_pending(request);
        convoy_group_free(pair);
        EXPECT_STATUS(convoy_wait(request), CONVOY_ERR_CANCELLED);
        rig_mark("quit");
    }
    pass_words(member, &words, 3);
}

static void receiver_gives_up_its_group(void)
{
    run_members(2, quit_while_fetching);
}

const rig_case loss_cases[] = {
    RIG_CASE(standin_killed_in_a_kernel, RIG_SHM | RIG_HOSTS),
    RIG_CASE(standin_revoked_message_is_none, RIG_SHM),
    RIG_CASE(standin_revoked_piece_is_no_result, RIG_SHM),
    RIG_CASE(receiver_gives_up_its_group, RIG_SHM),
    RIG_CASE(sender_killed, RIG_SHM | RIG_TCP),
    RIG_CASE(receiver_killed, RIG_SHM | RIG_TCP),
    RIG_CASE(killed_in_allreduce, RIG_SHM),
    RIG_CASE(abandoned_send_is_no_message, RIG_SHM),
    {0},
};
