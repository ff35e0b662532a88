/* One rank of the jobs in mpirun.test. mpirun's status says nothing once it lets ranks die, so each
 * rank that gets past MPI_Finalize leaves a file named after it in the given directory. */
#include "visit.h"

#include <convoy_mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void expect_communicator(convoy_group *group)
{
    MPI_Comm comm;
    EXPECT_OK(convoy_group_to_mpi(group, &comm));
    int rank, size, world_rank, world_ranks[16];
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    EXPECT(rank == convoy_rank(group) && size == convoy_size(group) && size <= 16);
    MPI_Allgather(&world_rank, 1, MPI_INT, world_ranks, 1, MPI_INT, comm);
    for (int index = 0; index < size; index++)
        EXPECT_EQUAL(world_ranks[index], convoy_id_of(group, index));
    MPI_Comm_free(&comm);
}

/* Returns the victim's process id. */
static int lose_a_rank(convoy_group *world, int victim, int signal_number)
{
    convoy_verdict verdict;
    int pid = getpid();
    MPI_Bcast(&pid, 1, MPI_INT, victim, MPI_COMM_WORLD);
    EXPECT_OK(sum_ranks(world));
    MPI_Barrier(MPI_COMM_WORLD); /* so that MPI has connections to the victim too */
    EXPECT_OK(convoy_commit(world, true, &verdict));
    if (convoy_rank(world) == victim) {
        rig_sleep_ms(50); /* by when the others wait for it, and let MPI advance */
        raise(signal_number);
    }
    if (verdict.removed == 0) {
        EXPECT_STATUS(sum_ranks(world), CONVOY_ERR_PEER_LOST);
        EXPECT_EQUAL(convoy_last_error_peer(), victim);
        EXPECT_OK(convoy_commit(world, false, &verdict));
    }
    EXPECT_EQUAL(verdict.removed, 1);
    EXPECT_OK(sum_ranks(world));
    return pid;
}

static void retire_a_rank(convoy_group *world, int leaver)
{
    convoy_group *reversed;
    EXPECT_OK(
        convoy_group_split(world, NULL, convoy_rank(world) % 2, -convoy_rank(world), &reversed));
    expect_communicator(reversed);
    expect_communicator(world);

    if (convoy_rank(world) == leaver)
        convoy_retire(world);
    convoy_verdict verdict;
    EXPECT_OK(convoy_commit(world, true, &verdict));
    EXPECT_EQUAL(verdict.removed, 1);
    if (!verdict.retired)
        expect_communicator(world);
}

static void admit_a_joiner(convoy_group *world)
{
    convoy_verdict verdict = {0};
    for (; verdict.entered == 0; rig_sleep_ms(1))
        EXPECT_OK(convoy_commit(world, true, &verdict));

    MPI_Comm comm;
    EXPECT_STATUS(convoy_group_to_mpi(world, &comm), CONVOY_ERR_UNSUPPORTED);
    EXPECT(strstr(convoy_last_error(), "MPI") != NULL);
    share_a_step(world, false);
    expect_communicator(world);
}

int main(int argc, char **argv)
{
    if (argc != 4) {
        fprintf(stderr, "usage: %s DIRECTORY kill|freeze|retire|admit RANK\n", argv[0]);
        return 2;
    }
    int subject = (int)rig_parse_number("RANK", argv[3]);
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    adopt_number(rank);

    convoy_member *member;
    EXPECT_OK(convoy_init_mpi(MPI_COMM_WORLD, NULL, &member));
    int frozen = 0;
    if (strcmp(argv[2], "kill") == 0)
        lose_a_rank(convoy_world(member), subject, SIGKILL);
    else if (strcmp(argv[2], "freeze") == 0)
        frozen = lose_a_rank(convoy_world(member), subject, SIGSTOP);
    else if (strcmp(argv[2], "retire") == 0)
        retire_a_rank(convoy_world(member), subject);
    else
        admit_a_joiner(convoy_world(member));
    EXPECT_OK(convoy_leave(member));
    EXPECT(MPI_Finalize() == MPI_SUCCESS);
    if (frozen != 0 && rank == (subject == 0))
        EXPECT(kill(frozen, SIGKILL) == 0); /* mpirun would wait for it */

    char path[4096];
    snprintf(path, sizeof path, "%s/%d", argv[1], rank);
    FILE *proof = fopen(path, "w");
    EXPECT(proof != NULL && fclose(proof) == 0);
    return 0;
}
