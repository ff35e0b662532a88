/* Checks of the path that two members end up on, and of what they say about it. */
#include "faults.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int kept_log = -1, real_stderr = -1;

void keep_log(void)
{
    kept_log = memfd_create("log", MFD_CLOEXEC);
    real_stderr = dup(STDERR_FILENO);
    EXPECT(kept_log >= 0 && real_stderr >= 0 && dup2(kept_log, STDERR_FILENO) >= 0);
    rig_complaints = real_stderr;
}

const char *expect_warnings(int count)
{
    static char text[1 << 16];
    EXPECT(pread(kept_log, text, sizeof text - 1, 0) >= 0);
    EXPECT(dup2(real_stderr, STDERR_FILENO) >= 0);
    (void)fputs(text, stderr);
    int warnings = 0;
    for (const char *at = text; (at = strstr(at, "]: warning: ")); at++)
        warnings++;
    EXPECT_EQUAL(warnings, count);
    return text;
}

void expect_phrases(const char *text, const char *const *phrases)
{
    for (; *phrases; phrases++)
        if (!strstr(text, *phrases))
            rig_fail("\"%s\" is missing from: %s", *phrases, text);
}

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
