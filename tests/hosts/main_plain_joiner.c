/* Joins the job of an address file for one step. No mpirun starts it, and it links no MPI. */
#include "visit.h"

#include <stdio.h>

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s file:PATH\n", argv[0]);
        return 2;
    }
    adopt_number(100);
    convoy_member *member;
    convoy_group *world;
    EXPECT_OK(convoy_join(argv[1], NULL, &member));
    EXPECT_OK(convoy_enter(member, "world", &world));
    share_a_step(world, true);
    EXPECT_OK(convoy_leave(member));
    return 0;
}
