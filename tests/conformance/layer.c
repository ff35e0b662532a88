/* Cases for what event loops and layers are built on. */
#include "suite.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

static void notices(struct job *job)
{
    int ends[2];
    uint64_t token = 0;
    convoy_request *look;
    EXPECT(pipe2(ends, O_NONBLOCK) == 0);
    struct pollfd readable = {.fd = ends[0], .events = POLLIN};
    EXPECT_OK(convoy_await_message(job->member, job->previous, 4, &look));
    EXPECT_OK(convoy_notify(look, ends[1], 1234));
    EXPECT_EQUAL(poll(&readable, 1, SETTLE_MS), 0);
    side_barrier();
    send_number(job, job->next, 4, 9);
    EXPECT(poll(&readable, 1, -1) == 1 && read(ends[0], &token, sizeof token) == sizeof token);
    EXPECT(token == 1234 && ends_within(look, 0));
    EXPECT_EQUAL(recv_number(job, job->previous, 4), 9);
    close(ends[0]);
    close(ends[1]);
}

static void unclaimed_keeps_its_place(struct job *job)
{
    convoy_message *first, *second;
    for (int number = 1; number <= 3; number++)
        send_number(job, job->next, 4, number);
    EXPECT_OK(convoy_probe(job->member, job->previous, 4, -1, &first));
    EXPECT_OK(convoy_probe(job->member, job->previous, 4, -1, &second));
    convoy_message_unclaim(first);
    convoy_message_unclaim(second);
    for (int number = 1; number <= 3; number++)
        EXPECT_EQUAL(recv_number(job, job->previous, 4), number);
}

static void tags_stay_apart(struct job *job)
{
    struct transfer send = start_send(job, job->next, CONVOY_LAYER_TAG(1), 8, 5);
    EXPECT_OK(convoy_await_message(job->member, job->previous, CONVOY_LAYER_TAG(1), NULL));
    expect_no_message(job, SETTLE_MS);
    EXPECT(!ends_within(send.request, 0));
    side_barrier();
    recv_bytes(job, job->previous, CONVOY_LAYER_TAG(1), 8, 5);
    finish_transfer(&send, 5);
}

const struct test_case layer_cases[] = {
    {"layer.notices", notices, 1, 2},
    {"layer.unclaimed_keeps_its_place", unclaimed_keeps_its_place, 1, 2},
    {"layer.tags_stay_apart", tags_stay_apart, 1, 2},
    {0},
};
