/* The progress thread's naps follow the network's speed, and never hold a fast one back. */
#include "unit/unit.h"

#include "member/pace.h"

/* Runs a stream with `window` bytes in flight, on a network that takes `cost` for each KiB. */
static int64_t settled_nap(struct pace *pace, int64_t cost, size_t window)
{
    int64_t now = pace->since + SECOND, nap = pace->nap;
    uint64_t bytes = pace->bytes;
    pace_nap(pace, bytes, now);
    pace->nap = nap;
    for (int turn = 0; turn < 2000; turn++) {
        int64_t slept = nap ? nap : 20 * MICROSECOND;
        bytes += MIN((size_t)(slept / cost) * KIB, window);
        nap = pace_nap(pace, bytes, now += slept);
    }
    return nap;
}

TEST(naps_suit_the_stream)
{
    struct pace pace = {0};
    assert_int_equal(settled_nap(&pace, 4200, 512 * KIB), PACE_MAX_NAP); /* 1 Gbit/s each way */
    assert_in_range(settled_nap(&pace, 1400, 512 * KIB), 350 * MICROSECOND, 370 * MICROSECOND);
    assert_int_equal(settled_nap(&pace, 40, 512 * KIB), 0);
    assert_int_equal(settled_nap(&pace, 4200, 512 * KIB), PACE_MAX_NAP);
    assert_int_equal(settled_nap(&pace, 40, 64), 0); /* small exchanges */
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(naps_suit_the_stream)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
