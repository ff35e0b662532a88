/* Members and groups that come and go without end leave nothing behind. */
#include "faults.h"

#include <malloc.h>
#include <stdio.h>
#include <string.h>

size_t __sanitizer_get_current_allocated_bytes(void) __attribute__((weak));

static int64_t heap_size(void)
{
    if (__sanitizer_get_current_allocated_bytes)
        return (int64_t)__sanitizer_get_current_allocated_bytes();
    struct mallinfo2 heap = mallinfo2();
    return (int64_t)(heap.uordblks + heap.hblkhd);
}

static void expect_growth_below(int64_t before, int count, int bytes_each)
{
    int64_t each = (heap_size() - before) / count;
    if (each >= bytes_each)
        rig_fail("the heap grew by %lld bytes for each of %d", (long long)each, count);
}

/* For the director: a slow machine is no hang. */
static void follow(const char *mark, int count)
{
    for (int done = 100; done <= count; done += 100) {
        rig_await(mark, done);
        rig_renew_deadline();
    }
}

/* ---- Groups ---- */

enum { REMEMBERED_GROUPS = 1024, GROUPS = 3000 };

static const convoy_id trio[] = {1, 0, 2};

static void use_and_free(convoy_member *member, int turn)
{
    char name[32];
    convoy_group *group;
    (void)snprintf(name, sizeof name, "group %d", turn % 3 == 0 ? 0 : turn);
    if (turn % 3 == 2)
        EXPECT_OK(convoy_group_split(convoy_world(member), name, 0, 0, &group));
    else
        EXPECT_OK(convoy_group_create(member, name, trio, 3, &group));
    EXPECT_OK(checked_allreduce(group, SMALL));
    if (turn % 5 == 0)
        expect_commit(group, true, true, 0);
    convoy_group_free(group);
    rig_mark("freed");
}

static void churn_groups(convoy_member *member)
{
    for (int turn = 0; turn < REMEMBERED_GROUPS + 100; turn++)
        use_and_free(member, turn);
    int64_t before = heap_size();
    for (int turn = 0; turn < GROUPS; turn++)
        use_and_free(member, GROUPS + turn);
    expect_growth_below(before, GROUPS, 100);
    EXPECT_OK(convoy_barrier(convoy_world(member), NULL));
}

static void memory_is_flat_while_groups_come_and_go(void)
{
    rig_set("peer_timeout", NULL); /* control messages are kept until a heartbeat confirms them */
    rig_found(3, churn_groups);
    follow("freed", 3 * GROUPS);
}

static void forget_groups(convoy_member *member)
{
    convoy_id self = convoy_self(member);
    for (int turn = 0; turn < 2 * REMEMBERED_GROUPS; turn++) {
        convoy_group *group;
        EXPECT_OK(convoy_group_create(member, NULL, &self, 1, &group));
        convoy_group_free(group);
    }
}

static void lag_behind(convoy_member *member)
{
    static uint64_t words[LARGE];
    convoy_group *group;
    EXPECT_OK(convoy_group_create(member, "trio", trio, 3, &group));
    if (rig_self == victim) {
        convoy_group_free(group);
        forget_groups(member);
        rig_mark("forgotten");
    } else {
        int rank = (int)trio[victim->number]; /* the list is its own inverse */
        rig_await("forgotten", 1);
        /* Far more than its credit, which comes back only if these are dropped. */
        convoy_tensor tensor = words_tensor(words, 4096);
        for (int i = 0; i < 100; i++)
            EXPECT_OK(convoy_group_send(group, rank, 0, &tensor, NULL));
        tensor = words_tensor(words, LARGE);
        EXPECT_LOSS(convoy_group_send(group, rank, 0, &tensor, NULL), victim);
        EXPECT_LOSS(checked_allreduce(group, SMALL), victim);
        expect_commit(group, false, false, 1);
        convoy_group_free(group);
    }
    /* Only one of them remembers the first group of this name and list. */
    use_and_free(member, 0);
    EXPECT_OK(convoy_group_create(member, "trio", trio, 3, &group));
    EXPECT_OK(checked_allreduce(group, SMALL));
    EXPECT_OK(convoy_barrier(convoy_world(member), NULL));
}

static void laggards_of_a_forgotten_group_get_errors(void)
{
    choose_victim(3);
    rig_found(3, lag_behind);
}

/* ---- Members ---- */

enum { REMEMBERED_MEMBERS = 600, VISITS = 400 };

static void visit_often(convoy_member *member)
{
    for (int visit = 0; visit < REMEMBERED_MEMBERS + VISITS; visit++) {
        EXPECT_OK(pattern_send(member, 0, SMALL, (uint64_t)visit));
        rig_await("received", visit + 1);
        member = rig_rejoin();
    }
}

static convoy_event next_of_kind(convoy_member *member, convoy_event_kind kind)
{
    convoy_event event;
    do
        EXPECT_OK(convoy_next_event(member, -1, &event));
    while (event.kind != kind);
    return event;
}

static void host_many_visits(convoy_member *member)
{
    int64_t before = 0;
    convoy_event first = {0}, recent = {0};
    for (int visit = 0; visit < REMEMBERED_MEMBERS + VISITS; visit++) {
        EXPECT_OK(pattern_receive(member, CONVOY_ANY_PEER, SMALL, (uint64_t)visit));
        rig_mark("received");
        convoy_event event = next_of_kind(member, CONVOY_EVENT_LEFT);
        first = visit == 0 ? event : first;
        recent = visit == REMEMBERED_MEMBERS + VISITS - 150 ? event : recent;
        before = visit == REMEMBERED_MEMBERS ? heap_size() : before;
    }
    /* Records are freed at a tick. */
    WAIT_UNTIL(heap_size() - before < (int64_t)VISITS * 300);

    char name[CONVOY_MAX_NAME];
    EXPECT_OK(convoy_name_of(member, recent.peer, name));
    EXPECT(strcmp(name, recent.name) == 0);
    EXPECT_STATUS(pattern_send(member, recent.peer, SMALL, 0), CONVOY_ERR_PEER_LOST);
    EXPECT_PHRASES(convoy_last_error(), recent.name, "left");
    EXPECT_STATUS(pattern_receive(member, first.peer, SMALL, 0), CONVOY_ERR_PEER_LOST);
    next_of_kind(member, CONVOY_EVENT_LEFT);
}

static void memory_is_flat_while_members_come_and_go(void)
{
    rig_create(host_many_visits);
    rig_join(RIG_WHERE, visit_often);
    follow("received", REMEMBERED_MEMBERS + VISITS);
}

/* ---- What former members leave behind ---- */

/* With its metadata, each message is a little more than a sixteenth of the budget. */
enum { FIT = 15 };

static void leave_a_message(convoy_member *member)
{
    static const char meta[CONVOY_MAX_META];
    EXPECT_OK(convoy_send_message(member, 0, 0, NULL, 0, meta, sizeof meta, NULL));
    rig_mark("sent");
}

static void leave_it_safely(convoy_member *member)
{
    leave_a_message(member);
    EXPECT_OK(rig_leave());
    rig_mark("left");
}

static void take_messages(convoy_member *member, int count)
{
    convoy_message *message;
    for (int i = 0; i < count; i++) {
        EXPECT_OK(convoy_probe(member, CONVOY_ANY_PEER, 0, -1, &message));
        convoy_message_discard(message);
    }
    EXPECT_STATUS(convoy_probe(member, CONVOY_ANY_PEER, 0, 0, &message), CONVOY_ERR_TIMEOUT);
}

static void fill_budget(rig_role *receiver)
{
    rig_create(receiver);
    for (int visit = 1; visit <= FIT; visit++) {
        rig_join(RIG_WHERE, leave_it_safely);
        rig_await("left", visit);
    }
}

static void receive_late(convoy_member *member)
{
    rig_await("sent", FIT + 1);
    rig_sleep_ms(200);
    EXPECT_EQUAL(rig_marks("left"), FIT);
    take_messages(member, FIT + 1);
    rig_await("left", FIT + 1);
}

static void leaver_waits_for_room_for_its_messages(void)
{
    fill_budget(receive_late);
    rig_join(RIG_WHERE, leave_it_safely);
}

static void leave_it_in_vain(convoy_member *member)
{
    leave_a_message(member);
    EXPECT_STATUS(rig_leave(), CONVOY_ERR_RESOURCE);
    EXPECT_PHRASES(convoy_last_error(), "did not receive 1 message", "former members");
    rig_mark("refused");
}

static void receive_too_late(convoy_member *member)
{
    for (int visit = 0; visit < 2; visit++) {
        convoy_id lost = next_of_kind(member, CONVOY_EVENT_LOST).peer;
        EXPECT_STATUS(pattern_receive(member, lost, SMALL, 0), CONVOY_ERR_PEER_LOST);
        EXPECT_PHRASES(convoy_last_error(), "no room to keep its unreceived messages");
    }
    take_messages(member, FIT);
    EXPECT_PHRASES(expect_warnings(2), "discarded 1 unreceived message", "64 MiB");
}

static void messages_beyond_the_budget_are_discarded_and_both_ends_told(void)
{
    rig_notice_silence();
    rig_prepare = keep_log;
    fill_budget(receive_too_late);
    for (int visit = 1; visit <= 2; visit++) {
        rig_join(RIG_WHERE, leave_it_in_vain);
        rig_await("refused", visit);
    }
}

const rig_case turnover_cases[] = {
    RIG_CASE(memory_is_flat_while_groups_come_and_go, RIG_SHM),
    RIG_CASE(laggards_of_a_forgotten_group_get_errors, RIG_SHM | RIG_TCP),
    RIG_CASE(memory_is_flat_while_members_come_and_go, RIG_SHM),
    RIG_CASE(leaver_waits_for_room_for_its_messages, RIG_SHM | RIG_TCP),
    RIG_CASE(messages_beyond_the_budget_are_discarded_and_both_ends_told, RIG_SHM),
    {0},
};
