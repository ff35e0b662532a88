/* Memory from convoy_alloc, which a local receiver reads in place: it must never take what the
 * sender wrote after getting its buffer back, nor keep the memory alive. */
#include "faults.h"

#include "support/rdma.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SENDER, RECEIVER };
enum { DATA_TAG = 1, MARKER_TAG, SCRIBBLE = 1 << 30 };

#define LARGE_BYTES (LARGE * sizeof(uint64_t))

static uint64_t inbox[2][LARGE];

static uint64_t *allocate(convoy_member *member, size_t count)
{
    void *memory;
    EXPECT_OK(convoy_alloc(member, count * sizeof(uint64_t), &memory));
    return memory;
}

/* Links' windows are smaller than this counts. */
static int count_large_segments(void)
{
    char line[512];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        rig_fail("cannot read this process's mappings");
    while (fgets(line, sizeof line, maps)) {
        char *rest;
        uint64_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, NULL, 16);
        count += end - start >= LARGE_BYTES && (strstr(line, "SYSV") || strstr(line, "/dev/shm"));
    }
    (void)fclose(maps);
    return count;
}

static void expect_no_segment_left(void)
{
    rig_shell(RIG_NO_HOST,
              "! { find /dev/shm -mindepth 1; tail -n +2 /proc/sysvipc/shm; } | grep .");
}

static void send_words(convoy_member *member, uint64_t *words, size_t count, uint64_t number)
{
    convoy_tensor tensor = words_tensor(words, count);
    pattern_fill(words, count, number);
    EXPECT_OK(convoy_send(member, RECEIVER, DATA_TAG, &tensor, NULL));
    pattern_fill(words, count, SCRIBBLE);
}

static void receive_words(convoy_member *member, size_t count, uint64_t number)
{
    convoy_tensor tensor = words_tensor(inbox[0], count);
    EXPECT_OK(convoy_recv(member, SENDER, DATA_TAG, &tensor, NULL, NULL));
    pattern_check(inbox[0], count, number);
}

/* ---- Allocation ---- */

static void allocate_and_misuse(convoy_member *member)
{
    const size_t sizes[] = {0, 1, 4097, 65536, LARGE_BYTES + 1};
    void *memory = inbox;
    for (size_t i = 0; i < 2 * sizeof sizes / sizeof *sizes; i++) {
        size_t size = sizes[i / 2];
        EXPECT_OK(convoy_alloc(member, size, &memory));
        EXPECT(memory && (uintptr_t)memory % 64 == 0 && memcmp(memory, inbox, size) == 0);
        memset(memory, 1, size);
        EXPECT_STATUS(convoy_free(member, (char *)memory + 1), CONVOY_ERR_ARGUMENT);
        EXPECT_OK(convoy_free(member, memory));
        EXPECT_STATUS(convoy_free(member, memory), CONVOY_ERR_ARGUMENT);
    }
    EXPECT_OK(convoy_free(member, NULL));
    EXPECT_STATUS(convoy_free(member, inbox), CONVOY_ERR_ARGUMENT);
    EXPECT_STATUS(convoy_alloc(member, 1, NULL), CONVOY_ERR_ARGUMENT);
    EXPECT_STATUS(convoy_alloc(NULL, 1, &memory), CONVOY_ERR_ARGUMENT);
    EXPECT_STATUS(convoy_alloc(member, SIZE_MAX, &memory), CONVOY_ERR_RESOURCE);
    EXPECT(memory == NULL);
    allocate(member, LARGE);
    EXPECT_OK(rig_leave());
    EXPECT_EQUAL(count_large_segments(), 0);
}

static void allocations_are_zeroed_aligned_and_checked(void)
{
    rig_found(1, allocate_and_misuse);
}

static void allocate_many(convoy_member *member)
{
    keep_log();
    for (int i = 0; i < 5000; i++) /* more than a host has segments */
        *allocate(member, LARGE / 64) = 1;
    EXPECT_PHRASES(expect_warnings(1), "private memory");
    exchange_with(member, convoy_self(member) ^ 1);
}

static void many_allocations_leave_segments_for_links(void)
{
    rig_found(2, allocate_many);
}

/* ---- Sends ---- */

static bool expects_mapping = true;

static void send_from_fresh_memory(convoy_member *member)
{
    for (uint64_t round = 0; round < 6; round++) {
        size_t skipped = round * 1001, count = LARGE - 2 * skipped;
        if (rig_self->number == SENDER) {
            uint64_t *words = allocate(member, LARGE);
            send_words(member, words + skipped, count, round);
            rig_await("looked", (int)round + 1);
            EXPECT_OK(convoy_free(member, words));
        } else {
            receive_words(member, count, round);
            EXPECT_EQUAL(count_large_segments(), expects_mapping && rig_current_fabric == RIG_SHM);
            rig_mark("looked");
        }
    }
    WAIT_UNTIL(count_large_segments() == 0);
    rig_mark("unmapped");
    rig_await("unmapped", 2);
}

static void freed_memory_is_unmapped_and_never_mistaken_for_new(void)
{
    rig_found(2, send_from_fresh_memory);
}

static void dev_shm_is_lent_where_system_v_is_forbidden(void)
{
    rig_shell(RIG_NO_HOST, "echo 0 >/proc/sys/kernel/shmall");
    rig_found(2, send_from_fresh_memory);
    rig_finish();
    expect_no_segment_left();
}

static void send_and_warn(convoy_member *member)
{
    keep_log();
    EXPECT_OK(convoy_path_report(member, convoy_self(member) ^ 1, &(convoy_path_info){0}));
    rig_mark("ready");
    rig_await("shrunk", 1);
    send_from_fresh_memory(member);
    const char *log = expect_warnings(rig_self->number == SENDER);
    if (rig_self->number == SENDER)
        EXPECT_PHRASES(log, "convoy_alloc", "private memory", "/dev/shm");
}

static void allocation_beyond_shared_memory_is_private(void)
{
    rig_shell(RIG_NO_HOST, "echo 0 >/proc/sys/kernel/shmall");
    expects_mapping = false;
    rig_found(2, send_and_warn);
    rig_await("ready", 2);
    rig_shell(RIG_NO_HOST, "used=$(df -k --output=used /dev/shm | tail -n 1) && "
                           "mount -o remount,size=$((used + 2048))k /dev/shm");
    rig_mark("shrunk");
}

/* Lent, strided, private and empty tensors in one message, so that loans and copies alternate. */
static void send_mixed_message(convoy_member *member)
{
    enum { PART = LARGE / 8 + 3 };
    bool sends = rig_self->number == SENDER;
    uint64_t *words = sends ? allocate(member, LARGE) : inbox[0];
    convoy_tensor tensors[5];
    for (size_t i = 0; i < 5; i++)
        tensors[i] = words_tensor(words + i * PART, i == 3 ? 0 : PART);
    tensors[2].data = inbox[1];
    if (sends) {
        tensors[1].data = words + 2 * (size_t)PART - 1;
        tensors[1].strides[0] = -1;
    }
    for (uint64_t number = 0; number < 15; number += 5) {
        convoy_message *message;
        if (sends) {
            for (size_t i = 0; i < 5; i++)
                for (int64_t at = 0; at < tensors[i].shape[0]; at++)
                    ((uint64_t *)tensors[i].data)[i == 1 ? -at : at] =
                        pattern_word(number + i, (size_t)at);
            EXPECT_OK(convoy_send_message(member, RECEIVER, DATA_TAG, tensors, 5, NULL, 0, NULL));
        } else {
            EXPECT_OK(convoy_probe(member, SENDER, DATA_TAG, -1, &message));
            EXPECT_OK(convoy_message_recv(message, tensors, 5, NULL));
            for (size_t i = 0; i < 5; i++)
                pattern_check(tensors[i].data, (size_t)tensors[i].shape[0], number + i);
        }
    }
}

static void loans_and_copies_mix_in_one_message(void)
{
    rig_found(2, send_mixed_message);
}

/* ---- A receiver that is frozen with two whole messages on loan ---- */

/* The first message is the world's, and the second is between peers. */
static uint64_t *outbox[2];
static convoy_request *requests[2];
static rig_role *sender_goes_on, *receiver_goes_on;

static void lend_two(convoy_member *member)
{
    convoy_tensor tensors[2], marker = words_tensor(NULL, 0);
    for (size_t i = 0; i < 2; i++) {
        outbox[i] = allocate(member, LARGE);
        send_words(member, outbox[i], LARGE, 0);
        pattern_fill(outbox[i], LARGE, 1 + i);
        tensors[i] = words_tensor(outbox[i], LARGE * 3 / 4);
    }
    EXPECT_OK(convoy_group_send(convoy_world(member), RECEIVER, DATA_TAG, tensors, &requests[0]));
    EXPECT_OK(convoy_send(member, RECEIVER, DATA_TAG, &tensors[1], &requests[1]));
    EXPECT_OK(convoy_send(member, RECEIVER, MARKER_TAG, &marker, NULL));
    rig_await("receiver frozen", 1);
    for (int poll = 0; poll < 200; poll++) {
        bool done;
        EXPECT_OK(convoy_test(requests[poll % 2], &done));
        EXPECT(!done);
    }
    rig_mark("lent");
    sender_goes_on(member);
}

static void borrow_two(convoy_member *member)
{
    convoy_tensor tensors[2], marker = words_tensor(NULL, 0);
    for (size_t i = 0; i < 2; i++) {
        receive_words(member, LARGE, 0);
        tensors[i] = words_tensor(inbox[i], LARGE * 3 / 4);
    }
    EXPECT_OK(convoy_recv(member, SENDER, MARKER_TAG, &marker, NULL, NULL));
    rig_mark("offered");
    rig_await("sender frozen", 1);
    EXPECT_OK(convoy_group_recv(convoy_world(member), SENDER, DATA_TAG, tensors, NULL, requests));
    EXPECT_OK(convoy_recv(member, SENDER, DATA_TAG, &tensors[1], NULL, &requests[1]));
    rig_mark("pulled");
    rig_await("receiver frozen", 1);
    receiver_goes_on(member);
}

static void lend_or_borrow(convoy_member *member)
{
    (rig_self->number == SENDER ? lend_two : borrow_two)(member);
}

static void freeze_borrower(rig_role *sender, rig_role *receiver)
{
    sender_goes_on = sender;
    receiver_goes_on = receiver;
    rig_found(2, lend_or_borrow);
    rig_await("offered", 1);
    rig_freeze(rig_at(SENDER));
    rig_mark("sender frozen");
    rig_await("pulled", 1);
    rig_freeze(rig_at(RECEIVER));
    rig_thaw(rig_at(SENDER));
    rig_mark("receiver frozen");
    rig_await("lent", 1);
}

static void expect_message(size_t index)
{
    EXPECT_OK(convoy_wait(requests[index]));
    pattern_check(inbox[index], LARGE * 3 / 4, 1 + index);
}

static void take_both(convoy_member *member)
{
    (void)member;
    expect_message(0);
    expect_message(1);
    rig_mark("received");
    rig_idle();
}

static void succeed_twice(convoy_member *member)
{
    (void)member;
    EXPECT_OK(convoy_wait(requests[0]));
    EXPECT_OK(convoy_wait(requests[1]));
}

/* The receiver's death, before the sender has looked, does not undo the sends. */
static void receiver_reads_in_place_while_the_sender_is_frozen(void)
{
    freeze_borrower(succeed_twice, take_both);
    rig_freeze(rig_at(SENDER));
    rig_thaw(rig_at(RECEIVER));
    rig_await("received", 1);
    rig_kill(rig_at(RECEIVER));
    rig_thaw(rig_at(SENDER));
}

static void withdraw_first(convoy_member *member)
{
    convoy_group_free(convoy_world(member));
    EXPECT_STATUS(convoy_wait(requests[0]), CONVOY_ERR_CANCELLED);
    pattern_fill(outbox[0], LARGE, SCRIBBLE);
    EXPECT_OK(convoy_free(member, outbox[0]));
    pattern_fill(allocate(member, LARGE), LARGE, SCRIBBLE);
    rig_mark("scribbled");
    EXPECT_OK(convoy_wait(requests[1]));
}

static void take_second_only(convoy_member *member)
{
    (void)member;
    expect_message(1);
    EXPECT_LOSS(convoy_wait(requests[0]), rig_at(SENDER));
}

static void withdrawn_send_revokes_only_its_own_loans(void)
{
    freeze_borrower(withdraw_first, take_second_only);
    rig_await("scribbled", 1);
    rig_thaw(rig_at(RECEIVER));
}

static void lose_receiver(convoy_member *member)
{
    (void)member;
    for (size_t i = 0; i < 2; i++) {
        EXPECT_LOSS(convoy_wait(requests[i]), rig_at(RECEIVER));
        pattern_fill(outbox[i], LARGE, SCRIBBLE);
    }
    rig_mark("scribbled");
    rig_await("done", 1);
}

static void take_neither(convoy_member *member)
{
    (void)member;
    EXPECT(convoy_wait(requests[0]) != CONVOY_OK);
    EXPECT(convoy_wait(requests[1]) != CONVOY_OK);
    WAIT_UNTIL(count_large_segments() == 0);
    rig_mark("done");
}

static void receiver_that_was_given_up_never_takes_the_scribble(void)
{
    rig_notice_silence();
    freeze_borrower(lose_receiver, take_neither);
    rig_await("scribbled", 1);
    rig_thaw(rig_at(RECEIVER));
}

static void killed_borrower_fails_the_sends(void)
{
    freeze_borrower(lose_receiver, stay_until_killed);
    rig_kill(rig_at(RECEIVER));
    rig_await("scribbled", 1);
    rig_kill(rig_at(SENDER));
    expect_no_segment_left();
}

static void take_both_and_let_go(convoy_member *member)
{
    expect_message(0);
    expect_message(1);
    expect_event(member, CONVOY_EVENT_LOST, rig_at(SENDER));
    EXPECT_EQUAL(count_large_segments(), 0);
}

static void killed_lenders_memory_is_read_and_then_unmapped(void)
{
    freeze_borrower(stay_until_killed, take_both_and_let_go);
    rig_kill(rig_at(SENDER));
    rig_thaw(rig_at(RECEIVER));
}

/* ---- Collectives ---- */

static void expect_words(const uint64_t *words, size_t count, uint64_t factor, uint64_t first)
{
    for (size_t index = 0; index < count; index++)
        if (words[index] != factor * (first + index))
            rig_fail("after %s: word %zu is wrong", rig_self->doing, index);
}

static void fill_words(uint64_t *words, size_t count, uint64_t factor, uint64_t first)
{
    for (size_t index = 0; index < count; index++)
        words[index] = factor * (first + index);
}

/* Each input is overwritten at once, so a call that returned before its loans would spoil another's
 * result. The last rank of three or more has private memory. */
static void run_collectives(convoy_member *member)
{
    enum { PART = LARGE / 32 + 5 };
    convoy_group *world = convoy_world(member);
    uint64_t rank = (uint64_t)convoy_rank(world), size = (uint64_t)convoy_size(world);
    uint64_t sum = size * (size + 1) / 2;
    bool shares = rank + 1 < size || size == 2;
    size_t count = size * PART;
    uint64_t *in = shares ? allocate(member, count) : inbox[0];
    uint64_t *out = shares ? allocate(member, count) : inbox[1];
    convoy_tensor input = words_tensor(in, count), output = words_tensor(out, count);
    convoy_tensor input_part = words_tensor(in, PART), output_part = words_tensor(out, PART);
    for (uint64_t round = 1; round <= 4; round++) {
        fill_words(in, count, rank + 1, round);
        EXPECT_OK(convoy_allreduce(world, &input, &output, CONVOY_SUM, NULL));
        fill_words(in, count, rank + 1, 2 * round);
        expect_words(out, count, sum, round);
        EXPECT_OK(convoy_reduce_scatter(world, &input, &output_part, NULL, CONVOY_SUM, NULL));
        fill_words(in, count, rank + 1, 3 * round);
        expect_words(out, PART, sum, 2 * round + rank * PART);
        EXPECT_OK(convoy_allreduce(world, &input, &input, CONVOY_SUM, NULL));
        expect_words(in, count, sum, 3 * round);
        fill_words(in, PART, round, rank * PART);
        EXPECT_OK(convoy_allgather(world, &input_part, &output, NULL, NULL));
        fill_words(in, count, rank + 1, round);
        expect_words(out, count, round, 0);
        EXPECT_OK(convoy_broadcast(world, &input, (int)(round % size), NULL));
        expect_words(in, count, round % size + 1, round);
    }
}

static void collectives_of_two_lend(void)
{
    rig_found(2, run_collectives);
}

static void collectives_over_rdma(void)
{
    use_rdma_or("tcp");
    rig_found(2, run_collectives);
}

static void collectives_of_four_lend(void)
{
    rig_found(4, run_collectives);
}

static void collectives_of_nine_lend(void)
{
    rig_found(9, run_collectives);
}

/* Several rails make collectives deep, and have frames land out of order. */
static void run_collectives_for_a_while(convoy_member *member)
{
    for (int round = 0; round < 3; round++) {
        run_collectives(member);
        rig_sleep_ms(60);
    }
}

static void cross_two_networks(int hosts, int size)
{
    rig_host_count = hosts;
    rig_add_network();
    rig_found(size, run_collectives_for_a_while);
}

static void collectives_of_three_cross_two_networks(void)
{
    cross_two_networks(3, 3);
}

static void collectives_of_six_cross_two_networks(void)
{
    cross_two_networks(3, 6);
}

/* The root lends a whole broadcast to a frozen rank, and cancels. That rank then finds the frames
 * before it hears why, either within the broadcast or while it waits for a message behind them. */
static bool borrower_is_early;

static void expect_unfinished(convoy_request *request)
{
    for (int poll = 0; poll < 20; poll++) {
        bool done;
        EXPECT_OK(convoy_test(request, &done));
        EXPECT(!done);
    }
}

static void lend_broadcast(convoy_member *member)
{
    enum { COUNT = LARGE / 16 };
    convoy_group *world = convoy_world(member);
    bool lends = rig_self->number == SENDER;
    uint64_t *words = allocate(member, COUNT);
    convoy_tensor tensor = words_tensor(words, COUNT);
    convoy_request *request = NULL;
    EXPECT_OK(convoy_broadcast(world, &tensor, SENDER, NULL));
    expect_commit(world, true, true, 0);
    if (!lends && borrower_is_early)
        EXPECT_OK(convoy_broadcast(world, &tensor, SENDER, &request));
    rig_mark("ready");
    rig_await("receiver frozen", 1);
    if (!lends && !borrower_is_early)
        EXPECT_OK(pattern_receive(member, SENDER, SMALL, 0));
    if (!request)
        EXPECT_OK(convoy_broadcast(world, &tensor, SENDER, &request));
    expect_unfinished(request);
    if (lends)
        EXPECT_OK(convoy_cancel(request));
    else
        rig_mark("looked");
    EXPECT_STATUS(convoy_wait(request), CONVOY_ERR_CANCELLED);
    pattern_fill(words, COUNT, SCRIBBLE);
    if (lends)
        EXPECT_OK(pattern_send(member, RECEIVER, SMALL, 0));
    rig_mark("scribbled");
    expect_commit(world, true, false, 0);
    run_collectives(member);
}

static void cancel_broadcast(void)
{
    rig_found(2, lend_broadcast);
    rig_await("ready", 2);
    rig_freeze(rig_at(RECEIVER));
    rig_shell(RIG_NO_HOST, "ip link set lo down");
    rig_mark("receiver frozen");
    rig_await("scribbled", 1);
    rig_thaw(rig_at(RECEIVER));
    rig_await("looked", 1);
    rig_shell(RIG_NO_HOST, "ip link set lo up");
}

static void revoked_frames_never_complete_a_collective(void)
{
    borrower_is_early = true;
    cancel_broadcast();
}

static void revoked_frames_are_never_stashed(void)
{
    cancel_broadcast();
}

static void reduce_until_loss(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    uint64_t *words = allocate(member, LARGE);
    convoy_tensor tensor = words_tensor(words, LARGE);
    convoy_status status = CONVOY_OK;
    for (; status == CONVOY_OK; rig_self->progress++) {
        fill_words(words, LARGE, 1, rig_self->progress);
        status = convoy_allreduce(world, &tensor, &tensor, CONVOY_SUM, NULL);
        if (status == CONVOY_OK)
            expect_words(words, LARGE, 3, rig_self->progress);
    }
    EXPECT_LOSS(status, victim);
    EXPECT_OK(convoy_free(member, words));
    expect_commit(world, true, false, 1);
    run_collectives(member);
    WAIT_UNTIL(count_large_segments() == 0);
}

static void survivors_of_a_lent_allreduce_go_on(void)
{
    choose_victim(3);
    rig_found(3, reduce_until_loss);
    WAIT_UNTIL(victim->progress > 1);
    rig_sleep_us(rig_random(20000));
    rig_kill(victim);
}

const rig_case lending_cases[] = {
    RIG_CASE(receiver_that_was_given_up_never_takes_the_scribble, RIG_SHM),
    RIG_CASE(allocations_are_zeroed_aligned_and_checked, RIG_SHM | RIG_TCP),
    RIG_CASE(many_allocations_leave_segments_for_links, RIG_SHM),
    RIG_CASE(freed_memory_is_unmapped_and_never_mistaken_for_new, RIG_SHM | RIG_TCP),
    RIG_CASE(dev_shm_is_lent_where_system_v_is_forbidden, RIG_SHM),
    RIG_CASE(allocation_beyond_shared_memory_is_private, RIG_SHM),
    RIG_CASE(loans_and_copies_mix_in_one_message, RIG_SHM | RIG_TCP),
    RIG_CASE(receiver_reads_in_place_while_the_sender_is_frozen, RIG_SHM),
    RIG_CASE(withdrawn_send_revokes_only_its_own_loans, RIG_SHM),
    RIG_CASE(killed_borrower_fails_the_sends, RIG_SHM),
    RIG_CASE(killed_lenders_memory_is_read_and_then_unmapped, RIG_SHM),
    RIG_CASE(collectives_of_two_lend, RIG_SHM),
    RIG_CASE(collectives_over_rdma, RIG_TCP | RIG_RDMA),
    RIG_CASE(collectives_of_four_lend, RIG_SHM | RIG_HOSTS),
    RIG_CASE(collectives_of_three_cross_two_networks, RIG_HOSTS),
    RIG_CASE(collectives_of_six_cross_two_networks, RIG_HOSTS),
    RIG_CASE(collectives_of_nine_lend, RIG_SHM | RIG_HOSTS),
    RIG_CASE(revoked_frames_never_complete_a_collective, RIG_SHM),
    RIG_CASE(revoked_frames_are_never_stashed, RIG_SHM),
    RIG_CASE(survivors_of_a_lent_allreduce_go_on, RIG_SHM),
    {0},
};
