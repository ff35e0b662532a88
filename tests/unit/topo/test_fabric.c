/* Which paths a host tries, given what its sysfs says. The inputs are written in the kernel's
 * format, not taken from real cards. */
#include "topo/fabric.h"

#include "base/text.h"
#include "unit/unit.h"

#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>

/* Pairs of a file below /sys/class/infiniband and its contents. */
static const char *const efa_host[] = {
    "rdmap0s6/ports/1/state",
    "4: ACTIVE\n",
    "rdmap0s6/ports/1/link_layer",
    "Unknown\n",
    "rdmap0s6/device/uevent",
    "DRIVER=efa\nPCI_CLASS=20000\nPCI_ID=1D0F:EFA1\n",
    NULL,
};

static const char *const roce_host[] = {
    "mlx5_10/ports/1/state",
    "4: ACTIVE\n",
    "mlx5_10/ports/1/gid_attrs/ndevs/0",
    "eth2\n",
    "mlx5_0/ports/1/state",
    "1: DOWN\n",
    "mlx5_0/ports/1/link_layer",
    "Ethernet\n",
    "mlx5_0/device/uevent",
    "DRIVER=mlx5_core\n",
    "mlx5_1/ports/1/state",
    "4: ACTIVE\n",
    "mlx5_1/device/net/lo/mtu",
    "9000\n",
    NULL,
};

static const char *const unmanaged_host[] = {"mlx5_0/ports/1/state", "2: INIT\n", NULL};
static const char *const plain_host[] = {NULL};

static void write_file(const char *root, const char *name, const char *contents)
{
    char path[PATH_MAX];
    text_format(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    assert_true(fputs(contents, file) >= 0);
    assert_int_equal(fclose(file), 0);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static struct fabric_plan plan;

static convoy_status make_plan(const char *const *files, struct fabric_software software,
                               const char *key, const char *value)
{
    char root[] = "/tmp/convoy-sysfs-XXXXXX";
    struct fabric fabric;
    assert_non_null(mkdtemp(root));
    for (; *files; files += 2)
        write_file(root, files[0], files[1]);
    fabric_scan(&fabric, root);
    assert_int_equal(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);

    convoy_config *config;
    struct settings settings;
    struct interfaces interfaces;
    assert_int_equal(convoy_config_create(&config), CONVOY_OK);
    if (key)
        assert_int_equal(convoy_config_set(config, key, value), CONVOY_OK);
    assert_int_equal(settings_load(&settings, config), CONVOY_OK);
    convoy_config_free(config);
    interfaces_scan(&interfaces, settings.interfaces);
    return fabric_plan(&plan, &settings, &fabric, &interfaces, &software);
}

/* The paths in the order of trial, with the rdma path's ports. */
static void assert_order(const char *const *files, struct fabric_software software, const char *key,
                         const char *value, const char *expected)
{
    char order[256] = "";
    assert_int_equal(make_plan(files, software, key, value), CONVOY_OK);
    for (unsigned path = 0; path < PATH_COUNT; path++) {
        if (!(plan.paths >> path & 1))
            continue;
        text_append(order, sizeof order, "%s%s", order[0] ? " " : "", path_names[path]);
        for (int i = 0; path == PATH_RDMA && i < plan.port_count; i++)
            text_append(order, sizeof order, "[%s]", plan.ports[i]);
    }
    assert_string_equal(order, expected);
}

static const struct fabric_software everything = {true, true, true, NULL},
                                    old_ucx = {false, true, true, NULL},
                                    old_both = {false, true, false, NULL},
                                    joiner = {false, false, false, NULL};

TEST(efa_goes_by_srd_then_by_libfabric_then_by_tcp)
{
    assert_order(efa_host, everything, NULL, NULL, "shm rdma[rdmap0s6:1] mpi tcp");
    assert_order(efa_host, old_ucx, NULL, NULL, "shm mpi tcp");
    assert_contains(plan.reasons[PATH_RDMA], "rdmap0s6:1 is EFA, which needs UCX 1.20");
    assert_order(efa_host, old_both, NULL, NULL, "shm tcp");
    assert_contains(plan.reasons[PATH_MPI], "no libfabric");
    assert_true(plan.rdma_is_broken);
    assert_order(efa_host, joiner, NULL, NULL, "shm tcp");
    assert_contains(plan.reasons[PATH_MPI], "convoy_init_mpi");
}

TEST(mpi_is_tried_elsewhere_only_on_request)
{
    assert_order(plain_host, everything, NULL, NULL, "shm tcp");
    assert_false(plan.rdma_is_broken);
    assert_order(plain_host, old_both, "paths", "tcp,mpi", "mpi tcp");
    assert_order(plain_host, joiner, "paths", "tcp,mpi", "tcp");
    assert_order(efa_host, everything, "paths", "tcp", "tcp");
}

TEST(ports_that_are_not_active_are_left_out_and_named)
{
    assert_order(roce_host, everything, NULL, NULL, "shm rdma[mlx5_1:1][mlx5_10:1] tcp");
    assert_string_equal(plan.reasons[PATH_RDMA], "mlx5_0:1 is DOWN");
    assert_false(plan.rdma_is_broken);
    assert_order(unmanaged_host, everything, NULL, NULL, "shm tcp");
    assert_string_equal(plan.reasons[PATH_RDMA], "mlx5_0:1 is INIT");
    assert_true(plan.rdma_is_broken);
}

TEST(interfaces_choose_ports_by_name_or_by_their_ip_interface)
{
    assert_order(roce_host, everything, "interfaces", "mlx5_1", "shm rdma[mlx5_1:1] tcp");
    assert_order(roce_host, everything, "interfaces", "lo, mlx5_10:1", "shm rdma[mlx5_10:1] tcp");
    assert_order(roce_host, everything, "interfaces", "lo", "shm rdma[mlx5_1:1] tcp");
    assert_order(roce_host, everything, "interfaces", "127.0.0.0/9", "shm rdma[mlx5_1:1] tcp");
    assert_order(efa_host, everything, "interfaces", "lo", "shm tcp");
    assert_contains(plan.reasons[PATH_RDMA], "`interfaces`");
}

TEST(interfaces_take_prefixes_patterns_and_exclusions)
{
    static const char both[] = "shm rdma[mlx5_1:1][mlx5_10:1] tcp";
    assert_order(roce_host, everything, "interfaces", "mlx5", both);
    assert_order(roce_host, everything, "interfaces", "^docker,veth*,172.17.0.0/16", both);
    assert_order(roce_host, everything, "interfaces", "mlx5_1?,ib*", "shm rdma[mlx5_10:1] tcp");
    assert_order(roce_host, everything, "interfaces", "=mlx5_1:1", "shm rdma[mlx5_1:1] tcp");
    assert_order(roce_host, everything, "interfaces", "^mlx5_1", "shm rdma[mlx5_10:1] tcp");
    assert_order(roce_host, everything, "interfaces", "^=mlx5_0,mlx5_10", "shm rdma[mlx5_1:1] tcp");
    assert_order(roce_host, everything, "interfaces", "mlx5*,^mlx5_10", "shm rdma[mlx5_1:1] tcp");
    assert_order(roce_host, everything, "interfaces", "l", "shm rdma[mlx5_1:1] tcp");
    assert_false(choice_matches(&(struct choice){.text = "eth1"}, "eth10", false));
    assert_true(choice_matches(&(struct choice){.text = "ens1"}, "ens1f0", false));
}

TEST(ucx_net_devices_narrows_the_ports_if_it_names_any)
{
    struct fabric_software software = everything;
    software.ucx_devices = "eth0,mlx5_10:1";
    assert_order(roce_host, software, NULL, NULL, "shm rdma[mlx5_10:1] tcp");
    assert_contains(plan.reasons[PATH_RDMA], "mlx5_1:1 is not in UCX_NET_DEVICES");
    software.ucx_devices = "^mlx5_10:1";
    assert_order(roce_host, software, NULL, NULL, "shm rdma[mlx5_1:1] tcp");
    software.ucx_devices = "all";
    assert_order(roce_host, software, NULL, NULL, "shm rdma[mlx5_1:1][mlx5_10:1] tcp");
}

TEST(a_ports_mark_changes_when_its_addresses_move)
{
    char root[] = "/tmp/convoy-sysfs-XXXXXX";
    assert_non_null(mkdtemp(root));
    write_file(root, "mlx5_0/ports/1/state", "4: ACTIVE");
    write_file(root, "mlx5_0/ports/1/gids/3", "0000:0000:0000:0000:0000:ffff:0a00:0001");
    uint64_t before = fabric_port_mark(root, "mlx5_0:1");
    assert_true(before != 0 && fabric_port_mark(root, "mlx5_0:1") == before);
    write_file(root, "mlx5_0/ports/1/gids/3", "0000:0000:0000:0000:0000:0000:0000:0000");
    write_file(root, "mlx5_0/ports/1/gids/5", "0000:0000:0000:0000:0000:ffff:0a00:0001");
    assert_int_not_equal(fabric_port_mark(root, "mlx5_0:1"), before);
    write_file(root, "mlx5_0/ports/1/state", "1: DOWN");
    assert_int_equal(fabric_port_mark(root, "mlx5_0:1"), 0);
    assert_int_equal(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}

TEST(an_unknown_interface_is_refused_with_the_known_ones)
{
    static const char *const bad[] = {"=mlx5",    "wlan*", "lo,^l*",      "lo,mlx5_2",
                                      "mlx5_1:2", "lo:1",  "10.0.0.0/33", "127.128.0.0/9"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_int_equal(make_plan(roce_host, everything, "interfaces", bad[i]),
                         CONVOY_ERR_ARGUMENT);
        assert_contains(convoy_last_error(), "`interfaces`");
        assert_contains(convoy_last_error(), "this host has lo, ");
        assert_contains(convoy_last_error(), "mlx5_0:1, mlx5_1:1, mlx5_10:1");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(efa_goes_by_srd_then_by_libfabric_then_by_tcp),
        cmocka_unit_test(mpi_is_tried_elsewhere_only_on_request),
        cmocka_unit_test(ports_that_are_not_active_are_left_out_and_named),
        cmocka_unit_test(interfaces_choose_ports_by_name_or_by_their_ip_interface),
        cmocka_unit_test(interfaces_take_prefixes_patterns_and_exclusions),
        cmocka_unit_test(ucx_net_devices_narrows_the_ports_if_it_names_any),
        cmocka_unit_test(a_ports_mark_changes_when_its_addresses_move),
        cmocka_unit_test(an_unknown_interface_is_refused_with_the_known_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
