/* Cases for requests: collecting them, and their progress while nobody does. */
#include "suite.h"

static void test(struct job *job)
{
    struct transfer recv = start_recv(job, job->previous, 0, 300);
    bool done = true;
    EXPECT_OK(convoy_test(recv.request, &done));
    EXPECT(!done);
    side_barrier();
    send_bytes(job, job->next, 0, 300, 1);
    while (!ends_within(recv.request, 1000))
        continue;
    sample_finish(&recv.sample, 1);

    describe_trial("a request that fails");
    recv = start_recv(job, job->previous, 1, 300);
    EXPECT_OK(convoy_cancel(recv.request));
    convoy_status status;
    do
        status = convoy_test(recv.request, &done);
    while (!done && status == CONVOY_OK);
    EXPECT(done);
    EXPECT_STATUS(status, CONVOY_ERR_CANCELLED);
    sample_free(&recv.sample);
}

static void poll_requests(struct job *job)
{
    struct transfer recv = start_recv(job, job->previous, 0, 300);
    struct transfer withdrawn = start_recv(job, job->previous, 1, 300);
    convoy_request *requests[] = {NULL, withdrawn.request, recv.request};
    size_t index;
    EXPECT_STATUS(convoy_poll(requests, 3, 0, &index), CONVOY_ERR_TIMEOUT);
    EXPECT_STATUS(convoy_poll(requests, 3, 5, &index), CONVOY_ERR_TIMEOUT);
    EXPECT_EQUAL(index, 3);
    side_barrier();
    send_bytes(job, job->next, 0, 300, 1);
    EXPECT_OK(convoy_poll(requests, 3, -1, &index));
    EXPECT_EQUAL(index, 2);
    finish_transfer(&recv, 1);

    describe_trial("a request that fails");
    EXPECT_OK(convoy_cancel(withdrawn.request));
    EXPECT_OK(convoy_poll(requests, 2, -1, &index));
    EXPECT_EQUAL(index, 1);
    EXPECT_STATUS(convoy_wait(withdrawn.request), CONVOY_ERR_CANCELLED);
    sample_free(&withdrawn.sample);
}

/* Only one message is under way at a time, so which request must end is known. */
static void wait_any(struct job *job)
{
    enum { COUNT = 9 };
    struct transfer recvs[COUNT];
    convoy_request *requests[COUNT + 2] = {0};
    for (size_t i = 0; i < COUNT; i++) {
        recvs[i] = start_recv(job, job->previous, i, (size_t)4 << 2 * i);
        requests[i + 1] = recvs[i].request;
    }
    size_t index;
    for (size_t turn = 0; turn < COUNT; turn++) {
        size_t i = (turn * 4 + 5) % COUNT;
        side_barrier();
        send_bytes(job, job->next, i, recvs[i].sample.size, i);
        EXPECT_OK(convoy_wait_any(requests, LENGTH(requests), &index));
        EXPECT_EQUAL(index, i + 1);
        EXPECT(!requests[index]);
        sample_finish(&recvs[i].sample, i);
    }
    EXPECT_REFUSED(convoy_wait_any(requests, LENGTH(requests), &index), "requests");
    EXPECT_EQUAL(index, LENGTH(requests));
}

/* Each request ends once, with its own status, whatever its kind. */
static void wait_any_mixed(struct job *job)
{
    enum { SEND, RECV, WITHDRAWN, BARRIER, COUNT };
    struct transfer transfers[] = {
        [SEND] = start_send(job, job->next, 0, MIB, 1),
        [RECV] = start_recv(job, job->previous, 0, MIB),
        [WITHDRAWN] = start_recv(job, job->previous, 1, 8),
    };
    convoy_request *requests[COUNT];
    for (size_t i = 0; i < LENGTH(transfers); i++)
        requests[i] = transfers[i].request;
    EXPECT_OK(convoy_barrier(job->world, &requests[BARRIER]));
    EXPECT_OK(convoy_cancel(requests[WITHDRAWN]));

    unsigned ended = 0;
    for (int i = 0; i < COUNT; i++) {
        size_t index;
        convoy_status status = convoy_wait_any(requests, COUNT, &index);
        EXPECT_STATUS(status, index == WITHDRAWN ? CONVOY_ERR_CANCELLED : CONVOY_OK);
        EXPECT(index < COUNT);
        ended |= 1U << index;
    }
    EXPECT_EQUAL(ended, (1U << COUNT) - 1);
    sample_finish(&transfers[SEND].sample, 1);
    sample_finish(&transfers[RECV].sample, 1);
    sample_free(&transfers[WITHDRAWN].sample);
}

static void descriptors_are_copied(struct job *job)
{
    enum { COUNT = 60000 };
    struct sample source = sample_random(&job->own, CONVOY_INT32, COUNT);
    struct sample target = sample_random(&job->own, CONVOY_INT32, COUNT);
    struct sample maximum = sample_random(&job->own, CONVOY_INT32, COUNT);
    sample_fill(&source, 1);

    convoy_tensor copies[] = {source.tensor, target.tensor, maximum.tensor};
    convoy_request *requests[3];
    convoy_envelope envelope = {0};
    /* Rank 0 starts first, so nothing of its own can end before the descriptors are gone. */
    if (job->rank != 0)
        side_barrier();
    EXPECT_OK(convoy_send(job->member, job->next, 3, &copies[0], &requests[0]));
    EXPECT_OK(convoy_recv(job->member, job->previous, 3, &copies[1], &envelope, &requests[1]));
    EXPECT_OK(convoy_allreduce(job->world, &copies[0], &copies[2], CONVOY_MAX, &requests[2]));
    explicit_bzero(copies, sizeof copies);
    if (job->rank == 0)
        side_barrier();

    for (size_t i = 0; i < LENGTH(requests); i++)
        EXPECT_OK(convoy_wait(requests[i]));
    EXPECT(envelope.peer == job->previous && envelope.tag == 3);
    sample_finish(&source, 1);
    sample_finish(&target, 1);
    sample_finish(&maximum, 1);
}

/* Rank 0 blocks until its operations end. The others start theirs, and then call Convoy no more
 * until rank 0 is through. */
static void background(struct job *job)
{
    struct sample shared = sample_bytes(LARGE, 1), minimum = sample_bytes(LARGE, 2);
    convoy_request *requests[3] = {0};
    convoy_request **request = job->rank == 0 ? NULL : requests;
    struct transfer send = {0}, recv = {0};
    if (job->rank == 0) {
        recv_bytes(job, 1, 0, LARGE, 3);
        send_bytes(job, 1, 0, LARGE, 4);
    } else if (job->rank == 1) {
        send = start_send(job, 0, 0, LARGE, 3);
        recv = start_recv(job, 0, 0, LARGE);
    }
    EXPECT_OK(convoy_allreduce(job->world, &shared.tensor, &minimum.tensor, CONVOY_MIN, request));
    EXPECT_OK(convoy_broadcast(job->world, &shared.tensor, 1, request ? request + 1 : NULL));
    EXPECT_OK(convoy_barrier(job->world, request ? request + 2 : NULL));
    side_barrier();

    for (size_t i = 0; request && i < LENGTH(requests); i++)
        EXPECT_OK(convoy_wait(requests[i]));
    if (job->rank == 1) {
        finish_transfer(&send, 3);
        finish_transfer(&recv, 4);
    }
    sample_finish(&shared, 1);
    sample_finish(&minimum, 1);
}

/* The same after a pause in which the library has gone to sleep, and after a blocking call. */
static void background_after_pause(struct job *job)
{
    for (uint64_t trial = 0; trial < 20; trial++) {
        size_t size = (size_t)draw_count(&job->common, CONVOY_UINT8, 21);
        describe_trial("%zu bytes", size);
        EXPECT_OK(convoy_barrier(job->world, NULL));
        sleep_us(draw_below(&job->own, 4000));
        if (job->rank == 0) {
            send_bytes(job, 1, 0, size, trial);
            recv_bytes(job, 1, 0, size, trial);
            side_barrier();
        } else {
            struct transfer recv = start_recv(job, 0, 0, size);
            struct transfer send = start_send(job, 0, 0, size, trial);
            side_barrier();
            finish_transfer(&recv, trial);
            finish_transfer(&send, trial);
        }
    }
}

const struct test_case request_cases[] = {
    {"request.test", test, 1, 3},
    {"request.poll", poll_requests, 1, 3},
    {"request.wait_any", wait_any, 1, 3},
    {"request.wait_any_mixed", wait_any_mixed, 1, MANY},
    {"request.descriptors_are_copied", descriptors_are_copied, 1, MANY},
    {"request.background", background, 2, 4},
    {"request.background_after_pause", background_after_pause, 2, 2},
    {0},
};
