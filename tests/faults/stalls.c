/* Members that live but stay away: the warning and the timeout name them all, and what they do. */
#include "faults.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#define LOG_FILE RIG_SCRATCH "/log"

static void expect_in(const char *text, const char *part)
{
    if (!strstr(text, part))
        rig_fail("\"%s\" is missing from: %s", part, text);
}

static const char *read_log(void)
{
    static char text[4096];
    int fd = open(LOG_FILE, O_RDONLY);
    EXPECT(fd >= 0 && read(fd, text, sizeof text - 1) >= 0);
    close(fd);
    return text;
}

static void found_impatient(int count, rig_role *role)
{
    rig_set("timeout", "2s");
    rig_set("log", "warning");
    rig_found(count, role);
}

static convoy_group *warm_up(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    rig_mark("inside");
    rig_await("inside", convoy_size(world));
    EXPECT_OK(convoy_barrier(world, NULL));
    rig_mark("warm");
    rig_await("warm", convoy_size(world));
    return world;
}

static void expect_both_named(const char *text)
{
    expect_in(text, "ranks 2, 5 are alive, but have not come to allreduce(");
    expect_in(text, "rank 2 (member 2, ");
    expect_in(text, ") runs its own code, and last did barrier in group \"world\" ");
    expect_in(text, "rank 5 (member 5, ");
    expect_in(text, ") waits in recv(from member 0, tag ");
}

static void two_stay_away(convoy_member *member)
{
    convoy_group *world = warm_up(member);
    int rank = convoy_rank(world);
    if (rank == 5)
        EXPECT_OK(pattern_receive(member, 0, SMALL, 7));
    if (rank == 2 || rank == 5) {
        rig_await("timed out", 4);
        return;
    }
    int saved = dup(STDERR_FILENO);
    if (rank == 0)
        EXPECT(dup2(open(LOG_FILE, O_WRONLY | O_CREAT, 0600), STDERR_FILENO) >= 0);
    convoy_status status = checked_allreduce(world, SMALL);
    dup2(saved, STDERR_FILENO);
    EXPECT_STATUS(status, CONVOY_ERR_TIMEOUT);
    rig_check_blame(rig_at(2));
    expect_both_named(convoy_last_error());
    if (rank == 0) {
        expect_in(read_log(), "still waiting: ");
        expect_both_named(read_log());
        EXPECT_OK(pattern_send(member, 5, SMALL, 7));
    }
    rig_mark("timed out");
    rig_await("timed out", 4);
}

static void warning_and_timeout_name_all_that_stay_away(void)
{
    found_impatient(6, two_stay_away);
}

static void one_comes_late(convoy_member *member)
{
    convoy_group *world = warm_up(member);
    int rank = convoy_rank(world);
    if (rank == 3) {
        rig_await("timed out", 3);
        return;
    }
    /* After the roll call for the warning, and before that for the timeout. */
    if (rank == 1)
        rig_sleep_ms(700);
    EXPECT_STATUS(convoy_barrier(world, NULL), CONVOY_ERR_TIMEOUT);
    rig_check_blame(rig_at(3));
    expect_in(convoy_last_error(), "; it runs its own code, and last did barrier");
    rig_mark("timed out");
    rig_await("timed out", 3);
}

static void latecomer_is_not_blamed(void)
{
    found_impatient(4, one_comes_late);
}

static void three_skip_the_commit(convoy_member *member)
{
    convoy_group *world = warm_up(member);
    if (convoy_rank(world) == 1) {
        EXPECT_STATUS(convoy_commit(world, false, &(convoy_verdict){0}), CONVOY_ERR_TIMEOUT);
        expect_in(convoy_last_error(), "ranks 0, 2-3 are alive, but have not come to commit in");
        rig_mark("done");
    }
    stay_until_done(member);
}

static void commit_names_all_that_stay_away(void)
{
    found_impatient(4, three_skip_the_commit);
}

const rig_case stall_cases[] = {
    RIG_CASE(warning_and_timeout_name_all_that_stay_away, RIG_SHM | RIG_HOSTS),
    RIG_CASE(latecomer_is_not_blamed, RIG_SHM),
    RIG_CASE(commit_names_all_that_stay_away, RIG_SHM),
    {0},
};
