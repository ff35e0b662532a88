/* Strangers at UCX's TCP port, which would write to memory for them. unit/test_gate has the
 * gate by itself. */
#include "faults.h"

#include "support/rdma.h"

#include <arpa/inet.h>
#include <poll.h>
#include <unistd.h>

/* The first member to open a link has the top of the range. */
#define PORT_RANGE "5000-5099"
enum { UCX_PORT = 5099, KNOCKS = 6000, AT_ONCE = 200 };

/* Returns how many were answered. Those send what begins a connection of UCX, and then a write to
 * an address that no process has. So a member ends if its UCX reads one. */
static int knock(void)
{
    static const struct __attribute__((packed)) {
        uint64_t magic_number;
        uint8_t id;
        uint32_t length;
        uint64_t address, size;
        uint32_t number;
        uint64_t bytes;
    } put = {0xCAFEBABE12345678, 33, 28, 8, 8, 0, 0};
    const char *host = rig_current_fabric == RIG_HOSTS ? rig_host_address(0) : "127.0.0.1";
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(UCX_PORT), .sin_addr.s_addr = inet_addr(host)};
    struct pollfd sockets[AT_ONCE];
    int answered = 0;
    for (int i = 0; i < AT_ONCE; i++) {
        sockets[i] = (struct pollfd){socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), POLLOUT, 0};
        EXPECT(sockets[i].fd >= 0);
        (void)connect(sockets[i].fd, (void *)&address, sizeof address);
    }
    (void)poll(sockets, AT_ONCE, 5);
    for (int i = 0; i < AT_ONCE; i++) {
        answered += send(sockets[i].fd, &put, sizeof put, MSG_NOSIGNAL) > 0;
        close(sockets[i].fd);
    }
    return answered;
}

static void knock_in_vain(void)
{
    for (int knocks = 0; knocks < KNOCKS; knocks += AT_ONCE)
        EXPECT_EQUAL(knock(), 0);
    rig_mark("done");
}

static void sum_until_done(convoy_member *member)
{
    exchange_with(member, 1 - convoy_self(member));
    rig_mark("running");
    for (convoy_verdict verdict = {.committed = true}; verdict.committed;) {
        EXPECT_OK(checked_allreduce(convoy_world(member), SMALL));
        EXPECT_OK(convoy_commit(convoy_world(member), !rig_marks("done"), &verdict));
        EXPECT_EQUAL(convoy_size(convoy_world(member)), 2);
    }
}

static void running_jobs_data_port_answers_nobody(void)
{
    rig_set("port_range", PORT_RANGE);
    rig_found(2, sum_until_done);
    rig_await("running", 2);
    rig_spawn(knock_in_vain);
}

static void knock_from_the_peers_address(void)
{
    for (int answered = 0; answered < KNOCKS;)
        answered += knock();
    rig_mark("knocked");
}

static void wait_then_open_link(convoy_member *member)
{
    uint64_t word = 0;
    convoy_tensor tensor = words_tensor(&word, 1);
    convoy_request *request;
    rig_mark("inside");
    rig_await("go", 1);
    if (convoy_self(member) == 0)
        EXPECT_OK(convoy_send(member, 1, PATTERN_TAG, &tensor, &request));
    else
        EXPECT_OK(convoy_recv(member, 0, PATTERN_TAG, &tensor, NULL, &request));
    rig_mark("opening");
    EXPECT_OK(convoy_wait(request));
    exchange_with(member, 1 - convoy_self(member));
}

/* A frozen peer keeps the gate open, and on loopback everybody has its address. */
static void strangers_are_never_read_while_a_link_opens(void)
{
    rig_set("port_range", PORT_RANGE);
    rig_found(2, wait_then_open_link);
    rig_await("inside", 2);
    rig_freeze(rig_at(1));
    rig_mark("go");
    rig_await("opening", 1);
    rig_spawn(knock_from_the_peers_address);
    rig_await("knocked", 1);
    rig_thaw(rig_at(1));
}

static void exchange_over_tcp(convoy_member *member)
{
    expect_route(member, 1 - convoy_self(member), "tcp", NULL);
}

/* A site's variables for its MPI would have the rdma path listen on TCP, where it has no gate. */
static void ucx_variables_never_turn_rdma_into_tcp(void)
{
    use_rdma_or("tcp");
    rig_set("paths", NULL);
    rig_shell(RIG_NO_HOST, "echo 0 >/proc/sys/kernel/shmall && mount -o remount,ro /dev/shm");
    rig_found(2, exchange_over_tcp);
}

const rig_case stranger_cases[] = {
    RIG_CASE(running_jobs_data_port_answers_nobody, RIG_TCP | RIG_HOSTS),
    RIG_CASE(strangers_are_never_read_while_a_link_opens, RIG_TCP),
    RIG_CASE(ucx_variables_never_turn_rdma_into_tcp, RIG_TCP),
    {0},
};
