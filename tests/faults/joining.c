/* Finding a job: by address and by address file, early, late, and from what a dead job left. */
#include "faults.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define OLD_FILE RIG_SCRATCH "/old"

/* A pair that proves a join: the greeter talks to the next member that comes in. */
static rig_process *greeter;

static void greet(convoy_member *member)
{
    convoy_event event = {0};
    while (event.kind != CONVOY_EVENT_JOINED)
        EXPECT_OK(convoy_next_event(member, -1, &event));
    exchange_with(member, event.peer);
}

static void visit(convoy_member *member)
{
    WAIT_UNTIL(greeter->inside);
    exchange_with(member, greeter->id);
}

static void greet_or_stay(convoy_member *member)
{
    if (rig_self == greeter)
        greet(member);
    stay_until_done(member);
}

static void finish_with_visit(const char *where)
{
    rig_process *visitor = rig_join(where, visit);
    WAIT_UNTIL(visitor->ended);
    rig_mark("done");
}

/* ---- By address ---- */

static void joiner_comes_through_any_member(void)
{
    rig_set("address_file", NULL);
    rig_set("secret", "open sesame");
    greeter = rig_at(0);
    rig_found(3, greet_or_stay);
    finish_with_visit(rig_at(1 + (int)rig_random(2))->address);
}

static void joiner_passes_over_dead_and_frozen_members(void)
{
    rig_notice_silence();
    rig_set("address_file", NULL);
    rig_set("secret", "open sesame");
    greeter = rig_at(3);
    rig_found(4, greet_or_stay);
    char where[3 * sizeof greeter->address];
    (void)snprintf(where, sizeof where, "%s,%s,%s", rig_at(0)->address, rig_at(1)->address,
                   rig_at(2)->address);
    rig_kill(rig_at(0));
    rig_freeze(rig_at(1));
    finish_with_visit(where);
    rig_kill(rig_at(1));
}

static void start_joiner_first(const char *where)
{
    greeter = rig_at(1);
    rig_join(where, visit);
    rig_sleep_ms(300);
    EXPECT(!rig_at(0)->inside);
}

static void joiner_waits_for_an_address(void)
{
    rig_set("address_file", NULL);
    rig_set("secret", "open sesame");
    start_joiner_first("127.0.0.1:7700");
    rig_set("listen", "127.0.0.1:7700");
    rig_create(greet);
}

static const char *futile_where;
static bool may_be_denied;

static void join_in_vain(void)
{
    convoy_member *member = NULL;
    rig_set("address_file", NULL);
    rig_set("timeout", "500ms");
    RIG_DOING("convoy_join");
    convoy_status status = convoy_join(futile_where, NULL, &member);
    if (!may_be_denied || status != CONVOY_ERR_DENIED)
        EXPECT_STATUS(status, CONVOY_ERR_TIMEOUT);
    EXPECT(member == NULL);
    EXPECT(strstr(convoy_last_error(), "127.0.0.1:") != NULL ||
           strstr(convoy_last_error(), RIG_SCRATCH) != NULL);
}

static void expect_no_way_in(const char *where)
{
    futile_where = where;
    rig_process *joiner = rig_spawn(join_in_vain);
    WAIT_UNTIL(joiner->ended);
}

static void joiner_gives_up_when_no_job_comes(void)
{
    rig_set("secret", "open sesame");
    expect_no_way_in("127.0.0.1:7700");
    expect_no_way_in(RIG_WHERE);
}

/* Debian's installer writes this line, and it leads other hosts to themselves. */
static void host_name_resolves_to_loopback(void)
{
    for (int host = 0; host < rig_host_count; host++)
        rig_shell(host,
                  "printf '127.0.0.1 localhost\\n127.0.1.1 host%d\\n' >" RIG_SCRATCH "/hosts%d && "
                  "mount --bind " RIG_SCRATCH "/hosts%d /etc/hosts",
                  host, host, host);
    greeter = rig_at(1);
    rig_found(2, greet_or_stay);
    finish_with_visit(RIG_WHERE);
}

/* ---- By address file ---- */

static void joiner_waits_for_an_address_file(void)
{
    start_joiner_first(RIG_WHERE);
    rig_create(greet);
}

static void expect_private_file(void)
{
    struct stat status;
    EXPECT(stat(RIG_ADDRESS_FILE, &status) == 0);
    EXPECT_EQUAL(status.st_mode & 07777, 0600);
}

/* In the end only a joiner is left, which was never given the setting. */
static void address_file_outlives_every_founder(void)
{
    umask(0);
    rig_shell(RIG_NO_HOST, "touch " RIG_ADDRESS_FILE);
    rig_found(2, stay_until_killed);
    expect_private_file();
    rig_kill(rig_at(0));
    WAIT_UNTIL(!file_lists(rig_at(0)) && file_lists(rig_at(1)));

    greeter = rig_at(2);
    rig_join(RIG_WHERE, greet_or_stay);
    WAIT_UNTIL(greeter->inside);
    rig_kill(rig_at(1));
    WAIT_UNTIL(!file_lists(rig_at(1)) && file_lists(greeter));
    expect_private_file();
    finish_with_visit(RIG_WHERE);
}

static void come_and_go(convoy_member *member)
{
    EXPECT(count_members(member) >= 2);
}

static void address_file_is_never_seen_half_written(void)
{
    rig_found(2, stay_until_done);
    for (int index = 0; index < 6; index++)
        rig_join(RIG_WHERE, come_and_go);
    for (int number = 2; number < rig_started(); rig_sleep_us(20)) {
        const char *text = read_address_file();
        EXPECT(strncmp(text, "convoy-address-file 1\n", 22) == 0);
        EXPECT(strstr(text, "\nmember ") != NULL && text[strlen(text) - 1] == '\n');
        number += rig_at(number)->ended;
    }
    rig_mark("done");
}

static void crash_a_job(void)
{
    rig_process *founder = rig_create(stay_until_killed);
    WAIT_UNTIL(founder->inside);
    rig_kill(founder);
}

static void stale_address_file_is_retried_until_a_new_job_replaces_it(void)
{
    crash_a_job();
    expect_no_way_in(RIG_WHERE);
    greeter = rig_at(3);
    rig_join(RIG_WHERE, visit);
    rig_sleep_ms(200);
    rig_create(greet);
}

static void notice_nobody(convoy_member *member)
{
    stay_until_done(member);
    expect_no_event(member);
    EXPECT_EQUAL(count_members(member), 1);
}

/* The same port and the same secret: only the job's identity tells the two apart. */
static void stale_address_file_does_not_lead_into_another_job(void)
{
    rig_set("secret", "open sesame");
    rig_set("listen", "127.0.0.1:7700");
    crash_a_job();
    EXPECT(rename(RIG_ADDRESS_FILE, OLD_FILE) == 0);
    rig_process *founder = rig_create(notice_nobody);
    WAIT_UNTIL(founder->inside);
    rig_set("listen", NULL);
    may_be_denied = true;
    expect_no_way_in("file:" OLD_FILE);
    rig_mark("done");
}

const rig_case joining_cases[] = {
    RIG_CASE(joiner_passes_over_dead_and_frozen_members, RIG_SHM | RIG_HOSTS),
    RIG_CASE(joiner_comes_through_any_member, RIG_ALL),
    RIG_CASE(joiner_waits_for_an_address, RIG_SHM),
    RIG_CASE(joiner_waits_for_an_address_file, RIG_SHM | RIG_HOSTS),
    RIG_CASE(joiner_gives_up_when_no_job_comes, RIG_SHM),
    RIG_CASE(host_name_resolves_to_loopback, RIG_HOSTS),
    RIG_CASE(address_file_outlives_every_founder, RIG_SHM | RIG_HOSTS),
    RIG_CASE(address_file_is_never_seen_half_written, RIG_SHM),
    RIG_CASE(stale_address_file_is_retried_until_a_new_job_replaces_it, RIG_SHM),
    RIG_CASE(stale_address_file_does_not_lead_into_another_job, RIG_SHM),
    {0},
};
