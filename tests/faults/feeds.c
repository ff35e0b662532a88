/* Feeds, while subscribers and relays die, freeze and lag, and anchors that are restarted. */
#include "faults.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LEARNER "learner"
#define WEIGHTS "weights"

static size_t words = 3 * LARGE / 8 + 5; /* some pieces, and a short one */
static uint64_t first_version = 1;
static _Atomic uint64_t *published;

/* The state is two tensors and its own number. */
static void describe(uint64_t *state, convoy_tensor tensors[2])
{
    tensors[0] = words_tensor(state, 3);
    tensors[1] = words_tensor(state + 3, words - 3);
}

static void publish(convoy_feed *feed, uint64_t *state, uint64_t number)
{
    convoy_tensor tensors[2];
    uint64_t version;
    describe(state, tensors);
    pattern_fill(state, words, number);
    EXPECT_OK(convoy_publish(feed, tensors, 2, &number, sizeof number, &version));
    EXPECT_EQUAL(version, number);
    *published = number;
}

static convoy_status fetch(convoy_feed *feed, int timeout_ms, uint64_t *state)
{
    convoy_tensor tensors[2];
    convoy_message *message;
    uint64_t version;
    RIG_DOING("convoy_fetch");
    convoy_status status = convoy_fetch(feed, timeout_ms, &version, &message);
    if (status != CONVOY_OK)
        return status;
    EXPECT_EQUAL(*(const uint64_t *)convoy_message_meta(message, NULL), version);
    describe(state, tensors);
    EXPECT_OK(convoy_message_recv(message, tensors, 2, NULL));
    pattern_check(state, words, version);
    EXPECT(version > rig_self->progress);
    rig_self->progress = version;
    return CONVOY_OK;
}

/* Publishes once for each mark "publish", or without a pause after the mark "hurry". */
static void learn(convoy_member *member)
{
    convoy_feed *feed;
    uint64_t *state = malloc(words * sizeof *state), number = first_version;
    int seen = rig_marks("publish");
    EXPECT_OK(convoy_feed_create(member, WEIGHTS, number - 1, &feed));
    publish(feed, state, number++);
    while (!rig_marks("done")) {
        if (rig_marks("hurry") > rig_marks("rest") || rig_marks("publish") > seen) {
            seen = rig_marks("publish");
            publish(feed, state, number++);
        }
        rig_sleep_ms(2);
    }
    convoy_feed_free(feed);
    free(state);
}

static void collect(convoy_member *member)
{
    convoy_feed *feed;
    uint64_t *state = malloc(words * sizeof *state);
    EXPECT_OK(convoy_subscribe(member, LEARNER, WEIGHTS, &feed));
    while (!rig_marks("done")) {
        convoy_status status = fetch(feed, 20, state);
        if (status == CONVOY_ERR_STATE_LOST) {
            EXPECT_PHRASES(convoy_last_error(), "gone back", "restarted");
            rig_self->progress = 0;
            rig_mark("went back");
        } else if (status != CONVOY_ERR_TIMEOUT) {
            EXPECT_OK(status);
        }
    }
    convoy_feed_free(feed);
    free(state);
}

static rig_process *start_learner(void)
{
    published = published ? published : rig_shared(sizeof *published);
    *published = 0;
    rig_set("role", LEARNER);
    rig_process *learner = rig_create(learn);
    rig_set("role", "collector");
    WAIT_UNTIL(*published > 0);
    return learner;
}

static rig_process *start_collectors(int count)
{
    rig_process *first = rig_join(RIG_WHERE, collect);
    while (--count > 0)
        rig_join(RIG_WHERE, collect);
    return first;
}

static bool is_collecting(const rig_process *process, const rig_process *learner)
{
    return process != learner && !process->ended && !process->frozen;
}

static void await_version(const rig_process *learner, uint64_t version)
{
    for (int i = 0; i < rig_started(); i++)
        if (is_collecting(rig_at(i), learner))
            WAIT_UNTIL(rig_at(i)->progress >= version);
}

static void publish_and_await(const rig_process *learner)
{
    uint64_t next = *published + 1;
    rig_mark("publish");
    await_version(learner, next);
}

static void late_joiners_get_the_present_version_and_then_each_new_one(void)
{
    const rig_process *learner = start_learner();
    start_collectors(5);
    await_version(learner, 1);
    for (int i = 0; i < 5; i++)
        publish_and_await(learner);
    rig_mark("done");
}

/* peer_timeout outlasts the case, so it is the feed that gets past them. */
static void frozen_subscribers_hold_nobody_up(void)
{
    rig_host_count = 5;
    const rig_process *learner = start_learner();
    start_collectors(7);
    await_version(learner, 1);
    rig_mark("hurry");
    for (int frozen = 1; frozen <= 5; frozen++) {
        rig_sleep_ms(rig_random(30));
        rig_freeze(rig_at(frozen));
        await_version(learner, *published + 2);
    }
    for (int frozen = 1; frozen <= 5; frozen++)
        rig_thaw(rig_at(frozen));
    await_version(learner, *published + 2);
    rig_mark("done");
}

static void no_version_is_mixed_while_relays_die(void)
{
    enum { ALIVE = 6 };
    rig_process *alive[ALIVE];
    rig_host_count = 4;
    const rig_process *learner = start_learner();
    for (int i = 0; i < ALIVE; i++)
        alive[i] = start_collectors(1);
    rig_mark("hurry");
    for (int kills = 0; kills < 12; kills++) {
        await_version(learner, *published);
        rig_sleep_ms(rig_random(20));
        uint64_t chosen = rig_random(ALIVE);
        rig_kill(alive[chosen]);
        alive[chosen] = start_collectors(1);
    }
    await_version(learner, *published);
    rig_mark("done");
}

static void a_version_crosses_each_card_once(void)
{
    words = (size_t)2 * LARGE;
    rig_host_count = 4;
    const rig_process *learner = start_learner();
    size_t size = words * sizeof(uint64_t);
    start_collectors(8);
    await_version(learner, 1);
    rig_shell(0, "awk '$1 == \"eth0:\" { print $10 }' /proc/net/dev >" RIG_SCRATCH "/sent");
    publish_and_await(learner);
    rig_shell(0,
              "awk -v before=$(cat " RIG_SCRATCH "/sent) '$1 == \"eth0:\" { sent = $10 - before; "
              "print sent; exit sent < %zu || sent > %zu }' /proc/net/dev >/dev/null",
              size, size / 2 * 3);
    rig_mark("done");
}

/* ---- Restarts ---- */

static void restart_learner(rig_process **learner, uint64_t version)
{
    rig_kill(*learner);
    first_version = version;
    *learner = start_learner();
}

static void survive_restarts(const char *where)
{
    rig_set("role", "collector");
    published = rig_shared(sizeof *published);
    rig_join(where, collect);
    rig_join(where, collect);
    rig_host_count = 1; /* the learner is always at one address */
    first_version = 50;
    rig_process *learner = start_learner();
    await_version(learner, 50);
    restart_learner(&learner, 60);
    rig_join(where, collect);
    await_version(learner, 60);
    EXPECT_EQUAL(rig_marks("went back"), 0);
    restart_learner(&learner, 7);
    rig_await("went back", 3);
    publish_and_await(learner);
    rig_mark("done");
}

static void collectors_that_came_first_outlive_learners_by_file(void)
{
    if (rig_current_fabric == RIG_HOSTS)
        rig_set("listen", "0.0.0.0");
    survive_restarts(RIG_WHERE);
}

static void listen_if_learner(void)
{
    const char *role = getenv("CONVOY_ROLE");
    if (role && strcmp(role, LEARNER) == 0)
        setenv("CONVOY_PORT_RANGE", "7700-7709", 1);
}

static void collectors_that_came_first_outlive_learners_by_address(void)
{
    static char where[64];
    (void)snprintf(where, sizeof where, "%s:7700",
                   rig_current_fabric == RIG_HOSTS ? rig_host_address(0) : "127.0.0.1");
    rig_set("address_file", NULL);
    rig_set("secret", "shared");
    rig_prepare = listen_if_learner;
    survive_restarts(where);
}

static void a_collector_that_sleeps_through_a_restart_finds_the_successor(void)
{
    rig_process *learner = start_learner(), *sleeper = start_collectors(1);
    await_version(learner, 1);
    rig_freeze(sleeper);
    restart_learner(&learner, 2);
    rig_thaw(sleeper);
    await_version(learner, 2);
    rig_mark("done");
}

static void be_a_second_learner(void)
{
    convoy_member *member;
    EXPECT_STATUS(convoy_create(NULL, &member), CONVOY_ERR_ARGUMENT);
    EXPECT_PHRASES(convoy_last_error(), "still running");
    rig_mark("refused");
}

static void a_living_anchor_keeps_its_file_and_so_do_its_survivors_from_other_roles(void)
{
    rig_process *learner = start_learner();
    start_collectors(1);
    await_version(learner, 1);
    WAIT_UNTIL(file_lists(rig_at(1)));
    rig_set("role", LEARNER);
    rig_spawn(be_a_second_learner);
    rig_await("refused", 1);
    rig_kill(learner);
    rig_set("role", "another");
    rig_spawn(be_a_second_learner);
    rig_await("refused", 2);
    rig_mark("done");
}

static void be_told_to_join_again(convoy_member *member)
{
    convoy_id learner;
    EXPECT_OK(convoy_find(member, LEARNER, &learner, NULL));
    rig_mark("found");
    expect_event(member, CONVOY_EVENT_LOST, rig_at(0));
    EXPECT_STATUS(convoy_find(member, LEARNER, &learner, NULL), CONVOY_ERR_EXPELLED);
    EXPECT_PHRASES(convoy_last_error(), "join again");
    EXPECT_OK(convoy_find(rig_rejoin(), LEARNER, &learner, NULL));
    EXPECT_EQUAL(learner, rig_at(0)->id);
    rig_mark("done");
}

static void cut_off(int frozen)
{
    rig_notice_silence();
    start_learner();
    rig_join(RIG_WHERE, be_told_to_join_again);
    rig_await("found", 1);
    rig_freeze(rig_at(frozen));
    rig_sleep_ms((uint64_t)2 * RIG_PEER_TIMEOUT_MS);
    rig_thaw(rig_at(frozen));
}

static void a_collector_that_was_given_up_is_told(void)
{
    cut_off(1);
}

static void a_learner_that_was_given_up_can_be_joined_again(void)
{
    cut_off(0);
}

const rig_case feed_cases[] = {
    RIG_CASE(frozen_subscribers_hold_nobody_up, RIG_SHM | RIG_HOSTS),
    RIG_CASE(no_version_is_mixed_while_relays_die, RIG_SHM | RIG_HOSTS),
    RIG_CASE(a_collector_that_was_given_up_is_told, RIG_SHM),
    RIG_CASE(a_learner_that_was_given_up_can_be_joined_again, RIG_SHM),
    RIG_CASE(late_joiners_get_the_present_version_and_then_each_new_one, RIG_ALL),
    RIG_CASE(a_version_crosses_each_card_once, RIG_HOSTS),
    RIG_CASE(collectors_that_came_first_outlive_learners_by_file, RIG_SHM | RIG_HOSTS),
    RIG_CASE(collectors_that_came_first_outlive_learners_by_address, RIG_SHM | RIG_HOSTS),
    RIG_CASE(a_collector_that_sleeps_through_a_restart_finds_the_successor, RIG_SHM),
    RIG_CASE(a_living_anchor_keeps_its_file_and_so_do_its_survivors_from_other_roles, RIG_SHM),
    {0},
};
