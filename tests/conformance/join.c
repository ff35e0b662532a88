/* Cases for coming into a job without a launcher, for leaving it, and for the events of both. */
#include "exercise.h"

#include <convoy_mpi.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

static const char secret[] = "the secret of the conformance suite";

struct address {
    char text[512];
};

static struct address address_of_rank_0(const struct job *job)
{
    struct address address = {""};
    if (job->rank == 0)
        snprintf(address.text, sizeof address.text, "%s", convoy_address(job->member));
    side_broadcast(&address, sizeof address, 0);
    return address;
}

/* Founds a job of rank 0 alone. The other ranks get no member. */
static struct job create_on_rank_0(const struct job *parent, const char *key, const char *value)
{
    struct job job = *parent;
    job.member = NULL;
    job.world = NULL;
    if (job.rank == 0) {
        convoy_config *config = config_for(0, key, value);
        EXPECT_OK(convoy_create(config, &job.member));
        convoy_config_free(config);
        job.world = convoy_world(job.member);
    }
    return job;
}

static convoy_status join(struct job *job, const char *where, const char *key, const char *value)
{
    convoy_config *config = config_for(job->rank, key, value);
    convoy_status status = convoy_join(where, config, &job->member);
    convoy_config_free(config);
    return status;
}

static bool is_readable(int descriptor, int timeout_ms)
{
    return poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, timeout_ms) == 1;
}

static convoy_id expect_event(convoy_member *member, convoy_event_kind kind, int rank)
{
    int descriptor = convoy_event_fd(member);
    convoy_event event;
    EXPECT(descriptor >= 0 && is_readable(descriptor, -1));
    EXPECT_OK(convoy_next_event(member, 0, &event));
    EXPECT_EQUAL(event.kind, kind);
    EXPECT_TEXT(event.name, name_of_rank(rank));
    EXPECT(!is_readable(descriptor, 0));
    EXPECT_STATUS(convoy_next_event(member, 1, &event), CONVOY_ERR_TIMEOUT);
    return event.peer;
}

static void alone(struct job *parent)
{
    struct job job = create_on_rank_0(parent, NULL, NULL);
    expect_first_members(job.world, convoy_self(job.member), 1);
    expect_commit(job.world, true, true);
    job_leave(&job);
}

/* Rank 1 joins, sends and leaves, twice. Its message outlasts it, and its id is not used again. */
static void come_and_go(struct job *parent)
{
    struct job job = create_on_rank_0(parent, "secret", secret);
    struct address address = address_of_rank_0(&job);
    convoy_id visitor = 0;
    for (int visit = 0; visit < 2; visit++) {
        if (job.rank == 1) {
            EXPECT_OK(join(&job, address.text, "secret", secret));
            EXPECT(!convoy_world(job.member));
            send_number(&job, 0, 0, (int64_t)convoy_self(job.member));
            expect_path(&job, 0);
            side_barrier();
            EXPECT_OK(convoy_leave(job.member));
        } else {
            convoy_id earlier = visitor;
            char name[CONVOY_MAX_NAME];
            size_t count;
            visitor = expect_event(job.member, CONVOY_EVENT_JOINED, 1);
            EXPECT(visitor != earlier && visitor != 0);
            EXPECT_OK(convoy_members(job.member, NULL, 0, &count));
            EXPECT_EQUAL(count, 2);
            side_barrier();
            EXPECT_EQUAL(expect_event(job.member, CONVOY_EVENT_LEFT, 1), visitor);
            EXPECT_EQUAL(recv_number(&job, visitor, 0), visitor);
            EXPECT_OK(convoy_members(job.member, NULL, 0, &count));
            EXPECT_EQUAL(count, 1);
            EXPECT_OK(convoy_name_of(job.member, visitor, name));
            EXPECT_TEXT(name, name_of_rank(1));
        }
        side_barrier();
    }
    if (job.rank == 0)
        EXPECT_OK(convoy_leave(job.member));
}

/* All join by the address file, which at first is not there, and enter the world. */
static void enter_world(struct job *parent)
{
    struct address directory = {""};
    if (parent->rank == 0) {
        const char *temporary = getenv("TMPDIR");
        snprintf(directory.text, sizeof directory.text, "%s/convoy-XXXXXX",
                 temporary ? temporary : "/tmp");
        EXPECT(mkdtemp(directory.text));
    }
    side_broadcast(&directory, sizeof directory, 0);
    char where[sizeof directory + 16];
    snprintf(where, sizeof where, "file:%s/job", directory.text);
    const char *path = where + strlen("file:");

    if (parent->rank == 0)
        sleep_us(SETTLE_MS * INT64_C(1000));
    struct job job = create_on_rank_0(parent, "address_file", path);
    if (job.rank != 0) {
        EXPECT_OK(join(&job, where, NULL, NULL));
        EXPECT_OK(convoy_enter(job.member, "world", &job.world));
        EXPECT(convoy_world(job.member) == job.world);
    }
    while (convoy_size(job.world) < job.size) {
        sleep_us(1000);
        EXPECT_OK(convoy_commit(job.world, true, &(convoy_verdict){0}));
    }
    for (int trial = 0; trial < 10; trial++)
        run_exercise(plan_any(job.world, &job.common, 20), job.world);

    MPI_Comm comm;
    EXPECT_STATUS(convoy_group_to_mpi(job.world, &comm), CONVOY_ERR_UNSUPPORTED);
    job_leave(&job);
    side_barrier();
    if (job.rank == 0) {
        unlink(path);
        EXPECT_EQUAL(rmdir(directory.text), 0);
    }
}

static void denied(struct job *parent)
{
    struct job job = create_on_rank_0(parent, "secret", secret);
    struct address open = address_of_rank_0(&job), closed = address_of_rank_0(parent);
    if (job.rank == 1) {
        EXPECT_STATUS(join(&job, open.text, "secret", "not the secret of the conformance suite"),
                      CONVOY_ERR_DENIED);
        EXPECT_STATUS(join(&job, closed.text, "secret", secret), CONVOY_ERR_DENIED);
        EXPECT(join(&job, open.text, NULL, NULL) != CONVOY_OK);
        EXPECT_MENTION("secret");
        EXPECT_STATUS(join(&job, "file:/nonexistent/job", "timeout", "50ms"), CONVOY_ERR_TIMEOUT);
        EXPECT_MENTION("/nonexistent/job");
    }
    side_barrier();
    if (job.rank == 0) {
        EXPECT_STATUS(convoy_next_event(job.member, 0, &(convoy_event){0}), CONVOY_ERR_TIMEOUT);
        EXPECT_OK(convoy_leave(job.member));
    }
}

/* Rank 1 leaves with every kind of object alive and while rank 0 calls nothing. */
static void leave_abandons(struct job *parent)
{
    struct job job = job_found(parent, NULL, NULL);
    struct sample sample = sample_bytes(LARGE, 1);
    convoy_group *group = copy_of_world(&job);
    if (job.rank == 0) {
        send_number(&job, 1, 1, 1);
        send_number(&job, 1, 2, 2);
        side_barrier();
        EXPECT_EQUAL(recv_number(&job, 1, 5), 5);
        EXPECT_STATUS(convoy_recv(job.member, 1, 3, &sample.tensor, NULL, NULL),
                      CONVOY_ERR_PEER_LOST);
        expect_blame(1);
        EXPECT_STATUS(convoy_send(job.member, 1, 4, &sample.tensor, NULL), CONVOY_ERR_PEER_LOST);
        EXPECT_STATUS(convoy_barrier(job.world, NULL), CONVOY_ERR_PEER_LOST);
        expect_blame(1);
        EXPECT_OK(convoy_leave(job.member));
    } else {
        convoy_message *message;
        convoy_request *request;
        convoy_tensor nothing = convoy_vector(NULL, CONVOY_UINT8, 0);
        EXPECT_OK(convoy_probe(job.member, 0, 2, -1, &message));
        EXPECT_OK(convoy_send(job.member, 0, 3, &sample.tensor, &request));
        EXPECT_OK(convoy_recv(job.member, 0, 4, &nothing, NULL, &request));
        EXPECT_OK(convoy_barrier(group, &request));
        send_number(&job, 0, 5, 5);
        EXPECT_OK(convoy_leave(job.member));
        side_barrier();
    }
    sample_free(&sample);
}

/* Each rank leaves the moment that its last collective ends, and the others' still must. */
static void leave_at_once(struct job *parent)
{
    struct job job = job_found(parent, NULL, NULL);
    struct exercise last =
        job.size % 2
            ? plan_broadcast(job.world, &job.common, CONVOY_INT32, MIB / 4, 0)
            : plan_allreduce(job.world, &job.common, CONVOY_INT32, CONVOY_SUM, MIB / 4, true);
    start_exercise(&last, job.world, true);
    EXPECT_OK(convoy_leave(job.member));
    finish_exercise(&last);
}

const struct test_case join_cases[] = {
    {"join.alone", alone, 1, 1},
    {"join.come_and_go", come_and_go, 2, 2},
    {"join.enter_world", enter_world, 2, 4},
    {"join.denied", denied, 2, 2},
    {"leave.abandons", leave_abandons, 2, 2},
    {"leave.at_once", leave_at_once, 2, MANY},
    {0},
};
