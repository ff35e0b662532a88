/* What two cards' addresses say about their hosts. */
#include "unit/unit.h"

#include "base/text.h"
#include "control/net.h"

static const char *obstacle_between(const char *own, const char *theirs)
{
    struct card self = {.network = 1}, peer = {.network = 2};
    text_copy(self.address, sizeof self.address, own);
    text_copy(peer.address, sizeof peer.address, theirs);
    const char *obstacle = net_obstacle(&self, &peer);
    assert_ptr_equal(obstacle, net_obstacle(&peer, &self));
    return obstacle ? obstacle : "none";
}

TEST(what_parts_two_hosts_is_named_alike_at_both)
{
    assert_string_equal(obstacle_between("10.0.0.1:1", "10.1.0.1:1,169.254.0.1:1"), "none");
    assert_string_equal(obstacle_between("10.0.0.1:1,[fd00::1]:1", "[fd00::2]:1"), "none");
    assert_contains(obstacle_between("10.0.0.1:1", "[fe80::2]:1"), "link-local");
    assert_contains(obstacle_between("10.0.0.1:1", "169.254.0.2:1"), "link-local");
    assert_contains(obstacle_between("10.0.0.1:1", "[fd00::2]:1"), "IPv6");
    assert_contains(obstacle_between("172.17.0.1:1", "172.17.0.1:2"), "of their own");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_parts_two_hosts_is_named_alike_at_both),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
