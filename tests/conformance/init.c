/* Cases for founding a job, under MPI and under a launcher of the application's own. */
#include "exercise.h"

#include <convoy_mpi.h>
#include <pthread.h>

/* The application's side of a communicator that Convoy is given: a wildcard receive that must not
 * catch Convoy's traffic, or a message that Convoy must not catch. */
static MPI_Request start_bystander(MPI_Comm comm, bool receiving, int *value)
{
    MPI_Request request;
    int rank, size;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    if (receiving)
        MPI_Irecv(value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &request);
    else
        MPI_Isend(value, 1, MPI_INT, (rank + 1) % size, 0, comm, &request);
    return request; // NOLINT(clang-analyzer-optin.mpi.MPI-Checker): the caller waits
}

static void use_communicator(struct job *job, MPI_Comm comm, bool receiving)
{
    int rank, size, sent = 42, received = 0;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    MPI_Request before = start_bystander(comm, receiving, receiving ? &received : &sent);

    convoy_member *member;
    EXPECT_OK(convoy_init_mpi(comm, NULL, &member));
    convoy_group *world = convoy_world(member);
    EXPECT_EQUAL(convoy_self(member), rank);
    expect_first_members(world, (convoy_id)rank, size);
    run_exercise(plan_allreduce(world, &job->common, CONVOY_FLOAT32, CONVOY_SUM, 70000, true),
                 world);
    MPI_Comm made;
    int comparison;
    EXPECT_OK(convoy_group_to_mpi(world, &made));
    MPI_Comm_compare(made, comm, &comparison);
    EXPECT_EQUAL(comparison, MPI_CONGRUENT);
    MPI_Comm_free(&made);
    EXPECT_OK(convoy_leave(member));

    MPI_Request after = start_bystander(comm, !receiving, receiving ? &sent : &received);
    side_wait(&before);
    side_wait(&after);
    EXPECT_EQUAL(received, sent);

    MPI_Errhandler handler;
    MPI_Comm_get_errhandler(comm, &handler);
    EXPECT(handler == MPI_ERRORS_ARE_FATAL);
    MPI_Errhandler_free(&handler);
}

/* Two jobs side by side, of the odd and the even ranks in reverse. */
static void subcommunicators(struct job *job)
{
    MPI_Comm half;
    MPI_Comm_split(MPI_COMM_WORLD, job->rank % 2, -job->rank, &half);
    use_communicator(job, half, true);
    use_communicator(job, half, false);
    MPI_Comm_free(&half);
}

static void predefined_communicators(struct job *job)
{
    use_communicator(job, MPI_COMM_SELF, true);
    use_communicator(job, MPI_COMM_WORLD, true);
}

static void communicator_freed(struct job *job)
{
    MPI_Comm comm;
    convoy_member *member;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    EXPECT_OK(convoy_init_mpi(comm, NULL, &member));
    MPI_Comm_free(&comm);
    expect_first_members(convoy_world(member), (convoy_id)job->rank, job->size);
    EXPECT_OK(convoy_group_to_mpi(convoy_world(member), &comm));
    EXPECT_OK(convoy_leave(member));
    EXPECT_EQUAL(MPI_Barrier(comm), MPI_SUCCESS);
    MPI_Comm_free(&comm);
}

static void bad_communicators(struct job *job)
{
    convoy_member *member;
    MPI_Comm between;
    EXPECT_REFUSED(convoy_init_mpi(MPI_COMM_NULL, NULL, &member), "comm");
    MPI_Intercomm_create(MPI_COMM_SELF, 0, MPI_COMM_WORLD, (int)job->next, 0, &between);
    EXPECT_REFUSED(convoy_init_mpi(between, NULL, &member), "comm");
    MPI_Comm_free(&between);
    EXPECT_REFUSED(convoy_init_mpi(MPI_COMM_SELF, NULL, NULL), "member");
    EXPECT_REFUSED(convoy_group_to_mpi(NULL, &between), "group");
    EXPECT_REFUSED(convoy_group_to_mpi(job->world, NULL), "comm");
}

/* A launcher that is told nothing of MPI, and watches how it is used. */
struct witness {
    int ranks;    /* that really run */
    int claimed;  /* the size that this rank tells Convoy */
    bool broken;  /* every gather fails */
    bool in_init; /* gathers are allowed */
    int releases;
    pthread_t thread;
};

static int gather(void *context, const void *mine, void *all, size_t size)
{
    struct witness *witness = context;
    EXPECT(witness->in_init && witness->releases == 0);
    EXPECT(pthread_equal(witness->thread, pthread_self()));
    if (witness->broken)
        return -1;
    side_expect_same(&size, sizeof size);
    void *real = allocate(size * (size_t)witness->ranks);
    side_allgather(mine, real, size);
    int known = witness->claimed < witness->ranks ? witness->claimed : witness->ranks;
    memset(all, 0, size * (size_t)witness->claimed);
    memcpy(all, real, size * (size_t)known);
    free(real);
    return 0;
}

static void release(void *context)
{
    ((struct witness *)context)->releases++;
}

static convoy_status launch(const struct job *job, struct witness *witness, convoy_member **member)
{
    witness->ranks = job->size;
    witness->claimed = witness->claimed ? witness->claimed : job->size;
    witness->thread = pthread_self();
    convoy_launcher launcher = {job->rank, witness->claimed, gather, release, .context = witness};
    convoy_config *config = config_for(job->rank, NULL, NULL);
    witness->in_init = true;
    convoy_status status = convoy_init(&launcher, config, member);
    witness->in_init = false;
    convoy_config_free(config);
    explicit_bzero(&launcher, sizeof launcher);
    EXPECT_EQUAL(witness->releases, status != CONVOY_OK);
    return status;
}

static void own_launcher(struct job *parent)
{
    struct job job = *parent;
    struct witness witness = {0};
    EXPECT_OK(launch(parent, &witness, &job.member));
    job.world = convoy_world(job.member);
    expect_first_members(job.world, (convoy_id)job.rank, job.size);

    MPI_Comm comm;
    EXPECT_STATUS(convoy_group_to_mpi(job.world, &comm), CONVOY_ERR_UNSUPPORTED);
    job_leave(&job);
    EXPECT_EQUAL(witness.releases, 1);
}

static void launcher_fails(struct job *job)
{
    convoy_member *member;
    EXPECT(launch(job, &(struct witness){.broken = true}, &member) != CONVOY_OK);
    EXPECT_MENTION("launcher");
}

static void bad_launchers(struct job *job)
{
    (void)job;
    static const struct {
        convoy_launcher launcher;
        const char *argument;
    } table[] = {
        {{.rank = -1, .size = 1, .allgather = gather}, "rank"},
        {{.rank = 1, .size = 1, .allgather = gather}, "rank"},
        {{.size = 0, .allgather = gather}, "size"},
        {{.size = 2}, "allgather"},
        {{.size = 1, .allgather = gather, .reserved = {[2] = 1}}, "reserved"},
    };
    convoy_member *member;
    EXPECT_REFUSED(convoy_init(NULL, NULL, &member), "launcher");
    for (size_t i = 0; i < LENGTH(table); i++) {
        struct witness witness = {0};
        convoy_launcher launcher = table[i].launcher;
        launcher.release = release;
        launcher.context = &witness;
        EXPECT_REFUSED(convoy_init(&launcher, NULL, &member), table[i].argument);
        EXPECT_EQUAL(witness.releases, 1);
    }
}

static void sizes_differ(struct job *job)
{
    convoy_member *member;
    struct witness witness = {.claimed = job->rank == 1 ? 57 : 0};
    EXPECT_STATUS(launch(job, &witness, &member), CONVOY_ERR_MISMATCH);
    EXPECT_MENTION("57");
    EXPECT_MENTION(" 4");
}

/* Rank 0 gathers as release 0.1.0 does. */
static void versions_differ(struct job *job)
{
    convoy_member *member;
    if (job->rank != 0) {
        EXPECT_STATUS(launch(job, &(struct witness){0}, &member), CONVOY_ERR_DENIED);
        EXPECT_MENTION("rank 0 speaks protocol version 1");
        return;
    }
    int32_t mine[114] = {1, 0, job->size}, all[2][LENGTH(mine)];
    struct witness witness = {job->size, job->size, .in_init = true, .thread = pthread_self()};
    gather(&witness, mine, all, sizeof mine);
    EXPECT(all[1][0] > 1);
}

static void bad_setting(struct job *job)
{
    convoy_member *member;
    int culprit = job->size - 1;
    if (job->rank == culprit)
        setenv("CONVOY_PEER_TIMEOUT", "soon", 1);
    EXPECT_STATUS(launch(job, &(struct witness){0}, &member), CONVOY_ERR_ARGUMENT);
    EXPECT_MENTION("soon");
    if (job->rank != culprit)
        EXPECT_EQUAL(convoy_last_error_peer(), culprit);
    EXPECT_STATUS(convoy_init_mpi(MPI_COMM_WORLD, NULL, &member), CONVOY_ERR_ARGUMENT);
    EXPECT_MENTION("soon");
    unsetenv("CONVOY_PEER_TIMEOUT");
}

const struct test_case init_cases[] = {
    {"init.subcommunicators", subcommunicators, 3, 4},
    {"init.predefined_communicators", predefined_communicators, 1, 2},
    {"init.communicator_freed", communicator_freed, 2, 2},
    {"init.bad_communicators", bad_communicators, 2, 2},
    {"init.own_launcher", own_launcher, 1, 3},
    {"init.launcher_fails", launcher_fails, 2, 2},
    {"init.bad_launchers", bad_launchers, 1, 1},
    {"init.sizes_differ", sizes_differ, 4, 4},
    {"init.versions_differ", versions_differ, 2, 2},
    {"init.bad_setting", bad_setting, 1, 3},
    {0},
};
