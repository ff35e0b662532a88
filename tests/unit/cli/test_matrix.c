/* The doctor's judgement and matrix, on made-up measurements of 64 hosts. */
#include "../../../cli/pairs.h"

#include "unit/unit.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static struct host hosts[130];
static struct pairs pairs = {.hosts = hosts};
static char output[64 * KIB];

/* Healthy, with a tenth of noise. */
static void make_cluster(int host_count)
{
    free(pairs.items);
    pairs.host_count = host_count;
    pairs.items = allocate(pairs_count(&pairs), sizeof *pairs.items);
    for (int a = 0; a < host_count; a++) {
        hosts[a].member_count = 8;
        text_format(hosts[a].name, sizeof hosts[a].name, "node-%03d", a);
        for (int b = a; b < host_count; b++) {
            struct pair *pair = pair_at(&pairs, a, b);
            pair->tested = true;
            pair->record.latency = random_between(1900, 2100) / (a == b ? 10 : 1);
            pair->record.bandwidth = (uint64_t)random_between(19, 21) * 1000000000;
            text_copy(pair->record.path, sizeof pair->record.path, a == b ? "shm" : "rdma");
        }
    }
}

/* Returns the number of findings. */
static size_t report(void)
{
    struct findings findings = {0};
    pairs_mark(&pairs);
    pairs_explain(&pairs, &findings);
    fflush(stdout);
    int saved = dup(STDOUT_FILENO), file = memfd_create("output", 0);
    dup2(file, STDOUT_FILENO);
    pairs_print(&pairs);
    for (size_t i = 0; i < findings.count; i++)
        puts(findings.items[i].text);
    fflush(stdout);
    dup2(saved, STDOUT_FILENO);
    memset(output, 0, sizeof output);
    assert_true(pread(file, output, sizeof output - 1, 0) > 0);
    close(saved);
    close(file);
    for (size_t i = 0; i < findings.count; i++)
        assert_true(findings.items[i].remedy[0]);
    free(findings.items);
    return findings.count;
}

static void assert_fits(size_t columns, size_t lines)
{
    for (const char *line = output; *line; line = strchr(line, '\n') + 1) {
        assert_in_range(strcspn(line, "\n"), 0, columns);
        assert_true(lines-- > 0);
    }
}

TEST(a_healthy_cluster_fits_a_screen_and_has_no_finding)
{
    make_cluster(64);
    assert_int_equal(report(), 0);
    assert_fits(100, 68);
    assert_contains(output, "\n   2 rrsrrrrr");
    assert_contains(output, " GB/s  node-063\n");
}

TEST(each_bad_host_is_one_finding)
{
    make_cluster(64);
    for (int other = 0; other < 64; other++) {
        if (other != 5)
            pair_at(&pairs, 5, other)->record.bandwidth = 5000000000;
        if (other != 63)
            pair_at(&pairs, 63, other)->record =
                (struct path_record){.outcome = OUTCOME_NO_CONTROL};
    }
    pair_at(&pairs, 1, 2)->record.latency = 9000;
    pair_at(&pairs, 3, 3)->record =
        (struct path_record){.latency = 9000, .bandwidth = 1, .path = "tcp", .remark = "shm: no"};
    assert_int_equal(report(), 4);
    assert_contains(output, "\n   1 rsLrrBrr");
    assert_contains(output, "\n   3 rrrFrBrr");
    assert_contains(output, "\n   5 BBBBBsBB");
    assert_contains(output, "BB#");
    assert_contains(output, "host 63 (node-063) has no connection to hosts 0-62\n");
    assert_contains(output, "host 5 (node-005) has a low bandwidth to hosts 0-4, 6-62: 5 GB/s");
    assert_contains(output, "host 1 (node-001) has a high latency to host 2 (node-002): 9 us");
    assert_contains(output, "slower path between its own members: it uses tcp, having passed over");
}

TEST(a_split_cluster_gets_a_bounded_report)
{
    make_cluster(64);
    for (int a = 0; a < 32; a++)
        for (int b = 32; b < 64; b++)
            pair_at(&pairs, a, b)->record = (struct path_record){.outcome = OUTCOME_NO_PATH};
    assert_int_equal(report(), 9);
    assert_contains(output, "X no data path: 1024 pairs\n");
    assert_fits(100, 80);
}

TEST(more_hosts_are_drawn_in_blocks)
{
    make_cluster(130);
    pair_at(&pairs, 0, 129)->tested = false;
    assert_int_equal(report(), 0);
    assert_fits(100, 400);
    assert_contains(output, "\n   0 r? ");
}

TEST(a_fallback_that_all_share_is_still_found)
{
    make_cluster(2);
    pair_at(&pairs, 0, 1)->record.fell_back = true;
    assert_int_equal(report(), 1);
    assert_contains(output, "*rdma");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_healthy_cluster_fits_a_screen_and_has_no_finding),
        cmocka_unit_test(each_bad_host_is_one_finding),
        cmocka_unit_test(a_split_cluster_gets_a_bounded_report),
        cmocka_unit_test(more_hosts_are_drawn_in_blocks),
        cmocka_unit_test(a_fallback_that_all_share_is_still_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
