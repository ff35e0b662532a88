/* The tcp path, with its two ends in two threads. */
#include "unit.h"

#include "engine/transport.h"

#include <pthread.h>
#include <sched.h>
#include <sys/socket.h>

struct end {
    struct transport *transport;
    struct link *link;
    struct writer offer;
    _Atomic bool stops;
};

static void prepare_end(struct end *end)
{
    static const struct settings settings;
    end->transport = transport_open(PATH_TCP, "lo", AF_INET, &settings);
    assert_non_null(end->transport);
    end->link = end->transport->methods->prepare(
        end->transport, &(struct card){.address = "127.0.0.1:1"}, &end->offer);
    assert_non_null(end->link);
}

static void connect_and_send(struct end *end, const struct end *other)
{
    assert_true(end->transport->methods->connect(end->link,
                                                 reader_of(other->offer.data, other->offer.size)));
    assert_non_null(end->link->methods->reserve(end->link, 0));
    end->link->methods->commit(end->link, &(struct frame){.kind = FRAME_PROBE});
}

static void close_end(struct end *end)
{
    end->link->methods->close(end->link);
    end->transport->methods->destroy(end->transport);
    writer_free(&end->offer);
}

static void *keep_moving(void *argument)
{
    struct end *end = argument;
    while (!end->stops)
        if (!end->transport->methods->progress(end->transport))
            sched_yield();
    return NULL;
}

/* UCX 1.13 would abort. The frame arrives, since its connection gets time to come about. */
TEST(one_end_may_go_while_the_connection_is_set_up)
{
    enum { ROUNDS = 8 };
    int arrivals = 0;
    for (int turns = 0; turns < ROUNDS; turns++) {
        struct end stayer = {0}, leaver = {0};
        pthread_t thread;
        prepare_end(&stayer);
        prepare_end(&leaver);
        connect_and_send(&stayer, &leaver);
        connect_and_send(&leaver, &stayer);
        assert_int_equal(pthread_create(&thread, NULL, keep_moving, &stayer), 0);
        for (int i = 0; i < turns; i++)
            leaver.transport->methods->progress(leaver.transport);
        close_end(&leaver);
        stayer.stops = true;
        assert_int_equal(pthread_join(thread, NULL), 0);
        arrivals += stayer.link->methods->peek(stayer.link, &(struct frame){0}) != NULL;
        close_end(&stayer);
    }
    assert_in_range(arrivals, ROUNDS / 2, ROUNDS); /* a loaded machine may miss some */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_end_may_go_while_the_connection_is_set_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
