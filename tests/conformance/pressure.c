/* Cases for back-pressure: unreceived messages make their senders wait, and nothing else. */
#include "suite.h"

enum { BACKLOG_TAG = 1, URGENT_TAG = 2 };

/* Far more sends from each rank to rank 0 than it may hold. */
struct backlog {
    struct transfer *sends;
    size_t count, size;
};

static struct backlog pile_up(const struct job *job, size_t count, size_t size)
{
    describe_trial("behind %zu messages of %zu bytes", count, size);
    struct backlog backlog = {allocate(count * sizeof *backlog.sends), count, size};
    for (size_t i = 0; i < count && job->rank != 0; i++)
        backlog.sends[i] = start_send(job, 0, BACKLOG_TAG, size, i);
    side_barrier();
    return backlog;
}

static void drain(const struct job *job, struct backlog *backlog)
{
    side_barrier();
    for (size_t i = 0; i < backlog->count; i++) {
        if (job->rank != 0)
            finish_transfer(&backlog->sends[i], i);
        for (int from = 1; from < job->size && job->rank == 0; from++)
            recv_bytes(job, (convoy_id)from, BACKLOG_TAG, backlog->size, i);
    }
    free(backlog->sends);
}

static void behind_backlogs(struct job *job, void (*pass)(struct job *))
{
    static const size_t shapes[][2] = {{3000, 4000}, {20000, 8}};
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        struct backlog backlog = pile_up(job, shapes[i][0], shapes[i][1]);
        pass(job);
        drain(job, &backlog);
    }
}

static void pass_receives(struct job *job)
{
    for (unsigned trial = 0; trial < 8; trial++) {
        size_t size = trial & 1 ? MIB : 8;
        bool posted_first = trial & 2, any_source = trial & 4;
        if (job->rank != 0) {
            if (posted_first)
                side_barrier();
            struct transfer send = start_send(job, 0, URGENT_TAG, size, trial);
            if (!posted_first)
                side_barrier();
            finish_transfer(&send, trial);
        }
        for (int from = 1; from < job->size && job->rank == 0; from++) {
            if (from == 1 && !posted_first)
                side_barrier();
            struct transfer recv =
                start_recv(job, any_source ? CONVOY_ANY_PEER : (convoy_id)from, URGENT_TAG, size);
            if (from == 1 && posted_first)
                side_barrier();
            finish_transfer(&recv, trial);
        }
        side_barrier();
    }
}

static void pass_probe(struct job *job)
{
    if (job->rank != 0)
        EXPECT_OK(convoy_send_message(job->member, 0, URGENT_TAG, NULL, 0, "stop", 5, NULL));
    for (int from = 1; from < job->size && job->rank == 0; from++) {
        convoy_message *message;
        EXPECT_OK(convoy_probe(job->member, CONVOY_ANY_PEER, URGENT_TAG, -1, &message));
        EXPECT_TEXT(convoy_message_meta(message, NULL), "stop");
        convoy_message_discard(message);
    }
}

static void pass_group_traffic(struct job *job)
{
    struct sample sample = sample_bytes(MIB, (uint64_t)job->rank);
    EXPECT_OK(convoy_barrier(job->world, NULL));
    EXPECT_OK(convoy_broadcast(job->world, &sample.tensor, 1, NULL));
    EXPECT_OK(convoy_allreduce(job->world, &sample.tensor, &sample.tensor, CONVOY_AND, NULL));
    if (job->rank == 0)
        EXPECT_OK(convoy_group_recv(job->world, 1, BACKLOG_TAG, &sample.tensor, NULL, NULL));
    if (job->rank == 1)
        EXPECT_OK(convoy_group_send(job->world, 0, BACKLOG_TAG, &sample.tensor, NULL));
    expect_commit(job->world, true, true);
    sample_finish(&sample, 1);
}

/* A send that waits for room can be withdrawn without the receiver's help. */
static void pass_cancel(struct job *job)
{
    if (job->rank == 0)
        return;
    struct transfer send = start_send(job, 0, BACKLOG_TAG, LARGE, 0);
    EXPECT_OK(convoy_cancel(send.request));
    EXPECT_STATUS(convoy_wait(send.request), CONVOY_ERR_CANCELLED);
    sample_free(&send.sample);
}

static void posted_recv(struct job *job)
{
    behind_backlogs(job, pass_receives);
}

static void probe(struct job *job)
{
    behind_backlogs(job, pass_probe);
}

static void group_traffic(struct job *job)
{
    behind_backlogs(job, pass_group_traffic);
}

static void cancel(struct job *job)
{
    behind_backlogs(job, pass_cancel);
}

/* Receives take a backlog of many tags from its far end, and each tag keeps its order. */
static void against_the_order(struct job *job)
{
    enum { TAGS = 40, EACH = 60 };
    struct transfer *sends = allocate(sizeof *sends * TAGS * EACH);
    size_t lengths[EACH];
    for (size_t turn = 0; turn < EACH; turn++)
        lengths[turn] = (size_t)draw_count(&job->common, CONVOY_UINT8, 16);
    for (size_t i = 0; i < (size_t)TAGS * EACH; i++)
        sends[i] = start_send(job, job->next, i % TAGS, lengths[i / TAGS], i);
    for (size_t tag = TAGS; tag-- > 0;)
        for (size_t turn = 0; turn < EACH; turn++)
            recv_bytes(job, job->previous, tag, lengths[turn], turn * TAGS + tag);
    for (size_t i = 0; i < (size_t)TAGS * EACH; i++)
        finish_transfer(&sends[i], i);
    free(sends);
}

enum { CHURN = 1500, CHURN_TAGS = 5 };

static struct sample numbered_sample(int64_t length, int64_t number)
{
    struct sample sample = sample_vector(CONVOY_INT64, length);
    unsigned char *bytes = sample_load(&sample);
    memcpy(bytes, &number, sizeof number);
    sample_store(&sample, bytes);
    free(bytes);
    return sample;
}

static int64_t number_of(const struct sample *sample)
{
    int64_t number;
    unsigned char *bytes = sample_load(sample);
    memcpy(&number, bytes, sizeof number);
    free(bytes);
    return number;
}

/* Starts sends whose first number is their index, and tries to withdraw one in three a little
 * later. Tag 0 is received last, so the sender stays short of room. */
static void send_and_withdraw(struct job *job, const int64_t *lengths, bool *sent)
{
    struct transfer *sends = allocate(CHURN * sizeof *sends);
    for (int i = 0; i < CHURN; i++) {
        struct sample *sample = &sends[i].sample;
        *sample = numbered_sample(lengths[i % CHURN_TAGS], i);
        EXPECT_OK(convoy_send(job->member, 0, (convoy_tag)i % CHURN_TAGS, &sample->tensor,
                              &sends[i].request));
        if (one_in(&job->own, 3))
            EXPECT_OK(convoy_cancel(sends[i - draw_below(&job->own, i < 8 ? 1 : 8)].request));
        if (one_in(&job->own, 20))
            sleep_us(50);
    }
    for (convoy_tag tag = CHURN_TAGS; tag-- > 0;) {
        struct sample last = numbered_sample(lengths[tag], CHURN);
        EXPECT_OK(convoy_send(job->member, 0, tag, &last.tensor, NULL));
        sample_free(&last);
    }
    for (int i = 0; i < CHURN; i++) {
        convoy_status status = convoy_wait(sends[i].request);
        sent[i] = status == CONVOY_OK;
        EXPECT(sent[i] || status == CONVOY_ERR_CANCELLED);
        sample_free(&sends[i].sample);
    }
    free(sends);
}

/* Takes each tag up to its last message, with receives of which half are cancelled at once. */
static void receive_and_withdraw(struct job *job, const int64_t *lengths, bool *received)
{
    for (convoy_tag tag = CHURN_TAGS; tag-- > 0;) {
        struct sample sample = sample_vector(CONVOY_INT64, lengths[tag]);
        for (int64_t last = -1; last < CHURN;) {
            convoy_request *request;
            convoy_id from = one_in(&job->own, 2) ? 1 : CONVOY_ANY_PEER;
            EXPECT_OK(convoy_recv(job->member, from, tag, &sample.tensor, NULL, &request));
            bool cancels = one_in(&job->own, 2);
            if (cancels)
                EXPECT_OK(convoy_cancel(request));
            convoy_status status = convoy_wait(request);
            if (cancels && status == CONVOY_ERR_CANCELLED)
                continue;
            EXPECT_OK(status);
            int64_t index = number_of(&sample);
            EXPECT(index > last && index <= CHURN);
            last = index;
            received[index] = index < CHURN;
        }
        sample_free(&sample);
    }
}

/* Exactly the sends that succeed are received, in order, while both ends cancel under pressure. */
static void churn(struct job *job)
{
    for (int round = 0; round < 3; round++) {
        describe_trial("round %d", round);
        int64_t lengths[CHURN_TAGS] = {2000};
        for (int tag = 1; tag < CHURN_TAGS; tag++)
            lengths[tag] = 1 + draw_count(&job->common, CONVOY_INT64, 18);
        bool delivered[CHURN + 1] = {0};
        if (job->rank == 0)
            receive_and_withdraw(job, lengths, delivered);
        else
            send_and_withdraw(job, lengths, delivered);
        side_expect_same(delivered, sizeof delivered);
        side_barrier();
    }
}

const struct test_case pressure_cases[] = {
    {"pressure.posted_recv", posted_recv, 2, 3},
    {"pressure.probe", probe, 2, 2},
    {"pressure.group_traffic", group_traffic, 2, 3},
    {"pressure.cancel", cancel, 2, 2},
    {"pressure.churn", churn, 2, 2},
    {"pressure.against_the_order", against_the_order, 1, 2},
    {0},
};
