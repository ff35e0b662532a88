/* Cases for what programs that come from MPI lean on: short messages, probes in groups, absent
 * neighbours, waiting for all, and MPI's own progress. */
#include "suite.h"

#include <convoy_mpi.h>

static convoy_tensor at_most(convoy_tensor tensor)
{
    tensor.at_most = true;
    return tensor;
}

/* The receive is posted before or after the send, into a tensor of any layout. */
static void pass_short(struct job *job, int64_t count, int64_t room, bool posts_first)
{
    describe_trial("%lld of %lld", (long long)count, (long long)room);
    uint64_t key = draw(&job->common);
    struct sample sent = sample_random(&job->own, CONVOY_INT16, count);
    struct sample got = sample_random(&job->own, CONVOY_INT16, room);
    sample_fill(&sent, key);
    sample_fill(&got, key + 1);
    unsigned char *wanted = sample_load(&got), *bytes = sample_load(&sent);
    memcpy(wanted, bytes, sent.size);

    convoy_request *requests[2] = {0};
    convoy_envelope envelope;
    convoy_tensor into = at_most(got.tensor);
    for (int turn = 0; turn < 2; turn++) {
        if ((turn == 0) == posts_first)
            EXPECT_OK(
                convoy_group_recv(job->world, CONVOY_ANY_RANK, 3, &into, &envelope, &requests[0]));
        else
            EXPECT_OK(convoy_group_send(job->world, (int)job->next, 3, &sent.tensor, &requests[1]));
        if (turn == 0)
            side_barrier();
    }
    EXPECT_OK(convoy_wait_all(requests, 2));
    EXPECT(!requests[0] && !requests[1] && envelope.rank == (int)job->previous);
    EXPECT_EQUAL(envelope.count, count);
    sample_expect(&got, wanted);
    free(wanted);
    free(bytes);
    sample_free(&sent);
    sample_free(&got);
}

static void short_messages(struct job *job)
{
    static const int64_t counts[][2] = {
        {0, 0}, {0, 6}, {5, 6}, {6, 6}, {7, MIB}, {MIB / 4 + 1, MIB}, {3 * MIB / 2 + 1, 3 << 20}};
    for (size_t i = 0; i < 2 * LENGTH(counts); i++)
        pass_short(job, counts[i / 2][0], counts[i / 2][1], i % 2);
}

static void long_message_stays(struct job *job)
{
    int32_t numbers[4] = {1, 2, 3, 4}, got[4] = {0};
    convoy_tensor four = convoy_vector(numbers, CONVOY_INT32, 4);
    convoy_tensor into = at_most(convoy_vector(got, CONVOY_INT32, 3));
    convoy_envelope envelope;
    EXPECT_REFUSED(convoy_send(job->member, job->next, 0, &into, NULL), "at_most");
    EXPECT_OK(convoy_send(job->member, job->next, 0, &four, NULL));
    EXPECT_STATUS(convoy_recv(job->member, job->previous, 0, &into, &envelope, NULL),
                  CONVOY_ERR_MISMATCH);
    EXPECT(envelope.count == 4 && got[0] == 0);
    into = convoy_vector(got, CONVOY_INT32, 4);
    envelope.count = 0;
    EXPECT_OK(convoy_recv(job->member, job->previous, 0, &into, &envelope, NULL));
    EXPECT(envelope.count == 4 && got[3] == 4);
}

/* The group's ranks are the reverse of the ids. */
static void probe_in_group(struct job *job)
{
    convoy_group *group;
    convoy_message *message;
    EXPECT_OK(convoy_group_split(job->world, NULL, 0, -job->rank, &group));
    int rank = convoy_rank(group), next = (rank + 1) % job->size,
        previous = (rank + job->size - 1) % job->size;
    struct sample sent = sample_bytes(LARGE + (size_t)rank, 1), small = sample_bytes(3, 2);
    convoy_request *send;
    EXPECT_OK(convoy_group_send(group, next, 8, &small.tensor, NULL));
    EXPECT_OK(convoy_group_send(group, next, 9, &sent.tensor, &send));

    EXPECT_OK(convoy_group_probe(group, CONVOY_ANY_RANK, 9, -1, &message));
    convoy_envelope envelope = convoy_message_envelope(message);
    EXPECT(envelope.rank == previous && envelope.peer == convoy_id_of(group, previous));
    struct sample got = sample_vector(CONVOY_UINT8, envelope.count);
    EXPECT_EQUAL(got.count, LARGE + previous);
    EXPECT_OK(convoy_message_recv(message, &got.tensor, 1, NULL));
    sample_finish(&got, 1);
    expect_no_message(job, 0);
    EXPECT_STATUS(convoy_group_probe(job->world, CONVOY_ANY_RANK, 8, 0, &message),
                  CONVOY_ERR_TIMEOUT);
    EXPECT_OK(convoy_group_probe(group, previous, CONVOY_ANY_TAG, -1, &message));
    convoy_message_discard(message);
    EXPECT_OK(convoy_wait(send));

    /* Both count as received, or the change of membership would spoil the step. */
    convoy_verdict verdict;
    if (rank == 1)
        convoy_retire(group);
    EXPECT_OK(convoy_commit(group, true, &verdict));
    EXPECT(verdict.committed);
    sample_free(&sent);
    sample_free(&small);
    free_together(group);
}

static void claim_across_a_change(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    convoy_message *message = NULL;
    convoy_verdict verdict;
    int64_t number = 5;
    convoy_tensor tensor = convoy_vector(&number, CONVOY_INT64, 1);
    if (job->rank == 0) {
        EXPECT_OK(convoy_group_probe(group, 1, 0, -1, &message));
    } else {
        EXPECT_OK(convoy_group_send(group, 0, 0, &tensor, NULL));
        convoy_retire(group);
    }
    EXPECT_OK(convoy_commit(group, true, &verdict));
    EXPECT(!verdict.committed && verdict.removed == 1);
    if (message)
        EXPECT_STATUS(convoy_message_recv(message, &tensor, 1, NULL), CONVOY_ERR_CANCELLED);
    free_together(group);
}

static void transfer_with_nobody(struct job *job, int nobody)
{
    convoy_request *requests[5];
    convoy_envelope envelope = {.count = 1};
    convoy_message *message;
    EXPECT_OK(convoy_group_send(job->world, nobody, 0, NULL, NULL));
    EXPECT_OK(convoy_group_recv(job->world, nobody, 0, NULL, &envelope, NULL));
    EXPECT(envelope.rank == CONVOY_NO_RANK && envelope.peer == CONVOY_NO_PEER &&
           envelope.count == 0);
    EXPECT_OK(convoy_group_probe(job->world, nobody, 0, -1, &message));
    EXPECT(!message && convoy_id_of(job->world, nobody) == CONVOY_NO_PEER);
    EXPECT_OK(convoy_probe(job->member, CONVOY_NO_PEER, 0, -1, &message));
    EXPECT_OK(convoy_group_send(job->world, nobody, 0, NULL, &requests[0]));
    EXPECT_OK(convoy_group_recv(job->world, nobody, 0, NULL, NULL, &requests[1]));
    EXPECT_OK(convoy_send(job->member, CONVOY_NO_PEER, 0, NULL, &requests[2]));
    EXPECT_OK(convoy_recv(job->member, CONVOY_NO_PEER, 0, NULL, NULL, &requests[3]));
    EXPECT_OK(convoy_send_message(job->member, CONVOY_NO_PEER, 0, NULL, 0, NULL, 0, &requests[4]));
    EXPECT_OK(convoy_cancel(requests[1]));
    EXPECT(ends_within(requests[0], 0));
    EXPECT_OK(convoy_wait_all(requests + 1, 4));
}

/* A message waits all along, which a wildcard would take. */
static void check_ranks(struct job *job, int any_source, int proc_null)
{
    int64_t number = job->rank;
    convoy_tensor tensor = convoy_vector(&number, CONVOY_INT64, 1);
    EXPECT_OK(convoy_group_send(job->world, job->rank, 0, &tensor, NULL));
    transfer_with_nobody(job, CONVOY_NO_RANK);
    transfer_with_nobody(job, proc_null);
    EXPECT_REFUSED(convoy_group_send(job->world, any_source, 0, &tensor, NULL), "`to`");
    number = -1;
    EXPECT_OK(convoy_group_recv(job->world, any_source, 0, &tensor, NULL, NULL));
    EXPECT_EQUAL(number, job->rank);
}

static void no_rank(struct job *job)
{
    check_ranks(job, MPI_ANY_SOURCE, MPI_PROC_NULL);
    struct job other = *job; /* as if compiled against an MPI with the two exchanged */
    EXPECT_OK(
        convoy_init_mpi_as(MPI_COMM_WORLD, MPI_PROC_NULL, MPI_ANY_SOURCE, NULL, &other.member));
    other.world = convoy_world(other.member);
    check_ranks(&other, MPI_PROC_NULL, MPI_ANY_SOURCE);
    job_leave(&other);
}

static void wait_for_all(struct job *job)
{
    int8_t byte;
    convoy_tensor tensor = convoy_vector(&byte, CONVOY_INT8, 1);
    convoy_request *requests[4] = {0};
    EXPECT_OK(convoy_wait_all(NULL, 0));
    EXPECT_OK(convoy_wait_all(requests, 4));
    EXPECT_REFUSED(convoy_wait_all(NULL, 1), "`requests`");

    /* Nothing ever comes for the first. */
    EXPECT_OK(convoy_recv(job->member, job->previous, 1, &tensor, NULL, &requests[0]));
    requests[3] = requests[0];
    EXPECT_REFUSED(convoy_wait_all(requests, 4), "`requests[3]`");
    EXPECT_OK(convoy_recv(job->member, job->previous, 2, &tensor, NULL, &requests[3]));
    send_number(job, job->next, 2, 7);
    EXPECT_STATUS(convoy_wait_all(requests, 4), CONVOY_ERR_MISMATCH);
    EXPECT_MENTION("tag 2");
    EXPECT(!requests[0] && !requests[3]);
    EXPECT_EQUAL(recv_number(job, job->previous, 2), 7);
}

/* Rank 1's send ends only if rank 0's MPI runs, while rank 0 waits for rank 1 in Convoy. */
static void mpi_advances(struct job *job)
{
    int level;
    MPI_Query_thread(&level);
    char *halo = allocate(LARGE);
    MPI_Request request = MPI_REQUEST_NULL;
    if (job->rank == 0)
        MPI_Irecv(halo, LARGE, MPI_BYTE, 1, 77, MPI_COMM_WORLD, &request);
    EXPECT_OK(convoy_barrier(job->world, NULL));
    if (job->rank == 1)
        MPI_Send(memset(halo, 7, LARGE), LARGE, MPI_BYTE, 0, 77, MPI_COMM_WORLD);
    if (level != MPI_THREAD_SERIALIZED)
        EXPECT_OK(convoy_barrier(job->world, NULL));
    side_wait(&request);
    /* NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): side_wait has ended it */
    EXPECT(job->rank > 1 || halo[LARGE - 1] == 7);
    free(halo);
}

const struct test_case porting_cases[] = {
    {"porting.short_messages", short_messages, 1, 3},
    {"porting.long_message_stays", long_message_stays, 1, 3},
    {"porting.probe_in_group", probe_in_group, 2, 4},
    {"porting.claim_across_a_change", claim_across_a_change, 2, 2},
    {"porting.no_rank", no_rank, 1, 2},
    {"porting.wait_for_all", wait_for_all, 1, 3},
    {"porting.mpi_advances", mpi_advances, 2, 4},
    {0},
};
