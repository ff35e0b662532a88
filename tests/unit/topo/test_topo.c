/* Placement, on the invented hosts in hosts/. */
#include "topo/topo.h"

#include "unit/unit.h"

#include <stdio.h>

enum { MAX_LOCALS = 16 };

struct host {
    const char *file;
    cpu_set_t processors[MAX_LOCALS];
    struct locals locals;
    struct fabric_plan plan;
};

/* Each member's processors are a mask; the list ends with 0. `dead_port` may be -1. */
static void describe(struct host *host, const char *file, const unsigned *masks, int ports,
                     int dead_port)
{
    *host = (struct host){.file = file, .locals.processors = host->processors};
    for (; *masks; masks++, host->locals.count++)
        for (unsigned processor = 0; processor < 8; processor++)
            if (*masks >> processor & 1)
                CPU_SET(processor, &host->processors[host->locals.count]);

    struct fabric fabric = {.count = ports};
    for (int i = 0; i < ports; i++) {
        (void)snprintf(fabric.ports[i].name, PORT_NAME_SIZE, "mlx5_%d:1", i);
        fabric.ports[i].active = i != dead_port;
    }
    struct settings settings;
    assert_int_equal(settings_load(&settings, NULL), CONVOY_OK);
    assert_int_equal(fabric_plan(&host->plan, &settings, &fabric, &(struct interfaces){0},
                                 &(struct fabric_software){0}),
                     CONVOY_OK);
}

#define MASKS(...) ((const unsigned[]){__VA_ARGS__, 0})

static convoy_placement place(struct host *host, int member)
{
    char path[PATH_MAX];
    convoy_placement placement = {0};
    assert_non_null(getenv("SOURCE"));
    (void)snprintf(path, sizeof path, "%s/tests/unit/topo/hosts/%s", getenv("SOURCE"), host->file);
    host->locals.own = member;
    assert_int_equal(topo_place(path, &host->locals, &host->plan, &placement), CONVOY_OK);
    return placement;
}

/* Each member's choice, as "GPU/NIC". */
static void assert_choices(struct host *host, const char *expected)
{
    char choices[256] = "";
    for (int member = 0; member < host->locals.count; member++) {
        convoy_placement placement = place(host, member);
        size_t used = strlen(choices);
        (void)snprintf(choices + used, sizeof choices - used, "%s%d/%c", member ? " " : "",
                       placement.gpu, placement.nic[0] ? placement.nic[strlen("mlx5_")] : '-');
    }
    assert_string_equal(choices, expected);
}

TEST(each_rank_gets_its_own_gpu_and_the_nic_on_its_switch)
{
    struct host host;
    describe(&host, "eight-gpus.xml", MASKS(1, 2, 4, 8, 16, 32, 64, 128), 4, -1);
    assert_choices(&host, "0/0 1/0 2/1 3/1 4/2 5/2 6/3 7/3");
    convoy_placement placement = place(&host, 5);
    assert_string_equal(placement.gpu_bus_id, "0000:90:01.0");
    assert_string_equal(placement.nic, "mlx5_2:1");
}

TEST(ranks_dealt_across_sockets_get_gpus_on_their_own)
{
    struct host host;
    describe(&host, "eight-gpus.xml", MASKS(0x0f, 0xf0, 0x0f, 0xf0), 4, -1);
    assert_choices(&host, "0/0 4/2 1/0 5/2");
}

TEST(a_far_gpu_is_better_than_a_shared_one)
{
    struct host host;
    describe(&host, "eight-gpus.xml", MASKS(1, 1, 1, 1, 1, 1, 1, 1, 1), 4, -1);
    assert_choices(&host, "0/0 1/0 2/1 3/1 4/2 5/2 6/3 7/3 0/0");
}

TEST(a_dead_port_gives_way_to_the_next_nearest)
{
    struct host host;
    describe(&host, "eight-gpus.xml", MASKS(1, 2, 4, 8, 16, 32, 64, 128), 4, 2);
    assert_choices(&host, "0/0 1/0 2/1 3/1 4/3 5/3 6/3 7/3");
    describe(&host, "no-gpu.xml", MASKS(1, 16), 2, 0);
    assert_choices(&host, "-1/1 -1/1");
}

TEST(without_a_gpu_the_nic_is_near_the_cores)
{
    struct host host;
    describe(&host, "no-gpu.xml", MASKS(16, 1, 2, 32), 2, -1);
    assert_choices(&host, "-1/1 -1/0 -1/0 -1/1");
    describe(&host, "no-gpu.xml", MASKS(0xff, 0xff), 2, -1);
    assert_choices(&host, "-1/0 -1/1");
    describe(&host, "no-gpu.xml", MASKS(1), 0, -1);
    assert_choices(&host, "-1/-");
}

static bool oversubscribed(const unsigned *masks, int own, int quota)
{
    struct host host;
    describe(&host, NULL, masks, 0, -1);
    host.locals.own = own;
    return topo_is_oversubscribed(&host.locals, quota);
}

TEST(oversubscription_counts_only_rivals)
{
    assert_false(oversubscribed(MASKS(1, 2), 0, 0));
    assert_false(oversubscribed(MASKS(3, 3), 0, 0));
    assert_true(oversubscribed(MASKS(3, 3, 3), 0, 0));
    assert_true(oversubscribed(MASKS(1, 1, 0xf0), 0, 0));
    assert_false(oversubscribed(MASKS(1, 1, 0xf0), 2, 0));
    assert_true(oversubscribed(MASKS(1, 2, 4), 0, 2));
    assert_false(oversubscribed(MASKS(1, 2, 4), 0, 3));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_rank_gets_its_own_gpu_and_the_nic_on_its_switch),
        cmocka_unit_test(ranks_dealt_across_sockets_get_gpus_on_their_own),
        cmocka_unit_test(a_far_gpu_is_better_than_a_shared_one),
        cmocka_unit_test(a_dead_port_gives_way_to_the_next_nearest),
        cmocka_unit_test(without_a_gpu_the_nic_is_near_the_cores),
        cmocka_unit_test(oversubscription_counts_only_rivals),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
