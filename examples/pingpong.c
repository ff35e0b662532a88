/* Two ranks bounce a tensor, and each adds 1 to it. Run with: mpirun -n 2 pingpong */
#include <convoy_mpi.h>
#include <stdio.h>

static void check(convoy_status status)
{
    if (status != CONVOY_OK) {
        fprintf(stderr, "pingpong: %s\n", convoy_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

int main(int argc, char **argv)
{
    convoy_member *member;
    MPI_Init(&argc, &argv);
    check(convoy_init_mpi(MPI_COMM_WORLD, NULL, &member));
    convoy_id self = convoy_self(member), peer = self ^ 1;

    float data[2][3] = {{0}};
    convoy_tensor ball = convoy_array(data, CONVOY_FLOAT32, 2, (int64_t[]){2, 3});
    for (convoy_id turn = 0; turn < 1000; turn++) {
        if (turn % 2 == self % 2) {
            data[1][2] += 1;
            check(convoy_send(member, peer, 0, &ball, NULL));
        } else {
            check(convoy_recv(member, peer, 0, &ball, NULL, NULL));
        }
    }
    printf("rank %d counted %g hits\n", (int)self, data[1][2]);

    check(convoy_leave(member));
    return MPI_Finalize();
}
