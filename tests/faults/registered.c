/* Memory from convoy_alloc on the path rdma, where UCX reads it in place and cannot be stopped.
 * Outside the guest of `make check-rdma`, UCX runs over TCP behind a made-up port. */
#include "lending.h"

#include "support/rdma.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void run_on_rdma(int count, rig_role *role)
{
    use_rdma_or("tcp");
    rig_found(count, role);
}

static void registered_collectives_of_two(void)
{
    run_on_rdma(2, run_collectives);
}

static void registered_collectives_of_four(void)
{
    run_on_rdma(4, run_collectives);
}

static void registered_and_copied_mix_in_one_message(void)
{
    run_on_rdma(2, send_mixed_message);
}

/* ---- Registration ---- */

static size_t pinned_bytes(void)
{
    char status[4096] = "";
    FILE *file = fopen("/proc/self/status", "re");
    if (!file)
        rig_fail("cannot read this process's status");
    EXPECT(fread(status, 1, sizeof status - 1, file) > 0);
    (void)fclose(file);
    return strtoull(strstr(status, "VmPin:") + strlen("VmPin:"), NULL, 10) * 1024;
}

static void pin_and_unpin(convoy_member *member)
{
    if (rig_self->number == RECEIVER) {
        receive_words(member, LARGE / 32, 0);
        return;
    }
    EXPECT_OK(convoy_path_report(member, RECEIVER, &(convoy_path_info){0}));
    size_t before = pinned_bytes();
    uint64_t *words = allocate(member, 4 * (size_t)LARGE);
    send_words(member, words, LARGE / 32, 0);
    size_t registered = pinned_bytes();
    EXPECT(registered >= before + 4 * LARGE_BYTES);
    EXPECT_OK(convoy_free(member, words));
    WAIT_UNTIL(pinned_bytes() + 3 * LARGE_BYTES <= registered);
}

static void registered_from_the_first_send_until_freed(void)
{
    run_on_rdma(2, pin_and_unpin);
}

static void send_beyond_the_limit(convoy_member *member)
{
    if (rig_self->number == RECEIVER) {
        receive_words(member, LARGE / 32, 0);
        receive_words(member, LARGE / 32, 1);
        return;
    }
    limit_locked_memory(129 << 20);
    keep_log();
    send_words(member, allocate(member, LARGE), LARGE / 32, 0);
    send_words(member, allocate(member, LARGE), LARGE / 32, 1);
    EXPECT_PHRASES(expect_warnings(1), "convoy_alloc", "by copy", "ulimit -l");
}

static void registered_only_within_the_limit(void)
{
    run_on_rdma(2, send_beyond_the_limit);
}

/* ---- Two messages that UCX has been given, and has not yet read ---- */

/* A link would take both at once as copies. The first is the world's, the second between peers. */
enum { HELD = LARGE / 40 };
static uint64_t *outbox[2], inbox[2][HELD];
static convoy_request *requests[2];
static rig_role *sender_goes_on, *receiver_goes_on;

static void lend_two(convoy_member *member)
{
    convoy_tensor tensors[2], marker = words_tensor(NULL, 0);
    for (size_t i = 0; i < 2; i++) {
        outbox[i] = allocate(member, HELD);
        pattern_fill(outbox[i], HELD, i);
        tensors[i] = words_tensor(outbox[i], HELD);
    }
    EXPECT_OK(convoy_group_send(convoy_world(member), RECEIVER, DATA_TAG, tensors, &requests[0]));
    EXPECT_OK(convoy_send(member, RECEIVER, DATA_TAG, &tensors[1], &requests[1]));
    EXPECT_OK(convoy_send(member, RECEIVER, MARKER_TAG, &marker, NULL));
    rig_await("held", 1);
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
    convoy_tensor tensors[] = {words_tensor(inbox[0], HELD), words_tensor(inbox[1], HELD)};
    convoy_tensor marker = words_tensor(NULL, 0);
    EXPECT_OK(convoy_recv(member, SENDER, MARKER_TAG, &marker, NULL, NULL));
    rig_mark("offered");
    rig_await("sender frozen", 1);
    EXPECT_OK(convoy_group_recv(convoy_world(member), SENDER, DATA_TAG, tensors, NULL, requests));
    EXPECT_OK(convoy_recv(member, SENDER, DATA_TAG, &tensors[1], NULL, &requests[1]));
    rig_mark("pulled");
    rig_await("held", 1);
    receiver_goes_on(member);
}

static void lend_or_borrow(convoy_member *member)
{
    (rig_self->number == SENDER ? lend_two : borrow_two)(member);
}

/* Drops the packets that match, until the wall of that name is removed. */
static void add_wall(const char *name, const char *match)
{
    rig_shell(RIG_NO_HOST,
              "nft 'add table ip %s; add chain ip %s in { type filter hook input priority 0; }; "
              "add rule ip %s in %s drop'",
              name, name, name, match);
}

static void remove_wall(const char *name)
{
    rig_shell(RIG_NO_HOST, "nft 'add table ip %s; delete table ip %s'", name, name);
}

/* TCP is held up by small sockets. A card acknowledges for a frozen process, and so is cut off; it
 * reads the memory again when it retries. */
static void hold_loans(rig_role *sender, rig_role *receiver)
{
    bool has_card = rig_current_fabric == RIG_RDMA;
    sender_goes_on = sender;
    receiver_goes_on = receiver;
    if (has_card)
        setenv("UCX_RC_TIMEOUT", "4s", true);
    else
        rig_shell(RIG_NO_HOST,
                  "echo 4096 16384 16384 | tee /proc/sys/net/ipv4/tcp_[rw]mem >/dev/null");
    run_on_rdma(2, lend_or_borrow);
    rig_await("offered", 1);
    rig_freeze(rig_at(SENDER));
    rig_mark("sender frozen");
    rig_await("pulled", 1);
    rig_freeze(rig_at(RECEIVER));
    if (has_card)
        add_wall("data", "ip saddr 10.78.2.1 udp dport 4791");
    rig_thaw(rig_at(SENDER));
    rig_mark("held");
    rig_await("lent", 1);
}

static void withdraw_first(convoy_member *member)
{
    rig_await("control cut", 1);
    convoy_group_free(convoy_world(member));
    EXPECT_STATUS(convoy_wait(requests[0]), CONVOY_ERR_CANCELLED);
    pattern_fill(outbox[0], HELD, SCRIBBLE);
    EXPECT_OK(convoy_free(member, outbox[0]));
    rig_mark("scribbled");
    EXPECT_OK(convoy_wait(requests[1]));
}

static void take_second_only(convoy_member *member)
{
    (void)member;
    EXPECT_OK(convoy_wait(requests[1]));
    pattern_check(inbox[1], HELD, 1);
    rig_mark("received");
    EXPECT_LOSS(convoy_wait(requests[0]), rig_at(SENDER));
}

/* The receiver has every byte of the first message before it can hear of the withdrawal. */
static void registered_scribble_is_never_taken(void)
{
    hold_loans(withdraw_first, take_second_only);
    for (int way = 0; way < 2; way++) {
        char match[64];
        (void)snprintf(match, sizeof match, "tcp %s { %s, %s }", way ? "sport" : "dport",
                       strrchr(rig_at(SENDER)->address, ':') + 1,
                       strrchr(rig_at(RECEIVER)->address, ':') + 1);
        add_wall("control", match);
    }
    rig_mark("control cut");
    rig_await("scribbled", 1);
    remove_wall("data");
    rig_thaw(rig_at(RECEIVER));
    rig_await("received", 1);
    remove_wall("control");
}

static void lose_receiver(convoy_member *member)
{
    for (size_t i = 0; i < 2; i++) {
        EXPECT_LOSS(convoy_wait(requests[i]), rig_at(RECEIVER));
        EXPECT_OK(convoy_free(member, outbox[i]));
    }
    rig_mark("freed");
}

static void registered_memory_is_back_when_its_borrower_is_killed(void)
{
    hold_loans(lose_receiver, stay_until_killed);
    rig_kill(rig_at(RECEIVER));
    rig_await("freed", 1);
    remove_wall("data");
}

const rig_case registered_cases[] = {
    RIG_CASE(registered_collectives_of_two, RIG_TCP | RIG_RDMA),
    RIG_CASE(registered_collectives_of_four, RIG_TCP),
    RIG_CASE(registered_and_copied_mix_in_one_message, RIG_TCP),
    RIG_CASE(registered_from_the_first_send_until_freed, RIG_RDMA),
    RIG_CASE(registered_only_within_the_limit, RIG_RDMA),
    RIG_CASE(registered_scribble_is_never_taken, RIG_TCP | RIG_RDMA),
    RIG_CASE(registered_memory_is_back_when_its_borrower_is_killed, RIG_TCP | RIG_RDMA),
    {0},
};
