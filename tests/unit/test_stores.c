/* The choice between cached and streaming stores, on invented timings. */
#include "engine/stores.h"

#include "unit.h"
#include "wire/link.h"

enum { CYCLE_FRAMES = 512 };

/* Returns how many frames of one cycle were streamed. Every fifth copy is interrupted. */
static int run_cycle(struct stores *stores, int64_t cached, int64_t streaming)
{
    int streamed = 0;
    for (int frame = 0; frame < CYCLE_FRAMES; frame++) {
        bool streams = stores_stream(stores);
        streamed += streams;
        stores_record(stores, FRAME_MAX, (streams ? streaming : cached) + (frame % 5 ? 0 : 900000));
    }
    return streamed;
}

TEST(the_choice_follows_the_machine_as_it_changes)
{
    struct stores stores = {0};
    assert_int_equal(run_cycle(&stores, 3000, 6000), 8);
    assert_int_equal(run_cycle(&stores, 12000, 6000), CYCLE_FRAMES - 16);
    assert_int_equal(run_cycle(&stores, 7000, 6000), 8);
}

TEST(bytes_arrive_either_way)
{
    static char from[FRAME_MAX], to[FRAME_MAX];
    struct stores stores = {0};
    for (int frame = 0; frame < 100; frame++) {
        size_t size = (size_t)random_between(0, FRAME_MAX);
        random_fill(from, size);
        stores_copy(&stores, to, from, size);
        assert_memory_equal(to, from, size);
    }
    assert_true(stores.best[false] > 0 && stores.best[true] > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_choice_follows_the_machine_as_it_changes),
        cmocka_unit_test(bytes_arrive_either_way),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
