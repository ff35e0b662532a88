/* A user's MPI program: every rank prints the sum of the ranks, counted from one. */
#include <convoy_mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    int32_t sum;
    MPI_Comm_rank(MPI_COMM_WORLD, &sum);
    sum++;

    convoy_tensor tensor = convoy_vector(&sum, CONVOY_INT32, 1);
    convoy_member *member;
    if (convoy_init_mpi(MPI_COMM_WORLD, NULL, &member) != CONVOY_OK ||
        convoy_allreduce(convoy_world(member), &tensor, &tensor, CONVOY_SUM, NULL) != CONVOY_OK ||
        convoy_leave(member) != CONVOY_OK) {
        fprintf(stderr, "%s\n", convoy_last_error());
        return 1;
    }
    printf("sum %d\n", sum);
    return MPI_Finalize();
}
