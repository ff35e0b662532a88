/* Memory from convoy_alloc, which a local receiver reads in place: it must never take what the
 * sender wrote after getting its buffer back, nor keep the memory alive. */
#include "faults.h"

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
    send_from_fresh_memory(member);
    const char *log = expect_warnings(rig_self->number == SENDER);
    if (rig_self->number == SENDER)
        EXPECT_PHRASES(log, "convoy_alloc", "private memory", "/dev/shm");
}

static void allocation_beyond_shared_memory_is_private(void)
{
    rig_shell(RIG_NO_HOST, "echo 0 >/proc/sys/kernel/shmall && mount -o remount,size=12m /dev/shm");
    expects_mapping = false;
    rig_found(2, send_and_warn);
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
    {0},
};
