/* Runs a fragment of the docs, the file FRAGMENT, in a job of one. Fragments check no status, so
 * this looks for an error afterwards. */
#include <convoy.h>
#include <stdio.h>

/* What fragments may use without declaring it. */
convoy_member *member;
convoy_group *world, *group;
convoy_request *request;
convoy_plan *plan;
convoy_tensor left_face, right_face, left_halo, right_halo;
int left, right, steps = 3, count = 16;
float elements[5][16];
void *device_pointer = elements[4], *stream;

void update_interior(void);
void update_boundary(void);

void update_interior(void)
{
}

void update_boundary(void)
{
}

int main(void)
{
    if (convoy_create(NULL, &member) != CONVOY_OK) {
        (void)fprintf(stderr, "%s\n", convoy_last_error());
        return 1;
    }
    world = group = convoy_world(member);
    convoy_tensor *faces[] = {&left_face, &right_face, &left_halo, &right_halo};
    for (int i = 0; i < 4; i++)
        *faces[i] = convoy_vector(elements[i], CONVOY_FLOAT32, count);
    convoy_set_error(CONVOY_OK, "");
#ifdef FRAGMENT
#include FRAGMENT
#endif
    if (convoy_last_error()[0]) {
        (void)fprintf(stderr, "%s\n", convoy_last_error());
        return 1;
    }
    convoy_plan_free(plan);
    return convoy_leave(member);
}
