/* Matching, with queues long enough to be hashed and a sender that runs out of credit. */
#include "faults.h"

enum { SENDER, RECEIVER };
enum { COUNT = 10000, TAGS = 3000 };

static convoy_tag tags[COUNT];
static uint64_t words[COUNT];
static convoy_request *requests[COUNT];

static convoy_id draw_source(void)
{
    return rig_random(3) ? SENDER : CONVOY_ANY_PEER;
}

static void send_all(convoy_member *member)
{
    for (size_t i = 0; i < COUNT; i++) {
        convoy_tensor tensor = words_tensor(&words[i], 1);
        words[i] = i;
        EXPECT_OK(convoy_send(member, RECEIVER, tags[i], &tensor, &requests[i]));
    }
    rig_mark("sent");
    for (size_t i = 0; i < COUNT; i++)
        EXPECT_OK(convoy_wait(requests[i]));
}

/* ---- Receives first ---- */

static convoy_tag wanted[COUNT];
static uint64_t expected[COUNT]; /* the message of each receive */

static void post_then_send(convoy_member *member)
{
    if (rig_self->number == SENDER) {
        rig_await("posted", 1);
        send_all(member);
        return;
    }
    for (size_t i = 0; i < COUNT; i++) {
        convoy_tensor tensor = words_tensor(&words[i], 1);
        EXPECT_OK(convoy_recv(member, draw_source(), wanted[i], &tensor, NULL, &requests[i]));
    }
    rig_mark("posted");
    for (size_t i = 0; i < COUNT; i++) {
        EXPECT_OK(convoy_wait(requests[i]));
        EXPECT_EQUAL(words[i], expected[i]);
    }
}

/* A message that is held for lack of credit can be passed by one of another tag. So all wildcards
 * are used up by the first 2 * WILD messages, for which there is credit. */
static void each_message_takes_the_oldest_receive_that_accepts_it(void)
{
    enum { WILD = 1500 };
    static bool taken[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        wanted[i] = i < WILD && rig_random(20) == 0 ? CONVOY_ANY_TAG : rig_random(TAGS);
    for (size_t message = 0, oldest = 0; message < COUNT; message++) {
        while (taken[oldest])
            oldest++;
        size_t aim = message < WILD ? rig_random(COUNT) : oldest, match = oldest;
        aim = taken[aim] ? oldest : aim;
        tags[message] = wanted[aim] == CONVOY_ANY_TAG ? TAGS : wanted[aim];
        while (taken[match] || (wanted[match] != tags[message] && wanted[match] != CONVOY_ANY_TAG))
            match++;
        taken[match] = true;
        expected[match] = message;
    }
    rig_found(2, post_then_send);
}

/* ---- Messages first ---- */

static void send_then_receive(convoy_member *member)
{
    static bool taken[COUNT];
    if (rig_self->number == SENDER) {
        send_all(member);
        return;
    }
    rig_await("sent", 1);
    for (size_t left = COUNT; left > 0; left--) {
        size_t aim = rig_random(COUNT), oldest = 0;
        while (taken[aim])
            aim = (aim + 1) % COUNT;
        convoy_tag tag = rig_random(20) ? tags[aim] : CONVOY_ANY_TAG;
        convoy_tensor tensor = words_tensor(words, 1);
        convoy_envelope envelope;
        EXPECT_OK(convoy_recv(member, draw_source(), tag, &tensor, &envelope, NULL));
        EXPECT(tag == CONVOY_ANY_TAG || tag == envelope.tag);
        while (oldest < COUNT && (taken[oldest] || tags[oldest] != envelope.tag))
            oldest++;
        EXPECT_EQUAL(words[0], oldest);
        taken[oldest] = true;
    }
}

static void each_receive_takes_the_oldest_message_of_its_tag(void)
{
    for (size_t i = 0; i < COUNT; i++)
        tags[i] = rig_random(TAGS);
    rig_found(2, send_then_receive);
}

const rig_case matching_cases[] = {
    RIG_CASE(each_message_takes_the_oldest_receive_that_accepts_it, RIG_SHM | RIG_TCP),
    RIG_CASE(each_receive_takes_the_oldest_message_of_its_tag, RIG_SHM | RIG_TCP),
    {0},
};
