/* Input past a limit is refused on its first bytes, and under a cap on memory that taking it at its
 * word would break. */
#include "unit.h"

#include "../fuzz/trio.h"
#include "control/internal.h"
#include "engine/transfer.h"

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
    path_open(peer);
    trio_settle();
    assert_non_null(peer->link);
    frame.kind = FRAME_MESSAGE;
    trio_post(BY_LINK, 1, 0, payload, size)->frame = frame;
    trio_settle();
    assert_false(trio.members[0]->out_of_memory);
    bool open = peer->link;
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
    path_open(peer);
    trio_settle();
    size_t sent = 0, allowed = DIVIDE_UP(peer->in.grant, FRAME_OVERHEAD + sizeof bytes);
    for (; peer->link && sent < 1000; sent++) {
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_control_message_is_judged_by_its_length),
        cmocka_unit_test(a_message_is_judged_by_its_first_frame),
        cmocka_unit_test(a_count_in_a_description_is_not_believed),
        cmocka_unit_test(a_sender_that_ignores_its_credit_is_cut_off),
        cmocka_unit_test(a_description_ends_at_the_public_limits),
    };
    return cmocka_run_group_tests(tests, cap_memory, NULL);
}
