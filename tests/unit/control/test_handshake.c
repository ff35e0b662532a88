/* The handshake's messages: a seal holds only for its key, its connection, its side and its body.
 */
#include "unit/unit.h"

#include "control/handshake.h"

struct connection {
    struct handshake dialler, acceptor;
};

static struct job job_of(const char *secret)
{
    struct job job = {.id = "the job"};
    handshake_derive_key(job.key, secret);
    return job;
}

static void deliver_hello(struct handshake *to, struct writer hello)
{
    assert_int_equal(handshake_take_hello(to, reader_of(hello.data, hello.size)), PROTOCOL_VERSION);
    writer_free(&hello);
}

static struct connection greet(void)
{
    struct connection connection;
    struct writer first = handshake_hello(&connection.dialler, SIDE_DIALLER);
    deliver_hello(&connection.dialler, handshake_hello(&connection.acceptor, SIDE_ACCEPTOR));
    deliver_hello(&connection.acceptor, first);
    return connection;
}

static bool opens(const struct handshake *handshake, const char *secret, struct writer message)
{
    struct job job = job_of(secret);
    struct reader body = reader_of(message.data, message.size);
    return handshake_open(handshake, &job, &body);
}

static struct writer sealed(const struct handshake *handshake, const char *secret)
{
    struct job job = job_of(secret);
    struct writer message = {0};
    put_text(&message, "body");
    handshake_seal(handshake, &job, &message);
    return message;
}

TEST(the_hello_keeps_its_layout_across_versions)
{
    struct handshake dialler, acceptor = {.side = SIDE_ACCEPTOR};
    struct writer hello = handshake_hello(&dialler, SIDE_DIALLER);
    assert_int_equal(hello.size, 8 + 4 + 32);
    assert_memory_equal(hello.data, "CONVOY\r\n", 8);
    hello.data[8] = 99;
    assert_int_equal(handshake_take_hello(&acceptor, reader_of(hello.data, hello.size)), 99);
    for (size_t size = 0; size < hello.size; size++)
        assert_int_equal(handshake_take_hello(&acceptor, reader_of(hello.data, size)), 0);
    hello.data[0] = 'G';
    assert_int_equal(handshake_take_hello(&acceptor, reader_of(hello.data, hello.size)), 0);
    writer_free(&hello);
}

TEST(the_largest_request_arrives_and_does_not_hold_the_key)
{
    struct connection connection = greet();
    struct job job = job_of("secret");
    struct card card = {.id = 5, .network = 6, .memory = 7, .paths = 3, .keeps_file = true}, got;
    memset(card.name, 'n', sizeof card.name - 1);
    memset(card.address, 'a', sizeof card.address - 1);
    struct writer request = handshake_request(&connection.dialler, &job, 9, &card);
    assert_in_range(request.size, 1, HANDSHAKE_LIMIT);
    assert_null(memmem(request.data, request.size, job.key, 8));

    struct reader body = reader_of(request.data, request.size);
    assert_true(handshake_open(&connection.acceptor, &job, &body));
    assert_memory_equal(get_span(&body, JOB_ID_SIZE), job.id, JOB_ID_SIZE);
    assert_int_equal(get_u64(&body), 9);
    assert_in_range(body.left, 1, CARD_MAX_SIZE);
    card_get(&body, &got);
    assert_false(body.failed || body.left);
    assert_true(got.id == 5 && got.network == 6 && got.memory == 7 && got.paths == 3 &&
                got.keeps_file);
    assert_string_equal(got.name, card.name);
    assert_string_equal(got.address, card.address);
    writer_free(&request);
}

TEST(a_seal_opens_only_at_the_other_end_with_the_same_secret)
{
    struct connection connection = greet();
    const struct handshake *ends[] = {&connection.dialler, &connection.acceptor};
    for (int i = 0; i < 2; i++) {
        struct writer message = sealed(ends[i], "secret");
        assert_true(opens(ends[!i], "secret", message));
        assert_false(opens(ends[!i], "secret ", message));
        assert_false(opens(ends[i], "secret", message));
        writer_free(&message);
    }
}

/* Whoever repeats a recorded hello still faces a fresh nonce. */
TEST(a_seal_is_void_on_another_connection)
{
    for (enum side side = SIDE_DIALLER; side <= SIDE_ACCEPTOR; side++) {
        struct connection recorded = greet();
        struct handshake fresh = side == SIDE_DIALLER ? recorded.dialler : recorded.acceptor;
        struct writer message =
            sealed(side == SIDE_DIALLER ? &recorded.acceptor : &recorded.dialler, "secret");
        assert_true(opens(&fresh, "secret", message));
        struct writer hello = handshake_hello(&fresh, side);
        assert_false(opens(&fresh, "secret", message));
        writer_free(&hello);
        writer_free(&message);
    }
}

TEST(a_seal_notices_every_changed_bit_and_every_cut)
{
    struct connection connection = greet();
    struct writer message = sealed(&connection.dialler, "secret");
    for (size_t bit = 0; bit < 8 * message.size; bit++) {
        message.data[bit / 8] ^= 1U << bit % 8;
        assert_false(opens(&connection.acceptor, "secret", message));
        message.data[bit / 8] ^= 1U << bit % 8;
    }
    assert_true(opens(&connection.acceptor, "secret", message));
    while (message.size-- > 0)
        assert_false(opens(&connection.acceptor, "secret", message));
    writer_free(&message);
}

TEST(a_fingerprint_depends_on_the_key_and_the_job)
{
    struct job jobs[] = {job_of("one"), job_of("one"), job_of("two"), job_of("one")};
    jobs[3].id[JOB_ID_SIZE - 1]++;
    uint8_t prints[COUNT_OF(jobs)][JOB_KEY_SIZE];
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        handshake_fingerprint(prints[i], &jobs[i]);
        assert_int_equal(memcmp(prints[i], prints[0], JOB_KEY_SIZE) == 0, i < 2);
        assert_memory_not_equal(prints[i], jobs[i].key, JOB_KEY_SIZE);
    }
}

int main(void)
{
    if (handshake_prepare() != CONVOY_OK)
        return EXIT_FAILURE;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_hello_keeps_its_layout_across_versions),
        cmocka_unit_test(the_largest_request_arrives_and_does_not_hold_the_key),
        cmocka_unit_test(a_seal_opens_only_at_the_other_end_with_the_same_secret),
        cmocka_unit_test(a_seal_is_void_on_another_connection),
        cmocka_unit_test(a_seal_notices_every_changed_bit_and_every_cut),
        cmocka_unit_test(a_fingerprint_depends_on_the_key_and_the_job),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
