/* Who is kept out. Every socket here belongs to the case, on its own loopback. */
#include "faults.h"

#include <arpa/inet.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#define SECRET "correct horse battery staple"

static struct sockaddr_in loopback(uint16_t port)
{
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static struct sockaddr_in address_of(const rig_process *process)
{
    return loopback((uint16_t)strtoul(strrchr(process->address, ':') + 1, NULL, 10));
}

static int connect_to(const rig_process *process)
{
    struct sockaddr_in address = address_of(process);
    int connection = socket(AF_INET, SOCK_STREAM, 0);
    EXPECT(connect(connection, (struct sockaddr *)&address, sizeof address) == 0);
    return connection;
}

static void await_hangup(int connection)
{
    char bytes[256];
    for (RIG_DOING("waiting to be dropped"); read(connection, bytes, sizeof bytes) > 0;)
        continue;
    close(connection);
}

/* Runs a job of two, which must notice nothing until the mark "done". */
static void work_undisturbed(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    for (int64_t done = 0; done == 0; rig_sleep_ms(2)) {
        done = rig_marks("done");
        convoy_tensor tensor = convoy_vector(&done, CONVOY_INT64, 1);
        EXPECT_OK(convoy_allreduce(world, &tensor, &tensor, CONVOY_SUM, NULL));
        expect_no_event(member);
        expect_commit(world, true, true, 0);
    }
}

static void start_closed_job(const char *secret)
{
    rig_set("address_file", NULL);
    rig_set("secret", secret);
    rig_found(2, work_undisturbed);
}

/* ---- Secrets ---- */

static void be_denied(void)
{
    convoy_member *member = NULL;
    EXPECT_STATUS(convoy_join(rig_at(1)->address, NULL, &member), CONVOY_ERR_DENIED);
    EXPECT(member == NULL);
    EXPECT(strstr(convoy_last_error(), "secret") != NULL);
    EXPECT(strstr(convoy_last_error(), "horse") == NULL);
}

static void expect_denial(const char *secret)
{
    rig_set("secret", secret);
    rig_process *joiner = rig_spawn(be_denied);
    WAIT_UNTIL(joiner->ended);
}

static void wrong_or_missing_secret_is_denied(void)
{
    start_closed_job(SECRET);
    expect_denial("correct horse battery stable");
    expect_denial("correct horse");
    expect_denial(NULL);
    rig_mark("done");
}

static void job_without_a_secret_admits_nobody(void)
{
    start_closed_job(NULL);
    expect_denial(SECRET);
    expect_denial(NULL);
    rig_mark("done");
}

static int listen_on(uint16_t port)
{
    struct sockaddr_in address = loopback(port);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    EXPECT(bind(listener, (struct sockaddr *)&address, sizeof address) == 0);
    EXPECT(listen(listener, 8) == 0);
    return listener;
}

/* What passed through the relay: [0] from the joiner, and [1] to it. */
static struct {
    char bytes[1 << 16];
    size_t size;
} * recorded;

static void relay(void)
{
    int listener = listen_on(7700);
    struct pollfd ends[] = {{accept(listener, NULL, NULL), POLLIN, 0},
                            {connect_to(rig_at(0)), POLLIN, 0}};
    while (poll(ends, 2, -1) > 0) {
        int from = ends[0].revents != 0 ? 0 : 1;
        char *room = recorded[from].bytes + recorded[from].size;
        ssize_t size = read(ends[from].fd, room, sizeof recorded->bytes - recorded[from].size);
        if (size <= 0 || send(ends[1 - from].fd, room, (size_t)size, MSG_NOSIGNAL) != size)
            return;
        recorded[from].size += (size_t)size;
    }
}

static void leave_at_once(convoy_member *member)
{
    EXPECT_EQUAL(count_members(member), 2);
}

static void see_one_visit(convoy_member *member)
{
    expect_event(member, CONVOY_EVENT_JOINED, rig_at(2));
    expect_event(member, CONVOY_EVENT_LEFT, rig_at(2));
    rig_mark("visited");
    stay_until_done(member);
    expect_no_event(member);
}

static void answer_with_the_recording(void)
{
    int listener = listen_on(7701);
    for (;;) {
        int connection = accept(listener, NULL, NULL);
        (void)send(connection, recorded[1].bytes, recorded[1].size, MSG_NOSIGNAL);
        await_hangup(connection);
    }
}

static void distrust_the_recording(void)
{
    convoy_member *member;
    EXPECT_STATUS(convoy_join("127.0.0.1:7701", NULL, &member), CONVOY_ERR_DENIED);
}

static void handshake_neither_shows_the_secret_nor_works_twice(void)
{
    recorded = rig_shared(2 * sizeof *recorded);
    rig_set("address_file", NULL);
    rig_set("secret", SECRET);
    rig_found(1, see_one_visit);
    rig_process *between = rig_spawn(relay);
    rig_join("127.0.0.1:7700", leave_at_once);
    rig_await("visited", 1);
    WAIT_UNTIL(between->ended);
    for (int side = 0; side < 2; side++) {
        EXPECT(recorded[side].size > 0);
        EXPECT(memmem(recorded[side].bytes, recorded[side].size, "horse", 5) == NULL);
    }

    int connection = connect_to(rig_at(0));
    (void)send(connection, recorded[0].bytes, recorded[0].size, MSG_NOSIGNAL);
    await_hangup(connection);

    rig_process *impostor = rig_spawn(answer_with_the_recording);
    rig_process *joiner = rig_spawn(distrust_the_recording);
    WAIT_UNTIL(joiner->ended);
    rig_kill(impostor);
    rig_mark("done");
}

/* ---- Strangers ---- */

static void junk_and_silence_on_the_control_port_are_dropped(void)
{
    enum { EACH = 12, KINDS = 5 };
    static const char request[] = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
    rig_notice_silence();
    start_closed_job(SECRET);

    int connections[EACH * KINDS];
    for (int index = 0; index < EACH * KINDS; index++) {
        int kind = index % KINDS;
        unsigned char junk[4096];
        for (size_t place = 0; place < sizeof junk; place++)
            junk[place] = kind == 0 ? (unsigned char)rig_random(256) : kind == 1 ? 0xff : 0;
        connections[index] = connect_to(rig_at(index % 2));
        if (kind < 3)
            (void)send(connections[index], junk, 1 + rig_random(sizeof junk), MSG_NOSIGNAL);
        else if (kind == 3)
            (void)send(connections[index], request, sizeof request - 1, MSG_NOSIGNAL);
    }
    close(connect_to(rig_at(0)));
    for (int index = 0; index < EACH * KINDS; index++)
        await_hangup(connections[index]);
    rig_mark("done");
}

static void limit_descriptors(void)
{
    EXPECT(setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, 128}) == 0);
}

static void welcome_a_visitor(convoy_member *member)
{
    convoy_event event;
    EXPECT_OK(convoy_next_event(member, -1, &event));
    EXPECT_EQUAL(event.kind, CONVOY_EVENT_JOINED);
    exchange_with(member, event.peer);
    rig_mark("visited");
}

static void visit(convoy_member *member)
{
    exchange_with(member, 0);
}

/* It keeps more connections open than the member has descriptors. Some begin as a member would. */
static void flood(void)
{
    enum { KEPT = 400, MOST = 50000 };
    static const char hello[48] = "\x2c\0\0\0CONVOY\r\n\2";
    int connections[KEPT];
    for (int count = 0; count < MOST && !rig_marks("visited"); rig_self->progress = ++count) {
        struct sockaddr_in address = address_of(rig_at(0));
        if (count >= KEPT)
            close(connections[count % KEPT]);
        int fd = connections[count % KEPT] = socket(AF_INET, SOCK_STREAM, 0);
        setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
        if (connect(fd, (struct sockaddr *)&address, sizeof address) == 0 && count % 8 == 0)
            (void)send(fd, hello, sizeof hello, MSG_NOSIGNAL);
    }
}

static void thousands_of_strangers_keep_no_joiner_out(void)
{
    rig_prepare = limit_descriptors;
    rig_found(1, welcome_a_visitor);
    rig_prepare = NULL;
    rig_process *stranger = rig_spawn(flood);
    WAIT_UNTIL(stranger->progress > 3000);
    rig_join(RIG_WHERE, visit);
}

static void exchange_and_stay(convoy_member *member)
{
    exchange_with(member, 1 - convoy_self(member));
    rig_mark("connected");
    stay_until_done(member);
}

/* The host has a second interface, and UCX's sockets count as well as Convoy's own. */
static void job_on_one_host_listens_on_loopback_alone(void)
{
    rig_shell(RIG_NO_HOST, "ip link add eth0 up type veth peer name eth1 && ip link set eth1 up && "
                           "ip address add 10.77.0.1/24 dev eth0 && "
                           "until ip link show eth0 | grep -q 'state UP'; do sleep 0.01; done");
    rig_found(2, exchange_and_stay);
    rig_await("connected", 2);
    rig_shell(RIG_NO_HOST, "ss -Hltun | awk '$5 !~ /^(127\\.|\\[::1\\])/ { print; open = 1 } END { "
                           "exit open || !NR }'");
    rig_mark("done");
}

const rig_case security_cases[] = {
    RIG_CASE(junk_and_silence_on_the_control_port_are_dropped, RIG_SHM),
    RIG_CASE(thousands_of_strangers_keep_no_joiner_out, RIG_SHM | RIG_TCP),
    RIG_CASE(wrong_or_missing_secret_is_denied, RIG_SHM),
    RIG_CASE(job_without_a_secret_admits_nobody, RIG_SHM),
    RIG_CASE(handshake_neither_shows_the_secret_nor_works_twice, RIG_SHM),
    RIG_CASE(job_on_one_host_listens_on_loopback_alone, RIG_SHM | RIG_TCP),
    {0},
};
