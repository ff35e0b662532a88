/* The shared-memory ring: frames arrive whole and in order, and a full ring holds its writer up. */
#include "unit/unit.h"

#include "shm/ring.h"

#include <pthread.h>
#include <sched.h>

struct end {
    struct ring ring;
    struct bell bell;
    void *window;
    uint64_t sent, received;
    bool corrupt;
};

static struct end ends[2];
static uint8_t pattern[FRAME_MAX + 256];

/* The two directions differ in size, and the first is the smallest allowed. */
static int open_ends(void **state)
{
    (void)state;
    size_t least = 1;
    while (!ring_bulk_size_valid(least))
        least *= 2;
    const size_t sizes[] = {least, 4 * least};
    for (int i = 0; i < 2; i++) {
        size_t size = ring_window_size(sizes[i]);
        ends[i] = (struct end){.window = aligned_alloc(CACHE_LINE, size)};
        assert_non_null(ends[i].window);
        memset(ends[i].window, 0, size);
    }
    for (int i = 0; i < 2; i++)
        ring_init(&ends[i].ring, ends[i].window, sizes[i], ends[!i].window, sizes[!i],
                  &ends[!i].bell);
    random_fill(pattern, sizeof pattern);
    return 0;
}

static int close_ends(void **state)
{
    (void)state;
    free(ends[0].window);
    free(ends[1].window);
    return 0;
}

static bool send_frame(struct end *end, size_t length)
{
    void *payload = ring_reserve(&end->ring.rail, length);
    if (!payload)
        return false;
    memcpy(payload, pattern + end->sent % 256, length);
    ring_commit(&end->ring.rail,
                &(struct frame){.length = (uint32_t)length, .tag = end->sent++, .count = length});
    return true;
}

static bool receive_frame(struct end *end)
{
    struct frame frame;
    const void *payload = ring_peek(&end->ring.rail, &frame);
    if (!payload)
        return false;
    end->corrupt |= frame.tag != end->received || frame.count != frame.length ||
                    memcmp(payload, pattern + end->received % 256, frame.length) != 0;
    end->received++;
    ring_consume(&end->ring.rail);
    return true;
}

static size_t length_from(uint64_t bits)
{
    const size_t limits[] = {40, 40, 300, 5000, FRAME_MAX};
    return bits % 17 == 0 ? FRAME_MAX : (bits >> 8) % limits[bits % COUNT_OF(limits)];
}

static void assert_delivered(void)
{
    for (int i = 0; i < 2; i++) {
        while (receive_frame(&ends[i]))
            continue;
        assert_false(ends[i].corrupt);
        assert_int_equal(ends[i].received, ends[!i].sent);
    }
}

TEST(frames_arrive_whole_and_in_order)
{
    for (int round = 0; round < 100000; round++) {
        struct end *end = &ends[random_between(0, 1)];
        if (random_between(0, 1))
            receive_frame(end);
        else if (random_between(0, 9))
            send_frame(end, length_from(random_bits()));
        else
            ring_reserve(&end->ring.rail, length_from(random_bits())); /* commits to nothing */
    }
    assert_delivered();
    assert_true(ends[0].sent > 10000);
}

/* Schedules deadlock with fewer; see test_collective.c. */
TEST(an_empty_ring_takes_four_full_frames_wherever_it_stands)
{
    for (int round = 0; round < 500; round++) {
        assert_true(send_frame(&ends[0], length_from(random_bits())));
        assert_delivered();
        for (int i = 0; i < 4; i++)
            assert_true(send_frame(&ends[0], FRAME_MAX));
        assert_delivered();
    }
}

TEST(a_full_ring_refuses_until_its_reader_rings)
{
    const size_t lengths[] = {0, 24, 25, FRAME_MAX};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        while (send_frame(&ends[0], lengths[i]))
            assert_true(ends[0].sent < 100000);
        uint32_t ticket = bell_arm(&ends[0].bell);
        assert_true(receive_frame(&ends[1]));
        assert_int_not_equal(ends[0].bell.word, ticket);
        assert_delivered();
    }
}

TEST(a_frame_is_unseen_until_its_commit_rings)
{
    uint32_t ticket = bell_arm(&ends[1].bell);
    assert_non_null(ring_reserve(&ends[0].ring.rail, 8));
    assert_false(receive_frame(&ends[1]));
    assert_int_equal(ends[1].bell.word, ticket);
    assert_true(send_frame(&ends[0], 8));
    assert_int_not_equal(ends[1].bell.word, ticket);
    assert_delivered();
}

TEST(an_overlong_frame_breaks_the_rail)
{
    ring_commit(&ends[0].ring.rail, &(struct frame){.length = FRAME_MAX + 1});
    assert_false(receive_frame(&ends[1]));
    assert_non_null(ends[1].ring.rail.error);
}

/* ---- Loans ---- */

static const struct region region = {.id = 7, .base = (char *)pattern, .size = sizeof pattern};

static void map_pattern(void)
{
    static struct mapping mapping = {.id = 7, .base = (uintptr_t)pattern, .size = sizeof pattern};
    list_append(&ends[1].ring.mappings, &mapping.node);
}

static bool lend_frame(size_t length, struct lender *lender)
{
    struct frame frame = {.length = (uint32_t)length, .tag = ends[0].sent, .count = length};
    bool lent =
        ring_lend(&ends[0].ring.rail, &frame,
                  &(struct loan){(char *)pattern + frame.tag % 256, &region, .lender = lender});
    ends[0].sent += lent;
    return lent;
}

static bool next_loan_stands(void)
{
    struct rail *rail = &ends[1].ring.rail;
    assert_ptr_equal(ring_peek(rail, &(struct frame){0}), pattern + ends[1].received % 256);
    assert_true(rail->borrowed);
    bool stands = ring_stands(rail);
    assert_true(receive_frame(&ends[1]));
    return stands;
}

TEST(loans_keep_their_place_among_copies)
{
    struct lender lender = {0};
    uint64_t last_lent = 0;
    map_pattern();
    for (int round = 0; round < 30000; round++) {
        if (random_between(0, 1))
            receive_frame(&ends[1]);
        else if (random_between(0, 1))
            send_frame(&ends[0], length_from(random_bits()));
        else if (lend_frame(length_from(random_bits()), &lender))
            last_lent = ends[0].sent;
        if (round % 100 == 0)
            ring_revoke(&ends[0].ring.rail, NULL); /* which must spare inline payloads */
        assert_int_equal(ring_returned(&ends[0].ring.rail, &lender), ends[1].received >= last_lent);
    }
    assert_delivered();
}

TEST(a_lender_revokes_only_its_own_loans_even_in_mid_read)
{
    struct lender lenders[2] = {{0}, {0}};
    int count = 0;
    map_pattern();
    while (lend_frame(FRAME_MAX, &lenders[count % 2]))
        count++;
    assert_non_null(ring_peek(&ends[1].ring.rail, &(struct frame){0}));
    assert_true(ring_stands(&ends[1].ring.rail));
    ring_revoke(&ends[0].ring.rail, &lenders[0]);
    for (int i = 0; i < count; i++)
        assert_int_equal(next_loan_stands(), i % 2 == 1);
    assert_true(lend_frame(1, &lenders[0]));
    assert_true(next_loan_stands());
}

TEST(only_the_last_loan_of_a_run_rings_its_lender)
{
    struct lender lenders[2] = {{0}, {0}};
    map_pattern();
    for (int i = 0; i < 6; i++)
        assert_true(lend_frame(100, &lenders[i / 3]));
    for (int i = 0; i < 6; i++) {
        uint32_t ticket = bell_arm(&ends[0].bell);
        assert_true(next_loan_stands());
        assert_int_equal(ends[0].bell.word != ticket, i % 3 == 2);
    }
}

TEST(a_loan_from_outside_the_mappings_breaks_the_rail)
{
    const struct {
        uint64_t id;
        ptrdiff_t shift; /* of the region's base */
        uint32_t length;
    } loans[] = {{8, 0, 1}, {7, 1, 1}, {7, -257, FRAME_MAX}, {7, 0, FRAME_MAX + 1}};
    static char space[1024];
    for (size_t i = 0; i < COUNT_OF(loans); i++) {
        struct region claimed = {.id = loans[i].id, .base = space + 512 + loans[i].shift};
        close_ends(NULL);
        open_ends(NULL);
        map_pattern();
        assert_true(
            ring_lend(&ends[0].ring.rail, &(struct frame){.length = loans[i].length},
                      &(struct loan){space + 512, &claimed, .lender = &(struct lender){0}}));
        assert_false(receive_frame(&ends[1]));
        assert_non_null(ends[1].ring.rail.error);
    }
}

static void *exchange_frames(void *argument)
{
    enum { FRAMES = 20000 };
    struct end *end = argument;
    while (end->sent < FRAMES || end->received < FRAMES) {
        bool sent = end->sent < FRAMES && send_frame(end, length_from(end->sent * 2654435761U));
        if (!receive_frame(end) && !sent)
            sched_yield();
    }
    return NULL;
}

TEST(both_ends_can_run_at_once)
{
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, exchange_frames, &ends[1]), 0);
    exchange_frames(&ends[0]);
    assert_int_equal(pthread_join(thread, NULL), 0);
    assert_delivered();
}

enum { LOANS = 2000, LOAN_SIZE = 4096 };

/* Returns non-NULL if a loan held anything but its number. */
static void *borrow_frames(void *argument)
{
    struct rail *rail = argument;
    bool intact = true;
    for (int i = 0; i < LOANS; i++) {
        struct frame frame;
        const uint8_t *payload;
        while (!(payload = ring_peek(rail, &frame)))
            sched_yield();
        intact &=
            payload[0] == (uint8_t)i && payload[LOAN_SIZE - 1] == (uint8_t)i && ring_stands(rail);
        ring_consume(rail);
    }
    return intact ? NULL : rail;
}

TEST(a_lender_may_write_as_soon_as_its_loan_is_back)
{
    struct rail *rail = &ends[0].ring.rail;
    struct lender lenders[8] = {{0}};
    pthread_t thread;
    void *damage;
    map_pattern();
    assert_int_equal(pthread_create(&thread, NULL, borrow_frames, &ends[1].ring.rail), 0);
    for (size_t i = 0; i < LOANS; i++) {
        size_t slot = i % COUNT_OF(lenders);
        while (!ring_returned(rail, &lenders[slot]))
            sched_yield();
        void *payload = memset(pattern + slot * LOAN_SIZE, (uint8_t)i, LOAN_SIZE);
        assert_true(ring_lend(rail, &(struct frame){.length = LOAN_SIZE},
                              &(struct loan){payload, &region, .lender = &lenders[slot]}));
    }
    assert_int_equal(pthread_join(thread, &damage), 0);
    assert_null(damage);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(frames_arrive_whole_and_in_order, open_ends, close_ends),
        cmocka_unit_test_setup_teardown(an_empty_ring_takes_four_full_frames_wherever_it_stands,
                                        open_ends, close_ends),
        cmocka_unit_test_setup_teardown(a_full_ring_refuses_until_its_reader_rings, open_ends,
                                        close_ends),
        cmocka_unit_test_setup_teardown(a_frame_is_unseen_until_its_commit_rings, open_ends,
                                        close_ends),
        cmocka_unit_test_setup_teardown(an_overlong_frame_breaks_the_rail, open_ends, close_ends),
        cmocka_unit_test_setup_teardown(loans_keep_their_place_among_copies, open_ends, close_ends),
        cmocka_unit_test_setup_teardown(a_lender_revokes_only_its_own_loans_even_in_mid_read,
                                        open_ends, close_ends),
        cmocka_unit_test_setup_teardown(only_the_last_loan_of_a_run_rings_its_lender, open_ends,
                                        close_ends),
        cmocka_unit_test_setup_teardown(a_loan_from_outside_the_mappings_breaks_the_rail, open_ends,
                                        close_ends),
        cmocka_unit_test_setup_teardown(both_ends_can_run_at_once, open_ends, close_ends),
        cmocka_unit_test_setup_teardown(a_lender_may_write_as_soon_as_its_loan_is_back, open_ends,
                                        close_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
