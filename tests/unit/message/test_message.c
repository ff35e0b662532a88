/* The layer of messages alone: a link to itself below it, and sources and sinks that drag their
 * feet above it. */
#include "unit/unit.h"

#include "message/message.h"
#include "shm/ring.h"

#include <stdlib.h>

enum { LARGE = 1000000 };

struct bytes {
    struct payload payload;
    struct transfer transfer;
    size_t done, allowed; /* a source gives, and a sink takes, no more than is allowed */
    bool ended;
    uint8_t data[LARGE];
};

static struct links links;
static struct link loop;
static struct messages messages;
static struct mailbox mailbox;
static struct fault peer_fault;
static struct bytes source, sink;

static struct bytes *bytes_of(const struct payload *payload)
{
    return container_of(payload, struct bytes, payload);
}

static size_t available(struct payload *payload)
{
    return bytes_of(payload)->allowed - bytes_of(payload)->done;
}

static void give(struct payload *payload, void *to, size_t size, struct stores *stores)
{
    (void)stores;
    assert_in_range(size, 1, available(payload));
    memcpy(to, source.data + source.done, size);
    source.done += size;
}

static void take(struct payload *payload, const void *from, size_t size)
{
    assert_in_range(size, 1, available(payload));
    memcpy(sink.data + sink.done, from, size);
    sink.done += size;
}

static bool is_ready(const struct payload *payload)
{
    return bytes_of(payload)->allowed > 0;
}

static bool has_room(const struct payload *payload)
{
    return bytes_of(payload)->allowed >= MIN(sink.done + FRAME_MAX, payload->size);
}

static void start_over(struct payload *payload)
{
    bytes_of(payload)->done = 0;
}

static void describe(struct bytes *bytes, size_t size)
{
    static const struct payload_methods methods = {.read = give,
                                                   .available = available,
                                                   .write = take,
                                                   .is_ready = is_ready,
                                                   .has_room = has_room,
                                                   .rewind = start_over};
    bytes->payload = (struct payload){&methods, size, CONVOY_UINT8, (int64_t)size};
    bytes->done = bytes->allowed = 0;
    bytes->ended = false;
    for (size_t i = 0; i < size; i++)
        bytes->data[i] = bytes == &source ? (uint8_t)(i % 251) : 0;
    transfer_init(&bytes->transfer);
    bytes->transfer.address = (struct address){&mailbox, 0, 7};
    bytes->transfer.payload = &bytes->payload;
}

static void run(void)
{
    for (bool moved = true; moved;) {
        struct frame frame;
        convoy_message *kept;
        moved = mailbox_flush(&mailbox);
        for (const void *payload; (payload = link_peek(&loop, &frame)) &&
                                  (frame.kind != FRAME_DATA || mailbox_has_room(&mailbox));) {
            assert_true(mailbox_take_frame(&mailbox, &frame, payload, &kept));
            link_consume(&loop, frame.length);
            moved = true;
        }
    }
    for (struct transfer *transfer; (transfer = messages_next_ended(&messages));)
        container_of(transfer, struct bytes, transfer)->ended = true;
}

static struct rail *open_loop(struct links *all)
{
    static struct bell bell;
    (void)all;
    return ring_open_loop(&bell);
}

static void start(size_t size)
{
    static const struct link_port port = {.open_loop = open_loop};
    static const struct settings settings;
    static const struct card card;
    static struct alarm alarm;
    peer_fault.status = CONVOY_OK;
    links_init(&links, &(struct link_host){&port, &settings, &card, .alarm = &alarm});
    links_set_allowance(&links, messages_allowance(1000));
    link_init(&loop, &links, card.id, &card);
    messages_init(&messages, &settings, &alarm);
    mailbox_init(&mailbox, &messages, &loop, card.id, "self", &peer_fault);
    describe(&source, size);
    describe(&sink, size);
    send_start(&source.transfer);
    receive_start(&messages, &sink.transfer);
    run();
}

static void stop(void)
{
    link_destroy(&loop);
    mailbox_destroy(&mailbox);
    messages_destroy(&messages);
    links_destroy(&links);
}

static void expect_delivery(void)
{
    assert_true(source.ended && source.transfer.status == CONVOY_OK);
    assert_true(sink.ended && sink.transfer.status == CONVOY_OK);
    assert_int_equal(sink.transfer.sender.tag, 7);
    assert_memory_equal(sink.data, source.data, source.payload.size);
    stop();
}

TEST(an_eager_message_follows_its_source_byte_by_byte)
{
    start(100);
    for (sink.allowed = 100; source.allowed < 100; run()) {
        assert_int_equal(sink.done, source.allowed++);
        assert_false(source.ended || sink.ended);
    }
    expect_delivery();
}

TEST(the_eager_limit_to_oneself_does_not_shrink_with_the_job)
{
    start(EAGER_MAX);
    source.allowed = sink.allowed = EAGER_MAX; /* a rendezvous would wait for receive_resume */
    run();
    expect_delivery();
}

TEST(a_large_message_waits_for_its_sink)
{
    start(LARGE);
    source.allowed = LARGE;
    run();
    assert_int_equal(source.done, 0);
    sink.allowed = FRAME_MAX;
    receive_resume(&sink.transfer);
    run();
    assert_in_range(sink.done, 1, FRAME_MAX);
    assert_false(source.ended || sink.ended);
    sink.allowed = LARGE;
    run();
    expect_delivery();
}

TEST(a_receive_starts_over_when_its_message_is_withdrawn)
{
    start(100);
    source.allowed = 50;
    sink.allowed = 100;
    run();
    send_withdraw(&source.transfer, &(struct fault){.status = CONVOY_ERR_DEVICE});
    run();
    assert_true(source.ended && source.transfer.fault->status == CONVOY_ERR_DEVICE);
    assert_true(!sink.ended && sink.done == 0);
    free(source.transfer.fault);
    describe(&source, 100);
    source.allowed = 100;
    send_start(&source.transfer);
    run();
    expect_delivery();
}

TEST(the_end_of_a_link_ends_each_transfer_with_its_cause)
{
    start(LARGE);
    fault_set(&peer_fault, CONVOY_ERR_PEER_LOST, 0, "gone");
    link_end(&loop);
    mailbox_end(&mailbox);
    assert_ptr_equal(messages_next_ended(&messages), &source.transfer);
    assert_ptr_equal(messages_next_ended(&messages), &sink.transfer);
    assert_string_equal(source.transfer.fault->text, "gone");
    assert_string_equal(sink.transfer.fault->text, "gone");
    free(source.transfer.fault);
    free(sink.transfer.fault);
    assert_null(messages_next_ended(&messages));
    stop();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_eager_message_follows_its_source_byte_by_byte),
        cmocka_unit_test(the_eager_limit_to_oneself_does_not_shrink_with_the_job),
        cmocka_unit_test(a_large_message_waits_for_its_sink),
        cmocka_unit_test(a_receive_starts_over_when_its_message_is_withdrawn),
        cmocka_unit_test(the_end_of_a_link_ends_each_transfer_with_its_cause),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
