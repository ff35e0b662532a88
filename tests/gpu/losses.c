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
    struct words words = words_allocate(my_rank(), kind, sums ? MEDIUM : LARGE);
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

const rig_case loss_cases[] = {
    RIG_CASE(sender_killed, RIG_SHM | RIG_TCP),
    RIG_CASE(receiver_killed, RIG_SHM | RIG_TCP),
    RIG_CASE(killed_in_allreduce, RIG_SHM),
    RIG_CASE(abandoned_send_is_no_message, RIG_SHM),
    {0},
};
