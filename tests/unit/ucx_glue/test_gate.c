/* The gate on a listener, with this test in UCX's place. On loopback a packet has arrived when the
 * call that sent it returns. */
#include "unit/unit.h"

#include "../../../ucx_glue/gate.h"

#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <unistd.h>

static struct sockaddr_in listening;
static int listener, poller;
static struct gate gate;
static bool pass;

static void start_listening(void)
{
    listening =
        (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = inet_addr("127.0.0.1")};
    listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    poller = epoll_create1(0);
    assert_int_equal(bind(listener, (void *)&listening, sizeof listening), 0);
    assert_int_equal(listen(listener, 16), 0);
    assert_int_equal(getsockname(listener, (void *)&listening, &(socklen_t){sizeof listening}), 0);
}

static void install(void)
{
    struct ip ip = ip_of((void *)&listening);
    assert_true(gate_install(&gate, &ip, ntohs(listening.sin_port), poller));
    assert_int_equal(gate.listener, listener);
}

static void open_gate(void)
{
    start_listening();
    install();
    assert_true(gate_admit(&gate, &pass));
}

/* -1 if it is refused. */
static int dial(void)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(fd, (void *)&listening, sizeof listening) == 0)
        return fd;
    assert_int_equal(errno, ECONNREFUSED);
    close(fd);
    return -1;
}

static void say(int fd, uint64_t word)
{
    assert_int_equal(write(fd, &word, sizeof word), sizeof word);
}

struct call {
    int dialled, accepted;
};

static struct call call_and_say(uint64_t word)
{
    struct call call = {.dialled = dial()};
    say(call.dialled, word);
    assert_int_equal(poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, -1), 1);
    assert_int_equal(gate_waiting(&gate), 1);
    call.accepted = accept(listener, NULL, NULL);
    struct caller caller = {call.accepted, {EPOLLIN, {.fd = call.accepted}}};
    assert_int_equal(epoll_ctl(poller, EPOLL_CTL_ADD, caller.fd, &caller.entry), 0);
    gate_screen(&gate, caller);
    return call;
}

enum { HELD = -1 };

/* How many bytes UCX would get. */
static ssize_t read_as_ucx(int fd)
{
    struct epoll_event events[2 * MAX_CALLERS];
    char bytes[1024];
    int count = epoll_wait(poller, events, COUNT_OF(events), 0);
    for (int i = 0; i < count; i++) {
        if (events[i].data.fd == fd && events[i].events & EPOLLIN) {
            ssize_t size = read(fd, bytes, sizeof bytes);
            return size < 0 && errno == ECONNRESET ? 0 : size;
        }
    }
    return HELD;
}

TEST(it_listens_only_while_a_link_opens_and_keeps_its_port)
{
    start_listening();
    install();
    for (int round = 0; round < 3; round++) {
        int rival = socket(AF_INET, SOCK_STREAM, 0);
        setsockopt(rival, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
        assert_int_equal(bind(rival, (void *)&listening, sizeof listening), -1);
        assert_int_equal(dial(), -1);
        assert_int_equal(gate_waiting(&gate), 0);

        bool second;
        assert_true(gate_admit(&gate, &pass) && gate_admit(&gate, &second));
        gate_withdraw(&gate, &second);
        gate_withdraw(&gate, &second);
        struct call call = call_and_say(gate.key);
        gate_withdraw(&gate, &pass);
        assert_int_equal(read_as_ucx(call.accepted), 8);
    }
}

TEST(nothing_is_read_before_the_key)
{
    open_gate();
    struct call call = call_and_say(gate.key ^ 1);
    say(call.dialled, gate.key ^ UINT64_C(1) << 63);
    gate_tend(&gate);
    assert_int_equal(read_as_ucx(call.accepted), HELD);
    say(call.dialled, gate.key);
    gate_tend(&gate);
    assert_int_equal(read_as_ucx(call.accepted), 24);
}

TEST(a_stranger_is_turned_away_unread)
{
    open_gate();
    struct call talker = call_and_say(0), resetter = call_and_say(0), waiter = call_and_say(0);
    char much[300] = {0};
    assert_int_equal(write(talker.dialled, much, sizeof much), sizeof much);
    setsockopt(resetter.dialled, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0},
               sizeof(struct linger));
    close(resetter.dialled);
    gate_tend(&gate);
    assert_int_equal(read_as_ucx(talker.accepted), 0);
    assert_int_equal(read_as_ucx(waiter.accepted), HELD);
    gate_withdraw(&gate, &pass);
    assert_int_equal(read_as_ucx(resetter.accepted), 0);
    assert_int_equal(read_as_ucx(waiter.accepted), 0);
}

TEST(the_oldest_stranger_makes_room)
{
    open_gate();
    struct call first = call_and_say(0), second = call_and_say(0);
    for (int i = 2; i <= MAX_CALLERS; i++)
        call_and_say(0);
    assert_int_equal(read_as_ucx(first.accepted), 0);
    assert_int_equal(read_as_ucx(second.accepted), HELD);
    assert_int_equal(read_as_ucx(call_and_say(gate.key).accepted), 8);
}

TEST(a_stranger_who_came_before_the_gate_is_turned_away)
{
    start_listening();
    say(dial(), 0);
    install();
    assert_true(gate_admit(&gate, &pass));
    assert_int_equal(gate_waiting(&gate), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_listens_only_while_a_link_opens_and_keeps_its_port),
        cmocka_unit_test(nothing_is_read_before_the_key),
        cmocka_unit_test(a_stranger_is_turned_away_unread),
        cmocka_unit_test(the_oldest_stranger_makes_room),
        cmocka_unit_test(a_stranger_who_came_before_the_gate_is_turned_away),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
