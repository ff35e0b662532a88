/* The filter on a listener. On loopback a packet is judged before the call that sent it returns. */
#include "unit.h"

#include "../../ucx_glue/gate.h"

#include <arpa/inet.h>
#include <poll.h>
#include <unistd.h>

#define PEER "127.0.0.2"
#define STRANGER "127.0.0.3"

static struct sockaddr_in listening;
static int listener;
static struct gate gate;

static struct sockaddr_in address_of(const char *host)
{
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(host)};
}

static void start_listening(void)
{
    listening = address_of("127.0.0.1");
    listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    assert_int_equal(bind(listener, (void *)&listening, sizeof listening), 0);
    assert_int_equal(listen(listener, 16), 0);
    assert_int_equal(getsockname(listener, (void *)&listening, &(socklen_t){sizeof listening}), 0);
}

static void install(void)
{
    struct ip ip = ip_of((void *)&listening);
    assert_true(gate_install(&gate, &ip, ntohs(listening.sin_port)));
    assert_int_equal(gate.listener, listener);
}

static int dial(const char *from)
{
    struct sockaddr_in source = address_of(from);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    assert_int_equal(bind(fd, (void *)&source, sizeof source), 0);
    (void)connect(fd, (void *)&listening, sizeof listening);
    return fd;
}

static void await(int fd, short event)
{
    assert_int_equal(poll(&(struct pollfd){.fd = fd, .events = event}, 1, -1), 1);
}

static void expect_no_answer(const char *from)
{
    int fd = dial(from);
    assert_int_equal(poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, 20), 0);
    close(fd);
}

static int dial_and_show(const char *from, uint64_t key)
{
    uint64_t packet[] = {1, 2, key};
    int fd = dial(from);
    await(fd, POLLOUT);
    assert_int_equal(write(fd, packet, sizeof packet), sizeof packet);
    return fd;
}

TEST(it_answers_only_a_peer_and_only_while_its_pass_lasts)
{
    struct pass pass = {0};
    start_listening();
    install();
    expect_no_answer(PEER);
    assert_true(gate_admit(&gate, &pass, "[fd00::3]:7,10.0.0.1:7," PEER ":7"));
    expect_no_answer(STRANGER);
    dial_and_show(PEER, gate.key);
    await(listener, POLLIN);
    gate_withdraw(&gate, &pass);
    gate_tend(&gate);
    expect_no_answer(PEER);
}

TEST(a_peers_address_is_not_enough)
{
    struct pass pass = {0};
    start_listening();
    install();
    assert_true(gate_admit(&gate, &pass, PEER ":7"));
    for (int bit = 0; bit < 64; bit += 9)
        dial_and_show(PEER, gate.key ^ UINT64_C(1) << bit);
    dial_and_show(PEER, gate.key);
    await(listener, POLLIN);
    assert_int_equal(gate_waiting(&gate), 1);
}

TEST(once_widened_it_takes_the_key_from_any_address)
{
    struct pass pass = {0};
    start_listening();
    install();
    assert_true(gate_admit(&gate, &pass, PEER ":7"));
    gate_widen(&gate, &pass);
    gate_tend(&gate);
    dial_and_show(STRANGER, ~gate.key);
    dial_and_show(STRANGER, gate.key);
    await(listener, POLLIN);
    assert_int_equal(gate_waiting(&gate), 1);
}

TEST(a_stranger_who_came_before_the_filter_is_turned_away)
{
    struct pass pass = {0};
    start_listening();
    dial_and_show(STRANGER, 0);
    await(listener, POLLIN);
    install();
    assert_true(gate_admit(&gate, &pass, PEER ":7"));
    assert_int_equal(gate_waiting(&gate), 0);
}

TEST(a_thousand_peers_may_come_at_once)
{
    static struct pass passes[1000];
    start_listening();
    install();
    for (size_t i = 0; i < COUNT_OF(passes); i++) {
        assert_true(gate_admit(&gate, &passes[i], i ? "10.0.0.1:7" : PEER ":7"));
        if (i % 99 != 0)
            continue;
        close(dial_and_show(PEER, gate.key));
        await(listener, POLLIN);
        close(accept(listener, NULL, NULL));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_answers_only_a_peer_and_only_while_its_pass_lasts),
        cmocka_unit_test(a_peers_address_is_not_enough),
        cmocka_unit_test(once_widened_it_takes_the_key_from_any_address),
        cmocka_unit_test(a_stranger_who_came_before_the_filter_is_turned_away),
        cmocka_unit_test(a_thousand_peers_may_come_at_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
