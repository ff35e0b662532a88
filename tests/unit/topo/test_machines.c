/* Which ports each rank takes on real machines with 8 GPUs.
 *
 * The layouts are those that their makers have recorded: Amazon's in aws-ofi-nccl (topology/ and
 * tests/unit/fixtures/topology/), and Microsoft's in azhpc-images (topology/). Each is given here
 * as its NUMA nodes between slashes and its PCI switches between bars, with GPUs (G) and cards (N)
 * numbered in the order of their PCI addresses. A node has four processors. */
#include "topo/topo.h"

#include "base/text.h"
#include "unit/unit.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define AWS_P4D "N0 G0 G1|N1 G2 G3/N2 G4 G5|N3 G6 G7"
#define AWS_P5                                                           \
    "N0 N1 N2 N3 G0|N4 N5 N6 N7 G1|N8 N9 N10 N11 G2|N12 N13 N14 N15 G3/" \
    "N16 N17 N18 N19 G4|N20 N21 N22 N23 G5|N24 N25 N26 N27 G6|N28 N29 N30 N31 G7"
#define AWS_P5EN "N0 N1 N2 N3 G0 G1|N4 N5 N6 N7 G2 G3/N8 N9 N10 N11 G4 G5|N12 N13 N14 N15 G6 G7"
#define AZURE_NDV4 "G2 N2 G3 N3/G0 N0 G1 N1/G6 N6 G7 N7/G4 N4 G5 N5"

enum { NODE_PROCESSORS = 4, MEMBERS = 8 };

static struct {
    FILE *file;
    char path[32];
    int objects, nodes;
    struct fabric_plan plan;
} machine;

static void open_object(const char *type, const char *attributes)
{
    (void)fprintf(machine.file, "<object type='%s' gp_index='%d' %s>\n", type, ++machine.objects,
                  attributes);
}

static void close_objects(int count)
{
    while (count-- > 0)
        (void)fputs("</object>\n", machine.file);
}

static void open_with_processors(const char *type, int index, unsigned processors, unsigned nodes)
{
    char sets[256];
    text_format(
        sets, sizeof sets,
        "os_index='%d' cpuset='%#x' complete_cpuset='%#x' nodeset='%#x' complete_nodeset='%#x'",
        index, processors, processors, nodes, nodes);
    open_object(type, sets);
}

static void open_bridge(void)
{
    open_object("Bridge", "bridge_type='1-1' depth='1' bridge_pci='0000:[00-ff]' "
                          "pci_busid='0000:00:00.0' pci_type='0604 [0000:0000] [0000:0000] 00'");
}

/* Each hangs from a port of its switch. */
static void write_device(char kind, int number)
{
    char attributes[128];
    text_format(attributes, sizeof attributes,
                "pci_busid='0000:%02x:00.0' pci_type='%s [0000:0000] 00'",
                number + (kind == 'G' ? 0x10 : 0x80),
                kind == 'G' ? "0302 [10de:2330]" : "0207 [15b3:1021]");
    open_bridge();
    open_object("PCIDev", attributes);
    if (kind == 'N') {
        text_format(attributes, sizeof attributes, "name='n%d' osdev_type='3'", number);
        open_object("OSDev", attributes);
        close_objects(1);
        text_format(machine.plan.ports[number], PORT_NAME_SIZE, "n%d:1", number);
        machine.plan.port_count++;
    }
    close_objects(2);
}

static const char *write_node(int node, const char *layout)
{
    unsigned processors = ((1U << NODE_PROCESSORS) - 1) << NODE_PROCESSORS * node;
    open_with_processors("Package", node, processors, 1U << node);
    open_with_processors("NUMANode", node, processors, 1U << node);
    close_objects(1);
    for (int i = NODE_PROCESSORS * node; i < NODE_PROCESSORS * (node + 1); i++) {
        open_with_processors("PU", i, 1U << i, 1U << node);
        close_objects(1);
    }
    do {
        open_object("Bridge", "bridge_type='0-1' depth='0' bridge_pci='0000:[00-ff]'");
        open_bridge();
        for (char *end; *layout == 'G' || *layout == 'N'; layout = end + (*end == ' '))
            write_device(*layout, (int)strtol(layout + 1, &end, 10));
        close_objects(2);
    } while (*layout && *layout++ == '|');
    close_objects(1);
    return layout;
}

/* hwloc's own parser takes only double quotes. */
static void build(const char *layout)
{
    char *xml;
    size_t size;
    memset(&machine, 0, sizeof machine);
    machine.file = open_memstream(&xml, &size);
    machine.nodes = 1;
    for (const char *at = layout; *at; at++)
        machine.nodes += *at == '/';
    (void)fputs("<?xml version='1.0'?>\n<!DOCTYPE topology SYSTEM 'hwloc2.dtd'>\n<topology "
                "version='2.0'>\n",
                machine.file);
    open_with_processors("Machine", 0, (1U << NODE_PROCESSORS * machine.nodes) - 1,
                         (1U << machine.nodes) - 1);
    for (int node = 0; node < machine.nodes; node++)
        layout = write_node(node, layout);
    (void)fputs("</object>\n</topology>\n", machine.file);
    assert_int_equal(fclose(machine.file), 0);
    for (char *quote = xml; (quote = strchr(quote, '\''));)
        *quote = '"';
    int fd = memfd_create("machine", MFD_CLOEXEC);
    assert_int_equal(write(fd, xml, size), size);
    text_format(machine.path, sizeof machine.path, "/proc/self/fd/%d", fd);
    free(xml);
}

/* Bound ranks fill the nodes in order. */
static struct port_ranking rank_for(int rank, int ranks, bool is_bound)
{
    cpu_set_t processors[MEMBERS] = {0};
    int total = NODE_PROCESSORS * machine.nodes;
    struct port_ranking ranking;
    for (int member = 0; member < ranks; member++)
        for (int i = 0; i < total; i++)
            if (!is_bound || i == member * total / ranks)
                CPU_SET(i, &processors[member]);
    topo_rank_ports(machine.path, &(struct locals){processors, ranks, rank}, &machine.plan,
                    &ranking);
    uint64_t all = 0;
    for (int i = 0; i < machine.plan.port_count; i++)
        all |= UINT64_C(1) << ranking.order[i];
    assert_int_equal(all + 1, UINT64_C(1) << machine.plan.port_count);
    return ranking;
}

static int compare_ports(const void *a, const void *b)
{
    return *(const uint8_t *)a - *(const uint8_t *)b;
}

/* Each rank's own ports, between commas. */
static void assert_ports(int ranks, bool is_bound, const char *expected)
{
    char text[256] = "";
    for (int rank = 0; rank < ranks; rank++) {
        struct port_ranking ranking = rank_for(rank, ranks, is_bound);
        qsort(ranking.order, (size_t)ranking.near_count, 1, compare_ports);
        for (int i = 0; i < ranking.near_count; i++)
            text_append(text, sizeof text, "%s%d", i ? "," : rank ? " " : "", ranking.order[i]);
    }
    assert_string_equal(text, expected);
}

TEST(two_gpus_share_the_one_card_on_their_switch)
{
    build(AWS_P4D);
    assert_ports(MEMBERS, true, "0 0 1 1 2 2 3 3");
    assert_ports(MEMBERS, false, "0 0 1 1 2 2 3 3");
}

TEST(a_gpu_has_all_four_cards_on_its_switch)
{
    build(AWS_P5);
    assert_ports(
        MEMBERS, true,
        "0,1,2,3 4,5,6,7 8,9,10,11 12,13,14,15 16,17,18,19 20,21,22,23 24,25,26,27 28,29,30,31");
}

TEST(two_gpus_divide_the_cards_on_their_switch)
{
    build(AWS_P5EN);
    assert_ports(MEMBERS, true, "0,2 1,3 4,6 5,7 8,10 9,11 12,14 13,15");
    assert_ports(2, true, "0,1,2,3 8,9,10,11");
}

TEST(cards_follow_the_processors_where_addresses_are_in_another_order)
{
    build(AZURE_NDV4);
    assert_ports(MEMBERS, true, "2 3 0 1 6 7 4 5");
    assert_ports(MEMBERS, false, "0 1 2 3 4 5 6 7");
}

TEST(the_first_card_in_reserve_is_the_next_nearest)
{
    build(AWS_P4D);
    for (int rank = 0; rank < MEMBERS; rank++)
        assert_int_equal(rank_for(rank, MEMBERS, true).order[1], rank / 2 ^ 1);
    build(AZURE_NDV4);
    for (int rank = 0; rank < MEMBERS; rank++) {
        struct port_ranking ranking = rank_for(rank, MEMBERS, true);
        assert_int_equal(ranking.order[1], ranking.order[0] ^ 1);
    }
}

TEST(a_slow_card_comes_last_however_near_it_is)
{
    build(AWS_P4D);
    for (int i = 0; i < machine.plan.port_count; i++)
        machine.plan.rates[i] = i == 0 ? 25 : 100;
    struct port_ranking ranking = rank_for(0, MEMBERS, true);
    assert_int_equal(ranking.order[0], 1);
    assert_int_equal(ranking.order[3], 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_gpus_share_the_one_card_on_their_switch),
        cmocka_unit_test(a_gpu_has_all_four_cards_on_its_switch),
        cmocka_unit_test(two_gpus_divide_the_cards_on_their_switch),
        cmocka_unit_test(cards_follow_the_processors_where_addresses_are_in_another_order),
        cmocka_unit_test(the_first_card_in_reserve_is_the_next_nearest),
        cmocka_unit_test(a_slow_card_comes_last_however_near_it_is),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
