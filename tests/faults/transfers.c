/* One end of a stream of messages is killed or frozen. The other end must learn who, get its buffer
 * back, and all the while keep talking to a bystander. */
#include "faults.h"

#include <pthread.h>

enum { ECHO_TAG = 1, STREAM_TAG = 2, SCRIBBLE = 1 << 30 };
enum { HUGE = 4 * LARGE }; /* more than any path buffers, so a freeze stops it half way */

static rig_process *sender, *receiver, *partner, *bystander;
static size_t length;
static uint64_t *inbox; /* the receiver's buffer, shared so that the director can watch it fill */
static uint64_t outbox[HUGE];

/* ---- Beside the stream ---- */

static size_t echo_length(uint64_t round)
{
    return round % 4 == 0 ? LARGE / 16 : SMALL;
}

/* Runs on a second thread of the victim's partner. */
static void *call_bystander(void *member)
{
    static uint64_t words[LARGE / 16];
    for (uint64_t round = 0;; round++) {
        convoy_tensor tensor = words_tensor(words, echo_length(round));
        bool last = rig_marks("done") > 0;
        pattern_fill(words, echo_length(round), round);
        EXPECT_OK(
            convoy_send_message(member, bystander->id, ECHO_TAG, &tensor, !last, NULL, 0, NULL));
        if (last)
            return NULL;
        pattern_fill(words, echo_length(round), SCRIBBLE);
        EXPECT_OK(convoy_recv(member, bystander->id, ECHO_TAG, &tensor, NULL, NULL));
        pattern_check(words, echo_length(round), round);
        rig_sleep_ms(2);
    }
}

static void echo(convoy_member *member)
{
    for (;; rig_self->progress++) {
        convoy_message *message;
        EXPECT_OK(convoy_probe(member, partner->id, ECHO_TAG, -1, &message));
        if (convoy_message_count(message) == 0) {
            convoy_message_discard(message);
            return;
        }
        convoy_tensor tensor = convoy_message_tensor(message, 0);
        tensor.data = outbox;
        EXPECT_OK(convoy_message_recv(message, &tensor, 1, NULL));
        EXPECT_OK(convoy_send(member, partner->id, ECHO_TAG, &tensor, NULL));
    }
}

static void await_echoes(void)
{
    uint64_t target = bystander->progress + 12;
    WAIT_UNTIL(bystander->progress >= target);
}

/* ---- The stream ---- */

static convoy_status stream(convoy_member *member, uint64_t *words)
{
    convoy_tensor tensor = words_tensor(words, length);
    for (uint64_t number = 0;; rig_self->progress = ++number) {
        convoy_status status;
        if (rig_self == sender) {
            pattern_fill(words, length, number);
            RIG_DOING("convoy_send");
            status = convoy_send(member, receiver->id, STREAM_TAG, &tensor, NULL);
        } else {
            RIG_DOING("convoy_recv");
            status = convoy_recv(member, sender->id, STREAM_TAG, &tensor, NULL, NULL);
            if (status == CONVOY_OK)
                pattern_check(words, length, number);
        }
        if (status != CONVOY_OK)
            return status;
    }
}

static void play(convoy_member *member)
{
    rig_await("all inside", 1);
    if (rig_self == bystander) {
        echo(member);
        expect_event(member, CONVOY_EVENT_LOST, victim);
        rig_mark("bystander knows");
        return;
    }

    uint64_t *words = rig_self == sender ? outbox : inbox;
    if (rig_self == victim) {
        /* Once thawed, it may finish what had been sent, but must never receive the scribble. */
        convoy_status status = stream(member, words);
        EXPECT(status == CONVOY_ERR_PEER_LOST || status == CONVOY_ERR_EXPELLED);
        return;
    }

    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, call_bystander, member) == 0);
    EXPECT_LOSS(stream(member, words), victim);
    pattern_fill(words, length, SCRIBBLE);
    expect_event(member, CONVOY_EVENT_LOST, victim);
    EXPECT_LOSS(pattern_send(member, victim->id, SMALL, 0), victim);
    EXPECT_LOSS(pattern_receive(member, victim->id, SMALL, 0), victim);
    rig_mark("buffer reused");
    EXPECT(pthread_join(thread, NULL) == 0);
    rig_await("bystander knows", 1);
    pattern_check(words, length, SCRIBBLE);
}

typedef enum { SENDER, RECEIVER } stream_end;

static void start_stream(stream_end hurt, size_t count)
{
    choose_victim(3);
    int step = 1 + (int)rig_random(2);
    partner = rig_at((victim->number + step) % 3);
    bystander = rig_at((victim->number + 2 * step) % 3);
    sender = hurt == SENDER ? victim : partner;
    receiver = hurt == SENDER ? partner : victim;
    length = count;
    inbox = rig_shared(count * sizeof *inbox);
    rig_found(3, play);
    rig_mark("all inside");
    WAIT_UNTIL(receiver->progress >= 2);
    rig_sleep_us(rig_random(20000));
}

static void end_stream(void)
{
    rig_await("buffer reused", 1);
    if (!victim->ended && victim->frozen)
        rig_thaw(victim);
    WAIT_UNTIL(victim->ended);
    await_echoes();
    rig_mark("done");
}

static bool inbox_is_half_written(void)
{
    const volatile uint64_t *words = inbox;
    for (size_t index = 0; index < length; index += 512)
        if (words[index] - index != words[0])
            return true;
    return false;
}

/* A small message has no middle to aim at. */
static void freeze_victim_in_transfer(void)
{
    for (rig_freeze(victim); length > SMALL; rig_freeze(victim)) {
        rig_sleep_ms(5); /* for what is in flight to land */
        if (inbox_is_half_written())
            return;
        rig_thaw(victim);
        rig_sleep_us(rig_random(20000));
    }
}

static void kill_in_stream(stream_end hurt, size_t count)
{
    start_stream(hurt, count);
    rig_kill(victim);
    end_stream();
}

static void freeze_in_stream(stream_end hurt, size_t count)
{
    rig_notice_silence();
    start_stream(hurt, count);
    if (hurt == RECEIVER)
        freeze_victim_in_transfer();
    else
        rig_freeze(victim); /* a receiver that reads the sender's memory needs no help from it */
    end_stream();
}

static void sender_killed_in_small_transfer(void)
{
    kill_in_stream(SENDER, SMALL);
}

static void sender_killed_in_large_transfer(void)
{
    kill_in_stream(SENDER, LARGE);
}

static void receiver_killed_in_small_transfer(void)
{
    kill_in_stream(RECEIVER, SMALL);
}

static void receiver_killed_in_large_transfer(void)
{
    kill_in_stream(RECEIVER, LARGE);
}

static void sender_frozen_in_small_transfer(void)
{
    freeze_in_stream(SENDER, SMALL);
}

static void sender_frozen_in_large_transfer(void)
{
    freeze_in_stream(SENDER, HUGE);
}

static void receiver_frozen_in_small_transfer(void)
{
    freeze_in_stream(RECEIVER, SMALL);
}

static void receiver_frozen_in_large_transfer(void)
{
    freeze_in_stream(RECEIVER, HUGE);
}

/* No timeout comes to the rescue here, so the echoes pass the stuck transfer or the case hangs. */
static void receiver_frozen_in_mid_read_holds_up_nobody(void)
{
    start_stream(RECEIVER, HUGE);
    freeze_victim_in_transfer();
    await_echoes();
    uint64_t received = receiver->progress;
    rig_thaw(victim);
    WAIT_UNTIL(receiver->progress >= received + 2);
    rig_kill(victim);
    end_stream();
}

/* ---- Completed sends that are not delivered ---- */

enum { SENDS = 40 };

static void send_many(convoy_member *member)
{
    WAIT_UNTIL(victim->inside); /* or its id is not set */
    for (int number = 0; number < SENDS; number++)
        EXPECT_OK(pattern_send(member, victim->id, SMALL, (uint64_t)number));
    rig_mark("sent");
}

static void send_to_frozen(convoy_member *member)
{
    exchange_with(member, 1 - convoy_self(member));
    rig_mark("linked");
    if (rig_self == victim)
        rig_idle();
    rig_await("frozen", 1);
    send_many(member);
}

static void send_to_frozen_and_leave(convoy_member *member)
{
    send_to_frozen(member);
    EXPECT_LOSS(rig_leave(), victim);
    EXPECT_PHRASES(convoy_last_error(), "may not have got 4", "died");
}

static void send_to_frozen_and_hear_of_it(convoy_member *member)
{
    send_to_frozen(member);
    EXPECT_LOSS(pattern_receive(member, victim->id, SMALL, 0), victim);
    EXPECT_OK(rig_leave());
}

static void kill_frozen_receiver(rig_role *role)
{
    choose_victim(2);
    rig_found(2, role);
    rig_await("linked", 2);
    rig_freeze(victim);
    rig_mark("frozen");
    rig_await("sent", 1);
    rig_kill(victim);
}

static void leave_reports_sends_that_died_with_their_receiver(void)
{
    kill_frozen_receiver(send_to_frozen_and_leave);
}

static void leave_repeats_no_loss_that_a_call_has_reported(void)
{
    kill_frozen_receiver(send_to_frozen_and_hear_of_it);
}

static int to_receive;

static void outlast_receiver(convoy_member *member)
{
    if (rig_self == victim) {
        for (int number = 0; number < to_receive; number++)
            EXPECT_OK(pattern_receive(member, 1 - victim->id, SMALL, (uint64_t)number));
        rig_await("sent", 1);
        EXPECT_OK(rig_leave());
        if (to_receive < SENDS)
            EXPECT_PHRASES(expect_warnings(1), "discarded 3 unreceived messages", "is leaving");
        else
            expect_warnings(0);
        return;
    }
    send_many(member);
    expect_event(member, CONVOY_EVENT_LEFT, victim);
    if (to_receive == SENDS) {
        EXPECT_OK(rig_leave());
        return;
    }
    EXPECT_LOSS(rig_leave(), victim);
    EXPECT_PHRASES(convoy_last_error(), "did not receive 3 messages");
}

static void let_receiver_leave(int received)
{
    to_receive = received;
    rig_prepare = keep_log;
    choose_victim(2);
    rig_found(2, outlast_receiver);
}

static void both_ends_hear_of_messages_that_a_leave_discards(void)
{
    let_receiver_leave(SENDS - 3);
}

static void receiver_that_leaves_with_everything_troubles_nobody(void)
{
    let_receiver_leave(SENDS);
}

static void free_with_message(convoy_member *member)
{
    convoy_group *group, *world = convoy_world(member);
    EXPECT_OK(convoy_group_split(world, NULL, 0, 0, &group));
    convoy_tensor nothing = words_tensor(NULL, 0);
    if (rig_self != victim)
        EXPECT_OK(convoy_group_send(group, victim->number, 0, &nothing, NULL));
    EXPECT_OK(convoy_barrier(world, NULL));
    convoy_group_free(group);
    EXPECT_OK(convoy_barrier(world, NULL));
    if (rig_self == victim) {
        EXPECT_OK(rig_leave());
        EXPECT_PHRASES(expect_warnings(1), "discarded 1 unreceived message", "given up");
    } else {
        EXPECT_LOSS(rig_leave(), victim);
        EXPECT_PHRASES(convoy_last_error(), "did not receive 1 message");
    }
}

static void both_ends_hear_of_a_message_that_freeing_its_group_discards(void)
{
    rig_prepare = keep_log;
    choose_victim(2);
    rig_found(2, free_with_message);
}

const rig_case transfer_cases[] = {
    RIG_CASE(sender_frozen_in_small_transfer, RIG_ALL),
    RIG_CASE(sender_frozen_in_large_transfer, RIG_ALL),
    RIG_CASE(receiver_frozen_in_small_transfer, RIG_ALL),
    RIG_CASE(receiver_frozen_in_large_transfer, RIG_ALL),
    RIG_CASE(receiver_frozen_in_mid_read_holds_up_nobody, RIG_ALL),
    RIG_CASE(sender_killed_in_small_transfer, RIG_ALL),
    RIG_CASE(sender_killed_in_large_transfer, RIG_ALL),
    RIG_CASE(receiver_killed_in_small_transfer, RIG_ALL),
    RIG_CASE(receiver_killed_in_large_transfer, RIG_ALL),
    RIG_CASE(leave_reports_sends_that_died_with_their_receiver, RIG_SHM | RIG_TCP),
    RIG_CASE(leave_repeats_no_loss_that_a_call_has_reported, RIG_SHM),
    RIG_CASE(both_ends_hear_of_messages_that_a_leave_discards, RIG_SHM | RIG_TCP),
    RIG_CASE(receiver_that_leaves_with_everything_troubles_nobody, RIG_SHM | RIG_TCP),
    RIG_CASE(both_ends_hear_of_a_message_that_freeing_its_group_discards, RIG_SHM | RIG_TCP),
    {0},
};
