/* Cases for convoy_send and convoy_recv: what arrives, where, and in which order. */
#include "suite.h"

/* Passes `size` bytes around the ring, with the receive posted before or after the send. */
static void pass_around(struct job *job, size_t size, bool posted_first)
{
    describe_trial("%zu bytes, receive posted %s", size, posted_first ? "first" : "last");
    uint64_t key = draw(&job->common);
    if (posted_first) {
        struct transfer recv = start_recv(job, job->previous, size, size);
        send_bytes(job, job->next, size, size, key + job->next);
        finish_transfer(&recv, key + (uint64_t)job->rank);
    } else {
        struct transfer send = start_send(job, job->next, size, size, key + job->next);
        recv_bytes(job, job->previous, size, size, key + (uint64_t)job->rank);
        finish_transfer(&send, key + job->next);
    }
}

static void every_pair(struct job *job)
{
    for (int distance = 0; distance < job->size; distance++) {
        convoy_id to = (convoy_id)((job->rank + distance) % job->size);
        convoy_id from = (convoy_id)((job->rank + job->size - distance) % job->size);
        struct transfer recv = start_recv(job, from, 1, 100);
        send_bytes(job, to, 1, 100, derive((uint64_t)job->rank, to));
        finish_transfer(&recv, derive(from, (uint64_t)job->rank));
        expect_path(job, to);
    }
}

/* Protocols change at a power of two, or a header's length below one. */
static void sizes(struct job *job)
{
    for (size_t size = 0; size <= 136; size++)
        pass_around(job, size, one_in(&job->common, 2));
    for (size_t power = 256; power <= MIB; power *= 2) {
        for (size_t size = power - 1; size <= power + 1; size++)
            pass_around(job, size, one_in(&job->common, 2));
        for (size_t header = 8; header <= 128 && power < MIB / 4; header += 8)
            pass_around(job, power - header, one_in(&job->common, 2));
    }
    pass_around(job, 3 * MIB - 1, true);
    pass_around(job, 9 * MIB + 1, false);
}

static void layouts(struct job *job)
{
    for (int trial = 0; trial < 400 / job->size; trial++) {
        convoy_dtype dtype = draw_dtype(&job->common);
        int64_t count = draw_count(&job->common, dtype, 21);
        uint64_t key = draw(&job->common);
        describe_trial("trial %d: %lld of %s", trial, (long long)count, convoy_dtype_name(dtype));

        struct transfer send = {.sample = sample_random(&job->own, dtype, count)};
        struct sample target = sample_random(&job->own, dtype, count);
        sample_fill(&send.sample, key + job->next);
        EXPECT_OK(convoy_send(job->member, job->next, 0, &send.sample.tensor, &send.request));
        EXPECT_OK(convoy_recv(job->member, job->previous, 0, &target.tensor, NULL, NULL));
        sample_finish(&target, key + (uint64_t)job->rank);
        finish_transfer(&send, key + job->next);
    }
}

/* Views of a 3 by 4 matrix whose elements are their own offsets, with the answers spelled out. */
static void views(struct job *job)
{
    static const struct {
        const char *name;
        int origin, rows, columns, row_stride, column_stride;
        int32_t wanted[6];
    } table[] = {
        {"sliced", 1, 3, 2, 4, 2, {1, 3, 5, 7, 9, 11}},
        {"transposed", 0, 2, 3, 1, 4, {0, 4, 8, 1, 5, 9}},
        {"reversed", 11, 2, 3, -4, -1, {11, 10, 9, 7, 6, 5}},
        {"expanded rows", 4, 2, 3, 0, 1, {4, 5, 6, 4, 5, 6}},
        {"expanded columns", 2, 3, 2, 4, 0, {2, 2, 6, 6, 10, 10}},
        {"sliding window", 0, 2, 3, 1, 1, {0, 1, 2, 1, 2, 3}},
    };
    int32_t matrix[12] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
    for (size_t i = 0; i < LENGTH(table); i++) {
        describe_trial("%s", table[i].name);
        convoy_tensor view = {.data = matrix + table[i].origin,
                              .dtype = CONVOY_INT32,
                              .memory = CONVOY_MEMORY_HOST,
                              .ndim = 2,
                              .shape = {table[i].rows, table[i].columns},
                              .strides = {table[i].row_stride, table[i].column_stride}};
        struct sample target = sample_vector(CONVOY_INT32, 6);
        convoy_request *request;
        EXPECT_OK(convoy_send(job->member, job->next, 0, &view, &request));
        EXPECT_OK(convoy_recv(job->member, job->previous, 0, &target.tensor, NULL, NULL));
        EXPECT_OK(convoy_wait(request));
        sample_expect(&target, table[i].wanted);

        int32_t sums[6];
        for (size_t j = 0; j < LENGTH(sums); j++)
            sums[j] = table[i].wanted[j] * job->size;
        EXPECT_OK(convoy_allreduce(job->world, &view, &target.tensor, CONVOY_SUM, NULL));
        sample_expect(&target, sums);

        EXPECT_OK(convoy_broadcast(job->world, job->rank == 0 ? &view : &target.tensor, 0, NULL));
        sample_expect(&target, job->rank == 0 ? sums : table[i].wanted);
        sample_free(&target);
    }
}

static void empty(struct job *job)
{
    convoy_tensor flat = convoy_vector(NULL, CONVOY_FLOAT32, 0);
    convoy_tensor shaped = convoy_array(NULL, CONVOY_FLOAT32, 3, (int64_t[]){5, 0, 7});
    convoy_envelope envelope = {0};
    convoy_request *request;
    EXPECT_OK(convoy_send(job->member, job->next, 9, &shaped, &request));
    EXPECT_OK(convoy_recv(job->member, CONVOY_ANY_PEER, CONVOY_ANY_TAG, &flat, &envelope, NULL));
    EXPECT_OK(convoy_wait(request));
    EXPECT(envelope.peer == job->previous && envelope.tag == 9);
    EXPECT_OK(convoy_allreduce(job->world, &flat, &shaped, CONVOY_AVG, NULL));
    EXPECT_OK(convoy_broadcast(job->world, &shaped, 0, NULL));
}

/* Tags that a narrower field or a reserved range would confuse, received against their order. */
static void tags(struct job *job)
{
    static const convoy_tag table[] = {0,         1,          UINT32_MAX,     UINT64_C(1) << 32,
                                       INT64_MAX, 1ULL << 63, UINT64_MAX - 1, 0x100000001};
    struct transfer sends[LENGTH(table)];
    for (size_t i = 0; i < LENGTH(table); i++)
        sends[i] = start_send(job, job->next, table[i], 16, i);
    for (size_t i = LENGTH(table); i-- > 0;)
        recv_bytes(job, job->previous, table[i], 16, i);
    for (size_t i = 0; i < LENGTH(table); i++)
        finish_transfer(&sends[i], i);
}

/* Small messages must not overtake large ones of their tag, whenever the receives are posted. */
static void order(struct job *job)
{
    enum { COUNT = 120, TAGS = 3 };
    struct transfer sends[COUNT], recvs[COUNT];
    size_t lengths[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        lengths[i] = (size_t)draw_count(&job->common, CONVOY_UINT8, 19);

    for (size_t i = 0; i < COUNT; i += TAGS)
        recvs[i] = start_recv(job, job->previous, 0, lengths[i]);
    for (size_t i = 0; i < COUNT; i++)
        sends[i] = start_send(job, job->next, i % TAGS, lengths[i], i);
    for (size_t tag = TAGS - 1; tag > 0; tag--)
        for (size_t i = tag; i < COUNT; i += TAGS)
            recvs[i] = start_recv(job, job->previous, tag, lengths[i]);
    for (size_t i = COUNT; i-- > 0;) {
        describe_trial("message %zu of %zu bytes", i, lengths[i]);
        finish_transfer(&recvs[i], i);
        finish_transfer(&sends[i], i);
    }
}

/* Of the receives that match a message, the one posted first gets it. */
static void posting_order(struct job *job)
{
    struct transfer recvs[] = {
        start_recv(job, CONVOY_ANY_PEER, 5, 8),
        start_recv(job, job->previous, 5, 8),
        start_recv(job, job->previous, CONVOY_ANY_TAG, 8),
        start_recv(job, CONVOY_ANY_PEER, CONVOY_ANY_TAG, 8),
        start_recv(job, job->previous, 5, 8),
    };
    for (size_t i = 0; i < LENGTH(recvs); i++)
        send_bytes(job, job->next, 5, 8, i);
    for (size_t i = 0; i < LENGTH(recvs); i++)
        finish_transfer(&recvs[i], i);
}

static void gather_from_any(struct job *job, size_t size, uint64_t each)
{
    uint64_t *received = allocate((size_t)job->size * sizeof *received);
    struct sample sample = sample_vector(CONVOY_UINT8, (int64_t)size);
    for (uint64_t i = 0; i < each * (uint64_t)(job->size - 1); i++) {
        convoy_envelope envelope = {0};
        EXPECT_OK(convoy_recv(job->member, CONVOY_ANY_PEER, CONVOY_ANY_TAG, &sample.tensor,
                              &envelope, NULL));
        EXPECT(envelope.peer > 0 && envelope.peer < (convoy_id)job->size);
        EXPECT_EQUAL(envelope.tag, 100 + envelope.peer);
        EXPECT_EQUAL(envelope.rank, CONVOY_ANY_RANK);
        sample_expect_filled(&sample, derive(envelope.peer, received[envelope.peer]++));
    }
    sample_free(&sample);
    free(received);
}

static void any_source(struct job *job)
{
    for (size_t size = 8; size <= MIB; size *= 32) {
        uint64_t each = size < KIB ? 200 : 8, self = (uint64_t)job->rank;
        describe_trial("%zu bytes", size);
        if (job->rank == 0)
            gather_from_any(job, size, each);
        for (uint64_t i = 0; i < each && job->rank != 0; i++)
            send_bytes(job, 0, 100 + self, size, derive(self, i));
        side_barrier();
    }
}

/* A receive from one peer passes over the earlier messages of others. */
static void chosen_source(struct job *job)
{
    struct transfer send = start_send(job, 0, 7, 64, (uint64_t)job->rank);
    side_barrier();
    for (int from = job->size - 1; from >= 0 && job->rank == 0; from--)
        recv_bytes(job, (convoy_id)from, 7, 64, (uint64_t)from);
    finish_transfer(&send, (uint64_t)job->rank);
}

static void to_self(struct job *job)
{
    struct job alone = *job;
    alone.next = alone.previous = convoy_self(job->member);
    for (size_t size = 1; size < LARGE; size *= 9) {
        pass_around(&alone, size, true);
        pass_around(&alone, size, false);
    }
    expect_path(job, alone.next);
}

static void large_waits(struct job *job)
{
    struct transfer send = start_send(job, job->next, 0, LARGE, 1);
    EXPECT(!ends_within(send.request, SETTLE_MS));
    side_barrier();
    recv_bytes(job, job->previous, 0, LARGE, 1);
    finish_transfer(&send, 1);
}

static void expect_wrong_recv(struct job *job, convoy_dtype dtype, int64_t count, bool posted_first)
{
    struct sample target = sample_vector(dtype, count);
    convoy_envelope envelope = {0};
    convoy_request *request;
    convoy_status status = convoy_recv(job->member, CONVOY_ANY_PEER, CONVOY_ANY_TAG, &target.tensor,
                                       &envelope, &request);
    if (posted_first)
        side_barrier();
    EXPECT_STATUS(status == CONVOY_OK ? convoy_wait(request) : status, CONVOY_ERR_MISMATCH);
    expect_blame(1);
    EXPECT_MENTION("4711");
    EXPECT_MENTION("uint8");
    EXPECT(envelope.peer == 1 && envelope.tag == 4711);
    sample_free(&target);
}

/* A refused message keeps its place ahead of the one that follows it. */
static void wrong_recv(struct job *job)
{
    for (int64_t size = 8; size <= LARGE; size *= 64) {
        describe_trial("%lld bytes", (long long)size);
        if (job->rank == 1) {
            side_barrier();
            send_bytes(job, 0, 4711, (size_t)size, 1);
            send_bytes(job, 0, 4711, (size_t)size + 1, 2);
            continue;
        }
        expect_wrong_recv(job, CONVOY_UINT8, size + 1, true);
        expect_wrong_recv(job, CONVOY_UINT8, size + 1, false);
        expect_wrong_recv(job, CONVOY_UINT8, size - 1, false);
        expect_wrong_recv(job, CONVOY_UINT8, 0, false);
        expect_wrong_recv(job, CONVOY_INT8, size, false);
        expect_wrong_recv(job, CONVOY_FLOAT64, size / 8, false);
        recv_bytes(job, 1, 4711, (size_t)size, 1);
        recv_bytes(job, 1, 4711, (size_t)size + 1, 2);
    }
}

/* The message that one posted receive refuses goes to the next. */
static void wrong_then_right(struct job *job)
{
    for (size_t size = 8; size <= LARGE; size *= 64) {
        struct transfer wrong = start_recv(job, job->previous, 0, size + 1);
        struct transfer right = start_recv(job, job->previous, 0, size);
        side_barrier();
        send_bytes(job, job->next, 0, size, size);
        finish_transfer(&right, size);
        EXPECT_STATUS(convoy_wait(wrong.request), CONVOY_ERR_MISMATCH);
        sample_free(&wrong.sample);
    }
}

const struct test_case send_cases[] = {
    {"send.every_pair", every_pair, 1, MANY},
    {"send.sizes", sizes, 1, 3},
    {"send.layouts", layouts, 1, MANY},
    {"send.views", views, 1, MANY},
    {"send.empty", empty, 1, MANY},
    {"send.tags", tags, 1, MANY},
    {"send.order", order, 1, MANY},
    {"send.posting_order", posting_order, 1, MANY},
    {"send.any_source", any_source, 2, MANY},
    {"send.chosen_source", chosen_source, 2, MANY},
    {"send.to_self", to_self, 2, 2},
    {"send.large_waits", large_waits, 1, 2},
    {"send.wrong_recv", wrong_recv, 2, 2},
    {"send.wrong_then_right", wrong_then_right, 1, 2},
    {0},
};
