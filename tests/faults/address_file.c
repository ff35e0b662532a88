/* Which files the setting `address_file` may replace, and what becomes of a write that fails. */
#include "faults.h"

#include <unistd.h>

#define COPY RIG_SCRATCH "/copy"

static const char *problem;

static void be_refused(void)
{
    convoy_member *member;
    EXPECT_STATUS(convoy_create(NULL, &member), CONVOY_ERR_ARGUMENT);
    EXPECT_PHRASES(convoy_last_error(), "`address_file`", RIG_ADDRESS_FILE, problem);
    rig_mark("refused");
}

static void expect_refusal(const char *words)
{
    int before = rig_marks("refused");
    rig_shell(RIG_NO_HOST, "cp " RIG_ADDRESS_FILE " " COPY);
    problem = words;
    rig_spawn(be_refused);
    rig_await("refused", before + 1);
    rig_shell(RIG_NO_HOST, "cmp " RIG_ADDRESS_FILE " " COPY);
}

static void other_files_are_not_overwritten(void)
{
    static const char *const contents[] = {"results\\n", "# only a comment\\n", "\\0\\1",
                                           "convoy-address-file 2\\n"};
    for (size_t i = 0; i < sizeof contents / sizeof *contents; i++) {
        rig_shell(RIG_NO_HOST, "printf '%s' >" RIG_ADDRESS_FILE, contents[i]);
        expect_refusal("not an address file");
    }
}

static void stay_undisturbed(convoy_member *member)
{
    rig_await("done", 1);
    expect_no_event(member);
    rig_mark("checked");
    rig_await("checked", convoy_size(convoy_world(member)));
}

/* A copy has no lock, so only the members' answers tell. */
static void living_job_keeps_its_file(void)
{
    rig_found(2, stay_undisturbed);
    rig_shell(RIG_NO_HOST, "cp " RIG_ADDRESS_FILE " " COPY " && mv " COPY " " RIG_ADDRESS_FILE);
    expect_refusal("still running");
    rig_mark("done");
}

static void stopped_job_keeps_its_file(void)
{
    rig_found(1, stay_undisturbed);
    rig_freeze(rig_at(0));
    expect_refusal("still running");
    rig_thaw(rig_at(0));
    rig_mark("done");
}

static void create_and_stay(void)
{
    convoy_member *member;
    rig_await("go", 1);
    convoy_status status = convoy_create(NULL, &member);
    EXPECT(status == CONVOY_OK || status == CONVOY_ERR_ARGUMENT);
    if (status == CONVOY_OK) {
        EXPECT_PHRASES(read_address_file(), convoy_address(member));
        rig_mark("created");
    }
    rig_mark("tried");
    rig_await("done", 1);
    if (status == CONVOY_OK)
        EXPECT_OK(convoy_leave(member));
}

static void job_on_the_loopback_of_another_host_keeps_its_file(void)
{
    rig_mark("go");
    rig_spawn(create_and_stay);
    rig_await("tried", 1);
    expect_refusal("still running");
    rig_mark("done");
}

static void start_jobs_at_once(void)
{
    enum { JOBS = 6 };
    for (int job = 0; job < JOBS; job++)
        rig_spawn(create_and_stay);
    rig_mark("go");
    rig_await("tried", JOBS);
    EXPECT_EQUAL(rig_marks("created"), 1);
    rig_mark("done");
}

static void one_of_several_jobs_makes_the_file(void)
{
    start_jobs_at_once();
}

static void one_of_several_jobs_takes_a_dead_jobs_file(void)
{
    rig_found(1, stay_until_killed);
    rig_kill(rig_at(0));
    start_jobs_at_once();
}

static void dead_job_whose_host_is_silent_loses_its_file(void)
{
    rig_found(1, stay_until_killed);
    rig_kill(rig_at(0));
    rig_partition(1, 2);
    rig_found(1, stay_undisturbed);
    EXPECT(file_lists(rig_at(1)));
    rig_mark("done");
}

static void await_a_warning(convoy_member *member)
{
    (void)member;
    WAIT_UNTIL(count_warnings() > 0);
    rig_mark("warned");
    rig_await("done", 1);
    EXPECT_PHRASES(expect_warnings(1), "`address_file`", problem);
}

/* The joiner comes by address, and is a reason to write the file again. */
static void rewrite_while(const char *obstacle, const char *words)
{
    problem = words;
    rig_set("secret", "shared");
    rig_prepare = keep_log;
    rig_found(1, await_a_warning);
    rig_prepare = NULL;
    rig_shell(RIG_NO_HOST, "%s", obstacle);
    const rig_process *joiner = rig_join(rig_at(0)->address, stay_until_done);
    rig_await("warned", 1);
    WAIT_UNTIL(joiner->inside);
}

static void expect_the_rewrite(void)
{
    WAIT_UNTIL(access(RIG_ADDRESS_FILE, F_OK) == 0 && file_lists(rig_at(1)));
    rig_mark("done");
}

static void file_that_has_become_another_is_left_until_it_goes(void)
{
    rewrite_while("echo results >" RIG_ADDRESS_FILE, "not an address file");
    rig_shell(RIG_NO_HOST, "grep -qx results " RIG_ADDRESS_FILE " && rm " RIG_ADDRESS_FILE);
    expect_the_rewrite();
}

static void write_that_fails_is_tried_again(void)
{
    rewrite_while("mount -o remount,bind,ro " RIG_SCRATCH, "cannot write");
    rig_shell(RIG_NO_HOST, "mount -o remount,bind,rw " RIG_SCRATCH);
    expect_the_rewrite();
}

const rig_case address_file_cases[] = {
    RIG_CASE(stopped_job_keeps_its_file, RIG_SHM),
    RIG_CASE(dead_job_whose_host_is_silent_loses_its_file, RIG_HOSTS),
    RIG_CASE(other_files_are_not_overwritten, RIG_SHM),
    RIG_CASE(living_job_keeps_its_file, RIG_SHM | RIG_HOSTS),
    RIG_CASE(job_on_the_loopback_of_another_host_keeps_its_file, RIG_HOSTS),
    RIG_CASE(one_of_several_jobs_makes_the_file, RIG_SHM),
    RIG_CASE(one_of_several_jobs_takes_a_dead_jobs_file, RIG_SHM),
    RIG_CASE(file_that_has_become_another_is_left_until_it_goes, RIG_SHM),
    RIG_CASE(write_that_fails_is_tried_again, RIG_SHM),
    {0},
};
