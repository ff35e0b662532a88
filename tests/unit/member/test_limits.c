/* Input past a limit is refused on its first bytes, and under a cap on memory that taking it at its
 * word would break. What a peer can make a member hold is bounded. */
#include "unit/unit.h"

#include "control/internal.h"
#include "fuzz/trio.h"
#include "member/request.h"

#include <errno.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#define ALLOWANCE (8 * MIB)

/* A sanitizer maps its heap at the start, so there the cap does not bite. */
static int cap_memory(void **state)
{
    (void)state;
    char text[64];
    struct rlimit limit;
    process_read_file("/proc/self/statm", text, sizeof text);
    getrlimit(RLIMIT_AS, &limit);
    limit.rlim_cur = strtoull(text, NULL, 10) * (size_t)getpagesize() + ALLOWANCE;
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    limit.rlim_cur = limit.rlim_max;
#endif
    return setrlimit(RLIMIT_AS, &limit);
}

static int lift_cap(void **state)
{
    (void)state;
    struct rlimit limit;
    getrlimit(RLIMIT_AS, &limit);
    limit.rlim_cur = limit.rlim_max;
    return setrlimit(RLIMIT_AS, &limit);
}

static int error_after_length(size_t limit, uint32_t length)
{
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    assert_int_equal(write(ends[1], &length, sizeof length), sizeof length);
    struct stream stream = {.fd = ends[0], .limit = limit};
    assert_true(stream_fill(&stream));
    assert_false(stream_next(&stream, &(struct reader){0}));
    writer_free(&stream.in);
    close(ends[0]);
    close(ends[1]);
    return stream.error;
}

TEST(a_control_message_is_judged_by_its_length)
{
    const uint32_t limits[] = {HANDSHAKE_LIMIT, MESSAGE_LIMIT};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        assert_int_equal(error_after_length(limits[i], limits[i]), 0);
        assert_int_equal(error_after_length(limits[i], limits[i] + 1), EPROTO);
        assert_int_equal(error_after_length(limits[i], UINT32_MAX), EPROTO);
    }
}

/* Whether member 0 keeps its link to member 1 after this frame. */
static bool survives(struct frame frame, const void *payload, size_t size)
{
    trio_begin();
    struct peer *peer = peer_get(trio.members[0], 1);
    link_need(&peer->link);
    trio_settle();
    assert_true(link_is_open(&peer->link));
    frame.kind = FRAME_MESSAGE;
    trio_post(BY_LINK, 1, 0, payload, size)->frame = frame;
    trio_settle();
    assert_false(trio.members[0]->alarm.starved);
    bool open = link_is_open(&peer->link);
    if (!open)
        assert_contains(peer->fault.text, "makes no sense");
    trio_end();
    return open;
}

static bool vector_survives(uint8_t variant, convoy_dtype dtype, uint64_t count)
{
    return survives((struct frame){.variant = variant, .dtype = dtype, .count = count}, NULL, 0);
}

static bool preamble_survives(const void *bytes, size_t size)
{
    return survives(
        (struct frame){.variant = MESSAGE_DESCRIBED | MESSAGE_RENDEZVOUS, .count = size}, bytes,
        size);
}

TEST(a_message_is_judged_by_its_first_frame)
{
    assert_true(vector_survives(0, CONVOY_UINT8, EAGER_MAX));
    assert_false(vector_survives(0, CONVOY_UINT8, EAGER_MAX + 1));
    assert_true(vector_survives(MESSAGE_RENDEZVOUS, CONVOY_UINT8, INT64_MAX));
    assert_false(vector_survives(MESSAGE_RENDEZVOUS, CONVOY_INT16, INT64_MAX));
    assert_true(vector_survives(MESSAGE_DESCRIBED, 0, MIB));
    assert_false(vector_survives(MESSAGE_DESCRIBED, 0, PREAMBLE_MAX + 1));
    assert_false(vector_survives(MESSAGE_DESCRIBED, 0, UINT64_MAX));
}

TEST(a_count_in_a_description_is_not_believed)
{
    uint8_t deep[10 + 8 * (CONVOY_MAX_DIMS + 1)] = {1, [8] = CONVOY_UINT8, CONVOY_MAX_DIMS};
    assert_true(preamble_survives(deep, sizeof deep - 8));
    deep[9]++;
    assert_false(preamble_survives(deep, sizeof deep));
    assert_false(preamble_survives((uint32_t[]){UINT32_MAX, 0}, 8));
    assert_false(preamble_survives((uint32_t[]){0, UINT32_MAX}, 8));
}

TEST(a_sender_that_ignores_its_credit_is_cut_off)
{
    static const char bytes[FRAME_MAX];
    trio_begin();
    struct peer *peer = peer_get(trio.members[0], 1);
    link_need(&peer->link);
    trio_settle();
    size_t sent = 0, allowed = DIVIDE_UP(peer->mailbox.in.grant, FRAME_OVERHEAD + sizeof bytes);
    for (; link_is_open(&peer->link) && sent < 1000; sent++) {
        trio_post(BY_LINK, 1, 0, bytes, sizeof bytes)->frame =
            (struct frame){.kind = FRAME_MESSAGE, .dtype = CONVOY_UINT8, .count = sizeof bytes};
        trio_settle();
    }
    assert_int_equal(sent, allowed + 1);
    assert_contains(peer->fault.text, "makes no sense");
    trio_end();
}

static enum preamble_result parse_preamble(size_t tensors, size_t meta_size)
{
    struct writer preamble = {0};
    put_u32(&preamble, (uint32_t)tensors);
    put_u32(&preamble, (uint32_t)meta_size);
    memset(put_space(&preamble, meta_size + 2 * tensors), 0, meta_size + 2 * tensors);
    for (size_t i = 0; i < tensors; i++)
        preamble.data[8 + meta_size + 2 * i] = CONVOY_UINT8;
    convoy_message message = {.preamble = preamble.data, .preamble_size = preamble.size};
    enum preamble_result result = preamble_parse(&message);
    free(message.descriptors);
    writer_free(&preamble);
    return result;
}

TEST(a_description_ends_at_the_public_limits)
{
    assert_int_equal(parse_preamble(CONVOY_MAX_TENSORS, 0), PREAMBLE_GOOD);
    assert_int_equal(parse_preamble(CONVOY_MAX_TENSORS + 1, 0), PREAMBLE_MALFORMED);
    assert_int_equal(parse_preamble(0, CONVOY_MAX_META), PREAMBLE_GOOD);
    assert_int_equal(parse_preamble(0, CONVOY_MAX_META + 1), PREAMBLE_MALFORMED);
}

/* ---- What a peer can make a member hold ---- */

/* Returns member 0's record of member 1. */
static struct peer *begin_linked(void)
{
    trio_begin();
    struct peer *peer = peer_get(trio.members[0], 1);
    link_need(&peer->link);
    trio_settle();
    return peer;
}

static void forge(struct frame frame, size_t size)
{
    static const char bytes[FRAME_MAX];
    trio_post(BY_LINK, 1, 0, bytes, size)->frame = frame;
    trio_poll(0);
}

/* How many member 0 takes before it closes the link. */
static int count_collective_frames(uint64_t round, uint64_t rounds_apart, size_t size)
{
    struct peer *peer = begin_linked();
    int sent = 0;
    for (; link_is_open(&peer->link) && sent < 1000; sent++, round += rounds_apart)
        forge((struct frame){.kind = FRAME_COLLECTIVE, .space = space_of(WORLD_ID, round)}, size);
    trio_end();
    return sent - 1;
}

TEST(a_sender_that_ignores_the_window_of_collectives_is_cut_off)
{
    assert_int_equal(count_collective_frames(0, 0, FRAME_MAX), 16);
    assert_int_equal(count_collective_frames(2, 1, 0), 256);
}

TEST(a_message_that_no_receive_has_asked_for_cannot_pass_the_credit)
{
    assert_false(vector_survives(MESSAGE_WANTED | MESSAGE_RENDEZVOUS, CONVOY_UINT8, 1));
}

TEST(a_peer_that_asks_and_never_reads_is_cut_off)
{
    struct peer *peer = begin_linked();
    for (int i = 0; i < 100000; i++)
        forge((struct frame){.kind = FRAME_PING}, 0);
    assert_true(peer->link.notes.size <= 2 * MIB);
    trio_tend(0, 0);
    assert_false(link_is_open(&peer->link));
    trio_end();
}

static convoy_request *start_send(int from, convoy_tag tag, int64_t count)
{
    static char bytes[EAGER_MAX];
    convoy_tensor tensor = convoy_vector(bytes, CONVOY_UINT8, count);
    convoy_request *request;
    assert_int_equal(convoy_send(trio.members[from], !from, tag, &tensor, &request), CONVOY_OK);
    return request;
}

static void settle_fully(void)
{
    for (int idle = 0, turn = 0; idle < 4; turn++)
        idle = trio_poll(turn % 2) ? 0 : idle + 1;
}

static void stall(int sender)
{
    for (int i = 0; i < 20; i++)
        start_send(sender, 0, EAGER_MAX);
    settle_fully();
}

static convoy_request *start_receive(int at, convoy_tag tag)
{
    convoy_tensor nothing = convoy_vector(NULL, CONVOY_UINT8, 0);
    convoy_request *request;
    assert_int_equal(convoy_recv(trio.members[at], !at, tag, &nothing, NULL, &request), CONVOY_OK);
    return request;
}

TEST(a_stalled_sender_keeps_few_wants_and_yet_serves_all)
{
    enum { RECEIVES = 20000 };
    struct peer *peer = begin_linked();
    convoy_request *last = NULL;
    stall(0);
    for (convoy_tag tag = 1; tag <= RECEIVES; tag++)
        last = start_receive(1, tag);
    settle_fully();
    assert_int_equal(peer->mailbox.out.want_count, 16384);
    start_send(0, RECEIVES, 0);
    trio_tend(0, 0);
    settle_fully();
    assert_true(last->done && last->status == CONVOY_OK);
    trio_end();
}

TEST(receives_from_a_stalled_peer_that_reads_nothing_pile_up_no_notes)
{
    struct peer *peer = begin_linked();
    stall(1);
    for (int i = 0; i < 100000; i++) {
        convoy_request *request = start_receive(0, 1);
        convoy_cancel(request);
        convoy_wait(request);
    }
    assert_true(peer->link.notes.size <= 128 * KIB);
    convoy_request *receive = start_receive(0, 2);
    start_send(1, 2, 0);
    settle_fully();
    assert_true(receive->done && receive->status == CONVOY_OK);
    trio_end();
}

static void flood_with_notices(uint64_t id, uint64_t round)
{
    struct writer message = {0};
    put_u8(&message, TOPIC_GROUP);
    put_u8(&message, 0);
    put_u64(&message, id);
    put_u64(&message, round);
    memset(put_space(&message, MIB), 0, MIB);
    for (int i = 0; i < 20; i++) {
        trio_post(BY_CONTROL, 1, 0, message.data, message.size);
        trio_poll(0);
    }
    writer_free(&message);
}

TEST(notices_ahead_of_their_time_are_bounded)
{
    trio_begin();
    convoy_member *member = trio.members[0];
    flood_with_notices(77, 0);
    assert_int_equal(member->groups.absent.orphan_count, 0);
    struct expectation split = {.id = 77};
    absent_expect(member, &split);
    flood_with_notices(77, 0);
    assert_int_equal(member->groups.absent.orphan_count, 15);
    absent_stop_expecting(member, &split);
    assert_int_equal(member->groups.absent.orphan_count, 0);

    flood_with_notices(WORLD_ID, 5);
    assert_true(member->groups.world->core.deferred.size <= 16 * MIB);
    assert_int_equal(member->groups.world->core.fault.status, CONVOY_ERR_RESOURCE);
    trio_end();
}

TEST(a_laggard_is_answered_about_a_group_that_is_forgotten)
{
    static const uint64_t pair[] = {0, 1};
    trio_begin();
    convoy_group *group = groups_found(trio.members[0], 77, "", pair, pair, 2);
    convoy_request *barrier;
    assert_int_equal(convoy_barrier(group, &barrier), CONVOY_OK);
    for (int tick = 0; tick < 4; tick++) {
        trio_settle();
        trio_tend(0, TEND_INTERVAL);
    }
    assert_true(barrier->done && barrier->status == CONVOY_ERR_PEER_LOST);
    assert_true(list_empty(&peer_get(trio.members[1], 0)->mailbox.channels));
    trio_end();
}

TEST(a_send_that_comes_too_late_for_a_verdict_fails_the_next_step)
{
    begin_linked();
    struct group *late = &trio.members[1]->groups.world->core;
    trio_wish();
    trio_settle();
    for (int i = 0; i < 2; i++) {
        group_commit(&trio.members[i]->groups.world->core, true);
        groups_run(trio.members[i]->groups.world);
    }
    for (int turn = 0; turn < 10 && late->commit.leader < 0; turn++)
        trio_poll(turn % 2);
    convoy_tensor nothing = convoy_vector(NULL, CONVOY_UINT8, 0);
    assert_int_equal(convoy_group_send(trio.members[1]->groups.world, 0, 0, &nothing, NULL),
                     CONVOY_OK);
    trio_settle();
    assert_true(late->commit.verdict.committed && late->commit.verdict.entered == 1);
    assert_true(late->step_failed);
    trio_end();
}

TEST(former_members_and_unread_events_are_bounded)
{
    enum { VISITS = 2000 };
    trio_begin();
    convoy_member *member = trio.members[0];
    convoy_event event;
    while (convoy_next_event(member, 0, &event) == CONVOY_OK)
        continue;
    for (convoy_id visit = 1; visit <= VISITS; visit++) {
        convoy_id id = visit << JOINER_RANDOM_BITS;
        struct control_event *joined = control_emit(member->control, CONTROL_JOINED, id, 0);
        struct control_event *gone = control_emit(member->control, CONTROL_GONE, id, 0);
        joined->card = (struct card){.id = id};
        gone->standing = STANDING_LEFT;
        joined->past = gone->past = false;
        trio_poll(0);
    }
    trio_tend(0, 0);
    assert_int_equal(member->peers.by_id.count, TRIO + 64);

    int kept = 0;
    assert_int_equal(convoy_next_event(member, 0, &event), CONVOY_ERR_RESOURCE);
    assert_contains(convoy_last_error(), "oldest 2968 events");
    while (convoy_next_event(member, 0, &event) == CONVOY_OK)
        kept++;
    assert_int_equal(kept, 1024 + 2 * (TRIO + 1));
    assert_int_equal(event.peer, (convoy_id)VISITS << JOINER_RANDOM_BITS);
    trio_end();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_control_message_is_judged_by_its_length),
        cmocka_unit_test(a_message_is_judged_by_its_first_frame),
        cmocka_unit_test(a_count_in_a_description_is_not_believed),
        cmocka_unit_test(a_sender_that_ignores_its_credit_is_cut_off),
        cmocka_unit_test(a_description_ends_at_the_public_limits),
    };
    const struct CMUnitTest bounds[] = {
        cmocka_unit_test(a_sender_that_ignores_the_window_of_collectives_is_cut_off),
        cmocka_unit_test(a_message_that_no_receive_has_asked_for_cannot_pass_the_credit),
        cmocka_unit_test(a_peer_that_asks_and_never_reads_is_cut_off),
        cmocka_unit_test(a_stalled_sender_keeps_few_wants_and_yet_serves_all),
        cmocka_unit_test(receives_from_a_stalled_peer_that_reads_nothing_pile_up_no_notes),
        cmocka_unit_test(notices_ahead_of_their_time_are_bounded),
        cmocka_unit_test(a_laggard_is_answered_about_a_group_that_is_forgotten),
        cmocka_unit_test(a_send_that_comes_too_late_for_a_verdict_fails_the_next_step),
        cmocka_unit_test(former_members_and_unread_events_are_bounded),
    };
    /* The cap comes first, before the heap has room to spare. */
    int failed = cmocka_run_group_tests(tests, cap_memory, lift_cap);
    return failed + cmocka_run_group_tests(bounds, NULL, NULL);
}
