/* Checks of the path that two members end up on, and of what they say about it. */
#include "faults.h"

#include <string.h>

convoy_path_info expect_route(convoy_member *member, convoy_id peer, const char *path,
                              const char *device)
{
    convoy_path_info info;
    EXPECT_OK(convoy_path_report(member, peer, &info));
    if (strcmp(info.path, path) != 0 || (device && strcmp(info.device, device) != 0))
        rig_fail("the path is %s on %s, not %s on %s (%s)", info.path, info.device, path,
                 device ? device : "any device", info.passed_over);
    bool first = convoy_self(member) < peer;
    for (size_t count = SMALL; count <= LARGE / 8; count *= 128) {
        if (first)
            EXPECT_OK(pattern_send(member, peer, count, count));
        EXPECT_OK(pattern_receive(member, peer, count, count));
        if (!first)
            EXPECT_OK(pattern_send(member, peer, count, count));
    }
    return info;
}
