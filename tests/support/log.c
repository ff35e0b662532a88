/* Keeps a process's stderr in a file of memory, to look at it later. */
#include "log.h"

#include "rig.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int kept_log = -1, real_stderr = -1;
static char kept_text[1 << 16];

void keep_log(void)
{
    kept_log = memfd_create("log", MFD_CLOEXEC);
    real_stderr = dup(STDERR_FILENO);
    EXPECT(kept_log >= 0 && real_stderr >= 0 && dup2(kept_log, STDERR_FILENO) >= 0);
    rig_complaints = real_stderr;
}

int count_warnings(void)
{
    int warnings = 0;
    EXPECT(pread(kept_log, kept_text, sizeof kept_text - 1, 0) >= 0);
    for (const char *at = kept_text; (at = strstr(at, "]: warning: ")); at++)
        warnings++;
    return warnings;
}

const char *expect_warnings(int count)
{
    int warnings = count_warnings();
    EXPECT(dup2(real_stderr, STDERR_FILENO) >= 0);
    (void)fputs(kept_text, stderr);
    EXPECT_EQUAL(warnings, count);
    return kept_text;
}

void expect_phrases(const char *text, const char *const *phrases)
{
    for (; *phrases; phrases++)
        if (!strstr(text, *phrases))
            rig_fail("\"%s\" is missing from: %s", *phrases, text);
}
