/* The tcp and shm paths, with both ends in one thread, which moves each a step at a time. */
#include "unit/unit.h"

#include "base/clock.h"
#include "shm/shared.h"

#include <errno.h>
#include <malloc.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <unistd.h>

enum { MOST_DESCRIPTORS = 256 };

struct end {
    struct transport *transport;
    struct rail *rail;
    struct writer offer;
    struct rail_user user;
    int arrived;
    uintptr_t last; /* where the last batch lay */
    uint32_t owed;  /* 1 more than the size of a batch that waits for room */
};

static const struct settings settings = {.peer_timeout = 3600 * SECOND};

static void open_ends(struct end ends[2], enum path path)
{
    for (int i = 0; i < 2; i++) {
        ends[i] = (struct end){
            .transport = path == PATH_SHM ? shared_open()
                                          : transport_open(path, "lo", AF_INET, &settings, 1)};
        if (!ends[i].transport)
            fail_msg("%s", convoy_last_error());
    }
}

static void arrive(struct rail_user *user, const char *bytes, size_t size)
{
    assert_true(size >= sizeof(struct batch_header));
    container_of(user, struct end, user)->last = (uintptr_t)bytes;
    container_of(user, struct end, user)->arrived++;
}

static void notice(struct rail_user *user)
{
    (void)user;
}

static void prepare(struct end *end)
{
    end->rail = end->transport->methods->prepare(end->transport, 0, &end->offer);
    assert_non_null(end->rail);
    end->user = (struct rail_user){arrive, notice};
    end->rail->user = &end->user;
    end->arrived = 0;
    end->owed = 0;
}

static bool connect_end(struct end *end, const struct end *other)
{
    return end->transport->methods->connect(end->rail,
                                            reader_of(other->offer.data, other->offer.size));
}

static bool send_frame(struct end *end, uint32_t length)
{
    static const char body[FRAME_MAX];
    struct rail *rail = end->rail;
    if (rail->network)
        return !rail->error && rail->network->send(rail, &(struct batch_header){0},
                                                   sizeof(struct batch_header), body, length);
    if (!rail->methods->reserve(rail, length))
        return false;
    rail->methods->commit(rail, &(struct frame){.kind = FRAME_PROBE, .length = length});
    return true;
}

static void send_soon(struct end *end, uint32_t length)
{
    end->owed = send_frame(end, length) ? 0 : length + 1;
}

static bool step(struct end *end)
{
    bool moved =
        end->transport->methods->progress && end->transport->methods->progress(end->transport);
    if (end->owed)
        send_soon(end, end->owed - 1);
    return moved;
}

static bool take_frame(struct end *end)
{
    if (end->rail->network)
        return end->arrived > 0 && end->arrived--;
    if (!end->rail->methods->peek(end->rail, &(struct frame){0}))
        return false;
    end->rail->methods->consume(end->rail);
    return true;
}

static void begin_rail(struct end ends[2])
{
    prepare(&ends[0]);
    prepare(&ends[1]);
    for (int i = 0; i < 2; i++) {
        assert_true(connect_end(&ends[i], &ends[!i]));
        send_soon(&ends[i], 0);
    }
}

static void open_rail(struct end ends[2])
{
    begin_rail(ends);
    for (int i = 0; i < 2; i++) {
        while (!take_frame(&ends[i])) {
            step(&ends[0]), step(&ends[1]);
            assert_null(ends[i].rail->error);
        }
    }
}

static void close_rail(struct end *end)
{
    end->rail->methods->close(end->rail);
    writer_free(&end->offer);
}

static void close_end(struct end *end)
{
    close_rail(end);
    end->transport->methods->destroy(end->transport);
}

/* Each bit of a script says which end moves next. An end's first move is to connect. */
static void play_and_leave(struct end ends[2], unsigned script, int leaver)
{
    bool tried[2] = {false, false};
    prepare(&ends[0]);
    prepare(&ends[1]);
    for (; script > 1; script >>= 1) {
        unsigned i = script & 1;
        if (tried[i])
            step(&ends[i]);
        else if (connect_end(&ends[i], &ends[!i]))
            send_soon(&ends[i], FRAME_MAX);
        tried[i] = true;
    }
    ends[leaver].rail->methods->close(ends[leaver].rail);
    if (!tried[!leaver] && connect_end(&ends[!leaver], &ends[leaver]))
        send_soon(&ends[!leaver], FRAME_MAX);
    for (int i = 0; i < 6; i++)
        step(&ends[!leaver]);
    close_rail(&ends[!leaver]);
    writer_free(&ends[leaver].offer);
}

TEST(either_end_may_go_at_any_step_of_an_opening)
{
    for (enum path path = PATH_SHM; path <= PATH_TCP; path += PATH_TCP - PATH_SHM) {
        struct end ends[2];
        open_ends(ends, path);
        for (unsigned script = 1; script < (path == PATH_TCP ? 1U << 10 : 1U << 3); script++)
            for (int leaver = 0; leaver < 2; leaver++)
                play_and_leave(ends, script, leaver);
        open_rail(ends);
        close_end(&ends[0]);
        close_end(&ends[1]);
    }
}

TEST(an_offer_of_memory_that_has_gone_is_refused)
{
    struct end ends[2];
    open_ends(ends, PATH_SHM);
    prepare(&ends[0]);
    prepare(&ends[1]);
    ends[1].rail->methods->close(ends[1].rail);
    assert_false(connect_end(&ends[0], &ends[1]));
    assert_contains(convoy_last_error(), "it is gone");
    close_end(&ends[0]);
    ends[1].transport->methods->destroy(ends[1].transport);
    writer_free(&ends[1].offer);
}

static size_t memory_in_use(void)
{
    struct mallinfo2 usage = mallinfo2();
    return usage.uordblks + usage.hblkhd;
}

TEST(closed_rails_leave_nothing_though_the_peer_never_answers)
{
    struct end ends[2];
    size_t before = 0;
    open_ends(ends, PATH_TCP);
    for (int round = 0; round < 1100; round++) {
        before = round == 100 ? memory_in_use() : before;
        open_rail(ends);
        while (round % 100 == 0 && send_frame(&ends[0], FRAME_MAX))
            step(&ends[0]);
        close_rail(&ends[0]);
        close_rail(&ends[1]);
    }
    assert_true(memory_in_use() <= before + 8 * KIB);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(ends[i].transport->unfinished, 0);
        ends[i].transport->methods->destroy(ends[i].transport);
    }
}

TEST(a_full_rail_is_unfinished_until_its_last_byte_has_left)
{
    struct end ends[2];
    int sent = 0;
    open_ends(ends, PATH_TCP);
    open_rail(ends);
    uint64_t before[] = {ends[0].rail->network->count_traffic(ends[0].rail),
                         ends[1].rail->network->count_traffic(ends[1].rail)};
    while (send_frame(&ends[0], FRAME_MAX))
        sent++;
    assert_int_equal(ends[0].transport->unfinished, 1);
    while (ends[0].transport->unfinished > 0)
        step(&ends[0]), step(&ends[1]);
    while (ends[1].arrived < sent)
        step(&ends[1]);
    assert_int_equal(ends[1].last % 16, 0); /* or it could not be reduced where it lies */
    for (int i = 0; i < 2; i++) {
        assert_true(ends[i].rail->network->count_traffic(ends[i].rail) > before[i] + FRAME_MAX);
        close_end(&ends[i]);
    }
}

static int option_of(int fd, int level, int name)
{
    int value = -1;
    return getsockopt(fd, level, name, &value, &(socklen_t){sizeof value}) == 0 ? value : -1;
}

static bool is_connection(int fd)
{
    struct sockaddr_storage peer;
    return option_of(fd, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP &&
           getpeername(fd, (void *)&peer, &(socklen_t){sizeof peer}) == 0;
}

TEST(the_kernel_outwaits_peer_timeout)
{
    struct end ends[2];
    int connections = 0;
    open_ends(ends, PATH_TCP);
    open_rail(ends);
    for (int fd = STDERR_FILENO + 1; fd < MOST_DESCRIPTORS; fd++) {
        if (!is_connection(fd))
            continue;
        connections++;
        int64_t probing = option_of(fd, IPPROTO_TCP, TCP_KEEPCNT) * SECOND *
                          option_of(fd, IPPROTO_TCP, TCP_KEEPINTVL);
        assert_true(!option_of(fd, SOL_SOCKET, SO_KEEPALIVE) ||
                    probing > 2 * settings.peer_timeout);
        assert_true(option_of(fd, IPPROTO_TCP, TCP_USER_TIMEOUT) * MILLISECOND >
                    2 * settings.peer_timeout);
    }
    assert_int_equal(connections, 2);
    close_end(&ends[0]);
    close_end(&ends[1]);
}

/* UCX 1.13 takes no IPv6 address on loopback. */
TEST(ipv4_never_stands_in_for_ipv6)
{
    struct end ends[2] = {{.transport = transport_open(PATH_TCP, "lo", AF_INET, &settings, 1)},
                          {.transport = transport_open(PATH_TCP, "lo", AF_INET6, &settings, 1)}};
    prepare(&ends[0]);
    if (ends[1].transport) {
        prepare(&ends[1]);
        assert_false(connect_end(&ends[0], &ends[1]));
        close_end(&ends[1]);
    }
    assert_contains(convoy_last_error(), "IPv6");
    close_end(&ends[0]);
}

TEST(a_lack_of_descriptors_fails_one_rail_and_spares_the_listener)
{
    struct end ends[2];
    struct rlimit limit;
    open_ends(ends, PATH_TCP);
    begin_rail(ends);
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1, limit.rlim_max}), 0);
    while (!ends[0].rail->error && !ends[1].rail->error)
        step(&ends[0]), step(&ends[1]);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_contains(ends[ends[0].rail->error == NULL].rail->error, "ulimit -n");
    close_rail(&ends[0]);
    close_rail(&ends[1]);
    open_rail(ends);
    close_end(&ends[0]);
    close_end(&ends[1]);
}

static bool accept_fails;

/* In place of the C library's, for UCX: as if another thread had just taken the last descriptor.
 * NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int accept(int listener, __SOCKADDR_ARG address, socklen_t *size)
{
    errno = EMFILE;
    return accept_fails ? -1 : accept4(listener, address, size, 0);
}

TEST(a_transport_whose_listener_ucx_has_closed_is_spent)
{
    struct end ends[2], later[2];
    open_ends(ends, PATH_TCP);
    begin_rail(ends);
    accept_fails = true;
    while (!ends[0].transport->spent && !ends[1].transport->spent)
        step(&ends[0]), step(&ends[1]);
    accept_fails = false;
    assert_contains(ends[ends[1].transport->spent].rail->error, "ulimit -n");
    open_ends(later, PATH_TCP);
    close_end(&ends[0]);
    close_end(&ends[1]);
    open_rail(later);
    close_end(&later[0]);
    close_end(&later[1]);
}

TEST(a_peer_cannot_have_blocks_mapped_without_end)
{
    struct end ends[2];
    open_ends(ends, PATH_SHM);
    open_rail(ends);
    struct region *region = ends[1].transport->methods->allocate(ends[1].transport, KIB);
    struct reader key = reader_of(region->key.data, region->key.size);
    for (uint64_t id = 0; id < 300; id++)
        assert_int_equal(ends[0].rail->bulk->map(ends[0].rail, id, KIB, key), id < 256);
    ends[1].transport->methods->release(ends[1].transport, region);
    close_end(&ends[0]);
    close_end(&ends[1]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(either_end_may_go_at_any_step_of_an_opening),
        cmocka_unit_test(an_offer_of_memory_that_has_gone_is_refused),
        cmocka_unit_test(closed_rails_leave_nothing_though_the_peer_never_answers),
        cmocka_unit_test(a_full_rail_is_unfinished_until_its_last_byte_has_left),
        cmocka_unit_test(the_kernel_outwaits_peer_timeout),
        cmocka_unit_test(ipv4_never_stands_in_for_ipv6),
        cmocka_unit_test(a_lack_of_descriptors_fails_one_rail_and_spares_the_listener),
        cmocka_unit_test(a_transport_whose_listener_ucx_has_closed_is_spent),
        cmocka_unit_test(a_peer_cannot_have_blocks_mapped_without_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
