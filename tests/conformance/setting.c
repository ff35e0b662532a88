/* Cases for settings, from a config and from the environment. */
#include "exercise.h"

#include <stdio.h>
#include <unistd.h>

static void values(struct job *job)
{
    (void)job;
    static const struct {
        const char *key, *good[4], *bad[6];
    } table[] = {
        {"paths", {"shm", "tcp", "shm,rdma,tcp"}, {"pigeon", "shm,pigeon", "shm;tcp", ","}},
        {"quorum", {"majority", "none"}, {"most"}},
        {"listen", {"127.0.0.1", "127.0.0.1:4000"}, {"127.0.0.1:70000", "127.0.0.1:port"}},
        {"port_range", {"4000-4100", "4000-4000"}, {"4100-4000", "1-70000", "4000-", "a-b"}},
        {"peer_timeout", {"250ms", "2s", "1min", "1h"}, {"soon", "-1s", "0s", "5x", "s"}},
        {"timeout", {"10min"}, {"2s!", "99999999999999999999h", "nans"}},
        {"log", {"error", "warning", "info", "debug"}, {"loud"}},
        {"name",
         {"learner-1"},
         {"two\nlines", "\033[2J", "caf\xc3\xa9",
          "a-name-of-sixty-four-bytes-which-leaves-no-room-for-its-last-NUL"}},
    };
    convoy_config *config;
    EXPECT_OK(convoy_config_create(&config));
    for (size_t i = 0; i < LENGTH(table); i++) {
        for (size_t j = 0; j < LENGTH(table[i].good) && table[i].good[j]; j++)
            EXPECT_OK(convoy_config_set(config, table[i].key, table[i].good[j]));
        for (const char *const *bad = table[i].bad; *bad; bad++) {
            describe_trial("%s=%s", table[i].key, *bad);
            EXPECT_REFUSED(convoy_config_set(config, table[i].key, *bad), table[i].key);
        }
    }
    EXPECT_REFUSED(convoy_config_set(config, "peer_timeot", "2s"), "peer_timeot");
    EXPECT_REFUSED(convoy_config_set(config, NULL, "2s"), "key");
    EXPECT_REFUSED(convoy_config_set(config, "timeout", NULL), "value");
    EXPECT_REFUSED(convoy_config_set(NULL, "timeout", "2s"), "config");
    EXPECT_REFUSED(convoy_config_create(NULL), "config");
    convoy_config_free(config);
}

static void expect_name(const convoy_config *config, const char *wanted)
{
    convoy_member *member;
    char name[CONVOY_MAX_NAME];
    EXPECT_OK(convoy_create(config, &member));
    EXPECT_OK(convoy_name_of(member, convoy_self(member), name));
    EXPECT_TEXT(name, wanted);
    EXPECT_OK(convoy_leave(member));
}

static void environment(struct job *job)
{
    char host[HOST_NAME_MAX + 1] = "", name[2 * HOST_NAME_MAX];
    gethostname(host, sizeof host - 1);
    snprintf(name, sizeof name, "%s:%d", host, (int)getpid());
    if (strlen(name) < CONVOY_MAX_NAME)
        expect_name(NULL, name);

    convoy_config *config = config_for(job->rank, NULL, NULL);
    setenv("CONVOY_NAME", "from-the-environment", 1);
    expect_name(NULL, "from-the-environment");
    expect_name(config, name_of_rank(job->rank));
    unsetenv("CONVOY_NAME");

    convoy_member *member;
    setenv("CONVOY_QUORUM", "most", 1);
    EXPECT_REFUSED(convoy_create(config, &member), "CONVOY_QUORUM");
    EXPECT_OK(convoy_config_set(config, "quorum", "none"));
    expect_name(config, name_of_rank(job->rank));
    unsetenv("CONVOY_QUORUM");
    convoy_config_free(config);
}

static void listens_on_loopback(struct job *job)
{
    const char *address = convoy_address(job->member);
    if (strncmp(address, "127.0.0.1:", strlen("127.0.0.1:")) != 0)
        FAIL("a job on one host listens at %s", address);
}

/* Only rank 0 is confined to tcp. */
static void paths_for_each_pair(struct job *parent)
{
    struct job job = job_found(parent, "paths", parent->rank == 0 ? "tcp" : "shm,tcp");
    EXPECT(!convoy_path_to(job.member, job.next));
    side_barrier();
    struct transfer recv = start_recv(&job, job.previous, 0, MIB);
    send_bytes(&job, job.next, 0, MIB, 1);
    finish_transfer(&recv, 1);
    EXPECT_TEXT(convoy_path_to(job.member, job.next),
                job.rank == 0 || job.next == 0 ? "tcp" : "shm");
    for (int trial = 0; trial < 20; trial++)
        run_exercise(plan_any(job.world, &job.common, 21), job.world);
    job_leave(&job);
}

static void no_common_path(struct job *parent)
{
    struct job job = job_found(parent, "paths", parent->rank == 0 ? "tcp" : "shm");
    struct sample sample = sample_bytes(LARGE, 1);
    EXPECT_STATUS(convoy_send(job.member, job.next, 0, &sample.tensor, NULL),
                  CONVOY_ERR_UNREACHABLE);
    expect_blame((int)job.next);
    EXPECT(!convoy_path_to(job.member, job.next));
    sample_free(&sample);
    job_leave(&job);
}

static void placement(struct job *job)
{
    convoy_placement place;
    EXPECT_OK(convoy_placement_of(job->member, &place));
    EXPECT_EQUAL(place.local_rank, job->rank);
    EXPECT_EQUAL(place.local_size, job->size);
    EXPECT((place.gpu >= 0) == (place.gpu_bus_id[0] != '\0'));
    EXPECT(place.oversubscribed || job->size <= sysconf(_SC_NPROCESSORS_ONLN));
    EXPECT(!place.oversubscribed || job->size > 1);
    EXPECT_REFUSED(convoy_placement_of(job->member, NULL), "placement");
}

const struct test_case setting_cases[] = {
    {"setting.placement", placement, 1, MANY},
    {"setting.values", values, 1, 1},
    {"setting.environment", environment, 1, 1},
    {"setting.listens_on_loopback", listens_on_loopback, 1, 2},
    {"setting.paths_for_each_pair", paths_for_each_pair, 4, 4},
    {"setting.no_common_path", no_common_path, 2, 2},
    {0},
};
