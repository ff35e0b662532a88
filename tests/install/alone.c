/* A user's program without MPI, valid as C and as C++: founds a job of one and reduces in it. */
#include <convoy.h>
#include <stdio.h>

int main(void)
{
    float value = 3, sum = 0;
    convoy_tensor in = convoy_vector(&value, CONVOY_FLOAT32, 1);
    convoy_tensor out = convoy_vector(&sum, CONVOY_FLOAT32, 1);
    convoy_member *member;
    if (convoy_create(NULL, &member) != CONVOY_OK ||
        convoy_allreduce(convoy_world(member), &in, &out, CONVOY_SUM, NULL) != CONVOY_OK ||
        convoy_leave(member) != CONVOY_OK) {
        fprintf(stderr, "%s\n", convoy_last_error());
        return 1;
    }
    printf("version %s, sum %g\n", convoy_version(), sum);
    return 0;
}
