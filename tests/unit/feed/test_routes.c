/* Who pulls which version from where. Each subscriber here has a host of its own. */
#include "unit/unit.h"

#include "feed/routes.h"

enum { PARTIES = 6, PIECES = 256 };

#define STATE_SIZE ((uint64_t)PIECES * PIECE)

static struct routes routes;
static struct party *parties[PARTIES];
static int64_t now;

static uint64_t size_of(struct routes *of, uint64_t number)
{
    return number <= of->publisher->has ? STATE_SIZE : 0;
}

static void ignore_order(struct routes *of, const struct party *party)
{
    (void)of, (void)party;
}

static void report(struct party *party, uint64_t bytes)
{
    bool is_whole = bytes == STATE_SIZE;
    struct note note = {
        .serial = party->serial, .bytes = bytes, .state = is_whole ? ORDER_ENDED : ORDER_UNDER_WAY};
    routes_take_report(party, &note, is_whole ? party->target : party->has, now);
}

static void publish(void)
{
    routes.publisher->has++;
    routes_plan(&routes, now);
}

static int set_up(void **state)
{
    (void)state;
    routes = (struct routes){.size_of = size_of, .order = ignore_order};
    now = 100 * SECOND;
    for (uint64_t i = 0; i < PARTIES; i++) {
        parties[i] =
            routes_add(&routes, (struct end){i, i}, &(convoy_member_info){.host = i, .machine = i});
        report(parties[i], 0);
    }
    publish();
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    routes_destroy(&routes);
    return 0;
}

/* NULL if there is none; fails if there are several. */
static struct party *reader_of_party(const struct party *source)
{
    struct party *reader = NULL;
    for (int i = 1; i < PARTIES; i++) {
        assert_false(reader && parties[i]->source == source);
        reader = parties[i]->source == source ? parties[i] : reader;
    }
    return reader;
}

TEST(hosts_form_one_chain)
{
    int length = 0;
    for (const struct party *at = routes.publisher; (at = reader_of_party(at));)
        length++;
    assert_int_equal(length, PARTIES - 1);
}

TEST(the_chain_closes_round_a_silent_relay)
{
    struct party *relay = reader_of_party(routes.publisher), *next = reader_of_party(relay);
    now += SILENCE + 1;
    for (int i = 1; i < PARTIES; i++)
        if (parties[i] != relay)
            report(parties[i], 0);
    routes_plan(&routes, now);
    assert_null(reader_of_party(relay));
    assert_ptr_equal(next->source, routes.publisher);
}

TEST(a_slow_host_relays_nothing_and_holds_up_no_round)
{
    struct party *first = reader_of_party(routes.publisher), *slow = reader_of_party(first);
    now += SECOND;
    for (int i = 1; i < PARTIES; i++)
        report(parties[i], parties[i] == first ? STATE_SIZE : 0);
    report(slow, 10 * PIECE);
    routes_plan(&routes, now);
    assert_null(reader_of_party(slow));
    assert_non_null(slow->source);

    now += 100 * MILLISECOND;
    for (int i = 1; i < PARTIES; i++)
        if (parties[i] != slow && parties[i] != first)
            report(parties[i], STATE_SIZE);
    publish();
    for (int i = 1; i < PARTIES; i++)
        assert_int_equal(parties[i]->target, parties[i] == slow ? 1 : 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(hosts_form_one_chain, set_up, tear_down),
        cmocka_unit_test_setup_teardown(the_chain_closes_round_a_silent_relay, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_slow_host_relays_nothing_and_holds_up_no_round, set_up,
                                        tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
