/* Hosts with fewer processors than members, by affinity or by quota. These cases count processor
 * time, which a loaded machine does not inflate. */
#include "faults.h"

#include <sched.h>
#include <sys/mount.h>
#include <time.h>

static double processor_seconds(void)
{
    struct timespec used;
    EXPECT(clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used) == 0);
    return (double)used.tv_sec + (double)used.tv_nsec * 1e-9;
}

static void expect_use_below(double limit, double since)
{
    double used = processor_seconds() - since;
    if (used >= limit)
        rig_fail("it used %.3f s of processor time, which is not below %.3f s", used, limit);
}

static bool is_oversubscribed(convoy_member *member)
{
    convoy_placement placement;
    EXPECT_OK(convoy_placement_of(member, &placement));
    return placement.oversubscribed;
}

/* A rank that spun until the scheduler stopped it would use a time slice in each round, and the
 * shortest of those is 0.75 ms. */
static void reduce_in_a_crowd(convoy_member *member)
{
    enum { ROUNDS = 400 };
    convoy_group *world = convoy_world(member);
    EXPECT(is_oversubscribed(member));
    EXPECT_OK(checked_allreduce(world, SMALL));
    double before = processor_seconds();
    for (int round = 0; round < ROUNDS; round++)
        EXPECT_OK(checked_allreduce(world, SMALL));
    expect_use_below(ROUNDS * 0.5e-3, before);
    expect_commit(world, true, true, 0);
}

static void six_ranks_share_one_core_without_spinning(void)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    EXPECT(sched_setaffinity(0, sizeof one, &one) == 0);
    rig_found(6, reduce_in_a_crowd);
}

static void wait_for_rank_0(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    EXPECT_OK(checked_allreduce(world, SMALL));
    double before = processor_seconds();
    if (convoy_rank(world) == 0)
        rig_sleep_ms(1000);
    EXPECT_OK(convoy_barrier(world, NULL));
    expect_use_below(0.2, before);
}

static void idle_and_waiting_members_leave_the_processor_alone(void)
{
    rig_found(2, wait_for_rank_0);
}

/* ---- Quotas ---- */

#define MEMBERSHIP RIG_SCRATCH "/cgroup"

static bool quota_binds;

static void show_membership(void)
{
    EXPECT(mount(MEMBERSHIP, "/proc/self/cgroup", NULL, MS_BIND, NULL) == 0);
}

static void check_quota(convoy_member *member)
{
    cpu_set_t allowed;
    EXPECT(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    EXPECT_EQUAL(is_oversubscribed(member), quota_binds || CPU_COUNT(&allowed) < 2);
    EXPECT_OK(checked_allreduce(convoy_world(member), SMALL));
    expect_commit(convoy_world(member), true, true, 0);
}

/* The control groups are files in the kernel's format, which `commands` write. */
static void run_under(const char *membership, const char *commands, bool binds)
{
    EXPECT(mount("tmpfs", "/sys/fs/cgroup", "tmpfs", 0, NULL) == 0);
    rig_shell(RIG_NO_HOST, "printf '%s' >" MEMBERSHIP " && cd /sys/fs/cgroup && %s", membership,
              commands);
    quota_binds = binds;
    rig_prepare = show_membership;
    rig_found(2, check_quota);
}

static void cpu_quota_of_a_container_is_noticed(void)
{
    run_under("0::/\n", "echo 150000 100000 >cpu.max", true);
}

static void cpu_quota_of_an_outer_control_group_is_noticed(void)
{
    run_under("0::/batch/job/step\n",
              "mkdir -p batch/job/step && echo max 100000 >batch/job/step/cpu.max && "
              "echo 800000 100000 >batch/job/cpu.max && echo 50000 100000 >batch/cpu.max",
              true);
}

/* Such a container is told its path on the host, but has its own group at the top. */
static void cpu_quota_under_cgroup_v1_is_noticed(void)
{
    run_under("5:cpuset:/elsewhere\n4:cpu,cpuacct:/docker/1f\n0::/\n",
              "mkdir cpu && echo 100000 >cpu/cpu.cfs_quota_us && "
              "echo 100000 >cpu/cpu.cfs_period_us",
              true);
}

static void cpu_quota_that_suffices_changes_nothing(void)
{
    run_under("4:cpu,cpuacct:/\n0::/job\n",
              "mkdir cpu job other && echo -1 >cpu/cpu.cfs_quota_us && "
              "echo 100000 >cpu/cpu.cfs_period_us && echo 200000 100000 >job/cpu.max && "
              "echo 1000 100000 >other/cpu.max",
              false);
}

const rig_case processor_cases[] = {
    RIG_CASE(idle_and_waiting_members_leave_the_processor_alone, RIG_SHM | RIG_TCP),
    RIG_CASE(six_ranks_share_one_core_without_spinning, RIG_SHM),
    RIG_CASE(cpu_quota_of_a_container_is_noticed, RIG_SHM),
    RIG_CASE(cpu_quota_of_an_outer_control_group_is_noticed, RIG_SHM),
    RIG_CASE(cpu_quota_under_cgroup_v1_is_noticed, RIG_SHM),
    RIG_CASE(cpu_quota_that_suffices_changes_nothing, RIG_SHM),
    {0},
};
