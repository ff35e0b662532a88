/* Members without groups: what they learn of each other's coming and going, and what arrives. */
#include "faults.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>

/* ---- Events and names ---- */

static bool event_waits(convoy_member *member, int timeout_ms)
{
    struct pollfd watch = {.fd = convoy_event_fd(member), .events = POLLIN};
    EXPECT(watch.fd >= 0);
    return poll(&watch, 1, timeout_ms) == 1;
}

/* Founder 0 blocks in the call, and founder 1 on the descriptor. */
static void follow_event(convoy_member *member, convoy_event_kind kind, int number, size_t members)
{
    if (rig_self->number == 1)
        EXPECT(event_waits(member, -1) && event_waits(member, 0));
    expect_event(member, kind, rig_at(number));
    EXPECT(!event_waits(member, 0));
    expect_no_event(member);
    EXPECT_EQUAL(count_members(member), members);
    rig_mark("seen");
}

static void watch_events(convoy_member *member)
{
    convoy_event event;
    EXPECT_STATUS(convoy_next_event(member, 20, &event), CONVOY_ERR_TIMEOUT);
    EXPECT(!event_waits(member, 0));
    rig_mark("seen");
    follow_event(member, CONVOY_EVENT_JOINED, 2, 3);
    follow_event(member, CONVOY_EVENT_LEFT, 2, 2);
    follow_event(member, CONVOY_EVENT_JOINED, 3, 3);
    follow_event(member, CONVOY_EVENT_LOST, 3, 2);
    EXPECT(rig_at(2)->id != rig_at(3)->id);
    rig_await("seen", 10);
}

static void events_come_by_call_and_by_descriptor(void)
{
    rig_found(2, watch_events);
    rig_await("seen", 2);
    rig_join(RIG_WHERE, stay_until_done);
    rig_await("seen", 4);
    rig_mark("done");
    rig_await("seen", 6);
    rig_process *doomed = rig_join(RIG_WHERE, stay_until_killed);
    rig_await("seen", 8);
    rig_kill(doomed);
}

static void list_members(convoy_member *member)
{
    WAIT_UNTIL(count_members(member) == 4);
    convoy_id ids[5] = {0, 0, 0, 0, 99};
    size_t count;
    EXPECT_OK(convoy_members(member, ids, 5, &count));
    EXPECT(count == 4 && ids[0] == 0 && ids[1] == 1 && ids[1] < ids[2] && ids[2] < ids[3]);
    EXPECT_EQUAL(ids[4], 99);

    char name[CONVOY_MAX_NAME];
    char wanted[CONVOY_MAX_NAME];
    for (int number = 0; number < 4; number++) {
        WAIT_UNTIL(rig_at(number)->inside);
        (void)snprintf(wanted, sizeof wanted, "process-%d.", number);
        EXPECT_OK(convoy_name_of(member, rig_at(number)->id, name));
        EXPECT(strcmp(name, wanted) == 0);
    }
    EXPECT(convoy_name_of(member, 99, name) != CONVOY_OK);
    rig_mark("listed");
    rig_await("listed", 4);
}

/* The two joiners come at once, through whichever member each picks. */
static void every_member_lists_all_by_name(void)
{
    rig_found(2, list_members);
    rig_join(RIG_WHERE, list_members);
    rig_join(RIG_WHERE, list_members);
}

/* ---- Losses ---- */

static void wait_on_silent_victim(convoy_member *member)
{
    if (rig_self == victim)
        rig_idle();
    uint64_t word;
    convoy_tensor tensor = words_tensor(&word, 1);
    convoy_request *receive;
    EXPECT_OK(convoy_recv(member, victim->number, 1, &tensor, NULL, &receive));
    rig_mark("posted");
    convoy_message *message;
    EXPECT_LOSS(convoy_probe(member, victim->number, 2, -1, &message), victim);
    EXPECT_LOSS(convoy_wait(receive), victim);
    EXPECT_LOSS(pattern_send(member, victim->id, LARGE, 0), victim);
    EXPECT_LOSS(convoy_barrier(convoy_world(member), NULL), victim);
    expect_commit(convoy_world(member), false, false, 1);
    EXPECT_OK(checked_allreduce(convoy_world(member), SMALL));
}

/* With this many members, not all of them have a control connection to the victim. */
static void member_dies_before_its_first_message(void)
{
    choose_victim(9);
    rig_found(9, wait_on_silent_victim);
    rig_await("posted", 8);
    rig_kill(victim);
}

static void receive_from_anyone(convoy_member *member)
{
    if (rig_self->number == 1) {
        exchange_with(member, 0);
        rig_idle();
    }
    if (rig_self->number == 2) {
        rig_await("loss seen", 1);
        EXPECT_OK(pattern_send(member, 0, SMALL, 5));
        return;
    }
    exchange_with(member, 1);
    uint64_t words[SMALL];
    convoy_tensor tensor = words_tensor(words, SMALL);
    convoy_envelope envelope;
    convoy_request *receive;
    EXPECT_OK(convoy_recv(member, CONVOY_ANY_PEER, CONVOY_ANY_TAG, &tensor, &envelope, &receive));
    rig_mark("posted");
    expect_event(member, CONVOY_EVENT_LOST, rig_at(1));
    rig_mark("loss seen");
    EXPECT_OK(convoy_wait(receive));
    EXPECT_EQUAL(envelope.peer, 2);
    pattern_check(words, SMALL, 5);
}

static void any_source_receive_outlives_a_loss(void)
{
    rig_found(3, receive_from_anyone);
    rig_await("posted", 1);
    rig_kill(rig_at(1));
}

static void claim_from_victim(convoy_member *member)
{
    static uint64_t words[LARGE];
    if (rig_self->number == 0)
        (void)pattern_send(member, 1, LARGE, 0);
    convoy_message *message;
    EXPECT_OK(convoy_probe(member, 0, CONVOY_ANY_TAG, -1, &message));
    rig_mark("claimed");
    expect_event(member, CONVOY_EVENT_LOST, rig_at(0));
    convoy_tensor tensor = words_tensor(words, LARGE);
    EXPECT_LOSS(convoy_message_recv(message, &tensor, 1, NULL), rig_at(0));
}

static void sender_dies_between_probe_and_receive(void)
{
    rig_found(2, claim_from_victim);
    rig_await("claimed", 1);
    rig_kill(rig_at(0));
}

static void send_into_the_void(convoy_member *member)
{
    if (rig_self->number == 2)
        rig_idle();
    exchange_with(member, 1 - convoy_self(member));
    rig_mark("connected");
    rig_await("filtered", 1);
    convoy_request *send = NULL;
    uint64_t word = 0;
    convoy_tensor tensor = words_tensor(&word, 1);
    EXPECT_OK(convoy_send(member, 2, 1, &tensor, &send));
    for (int round = 0; round < 5; round++) {
        rig_sleep_ms(40);
        exchange_with(member, 1 - convoy_self(member));
    }
    rig_mark("undisturbed");
    EXPECT_LOSS(convoy_wait(send), rig_at(2));
}

/* A partition can strike between two members' agreeing on a path and their connecting it. */
static void connection_that_never_opens_holds_up_nobody(void)
{
    rig_notice_silence();
    rig_found(3, send_into_the_void);
    rig_await("connected", 2);
    rig_shell(2,
              "until [ $(ss -Ht state established | wc -l) -ge 4 ]; do sleep 0.01; done; "
              "nft 'add table ip cut; add chain ip cut in { type filter hook input priority 0; }; "
              "add rule ip cut in tcp flags syn drop'");
    rig_mark("filtered");
    rig_await("undisturbed", 2);
    rig_partition(3, 4);
    WAIT_UNTIL(rig_at(0)->ended && rig_at(1)->ended);
    rig_kill(rig_at(2));
}

static void compute_for_long(convoy_member *member)
{
    EXPECT_OK(checked_allreduce(convoy_world(member), SMALL));
    if (rig_self == victim)
        for (double end = rig_seconds() + 2.5e-3 * RIG_PEER_TIMEOUT_MS; rig_seconds() < end;)
            continue;
    EXPECT_OK(checked_allreduce(convoy_world(member), LARGE));
    expect_no_event(member);
    expect_commit(convoy_world(member), true, true, 0);
}

static void busy_member_is_not_taken_for_dead(void)
{
    rig_notice_silence();
    choose_victim(3);
    rig_found(3, compute_for_long);
}

/* ---- Leaving ---- */

static void leave_early(convoy_member *member)
{
    enum { MESSAGES = 20, LAST = 3 };
    static uint64_t words[1000];
    convoy_tensor tensor = words_tensor(words, 1000);
    if (rig_self->number == 0)
        pattern_fill(words, 1000, 1);
    EXPECT_OK(convoy_broadcast(convoy_world(member), &tensor, 0, NULL));
    pattern_check(words, 1000, 1);

    if (rig_self->number != LAST) {
        rig_sleep_ms(rig_random(20));
        for (uint64_t number = 0; number < MESSAGES; number++)
            EXPECT_OK(pattern_send(member, LAST, SMALL, number));
        EXPECT_OK(rig_leave());
        rig_mark("left");
        return;
    }
    rig_await("left", LAST);
    for (int sender = 0; sender < LAST; sender++) {
        convoy_event event;
        EXPECT_OK(convoy_next_event(member, -1, &event));
        EXPECT_EQUAL(event.kind, CONVOY_EVENT_LEFT);
    }
    for (int sender = 0; sender < LAST; sender++) {
        for (uint64_t number = 0; number < MESSAGES; number++)
            EXPECT_OK(pattern_receive(member, (convoy_id)sender, SMALL, number));
        EXPECT_LOSS(pattern_receive(member, (convoy_id)sender, SMALL, 0), rig_at(sender));
    }
}

static void what_a_leaver_sent_still_arrives(void)
{
    rig_found(4, leave_early);
}

static void leave_after_collective(convoy_member *member)
{
    EXPECT_OK(checked_allreduce(convoy_world(member), rig_marks("large") > 0 ? LARGE : SMALL));
    EXPECT_OK(rig_leave());
}

static void members_leave_right_after_a_collective(void)
{
    rig_found(5, leave_after_collective);
    rig_finish();
    rig_mark("large");
    rig_found(5, leave_after_collective);
}

static void leave_with_sends_outstanding(convoy_member *member)
{
    static uint64_t words[LARGE];
    /* More traffic than this would let TCP's buffers grow beyond what the sends can fill. */
    EXPECT_OK(convoy_barrier(convoy_world(member), NULL));
    rig_mark("connected");
    if (rig_self == victim)
        rig_idle();
    rig_await("silent", 1);
    for (int index = 0; index < 200; index++) {
        convoy_request *abandoned;
        convoy_tensor tensor = words_tensor(words, index % 50 == 49 ? LARGE : 5000);
        EXPECT_OK(convoy_send(member, victim->id, 1, &tensor, &abandoned));
    }
}

static void leave_a_silent_receiver(bool cut_link)
{
    rig_notice_silence();
    choose_victim(2);
    rig_found(2, leave_with_sends_outstanding);
    rig_await("connected", 2);
    if (cut_link)
        rig_partition(1, 2);
    else
        rig_freeze(victim);
    rig_mark("silent");
    WAIT_UNTIL(rig_at(1 - victim->number)->ended);
    rig_kill(victim);
}

static void leaving_a_frozen_receiver_takes_bounded_time(void)
{
    leave_a_silent_receiver(false);
}

static void leaving_across_a_cut_link_takes_bounded_time(void)
{
    leave_a_silent_receiver(true);
}

/* ---- A learner and its collectors ---- */

enum { COLLECTORS = 6, MAX_ROWS = 3000, COLUMNS = 16 };

static uint64_t trajectory[MAX_ROWS * COLUMNS];

static void collect(convoy_member *member)
{
    exchange_with(member, 0);
    for (uint64_t number = 0; rig_marks("done") == 0; rig_self->progress = ++number) {
        int64_t shape[] = {(int64_t)rig_random(MAX_ROWS), COLUMNS};
        convoy_tensor tensor = convoy_array(trajectory, CONVOY_UINT64, 2, shape);
        pattern_fill(trajectory, (size_t)shape[0] * COLUMNS, number);
        EXPECT_OK(convoy_send_message(member, 0, 1, &tensor, 1, &number, sizeof number, NULL));
        EXPECT_OK(pattern_receive(member, 0, 5000, number));
    }
}

static void answer_collector(convoy_member *member, convoy_message *message)
{
    convoy_id collector = convoy_message_envelope(message).peer;
    uint64_t number = *(const uint64_t *)convoy_message_meta(message, NULL);
    convoy_tensor tensor = convoy_message_tensor(message, 0);
    tensor.data = trajectory;
    convoy_status status = convoy_message_recv(message, &tensor, 1, NULL);
    if (status == CONVOY_OK) {
        pattern_check(trajectory, (size_t)tensor.shape[0] * COLUMNS, number);
        status = pattern_send(member, collector, 5000, number);
    }
    if (status != CONVOY_OK) {
        EXPECT_STATUS(status, CONVOY_ERR_PEER_LOST);
        EXPECT_EQUAL(convoy_last_error_peer(), collector);
    }
}

static void learn(convoy_member *member)
{
    int events[CONVOY_EVENT_LOST + 1] = {0};
    while (events[CONVOY_EVENT_LEFT] + events[CONVOY_EVENT_LOST] < COLLECTORS) {
        convoy_event event;
        if (convoy_next_event(member, 0, &event) == CONVOY_OK) {
            events[event.kind]++;
            if (event.kind == CONVOY_EVENT_JOINED)
                exchange_with(member, event.peer);
        }
        convoy_message *message;
        convoy_status status = convoy_probe(member, CONVOY_ANY_PEER, 1, 5, &message);
        if (status != CONVOY_ERR_TIMEOUT) {
            EXPECT_OK(status);
            answer_collector(member, message);
        }
    }
    EXPECT_EQUAL(events[CONVOY_EVENT_JOINED], COLLECTORS);
    EXPECT_EQUAL(events[CONVOY_EVENT_LOST], COLLECTORS - 2);
}

/* Containers may share a host name and a kernel, and still have no memory in common. */
static void learner_serves_collectors_in_containers(void)
{
    for (int host = 0; rig_current_fabric == RIG_HOSTS && host < rig_host_count; host++)
        rig_shell(host, "echo same >/proc/sys/kernel/hostname");
    rig_create(learn);
    for (int number = 1; number <= COLLECTORS; number++) {
        rig_process *collector = rig_join(RIG_WHERE, collect);
        WAIT_UNTIL(collector->progress >= 5);
        rig_sleep_us(rig_random(3000));
        if (number > 2)
            rig_kill(rig_at(number - 2));
    }
    uint64_t target = rig_at(COLLECTORS)->progress + 5;
    WAIT_UNTIL(rig_at(COLLECTORS)->progress >= target);
    rig_mark("done");
}

const rig_case peer_cases[] = {
    RIG_CASE(busy_member_is_not_taken_for_dead, RIG_SHM | RIG_HOSTS),
    RIG_CASE(connection_that_never_opens_holds_up_nobody, RIG_HOSTS),
    RIG_CASE(leaving_across_a_cut_link_takes_bounded_time, RIG_HOSTS),
    RIG_CASE(leaving_a_frozen_receiver_takes_bounded_time, RIG_ALL),
    RIG_CASE(learner_serves_collectors_in_containers, RIG_ALL),
    RIG_CASE(events_come_by_call_and_by_descriptor, RIG_SHM | RIG_HOSTS),
    RIG_CASE(every_member_lists_all_by_name, RIG_SHM | RIG_HOSTS),
    RIG_CASE(member_dies_before_its_first_message, RIG_ALL),
    RIG_CASE(any_source_receive_outlives_a_loss, RIG_ALL),
    RIG_CASE(sender_dies_between_probe_and_receive, RIG_ALL),
    RIG_CASE(what_a_leaver_sent_still_arrives, RIG_ALL),
    RIG_CASE(members_leave_right_after_a_collective, RIG_ALL),
    {0},
};
