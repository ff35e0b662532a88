/* Steps that many cases share. */
#include "suite.h"

#include <convoy_mpi.h>
#include <stdio.h>

const char *name_of_rank(int rank)
{
    static char name[CONVOY_MAX_NAME];
    snprintf(name, sizeof name, "tester-%03d", rank);
    return name;
}

convoy_config *config_for(int rank, const char *key, const char *value)
{
    convoy_config *config;
    EXPECT_OK(convoy_config_create(&config));
    EXPECT_OK(convoy_config_set(config, "name", name_of_rank(rank)));
    if (key)
        EXPECT_OK(convoy_config_set(config, key, value));
    return config;
}

struct job job_found(const struct job *parent, const char *key, const char *value)
{
    struct job job = *parent;
    convoy_config *config = config_for(job.rank, key, value);
    side_barrier();
    EXPECT_OK(convoy_init_mpi(MPI_COMM_WORLD, config, &job.member));
    convoy_config_free(config);
    job.world = convoy_world(job.member);
    return job;
}

void job_leave(struct job *job)
{
    side_barrier();
    EXPECT_OK(convoy_leave(job->member));
    job->member = NULL;
}

convoy_group *copy_of_world(const struct job *job)
{
    convoy_group *group;
    EXPECT_OK(convoy_group_split(job->world, NULL, 0, 0, &group));
    return group;
}

void free_together(convoy_group *group)
{
    side_barrier();
    convoy_group_free(group);
}

void expect_path(const struct job *job, convoy_id peer)
{
    const char *wanted = peer == convoy_self(job->member) ? "self" : getenv("CONVOY_PATHS");
    if (wanted && strcmp(wanted, "mpi,tcp") == 0) {
        bool both_launched =
            convoy_self(job->member) < (convoy_id)job->size && peer < (convoy_id)job->size;
        wanted = both_launched ? "mpi" : "tcp";
    }
    convoy_path_info info;
    EXPECT_TEXT(convoy_path_to(job->member, peer), wanted ? wanted : "shm");
    EXPECT_OK(convoy_path_report(job->member, peer, &info));
    EXPECT_TEXT(info.path, wanted ? wanted : "shm");
    EXPECT(peer == convoy_self(job->member) || info.transport[0]);
}

void send_number(const struct job *job, convoy_id to, convoy_tag tag, int64_t number)
{
    convoy_tensor tensor = convoy_vector(&number, CONVOY_INT64, 1);
    EXPECT_OK(convoy_send(job->member, to, tag, &tensor, NULL));
}

int64_t recv_number(const struct job *job, convoy_id from, convoy_tag tag)
{
    int64_t number = -1;
    convoy_tensor tensor = convoy_vector(&number, CONVOY_INT64, 1);
    EXPECT_OK(convoy_recv(job->member, from, tag, &tensor, NULL, NULL));
    return number;
}

struct transfer start_send(const struct job *job, convoy_id to, convoy_tag tag, size_t size,
                           uint64_t key)
{
    struct transfer send = {.sample = sample_bytes(size, key)};
    EXPECT_OK(convoy_send(job->member, to, tag, &send.sample.tensor, &send.request));
    return send;
}

struct transfer start_recv(const struct job *job, convoy_id from, convoy_tag tag, size_t size)
{
    struct transfer recv = {.sample = sample_vector(CONVOY_UINT8, (int64_t)size)};
    EXPECT_OK(convoy_recv(job->member, from, tag, &recv.sample.tensor, NULL, &recv.request));
    return recv;
}

void finish_transfer(struct transfer *transfer, uint64_t key)
{
    EXPECT_OK(convoy_wait(transfer->request));
    sample_finish(&transfer->sample, key);
}

void send_bytes(const struct job *job, convoy_id to, convoy_tag tag, size_t size, uint64_t key)
{
    struct sample sample = sample_bytes(size, key);
    EXPECT_OK(convoy_send(job->member, to, tag, &sample.tensor, NULL));
    /* The buffer is free now, so the receiver must not see this. */
    sample_scribble(&sample);
    sample_free(&sample);
}

void recv_bytes(const struct job *job, convoy_id from, convoy_tag tag, size_t size, uint64_t key)
{
    struct sample sample = sample_vector(CONVOY_UINT8, (int64_t)size);
    EXPECT_OK(convoy_recv(job->member, from, tag, &sample.tensor, NULL, NULL));
    sample_finish(&sample, key);
}

bool ends_within(convoy_request *request, int milliseconds)
{
    int64_t deadline = now_us() + milliseconds * INT64_C(1000);
    for (;;) {
        bool done;
        EXPECT_OK(convoy_test(request, &done));
        if (done || now_us() >= deadline)
            return done;
        sleep_us(50);
    }
}

void expect_no_message(const struct job *job, int milliseconds)
{
    convoy_message *message;
    EXPECT_STATUS(
        convoy_probe(job->member, CONVOY_ANY_PEER, CONVOY_ANY_TAG, milliseconds, &message),
        CONVOY_ERR_TIMEOUT);
}

void expect_members(convoy_group *group, convoy_id self, const convoy_id *ids, int count)
{
    EXPECT_EQUAL(convoy_size(group), count);
    EXPECT_EQUAL(convoy_id_of(group, convoy_rank(group)), self);
    EXPECT_EQUAL(convoy_id_of(group, -1), CONVOY_ANY_PEER);
    EXPECT_EQUAL(convoy_id_of(group, count), CONVOY_ANY_PEER);

    uint64_t sum = derive(self, (uint64_t)convoy_rank(group)), wanted = 0;
    for (int rank = 0; rank < count; rank++) {
        EXPECT_EQUAL(convoy_id_of(group, rank), ids[rank]);
        wanted += derive(ids[rank], (uint64_t)rank);
    }
    convoy_tensor tensor = convoy_vector(&sum, CONVOY_UINT64, 1);
    EXPECT_OK(convoy_allreduce(group, &tensor, &tensor, CONVOY_SUM, NULL));
    EXPECT_EQUAL(sum, wanted);
}

void expect_first_members(convoy_group *group, convoy_id self, int count)
{
    convoy_id *ids = allocate((size_t)count * sizeof *ids);
    for (int rank = 0; rank < count; rank++)
        ids[rank] = (convoy_id)rank;
    expect_members(group, self, ids, count);
    free(ids);
}

void expect_commit(convoy_group *group, bool vote, bool committed)
{
    convoy_verdict verdict;
    EXPECT_OK(convoy_commit(group, vote, &verdict));
    EXPECT_EQUAL(verdict.committed, committed);
    EXPECT(!verdict.retired && verdict.entered == 0 && verdict.removed == 0);
}

void expect_blame(int rank)
{
    EXPECT_MENTION(name_of_rank(rank));
    EXPECT_EQUAL(convoy_last_error_peer(), rank);
}
