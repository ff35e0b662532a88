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
    {0},
};
