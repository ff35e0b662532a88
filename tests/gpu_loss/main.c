/* Two MPI ranks move GPU tensors through MPI until one kills or freezes itself in mid-message:
 *
 *     gpu_loss kill|freeze VICTIM
 *
 * Rank 0 sends. Each rank that ends as it should says so, since mpirun's status will not. */
#include "support/gpu.h"

#include <convoy_mpi.h>

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SIZE = 40 << 20 };

static unsigned char bytes[SIZE];

#define REQUIRE(condition) require(condition, #condition)
static void require(bool holds, const char *what)
{
    if (holds)
        return;
    printf("failed: %s (%s)\n", what, convoy_last_error());
    exit(1);
}

static void fill(const struct gpu_memory *memory, int value)
{
    memset(bytes, value, SIZE);
    gpu_upload(memory, bytes);
}

static bool holds_only(const struct gpu_memory *memory, int value)
{
    gpu_download(memory, bytes);
    return bytes[0] == value && memcmp(bytes, bytes + 1, SIZE - 1) == 0;
}

static convoy_request *start(convoy_member *member, const struct gpu_memory *memory, int value)
{
    convoy_tensor tensor = convoy_vector(memory->data, CONVOY_UINT8, SIZE);
    convoy_request *request;
    bool sends = convoy_self(member) == 0;
    fill(memory, sends ? value : 0);
    REQUIRE((sends ? convoy_send(member, 1, 0, &tensor, &request)
                   : convoy_recv(member, 0, 0, &tensor, NULL, &request)) == CONVOY_OK);
    return request;
}

/* With MPI funneled, parcels move only inside calls, so these leave the message under way. */
static void go_part_of_the_way(convoy_request *request)
{
    for (int i = 0; i < 12; i++) {
        bool done;
        REQUIRE(convoy_test(request, &done) == CONVOY_OK && !done);
        usleep(5000);
    }
}

/* MPI finishes what was abandoned to it in any call, so the program's own have a context. */
static void meet_in_mpi(void)
{
    CUDA_OK(cuda_use(&cuda, 0));
    MPI_Barrier(MPI_COMM_WORLD);
    CUDA_OK(cuda.CtxSetCurrent(NULL));
}

int main(int argc, char **argv)
{
    int level, rank, pid = getpid(), pids[2];
    convoy_member *member;
    convoy_path_info info;
    REQUIRE(argc == 3);
    bool freezes = strcmp(argv[1], "freeze") == 0;
    int victim = argv[2][0] == '1';
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allgather(&pid, 1, MPI_INT, pids, 1, MPI_INT, MPI_COMM_WORLD);
    gpu_start();
    struct gpu_memory memory = gpu_allocate(0, GPU_PLAIN, SIZE, true);
    REQUIRE(convoy_init_mpi(MPI_COMM_WORLD, NULL, &member) == CONVOY_OK);

    REQUIRE(convoy_wait(start(member, &memory, 1)) == CONVOY_OK && holds_only(&memory, 1));
    REQUIRE(convoy_path_report(member, (convoy_id)(1 - rank), &info) == CONVOY_OK);
    REQUIRE(strstr(info.gpu, "to MPI in GPU memory;"));
    REQUIRE(convoy_barrier(convoy_world(member), NULL) == CONVOY_OK);

    convoy_request *request = start(member, &memory, 2);
    if (rank == victim) {
        go_part_of_the_way(request);
        REQUIRE(raise(freezes ? SIGSTOP : SIGKILL) == 0);
    }
    REQUIRE(convoy_wait(request) == CONVOY_ERR_PEER_LOST);
    fill(&memory, 3);
    REQUIRE(holds_only(&memory, 3));

    if (freezes) {
        REQUIRE(rank == victim || kill(pids[victim], SIGCONT) == 0);
        meet_in_mpi();
    }
    convoy_leave(member);
    if (freezes)
        meet_in_mpi();
    REQUIRE(holds_only(&memory, 3));
    printf("rank %d has its tensor back\n", rank);
    (void)fflush(stdout);
    CUDA_OK(cuda_use(&cuda, 0));
    MPI_Finalize();
    return 0;
}
