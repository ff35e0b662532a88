/* What happens to a job that runs for weeks: members come and go, files vanish, programs are
 * started, and processes end untidily. */
#include "faults.h"

#include <dirent.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* ---- Turnover ---- */

enum { VISITS = 12 };

static int count_entries(const char *path)
{
    int count = 0;
    DIR *directory = opendir(path);
    while (directory && readdir(directory))
        count++;
    EXPECT(directory && closedir(directory) == 0);
    return count;
}

static int count_segments(void)
{
    int count = 0;
    char line[512];
    FILE *maps = fopen("/proc/self/maps", "re");
    EXPECT(maps != NULL);
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "/SYSV") || strstr(line, "/dev/shm/");
    (void)fclose(maps);
    return count;
}

static int count_holdings(void)
{
    return count_entries("/proc/self/fd") + count_entries("/proc/self/task") + count_segments();
}

static bool is_killed(int visit)
{
    return visit % 2 == 0;
}

static void pay_visit(convoy_member *member)
{
    exchange_with(member, 0);
    if (is_killed(rig_self->number))
        rig_idle();
}

static void host_visits(convoy_member *member)
{
    int holdings = 0;
    for (int visit = 1; visit <= VISITS; visit++) {
        expect_event(member, CONVOY_EVENT_JOINED, rig_at(visit));
        exchange_with(member, rig_at(visit)->id);
        rig_mark("exchanged");
        expect_event(member, is_killed(visit) ? CONVOY_EVENT_LOST : CONVOY_EVENT_LEFT,
                     rig_at(visit));
        if (visit == 2)
            holdings = count_holdings();
        rig_mark("visited");
    }
    WAIT_UNTIL(count_holdings() <= holdings);
}

static void turnover_leaves_no_descriptor_thread_or_segment(void)
{
    rig_create(host_visits);
    for (int visit = 1; visit <= VISITS; visit++) {
        rig_process *visitor = rig_join(RIG_WHERE, pay_visit);
        rig_await("exchanged", visit);
        if (is_killed(visit))
            rig_kill(visitor);
        rig_await("visited", visit);
    }
}

/* ---- The address file ---- */

static void meet_replacement(convoy_member *member)
{
    if (rig_self == victim)
        rig_idle();
    expect_event(member, CONVOY_EVENT_LOST, victim);
    expect_event(member, CONVOY_EVENT_JOINED, rig_at(2));
    rig_mark("done");
}

static void address_file_that_was_cleaned_away_returns_with_a_loss(void)
{
    choose_victim(2);
    rig_found(2, meet_replacement);
    WAIT_UNTIL(file_lists(rig_at(1))); /* or the founding itself may yet bring it back */
    EXPECT(unlink(RIG_ADDRESS_FILE) == 0);
    rig_kill(victim);
    rig_join(RIG_WHERE, stay_until_done);
}

static void go_on_without_file(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    if (rig_self == victim)
        rig_idle();
    EXPECT_LOSS(checked_allreduce(world, SMALL), victim);
    expect_commit(world, false, false, 1);
    WAIT_UNTIL(count_warnings() >= 2);
    EXPECT_OK(checked_allreduce(world, SMALL));
    EXPECT_PHRASES(expect_warnings(2), "setting `address_file`: cannot write");
}

static void directory_of_the_address_file_vanishes(void)
{
    EXPECT(mkdir(RIG_SCRATCH "/volume", 0700) == 0);
    rig_set("address_file", RIG_SCRATCH "/volume/job");
    rig_prepare = keep_log;
    victim = rig_at(0);
    rig_found(2, go_on_without_file);
    EXPECT(rename(RIG_SCRATCH "/volume", RIG_SCRATCH "/elsewhere") == 0);
    rig_kill(victim);
}

/* ---- Other programs, and untidy ends ---- */

static void survive_loss(convoy_member *member)
{
    EXPECT_LOSS(checked_allreduce(convoy_world(member), LARGE / 8), victim);
    expect_commit(convoy_world(member), false, false, 1);
}

/* Unlike fork, posix_spawn runs no fork handlers. */
static void start_uploader(convoy_member *member)
{
    EXPECT_OK(checked_allreduce(convoy_world(member), LARGE / 8));
    pid_t child;
    char *arguments[] = {"sleep", "600", NULL};
    if (rig_self == victim)
        EXPECT(posix_spawnp(&child, "sleep", NULL, NULL, arguments, environ) == 0);
    rig_mark("ready");
    if (rig_self == victim)
        rig_idle();
    survive_loss(member);
}

static void spawned_program_does_not_hide_its_parents_death(void)
{
    victim = rig_at(0);
    rig_found(2, start_uploader);
    rig_await("ready", 2);
    rig_kill(victim);
}

static bool exits_without_leaving;

/* LeakSanitizer asks this. What a member holds if it never leaves is no leak. */
int __lsan_is_turned_off(void);
int __lsan_is_turned_off(void)
{
    return exits_without_leaving;
}

/* The library's threads still move data while exit runs the destructors of UCX. */
static void exit_amid_sends(convoy_member *member)
{
    static uint64_t words[LARGE];
    convoy_tensor tensor = words_tensor(words, LARGE);
    EXPECT_OK(checked_allreduce(convoy_world(member), SMALL));
    if (rig_self == victim) {
        convoy_request *request;
        for (int i = 0; i < 64; i++)
            EXPECT_OK(convoy_send(member, 1 - victim->id, 0, &tensor, &request));
        rig_await("receiving", 1);
        exits_without_leaving = true;
        exit(0);
    }
    convoy_status status;
    while ((status = convoy_recv(member, victim->id, 0, &tensor, NULL, NULL)) == CONVOY_OK)
        rig_mark("receiving");
    EXPECT_LOSS(status, victim);
    survive_loss(member);
}

static void member_exits_in_mid_transfer_without_leaving(void)
{
    choose_victim(2);
    rig_found(2, exit_amid_sends);
}

const rig_case longevity_cases[] = {
    RIG_CASE(turnover_leaves_no_descriptor_thread_or_segment, RIG_SHM | RIG_TCP),
    RIG_CASE(address_file_that_was_cleaned_away_returns_with_a_loss, RIG_SHM),
    RIG_CASE(directory_of_the_address_file_vanishes, RIG_SHM),
    RIG_CASE(spawned_program_does_not_hide_its_parents_death, RIG_SHM | RIG_TCP),
    RIG_CASE(member_exits_in_mid_transfer_without_leaving, RIG_SHM | RIG_TCP),
    {0},
};
