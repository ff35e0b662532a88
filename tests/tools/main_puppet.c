/* A member that does what its arguments say, in order, for the tools to look at:
 *
 *   create | join     through the environment's address file
 *   team N            waits for N members, and forms the group "team" of them, by seniority
 *   send R | recv R   1000 bytes with tag 7, to or from that rank; -1 is any
 *   flood R           sends it a megabyte, which waits for its receive
 *   plan R            runs a plan that receives from every rank from R on
 *   allreduce | commit
 *   repeat N          so many allreduces
 *   say WORD          prints it
 *   await FILE        stays out of Convoy until the file exists
 *   quiet             fails if a member has come or gone since the team was formed */
#include <convoy.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TEAM = 256 };

static convoy_member *member;
static convoy_group *team;

static convoy_status join(void)
{
    char where[4096];
    (void)snprintf(where, sizeof where, "file:%s", getenv("CONVOY_ADDRESS_FILE"));
    return convoy_join(where, NULL, &member);
}

static convoy_status form_team(size_t size)
{
    convoy_id ids[MAX_TEAM];
    convoy_event event;
    size_t count;
    while (convoy_members(member, ids, MAX_TEAM, &count) == CONVOY_OK && count < size)
        usleep(10000);
    while (convoy_next_event(member, 0, &event) == CONVOY_OK)
        continue;
    return convoy_group_create(member, "team", ids, size, &team);
}

static convoy_status take_plain_step(const char *step, const convoy_tensor *tensor)
{
    if (strcmp(step, "create") == 0)
        return convoy_create(NULL, &member);
    if (strcmp(step, "join") == 0)
        return join();
    if (strcmp(step, "allreduce") == 0)
        return convoy_allreduce(team, tensor, tensor, CONVOY_SUM, NULL);
    if (strcmp(step, "commit") == 0)
        return convoy_commit(team, true, &(convoy_verdict){0});
    if (strcmp(step, "quiet") != 0)
        return convoy_set_error(CONVOY_ERR_ARGUMENT, "there is no such step");
    return convoy_next_event(member, 0, &(convoy_event){0}) == CONVOY_ERR_TIMEOUT
               ? CONVOY_OK
               : convoy_set_error(CONVOY_ERR_MISMATCH, "the membership has changed");
}

static convoy_status run_plan(int first)
{
    static char bytes[MAX_TEAM];
    static convoy_edge edges[MAX_TEAM];
    convoy_plan *plan;
    size_t count = 0;
    for (int rank = first; rank < convoy_size(team); rank++)
        edges[count++] = (convoy_edge){rank, .tensor = convoy_vector(&bytes[rank], CONVOY_INT8, 1)};
    convoy_status status = convoy_plan_create(team, NULL, 0, edges, count, &plan);
    if (status == CONVOY_OK && (status = convoy_plan_start(plan)) == CONVOY_OK)
        status = convoy_plan_wait(plan);
    convoy_plan_free(plan);
    return status;
}

static convoy_status repeat(int count, const convoy_tensor *tensor)
{
    convoy_status status = CONVOY_OK;
    while (count-- > 0 && status == CONVOY_OK)
        status = take_plain_step("allreduce", tensor);
    return status;
}

/* Moves *words past the step. */
static convoy_status take_step(char ***words)
{
    static float data[1 << 18];
    convoy_tensor tensor = convoy_vector(data, CONVOY_FLOAT32, 250);
    const char *step = (*words)[0], *value = (*words)[1] ? (*words)[1] : "";
    int number = (int)strtol(value, NULL, 10);
    *words += 2;
    if (strcmp(step, "team") == 0)
        return form_team((size_t)number);
    if (strcmp(step, "plan") == 0)
        return run_plan(number);
    if (strcmp(step, "repeat") == 0)
        return repeat(number, &tensor);
    if (strcmp(step, "flood") == 0)
        tensor.shape[0] = sizeof data / sizeof *data;
    if (strcmp(step, "send") == 0 || strcmp(step, "flood") == 0)
        return convoy_send(member, convoy_id_of(team, number), 7, &tensor, NULL);
    if (strcmp(step, "recv") == 0)
        return convoy_recv(member, convoy_id_of(team, number), 7, &tensor, NULL, NULL);
    if (strcmp(step, "say") == 0) {
        puts(value);
        fflush(stdout);
    } else if (strcmp(step, "await") == 0) {
        while (access(value, F_OK) != 0)
            usleep(20000);
    } else {
        --*words;
        return take_plain_step(step, &tensor);
    }
    return CONVOY_OK;
}

int main(int argc, char **argv)
{
    for (char **words = argv + 1; words < argv + argc;) {
        const char *step = *words;
        if (take_step(&words) != CONVOY_OK) {
            fprintf(stderr, "puppet: %s: %s\n", step, convoy_last_error());
            return 1;
        }
    }
    return convoy_leave(member) != CONVOY_OK;
}
