/* The choice between cached and streaming stores. */
#include "shm/stores.h"

#include "unit/unit.h"

enum { FAST = 200, SLOW = 600, INTERRUPTED = 900000 };

TEST(follows_the_faster_way_within_two_laps)
{
    struct stores stores = {0};
    assert_false(stores_stream(&stores));
    for (int change = 0; change < 6; change++) {
        bool far = change % 2;
        for (int lap = 1; lap <= 100; lap++) {
            stores_vote(&stores, far ? SLOW : FAST, far ? FAST : SLOW);
            if (lap >= 2)
                assert_int_equal(stores_stream(&stores), far);
        }
    }
}

TEST(one_interrupted_sample_changes_nothing)
{
    for (int far = 0; far < 2; far++) {
        struct stores stores = {0};
        for (int lap = 1; lap <= 100; lap++) {
            int64_t faster = lap % 5 ? FAST : INTERRUPTED;
            stores_vote(&stores, far ? SLOW : faster, far ? faster : SLOW);
            assert_int_equal(stores_stream(&stores), far);
        }
    }
}

TEST(copies_exactly_either_way_and_while_sampling)
{
    enum { MOST = 20000 };
    static char from[MOST], ring[3 * MOST], expected[3 * MOST];
    struct stores stores = {0};
    for (int round = 0; round < 400; round++) {
        size_t size = (size_t)random_between(0, MOST), offset = (size_t)random_between(0, MOST);
        random_fill(from, size);
        stores.votes = (int)random_between(-1, 2);
        stores_copy(&stores, ring + offset, from, size);
        memcpy(expected + offset, from, size);
        assert_int_equal(memcmp(ring, expected, sizeof ring), 0);
    }
}

TEST(packs_strided_tensors_exactly_either_way)
{
    enum { COUNT = 20000, SIZE = 2 * COUNT };
    static char from[3 * SIZE], ring[2 * SIZE], expected[2 * SIZE];
    random_fill(from, sizeof from);
    convoy_tensor tensor = convoy_vector(from, CONVOY_INT16, COUNT);
    tensor.strides[0] = 3;
    struct layout layout;
    assert_int_equal(layout_init(&layout, &tensor, LAYOUT_READ, "tensor"), CONVOY_OK);
    assert_false(layout.contiguous);
    struct stores stores = {0};
    for (int round = 0; round < 200; round++) {
        size_t first = (size_t)random_between(0, SIZE), offset = (size_t)random_between(0, SIZE);
        size_t size = (size_t)random_between(0, SIZE - (int64_t)first);
        stores.votes = (int)random_between(-1, 2);
        stores_read(&stores, &layout, first, size, ring + offset);
        for (size_t i = 0; i < size; i++)
            expected[offset + i] = from[(first + i) / 2 * 6 + (first + i) % 2];
        assert_int_equal(memcmp(ring, expected, sizeof ring), 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(follows_the_faster_way_within_two_laps),
        cmocka_unit_test(one_interrupted_sample_changes_nothing),
        cmocka_unit_test(copies_exactly_either_way_and_while_sampling),
        cmocka_unit_test(packs_strided_tensors_exactly_either_way),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
